"""One attempt at a model call."""

from typing import TYPE_CHECKING, Literal, get_args

from msgspec.structs import replace

from onceward.core import asking
from onceward.core.draft import ASK, Ask
from onceward.core.history import CHARS_A_TOKEN
from onceward.models.protocol import ModelError, Reply, Request, ToolCall
from onceward.runtime import journal
from onceward.runtime.change import Caller
from onceward.runtime.content import clean
from onceward.runtime.job import Fact, Job
from onceward_eventlog.events import ModelDelta
from onceward_eventlog.reader import Reader
from onceward_eventlog.values import FaultKind, Usage
from onceward_tools import describe

if TYPE_CHECKING:
    from onceward.runtime.live import Live


class ModelJob(Job):
    def __init__(self, live: "Live", caller: Caller, ask: Ask) -> None:
        super().__init__(live, caller, ASK)
        self.ask = ask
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
                return self._fact(await self._ask(request))
            except BaseException as error:
                if not self._is_own_fault(error):
                    raise
                journal.failed("the model raised", error, self.live.name, self.state.steps)
                return self._fact(ModelError(clean(describe(error)), "fatal"))
        return self.give_up()

    async def _ask(self, request: Request) -> Reply | ModelError:
        if self.state.history.images and not self.ask.summarise:
            request = await self._with_images(request)
        try:
            return _cleaned(await self.agent.model.respond(request, self.emit))
        except ModelError as error:
            if error.kind not in get_args(FaultKind):
                raise ValueError(
                    f"a ModelError's kind is retry, overflow or fatal, not {error.kind!r}"
                ) from error
            _check_usage(error.usage)
            retry_after = None if error.retry_after is None else float(error.retry_after)
            return ModelError(clean(str(error)), error.kind, retry_after=retry_after, usage=error.usage)

    def left(self) -> Fact:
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
        if not isinstance(usage, Usage):
            raise TypeError(f"usage must be a Usage, not {type(usage).__name__}")
        for count in (usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.reasoning_tokens):
            if type(count) is not int or not 0 <= count < 2**40 or type(usage.estimated) is not bool:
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
    detail, reasoning = clean(reply.finish_detail or ""), clean(reply.reasoning or "")
    return Reply(clean(reply.text or ""), asked, reply.usage, reply.finish, detail, reasoning, reply.opaque)
