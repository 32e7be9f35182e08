"""Whole sessions coming and going: fork, export, import and delete. None of them runs anything."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from onceward.core import controls
from onceward.core.draft import Draft, Rule, World
from onceward.core.state import ImpossibleEvent, State, summarise
from onceward.runtime import loading, workspace
from onceward.runtime.content import MAX_NAME_CHARS, checked_text
from onceward.runtime.engine import Engine
from onceward.runtime.errors import NotFound, SessionBusy
from onceward.runtime.views import status_of
from onceward_eventlog import events as e
from onceward_eventlog.errors import BadExport, SessionExists
from onceward_eventlog.reader import Listed, Reader
from onceward_eventlog.writer import Append, Refused, Writer

if TYPE_CHECKING:
    from onceward_eventlog.jsonl import Copy


def blobs_of(event: e.Event) -> list[str]:
    digests = [image.digest for image in getattr(event, "images", ())]
    return [*digests, blob] if (blob := getattr(event, "blob", None)) else digests


async def fork(engine: Engine, parent: str, name: str, step: int | None) -> None:
    copy = await engine.storage.apart(Reader, partial(_sealed_part, session=parent, step=step))
    await _adopt(engine, copy, name, keep_pending=False)


def _sealed_part(reader: Reader, session: str, step: int | None) -> "Copy":
    from onceward_eventlog.jsonl import Copy

    copy = Copy(session, [], [], {})
    with reader.snapshot():
        _require_session(reader, session)
        cut, sealed, in_step = 0, 0, False
        while records := reader.records(session, len(copy.events)):
            for record in records:
                event = record.event
                copy.events.append(event)
                copy.times_ms.append(record.at_ms)
                # What leads up to a claim belongs to the step that it claims.
                in_step |= isinstance(event, e.TurnStarted | e.InputDelivered | e.StepClaimed)
                if isinstance(event, e.StepEnded | e.TurnEnded):
                    in_step, sealed = False, getattr(event, "step", sealed)
                if not in_step and (step is None or sealed == step):
                    cut = len(copy.events)
        if step is not None and not 0 < step <= sealed:
            raise NotFound(f"session {session!r} has no sealed step {step}; it has {sealed}")
        del copy.events[cut:], copy.times_ms[cut:]
        for digest in {digest for event in copy.events for digest in blobs_of(event)}:
            copy.blobs[digest] = reader.blob(session, digest)
    return copy


async def export(engine: Engine, session: str, path: str | os.PathLike[str]) -> None:
    from onceward_eventlog import jsonl

    def write(reader: Reader) -> None:
        with reader.snapshot():
            _require_session(reader, session)
            jsonl.write(reader, session, Path(path))

    await engine.storage.apart(Reader, write)


def _require_session(reader: Reader, session: str) -> None:
    """Ask within the snapshot that is copied, as another process may delete the session at any moment."""
    if not reader.stream(session):
        raise NotFound(f"there is no session {session!r}")


async def import_(engine: Engine, path: str | os.PathLike[str], name: str | None) -> str:
    from onceward_eventlog import jsonl

    copy = await engine.workers.run("upkeep", partial(jsonl.read, Path(path)))
    name = checked_text(copy.session if name is None else name, "a session's name", MAX_NAME_CHARS)
    try:
        await _adopt(engine, copy, name, keep_pending=True)
    except ImpossibleEvent as error:
        raise BadExport(f"{path} is not a valid session: {error}") from error
    return name


async def _adopt(engine: Engine, copy: "Copy", name: str, *, keep_pending: bool) -> None:
    """Store a copy as a new session, in one commit."""
    key = engine.host.random_hex(32)
    parent_key, append = await engine.workers.run("upkeep", partial(_detached, copy, name, key, keep_pending))
    taken = SessionExists(f"there is a session {name!r} already; give the new one another name")
    if await engine.storage.read(Reader.stream, name):
        raise taken
    await workspace.share(engine, parent_key, key)
    # Not in the sessions' shared commit: this one is large, and its caller may be cancelled.
    [answer] = await engine.storage.apart(Writer, lambda writer: writer.append([append]))
    if isinstance(answer, Refused):
        await workspace.forget(engine, [key])
        raise ImpossibleEvent("an event id occurs twice") if answer.reason == "duplicate" else taken
    engine.feeds.wake(name)


def _detached(copy: "Copy", name: str, key: str, keep_pending: bool) -> tuple[str, Append]:
    draft = Draft(State(), World("", None, lambda call: Rule(), lambda owner: False, (), (), 0, False))
    for event in copy.events:
        draft.add(event)
        if missing := [digest for digest in blobs_of(event) if digest not in copy.blobs]:
            raise ImpossibleEvent(f"event {draft.state.seq} names the blob {missing[0]}, which is missing")
    parent_key = draft.state.key
    controls.detach(draft, key, copy.session, keep_pending=keep_pending)
    checkpoint = loading.save(draft.state) if loading.checkpoint_due(draft.state, 0) else None
    summary = summarise(draft.state)
    return parent_key, Append(name, 0, 0, draft.events, None, copy.blobs, summary, checkpoint, copy.times_ms)


async def delete(engine: Engine, session: str) -> bool:
    """Return False if the session moved on meanwhile. Nothing is replayed, so a damaged one can go too."""
    from onceward_eventlog import upkeep

    head = await engine.storage.read(_head, session)
    if head:
        stream, listed, key = head
        if status_of(listed.summary, engine.liveness(session)) == "running":
            raise SessionBusy(f"session {session!r} is running; stop it first")
        remove = partial(upkeep.delete, stream=stream, seq=listed.events, key=key)
        if not await engine.storage.apart(Writer, remove):
            return False
        engine.feeds.wake(session)
    if engine.snapshots.exists():  # of every deleted session, as a crash may have cut a deletion short
        await workspace.forget(engine, await engine.storage.apart(Reader, upkeep.deleted_keys))
    if not head:
        raise NotFound(f"there is no session {session!r}")
    return True


def _head(reader: Reader, session: str) -> tuple[int, Listed, str] | None:
    with reader.snapshot():
        for listed in reader.sessions(name=session):
            births = reader.of_types(session, e.SessionCreated.type, e.SessionForked.type)
            return reader.stream(session), listed, getattr(births[-1].event, "key", "")
    return None
