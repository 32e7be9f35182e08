"""Worker threads for blocking work: commits, reads and sync tools.

Waking the event loop from a thread costs about as much as a synced commit on a fast disk. So for work
that was quick the last time, the loop waits in place, for a millisecond at most; past that it goes on and
is woken later. That bound is the longest that one slow commit or slow tool can hold the host's loop.
"""

import contextvars
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio
import anyio.from_thread
import anyio.lowlevel

T = TypeVar("T")

_PATIENCE_SECONDS = 0.001
_RUNS_BEFORE_WAITING_AGAIN = 8  # work may be slow only because the loop that went on keeps the GIL from it
_STAND_BACK_SECONDS, _STAND_BACK_SECONDS_AT_MOST = 0.002, 2.0
_MAX_IDLE_WORKERS = 64


class _Task:
    __slots__ = ("done", "error", "function", "seconds", "value", "waker")

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.value: Any = None
        self.error: BaseException | None = None
        self.seconds = 0.0
        self.waker: anyio.Event | None = None
        self.done = threading.Lock()
        self.done.acquire()


class Threads:
    def __init__(self) -> None:
        self._loop = anyio.lowlevel.current_token()
        self._loop_thread = threading.get_ident()
        self._pid = os.getpid()
        self._idle: list[SimpleQueue[_Task | None]] = []
        self._slow: dict[str, int] = {}  # kind -> runs left that are not waited for in place
        self._closed = False
        self._stood_back = 0.0

    async def run(self, kind: str, function: Callable[[], T]) -> T:
        """Run `function` in a thread. Cancelling leaves the thread to finish alone."""
        inbox = self._idle.pop() if self._idle else self._start_worker()
        task = _Task(function)
        inbox.put(task)
        if self._slow.get(kind) or not task.done.acquire(timeout=_PATIENCE_SECONDS):
            # Marked at once, or each of many calls that start together would hold the loop in turn.
            self._slow[kind] = self._slow.get(kind) or _RUNS_BEFORE_WAITING_AGAIN
            try:
                await self._wait(task)
            except BaseException:
                inbox.put(None)
                raise
            self._slow[kind] = max(self._slow[kind] - 1, 0) if task.seconds > _PATIENCE_SECONDS else 0
        if len(self._idle) < _MAX_IDLE_WORKERS and not self._closed:
            self._idle.append(inbox)
        else:
            inbox.put(None)
        if task.error is not None:
            raise task.error
        return task.value  # type: ignore[no-any-return]

    async def _wait(self, task: _Task) -> None:
        """Go on with the loop, but stand back for a moment now and then.

        A loop that is never idle drops the GIL and takes it again so quickly that Python never makes it
        share. A worker could then starve for seconds, and hold the write lock all the while.
        """
        interval = _STAND_BACK_SECONDS
        while True:
            # Enlist, then look; the worker does the reverse. So one of us always sees the other.
            waker = task.waker = anyio.Event()
            if task.done.locked():
                with anyio.move_on_after(interval):
                    await waker.wait()
            task.waker = None
            if not task.done.locked():
                return
            interval = min(2 * interval, _STAND_BACK_SECONDS_AT_MOST)
            if time.perf_counter() - self._stood_back >= _STAND_BACK_SECONDS:
                used = time.process_time()
                if task.done.acquire(timeout=_PATIENCE_SECONDS):
                    return
                self._stood_back = time.perf_counter()
                if time.process_time() - used > _PATIENCE_SECONDS / 2:  # somebody had a use for it
                    interval = _STAND_BACK_SECONDS

    async def until(self, holds: Callable[[], bool], seconds: float) -> None:
        """Ask `holds` at that interval, from a thread, which wakes at half the cost of an event loop."""
        met, over = anyio.Event(), threading.Event()

        def poll() -> None:
            while not over.wait(seconds):
                if holds():
                    return self.on_loop(met.set)

        threading.Thread(target=poll, name="onceward-lookout", daemon=True).start()
        try:
            await met.wait()
        finally:
            over.set()

    def on_loop(self, function: Callable[[], object]) -> None:
        """Call `function` on the event loop, from any thread. After the loop has ended, do nothing."""
        if threading.get_ident() == self._loop_thread:
            function()
        elif os.getpid() == self._pid:  # in a forked child nobody would answer
            with suppress(RuntimeError):
                anyio.from_thread.run_sync(function, token=self._loop)

    def close(self) -> None:
        self._closed = True  # a follower's read may still be under way
        while self._idle:
            self._idle.pop().put(None)

    def _start_worker(self) -> "SimpleQueue[_Task | None]":
        inbox: SimpleQueue[_Task | None] = SimpleQueue()
        # A daemon, so that a tool that never returns cannot keep the host from exiting.
        threading.Thread(target=self._serve, args=(inbox,), name="onceward-worker", daemon=True).start()
        return inbox

    def _serve(self, inbox: "SimpleQueue[_Task | None]") -> None:
        while task := inbox.get():
            started = time.perf_counter()
            try:
                task.value = task.function()
            except BaseException as error:
                task.error = error
            task.seconds = time.perf_counter() - started
            task.done.release()
            if waker := task.waker:
                self.on_loop(waker.set)
            del task


def with_context(function: Callable[[], T]) -> Callable[[], T]:
    """Let `function` see the caller's context variables, except the one that claims a running loop."""
    context = contextvars.copy_context()
    if sniffio := sys.modules.get("sniffio"):
        context.run(sniffio.current_async_library_cvar.set, None)
    return lambda: context.run(function)
