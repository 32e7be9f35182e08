import threading

import anyio
import attrs
import pytest

from onceward import Agent, CoordinatorClosed, ToolContext, tool
from onceward.models import ModelError
from tests.turns.support import agent_of, asks, opened, outcomes, rows, until

pytestmark = pytest.mark.anyio


@tool
async def hang():
    await anyio.sleep_forever()


class Streams:
    name = "streams"

    def __init__(self, kind):
        self.kind, self.streamed = kind, anyio.Event()

    async def respond(self, request, emit):
        for number in range(50):
            emit(f"{number} ", self.kind)
        self.streamed.set()
        await anyio.sleep_forever()


@pytest.mark.parametrize("kind", ["text", "reasoning", "arguments"])
async def test_a_stop_keeps_the_text_already_shown_and_never_an_empty_message(db, kind):
    model, shown = Streams(kind), "".join(f"{number} " for number in range(50)) if kind == "text" else ""
    async with opened(db, Agent(model)) as session:
        await session.send("go")
        await model.streamed.wait()
        assert (await session.view()).streaming == shown
        assert await session.stop()
    agent = agent_of(lambda request: "ok")
    async with opened(db, agent) as session:
        result = await session.resume()
        assert (result.status, result.text, result.usage.estimated) == ("interrupted", shown, True)
        await session.run("next")
    partial = [(m.text, m.mark) for m in agent.model.requests[0].messages if m.role == "assistant"]
    assert partial == ([(shown, "partial")] if shown else [])


async def test_a_stop_cuts_a_backoff(db):
    def script(request):
        raise ModelError("slow down", retry_after=250)

    async with opened(db, agent_of(script)) as session:
        await session.send("go")
        await until(session, "Model.Failed")
        await session.stop()
        assert (await session.resume()).status == "interrupted"


@pytest.mark.parametrize("from_elsewhere", [False, True])
async def test_a_stop_closes_each_call_with_its_truthful_outcome(db, from_elsewhere, monkeypatch):
    monkeypatch.setattr("onceward.runtime.crew.STOP_GRACE_SECONDS", 0.3)  # for a machine under load
    release, started = threading.Event(), threading.Barrier(3)

    @tool
    def polite(ctx: ToolContext):
        started.wait()
        ctx.wait(600)
        ctx.raise_if_stopped()

    @tool(serial=True)
    def stubborn():
        started.wait()
        release.wait()
        return "finished after all"

    @tool
    async def finishes():
        try:
            await anyio.sleep_forever()
        except anyio.get_cancelled_exc_class():
            return "done anyway"

    tools = [
        hang,
        polite,
        stubborn,
        tool(lambda: 1, name="queued", serial=True),
        tool(lambda: 1, name="gated", approval=True),
        finishes,
    ]
    agent = agent_of([asks(*(each.name for each in tools)), "ok"], *tools)
    async with opened(db, agent) as session, opened(db) as elsewhere:
        await session.send("go")
        await anyio.to_thread.run_sync(started.wait)
        await (elsewhere if from_elsewhere else session).stop()
        result = await session.resume()
        assert outcomes(db) == ["interrupted", "interrupted", "unknown", "cancelled", "cancelled", "ok"]
        assert (result.status, [call.name for call in result.unknown]) == ("interrupted", ["stubborn"])
        assert await session.approve(rows(db, "Approval.Withdrawn")[0]["call"]) == "withdrawn"

        release.set()
        await until(session, "Tool.Resolved")
        assert (await session.run("next")).status == "completed"
        assert (await session.view()).unknown == []
    *_, told, prompt = agent.model.saw()
    assert (
        "finished after all" in told
        and prompt == "next"
        and agent.model.saw("tool")[2].startswith("[unknown]")
    )


async def test_a_stop_on_an_idle_session_is_harmless(db):
    async with opened(db, agent_of(["ok"])) as session:
        assert not await session.stop()
        assert rows(db) == []
        assert (await session.run("go")).status == "completed"


async def test_a_stop_leaves_queued_input_queued_until_it_is_wanted(db):
    agent = agent_of([asks("hang"), "one", "two"], hang)
    async with opened(db, agent) as session:
        await session.send("go")
        await until(session, "Tool.Admitted")
        receipts = [await session.send(text) for text in "abc"]
        await session.stop()
    async with opened(db, agent) as session:
        assert (await session.resume()).status == "interrupted"
        assert [item.text for item in (await session.view()).inbox] == ["a", "b", "c"]
        assert [await session.withdraw(receipts[1].id) for _ in range(2)] == [True, False]
        assert (await session.resume(queued=True)).text == "one"
        assert (await session.run("c", id=receipts[2].id)).text == "two"
        assert "withdrawn" in (await session.run("b", id=receipts[1].id)).error
    assert agent.model.saw("user") == ["go", "a", "c"]


async def test_a_steer_lands_after_the_results_and_a_queued_input_gets_its_own_turn(db):
    @tool
    async def work():
        await elsewhere.send("later")
        await elsewhere.send("turn left", mode="steer")
        return "worked"

    async def script(request):
        if len(request.messages) == 4:
            await elsewhere.send("and right", mode="steer")
        return asks("work") if len(request.messages) == 1 else "ok"

    agent = agent_of(script, work)
    async with opened(db, agent) as session, opened(db) as elsewhere:
        assert (await session.run("go")).turn == 1
        assert (await until(session, "Turn.Ended", 2)).status == "completed"
    assert agent.model.saw() == ["go", "", "worked", "turn left", "ok", "and right", "ok", "later"]


async def test_cancelling_a_waiter_does_not_touch_the_turn(db):
    release = anyio.Event()

    @tool
    async def work():
        waiter.cancel()
        await release.wait()

    async with opened(db, agent_of([asks("work"), "ok"], work)) as session:
        with anyio.CancelScope() as waiter:
            await session.run("go")
        release.set()
        assert (await until(session, "Turn.Ended")).status == "completed"
    assert outcomes(db) == ["ok"]


async def test_closing_lets_a_running_tool_finish_and_starts_nothing_more(db):
    @tool(serial=True)
    async def work():
        while True:
            try:
                await session.view()
            except CoordinatorClosed:
                return "finished"

    agent = agent_of([asks("work", "work"), "ok"], work)
    with anyio.CancelScope() as host:
        async with opened(db, agent, grace_seconds=60) as session:
            await session.send("go")
            await until(session, "Tool.Admitted")
            host.cancel()
            await anyio.sleep_forever()
    assert outcomes(db) == ["ok"]
    async with opened(db, attrs.evolve(agent, tools=[tool(lambda: "later", name="work")])) as successor:
        assert (await successor.view()).status == "ready"
        assert (await successor.resume()).status == "completed"
    assert agent.model.saw("tool") == ["finished", "later"]


async def test_a_hand_off_leaves_calls_as_it_found_them_and_is_no_recovery(db):
    async def wait():
        with pytest.raises(CoordinatorClosed):
            await session.run("go", id="once")

    agent = agent_of([asks("hang"), "ok"], hang)
    async with anyio.create_task_group() as tasks, opened(db, agent) as session:
        tasks.start_soon(wait)
        await until(session, "Tool.Admitted")
    assert [row["type"] for row in rows(db)[-2:]] == ["Tool.Admitted", "Step.Released"]
    async with opened(db, agent) as session:
        assert len((await session.resume()).unknown) == 1
    assert not any(row.get("recovery") for row in rows(db, "Step.Claimed"))
