"""The command line's cases for wide.py: each command in a new process, beside a session of `size` steps."""

import shlex
import subprocess
import sysconfig
from pathlib import Path

import workloads as w

from onceward import Coordinator, OutcomeUnknown, ToolContext, tool

PROGRAM = Path(sysconfig.get_path("scripts"), "onceward")
APP = f"""
import sys

sys.path.insert(0, {str(Path(__file__).parent)!r})

import workloads

agent = workloads.long_liver()
editor = workloads.long_liver(workspace="work")
"""


@tool
async def doubt(number: int) -> str:
    """Leave the outcome open."""
    raise OutcomeUnknown("the line went dead")


@tool
async def write(ctx: ToolContext, number: int) -> None:
    """Write a file."""
    (ctx.workspace / "note.txt").write_text(f"{number}\n")


# Each gives the session what a command needs, and returns what fills the command's "{}".


async def gated(coordinator):
    result = await w.run(coordinator.session("s", agent=w.long_liver(w.pay)), 1, "waiting")
    return result.approvals[0].call_id


async def unknown(coordinator):
    return (await w.run(coordinator.session("s", agent=w.long_liver(doubt)), 1)).unknown[0].call_id


async def queued(coordinator):
    return (await coordinator.session("s").send("0", start=False)).id


async def exported(coordinator):
    await coordinator.session("s").export(coordinator.path.with_name("s.jsonl"))


async def written(coordinator):
    folder = coordinator.path.with_name("work")
    await w.run(coordinator.session("s", agent=w.long_liver(write, workspace=folder)), 1)


COMMANDS = {
    "demo": None,
    "run app.py:agent 0 -s s": None,
    "chat app.py:agent -s s": None,
    "resume app.py:agent": queued,
    "send 0": None,
    "withdraw {}": queued,
    "approve {}": gated,
    "decline {}": gated,
    "stop": gated,
    "resolve {}": unknown,
    "sessions": None,
    "show": None,
    "log": None,
    "search found": None,
    "diff": written,
    "report": None,
    "fork": None,
    "compact app.py:agent": None,
    "exclude {}": unknown,
    "undo app.py:editor": written,
    "doctor": None,
    "backup copy.db": None,
    "export s.jsonl": None,
    "import s.jsonl -s t": exported,
    "delete -s s --yes": None,
    "verify": None,
    "replay app.py:agent": None,
}


async def command(db, size, watch, *, line):
    folder = db.with_suffix("")
    (folder / "work").mkdir(parents=True)
    (folder / "app.py").write_text(APP)
    async with Coordinator(folder / "onceward.db", w.long_liver()) as coordinator:
        await w.run(coordinator.session("s"), size)
        argument = await COMMANDS[line](coordinator) if COMMANDS[line] else None
    async with watch(on_the_loop=False):
        arguments = [PROGRAM, *shlex.split(line.format(argument))]
        done = subprocess.run(arguments, cwd=folder, input=b"0\n", capture_output=True)
    if done.returncode:
        raise RuntimeError(f"onceward {line} exited with {done.returncode}: {done.stderr.decode()}")
