"""The contract for requests: every shape of history passes a strict server, and opaque parts come home."""

import json

import pytest

from onceward.models import ImageRef, Message, Opaque, ToolCall

from .asking import HELLO, ask, failure, history, of_kind
from .servers import APIS, Answer, Call, Found, Search, Server, Thought

pytestmark = pytest.mark.anyio

THOUGHTFUL = Answer(
    Thought('Fürst "\\" \u2028 \U0001f600 \udc00 \x00 '),
    "Looking.",
    Thought(""),
    Call("get_weather", '{"z": 1, "city": "Oslo"}', ""),
    Thought("And Rome."),
    Call("get_weather", '{"city": "Rome"}', ""),
)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def answers_by_default(server):
    server.default = Answer("Done.")


def called(*arguments, name="f"):
    calls = tuple(ToolCall(name, text, f"c{n}") for n, text in enumerate(arguments))
    return Message("assistant", "", calls=calls)


async def test_instructions_tools_and_history_are_sent(server, model):
    await ask(model, HELLO, called('{"a": 1}'), Message("tool", "Sunny", answers="c0"))
    [request] = server.requests
    assert request.atoms == [("user", "Hello"), ("call", "c0", "f", {"a": 1}), ("result", "c0", "Sunny")]
    assert request.body["model"] == "test-model"
    for expected in (b"Be brief.", b"Get the weather.", b'{"type":"object","properties":{"city":{}}}'):
        assert request.raw.count(expected) == 1


async def test_every_shape_of_history_is_accepted(server, model):
    foreign = Opaque("elsewhere", '[{"type": "thinking", "thinking": "secret"}]')
    await ask(
        model,
        Message("user", "one"),
        Message("user", "two"),
        called("{}", "{}"),
        Message("tool", "", answers="c0", outcome="ok"),
        Message("tool", " \n", answers="c1", outcome="unknown"),
        Message("user", "three"),
        Message("assistant", "four", mark="partial"),
        Message("user", "five"),
        Message("assistant", "", opaque=foreign),
        Message("user", "six"),
        Message("assistant", "seven", opaque=foreign),
        Message("assistant", "\n"),
        Message("user", " "),
        instructions="",
    )
    said = " ".join(atom[1] for atom in server.requests[0].atoms if atom[0] in ("user", "text"))
    assert said.split() == ["one", "two", "three", "four", "five", "six", "seven", "(empty)"]
    assert b"secret" not in server.requests[0].raw


async def test_broken_calls_go_back_in_a_form_that_is_accepted(server, model):
    broken = ['{"city": "Os', "[1]", '{"a": NaN}', '{"a": "\\ud800"}', '{"a":' + "[" * 5000]
    results = [Message("tool", "Invalid", answers=f"c{n}", outcome="invalid") for n in range(6)]
    await ask(model, HELLO, called(*broken, "", name="multi_tool_use.parallel"), *results)
    sent = [atom[3] for atom in of_kind("call", server.requests[0].atoms)]
    assert sent == [*({"invalid_json": text} for text in broken), {}]


async def test_images_in_prompts_and_results(server, model):
    chart, photo = ImageRef("image/png", "a"), ImageRef("image/jpeg", "b")
    await ask(
        model,
        Message("user", "", images=(photo,)),
        called("{}", "{}"),
        Message("tool", "The chart", answers="c0", images=(chart,)),
        Message("tool", "No chart", answers="c1"),
        Message("assistant", "Nice."),
        Message("user", "And this?", images=(photo,)),
        images={"a": b"\x89PNG\xff", "b": b"\xff\xd8"},
    )
    png, jpeg = ("image", "image/png", b"\x89PNG\xff"), ("image", "image/jpeg", b"\xff\xd8")
    atoms = server.requests[0].atoms
    assert [atom for atom in atoms if atom[0] in ("image", "text")] == [jpeg, png, ("text", "Nice."), jpeg]
    assert of_kind("result", atoms) == [("result", "c0", "The chart"), ("result", "c1", "No chart")]


async def test_signed_reasoning_returns_unchanged_and_in_order_under_our_ids(server, connect, api):
    server.play(THOUGHTFUL)
    reply = await ask(connect(api))
    assert reply.opaque.payload.isascii()
    await ask(connect(api), HELLO, *history(reply))
    first, second = server.requests
    assert of_kind("thought", second.atoms) == of_kind("thought", first.sent)
    calls = [(atom[1], list(atom[3].items())) for atom in of_kind("call", second.atoms)]
    assert calls == [("ours_0", [("z", 1), ("city", "Oslo")]), ("ours_1", [("city", "Rome")])]
    if api != "chat":  # which has no order within a message
        assert [atom[0] for atom in second.atoms[1:-2]] == [atom[0] for atom in first.sent]


