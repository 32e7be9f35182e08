"""The effects: model calls, tools and hooks. Each ends as a fact, a decision that records what happened."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import anyio
from msgspec.structs import replace

from onceward.core import asking, calls, steps
from onceward.core.calls import MAY_HAVE_RUN, Result
from onceward.core.draft import Ask, Capture, Dispatch, Draft, Reconcile, Work
from onceward.core.history import CHARS_A_TOKEN
from onceward.core.state import Call
from onceward.models.protocol import ModelError, Reply, Request, ToolCall
from onceward.runtime import journal, workspace
from onceward.runtime.agent import Agent
from onceward.runtime.commands import CommandContext
from onceward.runtime.content import clean, pack
from onceward.runtime.threads import with_context
from onceward_eventlog.events import ModelDelta, ToolProgress
from onceward_eventlog.reader import Reader
from onceward_eventlog.values import Outcome, Usage
from onceward_tools import NOT_RUN, OutcomeUnknown, Rendered, Stopped, ToolContext, describe, render

if TYPE_CHECKING:
    from onceward.runtime.live import Live

Fact = Callable[[Draft], None]
Why = Literal["stop", "timeout", "lost", "close"]

_PACKED_ON_THE_LOOP_CHARS = 200_000
_MAX_PROGRESS_CHARS = 10_000


class Job:
    def __init__(self, live: "Live", agent: Agent, key: str) -> None:
        self.live, self.agent, self.key = live, agent, key
        self.scope = anyio.CancelScope()
        self.deadline = math.inf  # on the engine's clock
        self.why: Why | None = None  # it was asked to end
        self.reported = False  # a fact speaks for it: its own, or the one from `give_up`

    async def perform(self) -> Fact | None:
        raise NotImplementedError

    def interrupt(self, why: Why) -> None:
        self.why = why
        self.scope.cancel()

    def give_up(self) -> Fact | None:
        """What to record if it does not end when asked. None to go on waiting."""
        return None

    def _is_own_fault(self, error: BaseException) -> bool:
        """Whether `error` is the code's to answer for, as even `SystemExit` and a stray cancellation are."""
        if isinstance(error, BaseExceptionGroup):
            return any(map(self._is_own_fault, error.exceptions))
        if isinstance(error, anyio.get_cancelled_exc_class()):
            return not self.scope.cancel_called
        return not isinstance(error, KeyboardInterrupt | GeneratorExit)


def job_for(live: "Live", agent: Agent, key: str, work: Work) -> Job:
    if isinstance(work, Ask):
        return ModelJob(live, agent, key, work)
    if isinstance(work, Capture):
        return CaptureJob(live, agent, key, work)
    return CallJob(live, agent, work)


