import anyio
import pytest

from onceward import NotFound, OwnershipLost, tool
from onceward.runtime.session import Session
from tests.turns.support import agent_of, asks, opened, outcomes, rows

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("same_process", [True, False])
async def test_overlapping_tool_calls_under_one_token_dispatch_once(db, same_process):
    effects, results, release = [], [], anyio.Event()

    @tool
    async def pay():
        effects.append(1)
        await release.wait()

    async def attempt(session):
        results.append(await session.run_tool_call(step.calls[0]))

    agent = agent_of([asks("pay"), "ok"], pay)
    async with opened(db, agent) as one, opened(db, agent) as other:
        await one.send("go", start=False)
        step = await one.run_model_call()
        async with anyio.create_task_group() as tasks:
            for session in (one, one if same_process else other) * 2:
                tasks.start_soon(attempt, session)
            while not effects:
                await other.view()
            release.set()
    assert (effects, results) == ([1], ["ok"] * 4)


async def test_a_claim_that_read_before_its_successors_claim_loses(db, monkeypatch):
    agent = agent_of(["ok"])
    async with opened(db, agent) as slow, opened(db, agent) as quick:
        await slow.send("go", start=False)

        async def operate_late(*arguments):
            await quick.run_model_call()
            return await Session._operate(slow, *arguments)

        monkeypatch.setattr(slow, "_operate", operate_late)
        with pytest.raises(OwnershipLost):
            await slow.run_model_call()
    assert len(rows(db, "Step.Claimed")) == len(agent.model.requests) == 1


async def test_a_paused_attempt_is_told_that_it_lost_and_writes_nothing(db):
    asked, wake = anyio.Event(), anyio.Event()

    async def paused(request):
        asked.set()
        await wake.wait()
        return "stale"

    async def first_attempt():
        with pytest.raises(OwnershipLost):
            await one.run_model_call()

    async with opened(db, agent_of(paused)) as one, opened(db, agent_of(["fresh"])) as other:
        await one.send("go", start=False)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(first_attempt)
            await asked.wait()
            step = await other.run_model_call()
            wake.set()
        assert (await other.seal_step(step)).result.text == "fresh"
    assert [row["text"] for row in rows(db, "Model.Replied")] == ["fresh"]


async def test_repeats_change_nothing_and_nothing_is_admitted_after_the_seal(db):
    agent = agent_of([asks("pay", "pay"), "ok"], tool(lambda: "paid", name="pay"))
    async with opened(db, agent) as session:
        assert await session.run_model_call() is None
        await session.send("go", start=False)
        step = await session.run_model_call(1)
        assert await session.run_model_call(1) == step
        assert await session.run_tool_call(step.calls[0]) == "ok"
        seal = await session.seal_step(step)
        before = rows(db)
        assert await session.seal_step(step) == seal
        assert await session.run_model_call(1) is None
        assert [await session.run_tool_call(call) for call in step.calls] == ["ok", "cancelled"]
        assert (rows(db), len(agent.model.requests)) == (before, 1)
        with pytest.raises(NotFound):
            await session.run_model_call(3)
        assert (await session.seal_step(await session.run_model_call(seal.next_step))).result.text == "ok"


async def test_an_approval_stands_between_the_model_call_and_the_tool_call(db):
    async with opened(
        db, agent_of([asks("pay")], tool(lambda: "paid", name="pay", approval=True))
    ) as session:
        await session.send("go", start=False)
        step = await session.run_model_call()
        assert await session.run_tool_call(step.calls[0]) is None
        [approval] = (await session.seal_step(step)).result.approvals
        assert (await session.view()).status == "waiting"
        await session.approve(approval.call_id)
        assert await session.run_tool_call(step.calls[0]) == "ok"
        assert (await session.seal_step(step)).next_step == 2


async def test_a_handle_is_dead_after_a_takeover_or_a_deletion(db):
    agent = agent_of([asks("pay"), "ok"], tool(lambda: "paid", name="pay", approval=True))
    async with opened(db, agent) as one, opened(db, agent) as other:
        await one.send("go", start=False)
        step = await one.run_model_call()
        await other.resume(take_over=True)
        for operation in (one.run_tool_call(step.calls[0]), one.seal_step(step)):
            with pytest.raises(OwnershipLost):
                await operation
        await other.delete()
        await other.send("go", start=False)
        await other.run_model_call()
        with pytest.raises(NotFound):
            await one.seal_step(step)
    assert outcomes(db) == []
