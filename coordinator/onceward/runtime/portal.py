"""An event loop in a thread of its own, that keeps one coordinator open.

It is asyncio's own, since handing a call to anyio's portal blocks the caller until the loop gets to it.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Any, TypeVar

from onceward.runtime.errors import CoordinatorClosed
from onceward.runtime.threads import with_context

T = TypeVar("T")

_SIGNAL_SECONDS = 0.2  # on Windows, Ctrl-C is only noticed between waits


class _Answer(Future[T]):
    """A future whose wait can be interrupted, and is refused where it could never end."""

    def __init__(self, portal: "Portal") -> None:
        super().__init__()
        self._portal = portal

    def result(self, timeout: float | None = None) -> T:
        if not self.done():
            self._portal.require_other_thread()
        while timeout is None and not self.done():
            with suppress(TimeoutError):
                self.exception(_SIGNAL_SECONDS)
        return super().result(timeout)


class Portal:
    def __init__(self, coordinator: AbstractAsyncContextManager[object]) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()  # reentrant, since a finalizer or a signal handler may submit
        self._accepting = False
        self._calls: dict[Future[Any], asyncio.Task[Any] | None] = {}
        self._opened: Future[None] = _Answer(self)
        self._closed: Future[None] = _Answer(self)
        self._closed.set_running_or_notify_cancel()
        self._asked_to_close: Future[None] = Future()
        # A daemon, because Python joins the other threads before it would run our exit handler.
        self._thread = threading.Thread(target=self._serve, args=(coordinator,), name="onceward", daemon=True)
        self._thread.start()
        try:
            self._opened.result()
        except BaseException:
            self.close()
            raise
        atexit.register(self._close_at_exit)

    @property
    def is_open(self) -> bool:
        return self._accepting and not self._asked_to_close.done() and os.getpid() == self._pid

    def require_other_thread(self) -> None:
        if threading.current_thread() is self._thread:
            raise RuntimeError(
                "a blocking call on the coordinator's own event loop (in an async tool, a model or a future's"
                " callback) would wait for ever; use its .future(...) form, and do not block on that"
            )

    def submit(self, function: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        """Start `function` on the loop, without waiting for anything."""
        answer: Future[T] = _Answer(self)
        if os.getpid() != self._pid:
            answer.set_exception(CoordinatorClosed("a coordinator does not survive fork(); open a new one"))
            return answer
        with self._lock:
            if self._accepting:
                self._calls[answer] = None
                with_context(partial(self._loop.call_soon_threadsafe, self._start, function, answer))()
            else:
                answer.set_exception(CoordinatorClosed("the coordinator is closed"))
        return answer

    def close(self) -> Future[None]:
        atexit.unregister(self._close_at_exit)
        if os.getpid() != self._pid:  # the thread stayed in the parent, which does the closing
            nothing: Future[None] = Future()
            nothing.set_result(None)
            return nothing
        with suppress(InvalidStateError):
            self._asked_to_close.set_result(None)
        return self._closed

    def _close_at_exit(self) -> None:
        self.close().result()

    # On the loop's thread

    def _serve(self, coordinator: AbstractAsyncContextManager[object]) -> None:
        try:
            asyncio.run(self._keep_open(coordinator))
        except BaseException as error:
            self._refuse_calls()
            for answer in list(self._calls):
                _settle(
                    answer.set_exception, CoordinatorClosed(f"the coordinator's loop ended with {error!r}")
                )
            (self._closed if self._opened.done() else self._opened).set_exception(error)
        else:
            self._closed.set_result(None)

    async def _keep_open(self, coordinator: AbstractAsyncContextManager[object]) -> None:
        self._loop = asyncio.get_running_loop()
        async with coordinator:
            self._accepting = True
            self._opened.set_result(None)
            await asyncio.wrap_future(self._asked_to_close)
        self._refuse_calls()
        while self._calls:  # each gets its own answer: closing has ended whatever they could wait for
            await asyncio.sleep(0.001)

    def _refuse_calls(self) -> None:
        with self._lock:
            self._accepting = False

    def _start(self, function: Callable[[], Coroutine[Any, Any, T]], answer: Future[T]) -> None:
        task = self._calls[answer] = self._loop.create_task(function())
        task.add_done_callback(partial(self._finish, answer))
        answer.add_done_callback(partial(self._withdraw, task))

    def _finish(self, answer: Future[T], task: asyncio.Task[T]) -> None:
        del self._calls[answer]
        if task.cancelled():
            _settle(answer.set_exception, CoordinatorClosed("the coordinator's event loop is shutting down"))
        elif error := task.exception():
            _settle(answer.set_exception, error)
        else:
            _settle(answer.set_result, task.result())

    def _withdraw(self, task: asyncio.Task[T], answer: Future[T]) -> None:
        if answer.cancelled():
            answer.set_running_or_notify_cancel()  # or `concurrent.futures.wait` would never hear of it
            with suppress(RuntimeError):  # the loop has ended
                self._loop.call_soon_threadsafe(task.cancel)


def _settle(setter: Callable[[T], None], value: T) -> None:
    with suppress(InvalidStateError):  # its caller has cancelled it
        setter(value)