class ModelJob(Job):
    def __init__(self, live: "Live", agent: Agent, key: str, ask: Ask) -> None:
        super().__init__(live, agent, key)
        self.ask = ask
        self.state = live.state
        self.pieces: list[str] = []
        self.streamed = {"text": 0, "reasoning": 0, "arguments": 0}

    def emit(self, text: str = "", kind: Literal["text", "reasoning", "arguments"] = "text", /) -> None:
        if self.why:
            return
        engine = self.live.engine
        self.deadline = engine.clock + self.agent.model_idle_seconds
        if text and kind != "arguments" and not self.ask.summarise:
            if kind == "text":
                self.pieces.append(text)
            if engine.feeds.readers:
                self.live.announce(ModelDelta(clean(text), self.streamed[kind], kind == "reasoning"))
        self.streamed[kind] += len(text)

    async def perform(self) -> Fact:
        request = asking.request(self.state, self.ask)
        self.deadline = self.live.engine.clock + self.agent.model_idle_seconds
        with self.scope:
            try:
                if self.state.history.images and not self.ask.summarise:
                    request = await self._with_images(request)
                return self._fact(_cleaned(await self.agent.model.respond(request, self.emit)))
            except ModelError as error:
                cleaned = ModelError(
                    clean(str(error)), error.kind, retry_after=error.retry_after, usage=error.usage
                )
                return self._fact(cleaned)
            except BaseException as error:
                if not self._is_own_fault(error):
                    raise
                journal.failed("the model raised", error, self.live.name, self.state.steps)
                return self._fact(ModelError(clean(describe(error)), "fatal"))
        return self.give_up()

    def give_up(self) -> Fact:
        if self.why == "timeout":
            return self._fact(ModelError(f"the model was silent for {self.agent.model_idle_seconds:g} s"))
        return self._fact(Reply(clean("".join(self.pieces)), finish="stopped"))

    async def _with_images(self, request: Request) -> Request:
        known, storage = self.live.images, self.live.engine.storage
        self.live.images = {
            digest: known.get(digest) or await storage.read(Reader.blob, self.live.name, digest)
            for digest in dict.fromkeys(self.state.history.images)
        }
        return replace(request, images=self.live.images)

    def _fact(self, answer: Reply | ModelError) -> Fact:
        usage = answer.usage or self._estimate(answer)
        return lambda draft: asking.record(draft, self.agent.policy, self.ask, answer, usage)

    def _estimate(self, answer: Reply | ModelError) -> Usage:
        written = sum(self.streamed.values())
        if isinstance(answer, Reply):
            said = len(answer.text) + len(answer.reasoning)
            for call in answer.calls:
                said += len(call.name) + len(call.arguments)
            written = max(written, said)
        if self.ask.summarise:
            read = len(asking.request(self.state, self.ask).messages[0].text) // CHARS_A_TOKEN
        else:
            read = self.state.history.tokens + max(self.state.unseen_tokens, self.agent.preamble_tokens)
        return Usage(read, -(-written // CHARS_A_TOKEN), estimated=True)


def _check_usage(usage: Usage | None) -> None:
    if usage is not None:
        for count in (usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.reasoning_tokens):
            if type(count) is not int or not 0 <= count < 2**40:
                raise ValueError(f"usage is counted in whole tokens, not as {usage!r}")


def _cleaned(reply: Reply) -> Reply:
    """Refuse here what could not be stored, or not read back."""
    if not isinstance(reply, Reply):
        raise TypeError(f"a model must return a Reply, not {type(reply).__name__}")
    if reply.finish not in ("stop", "length", "pause", "refusal"):
        raise ValueError(f"a reply's finish is stop, length, pause or refusal, not {reply.finish!r}")
    _check_usage(reply.usage)
    if reply.opaque:  # it is never cleaned, so it must be storable as it is
        (reply.opaque.origin + reply.opaque.payload).encode()
    asked = []
    for call in reply.calls:
        if not isinstance(call.arguments, str):
            raise TypeError(f"a ToolCall's arguments are JSON text, not {type(call.arguments).__name__}")
        asked.append(ToolCall(clean(call.name), clean(call.arguments), clean(call.id) if call.id else None))
    detail, reasoning = clean(reply.finish_detail), clean(reply.reasoning)
    return Reply(clean(reply.text), asked, reply.usage, reply.finish, detail, reasoning, reply.opaque)


class CallJob(Job):
    """A tool, a command, or the `reconcile` hook of a tool."""

    def __init__(self, live: "Live", agent: Agent, work: Dispatch | Reconcile) -> None:
        call = self.call = work.call
        super().__init__(live, agent, call.id)
        self.reconciling = type(work) is Reconcile
        self.timeout: float | None = None
        self.context: ToolContext[Any] = (CommandContext if call.is_command else ToolContext)(
            call_id=call.id,
            idempotency_key=call.idempotency_key,
            session=live.name,
            attempt=call.attempt,
            deps=live.deps,
            workspace=agent.workspace,
            protected=live.engine.protected,
            on_progress=partial(_progress, live, call.id),
        )
        self.function: Callable[[], Any]
        if call.is_command:
            command = agent.commands_by_name.get(call.name) or workspace.undo_command(live)
            self.is_async = self.stoppable = command.is_async
            self.function = partial(command.function, self.context, call.arguments)  # type: ignore[arg-type]
        else:
            tool = agent.tools_by_name[call.name]
            target = tool.reconcile if self.reconciling and tool.reconcile else tool
            self.is_async, self.stoppable, self.timeout = target.is_async, tool.stoppable, tool.timeout
            self.function = partial(target.invoke, self.context, live.take_arguments(call))

    def interrupt(self, why: Why) -> None:
        self.why = why
        self.context.request_stop()
        if self.is_async or why == "close":  # a thread cannot be cancelled, so we go on listening for it
            self.scope.cancel()

    async def perform(self) -> Fact | None:
        engine = self.live.engine
        if self.timeout:
            self.deadline = engine.now() + self.timeout
        ended = None
        with self.scope:
            try:
                if self.is_async:
                    ended = self._returned(await self.function())
                else:
                    ended = self._returned(
                        await engine.workers.run(self.call.name, with_context(self.function))
                    )
            except BaseException as error:
                if not self._is_own_fault(error):
                    raise
                ended = self._raised(error)
        if self.why == "close" and (ended is None or ended[0] == "interrupted"):
            return None  # a hand-off is no stop
        if ended is None:
            stopped = self.stoppable and not self.reconciling
            return self._fact(Result("interrupted", self._cut_short())) if stopped else self.give_up()
        # Outside the scope: a tool that returned is recorded, whoever cancels meanwhile.
        self.deadline = math.inf
        if len(ended[1].text) > _PACKED_ON_THE_LOOP_CHARS:
            result = await engine.workers.run("pack", partial(pack, *ended, self.agent.shown_result_chars))
        else:
            result = pack(*ended, self.agent.shown_result_chars)
        if isinstance(self.context, CommandContext) and result.outcome == "ok":
            result = replace(result, events=tuple(self.context.events))
        return self._fact(result)

    def _returned(self, value: object) -> tuple[Outcome, Rendered]:
        if self.reconciling and value is NOT_RUN and not self.call.ousted:  # an ousted owner may yet run it
            return "cancelled", Rendered("The call did not run: its process died first.")
        if self.reconciling and (value is None or value is NOT_RUN):
            return "unknown", Rendered(calls.UNRECORDED)
        return "ok", render(value)

    def _raised(self, error: BaseException) -> tuple[Outcome, Rendered]:
        if isinstance(error, Stopped):
            return "interrupted", Rendered(describe(error) if error.args else self._cut_short())
        if isinstance(error, OutcomeUnknown):
            return "unknown", Rendered(f"{describe(error)}\n{MAY_HAVE_RUN}")
        journal.failed("a call raised", error, self.live.name, self.live.state.steps, self.call.id)
        if self.reconciling:
            return "unknown", Rendered(f"{calls.UNRECORDED} Its reconcile hook raised {describe(error)}")
        return "error", Rendered(describe(error))

    def _cut_short(self) -> str:
        how = f"timed out after {self.timeout:g} s" if self.why == "timeout" else "was stopped"
        return f"The call {how} before it finished."

    def give_up(self) -> Fact:
        return self._fact(Result("unknown", f"{self._cut_short()} It may still be running. {MAY_HAVE_RUN}"))

    def _fact(self, result: Result) -> Fact:
        call: Call = self.call
        return lambda draft: calls.record(draft, call, result)


def _progress(live: "Live", call_id: str, text: str) -> None:
    if live.engine.feeds.readers:
        event = ToolProgress(call_id, clean(str(text)[-_MAX_PROGRESS_CHARS:]))
        live.engine.workers.on_loop(partial(live.announce, event))


class CaptureJob(Job):
    def __init__(self, live: "Live", agent: Agent, key: str, capture: Capture) -> None:
        super().__init__(live, agent, key)
        self.capture = capture

    def interrupt(self, why: Why) -> None:
        if why == "close":  # a stop waits for it, so that what the turn changed can still be undone
            super().interrupt(why)

    async def perform(self) -> Fact | None:
        with self.scope:
            event = await workspace.capture(self.live, self.agent, self.capture.since)
            return lambda draft: steps.record_capture(draft, self.capture, event)
        return None
