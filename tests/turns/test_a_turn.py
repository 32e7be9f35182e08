import contextvars
import logging
import threading

import anyio
import attrs
import pytest

from onceward import Agent, Coordinator, CoordinatorClosed, Image, LimitExceeded, NotFound, ToolContext, tool
from onceward.models import ModelError, Opaque, Reply, ToolCall, Usage
from onceward.runtime.host import Host
from onceward_eventlog.writer import Writer
from tests.turns.support import agent_of, asks, call, opened, outcomes, rows

pytestmark = pytest.mark.anyio


@tool
def add(a: int, b: int) -> int:
    return a + b


async def test_a_turn_runs_its_tools_and_tells_the_model(db):
    agent = agent_of(
        [asks(call("add", a=1, b=2), usage=Usage(10, 2)), Reply("Three.", usage=Usage(20, 5))], add
    )
    async with opened(db, agent) as session:
        result = await session.run("1+2?")
        assert await session.resume() == result
    assert (result.status, result.text, result.usage, result.unknown) == (
        "completed",
        "Three.",
        Usage(30, 7),
        [],
    )
    assert agent.model.saw() == ["1+2?", "", "3"]


async def test_mistakes_go_to_the_model_as_results(db):
    @tool
    def fail(how: str):
        raise {"value": ValueError("bad \ud800"), "exit": SystemExit(2)}[how]

    @tool
    async def stray():
        with anyio.CancelScope() as scope:
            scope.cancel()
            try:
                await anyio.sleep_forever()
            except anyio.get_cancelled_exc_class() as error:
                cancelled = error
        raise cancelled

    mistakes = [
        call("nope"),
        call("add", a="1", b=2),
        ToolCall("add", '{"a": 1, "b": 2'),
        call("fail", how="value"),
    ]
    agent = agent_of([asks(*mistakes, call("fail", how="exit"), "stray"), "ok"], add, fail, stray)
    async with opened(db, agent) as session:
        assert (await session.run("go")).status == "completed"
    assert outcomes(db) == ["invalid"] * 3 + ["error"] * 3
    told = agent.model.saw("tool")
    assert "add, fail, stray" in told[0] and "`a`" in told[1] and "ValueError: bad" in told[3]


class Hostile:
    def __repr__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "value", ["\ud800", "a\0b", b"\xff", float("nan"), Hostile(), "", "  ", None, 10**5000], ids=type
)
async def test_whatever_a_tool_returns_is_recorded(db, value):
    agent = agent_of([asks("give"), "ok"], tool(lambda: value, name="give"))
    async with opened(db, agent) as session:
        assert (await session.run("odd \udfff prompt")).status == "completed"
    assert outcomes(db) == ["ok"]
    assert "".join(agent.model.saw()).encode()


async def test_a_large_result_is_stored_once_and_shown_bounded(db):
    whole = "start" + "é" * 3_000_000 + "end"
    agent = agent_of([asks("give", "give"), "ok"], tool(lambda: whole, name="give"))
    async with opened(db, agent) as session:
        await session.run("go")
        assert (await session.result((await session.view()).calls[1].call_id)).text == whole
    shown = agent.model.saw("tool")[0]
    assert len(shown) <= agent.shown_result_chars and shown.startswith("start") and shown.endswith("end")
    assert db.stat().st_size < 1.1 * len(whole.encode())


async def test_images_are_stored_once_and_come_back_after_a_restart(db):
    image = Image(b"\x89PNG\r\n\x1a\n" + bytes(500_000), "image/png")
    agent = agent_of([asks("look"), "ok", "again"], tool(lambda: image, name="look"))
    for prompt in ("", "and now?"):
        async with opened(db, agent) as session:
            assert (await session.run(prompt, images=[image])).status == "completed"
    request = agent.model.requests[-1]
    assert [request.images[i.digest] for message in request.messages for i in message.images] == [
        image.data
    ] * 3
    assert db.stat().st_size < 700_000


