"""The built-in loop: the decisions of the three operations, chained as far as they go without I/O.

That makes a one-call step two commits: [reply, call, admission] and [result, seal, next claim].
"""

from msgspec import Struct

from onceward.core import asking, calls, steps
from onceward.core.draft import ASK, Draft
from onceward.core.state import Step, halted, open_step, open_turn

FOLLOWING = 0


class Wish(Struct, frozen=True):
    """What callers allow the loop to do, beyond starting a queued turn and finishing a stopped one."""

    resumes: bool = False  # take up a turn that it did not start
    ousts: str | None = None  # take the step from this owner, dead or alive
    unholds: bool = False  # start input that a stop left queued


def drive(draft: Draft, token: int, wish: Wish) -> int | None:
    """Go as far as is possible now. Return the token to go on with, FOLLOWING, or None when done."""
    world = draft.world
    unholds = wish.unholds and draft.state.turn is None
    while True:
        state, step = draft.state, draft.state.step
        if state.turn is None:
            if not state.inbox or (state.held and not unholds) or world.closing or not world.policy:
                return None
            steps.start_turn(draft)
        elif step and step.owner and token and draft.holds(token):
            if not _work(draft):
                return token if open_step(draft.state).owner else None
            steps.seal(draft)
            continue
        elif world.closing or not (token or wish.resumes or state.turn.stop) or (step and step.parked):
            return None
        elif step and _owned_elsewhere(draft, step) and step.owner != wish.ousts:
            return FOLLOWING  # elapsed time never permits a takeover: the owner may be a sleeping laptop
        elif not (world.policy or state.turn.stop):
            return None
        elif step is None:
            steps.start_step(draft)
        else:
            takeover = _owned_elsewhere(draft, step)
            steps.claim(draft, recovery=step.owner is not None and not takeover, takeover=takeover)
        token, unholds = draft.state.token if draft.state.step else token, False


def _owned_elsewhere(draft: Draft, step: Step) -> bool:
    return step.owner is not None and step.owner != draft.world.me and draft.world.alive(step.owner)


def _work(draft: Draft) -> bool:
    """Advance a step that we own. Return whether it can be sealed."""
    if open_turn(draft.state).budget.hard_seconds:
        steps.enforce_hard_bound(draft)
    handing_off = draft.world.closing and not halted(draft.state)
    if not asking.advance(draft):
        if handing_off and not draft.busy(ASK):
            steps.release(draft)
        return False
    if not handing_off:  # a hand-off leaves calls as it found them
        calls.advance(draft)
    if steps.capture_changes(draft) and all_settled(draft):
        return True
    if not in_flight(draft):
        if handing_off:
            steps.release(draft)
        elif waits_for_a_person(draft):
            if open_step(draft.state).declined:
                calls.withdraw_gated(draft, "the user declined another call and so ended the turn")
                return _work(draft)
            steps.release(draft, waiting=True)
    return False


def all_settled(draft: Draft) -> bool:
    for call in open_step(draft.state).calls.values():  # noqa: SIM110  (a generator costs twice as much)
        if call.phase != "settled":
            return False
    return True


def in_flight(draft: Draft) -> bool:
    return bool(draft.work) or any(key not in draft.done for key in draft.world.busy)


def waits_for_a_person(draft: Draft) -> bool:
    phases = {call.phase for call in open_step(draft.state).calls.values()}
    return "gated" in phases and not phases & {"running", "backoff"}
