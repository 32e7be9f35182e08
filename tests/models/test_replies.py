"""The contract for streams: what each adapter makes of whole, cut and failed replies."""

import json
import socket
from email.utils import formatdate
from pathlib import Path

import pytest

from onceward.models import ModelError, ToolCall, ToolSpec, Usage

from .asking import WEATHER, ask, failure
from .servers import Answer, Call, Found, Refusal, Response, Search, Stream, Thought

pytestmark = pytest.mark.anyio

STREAMS = Path(__file__).parent / "streams"


@pytest.fixture
def anyio_backend():
    return "asyncio"  # test_lifetime.py and test_sessions.py cover both


async def test_text_reasoning_and_calls_stream_and_add_up(server, model):
    oslo, rome = '{"city": "Oslo"}', '{"city":"Rome"}'
    server.play(Answer(Thought("Two cities."), "Let me see.", Call("a", oslo, "c1"), Call("b", rome, "c2")))
    shown = {"text": "", "reasoning": "", "arguments": ""}

    def emit(text="", kind="text"):
        shown[kind] += text

    reply = await ask(model, emit=emit)
    assert (reply.text, reply.reasoning, reply.finish) == ("Let me see.", "Two cities.", "stop")
    assert reply.calls == (ToolCall("a", oslo, "c1"), ToolCall("b", rome, "c2"))
    assert shown == {"text": "Let me see.", "reasoning": "Two cities.", "arguments": oslo + rome}


async def test_events_without_text_count_as_signs_of_life(server, model):
    server.play(Stream([{"type": "ping"}] * 50))
    beats = []
    await failure(model, emit=lambda *piece: beats.append(piece))
    assert beats.count(()) >= 50


async def test_cached_and_reasoning_tokens_are_counted_once(server, model):
    server.play(Answer("Hi"))
    assert (await ask(model)).usage == Usage(100, 20, cached_tokens=60, reasoning_tokens=7)


async def test_missing_usage_is_not_zero(server, model):
    server.play(Answer("Hi", usage=None))
    assert (await ask(model)).usage is None


@pytest.mark.parametrize("fault", ["close", "drop", ("server_error", "Oops")], ids=str)
async def test_a_stream_that_stops_anywhere_before_its_end_is_retried(server, model, api, fault):
    parts = Thought("Hm"), "So", Call("get_weather", '{"a": 1}')
    events_needed = {"chat": 8, "responses": 12, "messages": 15}[api]
    for at in range(events_needed):
        server.play(Answer(*parts, fault=fault, at=at))
        error = await failure(model)
        assert (error.kind, error.usage) == ("retry", None), at
    server.play(Answer(*parts, fault="close", at=events_needed))
    assert (await ask(model)).calls


@pytest.mark.parametrize("fault", ["drop", "stall"])
async def test_a_finished_reply_does_not_need_the_connection_to_end_well(server, model, fault):
    server.play(Answer("Hi", fault=fault))
    assert (await ask(model)).text == "Hi"


@pytest.mark.parametrize("ending", ["length", "calls"], ids=["truthful", "false"])
async def test_a_call_cut_at_any_byte_is_a_cut_reply_and_is_not_repaired(server, model, ending):
    arguments = '{"a":[-1.5e3,true,"\\u00e9"]}'
    for size in range(1, len(arguments)):
        server.play(Answer(Call("write", arguments[:size]), ending=ending))
        reply = await ask(model)
        assert (reply.finish, reply.calls[0].arguments) == ("length", arguments[:size])


async def test_arguments_that_are_wrong_but_not_cut_are_passed_on_raw(server, model):
    server.play(Answer(Call("write", "{'a': 1}")))
    reply = await ask(model)
    assert (reply.finish, reply.calls[0].arguments) == ("stop", "{'a': 1}")


@pytest.mark.parametrize("api", ["chat", "responses"])
async def test_absent_arguments_are_filled_in_only_for_a_tool_that_takes_none(server, model):
    server.play(Answer(Call("now", "", "a"), Call("get_weather", "", "b")))
    reply = await ask(model, tools=[WEATHER, ToolSpec("now", "", {"type": "object", "properties": {}})])
    assert [call.arguments for call in reply.calls] == ["{}", ""]


