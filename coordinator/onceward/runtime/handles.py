"""The three operations, for an outside engine. Their handles are small, and serialise as plain JSON."""

from collections.abc import Callable
from typing import Any, Self

import msgspec

from onceward.core import operations
from onceward.core.draft import Draft
from onceward.core.operations import Operation
from onceward.core.state import State
from onceward.runtime.base import SessionBase
from onceward.runtime.change import OperationChange
from onceward.runtime.errors import NotFound, OwnershipLost
from onceward.runtime.views import TurnResult, Value
from onceward_eventlog.values import Outcome


class _Handle(Value, frozen=True):
    session: str
    key: str  # tells the session from any other that had its name
    turn: int
    step: int
    token: int

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return msgspec.convert(data, cls)


class CallHandle(_Handle, frozen=True):
    call_id: str


class StepHandle(_Handle, frozen=True):
    calls: tuple[CallHandle, ...] = ()


class Seal(Value, frozen=True):
    """`result` is None while the turn continues, with `next_step`. If it is waiting, nothing was sealed."""

    next_step: int | None
    result: TurnResult | None


class Operations(SessionBase):
    async def run_model_call(self, step: int | None = None) -> StepHandle | None:
        """Claim the current or next step and get its reply. None if there is no step to run.

        Name the `step` to make a late repeat harmless: for one that is sealed, the answer is None.
        """
        seen = await self._state()
        if step is not None and step > seen.steps + (seen.step is None):
            raise NotFound(f"session {self.name!r} has not reached step {step}")
        change = await self._operate(operations.model_call, Operation(seen.key, step, seen.token))
        state, operation = change.state, change.operation
        if not operation.claimed or state.step is None or state.step.number != operation.step:
            return None
        place = (self.name, state.key, state.turns, state.step.number, operation.token)
        return StepHandle(*place, tuple(CallHandle(*place, call_id) for call_id in state.step.calls))

    async def run_tool_call(self, call: CallHandle) -> Outcome | None:
        """Give one call its outcome. None if it waits for approval, or for an earlier serial call."""
        state = self._known(call, await self._state())
        if state.step and state.step.number == call.step and call.call_id not in state.step.calls:
            raise NotFound(f"step {call.step} of session {self.name!r} has no call {call.call_id!r}")
        await self._operate(operations.tool_call, Operation(call.key, call.step, call.token, call.call_id))
        event = await self._outcome(call.call_id)
        return event.outcome if event else None

    async def seal_step(self, step: StepHandle) -> Seal:
        """Close the step. It waits for calls that are running, and cancels those that never started."""
        state = self._known(step, await self._state())
        state = (await self._operate(operations.seal, Operation(step.key, step.step, step.token))).state
        if state.step and state.step.number == step.step:
            return Seal(None, self._waiting(state))
        if state.turn and state.turn.number == step.turn:
            return Seal(step.step + 1, None)
        return Seal(None, await self._turn_result(state, step.turn))

    def _known(self, handle: _Handle, state: State) -> State:
        if (handle.session, handle.key) != (self.name, state.key) or not 0 < handle.step <= state.steps:
            raise NotFound(f"session {self.name!r} has no such step; the handle is from another session")
        return state

    async def _operate(
        self, decide: Callable[[Draft, Operation], Operation], operation: Operation
    ) -> OperationChange:
        change = OperationChange(decide, operation, self._need_agent())
        await self._submit(change)
        if change.operation.status == "lost":
            raise OwnershipLost(f"a later attempt has claimed the step of session {self.name!r}")
        return change
