import gc
import json

import anyio
import pytest

from onceward import Agent, Coordinator, ToolContext, tool
from onceward.models import Reply, ToolCall
from tests.embedding.agents import calling

pytestmark = pytest.mark.anyio


@tool
def work(ctx: ToolContext) -> None:
    ctx.progress("half")
    ctx.progress("all")


class Streams:
    """Says `pieces` and calls `work`, then says them again."""

    name = "streams"

    def __init__(self, pieces=("One ", "two")):
        self.pieces = pieces

    async def respond(self, request, emit):
        for piece in self.pieces:
            emit(piece)
        return Reply("".join(self.pieces), [ToolCall("work")] if request.messages[-1].role == "user" else [])


AGENT = Agent(Streams(), tools=[work])


async def until_ended(feed, turns=1):
    records = []
    async for record in feed:
        records.append(record)
        turns -= record.type == "Turn.Ended"
        if not turns:
            return records


async def history(source, after=0):
    return [record async for record in source.events(after=after, follow=False)]


def stored(records):
    return [record for record in records if record.seq]


async def test_every_cursor_gives_exactly_the_rest(db):
    async with Coordinator(db, AGENT) as coordinator:
        session = coordinator.session("s")
        await session.run("Go")
        whole = await history(session)
        assert [record.seq for record in whole] == list(range(1, len(whole) + 1))
        for cursor in range(len(whole) + 2):
            assert await history(session, cursor) == whole[cursor:]


@pytest.mark.parametrize("scope", ["session", "all"])
async def test_a_reader_that_reattaches_after_each_record_has_no_gap_or_repeat(db, scope):
    async with Coordinator(db, AGENT) as coordinator:
        source = coordinator.session("s") if scope == "session" else coordinator
        for name in "sosos":
            await coordinator.session(name).send("Go")
        seen, cursor = [], 0
        while sum(record.type == "Turn.Ended" for record in seen) < (3 if scope == "session" else 5):
            feed = source.events(after=cursor)
            seen.append(await anext(feed))
            assert (feed.cursor == cursor) == (seen[-1].seq is None)
            cursor = feed.cursor
        assert stored(seen) == await history(source)


@pytest.mark.parametrize("reads", ["along", "afterwards"])
@pytest.mark.parametrize("scope", ["session", "all"])
async def test_live_records_stand_where_they_happened(db, scope, reads):
    async with Coordinator(db, AGENT) as coordinator:
        session = coordinator.session("s")
        feed = (session if scope == "session" else coordinator).events()
        await (session.send if reads == "along" else session.run)("Go")
        records = await until_ended(feed)
    landmarks = ("Step.Claimed", "Model.Replied", "Tool.Admitted", "Tool.Settled")
    told = [it.type if it.seq else it.event.text for it in records if it.type in landmarks or not it.seq]
    step = ["Step.Claimed", "One ", "two", "Model.Replied"]
    assert told == [*step, "Tool.Admitted", "half", "all", "Tool.Settled", *step]
    assert {record.turn for record in records[2:]} == {1}
    assert all(json.loads(json.dumps(record.to_dict()))["type"] == record.type for record in records)


async def test_a_view_and_its_cursor_join_up_in_the_middle_of_a_reply(db):
    halfway, go = anyio.Event(), anyio.Event()

    class Pauses:
        name = "pauses"

        async def respond(self, request, emit):
            emit("One ")
            halfway.set()
            await go.wait()
            emit("two")
            return Reply("One two")

    async with Coordinator(db, Agent(Pauses())) as coordinator:
        session = coordinator.session("s")
        await session.send("Go")
        await halfway.wait()
        view = await session.view()
        feed = session.events(after=view.cursor)
        go.set()
        delta, replied, *_ = await until_ended(feed)
    assert (view.streaming, delta.event.offset, delta.event.text) == ("One ", 4, "two")
    assert replied.seq == view.cursor + 1


async def test_the_feed_of_all_sessions_starts_from_now_and_outlives_a_deletion(db):
    async with Coordinator(db, calling()) as coordinator:
        await coordinator.session("old").run("Go")
        feed = coordinator.events(after=await coordinator.position())
        await coordinator.session("old").delete()
        for name in "ab":
            await coordinator.session(name).send("Go")
        records = stored(await until_ended(feed, turns=2))
        assert records == await history(coordinator)
        assert {record.session for record in records} == {"a", "b"}


async def test_a_stalled_reader_holds_up_nothing_and_loses_only_live_records(db):
    async with Coordinator(db, Agent(Streams("x" * 300), tools=[work])) as coordinator:
        session = coordinator.session("s")
        feed = session.events()
        for _ in range(30):
            assert (await session.run("Go")).status == "completed"
        records = await until_ended(feed, turns=30)
        assert stored(records) == await history(session)
        assert len(records) - len(stored(records)) == 4096


async def test_a_departed_reader_is_forgotten(db):
    async with Coordinator(db, AGENT) as coordinator:
        session = coordinator.session("s")
        closed = session.events()
        await closed.aclose()
        with anyio.move_on_after(0):
            await anext(session.events())
        await session.view()  # lets the loop drop the cancellation, whose traceback holds the feed
        gc.collect()
        assert not coordinator._engine.feeds.readers
        assert (await session.run("Go")).status == "completed"
        assert await anext(closed, None) is None


async def test_a_reader_that_is_cancelled_again_and_again_misses_nothing(db):
    async with Coordinator(db, AGENT) as coordinator:
        session = coordinator.session("s")
        feed, seen, tries = session.events(), [], 0
        for _ in range(5):
            await session.send("Go")
        while sum(record.type == "Turn.Ended" for record in seen) < 5:
            with anyio.move_on_after((tries := tries + 1) % 50 * 0.0001):
                seen.append(await anext(feed))
        assert stored(seen) == await history(session)


async def test_a_view_of_ten_mebibytes_of_results_is_under_64_kib(db):
    @tool
    def dump() -> str:
        return "é" * (2**20 // 10) + "end"

    async with Coordinator(db, calling(*[dump] * 5)) as coordinator:
        session = coordinator.session("s")
        for _ in range(10):
            await session.run("Go")
        view = await session.view()
        assert len(view.calls) == 50
        assert len(json.dumps(view.to_dict(), ensure_ascii=False).encode()) < 64 * 1024
        assert (await session.result(view.calls[7].call_id)).text == dump()
