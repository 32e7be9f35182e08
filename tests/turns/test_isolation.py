"""One caller's deps, mistakes and shutdown must not become another's."""

import asyncio
import contextvars
import gc
import sqlite3
import threading
from contextlib import closing, suppress

import anyio
import pytest

from onceward import NOT_RUN, Coordinator, CoordinatorClosed, SessionBusy, ToolContext, tool
from onceward.models import ModelError, Opaque, Reply, Usage
from onceward_eventlog.errors import DatabaseBusy, DatabaseDamaged
from onceward_eventlog.writer import Writer
from tests.turns.support import agent_of, asks, opened, outcomes, rows, until

pytestmark = pytest.mark.anyio


def once(name):
    return lambda request: "ok" if request.messages[-1].role == "tool" else asks(name)


async def test_each_turn_runs_with_the_deps_and_context_of_whoever_sent_it(db):
    user, seen, release = contextvars.ContextVar("user"), [], anyio.Event()

    @tool
    async def whoami(ctx: ToolContext[str]):
        await release.wait()
        seen.append((ctx.deps, user.get()))

    async with Coordinator(db, agent_of(once("whoami"), whoami)) as coordinator:
        for name in ("alice", "bob", "carol"):
            user.set(name)
            await coordinator.session("s", deps=name).send("go")
        release.set()
        await until(coordinator.session("s"), "Turn.Ended", 3)
    assert seen == [(name, name) for name in ("alice", "bob", "carol")]


async def test_a_thread_that_outlives_a_hand_off_is_never_said_not_to_have_run(db):
    release = threading.Event()
    pay = tool(lambda: release.wait(), name="pay", reconcile=lambda: NOT_RUN)
    async with opened(db, agent_of(once("pay"), pay)) as session:
        await session.send("go")
        await until(session, "Tool.Admitted")
    async with opened(db, agent_of(once("pay"), pay)) as session:
        await session.resume()
    release.set()
    assert outcomes(db) == ["unknown"]


@pytest.mark.parametrize("during", ["Step.Claimed", "Tool.Admitted"])
def test_the_event_loop_shutting_down_is_a_hand_off(db, during):
    release = threading.Event()

    async def script(request):
        return asks("pay") if during == "Tool.Admitted" else await anyio.sleep_forever()

    async def serve(reached):
        async with opened(db, agent_of(script, tool(lambda: release.wait(), name="pay"))) as session:
            await session.send("go")
            await until(session, during)
            reached.set()
            await anyio.sleep_forever()

    async def main():
        task = asyncio.create_task(serve(reached := asyncio.Event()))
        await reached.wait()
        return task

    assert asyncio.run(main()).cancelled()
    release.set()
    assert (rows(db, "Tool.Settled", "Turn.Ended"), rows(db)[-1]["type"]) == ([], "Step.Released")


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")  # asyncio drops tasks not yet started
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_ctrl_c_inside_an_async_tool_reaches_the_host(db, backend):
    @tool
    async def interrupted():
        raise KeyboardInterrupt

    async def main():
        async with opened(db, agent_of(once("interrupted"), interrupted)) as session:
            await session.run("go")

    with pytest.raises(KeyboardInterrupt):
        anyio.run(main, backend=backend)
    gc.collect()
    assert "error" not in outcomes(db)


class Text(str):
    pass


@pytest.mark.parametrize(
    "answer",
    [
        ModelError("x", "rate_limit"),
        ModelError("x", usage=Usage(1.5)),
        Reply("x", usage=Usage(estimated=1)),
        Reply(Text("x"), opaque=Opaque("\ud800", "")),
    ],
)
async def test_a_bad_value_from_a_model_fails_its_turn_and_no_more(db, answer):
    def script(request):
        if isinstance(answer, ModelError):
            raise answer
        return answer

    async with opened(db, agent_of(script)) as session:
        assert (await session.run("go")).status == "failed"
    async with opened(db, agent_of(lambda request: Reply(Text("ok")))) as session:
        assert (await session.run("again")).text == "ok"


async def test_a_bad_request_fails_alone(db):
    @tool
    async def work():
        for bad in (session.exclude([2]), session.result([2]), session.run("me too")):
            with pytest.raises((TypeError, LookupError, SessionBusy)):
                await bad

    async with opened(db, agent_of(once("work"), work)) as session:
        assert ((await session.run("go")).status, outcomes(db)) == ("completed", ["ok"])


async def test_a_damaged_session_can_still_be_deleted(db):
    async with opened(db, agent_of(["ok"])) as session:
        await session.run("go")
    with closing(sqlite3.connect(db)) as client:
        client.executescript("DROP TRIGGER log_never_changes; UPDATE log SET data = '{' WHERE seq = 3")
    async with opened(db, agent_of(["ok"])) as session:
        with pytest.raises(DatabaseDamaged):
            await session.view()
        await session.delete()
        assert (await session.run("go")).status == "completed"


