"""An agent for the command line's tests. A prompt is a script: `tool {arguments}` parts, joined by `;;`."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import anyio

from onceward import Agent, Budget, ToolContext, command, tool
from onceward.models import ModelError, Reply, ToolCall, Usage
from onceward.testing import ScriptedModel


def effect(text):
    with open("effects.txt", "a", encoding="utf-8") as file:
        file.write(text + "\n")


@tool
def echo(text: str, times: int = 1) -> str:
    return text * times


@tool(approval=True)
def pay(to: str) -> str:
    effect(to)
    return f"paid {to}"


@tool
async def hang() -> str:
    effect("hang")
    print("hanging", flush=True)
    await anyio.sleep_forever()


@tool
def stuck() -> str:
    print("hanging", flush=True)
    threading.Event().wait()


@tool
def noisy() -> str:
    print("from print")
    os.write(1, b"from the descriptor\n")
    subprocess.run([sys.executable, "-S", "-c", "print('from a child')"], check=True)
    return "quiet"


@tool
def whoami(ctx: ToolContext) -> str:
    return str(ctx.deps)


@tool
def save(ctx: ToolContext, path: str, text: str) -> str:
    (ctx.workspace / path).write_bytes(text.encode())
    return "saved"


@command
def ping(ctx, text):
    """Answer at once."""
    return f"pong {text}"


TOOLS = [echo, pay, hang, stuck, noisy, whoami, save]


def script(request):
    last, usage = request.messages[-1], Usage(10, 5)
    if request.purpose == "summary":
        return Reply("A summary.", usage=usage)
    if last.role == "tool":
        return Reply(f"{last.outcome}: {last.text[:200]}", usage=usage)
    if last.text.startswith("fail"):
        raise ModelError(last.text, "fatal")
    parts = [part.strip().partition(" ") for part in last.text.split(";;")]
    names = [it.name for it in TOOLS]
    calls = [ToolCall(name, arguments or "{}") for name, _, arguments in parts if name in names]
    return Reply("" if calls else f"heard {last.text}", calls, usage)


agent = Agent(ScriptedModel(script), tools=TOOLS, commands=[ping])
bounded = Agent(agent.model, tools=TOOLS, budget=Budget(steps=1, tokens=1000))


def coder():
    Path("work").mkdir(exist_ok=True)
    return Agent(agent.model, tools=TOOLS, workspace="work")