async def test_calls_are_believed_over_the_stop_reason(server, model):
    server.play(Answer(Call("get_weather"), ending="stop"), Answer("No call.", ending="calls"))
    with_call, without = await ask(model), await ask(model)
    assert (with_call.finish, len(with_call.calls)) == ("stop", 1)
    assert (without.finish, without.calls) == ("stop", ())


async def test_a_refusal_is_reported_and_keeps_no_reasoning(server, model):
    server.play(Answer(Thought("Hm"), "I will", Call("get_weather"), ending="refusal"))
    reply = await ask(model)
    assert (reply.finish, reply.opaque) == ("refusal", None)


async def test_an_unknown_stop_reason_keeps_the_text_but_lets_no_call_run(server, model):
    server.play(Answer("Hi", ending="brand_new"), Answer(Call("get_weather"), ending="brand_new"))
    text, call = await ask(model), await ask(model)
    assert (text.text, text.finish_detail) == ("Hi", "brand_new")
    assert text.finish != "refusal"
    assert call.finish in ("refusal", "length")


@pytest.mark.parametrize(
    ("api", "reason", "finish"),
    [
        ("chat", "function_call", "stop"),
        ("chat", "STOP", "stop"),
        ("responses", "max_messages", "length"),
        ("responses", "reasoning_deadline_exceeded", "length"),
        ("responses", "steered", "length"),
        ("messages", "stop_sequence", "stop"),
        ("messages", "pause_turn", "pause"),
        ("messages", "model_context_window_exceeded", "length"),
        ("messages", "schema_enforcement_failed", "refusal"),
    ],
)
async def test_each_providers_own_stop_reasons(server, model, reason, finish):
    server.play(Answer("Hi", Call("get_weather"), ending=reason))
    reply = await ask(model)
    assert (reply.finish, reply.finish_detail) == (finish, reason)


async def test_calls_that_the_provider_runs_are_not_ours(server, model):
    server.play(Answer(Search(), Found(), "Found it.", Call("get_weather")))
    assert [call.name for call in (await ask(model)).calls] == ["get_weather"]


async def test_repeated_empty_and_missing_ids_stay_separate_calls(server, model):
    ids = ["same", "same", "", None]
    server.play(Answer(*(Call("f", json.dumps({"n": n}), id) for n, id in enumerate(ids))))
    reply = await ask(model)
    assert [json.loads(call.arguments)["n"] for call in reply.calls] == [0, 1, 2, 3]
    assert [call.id for call in reply.calls] == ["same", "same", None, None]


async def test_a_character_split_between_events_is_joined(server, model):
    server.play(Answer("abc\ud83d\ude00 \udc00 \u2028\x00"))
    pieces = []
    reply = await ask(model, emit=lambda text="", kind="text": pieces.append(text.encode()))
    assert reply.text == "abc\U0001f600 \ufffd \u2028\x00"


async def test_an_event_may_be_megabytes_long(server, connect):
    server.play(Stream([{"choices": [{"delta": {"content": "x" * 3_000_000}, "finish_reason": "stop"}]}]))
    assert len((await ask(connect("chat"))).text) == 3_000_000


async def test_http_errors_are_sorted_into_the_next_move(server, model):
    cases = [
        *((Refusal(status), "retry") for status in (408, 409, 429, 500, 502, 503, 529)),
        *((Refusal(status), "fatal") for status in (400, 401, 402, 403, 404, 422, 501)),
        (Refusal(429, "insufficient_quota"), "fatal"),
        (Refusal(429, "rate_limit_error", "Slow down, or check your billing details."), "retry"),
        (Refusal(400, "invalid_request_error", "max_tokens is too large"), "fatal"),
        (Refusal(500, headers={"x-should-retry": "false"}), "fatal"),
        (Refusal(400, headers={"x-should-retry": "true"}), "retry"),
        (Response(502, b"<html>Bad gateway</html>"), "retry"),
        (Response(503), "retry"),
        (Response(400, {"error": {"code": "context_length_exceeded", "message": "No."}}), "overflow"),
        (Refusal(400, "invalid_request_error", "prompt is too long: 9 tokens > 8 maximum"), "overflow"),
        (Response(400, {"message": "This model's maximum context length is 8 tokens."}), "overflow"),
        (Response(400, [{"error": {"message": "exceeds the maximum number of tokens allowed"}}]), "overflow"),
        (Refusal(400, "exceed_context_size_error"), "overflow"),
        (Response(413, b"Too big"), "overflow"),
    ]
    for response, kind in cases:
        server.play(response)
        error = await failure(model)
        assert (error.kind, error.usage) == (kind, Usage()), response
        assert f"HTTP {response.status}" in str(error)
    assert len(server.requests) == len(cases)  # the SDK made no retry of its own


