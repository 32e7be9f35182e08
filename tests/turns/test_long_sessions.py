import sqlite3
from contextlib import closing

import anyio
import attrs
import pytest

from onceward import Budget, NotFound, OutcomeUnknown, ToolContext, tool
from onceward.core.history import History
from onceward.models import Message, ModelError, Reply, Usage
from onceward.runtime import loading
from onceward_eventlog.errors import SessionExists
from tests.turns.support import agent_of, asks, call, opened, rows, until

pytestmark = pytest.mark.anyio


@tool
async def fetch(n: int):
    return f"page {n} " + "x" * 400


def size(request):
    return History(request.messages).tokens


def worker(steps, provider_window=None, **options):
    """Fetches `steps` pages, two at a time, whatever the history has become."""
    left = iter(range(steps))

    def script(request):
        if provider_window and size(request) > provider_window:
            raise ModelError("prompt is too long", "overflow")
        if request.purpose == "summary":
            return Reply("pages were fetched", usage=Usage(7, 3))
        n = next(left, None)
        return "done" if n is None else asks(call("fetch", n=n), call("fetch", n=-n))

    return agent_of(script, fetch, **options)


@pytest.mark.parametrize("window", [300, 700, 1000, 3000])
async def test_compaction_keeps_requests_inside_the_window_and_originals_readable(db, window):
    agent = worker(40, context_window=window)
    async with opened(db, agent) as session:
        result = await session.run("go")
        assert (await session.result(rows(db, "Tool.Called")[0]["call"])).text.startswith("page 0")
    assert result.status == "completed" and max(map(size, agent.model.requests)) <= window
    last = agent.model.requests[-1].messages
    assert (last[0].mark, last[-2].text[:7]) == ("summary", "page 39")
    charged = [row["usage"] for row in rows(db, "History.Compacted", "Model.Replied")]
    assert result.usage.input_tokens == sum(usage["input_tokens"] for usage in charged)


async def test_an_overflow_compacts_even_with_no_window_set(db):
    async with opened(db, worker(30, provider_window=1500)) as session:
        assert (await session.run("go")).status == "completed"
    assert len(rows(db, "History.Compacted")) >= 3


async def test_a_prompt_too_long_for_the_model_fails_alone(db):
    async with opened(db, worker(0, provider_window=1500)) as session:
        result = await session.run("x" * 20_000)
        assert (result.status, result.error) == ("failed", "prompt is too long")
        assert (await session.run("shorter")).status == "completed"


async def test_compaction_on_request_is_atomic_and_never_hides_an_unknown_call(db):
    @tool
    def wire(to: str):
        raise OutcomeUnknown

    async def dies(request):
        summarising.set()
        await anyio.sleep_forever()

    summarising = anyio.Event()
    async with opened(db, agent_of([asks(call("wire", to="Oslo")), "hm"], wire)) as session:
        await session.run("go")
    async with anyio.create_task_group() as tasks, opened(db, agent_of(dies)) as session:
        tasks.start_soon(session.compact)
        await summarising.wait()
        tasks.cancel_scope.cancel()
    agent = agent_of(lambda request: "a summary that forgets")
    async with opened(db, agent) as session:
        assert len((await session.view()).messages) == 3
        assert (await session.resume()).status == "completed"
        await session.run("next")
    summary, _ = agent.model.saw()
    assert "Oslo" in summary and agent.model.requests[-1].stable_from == 1


