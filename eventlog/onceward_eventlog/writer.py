"""Appending: the one transaction that checks the sequence number, the owner token and the event ids."""

import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import chain, groupby, repeat
from pathlib import Path
from typing import Literal

from msgspec import Struct

from onceward_eventlog import codec
from onceward_eventlog.database import insist, roll_back
from onceward_eventlog.errors import typed
from onceward_eventlog.events import Event, StepClaimed, TurnStarted
from onceward_eventlog.values import Summary
from onceward_eventlog.wal import WalKeeper

_COLUMNS = 9
_ROWS_A_STATEMENT = 64
_HEADS_KEPT = 4096
_UNFIT = (sqlite3.IntegrityError, TypeError, ValueError)
_USUAL_EVENTS = (
    *("Session.Created", "Session.Configured", "Input.Admitted", "Input.Delivered", "Turn.Started"),
    *("Step.Claimed", "Model.Replied", "Tool.Called", "Tool.Admitted", "Tool.Settled", "Step.Ended"),
    "Turn.Ended",
)

Head = tuple[int, int, int, int]  # of a session: the stream, seq, turn and token of its last event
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
    """It fails whole if a session has moved on, as a `seq` is then taken, or is deleted, as it has no id."""
    values = ",".join([f"({','.join('?' * _COLUMNS)})"] * rows)
    return f"""INSERT INTO log (stream, seq, turn, token, at_ms, id, type, version, data)
               SELECT (SELECT id FROM sessions WHERE id = column1),
                      column2, column3, column4, column5, column6, column7, column8, column9
               FROM (VALUES {values})"""


class Writer(WalKeeper):
    """A connection that appends. Use it from one thread at a time."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._heads: dict[str, Head] = {}  # by session, as we last wrote them
        codec.prepare(_USUAL_EVENTS)  # or the first commits would compile code while they hold the lock

    def append(self, appends: Sequence[Append]) -> list[Stored | Refused]:
        """Judge each append on its own, and store those that pass in one synced commit.

        After a `LogError` the caller cannot know what was stored, and reading back does not settle it.
        """
        try:
            try:
                answers = self._commit(appends, self._is_expected)
            except _UNFIT:  # nothing was stored, and one of them is the cause
                answers = self._commit(appends, lambda append: False)
        except sqlite3.Error as error:
            raise typed(error, self.path) from error
        if len(self._heads) > _HEADS_KEPT:
            self._heads.clear()
        self._committed(len(appends))
        return answers

    def _commit(
        self, appends: Sequence[Append], is_expected: Callable[[Append], bool]
    ) -> list[Stored | Refused]:
        answers: list[Stored | Refused] = []
        try:
            if _is_one_statement(appends) and all(map(is_expected, appends)):
                # It is a transaction by itself, which never waits for the GIL while it has the write lock.
                answers += self.store(appends)
            else:
                insist(self.connection, "BEGIN IMMEDIATE")
                for expected, run in groupby(appends, is_expected):
                    if expected:
                        answers += self.store(list(run))
                    else:
                        answers += map(self._store_alone, run)
                self.connection.execute("COMMIT")
        except BaseException:
            self._heads.clear()
            roll_back(self.connection)
            raise
        return answers

    def _is_expected(self, append: Append) -> bool:
        """Whether it passes against the head that we last wrote. The insert fails if that has moved."""
        head = self._heads.get(append.session)
        return head is not None and judge(append, head) is None

    def _store_alone(self, append: Append) -> Stored | Refused:
        """Judge it against the log, and let no fault of its own cost the others their commit."""
        execute = self.connection.execute
        self._heads.pop(append.session, None)
        [head] = execute(_HEAD, (append.session,)).fetchall() or [(0, 0, 0, 0)]
        if refusal := judge(append, head):
            return refusal
        execute("SAVEPOINT append")
        answer: Stored | Refused
        try:
            if not append.stream:
                made = execute("INSERT INTO sessions (name) VALUES (?)", (append.session,))
                head = (made.lastrowid, 0, 0, 0)
            self._heads[append.session] = head
            [answer] = self.store([append])
        except _UNFIT as error:
            execute("ROLLBACK TO append")
            self._heads.pop(append.session, None)
            answer = self._duplicate(append) if isinstance(error, sqlite3.Error) else Refused("unstorable")
        execute("RELEASE append")
        return answer

    def store(self, appends: Sequence[Append]) -> list[Stored]:
        """Insert appends that have been judged, each after its remembered head."""
        values: list[object] = []
        now_ms, size = repeat(time.time_ns() // 1_000_000), 0
        for append in appends:
            stream, _, turn, token = self._heads[append.session]
            seq = append.after
            for event, at_ms in zip(append.events, chain(append.times_ms, now_ms), strict=False):
                if type(event) is StepClaimed:
                    token = event.token
                elif type(event) is TurnStarted:
                    turn = event.turn
                data = codec.encode(event)
                seq += 1
                size += len(data)
                values += (stream, seq, turn, token, at_ms, event.event_id(), event.type, event.version, data)
            self._heads[append.session] = (stream, seq, turn, token)
        self._unmoved_bytes += size
        for start in range(0, len(values), _ROWS_A_STATEMENT * _COLUMNS):
            chunk = values[start : start + _ROWS_A_STATEMENT * _COLUMNS]
            last = insist(self.connection, _insert(len(chunk) // _COLUMNS), chunk).lastrowid
        position = (last or 0) - len(values) // _COLUMNS
        answers = []
        for append in appends:
            position += len(append.events)
            answers.append(stored := Stored(self._heads[append.session][0], position))
            if append.blobs or append.summary or append.checkpoint:
                self._store_beside(append, stored)
        return answers

    def _store_beside(self, append: Append, stored: Stored) -> None:
        execute, stream = self.connection.execute, stored.stream
        for digest, content in append.blobs.items():
            execute("INSERT OR IGNORE INTO blobs VALUES (?, ?, ?)", (stream, digest, content))
            self._unmoved_bytes += len(content)
        if summary := append.summary:
            execute(
                "UPDATE sessions SET position=?, phase=?, owner=?, turns=?, unknown=?, title=? WHERE id=?",
                (stored.position, *summary, stream),
            )
        if append.checkpoint:
            last = append.after + len(append.events)
            execute("INSERT OR REPLACE INTO checkpoints VALUES (?, ?, ?)", (stream, last, append.checkpoint))
            self._unmoved_bytes += len(append.checkpoint)

    def _duplicate(self, append: Append) -> Refused:
        for event in append.events:
            query = "SELECT id, seq FROM log WHERE stream = ? AND id = ?"
            for event_id, seq in self.connection.execute(query, (append.stream, event.event_id())).fetchall():
                return Refused("duplicate", event_id, seq)
        return Refused("duplicate")  # within the append itself


def _is_one_statement(appends: Sequence[Append]) -> bool:
    rows = 0
    for append in appends:
        if append.blobs or append.summary or append.checkpoint:
            return False
        rows += len(append.events)
    return 0 < rows <= _ROWS_A_STATEMENT


def judge(append: Append, head: Head) -> Refused | None:
    """Hold an append against the head of its session."""
    stream, seq, _, token = head
    if append.token is not None and append.token != token:
        return Refused("fenced")  # a later claim took the step
    if append.after != seq or append.stream != stream:
        return Refused("behind")  # it was decided on a state that is no longer the latest
    return None
