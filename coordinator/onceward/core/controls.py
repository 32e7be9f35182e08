"""What any process may write at any time, with no token. Each is safe to repeat.

A control that refuses does so before it adds any event.
"""

from collections.abc import Mapping

from onceward.core import calls
from onceward.core.draft import Draft
from onceward.core.state import Call, open_step
from onceward_eventlog import events as e


def send(draft: Draft, item: e.InputAdmitted, blobs: Mapping[str, bytes], new_key: str) -> int:
    """Return the input's `seq`. The log itself refuses an id that has left the inbox."""
    for queued in draft.state.inbox:
        if queued.id == item.id:
            return queued.seq
    for back, event in enumerate(reversed(draft.events)):  # it may have come and gone within this draft
        if isinstance(event, e.InputAdmitted) and event.id == item.id:
            return draft.state.seq - back
    if not draft.state.seq:
        draft.add(e.SessionCreated(new_key))
    draft.add(item)
    draft.blobs.update(blobs)
    return draft.state.seq


def withdraw(draft: Draft, input_id: str) -> bool:
    if queued := any(item.id == input_id for item in draft.state.inbox):
        draft.add(e.InputWithdrawn(input_id))
    return queued


def stop(draft: Draft) -> int | None:
    """Return the turn that is to stop, if one is open."""
    turn = draft.state.turn
    if turn and not (turn.stop and draft.state.held):
        draft.add(e.TurnStopRequested())
    return turn.number if turn else None


def decide(draft: Draft, decision: e.ApprovalDecided) -> bool:
    """Return whether the call was waiting for this."""
    step, turn = draft.state.step, draft.state.turn
    call = step.calls.get(decision.call) if step else None
    if call is None or call.phase != "gated" or (turn and turn.stop):
        return False
    draft.add(decision)
    if not decision.approved:
        feedback = f" They said: {decision.feedback}" if decision.feedback else ""
        calls.settle(draft, call, "declined", f"The user declined this call, and it did not run.{feedback}")
    elif decision.always:
        for other in open_step(draft.state).calls.values():
            if other.phase == "gated" and other.name == call.name and other.gate == "policy":
                draft.add(e.ApprovalDecided(other.id, approved=True))
    return True


def resolve(draft: Draft, call_id: str, result: calls.Result) -> Call | None:
    call = next((call for call in draft.state.unknown if call.id == call_id), None)
    if call:
        draft.add(e.ToolResolved(call_id, result.outcome, result.text, False, result.blob, result.images))
        draft.blobs.update(result.blobs)
    return call


def exclude(draft: Draft, item: int | str) -> bool:
    """Hide the message with this `seq`, or those that tell of this call. Return whether there is one."""
    messages = [message for message in draft.state.history if item in {message.seq, message.call_id} - {None}]
    for message in messages:
        if message.mark != "excluded":
            draft.add(e.HistoryExcluded(message.seq))
    return bool(messages)


def detach(draft: Draft, key: str, parent: str, *, keep_pending: bool) -> None:
    """Make a copy of a log a session of its own, with its own keys and nobody driving it.

    A fork also drops what the parent has yet to do, since doing it in both would repeat effects.
    """
    draft.add(e.SessionForked(key, parent))
    if step := draft.state.step:
        for call in step.calls.values():
            if call.phase == "running":
                draft.add(e.ToolAbandoned(call.id, ousted=True))
        if step.owner:
            draft.add(e.StepReleased(draft.state.worked_ms))
    if not keep_pending:
        for item in draft.state.inbox:
            draft.add(e.InputWithdrawn(item.id))
        if turn := draft.state.turn:
            draft.add(e.TurnEnded(turn.number, "interrupted", turn.inputs, turn.text, turn.usage))