@pytest.mark.parametrize("provider_id", ["same", "", None, "not valid!"])
async def test_provider_ids_never_decide_what_runs(db, provider_id):
    twice = asks(call("add", provider_id, a=1, b=1), call("add", provider_id, a=2, b=2))
    agent = agent_of([twice, twice, "ok", "again"], add)
    for _ in range(2):
        async with opened(db, agent) as session:
            assert (await session.run("go")).status == "completed"
    assert agent.model.saw("tool") == ["2", "4", "2", "4"]
    before, after = agent.model.requests[-2:]
    assert after.messages[: len(before.messages)] == list(before.messages)


async def test_results_reach_the_model_in_the_order_asked(db):
    done = [anyio.Event() for _ in range(4)]

    @tool
    async def wait(n: int):
        await done[n + 1].wait()
        done[n].set()
        return n

    done[3].set()
    agent = agent_of([asks(*(call("wait", n=n) for n in range(3))), "ok"], wait)
    async with opened(db, agent) as session:
        await session.run("go")
    assert agent.model.saw("tool") == ["0", "1", "2"]


@pytest.mark.parametrize("finish", ["length", "stop"])
async def test_arguments_cut_at_any_byte_never_run(db, finish):
    whole = '{"a": 12, "b": 34}'
    cuts = [ToolCall("add", whole[:end]) for end in range(len(whole) + (finish == "length"))]
    agent = agent_of([asks(*cuts, finish=finish), "ok"], add)
    async with opened(db, agent) as session:
        assert (await session.run("go")).status == "completed"
    assert outcomes(db) == ["invalid"] * len(cuts)
    assert [row["arguments"] for row in rows(db, "Tool.Called")] == [cut.arguments for cut in cuts]


@pytest.mark.parametrize(
    ("reply", "asked", "cause"),
    [
        (Reply("half a", finish="length"), 1, "token limit"),
        (asks("add", finish="length"), 3, "in a row"),
        (Reply(finish="pause", opaque=Opaque("x", "[]")), 25, "in a row"),
        (asks(call("add", a=1, b=1), finish="refusal", finish_detail="content_filter"), 1, "content_filter"),
        (asks(*["add"] * 513), 1, "the limit is 512"),
        (Reply(calls=[ToolCall("add", {"a": 1})]), 1, "JSON text"),
        (Reply("hi", usage=Usage(None, 2)), 1, "usage"),
    ],
)
async def test_a_reply_that_cannot_be_used_fails_the_turn_and_runs_nothing(db, reply, asked, cause):
    agent = agent_of(lambda request: "fine" if request.messages[-1].text == "next" else reply, add)
    async with opened(db, agent) as session:
        result = await session.run("go")
        assert (result.status, len(agent.model.requests), rows(db, "Tool.Admitted")) == ("failed", asked, [])
        assert cause in result.error
        assert (await session.run("next")).text == "fine"


@pytest.mark.parametrize(("faults", "status"), [(2, "completed"), (3, "failed")])
async def test_a_retry_repeats_the_model_call_and_never_the_tool(db, faults, status):
    def script(request):
        if len(request.messages) == 1:
            return asks(call("add", a=1, b=2))
        if len(agent.model.requests) <= 1 + faults:
            raise ModelError("overloaded")
        return "ok"

    agent = agent_of(script, add)
    async with opened(db, agent) as session:
        result = await session.run("go")
        await session.run("more")
    assert (result.status, result.error) == (status, "overloaded" if status == "failed" else None)
    assert (len(rows(db, "Model.Failed")), outcomes(db), agent.model.saw("tool")) == (faults, ["ok"], ["3"])


async def test_an_id_gives_the_first_receipt_and_result_for_ever(db):
    agent = agent_of(["one", "two"])
    async with opened(db, agent) as session:
        receipt = await session.send("a", id="x", start=False)
        assert await session.send("a", id="x", start=False) == receipt
        first = await session.run("a", id="x")
        await session.run("b")
    async with opened(db, agent) as session:
        assert await session.send("other words", id="x") == receipt
        assert await session.run("a", id="x") == first
    assert len(agent.model.requests) == 2


