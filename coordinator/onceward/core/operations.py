"""A step in three parts, for an outside engine. Each is safe to repeat, overlap or run in another process.

Each function goes as far as it can now, and returns its operation with the progress made.
"""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from onceward.core import asking, calls, loop, steps
from onceward.core.draft import CAPTURE, Draft
from onceward.core.state import halted, open_step


class Operation(Struct, frozen=True):
    key: str  # the session's, which may be deleted and its name used again
    step: int | None
    token: int  # that it publishes under; for a model call that has yet to claim, the one that it first saw
    call: str = ""
    claimed: bool = False
    status: Literal["working", "done", "lost"] = "working"


def model_call(draft: Draft, operation: Operation) -> Operation:
    state = draft.state
    if state.key != operation.key:
        return replace(operation, status="lost")
    if not operation.claimed and operation.step and _sealed(draft, operation.step):
        return replace(operation, status="done")
    # Compare-and-set. An attempt that read before its successor's claim must not take the step back.
    if not draft.holds(operation.token):
        return replace(operation, status="lost")
    if not operation.claimed:
        if state.step is None and state.turn:
            steps.start_step(draft)
        elif state.step is None and state.inbox and not state.held and draft.world.policy:
            steps.start_turn(draft, draft.world.policy)
        elif state.step and not state.step.answered:  # a reply in the log is never requested again
            owner = state.step.owner
            died = owner is not None and owner != draft.world.me and not draft.world.alive(owner)
            steps.claim(draft, recovery=died)
        number = draft.state.step.number if draft.state.step else None
        operation = replace(operation, step=number, token=draft.state.token, claimed=True)
    if draft.state.step:
        steps.enforce_hard_bound(draft)
        if not asking.advance(draft):
            return operation
    return replace(operation, status="done")


def tool_call(draft: Draft, operation: Operation) -> Operation:
    if over := _over(draft, operation):
        return over
    steps.enforce_hard_bound(draft)
    if not draft.world.closing:
        calls.advance(draft, only=operation.call)
    step = open_step(draft.state)
    # A call that is queued behind one that nobody runs would wait for ever, so it reports "not yet".
    moving = loop.in_flight(draft) or any(
        call.phase == "backoff" if call.id == operation.call else calls.is_running(draft, call)
        for call in step.calls.values()
    )
    phase = step.calls[operation.call].phase
    waits = phase == "running" or (moving and phase not in ("settled", "gated"))
    if waits or _capturing(draft):  # a tool that may write records the tree that it left
        return operation
    return replace(operation, status="done")


def seal(draft: Draft, operation: Operation) -> Operation:
    if over := _over(draft, operation):
        return over
    step = open_step(draft.state)
    if not (halted(draft.state) or step.declined) and any(
        call.phase == "gated" for call in step.calls.values()
    ):
        if loop.in_flight(draft) or any(calls.is_running(draft, call) for call in step.calls.values()):
            return operation
        if _capturing(draft):
            return operation
        if step.owner:
            steps.release(draft)
        return replace(operation, status="done")
    calls.wind_down(draft, "its step was sealed first")
    if not (steps.capture_changes(draft) and loop.all_settled(draft)):
        return operation
    steps.seal(draft)
    return replace(operation, status="done")


def _capturing(draft: Draft) -> bool:
    return not steps.capture_changes(draft) and draft.busy(CAPTURE)


def _sealed(draft: Draft, number: int) -> bool:
    return number < draft.state.steps or (number == draft.state.steps and draft.state.step is None)


def _over(draft: Draft, operation: Operation) -> Operation | None:
    if draft.state.key != operation.key:
        return replace(operation, status="lost")
    if _sealed(draft, operation.step or 0):
        return replace(operation, status="done")
    return None if draft.holds(operation.token) else replace(operation, status="lost")
