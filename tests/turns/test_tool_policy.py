import threading

import anyio
import pytest

from onceward import Retry, ToolContext, tool
from tests.turns.support import agent_of, asks, call, opened, outcomes, rows, until

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(("attempts", "outcome"), [(2, "error"), (3, "ok")])
async def test_retries_are_counted_in_the_log_and_get_fresh_arguments(db, attempts, outcome):
    seen = []

    @tool(idempotent=True, retry=Retry(attempts, backoff=0.001))
    def flaky(ctx: ToolContext, items: list[int]):
        seen.append((ctx.attempt, items.pop(), ctx.idempotency_key))
        if ctx.attempt < 3:
            raise OSError("try again")

    async with opened(db, agent_of([asks(call("flaky", items=[7])), "ok"], flaky)) as session:
        await session.run("go")
    assert seen == [(attempt + 1, 7, seen[0][2]) for attempt in range(attempts)]
    assert (outcomes(db), len(rows(db, "Tool.Failed"))) == ([outcome], attempts - 1)


async def test_a_stop_during_a_tools_backoff_keeps_its_error(db):
    flaky = tool(lambda: 1 / 0, name="flaky", idempotent=True, retry=Retry(3, backoff=30))
    async with opened(db, agent_of([asks("flaky")], flaky)) as session:
        await session.send("go")
        await until(session, "Tool.Failed")
        await session.stop()
    assert outcomes(db) == ["error"]


async def test_a_timed_out_thread_is_unknown_and_nothing_overlaps_it(db):
    release, runs = threading.Event(), []

    @tool(timeout=0.01, idempotent=True, retry=3, serial=True)
    def stuck(n: int):
        runs.append(n)
        release.wait()
        return "late"

    async with opened(db, agent_of([asks(call("stuck", n=1), call("stuck", n=2)), "ok"], stuck)) as session:
        assert len((await session.run("go")).unknown) == 1
        release.set()
        assert (await until(session, "Tool.Resolved")).text == "late"
    assert (runs, outcomes(db)) == ([1], ["unknown", "cancelled"])


@pytest.mark.parametrize(
    ("policy", "options", "most"),
    [
        ({}, {}, 6),
        ({"serial": True}, {}, 1),
        ({"serial": lambda n: n % 2}, {}, 2),
        ({}, {"serial_tools": True}, 1),
        ({}, {"max_concurrent_calls": 4}, 4),
    ],
)
async def test_calls_overlap_as_far_as_their_policy_allows_and_in_order(db, policy, options, most):
    running, peaks, started, full = set(), [], [], anyio.Event()

    @tool(**policy)
    async def edit(n: int):
        running.add(n)
        started.append(n)
        peaks.append(len(running))
        if len(running) == most:
            full.set()
        await full.wait()
        await session.view()
        running.remove(n)

    async with opened(
        db, agent_of([asks(*(call("edit", n=n) for n in range(6))), "ok"], edit, **options)
    ) as session:
        await session.run("go")
    assert max(peaks) == most
    assert [[n for n in started if n % 2 == side] for side in (0, 1)] == [[0, 2, 4], [1, 3, 5]]


async def test_a_quick_result_is_recorded_while_its_sibling_still_runs(db):
    @tool
    async def slow():
        await until(session, "Tool.Settled", 2)

    @tool
    async def quick():
        pass

    async with opened(db, agent_of([asks("quick", "slow", "quick"), "ok"], quick, slow)) as session:
        assert (await session.run("go")).status == "completed"
