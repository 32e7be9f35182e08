"""Reading. Every query is fetched whole, since a half-read cursor would pin the WAL."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from onceward_eventlog import codec
from onceward_eventlog.database import connect, transaction
from onceward_eventlog.errors import DatabaseDamaged, typed, typed_errors
from onceward_eventlog.events import Event
from onceward_eventlog.values import Summary

PAGE_EVENTS = 1000
_RECORDS = "SELECT session, seq, position, turn, at_ms, type, version, data FROM events WHERE "


class Record(Struct, frozen=True):
    """An event with its place. A live-only event has no `seq` and no `position`."""

    session: str
    seq: int | None  # counts the session's events from 1, with no gaps
    position: int | None  # orders the events of all sessions
    turn: int  # the latest turn to have started
    at_ms: int  # the wall clock, for display only
    event: Event

    @property
    def type(self) -> str:
        return self.event.type

    def to_dict(self) -> dict[str, Any]:
        """The record as plain JSON data."""
        fields: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        data = fields.pop("event")
        return {**fields, "type": self.type, "data": data}


class Listed(Struct, frozen=True):
    name: str
    position: int  # where its summary last changed
    updated_ms: int
    events: int
    summary: Summary


class Reader:
    """A connection that reads. Use it from one thread at a time."""

    def __init__(self, path: Path, *, mode: str = "rw", busy_seconds: float | None = None) -> None:
        self.path = path
        with typed_errors(path):
            self.connection = connect(path, mode=mode, busy_seconds=busy_seconds)

    def close(self) -> None:
        self.connection.close()

    def query(self, sql: str, *parameters: object) -> list[Any]:
        try:
            return self.connection.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise typed(error, self.path) from error

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Make the reads inside see one moment of the log."""
        with typed_errors(self.path), transaction(self.connection, write=False):
            yield

    def stream(self, session: str) -> int:
        """The number that tells this session from any other that had its name, or 0 if there is none."""
        rows = self.query("SELECT id FROM sessions WHERE name = ?", session)
        return rows[0][0] if rows else 0

    def events(self, stream: int, after: int = 0) -> Iterator[Event]:
        """Every event past `after`, for a replay. A missing one is an error, never skipped."""
        sql = "SELECT seq, type, version, data FROM log WHERE stream = ? AND seq > ? ORDER BY seq LIMIT ?"
        while True:
            rows = self.query(sql, stream, after, PAGE_EVENTS)
            for seq, tag, version, data in rows:
                after += 1
                if seq != after:
                    raise DatabaseDamaged(f"{self.path} is damaged: a session lacks its event {after}")
                yield codec.decode(tag, version, data)
            if len(rows) < PAGE_EVENTS:
                return

    def records(self, session: str | None, after: int = 0, limit: int = PAGE_EVENTS) -> list[Record]:
        """A page of one session past the `seq` given, or of all sessions past the `position` given."""
        if session is None:
            return self._records("position > ? ORDER BY position LIMIT ?", after, limit)
        return self._records("session = ? AND seq > ? ORDER BY seq LIMIT ?", session, after, limit)

    def of_types(self, session: str, *tags: str) -> list[Record]:
        return self._records(
            f"session = ? AND type IN ({','.join('?' * len(tags))}) ORDER BY seq", session, *tags
        )

    def find(self, session: str, event_id: str) -> Record | None:
        return next(iter(self._records("session = ? AND id = ?", session, event_id)), None)

    def _records(self, where: str, *parameters: object) -> list[Record]:
        return [
            Record(session, seq, position, turn, at_ms, codec.decode(tag, version, data))
            for session, seq, position, turn, at_ms, tag, version, data in self.query(
                _RECORDS + where, *parameters
            )
        ]

    def blob(self, session: str, digest: str) -> bytes:
        sql = "SELECT content FROM blobs WHERE stream = ? AND digest = ?"
        for (content,) in self.query(sql, self.stream(session), digest):
            return bytes(content)
        raise DatabaseDamaged(f"{self.path} is damaged: session {session!r} lacks its blob {digest}")

    def checkpoint(self, stream: int) -> bytes | None:
        """The session's checkpoint, unless there is none or it is ahead of the log."""
        sql = """SELECT state FROM checkpoints WHERE stream = ?1
                 AND seq <= (SELECT max(seq) FROM log WHERE stream = ?1)"""
        return next((bytes(state) for (state,) in self.query(sql, stream)), None)

    def sessions(
        self,
        *,
        name: str | None = None,
        phases: Sequence[str] = (),
        before: int | None = None,
        limit: int = 100,
    ) -> list[Listed]:
        """A page of sessions, the latest to change first."""
        chosen = f"AND phase IN ({','.join('?' * len(phases))})" if phases else ""
        if name is not None:
            chosen, phases = f"{chosen} AND name = ?", [*phases, name]
        sql = f"""SELECT name, s.position, at_ms, seq, phase, owner, turns, unknown, title FROM sessions s
                  JOIN log ON stream = s.id AND seq = (SELECT max(seq) FROM log WHERE stream = s.id)
                  WHERE s.position < ? {chosen} ORDER BY s.position DESC LIMIT ?"""
        rows = self.query(sql, 2**63 - 1 if before is None else before, *phases, limit)
        return [Listed(row[0], row[1], row[2], row[3], Summary(*row[4:])) for row in rows]

    def position(self) -> int:
        return int(self.query("SELECT coalesce(max(position), 0) FROM log")[0][0])

    def changed(self, after: int) -> tuple[int, dict[str | None, int]]:
        """The latest position, and the latest `seq` of each session written past `after`; None if deleted."""
        sql = """SELECT (SELECT name FROM sessions WHERE id = stream), max(seq), max(position)
                 FROM log NOT INDEXED WHERE position > ? GROUP BY stream"""
        rows = self.query(sql, after)
        return max((row[2] for row in rows), default=after), {row[0]: row[1] for row in rows}
