"""A caller's request to a session."""

import contextvars
from collections.abc import Callable
from typing import Any

import anyio

from onceward.core.draft import Draft, Rule
from onceward.core.loop import Wish
from onceward.core.operations import Operation
from onceward.core.state import Call, State
from onceward.runtime.agent import Agent


class Caller:
    """On whose behalf a turn runs: their agent, deps and context variables."""

    __slots__ = ("agent", "context", "deps")

    def __init__(self, agent: Agent, deps: object) -> None:
        self.agent, self.deps, self.context = agent, deps, contextvars.copy_context()

    def rule(self, call: Call) -> Rule:
        # An approval predicate may read a context variable, and the task that decides may be anyone's.
        return self.context.copy().run(self.agent.rule, call)


class Change:
    """Answered once its decision is on disk, and `until` holds or the loop rests.

    `wish` and `until` are given the state and `value`, which is what `decide` returned.
    """

    def __init__(
        self,
        decide: Callable[[Draft], Any] | None = None,
        *,
        wish: Callable[[State, Any], Wish | None] | None = None,
        until: Callable[[State, Any], bool] | None = None,
        caller: Caller | None = None,
        input_id: str | None = None,
    ) -> None:
        self.decide, self.wish, self.until, self.caller = decide, wish, until, caller
        self.input_id = input_id  # if the log has that input already, `value` is its `seq`
        self.value: Any = None
        self.state = State()
        self.error: Exception | None = None
        self.answered = anyio.Event()

    def waits(self, state: State) -> bool:
        return self.until is not None and not self.until(state, self.value)

    def answer(self, state: State, error: Exception | None = None) -> None:
        self.state, self.error = state, self.error or error
        self.answered.set()


class OperationChange(Change):
    """One of the three operations. It is decided again and again, until it is no longer working."""

    def __init__(
        self, advance: Callable[[Draft, Operation], Operation], operation: Operation, caller: Caller
    ) -> None:
        super().__init__(caller=caller)
        self.advance, self.operation = advance, operation
