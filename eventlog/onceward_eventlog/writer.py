"""Appending: the one transaction that checks the sequence number, the owner token and the event ids."""

import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Literal

from msgspec import Struct

from onceward_eventlog import codec
from onceward_eventlog.database import POLL_SECONDS, connect, insist, roll_back, transaction
from onceward_eventlog.errors import typed, typed_errors
from onceward_eventlog.events import Event, StepClaimed, TurnStarted
from onceward_eventlog.values import Summary

_COMMITS_BEFORE_RESERVING = 8
_CHECKPOINT_BYTES = 2 << 20
_COMMIT_BYTES, _APPEND_BYTES = 6000, 2500  # about what each adds to the WAL, beyond its content
_WAL_KEPT_BYTES = 8 << 20
_COLUMNS = 9
_ROWS_A_STATEMENT = 64
_STEP_EVENTS = ("Step.Claimed", "Model.Replied", "Tool.Called", "Tool.Admitted", "Tool.Settled", "Step.Ended")

_HEAD = """SELECT stream, seq, turn, token FROM log WHERE stream = (SELECT id FROM sessions WHERE name = ?)
           ORDER BY seq DESC LIMIT 1"""


class Append(Struct, frozen=True):
    """Events for one session, decided on its state at `after`. They are stored whole or not at all."""

    session: str
    stream: int  # tells the session from a deleted one of the same name; 0 for a new session
    after: int
    events: Sequence[Event]
    token: int | None = None  # None for what needs no owner: inputs, stops, approvals, admitted results
    blobs: Mapping[str, bytes] = {}
    summary: Summary | None = None
    checkpoint: bytes | None = None
    times_ms: Sequence[int] = ()  # when the first events happened; the rest happen now


class Stored(Struct, frozen=True):
    stream: int
    position: int  # of the last event, in the order of all sessions


class Refused(Struct, frozen=True):
    reason: Literal["behind", "fenced", "duplicate", "unstorable"]
    event_id: str | None = None  # for a duplicate, with the `seq` of the first
    seq: int = 0


@cache
def _insert(rows: int) -> str:
    values = ",".join([f"({','.join('?' * _COLUMNS)})"] * rows)
    return f"INSERT INTO log (stream, seq, turn, token, at_ms, id, type, version, data) VALUES {values}"


