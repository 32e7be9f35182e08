"""What the API returns: typed, immutable, and JSON-ready through `to_dict`."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from onceward.core.history import clip
from onceward.core.state import Call, State
from onceward.models.protocol import Message
from onceward_eventlog.values import Ending, GateReason, ImageRef, Mode, Outcome, Summary, Usage
from onceward_tools import Image, render

Status = Literal["idle", "running", "waiting", "ready", "abandoned"]
CallStatus = Outcome | Literal["pending", "waiting", "running", "abandoned"]

_PREVIEW_CHARS = 400
_MESSAGE_CHARS = 100_000


class Value(Struct, frozen=True):
    def to_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self, enc_hook=_plain))
        return plain


def _plain(value: Any) -> Any:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else render(value).text


class Receipt(Value, frozen=True):
    """An input is on disk."""

    session: str
    id: str
    seq: int


class Approval(Value, frozen=True):
    """A call that waits for a person. `reason` is `repeat` if an equal call's outcome is unknown."""

    call_id: str
    turn: int
    name: str
    arguments: str  # whole and raw: what is approved is what runs
    reason: GateReason


class CallView(Value, frozen=True):
    """A call, with previews of its arguments and result. `session.result` has the whole."""

    call_id: str
    turn: int
    name: str
    arguments: str
    status: CallStatus
    result: str | None = None


class CallResult(Value, frozen=True):
    call_id: str
    outcome: Outcome
    text: str
    images: tuple[Image, ...] = ()


class MessageView(Value, frozen=True):
    seq: int
    turn: int
    role: Literal["user", "assistant", "tool"]
    text: str
    call_ids: tuple[str, ...] = ()
    images: tuple[ImageRef, ...] = ()
    mark: Literal["partial", "note", "summary", "excluded"] | None = None


class Queued(Value, frozen=True):
    id: str
    text: str
    mode: Mode


class TurnResult(Value, frozen=True):
    session: str
    turn: int
    status: Ending | Literal["waiting"]
    text: str
    usage: Usage
    output: Any = None
    error: str | None = None
    bound: str | None = None  # the field of the Budget that was spent
    approvals: list[Approval] = []
    unknown: list[CallView] = []  # of this turn, and not yet resolved


class View(Value, frozen=True):
    """What a UI draws. `events(after=view.cursor)` goes on from here."""

    session: str
    status: Status
    cursor: int
    turn: int
    messages: list[MessageView]
    calls: list[CallView]
    approvals: list[Approval]
    unknown: list[CallView]
    inbox: list[Queued]
    usage: Usage
    seconds: float
    ending: Ending | None  # of the last turn, while none is open
    error: str | None
    streaming: str  # the text of a reply that this process is receiving


class SessionInfo(Value, frozen=True):
    """A row of `coordinator.sessions()`. Pass the last one's `position` as `before` for the next page."""

    name: str
    status: Status
    title: str
    turns: int
    events: int
    unknown: int
    updated_ms: int
    position: int


class Undone(Value, frozen=True):
    turn: int
    restored: list[str]
    refused: dict[str, str]  # path -> why it was left as it is


def status_of(summary: Summary, alive: Callable[[str], bool]) -> Status:
    if summary.phase != "owned":
        return summary.phase
    return "running" if summary.owner and alive(summary.owner) else "abandoned"


def approvals(state: State) -> list[Approval]:
    if state.step is None or (state.turn and state.turn.stop):
        return []
    return [
        Approval(call.id, call.turn, call.name, call.arguments, call.gate or "policy")
        for call in state.step.calls.values()
        if call.phase == "gated"
    ]


def call_view(call: Call, alive: Callable[[str], bool] = bool) -> CallView:
    status: CallStatus = "waiting" if call.phase == "gated" else "pending"
    if call.phase == "settled" and call.result and call.result.outcome:
        status = call.result.outcome
    elif call.phase in ("running", "orphaned"):
        status = "running" if call.phase == "running" and alive(call.dispatcher or "") else "abandoned"
    result = clip(call.result.text, _PREVIEW_CHARS) if call.result else None
    name = f"/{call.name}" if call.is_command else call.name
    return CallView(call.id, call.turn, name, clip(call.arguments, _PREVIEW_CHARS), status, result)


def view(
    name: str, state: State, status: Status, alive: Callable[[str], bool], streaming: str, limit: int
) -> View:
    start = max(len(state.history) - limit, 0)
    while start and state.history[start].role == "tool":
        start -= 1
    messages, calls = [], {}
    for message, answers in _exchanges([*state.history[start:], *state.notes]):
        for asked, answer in zip(message.calls, answers, strict=True):
            arguments, result = clip(asked.arguments, _PREVIEW_CHARS), clip(answer.text, _PREVIEW_CHARS)
            call = CallView(
                answer.call_id or "", answer.turn, asked.name, arguments, answer.outcome or "ok", result
            )
            calls[call.call_id] = call
        if message.call_id in calls and message.outcome:  # a note that resolves a call
            calls[message.call_id] = replace(calls[message.call_id], status=message.outcome, result=None)
        call_ids = tuple(answer.call_id or "" for answer in answers)
        text = clip(message.text, _MESSAGE_CHARS)
        messages.append(
            MessageView(message.seq, message.turn, message.role, text, call_ids, message.images, message.mark)
        )
    if step := state.step:
        calls |= {call.id: call_view(call, alive) for call in step.calls.values()}
        if step.reply:
            text = clip(step.reply.text, _MESSAGE_CHARS)
            messages.append(MessageView(step.reply_seq, state.turns, "assistant", text, tuple(step.calls)))
    last = None if state.turn else state.last
    return View(
        name,
        status,
        state.seq,
        state.turns,
        messages,
        list(calls.values()),
        approvals(state),
        [call_view(call) for call in state.unknown],
        [Queued(item.id, clip(item.text, _PREVIEW_CHARS), item.mode) for item in state.inbox],
        state.usage,
        state.worked_ms / 1000,
        last.status if last else None,
        last.error if last else None,
        streaming,
    )


def _exchanges(history: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    for at, message in enumerate(history):
        if message.role != "tool":
            yield message, history[at + 1 : at + 1 + len(message.calls)]