async def test_a_checkpoint_spares_the_replay_and_is_disposable(db, monkeypatch):
    gated = tool(lambda: 1, name="gated", approval=True)
    async with opened(db, worker(300, context_window=1000)) as session:
        await session.run("go")
    async with opened(db, agent_of(lambda request: asks("gated"), gated, budget=Budget(steps=9))) as session:
        await session.run("wait")
        await session.send("queued")
        for _ in range(200):
            await session.withdraw((await session.send("dropped")).id)
        expected = await session.view()

    folded, fold = [], loading.fold
    monkeypatch.setattr(loading, "fold", lambda state, event: folded.append(1) or fold(state, event))
    for damage, most in [
        ("SELECT 1", 400),
        ("UPDATE checkpoints SET state = CAST(replace(state, 'queued', 'QUEUED') AS BLOB)", None),
        ("DELETE FROM checkpoints", None),
    ]:
        with closing(sqlite3.connect(db)) as client:
            client.executescript(damage)
        folded.clear()
        async with opened(db) as session:
            assert await session.view() == expected
        assert len(folded) < most if most else len(folded) == expected.cursor


async def test_a_refused_item_can_be_excluded(db):
    def script(request):
        if any("poison" in message.text for message in request.messages):
            raise ModelError("refused", "fatal")
        return asks("give") if len(request.messages) == 1 else "ok"

    async with opened(db, agent_of(script, tool(lambda: "poison", name="give"))) as session:
        assert [(await session.run(text)).status for text in ("go", "more poison")] == ["failed"] * 2
        view = await session.view()
        for item in (view.calls[0].call_id, view.messages[-1].seq) * 2:
            await session.exclude(item)
        assert (await session.run("again")).status == "completed"
        with pytest.raises(NotFound):
            await session.exclude(999)
    assert len(rows(db, "History.Excluded")) == 2


async def test_changed_instructions_are_logged_and_mark_where_the_prefix_changed(db):
    agent = agent_of(lambda request: "ok", instructions="Be brief.")
    for each in (agent, agent, attrs.evolve(agent, instructions="Be kind.")):
        async with opened(db, each) as session:
            await session.run("hi")
    assert [row["instructions"] for row in rows(db, "Session.Configured")] == ["Be brief.", "Be kind."]
    assert [request.stable_from for request in agent.model.requests] == [0, 0, 5]


async def test_a_fork_repeats_no_effect_has_its_own_keys_and_outlives_its_parent(db):
    keys = []

    @tool
    def pay(ctx: ToolContext):
        keys.append(ctx.idempotency_key)
        return "x" * 100_000

    agent = agent_of([asks("pay"), asks("pay"), "ok", "again"], pay)
    async with opened(db, agent) as parent:
        await parent.run("go")
        await parent.send("only the parent's", start=False)
        whole, early = await parent.fork("whole"), await parent.fork(step=1)
        for bad, error in (({"name": "whole"}, SessionExists), ({"step": 4}, NotFound)):
            with pytest.raises(error):
                await parent.fork(**bad)
        await parent.delete()
        assert [(await fork.resume()).status for fork in (whole, early)] == ["completed", "interrupted"]
        assert len(keys) == 2
        assert (await whole.run("more")).text == "again"
        assert (await early.run("go on")).text == "ok"
        assert len((await early.result((await early.view()).calls[0].call_id)).text) == 100_000
    assert len(set(keys)) == len(keys) == 3


async def test_a_fork_of_a_running_session_leaves_out_its_open_step(db):
    @tool
    async def hang():
        await anyio.sleep_forever()

    async with opened(db, agent_of([asks(call("fetch", n=1)), asks("hang")], fetch, hang)) as parent:
        await parent.send("go")
        await until(parent, "Tool.Admitted", 2)
        view = await (await parent.fork()).view()
    assert (view.status, [call.name for call in view.calls]) == ("idle", ["fetch"])


def test_a_history_is_not_changed_by_its_successors():
    one = History([Message("user", "a")])
    lost = one.plus([Message("tool", "lost", answers="x")])
    kept = one.plus([Message("user", "kept")])
    assert [[message.text for message in each] for each in (one, lost, kept)] == [
        ["a"],
        ["a", "lost"],
        ["a", "kept"],
    ]
    assert (one[-1].text, one[0:9]) == ("a", [Message("user", "a")])
    assert [each.can_use("x") for each in (one, lost, kept)] == [True, False, True]
