"""Backing up the file, and deleting a session from it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from onceward_eventlog import search
from onceward_eventlog.database import connect
from onceward_eventlog.errors import typed_errors
from onceward_eventlog.reader import Reader
from onceward_eventlog.writer import Writer

TOMBSTONE = "Session.Deleted"
_PAGES_A_COMMIT = 1000


@contextmanager
def new_file(target: Path) -> Iterator[Path]:
    """Give a private path to fill, which becomes `target` only once it is whole. Never overwrite."""
    if target.exists():
        raise FileExistsError(f"{target} exists already; pick another name, or remove it first")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{target} cannot be written, as the folder {target.parent} does not exist")
    descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    os.close(descriptor)
    draft = Path(name).resolve()
    try:
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def backup(path: Path, target: Path) -> None:
    """Copy one moment of a live database, without holding up its writers."""
    with (
        new_file(target) as draft,
        typed_errors(target),
        closing(connect(path)) as source,
        closing(connect(draft)) as copy,
    ):
        source.backup(copy)


def delete(writer: Writer, stream: int, seq: int, key: str) -> bool:
    """Remove a session and give its pages back to the disk, unless it has moved on from `seq`."""
    with writer.transaction() as connection:
        if connection.execute("SELECT max(seq) FROM log WHERE stream = ?", (stream,)).fetchall() != [(seq,)]:
            return False
        connection.execute("DELETE FROM sessions WHERE id = ?", (stream,))
        search.forget(connection, stream)
        # A last row keeps positions from being used again, wakes the session's followers, and names the
        # key under which things outside the file may be left to free.
        connection.execute(
            "INSERT INTO log VALUES (NULL, ?, ?, 0, 0, 0, NULL, ?, 1, json_object('key', ?))",
            (stream, seq + 1, TOMBSTONE, key),
        )
        connection.execute("DELETE FROM log WHERE stream = ? AND seq <= ?", (stream, seq))
        connection.execute("DELETE FROM blobs WHERE stream = ?", (stream,))
        connection.execute("DELETE FROM checkpoints WHERE stream = ?", (stream,))
    _vacuum(writer)
    return True


def deleted_keys(reader: Reader) -> list[str]:
    """Streams are numbered without gaps, so this looks up the missing numbers and scans no events."""
    sql = """WITH RECURSIVE numbers(id) AS (
                 SELECT max(stream) FROM log UNION ALL SELECT id - 1 FROM numbers WHERE id > 1
             )
             SELECT json_extract(data, '$.key') FROM log WHERE type = ?
             AND stream IN (SELECT id FROM numbers WHERE id NOT IN (SELECT id FROM sessions))"""
    return [key for (key,) in reader.query(sql, TOMBSTONE) if key]


def _vacuum(writer: Writer) -> None:
    with writer.transaction() as connection:
        [(free,)] = connection.execute("PRAGMA freelist_count").fetchall()
    for left in range(free, 0, -_PAGES_A_COMMIT):
        writer.give_way()
        with writer.transaction() as connection:
            # The sqlite3 module steps this pragma only once, and each step frees one page.
            for _ in range(min(left, _PAGES_A_COMMIT)):
                connection.execute("PRAGMA incremental_vacuum(1)").fetchall()
    writer.checkpoint(shrink=True)
