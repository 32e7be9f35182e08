"""A simulated process: one real coordinator, on a host whose threads, disk and liveness are ours."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from onceward.core.state import State
from onceward.runtime.coordinator import Coordinator
from onceward.runtime.host import Host
from onceward.runtime.session import Session
from onceward.testing.disk import Commit, Dead, FaultyWriter
from onceward.testing.simulator.cast import Blocking, agent_for
from onceward.testing.simulator.folders import MemorySnapshots
from onceward.testing.simulator.loop import Loop
from onceward.testing.story import Story
from onceward_eventlog.codec import EVENT_TYPES
from onceward_eventlog.writer import Append, Writer

if TYPE_CHECKING:
    from onceward.testing.simulator.world import World

T = TypeVar("T")

WATCHER = "W"  # the process that has no agent
_GRACE_SECONDS = 0.5
_SLOW_DISK_SECONDS = 0.125


class Trap(NamedTuple):
    """A fault that waits for its moment: `before` or `after` a `point`, such as the commit of an event."""

    fault: str
    when: str
    point: str

    def can_spring(self) -> bool:
        at_commit = self.point == "commit" or self.point in EVENT_TYPES
        if self.fault in ("busy", "full", "doubt", "power"):
            return self.when == "before" and at_commit
        elsewhere = self.point == "effect" or (self.when, self.point) == ("after", "read")
        stops = self.fault in ("crash", "pause", "blackout")
        return stops and self.when in ("before", "after") and (at_commit or elsewhere)


class _Paused(Exception):
    """The process was paused before its thread began, and will do the work when it wakes."""


class Process(Host):
    tick_seconds = 0.25

    def __init__(self, world: "World", name: str) -> None:
        self.world, self.name = world, name
        self.loop = Loop(lambda: world.now + world.slept)  # type: ignore[abstract]
        self.me = ""
        self.paused = self.dead = self.released = self.faulted = False
        self.traps: list[Trap] = []
        self.closing, self.opened = asyncio.Event(), asyncio.Event()
        self.coordinator = Coordinator(world.disk.path, grace_seconds=_GRACE_SECONDS, host=self)
        self.requests: dict[asyncio.Task[Any], tuple[str, str]] = {}  # unanswered: the session and the move

        # For `Audit`: what this process knows, and what its callers have entitled it to.
        self.seen: dict[Story, int] = {}
        self.claimed: dict[str, tuple[Story, int]] = {}  # by session: its last claim's token
        self.handed: set[tuple[str, int]] = set()  # the session key and token of each handle given to it
        self.takeovers: Counter[str] = Counter()
        self.unholds: set[str] = set()  # sessions whose inbox it was asked to start, even after a stop

        self._sessions: dict[str, Session] = {}
        self._release: Callable[[], None] = lambda: None
        self.loop.create_task(self._live())

    async def _live(self) -> None:
        try:
            async with self.coordinator:
                self.opened.set()
                await self.closing.wait()
        except Exception as error:
            self.world.ledger.require(self.dead, "no-surprise", f"{self.name} ended with {error!r}")
        while self.requests and not self.dead:  # a close must answer them all
            await asyncio.wait(list(self.requests))
        self.dead = True

    def session(self, name: str) -> Session:
        if name not in self._sessions:
            agent = None if self.name == WATCHER else agent_for(self, name)
            self._sessions[name] = self.coordinator.session(name, agent=agent, deps=self)
        return self._sessions[name]

    def cached(self) -> dict[str, tuple[int, State]]:
        lives = (session._engine.cached(name) for name, session in self._sessions.items())
        return {live.name: (live.stream, live.state) for live in lives if live and live.stream}

    def bury(self) -> None:
        """A crash runs no `finally`. Ours run only now that the process is cut off from disk and world."""
        self.dead = True
        self.loop.unwind()
        self._release()

    # Faults

    def spring(self, when: str, *points: str) -> str | None:
        """Set off the first trap that is laid for this moment."""
        trap = next((trap for trap in self.traps if trap.when == when and trap.point in points), None)
        if trap is None:
            return None
        self.traps.remove(trap)
        self.world.reached[f"fault {trap.fault} {when} {'commit' if '.' in trap.point else trap.point}"] += 1
        self.faulted |= trap.fault != "pause"
        self.paused |= trap.fault == "pause"
        self.dead |= trap.fault in ("crash", "blackout")
        self.world.dark |= trap.fault == "blackout"
        return trap.fault

    def before_commit(self, appends: Sequence[Append]) -> str | None:
        fault = self.spring("before", *_points(appends)) if self.traps else None
        if self.paused:
            raise _Paused
        self._require_alive()
        return fault

    def after_commit(self, commit: Commit, *, torn: bool) -> None:
        if torn:
            self.world.torn = (self, commit)
            self.dead = self.world.dark = True
            return
        self.world.audit.committed(self, commit)
        if self.traps:
            self.spring("after", *_points([append for append, _ in commit]))

    def _require_alive(self) -> None:
        if self.dead:
            raise Dead

    async def halt_here(self) -> None:
        """Give way, if the process has just been paused or killed."""
        if self.paused or self.dead:
            await asyncio.sleep(0)
        if self.dead:
            raise asyncio.CancelledError

    # The host

    def random_hex(self, digits: int) -> str:
        return f"{self.world.ids.getrandbits(digits * 4):0{digits}x}"

    def workers(self) -> "Process":
        return self

    def writer(self, path: Path) -> Writer:
        return FaultyWriter(self.world.disk, self)

    def liveness(self, folder: Path, me: str) -> "Process":
        self.me = me
        return self

    def snapshots(self, store: Path, key: str) -> Any:
        return MemorySnapshots(self.world.folders[key])

    def checkpoint_due(self, state: State, checkpoint_seq: int) -> bool:
        return state.seq - checkpoint_seq >= self.world.setup.checkpoints

    def alive(self, owner: str) -> bool:
        return owner == self.me or self.world.seems_alive(owner)

    async def until(self, holds: Callable[[], bool], seconds: float) -> None:
        await asyncio.sleep(seconds)  # waking with no cause is harmless

    def on_loop(self, function: Callable[[], object]) -> None:
        function()

    def close(self) -> None:
        pass

    async def run(self, kind: str, function: Callable[[], T]) -> T:
        """Do a thread's work in place, at a moment that the schedule picks."""
        if kind in ("open", "close"):
            value: Any = function()
            self.released = kind == "close"
            self._release = self._release if self.released else value.storage.close
            return value  # type: ignore[no-any-return]
        while True:
            await self._take_time()
            try:
                value = function()
            except _Paused:
                continue
            except Exception:
                await self._take_time()
                raise
            break
        if isinstance(value, Blocking):  # like a thread, it goes on even if nobody waits for it
            return await asyncio.shield(self.loop.create_task(value.body()))  # type: ignore[no-any-return]
        if kind == "upkeep":
            self.world.audit.after_upkeep()
        elif kind == "read":
            self.seen = {story: len(story.events) for story in self.world.ledger.stories.values()}
            self.spring("after", "read")
        await self._take_time()
        return value  # type: ignore[no-any-return]

    async def _take_time(self) -> None:
        await self.halt_here()
        if delay := self.world.order.getrandbits(1):
            await asyncio.sleep(delay * _SLOW_DISK_SECONDS if self.world.setup.disk == "slow" else 0)
        await self.halt_here()

    def ask(self, session: str, move: str, request: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Make a request of the coordinator, in the background."""

        async def once_open() -> None:
            await self.opened.wait()
            await request()

        task = self.loop.create_task(once_open())
        self.requests[task] = (session, move)
        task.add_done_callback(partial(self.world.audit.answered, self))


def _points(appends: Sequence[Append]) -> list[str]:
    return ["commit", *(event.type for append in appends for event in append.events)]
