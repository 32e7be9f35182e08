"""Checking a whole database: SQLite's own structure, then a replay of every session.

It writes nothing. Each session is read in a snapshot of its own, so the database may be in use.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from onceward.core.fold import fold
from onceward.core.state import ImpossibleEvent, State, summarise
from onceward.runtime import loading
from onceward.runtime.copies import blobs_of
from onceward.runtime.views import Value
from onceward_eventlog import codec, database
from onceward_eventlog.errors import DatabaseDamaged
from onceward_eventlog.reader import PAGE_EVENTS, Reader
from onceward_eventlog.upkeep import TOMBSTONE
from onceward_eventlog.values import Summary, digest_of

_PROBLEMS_A_SESSION = 20
_ROWS = """SELECT seq, position, turn, token, id, type, version, CAST(data AS BLOB) FROM log
           WHERE stream = ? AND seq > ? ORDER BY seq LIMIT ?"""
_STRAYS = """SELECT 'events', count(*) FROM log WHERE stream NOT IN (SELECT id FROM sessions) AND type != ?
   UNION ALL SELECT 'blobs', count(*) FROM blobs WHERE stream NOT IN (SELECT id FROM sessions)
   UNION ALL SELECT 'checkpoints', count(*) FROM checkpoints WHERE stream NOT IN (SELECT id FROM sessions)"""


class Findings(Value, frozen=True):
    problems: list[str]

    @property
    def ok(self) -> bool:
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **super().to_dict()}


class Report(Findings, frozen=True):
    """What `verify` read, and what it found wrong."""

    sessions: int
    events: int


def verify(path: str | os.PathLike[str], on_progress: Callable[[int, int], None] | None = None) -> Report:
    """Replay a database and check its invariants. `on_progress` gets the events done and their total.

    Damage goes into the report. A file that is missing, foreign or too new raises a `LogError`.
    """
    check = _Check(on_progress or (lambda done, total: None))
    try:
        real = database.existing(path)
        with closing(Reader(real, mode=database.traceless_mode(real))) as reader:
            check.whole(reader)
    except DatabaseDamaged as error:
        check.problems.append(str(error))
    return Report(check.problems, check.sessions, check.events)


class _Check:
    def __init__(self, on_progress: Callable[[int, int], None]) -> None:
        self.sessions = self.events = self._total = 0
        self.problems: list[str] = []
        self._on_progress = on_progress

    def whole(self, reader: Reader) -> None:
        [(self._total,)] = reader.query("SELECT count(*) FROM log WHERE type != ?", TOMBSTONE)
        self._on_progress(0, self._total)
        self.problems += [
            f"SQLite: {line}" for (line,) in reader.query("PRAGMA integrity_check") if line != "ok"
        ]
        for kind, count in reader.query(_STRAYS, TOMBSTONE):
            if count:
                self.problems.append(f"{count:,} of the {kind} belong to no session")
        for stream, name in reader.query("SELECT id, name FROM sessions ORDER BY id"):
            found: list[str] = []
            try:
                with reader.snapshot():
                    for problem in self._session(reader, stream):
                        found.append(problem)
            except (DatabaseDamaged, ImpossibleEvent) as error:  # nothing after it can be judged
                found.append(str(error))
            if len(found) > _PROBLEMS_A_SESSION:
                found[_PROBLEMS_A_SESSION:] = [f"and {len(found) - _PROBLEMS_A_SESSION:,} more problems"]
            self.problems += [f"session {name!r}: {problem}" for problem in found]
        self._on_progress(self.events, self.events)  # the total may have moved meanwhile

    def _session(self, reader: Reader, stream: int) -> Iterator[str]:
        listed = reader.query("SELECT phase, owner, turns, unknown, title FROM sessions WHERE id = ?", stream)
        if not listed:  # deleted since we began
            return
        self.sessions += 1
        checkpoints = dict(reader.query("SELECT seq, state FROM checkpoints WHERE stream = ?", stream))
        digests = {digest for (digest,) in reader.query("SELECT digest FROM blobs WHERE stream = ?", stream)}
        for digest in digests:
            sql = "SELECT CAST(content AS BLOB) FROM blobs WHERE stream = ? AND digest = ?"
            if [digest_of(content) for (content,) in reader.query(sql, stream, digest)] != [digest]:
                yield f"blob {digest} does not match its digest"

        state, last_position, ids = State(), 0, set[str]()
        for seq, position, turn, token, event_id, tag, version, data in self._rows(reader, stream):
            if seq != state.seq + 1:
                raise DatabaseDamaged(f"event {state.seq + 1} is missing")
            try:
                event = codec.decode(tag, version, data)
            except DatabaseDamaged as error:
                raise DatabaseDamaged(f"event {seq}: {error}") from error
            state = fold(state, event)
            stored, replayed = (turn, token, event_id), (state.turns, state.token, event.event_id())
            if stored != replayed:
                yield f"event {seq} is stored with turn, token and id {stored}, but a replay gives {replayed}"
            if event_id in ids:
                yield f"event {seq} repeats the id {event_id}"
            if event_id:
                ids.add(event_id)
            if position <= last_position:
                yield f"event {seq} comes before event {seq - 1} in the order of all sessions"
            last_position = position
            yield from (f"event {seq} lacks its blob {it}" for it in blobs_of(event) if it not in digests)
            # One that cannot be restored is never used, and any upgrade may leave such behind.
            if seq in checkpoints and loading.restore(checkpoints.pop(seq)) not in (None, state):
                yield f"the checkpoint at event {seq} differs from a replay"

        if not state.seq:
            yield "it has no events"
        yield from (f"its checkpoint is at event {seq}, which is not in the log" for seq in checkpoints)
        if Summary(*listed[0]) != summarise(state):
            yield f"it is listed as {Summary(*listed[0])}, but a replay gives {summarise(state)}"

    def _rows(self, reader: Reader, stream: int) -> Iterator[Any]:
        after = -(2**63)
        while rows := reader.query(_ROWS, stream, after, PAGE_EVENTS):
            self.events += len(rows)
            yield from rows
            self._on_progress(self.events, max(self.events, self._total))
            after = rows[-1][0]
