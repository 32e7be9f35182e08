"""What a desktop host relies on: true statuses, a second process, quiet when idle, and a light import."""

import sqlite3
import threading
from contextlib import closing

import pytest
import trio.testing

from onceward import BlockingCoordinator, Coordinator, tool
from onceward.runtime.host import Host
from onceward.runtime.storage import Storage
from tests.embedding.agents import calling, child

HOLDS = """
    @tool
    def hold() -> None:
        print("holding")
        sys.stdin.readline()

    coordinator = BlockingCoordinator(db, calling(hold), grace_seconds=0)
    print(coordinator.session("s").run("Go").status)
"""


def statuses(coordinator):
    return {info.name: info.status for info in coordinator.sessions()}


def wait_for(feed, kind):
    return next(record for record in feed if record.type == kind)


def test_a_killed_process_shows_as_abandoned_until_someone_resumes(db):
    with BlockingCoordinator(db, calling()) as coordinator:
        session = coordinator.session("s")
        with child(HOLDS, db) as process:
            assert process.stdout.readline() == "holding\n"
            assert (session.view().status, session.view().calls[0].status) == ("running", "running")
            assert coordinator.resume_all() == []
        assert (session.view().status, session.view().calls[0].status) == ("abandoned", "abandoned")
        assert [info.name for info in coordinator.sessions(status="abandoned")] == ["s"]
        assert coordinator.sessions(status="running") == []
        [result] = coordinator.resume_all()
        assert (result.status, len(result.unknown)) == ("completed", 1)
        assert statuses(coordinator) == {"s": "idle"}


def test_sessions_are_listed_and_paged_by_status(db):
    @tool(approval=True)
    def gated() -> None: ...

    with BlockingCoordinator(db, calling()) as coordinator:
        for number in range(5):
            coordinator.session(f"idle-{number}").run("Go")
            coordinator.session(f"waiting-{number}", agent=calling(gated)).run("Go")
            coordinator.session(f"ready-{number}").send("Go", start=False)
        for status in ("idle", "waiting", "ready"):
            names, before = [], None
            while page := coordinator.sessions(status=status, limit=2, before=before):
                names, before = names + [info.name for info in page], page[-1].position
            assert names == [f"{status}-{number}" for number in reversed(range(5))]
        assert {result.session for result in coordinator.resume_all()} == {f"ready-{n}" for n in range(5)}


def test_a_second_process_with_no_agent_watches_sends_and_stops(db):
    with BlockingCoordinator(db) as coordinator:
        session = coordinator.session("s")
        feed = session.events()
        with child(HOLDS, db) as process:
            wait_for(feed, "Tool.Admitted")
            assert process.stdout.readline() == "holding\n"
            session.send("Later")
            assert session.stop()
            assert process.stdout.readline() == "interrupted\n"
        assert wait_for(feed, "Turn.Ended").event.status == "interrupted"
        assert [item.text for item in session.view().inbox] == ["Later"]


def test_a_second_process_approves(db):
    code = """
        @tool(approval=True)
        def gated() -> str:
            return "ran"

        session = BlockingCoordinator(db, calling(gated)).session("s")
        session.send("Go")
        next(record for record in session.events() if record.type == "Approval.Decided")
        session.resume()
    """
    with BlockingCoordinator(db) as coordinator, child(code, db):
        feed = coordinator.events()
        asked = wait_for(feed, "Approval.Requested")
        assert coordinator.session(asked.session).approve(asked.event.call) == "approved"
        assert wait_for(feed, "Tool.Settled").event.text == "ran"


@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.anyio
async def test_an_idle_coordinator_writes_nothing_and_sleeps(db, monkeypatch):
    ticks, news = [], Storage.news
    monkeypatch.setattr(Storage, "news", lambda storage: ticks.append(1) or news(storage))
    monkeypatch.setattr(Host, "tick_seconds", 0.001)
    async with Coordinator(db, calling()) as coordinator:
        await coordinator.session("s").run("Go")
        with closing(sqlite3.connect(db)) as outside:
            version = outside.execute("PRAGMA data_version").fetchall()
            feed = coordinator.events()
            while len(ticks) < 50:
                await coordinator.session("s").view()
                await coordinator.session("unused").view()
                await coordinator.sessions()
            await feed.aclose()
            await trio.testing.wait_all_tasks_blocked(0.02)  # never returns while anything wakes on each tick
            assert outside.execute("PRAGMA data_version").fetchall() == version


@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.anyio
async def test_a_follower_leaves_the_loop_asleep_until_another_coordinator_writes(db, monkeypatch):
    monkeypatch.setattr(Host, "tick_seconds", 0.001)
    async with Coordinator(db) as watcher, Coordinator(db) as other:
        feed = watcher.events()
        for text in ("one", "two"):
            await trio.testing.wait_all_tasks_blocked(0.02)
            await other.session("s").send(text)
            while (record := await anext(feed)).type != "Input.Admitted":
                pass
            assert record.event.text == text
    for thread in threading.enumerate():
        if thread.name == "onceward-lookout":
            await trio.to_thread.run_sync(thread.join)  # never returns if it outlives its coordinator


def test_a_coordinator_opened_on_a_thread_that_has_ended_still_works(db):
    opened = []
    thread = threading.Thread(target=lambda: opened.append(BlockingCoordinator(db, calling())))
    thread.start()
    thread.join()
    with opened[0] as coordinator:
        assert coordinator.session("s").run("Go").status == "completed"


def test_importing_loads_nothing_heavy(db):
    code = """
        import onceward.models, onceward.testing
        print(*sys.modules)
    """
    with child(code, db) as process:
        loaded = set(process.communicate()[0].split())
    heavy = {"asyncio", "click", "filelock", "rich", "sqlite_utils", "structlog"}
    extras = {"anthropic", "hypothesis", "mcp", "openai", "psutil", "pydantic", "trio"}
    assert "onceward" in loaded and loaded & (heavy | extras) == set()
