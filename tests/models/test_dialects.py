"""What only one API, or only some of its servers, do."""

import pytest

from onceward.models import Message, ToolCall, Usage

from .asking import HELLO, ask, failure, history
from .servers import Answer, Call, Found, Search, Stream, Thought

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def answers_by_default(server):
    server.default = Answer("Done.")


def chunks(*deltas, reason="stop", usage=None):
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    return Stream([*events, {"choices": [{"finish_reason": reason}], "usage": usage}])


def output(*items, **response):
    return Stream([{"type": "response.completed", "response": {"output": items, **response}}])


def message(*parts):
    return {"type": "message", "role": "assistant", "id": "msg_1", "content": parts}


async def test_chat_returns_a_compatible_servers_extra_fields(server, connect):
    signed = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    call = {"index": 0, "id": "x", "function": {"name": "f", "arguments": "{}"}, **signed}
    thinking = {"reasoning_content": "ha", "label": "v1", "annotations": []}
    server.play(chunks(thinking, thinking, {"reasoning_content": None, "tool_calls": [call]}))
    model = connect("chat")
    await ask(model, HELLO, *history(await ask(model)))
    assert server.requests[1].body["messages"][2] == {
        "role": "assistant",
        "content": None,
        "reasoning_content": "haha",
        "label": "v1",
        "tool_calls": [{"id": "ours_0", "type": "function", "function": call["function"], **signed}],
    }


@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_a_plain_reply_is_not_stored_twice(server, model):
    server.play(Answer("Looking.", Call("f")))
    assert (await ask(model)).opaque is None


@pytest.mark.parametrize("index", [{}, {"index": 0}], ids=["no index", "one index"])
async def test_chat_tells_calls_apart_without_a_useful_index(server, connect, index):
    pieces = [
        {"id": "a", "function": {"name": "f", "arguments": '{"n":'}},
        {"function": {"arguments": "1}"}},
        {"id": "b", "function": {"name": "f", "arguments": {"n": 2}}},
    ]
    server.play(chunks(*({"tool_calls": [piece | index]} for piece in pieces)))
    assert (await ask(connect("chat"))).calls == (
        ToolCall("f", '{"n":1}', "a"),
        ToolCall("f", '{"n": 2}', "b"),
    )


async def test_chat_joins_interleaved_calls_whose_name_is_repeated(server, connect):
    pieces = [(0, "{"), (1, '{"b"'), (0, "}"), (1, ":1}")]
    calls = [{"index": n, "id": f"c{n}", "function": {"name": "f", "arguments": text}} for n, text in pieces]
    server.play(chunks(*({"tool_calls": [call]} for call in calls)))
    assert (await ask(connect("chat"))).calls == (ToolCall("f", "{}", "c0"), ToolCall("f", '{"b":1}', "c1"))


async def test_chat_reads_refusals_content_lists_and_failures_given_as_a_reason(server, connect):
    model = connect("chat")
    server.play(
        chunks({"refusal": "I cannot."}),
        chunks({"content": [{"type": "thinking"}, {"type": "text", "text": "Hi"}]}),
        chunks({"content": "Hi"}, reason="error"),
    )
    refusal = await ask(model)
    assert (refusal.text, refusal.finish) == ("I cannot.", "refusal")
    assert (await ask(model)).text == "Hi"
    assert (await failure(model)).kind == "retry"