async def test_a_reply_for_a_deleted_session_never_reaches_its_namesake(db):
    asked, wake, hold = anyio.Event(), anyio.Event(), anyio.Event()

    async def slow(request):
        asked.set()
        with anyio.CancelScope(shield=True):
            await wake.wait()
        return "stale"

    async def held(request):
        await hold.wait()
        return "fresh"

    async with opened(db, agent_of(slow)) as old, opened(db, agent_of(["ok"])) as successor:
        await old.send("go")
        await asked.wait()
        await successor.resume(take_over=True)
        await successor.delete()
        async with opened(db, agent_of(held)) as new:
            await new.send("anew")
            wake.set()
            await old.view()
            hold.set()
            assert (await new.resume()).text == "fresh"


async def test_a_decline_keeps_the_call_behind_it_from_running_and_the_next_message_goes_through(db):
    tools = [tool(lambda: 1, name="backup", approval=True), tool(lambda: 1, name="wipe")]
    async with opened(db, agent_of([asks("backup", "wipe"), "ok"], *tools, serial_tools=True)) as session:
        await session.decline((await session.run("go")).approvals[0].call_id)
        await session.send("next")
        assert (await until(session, "Turn.Ended", 2)).status == "completed"
    assert outcomes(db) == ["declined", "cancelled"]


async def test_a_tools_late_word_is_recorded_even_after_a_person_has_spoken(db):
    release = threading.Event()
    pay = tool(lambda: release.wait() and "paid", name="pay", timeout=0.01)
    async with opened(db, agent_of(once("pay"), pay)) as session:
        [call] = (await session.run("go")).unknown
        await session.resolve(call.call_id, "cancelled")
        release.set()
        await until(session, "Tool.Resolved", 2)
        assert (await session.result(call.call_id)).text == "paid"


async def test_a_follower_whose_caller_has_its_answer_takes_nothing_over(db):
    release = anyio.Event()

    async def script(request):
        await (release.wait() if len(request.messages) == 1 else anyio.sleep_forever())
        return "ok"

    other = agent_of(lambda request: "taken")
    async with opened(db, other) as follower:
        async with opened(db, agent_of(script)) as owner, anyio.create_task_group() as tasks:
            for text in ("one", "two"):
                await owner.send(text)
            tasks.start_soon(follower.resume)
            for _ in range(2):
                await follower.view()
            release.set()
        assert ((await follower.view()).status, other.model.requests) == ("ready", [])


async def test_an_approval_predicate_sees_the_senders_context_whoever_is_watching(db):
    role = contextvars.ContextVar("role")

    async def watch():
        role.set("admin")
        while True:
            await session.view()

    async def script(request):
        await session.view()
        return asks("wipe")

    wipe = tool(lambda: 1, name="wipe", approval=lambda: role.get() != "admin")
    role.set("guest")
    async with opened(db, agent_of(script, wipe)) as session, anyio.create_task_group() as tasks:
        tasks.start_soon(watch)
        for _ in range(20):
            assert (await session.run("go")).status == "waiting"
            await session.stop()
        tasks.cancel_scope.cancel()
    assert rows(db, "Tool.Admitted") == []


async def test_senders_keep_their_deps_through_an_approval_and_out_of_the_cache(db):
    seen = []

    @tool(approval=True)
    async def whoami(ctx: ToolContext[str]):
        seen.append(ctx.deps)

    async with Coordinator(db, agent_of(once("whoami"), whoami)) as coordinator:
        alice, bob, carol = (coordinator.session("s", deps=name) for name in ("alice", "bob", "carol"))
        [approval] = (await alice.run("go")).approvals
        await bob.send("go")
        for number in range(200):
            await coordinator.session(str(number)).view()
        await carol.approve(approval.call_id, always=True)
        await carol.run("go")
    assert seen == ["alice", "bob", "carol"]


async def test_a_result_whose_commit_fails_during_a_close_is_written_within_the_grace(db, monkeypatch):
    monkeypatch.setattr("onceward.runtime.live._RETRY_WRITE_SECONDS", 0)
    faults, append = [], Writer.append

    def flaky(writer, appends):
        if faults:
            raise faults.pop()
        return append(writer, appends)

    @tool
    async def pay():
        with suppress(CoordinatorClosed):
            while await session.view():
                pass
        faults.append(DatabaseBusy())

    monkeypatch.setattr(Writer, "append", flaky)
    async with opened(db, agent_of(once("pay"), pay), grace_seconds=60) as session:
        await session.send("go")
        await until(session, "Tool.Admitted")
    assert (faults, outcomes(db)) == ([], ["ok"])
