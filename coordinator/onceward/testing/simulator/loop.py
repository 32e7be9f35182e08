"""An asyncio event loop that runs only when told to, one callback at a time, on a clock that is given.

Each simulated process has its own. So a pause is not stepping it, and the order of processes is ours.
"""

import asyncio
import contextvars
import heapq
import math
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any


class _Callback:
    __slots__ = ("arguments", "context", "function")

    def __init__(self, function: Callable[..., object], arguments: tuple[Any, ...], context: Any) -> None:
        self.function: Callable[..., object] | None = function
        self.arguments = arguments
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self) -> None:
        self.function = None

    def cancelled(self) -> bool:
        return self.function is None


class Loop(asyncio.AbstractEventLoop):
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.ready: deque[_Callback] = deque()
        self.tasks: dict[asyncio.Task[Any], None] = {}  # unfinished, in the order made
        self._timers: list[tuple[float, int, _Callback]] = []
        self._order = count()

    def step(self) -> None:
        callback = self.ready.popleft()
        if callback.function:
            outer = asyncio._get_running_loop()
            asyncio._set_running_loop(self)
            try:
                callback.context.run(callback.function, *callback.arguments)
            finally:
                asyncio._set_running_loop(outer)

    def fire_timers(self) -> float:
        """Make ready the timers that are due. Return the seconds until the next."""
        now, timers = self._clock(), self._timers
        while timers and (timers[0][0] <= now or timers[0][2].cancelled()):
            self.ready.append(heapq.heappop(timers)[2])
        return timers[0][0] - now if timers else math.inf

    def unwind(self) -> None:
        """Cancel every task until none is left, so that none is finalised later, on some other loop."""
        while self.tasks:
            tasks = list(self.tasks)
            for _ in range(len(self.ready)):  # first, as one cancelled before it starts leaks its coroutine
                self.step()
            for task in tasks:
                task.cancel()

    # What asyncio's tasks, and anyio, ask of a loop

    def time(self) -> float:
        return self._clock()

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        self.ready.append(handle := _Callback(callback, args, context))
        return handle

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        heapq.heappush(self._timers, (when, next(self._order), handle := _Callback(callback, args, context)))
        return handle

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        return self.call_at(self._clock() + delay, callback, *args, context=context)

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coro, loop=self, **options)
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        return task

    def get_task_factory(self) -> None:
        return None

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Only errors that nobody retrieved come here, and those are a dead process's."""
