"""The API without `await`. It decides nothing: each method is the async one, run on a `Portal`."""

import functools
import inspect
import os
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from onceward.runtime.agent import Agent
from onceward.runtime.coordinator import Coordinator
from onceward.runtime.errors import CoordinatorClosed
from onceward.runtime.feed import Feed
from onceward.runtime.host import Host
from onceward.runtime.session import Session
from onceward.runtime.views import TurnResult
from onceward_eventlog.reader import Record

if TYPE_CHECKING:
    from onceward.runtime.portal import Portal

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")


class Method(Generic[P, R]):
    """Call it to wait for the result, or call its `future` to go on at once."""

    def __init__(self, portal: "Portal", future: Callable[P, Future[R]]) -> None:
        self._portal = portal
        self.future = future

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        self._portal.require_other_thread()
        future = self.future(*args, **kwargs)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C. As in the async API, that ends the wait and not the turn


class _Wrapper(Generic[S]):
    def __init__(self, portal: "Portal", inner: S) -> None:
        self._portal, self._inner = portal, inner


class _Forwarded(Generic[P, R]):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        functools.update_wrapper(self, function)  # type: ignore[arg-type]

    def __get__(self, wrapper: _Wrapper[Any] | None, owner: type | None = None) -> Method[P, R]:
        if wrapper is None:
            return self  # type: ignore[return-value]
        portal, bound = wrapper._portal, self._function.__get__(wrapper._inner)

        async def perform(args: Any, kwargs: Any) -> Any:
            value = bound(*args, **kwargs)
            value = await value if inspect.iscoroutine(value) else value
            if isinstance(value, Session):
                return BlockingSession(portal, value)
            return BlockingFeed(portal, value) if isinstance(value, Feed) else value

        method: Method[P, R] = Method(portal, lambda *a, **k: portal.submit(lambda: perform(a, k)))
        functools.update_wrapper(method, bound, updated=())  # for `help` and `inspect.signature`
        return method


@overload
def _forward(function: Callable[Concatenate[S, P], Feed]) -> "_Forwarded[P, BlockingFeed]": ...
@overload
def _forward(
    function: Callable[Concatenate[S, P], Awaitable[Session]],
) -> "_Forwarded[P, BlockingSession]": ...
@overload
def _forward(function: Callable[Concatenate[S, P], Awaitable[R]]) -> _Forwarded[P, R]: ...
def _forward(function: Callable[..., Any]) -> _Forwarded[Any, Any]:
    return _Forwarded(function)


class BlockingFeed(_Wrapper[Feed]):
    """An iterator over records. It ends when it is closed, or when its coordinator is."""

    def __init__(self, portal: "Portal", inner: Feed) -> None:
        super().__init__(portal, inner)
        self.cursor = inner.cursor  # of the last stored record that was handed out
        self._batch: deque[Record] = deque()
        self._coming: Future[list[Record]] | None = None  # outlives a Ctrl-C, so that no batch is lost
        self._reading = threading.Lock()
        self._end = weakref.finalize(self, portal.submit, inner.aclose)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Record:
        self._portal.require_other_thread()
        with self._reading:
            if not self._batch and self._end.alive:
                self._coming = self._coming or self._portal.submit(functools.partial(_batch, self._inner))
                try:
                    self._batch, self._coming = deque(self._coming.result()), None
                except Exception as error:
                    self._coming = None
                    if not (isinstance(error, CoordinatorClosed) and self._inner.follow):
                        raise
            if not (self._batch and self._end.alive):
                raise StopIteration
            record = self._batch.popleft()
            self.cursor = self._inner.cursor_of(record) or self.cursor
            return record

    def subscribe(self, callback: Callable[[Record], object]) -> Self:
        """Call `callback` with each record, in order, on a thread that no turn ever waits for.

        An exception from it ends the subscription, and goes to `threading.excepthook`.
        """
        if not callable(callback):
            raise TypeError(f"callback must be a function of one record, not {callback!r}")

        def deliver() -> None:
            with self:
                for record in self:
                    callback(record)

        threading.Thread(target=deliver, name="onceward-subscriber", daemon=True).start()
        return self

    def close(self) -> None:
        """End the feed, from any thread and without waiting."""
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


async def _batch(feed: Feed) -> list[Record]:
    first = await anext(feed, None)
    return [first, *iter(feed.ready, None)] if first else []


class BlockingSession(_Wrapper[Session]):
    """A `Session` without `await`."""

    @property
    def name(self) -> str:
        return self._inner.name

    def __repr__(self) -> str:
        return f"<BlockingSession {self.name!r}>"

    approve = _forward(Session.approve)
    changes = _forward(Session.changes)
    compact = _forward(Session.compact)
    decline = _forward(Session.decline)
    delete = _forward(Session.delete)
    diff = _forward(Session.diff)
    events = _forward(Session.events)
    exclude = _forward(Session.exclude)
    export = _forward(Session.export)
    fork = _forward(Session.fork)
    resolve = _forward(Session.resolve)
    result = _forward(Session.result)
    resume = _forward(Session.resume)
    run = _forward(Session.run)
    run_model_call = _forward(Session.run_model_call)
    run_tool_call = _forward(Session.run_tool_call)
    seal_step = _forward(Session.seal_step)
    send = _forward(Session.send)
    stop = _forward(Session.stop)
    undo = _forward(Session.undo)
    view = _forward(Session.view)
    withdraw = _forward(Session.withdraw)


async def _resume_all(
    coordinator: Coordinator, session: Callable[[str], BlockingSession] | None = None
) -> list[TurnResult]:
    """Resume every session that is `abandoned` or `ready`. `session` makes the handle for a name."""
    return await coordinator.resume_all((lambda name: session(name)._inner) if session else None)


class _Options(TypedDict, total=False):
    deps: Any
    grace_seconds: float
    create: bool
    host: Host | None


class BlockingCoordinator(_Wrapper[Coordinator]):
    """A `Coordinator` without `await`, for any thread. It takes the same arguments, and owns its loop.

    Like a file it is open once made. `close`, the end of a `with` block or the interpreter's exit closes it.
    """

    def __init__(
        self, path: str | os.PathLike[str], agent: Agent | None = None, **options: Unpack[_Options]
    ) -> None:
        self._make = functools.partial(Coordinator, path, agent, **options)
        self._opening = threading.Lock()
        self._open()

    def _open(self) -> None:
        from onceward.runtime.portal import Portal  # asyncio is slow to import

        inner = self._make()
        super().__init__(Portal(inner), inner)

    def open(self) -> Self:
        """Open it again if it was closed. Session handles from before stay closed."""
        with self._opening:
            if not self._portal.is_open:
                self.close()
                self._open()
        return self

    @property
    def close(self) -> Method[[], None]:
        """Hand off: running tools get their grace period, and open turns stay open. Safe to repeat."""
        return Method(self._portal, self._portal.close)

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def path(self) -> Path:
        return self._inner.path

    def session(self, name: str, *, agent: Agent | None = None, deps: Any = None) -> BlockingSession:
        """A handle on a session. It never waits."""
        return BlockingSession(self._portal, self._inner.session(name, agent=agent, deps=deps))

    backup = _forward(Coordinator.backup)
    events = _forward(Coordinator.events)
    import_session = _forward(Coordinator.import_session)
    position = _forward(Coordinator.position)
    resume_all = _forward(_resume_all)
    run_model_call = _forward(Coordinator.run_model_call)
    run_tool_call = _forward(Coordinator.run_tool_call)
    seal_step = _forward(Coordinator.seal_step)
    search = _forward(Coordinator.search)
    sessions = _forward(Coordinator.sessions)
