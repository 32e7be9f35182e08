"""Taking a call from asked to settled: one admission, one dispatch, and never a silent repeat."""

import json
from collections.abc import Mapping
from itertools import chain

from msgspec import Struct

from onceward.core.draft import CAPTURE, Capture, Dispatch, Draft, Reconcile, Rule
from onceward.core.fold import MAX_RECOVERIES
from onceward.core.state import Call, halted, open_step
from onceward_eventlog import events as e
from onceward_eventlog.values import ImageRef, Outcome

MAY_HAVE_RUN = "It may or may not have taken effect. Check before you repeat it."
DECLINED_SIBLING = "the user declined another call and so ended the turn"
UNRECORDED = f"The call started, but its result was never recorded. {MAY_HAVE_RUN}"


class Result(Struct, frozen=True):
    """What came of a dispatch."""

    outcome: Outcome
    text: str
    blob: str | None = None
    images: tuple[ImageRef, ...] = ()
    blobs: Mapping[str, bytes] = {}
    events: tuple[e.Event, ...] = ()  # what a command did, to be stored with its outcome


def call_id(draft: Draft, position: int) -> str:
    """Ours, because providers repeat, omit and empty theirs. The admission id derives from it."""
    return f"c{draft.state.key[:8]}_{draft.state.steps}_{position}"


def settle(draft: Draft, call: Call, outcome: Outcome, text: str) -> None:
    draft.add(e.ToolSettled(call.id, outcome, text))


def advance(draft: Draft, only: str | None = None) -> None:
    """Move each call of the open step, or `only` one, as far as it can go now."""
    if halted(draft.state):
        return wind_down(draft, "the turn was stopped")
    asked = open_step(draft.state).calls.values()
    unsettled = [call for call in asked if call.phase != "settled"]
    if not unsettled:
        return
    # A dead dispatcher's call takes no room, or one asked before it would wait for ever.
    at_work = {call.id for call in asked if draft.busy(call.id) or is_running(draft, call)}
    ahead: list[Call] = []  # unsettled calls that were asked earlier
    for call in unsettled:
        if only in (None, call.id) and call.id not in at_work:
            rule = draft.world.rule(call)
            if _is_due(draft, call, rule) and _has_room(draft, call, rule, ahead, len(at_work)):
                admit(draft, call, rule)
                at_work.add(call.id)
            call = _latest(draft, call)
        if call.phase != "settled":
            ahead.append(call)


def _latest(draft: Draft, call: Call) -> Call:
    return open_step(draft.state).calls[call.id]


def _is_due(draft: Draft, call: Call, rule: Rule) -> bool:
    """For a call that nobody is working on: whether nothing about it stands between it and an admission."""
    if call.phase == "running":
        draft.add(e.ToolAbandoned(call.id))
    if call.phase in ("running", "orphaned"):
        return recover(draft, _latest(draft, call), rule)
    if call.phase == "backoff":
        if rule.idempotent and not rule.invalid:
            return draft.reached(call.retry_at_ms)
        _close(draft, call, "")
        return False
    if call.phase == "asked" and open_step(draft.state).declined:  # it may count on what was declined
        _close(draft, call, DECLINED_SIBLING)
        return False
    if rule.invalid:
        if call.phase == "gated":
            draft.add(e.ApprovalWithdrawn(call.id))
        settle(draft, call, "invalid", rule.invalid)
        return False
    return passes_gate(draft, call, rule)


def dispatcher_alive(draft: Draft, call: Call) -> bool:
    if call.dispatcher == draft.world.me:
        return draft.busy(call.id)
    return call.dispatcher is not None and draft.world.alive(call.dispatcher)


def is_running(draft: Draft, call: Call) -> bool:
    return call.phase == "running" and dispatcher_alive(draft, call)


def recover(draft: Draft, call: Call, rule: Rule) -> bool:
    """A call started and nobody will report on it. Return whether it may run again."""
    deaths = call.attempt - call.failures
    if call.idempotent and rule.idempotent and not rule.invalid and deaths <= MAX_RECOVERIES:
        return True
    if rule.reconciles:
        draft.work[call.id] = Reconcile(call)
    else:
        _close(draft, call, "")
    return False


def passes_gate(draft: Draft, call: Call, rule: Rule) -> bool:
    allowed = call.name in draft.state.allowed
    if call.phase == "gated":
        if allowed and call.gate == "policy":
            draft.add(e.ApprovalDecided(call.id, approved=True))
            return True
        return False
    if call.phase == "asked":
        # At-most-once dispatch would mean little if the model could simply ask twice.
        if draft.state.unknown and (repeats := _repeated(draft, call, rule)):
            draft.add(e.ApprovalRequested(call.id, "repeat", repeats))
            return False
        if rule.gated and not allowed:
            draft.add(e.ApprovalRequested(call.id))
            return False
    return True


