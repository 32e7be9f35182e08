"""The file format, as sqlite-utils migrations. `log` and `blobs` are the truth; the rest is derived."""

import sqlite3
from collections.abc import Callable, Iterable
from itertools import chain
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sqlite_utils import Database

APPLICATION_ID = int.from_bytes(b"Once")

# Plain DDL, because sqlite-utils silently drops STRICT when its probe meets a lock.
_FORMAT_1 = (
    """CREATE TABLE sessions (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        name TEXT NOT NULL UNIQUE,
        position INTEGER NOT NULL DEFAULT 0,
        phase TEXT NOT NULL DEFAULT 'idle',
        owner TEXT,
        turns INTEGER NOT NULL DEFAULT 0,
        unknown INTEGER NOT NULL DEFAULT 0,
        title TEXT NOT NULL DEFAULT ''
    )""",
    "CREATE INDEX sessions_by_position ON sessions (position)",
    """CREATE TABLE log (
        position INTEGER PRIMARY KEY,
        stream INTEGER NOT NULL,
        seq INTEGER NOT NULL,
        turn INTEGER NOT NULL,
        token INTEGER NOT NULL,
        at_ms INTEGER NOT NULL,
        id TEXT,
        type TEXT NOT NULL,
        version INTEGER NOT NULL,
        data TEXT NOT NULL
    )""",
    "CREATE UNIQUE INDEX log_by_seq ON log (stream, seq)",
    "CREATE UNIQUE INDEX log_by_id ON log (stream, id) WHERE id IS NOT NULL",
    """CREATE TABLE blobs (
        stream INTEGER NOT NULL, digest TEXT NOT NULL, content BLOB NOT NULL, UNIQUE (stream, digest)
    )""",
    "CREATE TABLE checkpoints (stream INTEGER PRIMARY KEY, seq INTEGER NOT NULL, state BLOB NOT NULL)",
    """CREATE VIEW events AS
        SELECT name AS session, seq, type, data, turn, token, at_ms, version,
               log.id AS id, log.position AS position
        FROM log JOIN sessions ON sessions.id = log.stream""",
    *(
        statement
        for table in ("log", "blobs")
        for statement in (
            f"""CREATE TRIGGER {table}_never_changes BEFORE UPDATE ON {table}
            BEGIN SELECT RAISE(ABORT, 'the log is append-only'); END""",
            f"""CREATE TRIGGER {table}_leaves_with_its_session BEFORE DELETE ON {table}
            WHEN EXISTS (SELECT 1 FROM sessions WHERE id = OLD.stream)
            BEGIN SELECT RAISE(ABORT, 'the log is append-only'); END""",
        )
    ),
)
FORMATS = (_FORMAT_1,)


def wrap(connection: sqlite3.Connection) -> "Database":
    """sqlite-utils over our own connection, so that it loads no plugin and no second SQLite."""
    from sqlite_utils import Database

    return Database(connection, execute_plugins=False, recursive_triggers=False)


def migrate(connection: sqlite3.Connection, version: int) -> None:
    """Bring the file up to date. The caller's BEGIN IMMEDIATE makes that atomic, and safe in a race."""
    if version == 0:  # a new file has nothing to migrate, and sqlite-utils is slow to import
        _migration(chain(*FORMATS))(connection)
    elif version < len(FORMATS):
        from sqlite_utils import Migrations

        migrations = Migrations("onceward")
        for number, statements in enumerate(FORMATS[version:], version + 1):
            migrations(name=f"format_{number}")(_migration(statements))
        migrations.apply(wrap(connection))
    connection.execute(f"PRAGMA application_id={APPLICATION_ID}")
    connection.execute(f"PRAGMA user_version={len(FORMATS)}")


def _migration(statements: Iterable[str]) -> Callable[["Database | sqlite3.Connection"], None]:
    def apply(database: "Database | sqlite3.Connection") -> None:
        for statement in statements:
            database.execute(statement)

    return apply
