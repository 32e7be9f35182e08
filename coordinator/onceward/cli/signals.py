"""Ctrl-C is a stop, and SIGTERM a hand-off."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import anyio

from onceward import Session
from onceward.cli.exits import Exit, Refusal

T = TypeVar("T")
_RETRY_STOP_SECONDS = 0.02
_SLOW_CLOSE_SECONDS = 0.5


@contextmanager
def _handling(number: int, handler: Callable[[int, Any], object]) -> Iterator[None]:
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@contextmanager
def at_a_prompt() -> Iterator[None]:
    """While we wait for a person the event loop stands still, so signals must act as they do without one."""
    with (
        _handling(signal.SIGINT, signal.default_int_handler),
        _handling(signal.SIGTERM, lambda *_: _hand_off()),
    ):
        yield


@contextmanager
def closing(if_slow: Callable[[], object]) -> Iterator[None]:
    """A hand-off cannot be cancelled. But the log is safe from any death, so Ctrl-C may end the process."""
    timer = asyncio.get_running_loop().call_later(_SLOW_CLOSE_SECONDS, if_slow)
    try:
        with _handling(signal.SIGINT, lambda *_: os._exit(Exit.INTERRUPTED)):
            yield
    finally:
        timer.cancel()


def _hand_off() -> None:
    raise Refusal("terminated; `onceward resume` goes on with any open turn", Exit.TERMINATED)


async def stoppable(sessions: Sequence[Session], work: Callable[[], Awaitable[T]]) -> T:
    """Do `work`, which drives these sessions. A second Ctrl-C gives up waiting for the first one's stop."""
    loop = asyncio.get_running_loop()
    heard: asyncio.Queue[int] = asyncio.Queue()

    def hear(number: int, _: object) -> None:  # anyio's signal receiver does not work on Windows
        loop.call_soon_threadsafe(heard.put_nowait, number)

    async def stop(session: Session) -> None:
        while not await session.stop():  # its turn may be yet to start
            await anyio.sleep(_RETRY_STOP_SECONDS)

    async def listen() -> None:
        if await heard.get() == signal.SIGINT:
            for session in sessions:
                tasks.start_soon(stop, session)
            if await heard.get() == signal.SIGINT:
                raise Refusal("left without waiting for the turn to stop", Exit.INTERRUPTED)
        _hand_off()

    with _handling(signal.SIGINT, hear), _handling(signal.SIGTERM, hear):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(listen)
            value = await work()
            tasks.cancel_scope.cancel()
    return value