def _repeated(draft: Draft, call: Call, rule: Rule) -> tuple[str, ...]:
    """The calls of unknown outcome that have this call's tool and equal arguments."""
    return tuple(
        old.id
        for old in draft.state.unknown
        if old.gate and old.name == call.name and not (old.is_command or call.is_command)
        if _same_json(old.arguments, call.arguments) or draft.world.rule(old).arguments == rule.arguments
    )


def _same_json(one: str, other: str) -> bool:
    try:
        return bool(json.loads(one.strip() or "{}") == json.loads(other.strip() or "{}"))
    except (ValueError, RecursionError):
        return False


def _has_room(draft: Draft, call: Call, rule: Rule, ahead: list[Call], running: int) -> bool:
    """Whether the other calls, and the workspace, let this one start now."""
    world = draft.world
    if world.policy is None or running >= world.policy.max_concurrent_calls:
        return False
    if rule.resource is not None:
        here = (other for other in world.calls_here() if draft.busy(other.id))
        if any(_conflict(rule, world.rule(other)) for other in chain(ahead, here)):
            return False
        if any(_conflict(rule, world.rule(other)) for other in world.lingering):
            _close(draft, _latest(draft, call), "an earlier call that it must not overlap is still running")
            return False
    if rule.writes and not open_step(draft.state).captured and not draft.busy(CAPTURE):
        draft.work[CAPTURE] = Capture(draft.state.token, since=None)
    return not (rule.writes and draft.busy(CAPTURE))


def _conflict(one: Rule, other: Rule) -> bool:
    return other.resource is not None and (
        one.resource == other.resource or "" in (one.resource, other.resource)
    )


def admit(draft: Draft, call: Call, rule: Rule) -> None:
    # The work starts only after this event is synced, and the event can be stored only once.
    draft.add(e.ToolAdmitted(call.id, call.attempt + 1, draft.world.me, rule.idempotent, rule.writes))
    draft.work[call.id] = Dispatch(_latest(draft, call))


def wind_down(draft: Draft, why: str) -> None:
    """Give the truthful outcome to every call that is not being worked on, and start nothing."""
    for call in open_step(draft.state).calls.values():
        if call.phase == "settled" or draft.busy(call.id):
            continue
        if call.phase == "running":
            if dispatcher_alive(draft, call):
                continue
            draft.add(e.ToolAbandoned(call.id))
        _close(draft, call, why)


def withdraw_gated(draft: Draft) -> None:
    for call in open_step(draft.state).calls.values():
        if call.phase == "gated":
            _close(draft, call, DECLINED_SIBLING)


def _close(draft: Draft, call: Call, why: str) -> None:
    if call.phase in ("running", "orphaned"):
        settle(draft, call, "unknown", UNRECORDED)
    elif call.phase == "backoff" and call.result:
        settle(draft, call, "error", call.result.text)
    else:
        if call.phase == "gated":
            draft.add(e.ApprovalWithdrawn(call.id))
        settle(draft, call, "cancelled", f"The call did not run: {why}.")


def abandon(draft: Draft, dispatched: Call) -> None:
    """Leave a dispatch that may go on after its dispatcher has gone."""
    call = draft.state.step.calls.get(dispatched.id) if draft.state.step else None
    if call and call.attempt == dispatched.attempt and call.phase == "running":
        draft.add(e.ToolAbandoned(call.id, ousted=True))


def record(draft: Draft, dispatched: Call, result: Result) -> None:
    """Record what a dispatch gave. Its admission is its authority, so it needs no token."""
    state = draft.state
    call = state.step.calls.get(dispatched.id) if state.step else None
    if call and call.attempt == dispatched.attempt and call.phase in ("running", "orphaned"):
        if result.outcome in ("error", "interrupted") and call.phase == "running" and not halted(state):
            retry = draft.world.rule(call).retry
            if retry and call.idempotent and call.failures + 1 < retry.attempts:
                retry_at_ms = draft.after_backoff(retry, call.failures)
                return draft.add(e.ToolFailed(call.id, result.text, draft.world.worked_ms, retry_at_ms))
        for event in result.events:
            draft.add(event)
        worked_ms = draft.world.worked_ms
        draft.add(e.ToolSettled(call.id, result.outcome, result.text, worked_ms, result.blob, result.images))
    elif result.outcome != "unknown" and any(
        old.id == dispatched.id for old in state.unknown + state.vouched
    ):
        draft.add(
            e.ToolResolved(dispatched.id, result.outcome, result.text, True, result.blob, result.images)
        )
    else:
        return  # recorded already, or a later dispatch or a hook has spoken for the call
    draft.blobs.update(result.blobs)
