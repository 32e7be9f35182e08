"""Opening the file safely.

Only SQLite ever opens it: closing any other handle on it would drop this process's POSIX locks.
"""

import os
import random
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from onceward_eventlog import schema
from onceward_eventlog.errors import DatabaseTooNew, DatabaseUnwritable, NotOurDatabase, typed_errors

BUSY_SECONDS = 10.0
POLL_SECONDS = 0.001  # the longest pause between two tries for the write lock
_PAGE_BYTES = 2048  # at 4096, a result of just over 2 KB would leave a third of each page empty
_MOUNTS = Path("/proc/self/mounts")
_NETWORK_FILE_SYSTEMS = {
    "nfs",
    "nfs4",
    "cifs",
    "smb3",
    "smbfs",
    "afs",
    "ceph",
    "fuse.sshfs",
    "fuse.glusterfs",
}


def connect(path: Path, *, mode: str = "rw", busy_seconds: float | None = None) -> sqlite3.Connection:
    connection = sqlite3.connect(
        f"{path.as_uri()}?mode={mode}",
        uri=True,
        timeout=BUSY_SECONDS,
        isolation_level=None,
        check_same_thread=False,
    )
    try:
        connection.execute("PRAGMA synchronous=FULL")  # an admission must outlive a power cut
        connection.execute("PRAGMA fullfsync=ON")  # on macOS a plain fsync stops at the drive's cache
        connection.execute("PRAGMA wal_autocheckpoint=0")  # see WalKeeper.checkpoint
        if busy_seconds is not None:
            connection.execute(f"PRAGMA busy_timeout={int(busy_seconds * 1000)}")
    except BaseException:
        connection.close()
        raise
    return connection


def insist(
    connection: sqlite3.Connection, statement: str, parameters: Sequence[object] = ()
) -> sqlite3.Cursor:
    """Run a statement that needs the write lock, waiting for it in short, random pauses.

    SQLite's own waiting backs off to 100 ms, which starves a stop behind a busy driver, and it does not
    cover `PRAGMA journal_mode` at all.
    """
    deadline = None
    while True:
        try:
            return connection.execute(statement, parameters)
        except sqlite3.OperationalError as error:
            deadline = deadline or time.monotonic() + BUSY_SECONDS
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() >= deadline:
                raise
        time.sleep(random.uniform(POLL_SECONDS / 10, POLL_SECONDS))


def roll_back(connection: sqlite3.Connection) -> None:
    if connection.in_transaction:  # some errors have rolled back already
        with suppress(sqlite3.Error):
            connection.execute("ROLLBACK")


@contextmanager
def transaction(connection: sqlite3.Connection, *, write: bool = True) -> Iterator[None]:
    # A deferred transaction that turns to writing fails at once if anyone committed since its first read.
    insist(connection, "BEGIN IMMEDIATE" if write else "BEGIN")
    try:
        yield
        connection.execute("COMMIT")
    finally:
        roll_back(connection)


def prepare(location: str | os.PathLike[str], *, create: bool = True) -> Path:
    """Return the real path of a database in today's format, made or migrated if need be."""
    if os.fspath(location) in ("", ":memory:"):
        raise DatabaseUnwritable(f"{location!r} is no file; a durable log needs a path, such as 'app.db'")
    path = Path(location).expanduser().resolve()
    try:
        with typed_errors(path):
            _check_place(path, create)
            if not path.exists() or _inspect(path) < len(schema.FORMATS):
                _migrate(path)
    except OSError as error:
        raise DatabaseUnwritable(f"{path} cannot be opened ({error.strerror})") from error
    return path


def _check_place(path: Path, create: bool) -> None:
    if path.is_dir():
        raise NotOurDatabase(f"{path} is a folder, not a database")
    if not path.parent.is_dir():
        raise DatabaseUnwritable(f"{path} cannot be opened, as the folder {path.parent} does not exist")
    if not create and not path.exists():
        raise DatabaseUnwritable(f"{path} does not exist")
    for needed in (path.parent, path):
        if needed.exists() and not os.access(needed, os.W_OK):
            raise DatabaseUnwritable(f"{path} cannot be written, as {needed} is read-only")
    if _on_network(path):
        raise DatabaseUnwritable(
            f"{path} is on a network drive, where SQLite's WAL is unsafe; use a local disk"
        )


def _on_network(path: Path) -> bool:
    if not _MOUNTS.exists():
        return path.drive.startswith("\\\\")  # Windows resolves a mapped drive to its UNC path
    rows = [line.split() for line in os.fsdecode(_MOUNTS.read_bytes()).splitlines()]
    kinds = {row[1].replace("\\040", " "): row[2] for row in rows}
    return next((kinds[str(up)] for up in path.parents if str(up) in kinds), "") in _NETWORK_FILE_SYSTEMS


def existing(location: str | os.PathLike[str]) -> Path:
    """Return the real path of a database that is only to be looked at. Make and migrate nothing."""
    path = Path(location).expanduser().resolve()
    if not path.is_file():
        raise NotOurDatabase(f"{path} {'is a folder, not a database' if path.is_dir() else 'does not exist'}")
    with typed_errors(path):
        if not _inspect(path):
            raise NotOurDatabase(f"{path} is empty, and not yet an Onceward database")
    return path


def traceless_mode(path: Path) -> str:
    # Closing a writable connection would fold a stranger's leftover journal into their file, while a
    # read-only one would leave side files beside a clean file.
    return "ro" if Path(f"{path}-wal").exists() else "rw"


def _inspect(path: Path) -> int:
    size = path.stat().st_size
    with closing(connect(path, mode=traceless_mode(path))) as connection:
        if size == 1:  # SQLite takes a one-byte file for an empty one, and would overwrite it
            raise NotOurDatabase(f"{path} is not an Onceward database")
        return _format_of(connection, path)


def _format_of(connection: sqlite3.Connection, path: Path) -> int:
    [(application, version, objects)] = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchall()
    if application != schema.APPLICATION_ID and (application or version or objects):
        raise NotOurDatabase(f"{path} is a SQLite database of another program, not of Onceward")
    if version > len(schema.FORMATS):
        raise DatabaseTooNew(
            f"{path} has format {version}, newer than this release's {len(schema.FORMATS)}; upgrade Onceward"
        )
    return int(version)


def _migrate(path: Path) -> None:
    with closing(connect(path, mode="rwc")) as connection:
        if not path.stat().st_size:
            path.chmod(0o600)  # while it is empty, and before the side files copy its mode
            connection.execute(f"PRAGMA page_size={_PAGE_BYTES}")
            insist(connection, "PRAGMA auto_vacuum=INCREMENTAL")
        if insist(connection, "PRAGMA journal_mode=WAL").fetchall() != [("wal",)]:
            raise DatabaseUnwritable(f"{path} is on a file system that does not support SQLite's WAL")
        with transaction(connection):
            # Look again: another process may have been here since.
            schema.migrate(connection, _format_of(connection, path))
