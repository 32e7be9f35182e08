"""Keeping the WAL short, quick to sync, and clear of SQLite's checkpoint bug."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onceward_eventlog.database import POLL_SECONDS, connect, roll_back, transaction
from onceward_eventlog.errors import typed_errors

_COMMITS_BEFORE_RESERVING = 8
_CHECKPOINT_BYTES = 2 << 20
_COMMIT_BYTES, _APPEND_BYTES = 6000, 2500  # about what each adds to the WAL, beyond its content
_WAL_KEPT_BYTES = 8 << 20


class WalKeeper:
    """A connection that writes, and does the upkeep that SQLite would do by itself."""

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

    def close(self) -> None:
        self._checkpointer.close()
        self.connection.close()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with typed_errors(self.path), transaction(self.connection):
            yield self.connection

    def _committed(self, appends: int) -> None:
        self._commits += 1
        self._unmoved_bytes += _COMMIT_BYTES + _APPEND_BYTES * appends
        # Writers that came and went may each have left too little to be worth their own checkpoint.
        if self._unmoved_bytes >= _CHECKPOINT_BYTES or (
            self._commits == 1 and self._wal_bytes() > 2 * _CHECKPOINT_BYTES
        ):
            self.checkpoint()
        elif self._commits == _COMMITS_BEFORE_RESERVING:
            self._reserve()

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
