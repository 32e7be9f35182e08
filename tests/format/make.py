"""Writes a database with every event type, for a format that is new. A released one is never written again.

Usage: python -m tests.format.make tests/format/format-N.db
"""

import json
import sys
import tempfile
from pathlib import Path

import anyio
import attrs
import msgspec

from onceward import Budget, Coordinator, Image, OutcomeUnknown, Retry, ToolContext, command, tool
from onceward.models import ModelError, Opaque, Reply, Usage
from tests.turns.support import agent_of, asks, call, until

PIXEL = Image(b"\x89PNG\r\n\x1a\n", "image/png")


@tool(idempotent=True, retry=Retry(2, backoff=0.001), read_only=True)
def look(ctx: ToolContext):
    if ctx.attempt == 1:
        raise OSError("try again")
    return ["é" * 300, PIXEL]


@tool(approval=True)
def write(ctx: ToolContext, text: str):
    if ctx.workspace:
        (ctx.workspace / "note.txt").write_text(text)


@tool(read_only=True)
def wire(to: str):
    raise OutcomeUnknown("the bank hung up")


@tool(read_only=True)
async def hang():
    await anyio.sleep_forever()


@command
async def review(ctx, text):
    await ctx.prompt(text)


def agent_for(script, **options):
    options |= {"instructions": "Be brief.", "commands": [review], "shown_result_chars": 200}
    return agent_of(script, look, write, wire, hang, budget=Budget(steps=50), **options)


async def fill(path, folder):
    answers = []

    def script(request):
        answer = answers.pop(0)
        if isinstance(answer, ModelError):
            raise answer
        return answer

    agent = agent_for(script, workspace=folder)
    async with Coordinator(path, agent, grace_seconds=0) as coordinator:
        session = coordinator.session("parent")
        answers += [
            ModelError("overloaded"),
            asks(call("wire", to="Oslo")),
            "Not sure.",
            "A wire is in doubt.",
        ]
        [unknown] = (await session.run("Send it")).unknown
        await session.compact()
        await session.resolve(unknown.call_id, "ok", "It arrived.")

        signed = Opaque("provider", '{"signature":"\\ud800"}')
        answers += [
            asks("look", call("write", "call_1", text="new"), usage=Usage(90, 9, 40, 2), opaque=signed)
        ]
        answers += [Reply("Written.", reasoning="Easy.")]
        await session.approve((await session.run("/review this", id="once")).approvals[0].call_id)
        await session.resume()
        await session.undo()

        answers += [asks(call("write", text="never"))]
        await session.run("Again", images=[PIXEL])
        await session.withdraw((await session.send("Forget it")).id)
        await session.stop()
        await session.exclude((await session.view()).calls[-1].call_id)

        answers += ["Seven.", "7"]
        await coordinator.session("parent", agent=attrs.evolve(agent, output_type=int)).run("Count")

        fork = await session.fork("s")
        answers += [asks("hang", call("write", text="last"))]
        await fork.send("Go on")
        await until(fork, "Approval.Requested", 3)
        async with Coordinator(path, agent) as successor:
            await successor.session("s").resume(take_over=True)
        await coordinator.search("wire")


async def finish(path):
    """Resume the open turn, and give the request that the model then gets."""
    agent = agent_for(lambda request: "Done.")
    async with Coordinator(path, agent) as coordinator:
        session = coordinator.session("s")
        await session.approve((await session.resume()).approvals[0].call_id)
        result = await session.resume()
    [request] = agent.model.requests
    return result, json.loads(msgspec.json.encode(request, enc_hook=list))


if __name__ == "__main__":
    target = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as workspace:
        draft = Path(scratch, "app.db")
        anyio.run(fill, draft, workspace)
        with target.open("xb") as file:
            file.write(draft.read_bytes())
        _, request = anyio.run(finish, draft)
    target.with_suffix(".request.json").write_text(json.dumps(request, indent=1) + "\n")
