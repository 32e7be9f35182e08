"""The OpenAI Agents SDK with a SQLiteSession. It resumes by running again on the stored conversation."""

import asyncio
import json
from typing import Any

from agents import Agent, Model, ModelResponse, Runner, SQLiteSession, Usage, function_tool
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText
from workload import DATABASE, Job, call_id

job = Job()
DONE = ResponseOutputMessage(
    id="message",
    type="message",
    role="assistant",
    status="completed",
    content=[ResponseOutputText(type="output_text", text="done", annotations=[])],
)


class Script(Model):
    async def get_response(self, system_instructions: Any, input: Any, *_: Any, **__: Any) -> ModelResponse:
        calls = [
            ResponseFunctionToolCall(
                type="function_call", name="work", arguments=json.dumps(call), call_id=call_id(call)
            )
            # Here each call is an item of the history, as is each result.
            for call in job.model(len(input), items_a_step=2 * job.calls)
        ]
        return ModelResponse(calls or [DONE], Usage(), None)

    def stream_response(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("the job does not stream")


@function_tool
async def work(step: int, position: int) -> str:
    return job.tool(step, position)


async def main() -> None:
    agent = Agent("compare", model=Script(), tools=[work])
    sessions = [SQLiteSession(name, DATABASE) for name in job.names]
    with job.timed():
        await asyncio.gather(
            *(Runner.run(agent, [] if job.resume else "go", session=s, max_turns=job.steps) for s in sessions)
        )
    for session in sessions:
        session.close()


asyncio.run(main())
job.report()