class Writer:
    """A connection that writes. Use it from one thread at a time."""

    reserved_bytes = _CHECKPOINT_BYTES

    def __init__(self, path: Path) -> None:
        self.path = path
        with typed_errors(path):
            self.connection = connect(path, busy_seconds=0)
            self.connection.execute(f"PRAGMA journal_size_limit={_WAL_KEPT_BYTES}")
            self.connection.execute("PRAGMA temp_store=MEMORY")
            # Always, not just while deleting: a row that moves would leave a copy for no delete to find.
            self.connection.execute("PRAGMA secure_delete=ON")
            self._checkpointer = connect(path, busy_seconds=0)
        self._unmoved_bytes = self._commits = 0
        codec.prepare(_STEP_EVENTS)  # or the first commits would compile code while they hold the lock

    def close(self) -> None:
        self._checkpointer.close()
        self.connection.close()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with typed_errors(self.path), transaction(self.connection):
            yield self.connection

    def append(self, appends: Sequence[Append]) -> list[Stored | Refused]:
        """Judge each append on its own, and store those that pass in one synced commit.

        After a `LogError` the caller cannot know what was stored, and reading back does not settle it.
        """
        connection = self.connection
        try:
            insist(connection, "BEGIN IMMEDIATE")
            answers = [self.put(append) for append in appends]
            connection.execute("COMMIT")
        except sqlite3.Error as error:
            raise typed(error, self.path) from error
        finally:
            roll_back(connection)
        self._commits += 1
        self._unmoved_bytes += _COMMIT_BYTES + _APPEND_BYTES * len(appends)
        # Writers that came and went may each have left too little to be worth their own checkpoint.
        if self._unmoved_bytes >= _CHECKPOINT_BYTES or (
            self._commits == 1 and self._wal_bytes() > 2 * _CHECKPOINT_BYTES
        ):
            self.checkpoint()
        elif self._commits == _COMMITS_BEFORE_RESERVING:
            self._reserve()
        return answers

    def put(self, append: Append) -> Stored | Refused:
        """One append, inside a transaction that is already open."""
        execute = self.connection.execute
        [(stream, seq, turn, token)] = execute(_HEAD, (append.session,)).fetchall() or [(0, 0, 0, 0)]
        if refusal := judge(append, stream, seq, token):
            return refusal
        try:
            encoded = [codec.encode(event) for event in append.events]
        except (TypeError, ValueError):  # it must not cost the others their commit
            return Refused("unstorable")

        # One statement is all or nothing by itself, so the usual append needs no savepoint.
        guarded = not stream or len(append.events) > _ROWS_A_STATEMENT
        if guarded:
            execute("SAVEPOINT append")
        if not stream:
            stream = execute("INSERT INTO sessions (name) VALUES (?)", (append.session,)).lastrowid or 0
        try:
            position = self._insert_events(append, encoded, stream, turn, token)
        except sqlite3.IntegrityError:
            if guarded:
                execute("ROLLBACK TO append")
            return self._duplicate(append, stream)
        finally:
            if guarded and self.connection.in_transaction:
                execute("RELEASE append")

        for digest, content in append.blobs.items():
            execute("INSERT OR IGNORE INTO blobs VALUES (?, ?, ?)", (stream, digest, content))
            self._unmoved_bytes += len(content)
        if summary := append.summary:
            execute(
                "UPDATE sessions SET position=?, phase=?, owner=?, turns=?, unknown=?, title=? WHERE id=?",
                (position, *summary, stream),
            )
        if append.checkpoint:
            last = append.after + len(append.events)
            execute("INSERT OR REPLACE INTO checkpoints VALUES (?, ?, ?)", (stream, last, append.checkpoint))
            self._unmoved_bytes += len(append.checkpoint)
        return Stored(stream, position)

    def _insert_events(self, append: Append, encoded: list[str], stream: int, turn: int, token: int) -> int:
        seq, now_ms, times = append.after, time.time_ns() // 1_000_000, append.times_ms
        values: list[object] = []
        for event, data in zip(append.events, encoded, strict=True):
            if type(event) is StepClaimed:
                token = event.token
            elif type(event) is TurnStarted:
                turn = event.turn
            at_ms = times[seq - append.after] if times and seq - append.after < len(times) else now_ms
            seq += 1
            self._unmoved_bytes += len(data)
            values += (stream, seq, turn, token, at_ms, event.event_id(), event.type, event.version, data)
        for start in range(0, len(values), _ROWS_A_STATEMENT * _COLUMNS):
            chunk = values[start : start + _ROWS_A_STATEMENT * _COLUMNS]
            position = self.connection.execute(_insert(len(chunk) // _COLUMNS), chunk).lastrowid
        return position or 0

    def _duplicate(self, append: Append, stream: int) -> Refused:
        for event in append.events:
            query = "SELECT id, seq FROM log WHERE stream = ? AND id = ?"
            for event_id, seq in self.connection.execute(query, (stream, event.event_id())).fetchall():
                return Refused("duplicate", event_id, seq)
        return Refused("duplicate")  # within the append itself

    def _wal_bytes(self) -> int:
        with suppress(OSError):
            return Path(f"{self.path}-wal").stat().st_size
        return 0

    def _reserve(self) -> None:
        """Grow the WAL in one go, as a sync that must also record a longer file takes twice the time.

        Padding that overflows a tiny cache is written to the WAL, and rolling back leaves the room.
        """
        connection = self.connection
        with suppress(sqlite3.Error):
            if self._wal_bytes() < self.reserved_bytes:
                try:
                    connection.execute("PRAGMA cache_size=10")
                    connection.execute("BEGIN IMMEDIATE")
                    connection.execute(
                        "INSERT INTO checkpoints VALUES (0, 0, zeroblob(?))", (self.reserved_bytes,)
                    )
                finally:
                    roll_back(connection)
                    connection.execute("PRAGMA cache_size=-2000")

    def give_way(self) -> None:
        """Between the commits of a long job. Others poll for the lock, and would never find it free."""
        self.checkpoint()
        time.sleep(2 * POLL_SECONDS)

    def checkpoint(self, *, shrink: bool = False) -> None:
        """Move the WAL into the database, so that it can be reused.

        SQLite before 3.51.3 can corrupt a file when a commit restarts the WAL during a checkpoint. So
        automatic checkpoints are off, and this one runs while our other connection holds the write lock.
        """
        self._unmoved_bytes = 0
        with suppress(sqlite3.Error):  # every commit is safe in the WAL, and the next checkpoint tries again
            with transaction(self.connection):
                self._checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            if shrink:  # the first write after a checkpoint restarts the WAL, and cuts it to the limit
                self.connection.execute("PRAGMA journal_size_limit=0")
                try:
                    with transaction(self.connection):
                        [(version,)] = self.connection.execute("PRAGMA user_version").fetchall()
                        self.connection.execute(f"PRAGMA user_version={version}")
                finally:
                    self.connection.execute(f"PRAGMA journal_size_limit={_WAL_KEPT_BYTES}")


def judge(append: Append, stream: int, seq: int, token: int) -> Refused | None:
    """Hold an append against the head of its session."""
    if append.token is not None and append.token != token:
        return Refused("fenced")  # a later claim took the step
    if append.after != seq or append.stream != stream:
        return Refused("behind")  # it was decided on a state that is no longer the latest
    return None