async def test_the_context_carries_deps_that_are_never_stored_and_a_key_of_its_own(tmp_path):
    keys, variable = [], contextvars.ContextVar("variable")

    @tool
    def peek(ctx: ToolContext[str]):
        keys.append(ctx.idempotency_key)
        return [len(ctx.deps), variable.get(), anyio.run(anyio.sleep, 0)]

    variable.set("seen")
    agent = agent_of([asks("peek", "peek"), "ok"], peek)
    for name in ("a.db", "b.db", "b.db"):
        async with opened(tmp_path / name, agent, deps="hunter2") as session:
            await session.run("go")
            assert "hunter2" not in str(rows(tmp_path / name))
            await session.delete()
    assert len(set(keys)) == 6
    assert agent.model.saw("tool") == ['[7, "seen", null]'] * 2


@attrs.frozen
class Weather:
    celsius: int


@pytest.mark.parametrize(
    ("answers", "output"),
    [(["Mild.", '```json\n{"celsius": 3}\n```'], Weather(3)), (['{"celsius": "3"}'] * 3, None)],
)
async def test_output_is_checked_with_bounded_retries(db, answers, output):
    agent = agent_of(answers, output_type=Weather)
    async with opened(db, agent) as session:
        result = await session.run("go")
    assert (result.status, result.output) == ("completed" if output else "failed", output)
    assert len(agent.model.requests) == len(answers) and "celsius" in agent.model.requests[0].instructions
    assert result.to_dict()["output"] == (output and {"celsius": 3})


async def test_bad_input_is_refused_and_stores_nothing(db):
    async with opened(db, agent_of([])) as session:
        for text, options, error in [
            ("  ", {}, ValueError),
            (None, {}, TypeError),
            ("x" * 8_000_001, {}, LimitExceeded),
            ("x", {"mode": "now"}, ValueError),
            ("x", {"id": 7}, TypeError),
            ("x", {"images": ["cat.png"]}, TypeError),
        ]:
            with pytest.raises(error):
                await session.send(text, **options)
        with pytest.raises(NotFound):
            await session.resume()
    assert rows(db) == []
    with pytest.raises(CoordinatorClosed):
        await session.view()


def test_a_bad_agent_is_refused_where_it_is_defined():
    for options in ({"tools": [len]}, {"tools": [add, tool(lambda: 1, name="add")]}, {"context_window": 0}):
        with pytest.raises((TypeError, ValueError)):
            Agent(agent_of([]).model, **options)
    with pytest.raises(TypeError, match="OpenAIChat"):
        Agent("gpt-5-mini")


async def test_the_bodys_exception_is_not_wrapped_in_a_group(db):
    with pytest.raises(KeyError):
        async with Coordinator(db):
            raise KeyError


async def test_a_slow_disk_holds_neither_the_loop_nor_readers_and_nobody_hears_early(db):
    writing, disk = threading.Event(), threading.Event()

    class SlowWriter(Writer):
        def append(self, appends):
            writing.set()
            disk.wait()
            return super().append(appends)

    class SlowHost(Host):
        writer = SlowWriter

    agent = agent_of(["ok"])
    async with Coordinator(db, agent, host=SlowHost()) as coordinator, anyio.create_task_group() as tasks:
        tasks.start_soon(coordinator.session("s").run, "go")
        await anyio.to_thread.run_sync(writing.wait)
        assert (await coordinator.sessions(), agent.model.requests) == ([], [])
        disk.set()
    assert rows(db)[-1]["status"] == "completed"


async def test_logs_are_bound_to_their_call_and_hold_no_content(db, caplog):
    caplog.set_level(logging.DEBUG, "onceward")
    async with opened(db, agent_of([asks(call("add", a=1, b=2)), "ok"], add)) as session:
        await session.run("my secret")
    [admitted] = [record for record in caplog.records if "Tool.Admitted" in record.message]
    assert (admitted.session, admitted.step, admitted.call) == ("s", 1, rows(db, "Tool.Called")[0]["call"])
    assert "secret" not in caplog.text
