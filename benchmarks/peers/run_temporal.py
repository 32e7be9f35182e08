"""Temporal, against a development server that is already running. A session is a workflow; each model call
and each tool call is an activity.

tuned   the server's settings in temporal_server.py
local   local activities, whose results are recorded in batches
once    `maximum_attempts=1` for tools
"""

import asyncio
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker
from workload import PROMPT, Job, Message

QUEUE = "compare"
TIMEOUT = timedelta(seconds=5)  # there is no default, and a dead worker is noticed no sooner
job = Job()


@activity.defn
async def ask(history: list[Message]) -> Message:
    return job.reply(history)


@activity.defn
async def work(call: dict[str, int]) -> Message:
    return job.result(call)


async def execute(function: object, argument: object, policy: RetryPolicy | None = None) -> Message:
    method = workflow.execute_local_activity if "local" in job.options else workflow.execute_activity
    return await method(function, argument, start_to_close_timeout=TIMEOUT, retry_policy=policy)


async def outcome(call: dict[str, int]) -> Message:
    try:
        return await execute(work, call, RetryPolicy(maximum_attempts=1) if "once" in job.options else None)
    except ActivityError:
        return {"role": "tool", "text": "unknown"}


@workflow.defn
class Turn:
    @workflow.run
    async def run(self, history: list[Message]) -> str:
        while (reply := await execute(ask, history))["calls"]:
            history += [reply, *await asyncio.gather(*map(outcome, reply["calls"]))]
            if workflow.info().is_continue_as_new_suggested():
                workflow.continue_as_new(history)
        return reply["text"]


async def main() -> None:
    client = await Client.connect(job.server)

    async def run(name: str) -> None:
        if job.resume:
            await client.get_workflow_handle(name).result()
        else:
            await client.execute_workflow(
                Turn.run, [PROMPT], id=name, task_queue=QUEUE, request_eager_start=True
            )

    async with Worker(
        client,
        task_queue=QUEUE,
        workflows=[Turn],
        activities=[ask, work],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_eager_activity_reservations_per_workflow_task=8,
    ):
        with job.timed():
            await asyncio.gather(*map(run, job.names))


asyncio.run(main())
job.report()
