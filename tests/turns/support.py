"""Small agents, and ways to look at what they did."""

import json
import sqlite3
from contextlib import asynccontextmanager, closing

import anyio
import anyio.lowlevel
import trio
import trio.testing

from onceward import Agent, Coordinator, Retry
from onceward.models import Reply, ToolCall
from onceward.runtime.host import Host
from onceward.testing import ScriptedModel


def call(name, id=None, **arguments):
    return ToolCall(name, json.dumps(arguments), id)


def asks(*calls, **reply):
    return Reply(calls=[call(each) if isinstance(each, str) else each for each in calls], **reply)


class Model(ScriptedModel):
    """Keeps its requests, and refuses any that a strict provider would."""

    def __init__(self, script, **options):
        super().__init__(script, **options)
        self.requests = []

    async def respond(self, request, emit):
        messages, owed, used = list(request.messages), [], set()
        for message in messages:
            assert message.text.strip() or message.calls or message.images or message.opaque
            assert message.answers == (owed.pop(0) if owed else None)
            assert (message.role == "tool") == (message.answers is not None)
            for asked in message.calls:
                assert asked.id not in used
                used.add(asked.id)
                owed.append(asked.id)
        assert not owed
        self.requests.append(request)
        return await super().respond(request, emit)

    def saw(self, role=None):
        return [message.text for message in self.requests[-1].messages if role in (None, message.role)]


def agent_of(script, *tools, **options):
    return Agent(Model(script), tools=tools, **{"model_retry": Retry(3, backoff=0.001), **options})


@asynccontextmanager
async def opened(db, agent=None, **options):
    async with Coordinator(db, agent, **{"grace_seconds": 0, **options}) as coordinator:
        yield coordinator.session("s")


def rows(db, *types):
    with closing(sqlite3.connect(db)) as client:
        stored = client.execute("SELECT type, data FROM events WHERE session = 's' ORDER BY seq").fetchall()
    return [{"type": tag, **json.loads(data)} for tag, data in stored if not types or tag in types]


def outcomes(db):
    return [row["outcome"] for row in sorted(rows(db, "Tool.Settled"), key=lambda row: row["call"])]


async def until(session, type, count=1):
    async for record in session.events():
        count -= record.type == type
        if not count:
            await session.view()  # by now, whatever the event permits has started
            return record.event


class InlineHost(Host):
    """No threads, so that a fake clock jumps only when everything waits."""

    tick_seconds = 0.5

    def workers(self):
        return self

    async def run(self, kind, function):
        await anyio.lowlevel.checkpoint()
        return function()

    async def until(self, holds, seconds):
        await anyio.sleep(seconds)

    def on_loop(self, function):
        function()

    def close(self):
        pass


def on_a_fake_clock(test):
    def run(db):
        trio.run(test, db, clock=trio.testing.MockClock(autojump_threshold=0))

    return run
