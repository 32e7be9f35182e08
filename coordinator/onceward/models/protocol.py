"""The provider-neutral messages, and what a model must do with them."""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from msgspec import Struct

from onceward_eventlog.values import FaultKind, Finish, ImageRef, Opaque, Outcome, ToolSpec, Usage


class ToolCall(Struct, frozen=True, gc=False):
    """A call as a model asks for it. `arguments` is raw text, and may be broken JSON.

    In a reply, `id` is whatever the provider sent. In a request it is unique, matches
    `[A-Za-z0-9_-]{1,40}` and is the same after a restart.
    """

    name: str
    arguments: str = "{}"
    id: str | None = None


class Message(Struct, frozen=True, omit_defaults=True, gc=False):
    """One item of history. Each call is followed by exactly one `tool` message, and none is empty."""

    role: Literal["user", "assistant", "tool"]
    text: str
    seq: int = 0  # the event that it came from
    turn: int = 0
    calls: tuple[ToolCall, ...] = ()  # assistant
    opaque: Opaque | None = None  # assistant
    answers: str | None = None  # tool: the `id` of its call in `calls`
    call_id: str | None = None  # tool: our own id for that call
    outcome: Outcome | None = None  # tool
    images: tuple[ImageRef, ...] = ()  # user, tool
    mark: Literal["partial", "note", "summary", "excluded"] | None = None


class Request(Struct, frozen=True):
    """Everything that one model call sends."""

    instructions: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    images: Mapping[str, bytes] = {}  # the bytes of every image in `messages`, by digest
    # Messages before this index were written under other instructions, tools or earlier history, so
    # reasoning that a provider binds to its prefix is no longer valid there.
    stable_from: int = 0
    purpose: Literal["reply", "summary"] = "reply"


class Reply(Struct, frozen=True):
    """A response that reached its end. Calls run only when `finish` is `stop` or `pause`.

    `pause` asks to be called again, `length` is a cut at the token limit, and `refusal` is any reply
    that the provider withheld or disowned. `finish_detail` is the provider's own word.
    """

    text: str = ""
    calls: Sequence[ToolCall] = ()
    usage: Usage | None = None  # None is "not reported", and is then estimated
    finish: Finish = "stop"
    finish_detail: str = ""
    reasoning: str = ""
    opaque: Opaque | None = None


class ModelError(Exception):
    """A model call failed. `kind` is the next move: `retry` it, compact for `overflow`, or `fatal`.

    `usage` is None where it is not known, and `Usage()` where the provider refused the request outright.
    """

    def __init__(
        self,
        message: str,
        kind: FaultKind = "retry",
        *,
        retry_after: float | None = None,
        usage: Usage | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after
        self.usage = usage


class Emit(Protocol):
    def __call__(self, text: str = "", kind: Literal["text", "reasoning", "arguments"] = "text", /) -> None:
        """Report a streamed piece. Every call, even an empty one, restarts the idle timeout."""


class Model(Protocol):
    """A model. If it also has `async def aclose()`, a coordinator that used it calls that as it closes."""

    @property
    def name(self) -> str:
        """What the log records, such as `openai-chat:gpt-5-mini`. It must hold no secret."""

    async def respond(self, request: Request, emit: Emit) -> Reply:
        """Make one attempt, with no retry of its own. Raise `ModelError` if it fails."""
