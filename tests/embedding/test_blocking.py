import asyncio
import concurrent.futures
import contextvars
import gc
import inspect
import os
import queue
import signal
import subprocess
import sys
import threading

import anyio
import pytest

from onceward import (
    BlockingCoordinator,
    BlockingSession,
    Coordinator,
    CoordinatorClosed,
    LogError,
    NotFound,
    Session,
    ToolContext,
    tool,
)
from tests.embedding.agents import ROOT, calling, child

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals or fork")


class Held:
    """A tool that runs until it is let go."""

    def __init__(self):
        self.started, self.go = threading.Event(), threading.Event()

        @tool
        def hold() -> None:
            self.started.set()
            self.go.wait()

        self.agent = calling(hold)


@pytest.fixture
def held():
    held = Held()
    yield held
    held.go.set()


@pytest.mark.parametrize("kind", [Coordinator, Session])
def test_every_public_method_has_its_blocking_form(db, kind):
    with BlockingCoordinator(db) as coordinator:
        blocking = coordinator if kind is Coordinator else coordinator.session("s")
        for name, member in inspect.getmembers(kind):
            if not name.startswith("_"):
                form = getattr(blocking, name)
                if callable(member):
                    assert (
                        list(inspect.signature(form).parameters)
                        == list(inspect.signature(member).parameters)[1:]
                    )
                assert not inspect.iscoroutinefunction(member) or callable(form.future)


def test_it_is_open_once_made_and_can_be_closed_and_opened_again(db):
    coordinator = BlockingCoordinator(db, calling())
    session = coordinator.session("s")
    assert session.run("Hi").text == "Done."
    coordinator.close()
    coordinator.close.future().result()
    with pytest.raises(CoordinatorClosed):
        session.view()
    assert isinstance(session.view.future().exception(), CoordinatorClosed)
    with coordinator:
        assert coordinator.session("s").view().turn == 1


def test_errors_reach_the_caller_as_they_are(db):
    with pytest.raises(LogError, match="does not exist"):
        BlockingCoordinator(db, create=False)
    with BlockingCoordinator(db, calling()) as coordinator:
        with pytest.raises(NotFound):
            coordinator.session("s").resume()
        with pytest.raises(ValueError, match="cursor"):
            coordinator.events(after=-1)


def test_sessions_that_come_back_are_blocking_too(db, tmp_path):
    with BlockingCoordinator(db, calling()) as coordinator:
        coordinator.session("s").run("Hi")
        fork = coordinator.session("s").fork.future("f").result()
        fork.export(tmp_path / "f.jsonl")
        copy = coordinator.import_session(tmp_path / "f.jsonl", name="copy")
        assert isinstance(copy, BlockingSession)
        assert copy.run("Again").turn == 2


def test_resume_all_takes_blocking_handles(db):
    with BlockingCoordinator(db) as coordinator:
        coordinator.session("s").send("Hi")
        [result] = coordinator.resume_all(lambda name: coordinator.session(name, agent=calling()))
        assert result.status == "completed"


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_it_works_under_a_running_loop_and_after_that_has_closed(db, backend):
    async def main():
        coordinator = BlockingCoordinator(db, calling())
        assert coordinator.session("s").run("Hi").turn == 1
        return coordinator

    with anyio.run(main, backend=backend) as coordinator:
        assert coordinator.session("s").run("Hi").turn == 2


def test_many_threads_share_one_handle(db):
    with BlockingCoordinator(db, calling()) as coordinator, concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = pool.map(coordinator.session("s").run, map(str, range(40)))
        assert sorted(result.turn for result in results) == list(range(1, 41))


def test_another_thread_stops_a_blocked_run(db, held):
    with BlockingCoordinator(db, held.agent) as coordinator, concurrent.futures.ThreadPoolExecutor() as pool:
        session = coordinator.session("s")
        stopped = pool.submit(lambda: held.started.wait() and session.stop())
        assert session.run("Hi").status == "interrupted"
        assert stopped.result()
        held.go.set()


def test_a_sync_tool_can_run_another_session_and_sees_the_callers_context(db):
    user = contextvars.ContextVar("user")

    @tool
    def delegate(ctx: ToolContext) -> str:
        return user.get() + coordinator.session("inner", agent=calling()).run("Hi").text

    with BlockingCoordinator(db, calling(delegate)) as coordinator:
        user.set("guest: ")
        coordinator.session("outer").run("Hi")
        assert coordinator.session("outer").view().calls[0].result == "guest: Done."


def test_its_own_loop_gets_an_error_and_no_deadlock(db):
    @tool
    async def blocks() -> None:
        coordinator.session("inner").send("Hi")

    @tool
    async def waits() -> None:
        coordinator.sessions.future().result()

    @tool
    async def awaits() -> int:
        return len(await asyncio.wrap_future(coordinator.sessions.future()))

    with BlockingCoordinator(db, calling(blocks, waits, awaits)) as coordinator:
        coordinator.session("s").run("Hi")
        results = [call.result for call in coordinator.session("s").view().calls]
        assert ["own event loop" in result for result in results] == [True, True, False]
        assert results[2] == "1"


def test_a_future_comes_at_once_even_while_the_loop_is_held(db):
    started, go = threading.Event(), threading.Event()

    @tool
    async def hog() -> None:
        started.set()
        go.wait()

    with BlockingCoordinator(db, calling(hog)) as coordinator:
        run = coordinator.session("s").run.future("Hi")
        started.wait()
        view = coordinator.session("s").view.future()
        assert isinstance(view, concurrent.futures.Future) and not view.done()
        go.set()
        assert run.result().status == "completed"


