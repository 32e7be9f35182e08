"""What an open coordinator's sessions share: the storage, the tasks, the clock and the cache."""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from onceward.runtime.change import Caller
from onceward.runtime.errors import CoordinatorClosed
from onceward.runtime.feed import Feeds
from onceward.runtime.host import Host, Workers
from onceward.runtime.live import Live
from onceward.runtime.storage import Storage
from onceward_eventlog import database
from onceward_eventlog.errors import LogError

_CACHED_IDLE_SESSIONS = 128


class Engine:
    """Make it in a worker thread, then `start` it on the loop."""

    def __init__(self, location: str | os.PathLike[str], create: bool, host: Host, workers: Workers) -> None:
        path = database.prepare(location, create=create)
        self.host, self.workers = host, workers
        self.me = host.random_hex(12)
        self.snapshots, owners = Path(f"{path}-snapshots"), Path(f"{path}-owners")
        self.protected = (
            *(Path(f"{path}{end}") for end in ("", "-wal", "-shm", "-journal")),
            owners,
            self.snapshots,
        )
        self.storage = Storage(path, host, workers)
        try:
            self._owners = host.liveness(owners, self.me)
        except BaseException:
            self.storage.close()
            raise
        self.feeds = Feeds(self)
        self.models: WeakValueDictionary[int, Any] = WeakValueDictionary()  # that have an `aclose`
        self.closing = self.aborted = False
        self.clock = 0.0  # seconds awake, as of the last tick or decision
        self.senders: dict[str, dict[str, Caller]] = {}  # kept for sessions that left the cache
        self._active: dict[str, Live] = {}
        self._idle: dict[str, Live] = {}  # the least lately used first
        self._alive: dict[str, bool] = {}
        self._pid = os.getpid()

    def start(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        # anyio's own functions look the backend up on every call, and each job and each decision makes one.
        self.backend = anyio.lowlevel.current_token().backend_class
        self._time = self.backend.current_time()
        self._roused = anyio.Event()
        self._watching = anyio.CancelScope()
        self.spawn(self._watch)

    def spawn(
        self, function: Callable[..., Awaitable[None]], *arguments: object, context: Context | None = None
    ) -> None:
        self._tasks.create_task(_shielded(function, arguments), name="onceward", context=context)

    def require_open(self) -> None:
        if self.closing:
            raise CoordinatorClosed("the coordinator is closed")
        if os.getpid() != self._pid:
            raise CoordinatorClosed("a coordinator does not survive fork(); open a new one in this process")

    def live(self, name: str) -> Live:
        self.require_open()
        return self.cached(name) or Live(self, name)

    def cached(self, name: str) -> Live | None:
        return self._active.get(name) or self._idle.get(name)

    def activate(self, live: Live) -> None:
        if live.name not in self._active:
            self._idle.pop(live.name, None)
            self._active[live.name] = live
            self.rouse()

    def deactivate(self, live: Live) -> None:
        self._idle[live.name] = self._active.pop(live.name)
        if len(self._idle) > _CACHED_IDLE_SESSIONS:
            evicted = self._idle.pop(next(iter(self._idle)))
            if evicted.senders:
                self.senders[evicted.name] = evicted.senders

    @property
    def has_one_session(self) -> bool:
        return len(self._active) == 1

    def rouse(self) -> None:
        self._roused.set()

    def now(self) -> float:
        time = self.backend.current_time()
        if time - self._time < self.host.suspension_seconds:
            self.clock += time - self._time
        self._time = time
        return self.clock

    def alive(self, owner: str, probed: dict[str, bool] | None = None) -> bool:
        """Whether a coordinator is alive, as of this tick or as `probed` remembers."""
        probed = self._alive if probed is None else probed
        if owner not in probed:
            probed[owner] = self._owners.alive(owner)
        return probed[owner]

    def liveness(self, session: str, probed: dict[str, bool] | None = None) -> Callable[[str], bool]:
        """Tells, as of now, whether an owner can be at work on the session."""
        live, known = self.cached(session), {} if probed is None else probed
        return lambda owner: not (live and live.stranded) if owner == self.me else self.alive(owner, known)

    async def _watch(self) -> None:
        with self._watching:
            while True:
                if not (self._active or self.feeds.readers):
                    self._roused = anyio.Event()
                    self._alive.clear()
                    await self._roused.wait()
                if self._active:
                    await anyio.sleep(self.host.tick_seconds)
                else:  # waking is all that an idle follower costs, and it has no deadline to keep
                    await self.workers.until(self._has_cause_to_wake, self.host.tick_seconds * 1.6)
                news: dict[str | None, int] = {}
                with suppress(LogError):  # whoever needs the log will meet the fault, and report it
                    news = await self.storage.news()
                self._alive.clear()
                now = self.now()
                for live in list(self._active.values()):
                    live.tick(now, news)
                for session in news:
                    if session is None:  # one was deleted, and its name with it
                        self.feeds.wake_all()
                    else:
                        self.feeds.wake(session)

    def _has_cause_to_wake(self) -> bool:
        return bool(self._active) or not self.feeds.readers or self.storage.may_have_news()

    async def close(self, grace_seconds: float) -> None:
        """Hand off: start nothing new, let running tools finish for a while, and leave the rest as it is."""
        self.closing = True
        try:
            for live in self._active.values():
                live.crew.poke()
            with anyio.move_on_after(grace_seconds, shield=True):
                while self._active:
                    await anyio.sleep(self.host.tick_seconds / 20)
        finally:
            self.aborted = True
            for live in self._active.values():
                live.crew.abort()
                if live.stranded:
                    live.crew.poke()  # one last try at what could not be written
            self._watching.cancel()

    async def finish(self) -> None:
        """Let go of everything, once our tasks have ended."""
        try:
            with anyio.CancelScope(shield=True):
                self.feeds.close()
                for live in self._active.values():
                    live.dismiss()
                await self.workers.run("close", self._release)
                for model in list(self.models.values()):
                    with suppress(Exception):
                        await model.aclose()
        finally:
            self.workers.close()

    def _release(self) -> None:
        """Blocks, as the last connection to close moves the WAL into the file."""
        try:
            self.storage.close()
        finally:
            self._owners.close()


async def _shielded(function: Callable[..., Awaitable[None]], arguments: tuple[object, ...]) -> None:
    # The host's cancellation must not cut a commit from its effect. Only `close` ends our tasks.
    # If asyncio cancels one all the same, that must not cancel the host's task in turn.
    with suppress(anyio.get_cancelled_exc_class()), anyio.CancelScope(shield=True):
        await function(*arguments)
