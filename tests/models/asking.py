"""Calls a model as the coordinator does."""

import anyio.to_thread
import pytest

from onceward.models import Message, ModelError, Request, ToolCall, ToolSpec

WEATHER = ToolSpec("get_weather", "Get the weather.", {"type": "object", "properties": {"city": {}}})
HELLO = Message("user", "Hello")


async def ask(model, *messages, emit=lambda *_: None, instructions="Be brief.", tools=(WEATHER,), **fields):
    return await model.respond(Request(instructions, messages or [HELLO], tools, **fields), emit)


async def failure(model, *messages, **fields):
    with pytest.raises(ModelError) as caught:
        await ask(model, *messages, **fields)
    return caught.value


def history(reply, prefix="ours"):
    """A reply as it enters the history: under substituted ids, and with each call answered."""
    calls = tuple(ToolCall(call.name, call.arguments, f"{prefix}_{n}") for n, call in enumerate(reply.calls))
    results = [Message("tool", "Sunny", answers=call.id, outcome="ok") for call in calls]
    return [Message("assistant", reply.text, calls=calls, opaque=reply.opaque), *results]


def of_kind(kind, atoms):
    return [atom for atom in atoms if atom[0] == kind]


async def happened(event):
    assert await anyio.to_thread.run_sync(event.wait, 30)
