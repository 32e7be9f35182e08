"""`fold(state, event)`: the only way that state changes. It raises on an event that cannot be."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from onceward.core import telling
from onceward.core.history import History
from onceward.core.state import Call, ImpossibleEvent, Input, Phase, State, Step, Turn, open_step, open_turn
from onceward.models.protocol import Message
from onceward_eventlog import events as e
from onceward_eventlog.values import Usage

MAX_RECOVERIES = 3
_MAX_VOUCHED = 64

# The life cycle of a call: the phases in which each event may come, and the phase that it leads to.
# Nothing leads from `running` to `running`, or out of `settled`.
LIFE_CYCLE: dict[str, tuple[set[Phase], Phase]] = {
    "requested": ({"asked"}, "gated"),
    "approved": ({"gated"}, "approved"),
    "refused": ({"gated"}, "refused"),
    "admitted": ({"asked", "approved", "backoff", "orphaned"}, "running"),
    "failed": ({"running"}, "backoff"),
    "abandoned": ({"running"}, "orphaned"),
    "settled": ({"asked", "approved", "refused", "running", "backoff", "orphaned"}, "settled"),
}

_HANDLERS: dict[type[e.Event], Callable[[State, Any], State]] = {}


def fold(state: State, event: e.Event) -> State:
    try:
        if (state.seq == 0) != (type(event) is e.SessionCreated):
            raise ImpossibleEvent("a session is created once, and first")
        return _HANDLERS[type(event)](replace(state, seq=state.seq + 1), event)
    except ImpossibleEvent as error:
        raise ImpossibleEvent(f"event {state.seq + 1} ({event.type}) cannot be: {error}") from None


def _handles(handler: Callable[[State, Any], State]) -> Callable[[State, Any], State]:
    _HANDLERS[handler.__annotations__["event"]] = handler
    return handler


def _require(condition: object, rule: str) -> None:
    if not condition:
        raise ImpossibleEvent(rule)


def _step(state: State, **changes: object) -> State:
    return replace(state, step=replace(open_step(state), **changes))


def _call(state: State, call_id: str) -> Call:
    call = open_step(state).calls.get(call_id)
    if call is None:
        raise ImpossibleEvent(f"the open step has no call {call_id}")
    return call


def _move(state: State, call: Call, move: str, **changes: object) -> State:
    sources, target = LIFE_CYCLE[move]
    if call.phase not in sources:
        raise ImpossibleEvent(f"a call that is {call.phase} cannot be {move}")
    step = open_step(state)
    calls = {**step.calls, call.id: replace(call, phase=target, **changes)}
    return replace(state, step=replace(step, calls=calls))


def _worked(state: State, worked_ms: int) -> State:
    return replace(state, worked_ms=worked_ms) if worked_ms > state.worked_ms else state


def _spend(state: State, usage: Usage, worked_ms: int, **turn_changes: object) -> State:
    turn = open_turn(state)
    _require(not open_step(state).answered, "a reply is never requested again")
    _require(usage.input_tokens >= 0 and usage.output_tokens >= 0, "spend never goes down")
    turn = replace(turn, usage=turn.usage + usage, **turn_changes)
    return replace(state, turn=turn, usage=state.usage + usage, worked_ms=max(worked_ms, state.worked_ms))


def _tell(state: State, *messages: Message) -> State:
    return replace(state, history=state.history.plus((*state.notes, *messages)), notes=())


def _note(state: State, text: str, **more: Any) -> Message:
    return Message("user", text, state.seq, state.turns, mark="note", **more)


# Sessions and the inbox


@_handles
def _created(state: State, event: e.SessionCreated) -> State:
    return replace(state, key=event.key)


@_handles
def _forked(state: State, event: e.SessionForked) -> State:
    return replace(state, key=event.key, allowed=())


@_handles
def _configured(state: State, event: e.SessionConfigured) -> State:
    old = state.config
    same_prefix = old is None or (old.instructions, old.tools) == (event.instructions, event.tools)
    return replace(state, config=event, stable_from=state.stable_from if same_prefix else len(state.history))


@_handles
def _input_admitted(state: State, event: e.InputAdmitted) -> State:
    item = Input(event.id, event.text, event.mode, event.kind, event.images, state.seq)
    return replace(state, inbox=(*state.inbox, item), held=False, title=state.title or event.text[:80])


def _take(state: State, input_id: str) -> tuple[State, Input]:
    for at, item in enumerate(state.inbox):
        if item.id == input_id:
            return replace(state, inbox=state.inbox[:at] + state.inbox[at + 1 :]), item
    raise ImpossibleEvent(f"the inbox has no input {input_id}")


@_handles
def _input_delivered(state: State, event: e.InputDelivered) -> State:
    _require(state.step is None, "input enters between steps")
    turn = open_turn(state)
    state, item = _take(state, event.id)
    state = replace(state, turn=replace(turn, inputs=(*turn.inputs, item.id), kind=item.kind))
    if event.as_command or item.kind != "prompt":
        return state
    return _tell(state, Message("user", item.text, item.seq, turn.number, images=item.images))


@_handles
def _input_withdrawn(state: State, event: e.InputWithdrawn) -> State:
    return _take(state, event.id)[0]


# Turns and steps


@_handles
def _turn_started(state: State, event: e.TurnStarted) -> State:
    _require(state.turn is None and event.turn == state.turns + 1, "turns come one after another")
    return replace(state, turns=event.turn, turn=Turn(event.turn, event.budget, state.worked_ms), held=False)


@_handles
def _stop_requested(state: State, event: e.TurnStopRequested) -> State:
    state = replace(state, turn=replace(open_turn(state), stop=event), held=event.bound is None)
    return _step(state, parked=False) if state.step else state


@_handles
def _turn_ended(state: State, event: e.TurnEnded) -> State:
    _require(open_turn(state).number == event.turn and state.step is None, "a turn ends after its last seal")
    return replace(state, turn=None, last=event)


@_handles
def _claimed(state: State, event: e.StepClaimed) -> State:
    _require(event.token == state.seq, "a token is its claim's sequence number, so that none repeats")
    step = state.step
    if step is None:
        _require(state.turn and event.step == state.steps + 1, "steps come one after another, in a turn")
        state = _tell(state) if state.notes else state
        return replace(state, token=event.token, steps=event.step, step=Step(event.step, event.owner))
    _require(event.step == step.number, "the step before is not sealed")
    recoveries = step.recoveries + event.recovery
    failure = step.failure
    if recoveries > MAX_RECOVERIES:
        failure = f"the process died again after each of {MAX_RECOVERIES} recoveries, with no progress"
    state = replace(state, token=event.token)
    # People may have edited the workspace while nobody owned the step, so a clean baseline is void.
    return _step(
        state, owner=event.owner, parked=False, recoveries=recoveries, failure=failure, captured=step.dirty
    )


@_handles
def _released(state: State, event: e.StepReleased) -> State:
    return _step(_worked(state, event.worked_ms), owner=None, parked=event.waiting)


@_handles
def _step_ended(state: State, event: e.StepEnded) -> State:
    step = open_step(state)
    _require(event.step == step.number, "only the open step can be sealed")
    history = state.history.plus(telling.exchange(state, step))
    if event.continues and step.prompts:
        history = history.plus(step.prompts)
    return replace(state, step=None, history=history, worked_ms=max(event.worked_ms, state.worked_ms))


# The model


@_handles
def _replied(state: State, event: e.ModelReplied) -> State:
    turn, step = open_turn(state), open_step(state)
    unfinished = turn.unfinished + 1 if event.finish in ("length", "pause") else 0
    state = _spend(
        state, event.usage, event.worked_ms, steps=turn.steps + 1, text=event.text, unfinished=unfinished
    )
    step = replace(step, reply=event, reply_seq=state.seq, answered=True, asks=step.asks + 1, recoveries=0)
    return replace(state, step=step, unseen_tokens=max(0, event.usage.input_tokens - state.history.tokens))


@_handles
def _model_failed(state: State, event: e.ModelFailed) -> State:
    step = open_step(state)
    state = _step(_spend(state, event.usage, event.worked_ms), asks=step.asks + 1)
    if event.retry_at_ms is None:
        return _step(state, answered=True, failure=event.error)
    if event.kind == "overflow":
        return _step(state, overflows=step.overflows + 1, must_compact=True)
    return _step(state, faults=step.faults + 1, retry_at_ms=event.retry_at_ms)


@_handles
def _output_rejected(state: State, event: e.OutputRejected) -> State:
    turn = open_turn(state)
    state = replace(state, turn=replace(turn, rejections=turn.rejections + 1))
    return _step(state, prompts=(_note(state, telling.rejected(event.problem)),))


@_handles
def _compacted(state: State, event: e.HistoryCompacted) -> State:
    _require(0 < event.messages <= len(state.history), "only existing messages can be summarised")
    kept = state.history[event.messages :]
    _require(not kept or kept[0].role != "tool", "compaction never parts a call from its result")
    summary = Message(
        "user", telling.summary(event.summary, state.unknown), state.seq, state.turns, mark="summary"
    )
    state = _spend(state, event.usage, event.worked_ms)
    state = replace(state, history=History([summary, *kept]), stable_from=1 + len(kept), unseen_tokens=0)
    return _step(state, asks=open_step(state).asks + 1, must_compact=False, faults=0, recoveries=0)


@_handles
def _excluded(state: State, event: e.HistoryExcluded) -> State:
    _require(any(message.seq == event.item for message in state.history), "no such message is in the history")
    history = History(telling.excluded(item) if item.seq == event.item else item for item in state.history)
    return replace(state, history=history, stable_from=len(history), unseen_tokens=0)


# Calls


def _add_call(
    state: State, call_id: str, name: str, arguments: str, provider_id: str | None, command: bool
) -> State:
    step = open_step(state)
    _require(call_id not in step.calls, "call ids are unique")
    key = f"{state.key}-{step.number}-{len(step.calls)}"
    call = Call(call_id, name, arguments, key, state.turns, provider_id, command)
    return replace(state, step=replace(step, calls={**step.calls, call_id: call}, answered=True))


@_handles
def _tool_called(state: State, event: e.ToolCalled) -> State:
    _require(open_step(state).reply, "calls follow a reply")
    return _add_call(state, event.call, event.name, event.arguments, event.provider_id, command=False)


@_handles
def _command_called(state: State, event: e.CommandCalled) -> State:
    _require(not open_step(state).answered, "a command has a step of its own")
    return _add_call(state, event.call, event.name, event.text, None, command=True)


@_handles
def _command_prompted(state: State, event: e.CommandPrompted) -> State:
    return _step(
        state, prompts=(*open_step(state).prompts, Message("user", event.text, state.seq, state.turns))
    )


@_handles
def _approval_requested(state: State, event: e.ApprovalRequested) -> State:
    return _move(state, _call(state, event.call), "requested", gate=event.reason, repeats=event.repeats)


@_handles
def _approval_decided(state: State, event: e.ApprovalDecided) -> State:
    call = _call(state, event.call)
    state = _step(_move(state, call, "approved" if event.approved else "refused"), parked=False)
    if not event.approved:
        return state if event.feedback else _step(state, declined=True)
    if call.repeats:
        lifted = (replace(old, gate=None) if old.id in call.repeats else old for old in state.unknown)
        state = replace(state, unknown=tuple(lifted))
    return replace(state, allowed=(*state.allowed, call.name)) if event.always else state


@_handles
def _approval_withdrawn(state: State, event: e.ApprovalWithdrawn) -> State:
    return _move(state, _call(state, event.call), "refused")


@_handles
def _admitted(state: State, event: e.ToolAdmitted) -> State:
    call = _call(state, event.call)
    _require(open_turn(state).stop is None, "nothing is admitted after a stop")
    _require(event.attempt == call.attempt + 1, "admissions are numbered in order")
    _require(call.attempt == 0 or call.idempotent, "only an idempotent call is dispatched again")
    state = _move(
        state,
        call,
        "admitted",
        attempt=event.attempt,
        dispatcher=event.owner,
        idempotent=event.idempotent,
        writes=event.writes,
    )
    return _step(state, dirty=True) if event.writes and open_step(state).tree else state


@_handles
def _tool_failed(state: State, event: e.ToolFailed) -> State:
    call = _call(state, event.call)
    last = Message("tool", event.error, state.seq, state.turns)
    state = _step(_worked(state, event.worked_ms), recoveries=0)
    return _move(
        state, call, "failed", failures=call.failures + 1, retry_at_ms=event.retry_at_ms, result=last
    )


@_handles
def _abandoned(state: State, event: e.ToolAbandoned) -> State:
    return _move(state, _call(state, event.call), "abandoned", ousted=event.ousted)


@_handles
def _settled(state: State, event: e.ToolSettled) -> State:
    call = _call(state, event.call)
    result = telling.result(state, call, event)
    state = _move(_worked(state, event.worked_ms), call, "settled", result=result)
    if event.outcome == "unknown":
        return replace(state, unknown=(*state.unknown, replace(_call(state, call.id), gate="repeat")))
    return _step(state, recoveries=0) if open_step(state).recoveries else state


@_handles
def _resolved(state: State, event: e.ToolResolved) -> State:
    doubted = state.unknown + state.vouched if event.late else state.unknown
    call = next((call for call in doubted if call.id == event.call), None)
    if call is None or event.outcome == "unknown":
        raise ImpossibleEvent("only an unknown call is resolved, and to something known")
    vouched = (
        tuple(other for other in state.vouched if other is not call) if event.late else (*state.vouched, call)
    )
    unknown = tuple(other for other in state.unknown if other is not call)
    state = replace(state, unknown=unknown, vouched=vouched[-_MAX_VOUCHED:])
    if state.step and call.id in state.step.calls:  # the model has not been told "unknown" yet
        call = replace(state.step.calls[call.id], result=telling.result(state, call, event))
        return _step(state, calls={**state.step.calls, call.id: call})
    note = _note(
        state, telling.resolved(call, event), images=event.images, call_id=call.id, outcome=event.outcome
    )
    return replace(state, notes=(*state.notes, note))


# The workspace


@_handles
def _captured(state: State, event: e.WorkspaceCaptured) -> State:
    changes = open_step(state).changes + event.changes
    return _step(state, captured=not event.after, tree=event.tree, dirty=False, changes=changes)


@_handles
def _undone(state: State, event: e.WorkspaceUndone) -> State:
    return replace(state, notes=(*state.notes, _note(state, telling.undone(event))))
