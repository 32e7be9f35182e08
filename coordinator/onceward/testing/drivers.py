"""Ways to drive a turn, for the conformance suite."""

import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from attrs import frozen

from onceward.runtime.agent import Agent
from onceward.runtime.blocking import BlockingCoordinator
from onceward.runtime.coordinator import Coordinator
from onceward.runtime.errors import OwnershipLost
from onceward.runtime.handles import CallHandle, Seal, StepHandle
from onceward.runtime.session import Session
from onceward.runtime.views import TurnResult


def _coordinator(path: Path, agent: Agent) -> Coordinator:
    return Coordinator(path, agent, grace_seconds=0)


@frozen
class Driver:
    """`drive(session)` takes the open turn, or else the next input's, to where it ends or waits.

    `open(path, agent)` gives the coordinator that the suite sends, approves and stops through. It must
    close with no grace period.
    """

    drive: Callable[[Session], Awaitable[TurnResult]]
    open: Callable[[Path, Agent], AbstractAsyncContextManager[Any]] = _coordinator
    backend: str = "asyncio"


async def _resume(session: Session) -> TurnResult:
    return await session.resume()


async def _operations(session: Session) -> TurnResult:
    """An engine with at-least-once delivery: operations come twice at once, out of order, and again late."""
    chance = random.Random(0)
    delivered: list[Callable[[], Awaitable[object]]] = []

    async def attempt(operation: Callable[[], Awaitable[Any]], answers: list[Any]) -> None:
        with suppress(OwnershipLost):
            answers.append(await operation())

    async def deliver(*operations: Callable[[], Awaitable[Any]]) -> list[Any]:
        answers: list[Any] = []
        late = chance.sample(delivered, min(len(delivered), 2))
        batch = [(it, answers) for it in operations * 2] + [(it, []) for it in late]
        async with anyio.create_task_group() as tasks:
            for operation, into in chance.sample(batch, len(batch)):
                tasks.start_soon(attempt, operation, into)
        return [answer for answer in answers if answer is not None]

    number = None
    while True:
        steps: list[StepHandle] = await deliver(partial(session.run_model_call, number))
        if not steps:
            if (await session.view()).status == "idle":
                return await session.resume()  # with nothing to drive, this only reads the last result
            number = None
            continue
        step = StepHandle.from_dict(max(steps, key=lambda it: it.token).to_dict())
        calls = [partial(session.run_tool_call, CallHandle.from_dict(it.to_dict())) for it in step.calls]
        settled = -1
        while settled < (settled := len(await deliver(*calls))):  # a serial call may be told "not yet"
            pass
        seals: list[Seal] = await deliver(seal := partial(session.seal_step, step))
        if seals and seals[0].result:
            return seals[0].result
        if seals:
            delivered += [partial(session.run_model_call, step.step), *calls, seal]
        number = seals[0].next_step if seals else None


class _InThreads:
    """A blocking session in the shape of an async one: each call blocks a thread of its own."""

    def __init__(self, blocking: object) -> None:
        self._blocking = blocking

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        method = getattr(self._blocking, name)
        return lambda *args, **kwargs: anyio.to_thread.run_sync(
            partial(method, *args, **kwargs), abandon_on_cancel=True
        )


@frozen
class _Blocking:
    coordinator: BlockingCoordinator

    def session(self, name: str) -> _InThreads:
        return _InThreads(self.coordinator.session(name))


@asynccontextmanager
async def _blocking(path: Path, agent: Agent) -> AsyncIterator[_Blocking]:
    with BlockingCoordinator(path, agent, grace_seconds=0) as coordinator:
        yield _Blocking(coordinator)


DRIVERS = {
    "asyncio": Driver(_resume),
    "trio": Driver(_resume, backend="trio"),
    "operations": Driver(_operations),
    "operations-trio": Driver(_operations, backend="trio"),
    "blocking": Driver(_resume, _blocking),
    "operations-blocking": Driver(_operations, _blocking),
}
