"""The built-in loop: the decisions of the three operations, chained as far as they go without I/O.

That makes a one-call step two commits: [reply, call, admission] and [result, seal, next claim].
"""

from msgspec import Struct

from onceward.core import asking, calls, steps
from onceward.core.draft import ASK, Draft
from onceward.core.state import Step, halted, open_step

FOLLOWING = 0
NEXT_TURN = -1


class Wish(Struct, frozen=True):
    """What callers allow the loop to do, beyond starting a queued turn and finishing a stopped one."""

    resumes: bool = False  # take up a turn that it did not start
    ousts: str | None = None  # take the step from this owner, dead or alive
    unholds: bool = False  # start input that a stop left queued

    def __or__(self, other: "Wish") -> "Wish":
        return Wish(self.resumes or other.resumes, self.ousts or other.ousts, self.unholds or other.unholds)


def drive(draft: Draft, token: int, wish: Wish) -> int | None:
    """Go as far as is possible. Return the token to go on with, FOLLOWING, NEXT_TURN, or None when done.

    It never goes from one turn into the next, which may run under another policy.
    """
    world = draft.world
    if draft.state.turn is None:
        if not _has_input(draft, wish.unholds) or not world.policy:
            return None
        steps.start_turn(draft, world.policy)
        token = draft.state.token if draft.state.step else token
    while turn := draft.state.turn:
        step = draft.state.step
        may_take = token or wish.resumes or turn.stop or (step and step.declined)
        if step and step.owner and token and draft.holds(token):
            if not _work(draft):
                return token if open_step(draft.state).owner else None
            steps.seal(draft)
            continue
        if world.closing or not may_take or (step and step.parked):
            return None
        if step and _owned_elsewhere(draft, step) and step.owner != wish.ousts:
            return FOLLOWING  # elapsed time never permits a takeover: the owner may be a sleeping laptop
        if not (world.policy or turn.stop):
            return None
        if step is None:
            steps.start_step(draft)
        else:
            takeover = _owned_elsewhere(draft, step)
            steps.claim(draft, recovery=step.owner is not None and not takeover, takeover=takeover)
        token = draft.state.token if draft.state.step else token
    return NEXT_TURN if _has_input(draft, unholds=False) else None


def _has_input(draft: Draft, unholds: bool) -> bool:
    return bool(draft.state.inbox) and (unholds or not draft.state.held) and not draft.world.closing


def _owned_elsewhere(draft: Draft, step: Step) -> bool:
    return step.owner is not None and step.owner != draft.world.me and draft.world.alive(step.owner)


def _work(draft: Draft) -> bool:
    """Advance a step that we own. Return whether it can be sealed."""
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
        if draft.world.closing:
            steps.release(draft)
        elif waits_for_a_person(draft):
            if open_step(draft.state).declined:
                calls.withdraw_gated(draft)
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
