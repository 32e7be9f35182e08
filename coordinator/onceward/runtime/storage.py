"""The log, off the event loop. Whatever is ready together shares one trip to a thread, and one commit."""

import threading
from collections.abc import Awaitable, Callable, Hashable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Generic, TypeVar, TypeVarTuple

import anyio
from anyio.lowlevel import checkpoint

from onceward.runtime.errors import CoordinatorClosed
from onceward.runtime.host import Host, Workers
from onceward_eventlog.errors import DatabaseBusy, LogError
from onceward_eventlog.reader import Reader
from onceward_eventlog.writer import Append, Refused, Stored, Writer

T = TypeVar("T")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")
_Read = tuple[Callable[..., Any], tuple[Hashable, ...]]

_BATCHES_A_YIELD = 4  # for a lone session on a fast disk, a turn of the loop is a tenth of a commit
_MAX_BATCH = 256  # bounds how long one commit holds the write lock, and how many tasks it wakes at once


class _Batch(Generic[T, R]):
    __slots__ = ("error", "finished", "items", "over", "results")

    def __init__(self) -> None:
        self.items: list[T] = []
        self.results: list[R] | None = None
        self.error: Exception | None = None
        self.over = False
        self.finished: anyio.Event | None = None  # made only when somebody must wait

    def wait(self) -> Awaitable[None]:
        self.finished = self.finished or anyio.Event()
        return self.finished.wait()


class _Lane(Generic[T, R]):
    """Runs `work` on one batch at a time. The first caller of a batch carries it for the rest."""

    def __init__(self, name: str, workers: Workers, work: Callable[[list[T]], list[R]]) -> None:
        self._name, self._workers, self._work = name, workers, work
        self._filling: _Batch[T, R] | None = None
        self._last: _Batch[T, R] | None = None  # each batch waits for the one before it
        self.lock = threading.Lock()  # a cancelled carrier leaves its thread behind, still at work
        self.closed = False
        self._unyielded = 0

    async def submit(self, item: T, *, alone: bool = False) -> R:
        """`alone` says that nobody is about to join."""
        while True:
            batch = self._filling or _Batch()
            place = len(batch.items)
            batch.items.append(item)
            self._filling = batch if place + 1 < _MAX_BATCH else None
            await (batch.wait() if place else self._carry(batch, alone))
            if batch.error:
                raise batch.error
            if batch.results is not None:
                return batch.results[place]

    async def _carry(self, batch: _Batch[T, R], alone: bool) -> None:
        before, self._last = self._last, batch
        try:
            self._unyielded = (self._unyielded + 1) % _BATCHES_A_YIELD if alone else 0
            if not self._unyielded:
                await checkpoint()  # lets the others join, and the host's own tasks run
            if before and not before.over:
                await before.wait()
            if self._filling is batch:
                self._filling = None
            batch.results = await self._workers.run(self._name, lambda: self._locked(batch.items))
        except Exception as error:
            batch.error = error
        finally:
            batch.over = True
            if self._last is batch:
                self._filling = self._last = None
            if batch.finished:
                batch.finished.set()

    def _locked(self, items: list[T]) -> list[R]:
        with self.lock:
            if self.closed:
                raise CoordinatorClosed("the coordinator is closed")
            return self._work(items)


class Storage:
    """Make it in a worker thread, then use it on the loop."""

    def __init__(self, path: Path, host: Host, workers: Workers) -> None:
        self.path = path
        self._workers, self._open_writer = workers, host.writer
        with ExitStack() as stack:
            writer = stack.enter_context(closing(host.writer(path)))
            self._reader = stack.enter_context(closing(Reader(path)))
            self._lookout = stack.enter_context(closing(Reader(path, busy_seconds=0)))
            self._seen = self._reader.position()  # every change up to here is ours, or reported
            self._connections = stack.pop_all()
        self._looking = threading.Lock()
        self.position = self._seen  # of our latest append
        self._appends: _Lane[Append, Stored | Refused] = _Lane("commit", workers, writer.append)
        self._reads: _Lane[_Read, Any] = _Lane("read", workers, self._read_all)

    def close(self) -> None:
        with self._appends.lock, self._reads.lock, self._looking:
            self._appends.closed = self._reads.closed = True
            self._connections.close()

    async def append(self, append: Append, *, alone: bool) -> Stored | Refused:
        answer = await self._appends.submit(append, alone=alone)
        if type(answer) is Stored:
            if answer.position - len(append.events) == self._seen:
                self._seen = answer.position
            self.position = max(self.position, answer.position)
        return answer

    async def read(self, function: Callable[[Reader, *Ts], T], *arguments: *Ts) -> T:
        """Call `function(reader, *arguments)`. Equal reads that are ready together share their result."""
        hash(arguments)  # raises here, and not in the batch that others share
        value, error = await self._reads.submit((function, arguments))
        if error:
            raise error
        return value  # type: ignore[no-any-return]

    def _read_all(self, reads: list[_Read]) -> list[Any]:
        results: dict[_Read, tuple[Any, Exception | None]] = {}
        for function, arguments in dict.fromkeys(reads):
            try:
                results[function, arguments] = function(self._reader, *arguments), None
            except Exception as error:
                results[function, arguments] = None, error
        return [results[read] for read in reads]

    async def apart(self, kind: type[Reader] | type[Writer], job: Callable[[Any], T]) -> T:
        """Run a long job on a connection of its own, so that no turn waits behind it."""

        def run() -> T:
            with closing(self._open_writer(self.path) if kind is Writer else Reader(self.path)) as connection:
                return job(connection)

        return await self._workers.run("upkeep", run)

    def may_have_news(self) -> bool:
        """From any thread. It takes microseconds, as it reads pages that were just written."""
        try:
            with self._looking:
                return self._lookout.position() > self._seen
        except LogError as error:
            return not isinstance(error, DatabaseBusy)

    async def news(self) -> dict[str | None, int]:
        """The latest `seq` of each session that others may have written since the last look."""
        if not self.may_have_news():
            return {}
        position, sessions = await self.read(Reader.changed, self._seen)
        self._seen = max(self._seen, position)
        return sessions
