"""Full-text search. The index is brought up to date by each search, so appends never pay for it."""

import sqlite3

from msgspec import Struct

from onceward_eventlog.errors import typed_errors
from onceward_eventlog.events import (
    CommandPrompted,
    HistoryCompacted,
    InputAdmitted,
    ModelReplied,
    ToolResolved,
    ToolSettled,
)
from onceward_eventlog.schema import wrap
from onceward_eventlog.writer import Writer

_POSITIONS_A_COMMIT = 5000  # so that other writers wait for milliseconds only
_SEARCHED = (InputAdmitted, CommandPrompted, ModelReplied, ToolSettled, ToolResolved, HistoryCompacted)
_FILL = f"""INSERT INTO search (rowid, text) SELECT * FROM (
    SELECT position, coalesce(json_extract(data, '$.text'), json_extract(data, '$.summary')) AS text FROM log
    WHERE position > ? AND position <= ? AND type IN ({",".join(repr(kind.type) for kind in _SEARCHED)})
) WHERE text != ''"""
_FIND = """SELECT session, seq, turn, type, snippet(search, 0, '', '', '…', 24) AS excerpt
    FROM search JOIN events ON position = search.rowid
    WHERE search MATCH :words AND (:session IS NULL OR session = :session) ORDER BY rank LIMIT :limit"""


class Hit(Struct, frozen=True):
    session: str
    seq: int
    turn: int
    type: str
    excerpt: str


def find(writer: Writer, text: str, session: str | None, limit: int) -> list[Hit]:
    """The best messages that hold every word of `text`, which is never read as query syntax."""
    words = " ".join('"{}"'.format(word.replace('"', '""')) for word in text.replace("\0", " ").split())
    if not words:
        return []
    _index(writer)
    with typed_errors(writer.path):
        rows = wrap(writer.connection).query(_FIND, {"words": words, "session": session, "limit": limit})
        return [Hit(**row) for row in rows]


def _index(writer: Writer) -> None:
    with writer.transaction() as connection:
        connection.execute("CREATE VIRTUAL TABLE IF NOT EXISTS search USING fts5(text)")
        connection.execute("CREATE TABLE IF NOT EXISTS search_reach AS SELECT 0 AS position")
        [(head,)] = connection.execute("SELECT coalesce(max(position), 0) FROM log").fetchall()
    while True:
        with writer.transaction() as connection:
            [(reach,)] = connection.execute("SELECT position FROM search_reach").fetchall()
            if reach >= head:
                return
            end = min(head, reach + _POSITIONS_A_COMMIT)
            connection.execute(_FILL, (reach, end))
            connection.execute("UPDATE search_reach SET position = ?", (end,))
        writer.give_way()


def forget(connection: sqlite3.Connection, stream: int) -> None:
    if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'search'").fetchall():
        sql = "DELETE FROM search WHERE rowid IN (SELECT position FROM log WHERE stream = ?)"
        if connection.execute(sql, (stream,)).rowcount:
            connection.execute("INSERT INTO search (search) VALUES ('optimize')")  # or its words stay on disk
