"""The simulated agent: a tool for each policy, three commands, and a model that misbehaves to order."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, NamedTuple

from onceward.models.protocol import Emit, ModelError, Reply, Request, ToolCall
from onceward.runtime.agent import Agent
from onceward.runtime.budget import Budget
from onceward.runtime.commands import CommandContext, command
from onceward_eventlog.values import Usage
from onceward_tools import NOT_RUN, Retry, ToolContext, tool

if TYPE_CHECKING:
    from onceward.testing.simulator.process import Process

RETRY = Retry(attempts=3, backoff=0.25)
ANSWER = "42"  # what `output_type=int` accepts
_HALF_SECONDS = 0.25  # of a model call or a tool; the effect comes between the halves
_TIMEOUT_SECONDS = 0.75
_FOREVER_SECONDS = 10**6


class Blocking(NamedTuple):
    """What a sync tool returns, for its simulated thread to run."""

    body: Callable[[], Coroutine[Any, Any, str]]


async def _act(ctx: ToolContext, name: str, seconds: float = _HALF_SECONDS) -> str:
    process: Process = ctx.deps
    await process.halt_here()
    with process.world.audit.running(process, ctx, TOOLS.get(name)) as (story, call):
        process.spring("before", "effect")
        await asyncio.sleep(_HALF_SECONDS)
        await process.halt_here()
        process.world.done.add(call)
        if name == "edit":
            process.world.folders[story.key].add(call.id)
        process.spring("after", "effect")
        await asyncio.sleep(seconds)
        await process.halt_here()
    return f"{name} is done"


@tool(read_only=True)
async def pay(ctx: ToolContext) -> str:
    return await _act(ctx, "pay")


@tool(read_only=True)
def post(ctx: ToolContext) -> Any:
    return Blocking(lambda: _act(ctx, "post"))


@tool(approval=True, read_only=True)
async def gated(ctx: ToolContext) -> str:
    return await _act(ctx, "gated")


@tool(idempotent=True, read_only=True)
async def put(ctx: ToolContext) -> str:
    return await _act(ctx, "put") * 20  # too long to show, so that it is stored as a blob


@tool(idempotent=True, retry=RETRY, read_only=True)
async def flaky(ctx: ToolContext) -> str:
    await _act(ctx, "flaky")
    raise ConnectionError("try again")


@tool(timeout=_TIMEOUT_SECONDS, read_only=True)
async def hang(ctx: ToolContext) -> str:
    return await _act(ctx, "hang", _FOREVER_SECONDS)


@tool(timeout=_TIMEOUT_SECONDS, idempotent=True, retry=RETRY, serial=True, read_only=True)
def late(ctx: ToolContext) -> Any:
    return Blocking(lambda: _act(ctx, "late", 2 * _TIMEOUT_SECONDS))


@tool(serial=True, read_only=True)
async def serial(ctx: ToolContext) -> str:
    return await _act(ctx, "serial")


@tool(serial=True, read_only=True)
def slow(ctx: ToolContext) -> Any:
    return Blocking(lambda: _act(ctx, "slow", 2 * _TIMEOUT_SECONDS))


async def _look_up(ctx: ToolContext) -> object:
    world = ctx.deps.world
    await asyncio.sleep(_HALF_SECONDS)
    if any(call.id == ctx.call_id for call in world.done):
        return "book is done"
    # With the lock off a living dispatcher passes for dead, so "not yet" would be taken for "never".
    stories = world.ledger.stories.values()
    began = any(story.calls[ctx.call_id].effects for story in stories if ctx.call_id in story.calls)
    return NOT_RUN if world.setup.lock == "on" and not began else None


@tool(reconcile=_look_up, read_only=True)
async def book(ctx: ToolContext) -> str:
    return await _act(ctx, "book")


@tool
async def edit(ctx: ToolContext) -> str:
    return await _act(ctx, "edit")


@command
async def note(ctx: CommandContext, text: str) -> str:
    return await _act(ctx, "note")


@command
async def ask(ctx: CommandContext, text: str) -> None:
    await ctx.prompt(await _act(ctx, "ask"))


@command
async def fail(ctx: CommandContext, text: str) -> None:
    raise RuntimeError(await _act(ctx, "fail"))


TOOLS = {it.name: it for it in (pay, post, gated, put, flaky, hang, late, serial, slow, book, edit)}
COMMANDS = (note, ask, fail)
MISHAPS = ("retry", "overflow", "fatal", "silent", "empty", "junk", "pause", "refusal", "cut", "broken")


def is_reply(word: str) -> bool:
    return word in ("text", *MISHAPS) or all(name in TOOLS for name in word.split("+"))


class _Model:
    """Takes each reply from the schedule. Whichever process asks next gets the next."""

    name = "simulated"

    def __init__(self, process: "Process", session: str) -> None:
        self._process, self._session = process, session

    async def respond(self, request: Request, emit: Emit) -> Reply:
        world = self._process.world
        await self._process.halt_here()
        stamp = world.audit.asked(self._process, self._session, request)
        word = "text"
        if world.replies and (request.purpose == "reply" or world.replies[0] in MISHAPS):
            word = world.replies.pop(0)
        if word in MISHAPS:
            world.reached[f"fault model {word}"] += 1
        await asyncio.sleep(_HALF_SECONDS)
        emit("4")
        await asyncio.sleep(_FOREVER_SECONDS if word == "silent" else _HALF_SECONDS)
        usage = Usage(10, 5)
        match word:
            case "retry" | "overflow" | "fatal":
                raise ModelError(f"simulated {word}", word)
            case "text" | "junk" | "empty":
                text = {"text": ANSWER, "junk": "no number", "empty": ""}[word]
                return Reply(text, usage=None if word == "junk" else usage, finish_detail=stamp)
            case "pause" | "refusal":
                return Reply("Well", usage=usage, finish=word, finish_detail=stamp)
            case "cut":
                return Reply("", [ToolCall("pay")], usage, "length", stamp)
            case "broken":
                return Reply("", [ToolCall("pay", '{"a'), ToolCall("nothing", id="")], usage, "stop", stamp)
        calls = [ToolCall(name, "{}", "call_0") for name in word.split("+")]  # as some providers do
        return Reply("", calls, usage, "stop", stamp)


def agent_for(process: "Process", session: str) -> Agent:
    world, setup = process.world, process.world.setup
    bound, _, limit = setup.budget.partition(":")
    return Agent(
        _Model(process, session),
        tools=TOOLS.values(),
        commands=COMMANDS,
        budget=Budget(**{bound: int(limit)}) if limit else Budget(),
        output_type=int if setup.output == "int" else None,
        context_window=setup.window or None,
        workspace=world.disk.path.parent,
        max_concurrent_calls=setup.concurrent,
        shown_result_chars=100,
        model_retry=RETRY,
        model_idle_seconds=1.0,
    )
