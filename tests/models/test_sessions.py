"""The adapters at work under a coordinator."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import anyio
import attrs
import pytest

from onceward import Agent, Coordinator, Image, Retry, tool
from onceward.models import Usage

from .asking import happened, of_kind
from .servers import APIS, KEY, Answer, Call, Found, Refusal, Search, Thought

pytestmark = pytest.mark.anyio

asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])

PHOTO = Image(b"\xff\xd8\xff" + b"photo-bytes" * 50, "image/jpeg")
CHART = Image(b"\x89PNG\r\n\x1a\n" + b"chart-bytes" * 50, "image/png")


def looks_up(city, id="call_1"):
    return Call("get_weather", json.dumps({"city": city}), id)


@pytest.fixture
def asked():
    return []


@pytest.fixture
def make_agent(asked):
    @tool
    async def get_weather(city: str = "here") -> str:
        """Get the weather."""
        asked.append(city)
        return f"Sunny in {city}"

    return lambda model, **settings: Agent(
        model, **{"tools": [get_weather], "model_retry": Retry(attempts=5, backoff=0), **settings}
    )


async def run(db, agent, prompt="What is the weather?", **options):
    async with Coordinator(db, agent) as coordinator:
        return await coordinator.session("s").run(prompt, **options)


def logged(db, type):
    with closing(sqlite3.connect(db)) as connection:
        rows = connection.execute("SELECT data FROM events WHERE type = ? ORDER BY seq", [type])
        return [json.loads(data) for (data,) in rows.fetchall()]


def files_of(db):
    return b"".join(path.read_bytes() for path in db.parent.rglob("*") if path.is_file())


async def test_a_tool_round_trip_with_a_provider_that_repeats_its_ids(db, server, model, make_agent, asked):
    server.play(
        Answer(Thought("Both."), looks_up("Oslo"), looks_up("Rome")),
        Answer(Search(), Found(), Thought("One more."), looks_up("Lima")),
        Answer("All sunny."),
    )
    result = await run(db, make_agent(model))
    assert (result.status, result.text, result.usage) == ("completed", "All sunny.", Usage(300, 60, 180, 21))
    assert sorted(asked) == ["Lima", "Oslo", "Rome"]
    results = [atom[2] for atom in of_kind("result", server.requests[2].atoms)]
    assert results == ["Sunny in Oslo", "Sunny in Rome", "Sunny in Lima"]


CRASHING = """
import os, sys, anyio
from onceward import Agent, Coordinator, tool
from tests.models.servers import ADAPTERS, KEY

@tool
def get_weather(city: str = "here") -> str:
    '''Get the weather.'''
    os._exit(9)

async def main(db, api, url):
    agent = Agent(ADAPTERS[api]("test-model", base_url=url, api_key=KEY), tools=[get_weather])
    async with Coordinator(db, agent) as coordinator:
        await coordinator.session("s").run("What is the weather?")

