"""Onceward with its default settings. The option `async` or `sync` is the tool's kind of function."""

import asyncio
import json
import time

from workload import DATABASE, Job, call_id

from onceward import Agent, Coordinator, tool
from onceward.models import Reply, Request, ToolCall
from onceward.testing import ScriptedModel

TICK_SECONDS = 0.001
job = Job()
stalls = [0.0]

if "sync" in job.options:

    @tool
    def work(step: int, position: int) -> str:
        return job.tool(step, position)
else:

    @tool
    async def work(step: int, position: int) -> str:
        return job.tool(step, position)


def script(request: Request) -> Reply:
    calls = [ToolCall("work", json.dumps(call), call_id(call)) for call in job.model(len(request.messages))]
    return Reply("" if calls else "done", calls)


async def watch_loop() -> None:
    """Stands for the host's own work: how late does a short sleep end?"""
    while job.watch_loop:
        due = time.perf_counter() + TICK_SECONDS
        await asyncio.sleep(TICK_SECONDS)
        stalls.append(time.perf_counter() - due)


async def main() -> None:
    async with Coordinator(DATABASE, Agent(ScriptedModel(script), tools=[work])) as coordinator:
        sessions = [coordinator.session(name) for name in job.names]
        watcher = asyncio.create_task(watch_loop())
        with job.timed():
            results = await asyncio.gather(*(s.resume() if job.resume else s.run("go") for s in sessions))
        watcher.cancel()
    for result in results:
        if result.status != "completed":
            raise SystemExit(f"a turn did not complete: {result}")


asyncio.run(main())
job.report(stall_seconds=max(stalls))
