"""A real SQLite file on a disk that can fail, fill up or lose power."""

import os
import sqlite3
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Protocol

from onceward_eventlog import database
from onceward_eventlog.errors import CommitUnknown, DatabaseBusy, LogError
from onceward_eventlog.reader import Reader
from onceward_eventlog.writer import Append, Refused, Stored, Writer

_SYNCHRONOUS_FULL = 2
_IN_MEMORY = "/dev/shm"  # where there is such a folder, a sync costs nothing
Commit = list[tuple[Append, Stored | Refused]]


class Dead(LogError):
    """A process that has crashed reached for the disk."""


def is_simulated(error: BaseException | None) -> bool:
    """Whether it comes from a fault of ours. Any other `LogError` is the product's own."""
    return isinstance(error, Dead) or (isinstance(error, LogError) and "(simulated)" in str(error))


@cache
def _empty_database() -> bytes:
    with tempfile.TemporaryDirectory(prefix="onceward-") as folder:
        return database.prepare(Path(folder, "empty.db")).read_bytes()


class Disk:
    """Knows how much of the WAL a power cut must spare."""

    def __init__(self) -> None:
        place = _IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else None
        self._folder = tempfile.TemporaryDirectory(prefix="onceward-", dir=place, ignore_cleanup_errors=True)
        self.path = Path(self._folder.name).resolve() / "log.db"
        self._wal = Path(f"{self.path}-wal")
        self.path.write_bytes(_empty_database())
        self._open()

    def _open(self) -> None:
        # While this connection is open, no other moves the WAL into the file as it closes. Nor does a crash.
        self.reader = Reader(self.path)
        self.reader.position()
        self.sync()

    def sync(self) -> None:
        self._synced = self._wal.stat().st_size

    def cut_power(self, kept: float) -> None:
        """Keep that share of what was never synced. Every other connection must be closed."""
        content, wal = self.path.read_bytes(), self._wal.read_bytes()
        self.reader.close()
        self.path.write_bytes(content)
        self._wal.write_bytes(wal[: self._synced + int((len(wal) - self._synced) * kept)])
        self._open()

    def holds(self, commit: Commit) -> bool:
        position = self.reader.position()
        return all(answer.position <= position for _, answer in commit if isinstance(answer, Stored))

    def close(self) -> None:
        self.reader.close()
        self._folder.cleanup()


class Faults(Protocol):
    def before_commit(self, appends: Sequence[Append]) -> str | None:
        """Give `busy`, `full`, `doubt` (it lands, but reports failure), `power` or None. It may raise."""

    def after_commit(self, commit: Commit, *, torn: bool) -> None:
        """A `torn` commit was written, and the power failed before its sync. It may raise."""


class FaultyWriter(Writer):
    reserved_bytes = 0  # so that the WAL's length says how much is written

    def __init__(self, disk: Disk, faults: Faults) -> None:
        super().__init__(disk.path)
        self._disk, self._faults = disk, faults
        self._fault: str | None = None

    def append(self, appends: Sequence[Append]) -> list[Stored | Refused]:
        fault = self._fault = self._faults.before_commit(appends)
        if fault == "busy":  # the real wait, of ten seconds, is left out
            raise DatabaseBusy(f"{self.path} is locked by another process (simulated)")
        answers = super().append(appends)
        [(synchronous,)] = self.connection.execute("PRAGMA synchronous").fetchall()
        wrote = any(isinstance(answer, Stored) for answer in answers)
        if wrote and fault != "power" and synchronous >= _SYNCHRONOUS_FULL:
            self._disk.sync()
        self._faults.after_commit(list(zip(appends, answers, strict=True)), torn=fault == "power")
        if fault in ("doubt", "power"):
            raise CommitUnknown(f"{self.path} met a disk error (simulated)")
        return answers

    def store(self, appends: Sequence[Append]) -> list[Stored]:
        if self._fault != "full":
            return super().store(appends)
        if self.connection.in_transaction:  # so that the real rollback has something to undo
            super().store(appends)
        error = sqlite3.OperationalError("simulated")
        error.sqlite_errorcode = sqlite3.SQLITE_FULL
        raise error

    def checkpoint(self, *, shrink: bool = False) -> None:
        """Never: once the WAL is reused, its length no longer says what is synced."""
