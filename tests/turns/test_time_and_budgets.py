import anyio
import attrs
import pytest
import trio

from onceward import Agent, BadSetting, Budget, Retry, tool
from onceward.models import ModelError, Reply, Usage
from tests.turns.support import (
    InlineHost,
    agent_of,
    asks,
    call,
    on_a_fake_clock,
    opened,
    outcomes,
    rows,
    until,
)


@tool
async def work(seconds: float):
    await anyio.sleep(seconds)


HUNDRED = Usage(90, 10)


def endless(lasts=10, usage=HUNDRED, **budget):
    return agent_of(
        lambda request: asks(call("work", seconds=lasts), usage=usage), work, budget=Budget(**budget)
    )


def timed(db, agent):
    return opened(db, agent, host=InlineHost())


@pytest.mark.parametrize(
    ("bound", "value", "calls"),
    [
        ("tokens", 250, ["ok"] * 3),
        ("steps", 3, ["ok"] * 3),
        ("seconds", 25, ["ok"] * 3),
        ("hard_seconds", 25, ["ok", "ok", "interrupted"]),
        ("session_tokens", 250, ["ok"] * 3),
        ("session_seconds", 25, ["ok"] * 3),
    ],
)
def test_each_bound_ends_the_turn_and_only_session_bounds_outlast_it(db, bound, value, calls):
    @on_a_fake_clock
    async def check(db):
        agent = endless(**{bound: value})
        async with timed(db, agent) as session:
            result = await session.run("go")
        assert (result.status, result.bound, outcomes(db)) == ("over_budget", bound, calls)
        async with timed(db, agent) as session:
            assert (await session.run("again")).bound == bound
        assert len(agent.model.requests) == (3 if bound.startswith("session") else 6)

    check(db)


@on_a_fake_clock
async def test_missing_usage_is_estimated_and_still_trips_the_budget(db):
    async with timed(db, endless(0, None, tokens=500)) as session:
        result = await session.run("go")
    assert (result.bound, result.usage.estimated) == ("tokens", True)


@on_a_fake_clock
async def test_retries_back_off_obey_retry_after_and_are_charged(db):
    times = []

    def script(request):
        times.append(anyio.current_time())
        raise ModelError("busy", retry_after=[None, None, 40, 9999][len(times) - 1], usage=Usage(5, 0))

    async with timed(db, agent_of(script, model_retry=Retry(9, backoff=8))) as session:
        result = await session.run("go")
    assert (
        6 <= times[1] - times[0] <= 9 and 12 <= times[2] - times[1] <= 17 and 40 <= times[3] - times[2] <= 41
    )
    assert (result.status, result.usage) == ("failed", Usage(20, 0)) and "9999 s" in result.error


@on_a_fake_clock
async def test_a_silent_stream_times_out_and_a_slow_one_does_not(db):
    class Stalls:
        name, attempts = "stalls", 0

        async def respond(self, request, emit):
            self.attempts += 1
            for _ in range(5):
                emit("piece ")
                await anyio.sleep(8 if self.attempts > 1 else 12)
            return Reply("whole")

    async with timed(db, Agent(Stalls(), model_idle_seconds=10)) as session:
        assert (await session.run("go")).text == "whole"
    assert [row["error"] for row in rows(db, "Model.Failed")] == ["the model was silent for 10 s"]


@on_a_fake_clock
async def test_a_timeout_that_really_ends_a_tool_is_interrupted(db):
    limited = tool(work.__wrapped__, timeout=5)
    async with timed(
        db, agent_of([asks(call("work", seconds=9), call("work", seconds=4)), "ok"], limited)
    ) as session:
        assert (await session.run("go")).status == "completed"
    assert outcomes(db) == ["interrupted", "ok"]


@on_a_fake_clock
async def test_waiting_for_a_person_is_free_and_the_turns_budget_binds_whoever_resumes(db):
    gated = tool(work.__wrapped__, approval=True, timeout=5)
    agent = attrs.evolve(endless(4, hard_seconds=60, steps=2), tools=[gated])
    async with timed(db, agent) as session:
        [approval] = (await session.run("go")).approvals
        await anyio.sleep(50)
        await session.approve(approval.call_id)
        [approval] = (await session.resume()).approvals
    await anyio.sleep(8 * 3600)
    async with timed(db, attrs.evolve(agent, budget=Budget())) as session:
        await session.approve(approval.call_id)
        assert ((await session.resume()).bound, outcomes(db)) == ("steps", ["ok", "ok"])
        assert (await session.view()).seconds == pytest.approx(8, abs=0.1)


@on_a_fake_clock
async def test_a_sleeping_laptop_is_not_charged(db):
    def script(request):
        if len(agent.model.requests) == 1:
            trio.lowlevel.current_clock().jump(3600)
            raise ModelError("the connection dropped")
        return "ok"

    agent = agent_of(script, budget=Budget(hard_seconds=60))
    async with timed(db, agent) as session:
        assert (await session.run("go")).status == "completed"


@on_a_fake_clock
async def test_a_slow_tool_is_never_taken_for_a_dead_one(db):
    agent = agent_of([asks(call("work", seconds=600)), "ok"], work)
    async with timed(db, agent) as owner, timed(db, agent) as rival:
        await owner.send("go")
        await until(rival, "Tool.Admitted")
        assert (await rival.resume()).status == "completed"
    assert (outcomes(db), len({row["owner"] for row in rows(db, "Step.Claimed")})) == (["ok"], 1)


def test_a_budget_is_read_from_the_environment():
    environ = {"ONCEWARD_BUDGET_TOKENS": " 50_000 ", "ONCEWARD_BUDGET_HARD_SECONDS": "1.5", "PATH": "x"}
    assert Budget.from_env(environ) == Budget(tokens=50_000, hard_seconds=1.5)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("SECONDS", text) for text in ("", "soon", "0", "-1", "nan", "inf", "1,5")),
        ("STEPS", "2.5"),
        ("TOKEN", "5"),
    ],
)
def test_an_unreadable_setting_refuses_to_start_and_is_named(name, text):
    with pytest.raises(BadSetting, match=f"ONCEWARD_BUDGET_{name}"):
        Budget.from_env({f"ONCEWARD_BUDGET_{name}": text})


@pytest.mark.parametrize("value", [0, -1, True, "5", 2.5])
def test_an_unusable_bound_is_refused(value):
    with pytest.raises(BadSetting, match="tokens"):
        Budget(tokens=value)