async def test_errors_inside_a_stream_are_sorted_by_their_code(server, model):
    for code, kind in [
        ("overloaded_error", "retry"),
        ("rate_limit_exceeded", "retry"),
        ("brand_new", "retry"),
        (502, "retry"),
        ("invalid_request_error", "fatal"),
        ("insufficient_quota", "fatal"),
        ("context_length_exceeded", "overflow"),
    ]:
        server.play(Answer("Hello there", fault=(code, "The cause."), at=4))
        error = await failure(model)
        assert error.kind == kind, code
        assert str(error) == f"{model.name}: the stream failed ({code}): The cause."


async def test_retry_after_is_read_in_each_of_its_forms(server, model, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1_800_000_000)
    for headers, seconds in [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "7", "retry-after-ms": "1500"}, 1.5),
        ({"Retry-After": formatdate(1_800_000_030, usegmt=True)}, 30),
        ({"Retry-After": formatdate(0, usegmt=True)}, 0),
        ({"Retry-After": "soon"}, None),
        ({"Retry-After": "inf"}, None),
        ({}, None),
    ]:
        server.play(Refusal(429, headers=headers))
        assert (await failure(model)).retry_after == seconds


async def test_a_huge_error_page_is_reported_as_one_short_line(server, model):
    server.play(Response(500, b"line\n" * 50_000))
    message = str(await failure(model))
    assert len(message) < 1100
    assert "\n" not in message


async def test_a_server_that_is_down_is_named_and_costs_nothing(connect, api):
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unserved.getsockname()[1]}"
        error = await failure(connect(api, base_url=f"http://{host}"))
    assert (error.kind, error.usage) == ("retry", Usage())
    assert host in str(error)


async def test_a_wrong_path_points_at_the_url(server, connect, api):
    assert "check base_url" in str(await failure(connect(api, base_url=server.url(api) + "/v1")))


async def test_a_page_that_is_no_stream_points_at_the_url(server, model):
    server.play(Response(200, b"<html>", headers={"Content-Type": "text/html"}))
    error = await failure(model)
    assert error.kind == "fatal"
    assert "base_url" in str(error)


async def test_a_malformed_stream_is_a_model_error(server, model, api):
    wrong_shape = {
        "chat": {"choices": [{"delta": {"content": 7}}]},
        "responses": {"type": "response.completed"},
        "messages": {"type": "content_block_delta", "index": 3, "delta": {"type": "text_delta"}},
    }
    for event in ("{not json", "[1]", wrong_shape[api]):
        server.play(Stream([event, {"type": "ping"}]))
        with pytest.raises(ModelError, match="malformed"):
            await ask(model)


@pytest.mark.parametrize(
    ("recording", "text", "arguments", "finish", "limit"),
    [
        ("text", "The capital of France is Paris.", [], "stop", 100),
        ("cut_text", "The capital of", [], "length", 3),
        ("call", "", ['{"city": "Lima"}'], "stop", 100),
        ("cut_call", "", ['{"city": "Lima"'], "length", None),
    ],
)
async def test_streams_recorded_from_llama_cpp(
    server, connect, api, recording, text, arguments, finish, limit
):
    """SmolLM2-135M-Instruct made these. Its server's Responses streams say "completed" even when cut."""
    server.play(Stream((STREAMS / f"{api}_{recording}.sse").read_bytes()))
    reply = await ask(connect(api, **({"max_output_tokens": limit} if api == "responses" else {})))
    assert (reply.text, [call.arguments for call in reply.calls], reply.finish) == (text, arguments, finish)
    assert reply.usage.input_tokens == (312 if arguments else 27)
