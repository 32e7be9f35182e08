"""Following the log. A reader pulls stored events by its cursor, so a slow one costs a turn nothing."""

import time
from collections import deque
from typing import TYPE_CHECKING, Self
from weakref import WeakSet, WeakValueDictionary

import anyio

from onceward.core.state import State
from onceward.runtime.errors import CoordinatorClosed
from onceward_eventlog.events import LiveEvent
from onceward_eventlog.reader import Reader, Record

if TYPE_CHECKING:
    from onceward.runtime.engine import Engine

_MAX_LIVE_EVENTS = 4096  # a reader that is further behind loses the oldest; stored events it never loses
_PAGE_EVENTS = 256


class Feed:
    """An async iterator over records. It needs no closing: one that is dropped is forgotten."""

    def __init__(self, engine: "Engine", session: str | None, after: int, follow: bool) -> None:
        if type(after) is not int or after < 0:
            raise ValueError(f"after must be a cursor, 0 or more, not {after!r}")
        self.session, self.cursor = session, after
        self._engine, self.follow = engine, follow
        self._stream = 0
        self._stored: deque[Record] = deque()
        self._live: deque[tuple[int, Record]] = deque(
            maxlen=_MAX_LIVE_EVENTS
        )  # each with the cursor it follows
        self._behind = True
        self._ended = False
        self._woken: anyio.Event | None = None
        self._group: WeakSet[Feed] | None = None  # only its members keep it alive
        if follow:
            self._group = engine.feeds.readers.setdefault(session, WeakSet())
            self._group.add(self)
            engine.rouse()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Record:
        while not self._ended:
            if record := self.ready():
                return record
            if self._behind:
                await self._read()
            elif not self.follow or self._engine.feeds.closed:
                break
            else:
                self._woken = anyio.Event()
                await self._woken.wait()
        raise StopAsyncIteration

    def ready(self) -> Record | None:
        """The next record, if it is at hand without waiting."""
        if self._live and self._live[0][0] <= self.cursor:
            return self._live.popleft()[1]
        if self._stored:
            record = self._stored.popleft()
            self.cursor = self.cursor_of(record) or 0
            return record
        if self._live and not self._behind:  # what it followed has been deleted
            return self._live.popleft()[1]
        return None

    def cursor_of(self, record: Record) -> int | None:
        return record.seq if self.session else record.position

    async def aclose(self) -> None:
        self._ended = True
        if self._group:
            self._group.discard(self)
        self._group = None
        self.wake()

    async def _read(self) -> None:
        self._behind = False
        try:
            stream, records = await self._engine.storage.read(_page, self.session, self.cursor)
        except CoordinatorClosed:
            if not self.follow:
                raise
            return
        except BaseException:
            self._behind = True
            raise
        if self._stream and stream != self._stream:  # the session was deleted
            return await self.aclose()
        self._stream = stream
        self._stored.extend(records)
        self._behind |= len(records) == _PAGE_EVENTS

    def wake(self, *, behind: bool = True) -> None:
        self._behind |= behind
        if self._woken:
            self._woken.set()

    def tell(self, after: int, record: Record) -> None:
        self._live.append((after, record))
        self.wake(behind=after > self.cursor and not self._stored)


def _page(reader: Reader, session: str | None, after: int) -> tuple[int, list[Record]]:
    records = reader.records(session, after, _PAGE_EVENTS)
    return reader.stream(session) if session else 0, records


class Feeds:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.readers = WeakValueDictionary[str | None, WeakSet[Feed]]()  # by session; None follows all
        self.closed = False

    def wake(self, session: str) -> None:
        if self.readers:
            for feed in self._following(session, None):
                feed.wake()

    def wake_all(self) -> None:
        for feed in self._following(*self.readers):
            feed.wake()

    def _following(self, *sessions: str | None) -> list[Feed]:
        return [feed for session in sessions for feed in self.readers.get(session, ())]

    def announce(self, session: str, state: State, event: LiveEvent) -> None:
        record = Record(session, None, None, state.turns, time.time_ns() // 1_000_000, event)
        for feed in self._following(session, None):
            feed.tell(state.seq if feed.session else self._engine.storage.position, record)

    def close(self) -> None:
        self.closed = True
        self.wake_all()
