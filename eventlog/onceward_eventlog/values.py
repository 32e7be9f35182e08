"""Values that events carry."""

import hashlib
from typing import Any, Literal, NamedTuple

from attrs import frozen

Outcome = Literal["ok", "error", "invalid", "declined", "cancelled", "interrupted", "unknown"]
Ending = Literal["completed", "interrupted", "declined", "over_budget", "failed"]
Mode = Literal["queue", "steer"]
InputKind = Literal["prompt", "compact", "undo"]
GateReason = Literal["policy", "repeat"]
Finish = Literal["stop", "length", "pause", "refusal", "stopped"]
FaultKind = Literal["retry", "overflow", "fatal"]


@frozen
class Usage:
    """Tokens spent. Cached tokens are part of the input, and reasoning tokens part of the output."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    estimated: bool = False

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.estimated or other.estimated,
        )


@frozen
class Bounds:
    """The budget of one turn, as the log records it. None is no bound."""

    tokens: int | None = None
    seconds: float | None = None
    hard_seconds: float | None = None
    steps: int | None = None
    session_tokens: int | None = None
    session_seconds: float | None = None


@frozen
class ToolSpec:
    """A tool as the model is told of it."""

    name: str
    description: str
    schema: dict[str, Any]


@frozen
class Opaque:
    """A provider's own form of a reply, as ASCII JSON text. It goes back only to `origin`, unchanged."""

    origin: str
    payload: str


@frozen
class ImageRef:
    """An image whose bytes are stored once, as the session's blob named `digest`."""

    media_type: str
    digest: str


@frozen
class FileChange:
    """One changed workspace file. A side is "MODE OBJECT-ID" as git has it, or None for no file."""

    path: str
    before: str | None
    after: str | None


class Summary(NamedTuple):
    """What a listing shows of a session. It is derived, and stored with the events that change it."""

    phase: Literal["idle", "ready", "waiting", "owned"]
    owner: str | None
    turns: int
    unknown: int
    title: str


def digest_of(content: bytes) -> str:
    """The name of a blob."""
    return hashlib.sha256(content).hexdigest()
