"""A process for the tests to kill, pause and race. Each effect is a line of the file `ledger`."""

import json
import os
import signal
import sys

import anyio

from onceward import Agent, CallHandle, Coordinator, StepHandle, ToolContext, tool
from onceward.models import Reply, ToolCall
from onceward.testing import ScriptedModel

action, options = sys.argv[1], json.loads(sys.argv[2])


def at(place):
    for name in ("SIGKILL", "SIGSTOP"):
        if options.get(name) == place:
            os.kill(os.getpid(), getattr(signal, name))


@tool(idempotent=options.get("idempotent", False))
def pay(ctx: ToolContext, number: int):
    with open("ledger", "a") as ledger:
        ledger.write(f"{ctx.session} {number} {ctx.idempotency_key}\n")
    at(f"tool {number}")
    return "paid"


def script(request):
    number = len(request.messages) // 2 + 1
    at(f"model {number}")
    if number > options.get("calls", 5):
        return f"done by {options.get('name')}"
    return Reply(
        calls=[ToolCall("pay", json.dumps({"number": 1 if options.get("insists") else number}), "x")]
    )


async def main():
    async with Coordinator("app.db", Agent(ScriptedModel(script), tools=[pay])) as coordinator:
        session = coordinator.session("s")
        if options.get("together"):
            print("ready", flush=True)
            input()
        if action == "run":
            value = await session.run("go", id="once")
        elif action == "resume":
            value = await session.resume(take_over=options.get("take_over", False))
        elif action == "resume_all":
            return print(len(await coordinator.resume_all()))
        elif action == "model":
            value = await coordinator.run_model_call("s")
        elif action == "tool":
            return print(json.dumps(await coordinator.run_tool_call(CallHandle.from_dict(options["handle"]))))
        else:
            value = await coordinator.seal_step(StepHandle.from_dict(options["handle"]))
        print(json.dumps(value.to_dict()))


anyio.run(main, backend=options.get("backend", "asyncio"))
