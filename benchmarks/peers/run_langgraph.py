"""LangGraph with its SQLite checkpointer. `durability="sync"` stores each step before the next starts.

delta    a DeltaChannel, where the default stores the whole history in every checkpoint
sparse   a DeltaChannel that takes a snapshot only every 1,000 updates
send     a task for each call, so that each result is recorded. Otherwise a step's results are stored together
async    the async graph and checkpointer
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypedDict

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import END, START, StateGraph
from langgraph.graph.message import _messages_delta_reducer, add_messages
from langgraph.types import Send
from workload import DATABASE, Job, call_id

job = Job()


def channel() -> Any:
    if "sparse" in job.options:
        return DeltaChannel(_messages_delta_reducer, snapshot_frequency=1000)
    return DeltaChannel(_messages_delta_reducer) if "delta" in job.options else add_messages


class State(TypedDict):
    messages: Annotated[list, channel()]


def ask(state: State) -> State:
    calls = [
        {"name": "work", "args": call, "id": call_id(call)} for call in job.model(len(state["messages"]))
    ]
    return {"messages": [AIMessage("" if calls else "done", tool_calls=calls)]}


def route(state: State) -> Any:
    calls = state["messages"][-1].tool_calls
    if calls and "send" in job.options:
        return [Send("work", {"calls": [call]}) for call in calls]
    return "work" if calls else END


def work(state: Any) -> State:
    calls = state.get("calls") or state["messages"][-1].tool_calls
    return {"messages": [ToolMessage(job.tool(**call["args"]), tool_call_id=call["id"]) for call in calls]}


def node(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """An async graph would send a plain function to a thread."""

    async def on_the_loop(state: Any) -> Any:
        return function(state)

    return on_the_loop if "async" in job.options else function


def compiled(checkpointer: Any) -> Any:
    graph = StateGraph(State).add_node("ask", node(ask)).add_node("work", node(work))
    graph.add_edge(START, "ask").add_edge("work", "ask")
    graph.add_conditional_edges("ask", node(route), ["work", END])
    return graph.compile(checkpointer)


def start(invoke: Callable[..., Any], name: str) -> Any:
    config = {"configurable": {"thread_id": name}, "recursion_limit": 2 * job.steps + 2}
    return invoke(None if job.resume else {"messages": [HumanMessage("go")]}, config, durability="sync")


def run_in_threads() -> None:
    from langgraph.checkpoint.sqlite import SqliteSaver

    with SqliteSaver.from_conn_string(DATABASE) as checkpointer, ThreadPoolExecutor(job.sessions) as threads:
        checkpointer.setup()
        graph = compiled(checkpointer)
        with job.timed():
            for future in [threads.submit(start, graph.invoke, name) for name in job.names]:
                future.result()


async def run_in_tasks() -> None:
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async with AsyncSqliteSaver.from_conn_string(DATABASE) as checkpointer:
        await checkpointer.setup()
        graph = compiled(checkpointer)
        with job.timed():
            await asyncio.gather(*(start(graph.ainvoke, name) for name in job.names))


if "async" in job.options:
    asyncio.run(run_in_tasks())
else:
    run_in_threads()
job.report()