async def test_chat_counts_reasoning_that_only_the_total_holds_and_distrusts_zeros(server, connect):
    model = connect("chat")
    server.play(
        chunks(usage={"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 42}),
        chunks(usage={"prompt_tokens": 0, "completion_tokens": 0}),
    )
    assert (await ask(model)).usage == Usage(10, 32)
    assert (await ask(model)).usage is None
    assert server.requests[0].body["stream_options"] == {"include_usage": True}


async def test_responses_keeps_no_state_at_the_provider_and_returns_the_phase(server, connect):
    model = connect("responses")
    await ask(model, HELLO, *history(await ask(model)), HELLO)
    body = server.requests[1].body
    assert (body["store"], body["tools"][0]["strict"], body["input"][1]["phase"]) == (
        False,
        False,
        "commentary",
    )


async def test_responses_leaves_out_reasoning_that_is_only_an_id(server, connect):
    model = connect("responses")
    said = message({"type": "output_text", "text": "Hi"})
    server.play(output({"type": "reasoning", "id": "rs_1", "summary": []}, said))
    await ask(model, HELLO, *history(await ask(model)), HELLO)
    assert server.requests[1].atoms[1:-1] == [("text", "Hi")]
    assert "id" not in server.requests[1].body["input"][1]


async def test_responses_does_not_dispatch_a_function_that_the_server_answered(server, connect):
    call = {"type": "function_call", "call_id": "theirs", "name": "f", "arguments": "{}"}
    server.play(output(call, {"type": "function_call_output", "call_id": "theirs", "output": "Ran."}))
    model = connect("responses")
    reply = await ask(model)
    assert reply.calls == ()
    await ask(model, HELLO, *history(reply), HELLO)
    assert server.requests[1].atoms[1:-1] == [("call", "theirs", "f", {}), ("result", "theirs", "Ran.")]


async def test_responses_reads_refusals_failures_and_calls_that_nothing_can_answer(server, connect):
    model = connect("responses")
    server.play(
        output(message({"type": "refusal", "refusal": "I cannot."})),
        output(status="failed", error={"code": "server_error"}, usage={"input_tokens": 9}),
        Stream([{"type": "error", "code": "invalid_prompt", "message": "No."}]),
        output({"type": "computer_call", "call_id": "x"}),
    )
    refusal = await ask(model)
    assert (refusal.text, refusal.finish) == ("I cannot.", "refusal")
    failed = await failure(model)
    assert (failed.kind, failed.usage) == ("retry", Usage(9))
    assert (await failure(model)).kind == "fatal"
    assert "computer_call" in str(await failure(model))


async def test_anthropic_caches_the_prompt_unless_told_not_to(server, connect):
    await ask(connect("messages"))
    await ask(connect("messages", cache_control=None))
    cached, plain = server.requests
    assert cached.body["cache_control"] == cached.body["system"][0]["cache_control"] == {"type": "ephemeral"}
    assert b"cache_control" not in plain.raw


async def test_anthropic_is_told_which_results_are_failures(server, connect):
    calls = (ToolCall("f", "{}", "a"), ToolCall("f", "{}", "b"))
    results = (
        Message("tool", "1", answers="a", outcome="ok"),
        Message("tool", "?", answers="b", outcome="unknown"),
    )
    await ask(connect("messages"), HELLO, Message("assistant", "", calls=calls), *results)
    assert [block.get("is_error") for block in server.requests[0].body["messages"][2]["content"]] == [
        None,
        True,
    ]


async def test_anthropic_call_without_arguments_has_an_empty_object(server, connect):
    server.play(Answer(Call("f", "")))
    assert (await ask(connect("messages"))).calls[0].arguments == "{}"


async def test_anthropic_pause_is_continued_and_never_leaves_half_a_search(server, connect):
    model = connect("messages")
    server.play(Answer(Thought("Search."), Search(), ending="pause"), Answer(Found(), "Found it."))
    paused = history(await ask(model))
    finished = history(await ask(model, HELLO, *paused))
    assert server.requests[1].atoms[1:] == server.requests[0].sent

    for between, kinds in [
        ([*paused, *finished], ["thought", "search", "found", "text"]),
        (paused, []),
        ([*paused, Message("assistant", "Fou", mark="partial")], ["text"]),
        (finished, ["text"]),
    ]:
        await ask(model, HELLO, *between, HELLO)
        assert [atom[0] for atom in server.requests[-1].atoms[1:-1]] == kinds


async def test_anthropic_keeps_citations_and_drops_an_incomplete_block(server, connect):
    citation = {"type": "char_location", "cited_text": "x"}
    server.play(
        Stream(
            [
                {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Hi"}},
                {
                    "type": "content_block_delta",
                    "index": 0,
                    "delta": {"type": "citations_delta", "citation": citation},
                },
                {
                    "type": "content_block_start",
                    "index": 1,
                    "content_block": {"type": "tool_use", "name": "f"},
                },
                {"type": "content_block_stop", "index": 1, "incomplete": True},
                {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
                {"type": "message_stop"},
            ]
        )
    )
    model = connect("messages")
    reply = await ask(model)
    assert (reply.calls, reply.finish) == ((), "length")
    await ask(model, HELLO, *history(reply), HELLO)
    assert server.requests[1].body["messages"][1]["content"][0]["citations"] == [citation]