async def test_reasoning_goes_to_no_other_api_host_model_account_or_toolset(server, connect, api):
    server.play(THOUGHTFUL)
    messages = [HELLO, *history(await ask(connect(api)))]
    with Server(Answer("Done.")) as elsewhere:
        others = [connect(other) for other in APIS if other != api]
        others += [connect(api, "other-model"), connect(api, api_key="other-key")]
        others += [
            connect(api, extra_headers={"OpenAI-Project": "2"}),
            connect(api, base_url=elsewhere.url(api)),
        ]
        others.append(connect(api, tools=[{"type": "web_search"}]))
        for other in others:
            await ask(other, *messages)
    for request in server.requests[1:] + elsewhere.requests:
        assert [atom[0] for atom in request.atoms] == ["user", "text", "call", "call", "result", "result"]
        assert b"And Rome" not in request.raw


async def test_reasoning_from_before_a_change_is_left_out_and_later_reasoning_is_kept(server, model):
    server.play(THOUGHTFUL, Answer(Thought("Anew."), Call("get_weather")))
    messages = [HELLO, *history(await ask(model))]
    changed = {"instructions": "Be thorough.", "stable_from": len(messages)}
    messages += history(await ask(model, *messages, **changed), "later")
    await ask(model, *messages, **changed)
    assert [atom[1] for atom in of_kind("thought", server.requests[2].atoms)] == ["Anew."]
    assert ("text", "Looking.") in server.requests[2].atoms


async def test_the_server_notices_altered_reasoning(server, model):
    server.play(THOUGHTFUL)
    reply = await ask(model)
    said, *results = history(reply)
    altered = Opaque(reply.opaque.origin, reply.opaque.payload.replace("And Rome", "And Roma"))
    error = await failure(
        model, HELLO, Message("assistant", said.text, calls=said.calls, opaque=altered), *results
    )
    assert "invalid signature" in str(error)
    server.refused.clear()


async def test_the_server_notices_a_call_without_a_result(server, model):
    assert "no result" in str(await failure(model, HELLO, called("{}"), HELLO))
    server.refused.clear()


@pytest.mark.parametrize("parts", [(), ("So",), ("", Call("f", '{"a": "cu'))], ids=len)
async def test_a_reply_cut_short_does_not_spoil_the_next_request(server, model, parts):
    server.play(Answer(Thought("First"), *parts, Thought("Second, and cu"), ending="length"))
    reply = await ask(model)
    if not parts:
        assert reply.opaque is None
    assert (await ask(model, HELLO, *history(reply), HELLO)).text == "Done."


async def test_a_reply_whose_calls_were_dropped_is_sent_without_them(server, model):
    server.play(Answer("Looking.", Thought("Hm"), Call("f", '{"a'), ending="length"))
    reply = await ask(model)
    await ask(model, HELLO, Message("assistant", reply.text, opaque=reply.opaque), HELLO)
    assert [atom for atom in server.requests[1].atoms if atom[0] != "thought"][1:-1] == [("text", "Looking.")]


@pytest.mark.parametrize("api", ["responses", "messages"])
async def test_the_providers_own_calls_go_back_to_it(server, model):
    server.play(Answer(Thought("Search."), Search(), Found(), "Found it."))
    await ask(model, HELLO, *history(await ask(model)), HELLO)
    assert server.requests[1].atoms[1:-1] == server.requests[0].sent


async def test_each_request_extends_the_one_before(server, model, api):
    """Prompt caches depend on it."""
    server.play(THOUGHTFUL, Answer(Thought("Again."), Call("f")))
    messages = [HELLO]
    for step in range(3):
        messages += history(await ask(model, *messages), f"step{step}")
    lists = [json.dumps(r.body["input" if api == "responses" else "messages"]) for r in server.requests]
    assert lists[1].startswith(lists[0][:-1])
    assert lists[2].startswith(lists[1][:-1])


async def test_options_pass_through_even_those_that_the_sdk_does_not_know(server, connect, api):
    model = connect(api, top_k=3, extra_body={"a-b": {"c": None}}, extra_headers={"X-Title": "Mine"})
    await ask(model)
    [request] = server.requests
    assert (request.body["top_k"], request.body["a-b"], request.headers["x-title"]) == (
        3,
        {"c": None},
        "Mine",
    )


async def test_provider_tools_join_ours_but_stay_out_of_summaries(server, connect, api):
    model = connect(api, tools=[{"type": "web_search"}], tool_choice="auto")
    await ask(model)
    await ask(model, tools=(), purpose="summary")
    await ask(model)
    first, summary, third = (request.body for request in server.requests)
    assert (len(first["tools"]), first["tools"][1], first["tool_choice"]) == (
        2,
        {"type": "web_search"},
        "auto",
    )
    assert not {"tools", "tool_choice", "cache_control"} & summary.keys()
    assert third == first
