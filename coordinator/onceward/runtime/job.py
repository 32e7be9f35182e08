"""An effect in flight. It ends as a fact: a decision that records what happened."""

import math
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal

import anyio

from onceward.core.draft import Draft
from onceward.runtime.change import Caller

if TYPE_CHECKING:
    from onceward.runtime.live import Live

Fact = Callable[[Draft], None]
Why = Literal["stop", "timeout", "lost", "close"]

# Weak, as a tool that sends an input hands its context on to the next turn.
RUNNING_JOB: ContextVar["weakref.ref[Job] | None"] = ContextVar("onceward.job", default=None)


class Job:
    def __init__(self, live: "Live", caller: Caller, key: str) -> None:
        self.live, self.caller, self.agent, self.key = live, caller, caller.agent, key
        self.state = live.state  # that it was decided on
        self.scope = live.engine.backend.create_cancel_scope()
        self.deadline = math.inf  # on the engine's clock
        self.why: Why | None = None  # it was asked to end
        self.reported = False  # a fact speaks for it: its own, or the one from `give_up`

    async def perform(self) -> Fact | None:
        raise NotImplementedError

    def interrupt(self, why: Why) -> None:
        self.why = why
        self.scope.cancel()

    def give_up(self) -> Fact | None:
        """What to record if it does not end when asked. None to go on waiting."""
        return None

    def left(self) -> Fact | None:
        """What to record if a hand-off leaves it unfinished."""
        return None

    def _is_own_fault(self, error: BaseException) -> bool:
        """Whether `error` is the code's to answer for, as even `SystemExit` and a stray cancellation are."""
        if isinstance(error, BaseExceptionGroup):
            return any(map(self._is_own_fault, error.exceptions))
        if isinstance(error, anyio.get_cancelled_exc_class()):
            return not (self.scope.cancel_called or _task_was_cancelled(error))
        return not isinstance(error, KeyboardInterrupt | GeneratorExit)


def _task_was_cancelled(error: BaseException) -> bool:
    """asyncio cancels tasks past anyio's scopes and shields, as when its loop shuts down."""
    asyncio = sys.modules.get("asyncio")
    return bool(asyncio and isinstance(error, asyncio.CancelledError) and asyncio.current_task().cancelling())
