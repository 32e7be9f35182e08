"""Everything that can happen in a session.

Each class pins its stored tag in `type`. A `worked_ms` field is the session's total working time so far,
and a `retry_at_ms` is a time on that same clock, so neither waiting for a person nor downtime moves them.
"""

from typing import ClassVar

from attrs import frozen

from onceward_eventlog.values import (
    Bounds,
    Ending,
    FaultKind,
    FileChange,
    Finish,
    GateReason,
    ImageRef,
    InputKind,
    Mode,
    Opaque,
    Outcome,
    ToolSpec,
    Usage,
)


class Event:
    __slots__ = ()
    type: ClassVar[str]
    version: ClassVar[int] = 1

    def event_id(self) -> str | None:
        """An id that the log accepts only once in a session, for events that must never repeat."""
        return None


@frozen
class SessionCreated(Event):
    type = "Session.Created"
    key: str


@frozen
class SessionForked(Event):
    """The events before this one were copied from `parent`, by a fork or an import."""

    type = "Session.Forked"
    key: str
    parent: str


@frozen
class SessionConfigured(Event):
    type = "Session.Configured"
    model: str
    instructions: str = ""
    tools: tuple[ToolSpec, ...] = ()


@frozen
class InputAdmitted(Event):
    type = "Input.Admitted"
    id: str
    text: str
    mode: Mode = "queue"
    kind: InputKind = "prompt"
    images: tuple[ImageRef, ...] = ()

    def event_id(self) -> str:
        return f"input/{self.id}"


@frozen
class InputDelivered(Event):
    type = "Input.Delivered"
    id: str
    as_command: bool = False

    def event_id(self) -> str:
        return f"taken/{self.id}"


@frozen
class InputWithdrawn(Event):
    type = "Input.Withdrawn"
    id: str

    def event_id(self) -> str:
        return f"taken/{self.id}"


@frozen
class TurnStarted(Event):
    type = "Turn.Started"
    turn: int
    budget: Bounds = Bounds()


@frozen
class TurnStopRequested(Event):
    type = "Turn.StopRequested"
    bound: str | None = None  # None when a person asked


@frozen
class TurnEnded(Event):
    type = "Turn.Ended"
    turn: int
    status: Ending
    inputs: tuple[str, ...] = ()
    text: str = ""
    usage: Usage = Usage()
    error: str | None = None
    bound: str | None = None

    def event_id(self) -> str:
        return f"turn/{self.turn}"


@frozen
class StepClaimed(Event):
    type = "Step.Claimed"
    step: int
    token: int
    owner: str
    recovery: bool = False  # the owner before died
    takeover: bool = False  # the owner before may be alive


@frozen
class StepReleased(Event):
    """The owner let go of an open step: to wait for a person, or as a hand-off."""

    type = "Step.Released"
    worked_ms: int
    waiting: bool = False


@frozen
class StepEnded(Event):
    type = "Step.Ended"
    step: int
    continues: bool
    worked_ms: int
    changes: tuple[FileChange, ...] = ()


@frozen
class ModelReplied(Event):
    type = "Model.Replied"
    usage: Usage
    worked_ms: int
    text: str = ""
    reasoning: str = ""
    finish: Finish = "stop"
    finish_detail: str = ""
    opaque: Opaque | None = None


@frozen
class ModelFailed(Event):
    type = "Model.Failed"
    kind: FaultKind
    error: str
    usage: Usage
    worked_ms: int
    retry_at_ms: int | None = None  # None when the turn fails with it


@frozen
class OutputRejected(Event):
    type = "Output.Rejected"
    problem: str


@frozen
class ToolCalled(Event):
    type = "Tool.Called"
    call: str
    name: str
    arguments: str
    provider_id: str | None = None


@frozen
class CommandCalled(Event):
    """A slash command. From here on it is admitted and settled as any call is."""

    type = "Command.Called"
    call: str
    name: str
    text: str


@frozen
class CommandPrompted(Event):
    type = "Command.Prompted"
    text: str


@frozen
class ApprovalRequested(Event):
    type = "Approval.Requested"
    call: str
    reason: GateReason = "policy"
    repeats: tuple[str, ...] = ()  # the calls of unknown outcome that this one would repeat

    def event_id(self) -> str:
        return f"{self.call}/requested"


@frozen
class ApprovalDecided(Event):
    type = "Approval.Decided"
    call: str
    approved: bool
    always: bool = False
    feedback: str | None = None

    def event_id(self) -> str:
        return f"{self.call}/decided"


@frozen
class ApprovalWithdrawn(Event):
    type = "Approval.Withdrawn"
    call: str


@frozen
class ToolAdmitted(Event):
    """Permits one dispatch. Overlapping attempts derive the same id, so only one of them commits it."""

    type = "Tool.Admitted"
    call: str
    attempt: int
    owner: str
    idempotent: bool = False
    writes: bool = False

    def event_id(self) -> str:
        return f"{self.call}/{self.attempt}"


@frozen
class ToolFailed(Event):
    """A dispatch of an idempotent tool failed, and its retry policy allows another."""

    type = "Tool.Failed"
    call: str
    error: str
    worked_ms: int
    retry_at_ms: int


@frozen
class ToolAbandoned(Event):
    """Nobody waits for this dispatch any more: its dispatcher died, or was ousted and may be alive."""

    type = "Tool.Abandoned"
    call: str
    ousted: bool = False


@frozen
class ToolSettled(Event):
    """The outcome. `text` is what the model sees; where that is cut short, `blob` names the whole."""

    type = "Tool.Settled"
    call: str
    outcome: Outcome
    text: str
    worked_ms: int = 0
    blob: str | None = None
    images: tuple[ImageRef, ...] = ()

    def event_id(self) -> str:
        return f"{self.call}/settled"


@frozen
class ToolResolved(Event):
    """Later truth about a call that settled as unknown."""

    type = "Tool.Resolved"
    call: str
    outcome: Outcome
    text: str
    late: bool = False  # the tool's own result, not a person's word
    blob: str | None = None
    images: tuple[ImageRef, ...] = ()

    def event_id(self) -> str:
        return f"{self.call}/{'late' if self.late else 'resolved'}"


@frozen
class HistoryCompacted(Event):
    """`summary` now stands for the first `messages` messages that the model saw."""

    type = "History.Compacted"
    summary: str
    messages: int
    usage: Usage
    worked_ms: int


@frozen
class HistoryExcluded(Event):
    type = "History.Excluded"
    item: int  # the `seq` of a message


@frozen
class WorkspaceCaptured(Event):
    """A snapshot, before a run of calls that may write or after it. `skipped` says why there is none."""

    type = "Workspace.Captured"
    after: bool
    tree: str | None = None
    changes: tuple[FileChange, ...] = ()
    left_out: tuple[str, ...] = ()
    skipped: str | None = None


@frozen
class WorkspaceUndone(Event):
    type = "Workspace.Undone"
    turn: int
    restored: tuple[str, ...] = ()
    refused: tuple[tuple[str, str], ...] = ()  # path and reason


class LiveEvent(Event):
    """Told to followers in this process, and never stored."""

    __slots__ = ()


@frozen
class ModelDelta(LiveEvent):
    """A streamed piece. `offset` counts the characters of its kind that this attempt streamed before."""

    type = "Model.Delta"
    text: str
    offset: int
    reasoning: bool = False


@frozen
class ToolProgress(LiveEvent):
    type = "Tool.Progress"
    call: str
    text: str
