"""What is known of a session. All of it is immutable, and all of it comes from `fold`.

Nothing here can be part of a cycle, so `gc=False` spares the collector from walking it.
"""

from typing import Literal

from msgspec import Struct, field

from onceward.core.history import History
from onceward.models.protocol import Message
from onceward_eventlog.events import ModelReplied, SessionConfigured, TurnEnded, TurnStopRequested
from onceward_eventlog.values import (
    Bounds,
    FileChange,
    GateReason,
    ImageRef,
    InputKind,
    Mode,
    Summary,
    Usage,
)

Phase = Literal["asked", "gated", "approved", "refused", "running", "backoff", "orphaned", "settled"]


class Input(Struct, frozen=True, gc=False):
    id: str
    text: str
    mode: Mode
    kind: InputKind
    images: tuple[ImageRef, ...]
    seq: int


class Call(Struct, frozen=True, gc=False):
    id: str
    name: str
    arguments: str  # raw, as the model wrote them
    idempotency_key: str
    turn: int
    provider_id: str | None = None
    is_command: bool = False
    phase: Phase = "asked"
    gate: GateReason | None = None
    repeats: tuple[str, ...] = ()
    attempt: int = 0  # admissions so far
    dispatcher: str | None = None
    idempotent: bool = False  # as declared when it was admitted
    writes: bool = False
    ousted: bool = False  # its last dispatcher may still be running it
    failures: int = 0
    retry_at_ms: int = 0
    result: Message | None = None


class Step(Struct, frozen=True, gc=False):
    number: int
    owner: str | None
    parked: bool = False  # nothing can happen until a person answers
    recoveries: int = 0  # in a row, with no progress
    answered: bool = False  # it needs no further model call
    asks: int = 0  # model calls that are accounted for
    faults: int = 0
    overflows: int = 0
    must_compact: bool = False
    retry_at_ms: int = 0
    reply: ModelReplied | None = None
    reply_seq: int = 0
    calls: dict[str, Call] = {}  # in the order asked
    prompts: tuple[Message, ...] = ()  # from a command, or about a rejected output
    declined: bool = False
    failure: str | None = None
    captured: bool = False  # the workspace as it was before the writers now running is recorded
    tree: str | None = None
    dirty: bool = False  # a writer was admitted since
    changes: tuple[FileChange, ...] = ()


class Turn(Struct, frozen=True, gc=False):
    number: int
    budget: Bounds
    started_ms: int
    kind: InputKind = "prompt"
    inputs: tuple[str, ...] = ()
    usage: Usage = Usage()
    steps: int = 0  # that got a reply
    text: str = ""
    stop: TurnStopRequested | None = None
    unfinished: int = 0  # replies in a row that were cut or paused
    rejections: int = 0


class State(Struct, frozen=True, gc=False):
    seq: int = 0
    key: str = ""
    title: str = ""
    config: SessionConfigured | None = None
    token: int = 0  # of the latest claim
    turns: int = 0
    steps: int = 0
    turn: Turn | None = None
    step: Step | None = None
    last: TurnEnded | None = None
    inbox: tuple[Input, ...] = ()
    held: bool = False  # a stop holds the inbox until new input comes
    history: History = field(default_factory=History)
    notes: tuple[Message, ...] = ()  # for the model, at the next step boundary
    stable_from: int = 0
    unseen_tokens: int = 0  # what the provider counts in a request beyond our estimate of its messages
    unknown: tuple[Call, ...] = ()  # unresolved; `gate` is "repeat" while asking again needs approval
    vouched: tuple[Call, ...] = ()  # lately resolved by a person; the tool itself may yet say otherwise
    allowed: tuple[str, ...] = ()  # tools approved for the whole session
    usage: Usage = Usage()
    worked_ms: int = 0


class ImpossibleEvent(Exception):
    """An event that cannot follow those before it: the log is damaged, or we have a bug."""


def open_turn(state: State) -> Turn:
    if state.turn is None:
        raise ImpossibleEvent("no turn is open")
    return state.turn


def open_step(state: State) -> Step:
    if state.step is None:
        raise ImpossibleEvent("no step is open")
    return state.step


def halted(state: State) -> bool:
    """Whether the open step must end without starting anything more."""
    return open_turn(state).stop is not None or open_step(state).failure is not None


def summarise(state: State) -> Summary:
    step, owner = state.step, None
    phase: Literal["idle", "ready", "waiting", "owned"]
    if step is None:
        phase = "ready" if state.turn or (state.inbox and not state.held) else "idle"
    elif owner := step.owner:
        phase = "owned"
    elif (
        not halted(state) and not step.declined and any(call.phase == "gated" for call in step.calls.values())
    ):
        phase = "waiting"
    else:
        phase = "ready"
    return Summary(phase, owner, state.turns, len(state.unknown), state.title)