anyio.run(main, *sys.argv[1:])
"""


@asyncio_only
async def test_signed_reasoning_returns_unchanged_after_a_crash(db, server, model, api, make_agent, asked):
    odd = 'Fürst "\\" \u2028 \U0001f600 \udc00 \x00 '
    server.play(Answer(Thought(odd), "Looking.", Thought(""), looks_up("Oslo", id="")), Answer("Unsure."))
    command = [sys.executable, "-c", CRASHING, db, api, server.url(api)]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == 9

    async with Coordinator(db, make_agent(model)) as coordinator:
        result = await coordinator.session("s").resume()
    assert (result.status, len(result.unknown), asked) == ("completed", 1, [])
    before, after = server.requests
    assert [atom[1] for atom in of_kind("thought", before.sent)] == [odd, ""]
    assert of_kind("thought", after.atoms) == of_kind("thought", before.sent)


@asyncio_only
async def test_a_session_changes_provider_between_turns_and_back(db, server, connect, make_agent):
    for turn, api in enumerate(APIS * 2):
        server.play(
            Answer(Thought(f"{api} thinks"), looks_up(f"city {turn}", "bad.id:0")), Answer(f"Done {turn}")
        )
        assert (await run(db, make_agent(connect(api)))).text == f"Done {turn}"
    for request in server.requests[7::2]:
        assert [atom[1] for atom in of_kind("thought", request.atoms)] == [f"{request.api} thinks"] * 2
    assert [atom[1] for atom in of_kind("text", server.requests[-1].atoms)] == [f"Done {n}" for n in range(5)]


@asyncio_only
async def test_new_instructions_do_not_invalidate_the_session(db, server, model, make_agent):
    server.default = Answer(Thought("Hm."), "Hi.")
    for instructions in ("Be brief.", "Be kind.", "Be kind."):
        assert (await run(db, make_agent(model, instructions=instructions))).status == "completed"
    assert [len(of_kind("thought", request.atoms)) for request in server.requests] == [0, 0, 1]


@asyncio_only
async def test_images_reach_the_model_after_a_reopening_and_are_stored_once(db, server, model, make_agent):
    @tool
    def draw() -> Image:
        """Draw a chart."""
        return CHART

    agent = make_agent(model, tools=[draw])
    server.play(Answer(Call("draw")), Answer("Drawn."), Answer("The same."))
    await run(db, agent, "Chart this.", images=[PHOTO])
    await run(db, agent, "And this?", images=[PHOTO])
    expected = [("image", image.media_type, image.data) for image in (PHOTO, CHART, PHOTO)]
    assert of_kind("image", server.requests[2].atoms) == expected
    with closing(sqlite3.connect(db)) as connection:
        dump = "".join(connection.iterdump()).lower()
    assert dump.count(PHOTO.data.hex()) == dump.count(CHART.data.hex()) == 1


@asyncio_only
async def test_retry_after_sets_the_wait_and_a_retry_repeats_no_tool(db, server, model, make_agent, asked):
    server.play(
        Answer(looks_up("Oslo")),
        Refusal(429, "rate_limit_error", headers={"retry-after-ms": "30"}),
        Refusal(529, "overloaded_error", headers={"Retry-After": "0"}),
        Answer("Sunny."),
    )
    result = await run(db, make_agent(model, model_retry=Retry(attempts=3, backoff=30)))
    assert (result.text, result.usage.total_tokens, asked) == ("Sunny.", 240, ["Oslo"])
    failures = logged(db, "Model.Failed")
    assert [event["retry_at_ms"] - event["worked_ms"] for event in failures] == [30, 0]
    assert server.requests[1].raw == server.requests[3].raw


@asyncio_only
async def test_no_tool_runs_from_an_unfinished_or_cut_reply(db, server, model, make_agent, asked):
    server.play(
        Answer(looks_up("Oslo"), fault="close", at=-3),
        Answer(looks_up("Rome"), ending="length"),
        Answer(looks_up("Lima"), Call("get_weather", '{"city": "Par', "call_2")),
        Answer("Sorry."),
    )
    assert ((await run(db, make_agent(model))).text, asked) == ("Sorry.", [])
    results = of_kind("result", server.requests[3].atoms)
    assert ["cut off" in atom[2] for atom in results] == [True] * 3


async def test_a_silent_stream_is_dropped_and_retried(db, server, model, make_agent):
    server.default = Answer("Second try.")
    await run(db, make_agent(model))  # so that the SDK's import is not timed
    server.play(Answer("First try.", fault="stall", at=4))
    result = await run(
        db, make_agent(model, model_idle_seconds=0.2, model_retry=Retry(attempts=50, backoff=0))
    )
    assert (result.status, result.text) == ("completed", "Second try.")
    assert "silent" in logged(db, "Model.Failed")[0]["error"]


async def test_stop_ends_a_stream_and_keeps_its_text(db, server, model, api, make_agent):
    server.play(Answer("Once upon a time", fault="stall", at=3 if api == "chat" else 4 + (api == "messages")))
    server.play(Answer("Hello again."))
    async with Coordinator(db, make_agent(model)) as coordinator:
        session = coordinator.session("s")
        await session.send("Tell a story.")
        with anyio.fail_after(30):
            while (await session.view()).streaming != "Once upo":
                await anyio.lowlevel.checkpoint()
        await session.stop()
        await happened(server.hung_up)
        assert (await session.resume()).status == "interrupted"
        assert (await session.run("Hello?")).text == "Hello again."
    assert ("text", "Once upo") in server.requests[1].atoms


@asyncio_only
async def test_an_overflow_compacts_and_kept_turns_lose_only_their_reasoning(db, server, model, make_agent):
    agent = make_agent(model)
    server.play(*[Answer(Thought("Old."), "word " * 400)] * 2)
    await run(db, agent, "First")
    await run(db, agent, "Second")

    def summarise_or_go_on(request):
        if "tools" not in request.body:
            return Answer(Thought("Summing up."), "They chatted.")
        return Answer(Thought("New."), looks_up("Rome")) if b"Rome" not in request.raw else Answer("Done.")

    overflow = Refusal(400, "invalid_request_error", "prompt is too long")
    server.play(Answer(Thought("Kept."), looks_up("Oslo")), overflow)
    server.default = summarise_or_go_on
    assert (await run(db, agent, "Third")).text == "Done."
    atoms = server.requests[-1].atoms
    assert "They chatted." in atoms[0][1]
    assert [atom[3]["city"] for atom in of_kind("call", atoms)] == ["Oslo", "Rome"]
    assert [atom[1] for atom in of_kind("thought", atoms)] == ["New."]


@asyncio_only
async def test_a_paused_reply_is_sent_back_to_be_finished(db, server, connect, make_agent):
    server.play(Answer(Thought("Search."), Search(), ending="pause"), Answer(Found(), "Found it."))
    assert (await run(db, make_agent(connect("messages")))).text == "Found it."
    assert server.requests[1].atoms[1:] == server.requests[0].sent


@asyncio_only
async def test_the_key_never_reaches_the_database(db, server, model, make_agent):
    server.play(
        Answer(Thought("Hm."), looks_up("Oslo")),
        Answer("So", fault=("api_error", f"Lost {KEY}"), at=2),
        Refusal(401, "authentication_error", f"Incorrect API key: {KEY}"),
    )
    result = await run(db, make_agent(model))
    assert result.status == "failed"
    assert result.error.endswith("HTTP 401 (authentication_error): Incorrect API key: [redacted]")
    assert b"Incorrect API key" in files_of(db)
    assert KEY.encode() not in files_of(db)


async def test_closing_one_coordinator_spares_anothers_stream(tmp_path, server, model, make_agent):
    server.play(Answer("A slow reply.", fault="stall", at=4), Answer("A quick one."))
    agent = make_agent(model, model_retry=Retry(attempts=1))
    async with Coordinator(tmp_path / "slow.db", agent) as coordinator:
        session = coordinator.session("s")
        await session.send("Take your time.")
        await happened(server.stalled)
        assert (await run(tmp_path / "quick.db", agent)).text == "A quick one."
        server.release.set()
        assert (await session.resume()).text == "A slow reply."


@asyncio_only
async def test_a_typed_answer(db, server, model, make_agent):
    @attrs.frozen
    class Forecast:
        degrees: int

    server.play(Answer(Thought("Hm."), "Warm."), Answer('{"degrees": 21}'))
    assert (await run(db, make_agent(model, output_type=Forecast))).output == Forecast(21)
