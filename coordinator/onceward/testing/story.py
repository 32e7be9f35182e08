"""One session's history as an outsider keeps it, and the rules that each next event must obey.

Nothing here uses the core: a bug in `fold` must not be able to excuse itself.
"""

from collections.abc import Callable

from attrs import Factory, define

from onceward_eventlog import events as e
from onceward_eventlog.values import Bounds

NEVER_RAN = ("invalid", "declined", "cancelled")
Require = Callable[[object, str, str], None]  # a condition, the invariant's name, and what went wrong


@define(eq=False)
class CallStory:
    id: str
    name: str
    arguments: str
    step: int
    command: bool
    admissions: list[e.ToolAdmitted] = Factory(list)
    undispatched: set[tuple[int, str]] = Factory(set)  # attempt and owner
    gate: str | None = None
    approved: bool = False
    repeatable: bool = False  # a person let the model ask for it again
    failures: int = 0
    outcome: str | None = None
    resolved: str | None = None  # by whom
    effects: int = 0  # dispatches that reached the tool's code
    reconciles: bool = False  # a user's hook may know that they had no effect

    @property
    def unknown(self) -> bool:
        return self.outcome == "unknown" and not self.resolved

    def __str__(self) -> str:
        return f"{self.name} of step {self.step}"


class Story:
    def __init__(self, name: str, require: Require) -> None:
        self.name, self.require = name, require
        self.events: list[e.Event] = []
        self.deleted = False
        self.key = ""
        self.calls: dict[str, CallStory] = {}
        self.inbox: dict[str, e.InputAdmitted] = {}
        self.inputs: dict[str, e.InputAdmitted] = {}
        self.prompts: dict[int, str] = {}  # by the `seq` of their delivery
        self.excluded: dict[int, int] = {}  # a message's `seq` -> the exclusion's
        self.allowed: set[str] = set()
        self.claim: e.StepClaimed | None = None  # the latest
        self.owned = False
        self.turn = self.step = 0  # the open ones, or 0
        self.endings: list[e.TurnEnded] = []
        self.kind = "prompt"
        self.stop: e.TurnStopRequested | None = None
        self.held = False  # by a stop, until new input comes
        self.tokens = [0]  # spent, by `seq`
        self.worked_ms = 0
        self._budget = Bounds()
        self._began = (0, 0)  # tokens and working time at the start of the turn
        self._delivered: list[str] = []
        self._replies = 0
        self._replied_step = 0

    @property
    def at_rest(self) -> bool:
        return self.deleted or not (self.turn or self.inbox)

    def add(self, event: e.Event) -> None:
        self.events.append(event)
        spent = 0
        if isinstance(event, e.ModelReplied | e.ModelFailed | e.HistoryCompacted):
            self.require(self._replied_step != self.step, "one-reply", f"step {self.step} was asked again")
            spent = event.usage.total_tokens
        self.tokens.append(self.tokens[-1] + spent)
        self.worked_ms = max(self.worked_ms, getattr(event, "worked_ms", 0))
        if call_id := getattr(event, "call", None):
            self._of_a_call(call_id, event)
        else:
            self._of_the_session(event)

    def _of_the_session(self, event: e.Event) -> None:
        require = self.require
        match event:
            case e.SessionCreated() | e.SessionForked():
                self.key, self.allowed = event.key, set()
                for call in self.calls.values():
                    call.undispatched.clear()
            case e.InputAdmitted():
                require(event.id not in self.inputs, "input-once", f"{event.id} was admitted twice")
                self.inputs[event.id] = self.inbox[event.id] = event
                self.held = False
            case e.InputDelivered() | e.InputWithdrawn():
                self._take(event)
            case e.TurnStarted():
                follows = not self.turn and event.turn == len(self.endings) + 1
                require(follows, "one-ending", f"turn {event.turn} started out of turn")
                self.turn, self.stop, self.held, self._budget = event.turn, None, False, event.budget
                self._began, self._delivered, self._replies = (self.tokens[-1], self.worked_ms), [], 0
            case e.TurnStopRequested():
                self.stop, self.held = event, event.bound is None
            case e.TurnEnded():
                self._end_turn(event)
            case e.StepClaimed():
                if not self.step:
                    require(not self._spent(), "budget", f"step {event.step} began past {self._spent()}")
                self.claim, self.owned, self.step = event, True, event.step
            case e.StepReleased():
                self.owned = False
            case e.StepEnded():
                require(event.step == self.step, "one-ending", f"step {event.step} was sealed, but not open")
                for call in self.calls.values():
                    require(call.outcome, "one-outcome", f"{call} was sealed with no outcome")
                self.step, self.owned = 0, False
            case e.ModelReplied():
                self._replied_step, self._replies = self.step, self._replies + 1
            case e.HistoryExcluded():
                self.excluded[event.item] = len(self.events)

    def _take(self, event: e.InputDelivered | e.InputWithdrawn) -> None:
        item = self.inbox.pop(event.id, None)
        self.require(item, "input-once", f"{event.id} left the inbox twice")
        if item and isinstance(event, e.InputDelivered):
            in_place = self.turn and not self.step and (item.mode == "steer" or not self._delivered)
            self.require(in_place, "input-once", f"{event.id} was delivered in the wrong place")
            self._delivered.append(item.id)
            self.kind = "command" if event.as_command else item.kind
            if self.kind == "prompt":
                self.prompts[len(self.events)] = item.text

    def _spent(self) -> str | None:
        """The bound that forbids a further step. A command, which calls no model, may still run."""
        last = self.events[-2]
        if isinstance(last, e.InputDelivered) and last.as_command:
            return None
        spent = {
            "steps": self._replies,
            "tokens": self.tokens[-1] - self._began[0],
            "session_tokens": self.tokens[-1],
            "seconds": (self.worked_ms - self._began[1]) / 1000,
            "hard_seconds": (self.worked_ms - self._began[1]) / 1000,
            "session_seconds": self.worked_ms / 1000,
        }
        bounds = ((name, getattr(self._budget, name)) for name in spent)
        return next((name for name, bound in bounds if bound and spent[name] >= bound), None)

    def _end_turn(self, end: e.TurnEnded) -> None:
        require, turn = self.require, f"turn {end.turn}"
        require(end.turn == self.turn and not self.step, "one-ending", f"{turn} ended out of turn")
        require(list(end.inputs) == self._delivered, "input-once", f"{turn} lists other inputs than it had")
        spent = self.tokens[-1] - self._began[0]
        require(end.usage.total_tokens == spent, "spend", f"{turn} reports other than its {spent} tokens")
        if not any(isinstance(event, e.SessionForked) for event in self._since(e.TurnStarted)):
            stopped = self.stop is not None and self.stop.bound is None
            require((end.status == "interrupted") == stopped, "stop", f"{turn} ended as {end.status}")
        self.turn = 0
        self.endings.append(end)

    def _since(self, kind: type[e.Event]) -> list[e.Event]:
        return self.events[max(at for at, event in enumerate(self.events) if isinstance(event, kind)) :]

    def _of_a_call(self, call_id: str, event: e.Event) -> None:
        require = self.require
        if isinstance(event, e.ToolCalled | e.CommandCalled):
            require(call_id not in self.calls, "one-outcome", f"two calls have the id {call_id}")
            arguments = event.arguments if isinstance(event, e.ToolCalled) else event.text
            command = isinstance(event, e.CommandCalled)
            self.calls[call_id] = CallStory(call_id, event.name, arguments, self.step, command)
            return
        call = self.calls[call_id]
        match event:
            case e.ApprovalRequested():
                call.gate = event.reason
            case e.ApprovalDecided(approved=True):
                call.approved = True
                if event.always:
                    self.allowed.add(call.name)
                if call.gate == "repeat":
                    for earlier in self._repeated_by(call):
                        earlier.repeatable = True
            case e.ToolAdmitted():
                self._admit(call, event)
            case e.ToolFailed():
                call.failures += 1
            case e.ToolSettled():
                require(not call.outcome, "one-outcome", f"{call} is {call.outcome}, then {event.outcome}")
                call.outcome = event.outcome
                honest = call.reconciles or not (call.effects and event.outcome in NEVER_RAN)
                require(honest, "true-outcome", f"{call} ran, but is {event.outcome}")
                ran = call.admissions or event.outcome in NEVER_RAN
                require(ran, "true-outcome", f"{call} never started, but is {event.outcome}")
            case e.ToolResolved():
                # The tool's own late result may still overrule a person's word.
                doubted = call.unknown or (event.late and call.resolved == "person")
                require(doubted, "one-outcome", f"{call} was resolved, but was not unknown")
                call.resolved = "tool" if event.late else "person"

    def _admit(self, call: CallStory, event: e.ToolAdmitted) -> None:
        require = self.require
        is_open = call.step == self.step and not call.outcome
        require(is_open, "admission-in-step", f"{call} was admitted after its outcome or its seal")
        require(not self.stop, "no-admission-after-stop", f"{call} was admitted after a stop")
        if not (call.admissions or call.approved or call.command):
            for earlier in self._repeated_by(call):
                require(earlier.repeatable, "repeat-gate", f"{call} repeats the unknown {earlier} ungated")
        call.admissions.append(event)
        call.undispatched.add((event.attempt, event.owner))

    def _repeated_by(self, call: CallStory) -> list[CallStory]:
        return [
            old
            for old in self.calls.values()
            if old.unknown and (old.name, old.arguments, old.command) == (call.name, call.arguments, False)
            if old.step < call.step or call.gate == "repeat"
        ]
