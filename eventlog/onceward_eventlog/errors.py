"""What can go wrong with the file, named for the caller's next move."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class OncewardError(Exception):
    """The base of every error of our own."""


class LogError(OncewardError):
    """The database could not be read or written."""


class NotOurDatabase(LogError):
    """The file is not an Onceward database. Pick another path."""


class DatabaseDamaged(LogError):
    """The file or an event in it cannot be read. Restore a backup."""


class DatabaseTooNew(LogError):
    """A newer release wrote this. Upgrade Onceward."""


class DatabaseUnwritable(LogError):
    """The path is missing, read-only, on a full disk or on a network drive. Mend that and try again."""


class DatabaseBusy(LogError):
    """Another process held the write lock for too long. Try again."""


class CommitUnknown(LogError):
    """The disk failed, so the last write may or may not be stored. Resume to find out."""


class SessionExists(LogError):
    """The name is taken. Pick another."""


class BadExport(LogError):
    """A file to import is not a whole, valid export."""


_BY_CODE: dict[int, tuple[type[LogError], str]] = {
    sqlite3.SQLITE_NOTADB: (NotOurDatabase, "is not an Onceward database"),
    sqlite3.SQLITE_CORRUPT: (DatabaseDamaged, "is damaged"),
    sqlite3.SQLITE_BUSY: (DatabaseBusy, "is locked by another process"),
    sqlite3.SQLITE_LOCKED: (DatabaseBusy, "is locked by another process"),
    sqlite3.SQLITE_FULL: (DatabaseUnwritable, "cannot be written, as the disk is full"),
    sqlite3.SQLITE_READONLY: (DatabaseUnwritable, "cannot be written"),
    sqlite3.SQLITE_PERM: (DatabaseUnwritable, "cannot be written"),
    sqlite3.SQLITE_CANTOPEN: (DatabaseUnwritable, "cannot be opened"),
    sqlite3.SQLITE_IOERR: (CommitUnknown, "met a disk error, and a write under way may or may not be stored"),
}


def typed(error: sqlite3.Error, path: Path) -> LogError:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    kind, cause = _BY_CODE.get(code, (LogError, "could not be used"))
    return kind(f"{path} {cause} ({error})")


@contextmanager
def typed_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise typed(error, path) from error
