"""One session as JSON Lines: a header that counts what follows, then its events, then its blobs."""

import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from onceward_eventlog import codec
from onceward_eventlog.errors import BadExport, LogError
from onceward_eventlog.events import Event
from onceward_eventlog.reader import PAGE_EVENTS, Reader
from onceward_eventlog.upkeep import new_file
from onceward_eventlog.values import digest_of

_FORMAT = 1


class _Header(Struct):
    onceward_export: int
    session: str
    events: int
    blobs: int


class _EventLine(Struct):
    seq: int
    type: str
    version: int
    at_ms: int
    data: Raw


class _BlobLine(Struct):
    blob: str
    base64: bytes


class Copy(Struct, frozen=True):
    """A session's content, apart from any database."""

    session: str
    events: list[Event]
    times_ms: list[int]
    blobs: dict[str, bytes]


def write(reader: Reader, session: str, target: Path) -> None:
    """Call it inside `reader.snapshot()`."""
    with new_file(target) as draft, draft.open("wb") as file:
        file.writelines(msgspec.json.encode(line) + b"\n" for line in _lines(reader, session))
        file.flush()
        os.fsync(file.fileno())  # its owner may delete the session next


def _lines(reader: Reader, session: str) -> Iterator[Struct]:
    stream = reader.stream(session)
    [(count,)] = reader.query("SELECT count(*) FROM log WHERE stream = ?", stream)
    digests = reader.query("SELECT digest FROM blobs WHERE stream = ?", stream)
    yield _Header(_FORMAT, session, count, len(digests))
    sql = "SELECT seq, type, version, at_ms, data FROM log WHERE stream = ? AND seq > ? ORDER BY seq LIMIT ?"
    for after in range(0, count, PAGE_EVENTS):
        for seq, tag, version, at_ms, data in reader.query(sql, stream, after, PAGE_EVENTS):
            yield _EventLine(seq, tag, version, at_ms, Raw(data))
    for (digest,) in digests:
        yield _BlobLine(digest, reader.blob(session, digest))


def read(source: Path) -> Copy:
    number = 0
    try:
        with source.open(encoding="utf-8-sig") as file:
            lines = ((at, line) for at, line in enumerate(file, 1) if line.strip())
            number, line = next(lines, (1, ""))
            header = msgspec.json.decode(line, type=_Header)
            if header.onceward_export > _FORMAT:
                raise ValueError("it is from a newer release; upgrade Onceward")
            copy = Copy(header.session, [], [], {})
            for number, line in lines:  # noqa: B007  (the handler below names the line)
                if len(copy.events) < header.events:
                    _add_event(copy, msgspec.json.decode(line, type=_EventLine))
                else:
                    _add_blob(copy, msgspec.json.decode(line, type=_BlobLine))
    except UnicodeDecodeError as error:
        raise BadExport(f"{source} is not UTF-8 text ({error.reason}); save it as UTF-8") from error
    except (ValueError, RecursionError, LogError) as error:
        raise BadExport(f"{source}, line {number}, is not part of an Onceward export: {error}") from error
    if (len(copy.events), len(copy.blobs)) != (header.events, header.blobs):
        raise BadExport(
            f"{source} is not whole: it has {len(copy.events)} of {header.events} events "
            f"and {len(copy.blobs)} of {header.blobs} blobs"
        )
    return copy


def _add_event(copy: Copy, line: _EventLine) -> None:
    if line.seq != len(copy.events) + 1:
        raise ValueError(f"event {len(copy.events) + 1} should come next, not {line.seq}")
    copy.events.append(codec.decode(line.type, line.version, bytes(line.data)))
    copy.times_ms.append(line.at_ms)


def _add_blob(copy: Copy, line: _BlobLine) -> None:
    if digest_of(line.base64) != line.blob:
        raise ValueError("the blob does not match its digest")
    copy.blobs[line.blob] = line.base64