def test_cancelling_a_future_ends_the_wait_and_not_the_turn(db, held):
    with BlockingCoordinator(db, held.agent) as coordinator:
        run = coordinator.session("s").run.future("Hi")
        held.started.wait()
        assert run.cancel()
        assert concurrent.futures.wait([run]).done == {run}
        held.go.set()
        assert coordinator.session("s").resume().status == "completed"


def test_closing_answers_every_waiter_and_ends_every_feed(db, held):
    with BlockingCoordinator(db, held.agent, grace_seconds=0) as coordinator:
        run = coordinator.session("s").run.future("Hi")
        held.started.wait()
        feed, history = coordinator.events(), coordinator.events(follow=False)
    assert isinstance(run.exception(0), CoordinatorClosed)
    assert list(feed) == []
    with pytest.raises(CoordinatorClosed):  # a history that is cut short must not look whole
        list(history)


def test_a_feed_keeps_the_cursor_of_what_it_handed_out(db):
    with BlockingCoordinator(db, calling()) as coordinator:
        session = coordinator.session("s")
        session.run("Hi")
        whole = list(session.events(follow=False))
        with session.events() as feed:
            first = [next(feed), next(feed)]
        assert list(feed) == []
        assert first + list(session.events(after=feed.cursor, follow=False)) == whole


def test_a_stuck_subscriber_holds_up_nothing_and_then_misses_nothing(db):
    go, heard = threading.Event(), queue.SimpleQueue()
    with BlockingCoordinator(db, calling()) as coordinator:
        session = coordinator.session("s")
        session.events().subscribe(lambda record: go.wait() and record.seq and heard.put(record.seq))
        for _ in range(50):
            session.run("Hi")
        go.set()
        last = session.view().cursor
        assert [heard.get() for _ in range(last)] == list(range(1, last + 1))


def test_a_subscriber_may_make_blocking_calls(db):
    @tool(approval=True)
    def gated() -> None: ...

    ended = queue.SimpleQueue()

    def react(record):
        if record.type == "Approval.Requested":
            session.approve(record.event.call)
            ended.put(session.resume())

    with BlockingCoordinator(db, calling(gated)) as coordinator:
        session = coordinator.session("s")
        session.events().subscribe(react)
        session.send("Hi")
        assert ended.get().status == "completed"


def test_a_subscribers_exception_is_reported(db, monkeypatch):
    reported = queue.SimpleQueue()
    monkeypatch.setattr(threading, "excepthook", reported.put)
    with BlockingCoordinator(db, calling()) as coordinator:
        coordinator.events().subscribe(lambda record: 1 / 0)
        assert coordinator.session("s").run("Hi").status == "completed"
        assert reported.get().exc_type is ZeroDivisionError


def test_closing_leaves_no_thread_behind(db):
    before = set(threading.enumerate())
    with BlockingCoordinator(db, calling()) as coordinator:
        coordinator.events().subscribe(lambda record: None)
        coordinator.events()
        gc.collect()
        coordinator.session("s").run("Hi")
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()


@posix
def test_ctrl_c_ends_a_wait_and_loses_nothing(db, held):
    def interrupt():
        held.started.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with BlockingCoordinator(db, held.agent) as coordinator:
            threading.Thread(target=interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                coordinator.session("s").run("Hi")
            held.go.set()
            assert coordinator.session("s").resume().status == "completed"
    finally:
        signal.signal(signal.SIGINT, previous)


def test_at_exit_a_running_tool_finishes_and_the_turn_is_handed_off(db):
    code = """
        import atexit, threading
        started, exiting = threading.Event(), threading.Event()

        @tool
        def slow() -> str:
            started.set()
            exiting.wait()
            return "finished"

        coordinator = BlockingCoordinator(db, calling(slow))
        coordinator.events().subscribe(lambda record: None)
        coordinator.session("s").send("Hi")
        started.wait()
        atexit.register(exiting.set)
    """
    with child(code, db) as process:
        assert (process.communicate(), process.returncode) == (("", ""), 0)
    assert not os.listdir(f"{db}-owners") and not os.path.exists(f"{db}-wal")
    with BlockingCoordinator(db) as coordinator:
        view = coordinator.session("s").view()
        assert view.status != "abandoned" and view.calls[0].result == "finished"


def test_at_exit_a_tool_that_never_returns_is_left_behind(db):
    code = """
        import threading
        started = threading.Event()

        @tool
        def stuck() -> None:
            started.set()
            threading.Event().wait()

        BlockingCoordinator(db, calling(stuck), grace_seconds=0).session("s").send("Hi")
        started.wait()
    """
    with child(code, db) as process:
        assert (process.communicate(), process.returncode) == (("", ""), 0)
    with BlockingCoordinator(db) as coordinator:
        assert coordinator.session("s").view().status == "ready"


@pytest.mark.slow
def test_a_type_checker_sees_through_the_forwarding(tmp_path):
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path, "tests/embedding/types_only.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@posix
def test_a_forked_child_gets_an_error_and_can_exit(db):
    code = """
        import os
        session = BlockingCoordinator(db, calling()).session("s")
        if os.fork():
            os.wait()
            print(session.run("Hi").status)
        else:
            print(type(session.view.future().exception()).__name__)
    """
    with child(code, db) as process:
        assert process.communicate()[0].split() == ["CoordinatorClosed", "completed"]
