"""Between the log and the snapshot store. An agent with no workspace never imports the store."""

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from onceward.core import steps
from onceward.core.draft import CAPTURE, Capture
from onceward.core.state import State
from onceward.runtime.agent import Agent
from onceward.runtime.change import Caller
from onceward.runtime.commands import Command, CommandContext
from onceward.runtime.content import clean
from onceward.runtime.errors import NotFound, OncewardError
from onceward.runtime.job import Fact, Job, Why
from onceward.runtime.views import TurnResult, Undone
from onceward_eventlog.events import StepEnded, WorkspaceCaptured, WorkspaceUndone
from onceward_eventlog.reader import Reader, Record
from onceward_eventlog.values import FileChange
from onceward_tools import describe

if TYPE_CHECKING:
    from onceward.runtime.engine import Engine
    from onceward.runtime.live import Live
    from onceward_tools.workspace.snapshots import Change, Snapshots


def _store(engine: "Engine", key: str) -> "Snapshots":
    return engine.host.snapshots(engine.snapshots, key)


def _theirs(changes: list[FileChange]) -> list["Change"]:
    from onceward_tools.workspace.snapshots import Change

    return [Change(change.path, change.before, change.after) for change in changes]


class CaptureJob(Job):
    def __init__(self, live: "Live", caller: Caller, capture: Capture) -> None:
        super().__init__(live, caller, CAPTURE)
        self.capture = capture

    def interrupt(self, why: Why) -> None:
        if why == "close":  # a stop waits for it, so that what the turn changed can still be undone
            super().interrupt(why)

    async def perform(self) -> Fact | None:
        with self.scope:
            event = await _capture(self.live, self.agent, self.capture.since)
            return lambda draft: steps.record_capture(draft, self.capture, event)
        return None


async def _capture(live: "Live", agent: Agent, since: str | None) -> WorkspaceCaptured:
    """A snapshot that fails is recorded as skipped. It never fails the turn."""
    engine, key, root, after = live.engine, live.state.key, agent.workspace, since is not None
    if root is None:
        return WorkspaceCaptured(after, skipped="the agent no longer has a workspace")
    try:
        taken = await engine.workers.run(
            "snapshot", lambda: _store(engine, key).take(root, engine.protected, since)
        )
    except Exception as error:
        return WorkspaceCaptured(after, skipped=clean(str(error) or describe(error)))
    changed = tuple(FileChange(*change) for change in taken.changes)
    return WorkspaceCaptured(after, taken.tree, changed, tuple(taken.left_out))


async def _scan(engine: "Engine", session: str, *tags: str) -> list[Record]:
    """It reads the whole session, so it keeps out of the reads that turns wait for."""
    return await engine.storage.apart(Reader, lambda reader: Reader.of_types(reader, session, *tags))


async def _by_turn(engine: "Engine", session: str) -> tuple[dict[int, list[StepEnded]], set[int]]:
    """The sealed steps that changed files, by turn, and the turns that are undone."""
    sealed: dict[int, list[StepEnded]] = {}
    undone_turns = set()
    for record in await _scan(engine, session, StepEnded.type, WorkspaceUndone.type):
        if isinstance(record.event, WorkspaceUndone):
            undone_turns.add(record.event.turn)
        elif isinstance(record.event, StepEnded) and record.event.changes:
            sealed.setdefault(record.turn, []).append(record.event)
    return sealed, undone_turns


async def changes(
    engine: "Engine", session: str, state: State, turn: int | None, step: int | None
) -> list[FileChange]:
    for word, number, count in (("turn", turn, state.turns), ("step", step, state.steps)):
        if number is not None and not 0 < number <= count:
            raise NotFound(f"session {session!r} has no {word} {number}; it has {count}")
    sealed, _ = await _by_turn(engine, session)
    if state.step and state.step.changes:
        sealed.setdefault(state.turns, []).append(StepEnded(state.step.number, True, 0, state.step.changes))
    if turn is None and step is None:
        turn = max(sealed, default=0)
    chosen = (end for number, ends in sealed.items() if turn in (None, number) for end in ends)
    return [change for end in chosen if step in (None, end.step) for change in end.changes]


async def diff(engine: "Engine", state: State, changed: list[FileChange]) -> str:
    return (
        await engine.workers.run("snapshot", lambda: _store(engine, state.key).patch(_theirs(changed)))
        if changed
        else ""
    )


async def _skipped(engine: "Engine", session: str) -> dict[int, str]:
    """The turns that may have changed files unrecorded, and why."""
    records = await _scan(engine, session, WorkspaceCaptured.type)
    return {
        record.turn: record.event.skipped
        for record in records
        if isinstance(record.event, WorkspaceCaptured) and record.event.skipped
    }


async def undoable(engine: "Engine", session: str) -> int:
    sealed, undone_turns = await _by_turn(engine, session)
    skipped = await _skipped(engine, session)
    turn = max((sealed.keys() | skipped.keys()) - undone_turns, default=None)
    if turn is None:
        raise NotFound(f"session {session!r} has no file changes left to undo")
    if turn not in sealed:  # passing on to an earlier turn would revert work that nobody meant
        raise NotFound(f"turn {turn} cannot be undone, as its snapshot was skipped: {skipped[turn]}")
    return turn


def undo_command(live: "Live") -> Command:
    """Undo is a built-in, idempotent command: its admission logs the intent, and recovery finishes it."""

    async def undo(ctx: CommandContext, turn: str) -> str:
        engine, root = live.engine, ctx.workspace
        changed = await changes(engine, live.name, live.state, int(turn), None)
        if root is None:
            raise OncewardError("the agent no longer has a workspace")
        revert = partial(_store(engine, live.state.key).revert, root, engine.protected, _theirs(changed))
        reverted = await engine.workers.run("snapshot", revert)
        refused = tuple((path, clean(reason)) for path, reason in reverted.refused.items())
        if why := (await _skipped(engine, live.name)).get(int(turn)):
            refused += (("*", f"whatever changed while a snapshot was skipped ({why})"),)
        ctx.events.append(WorkspaceUndone(int(turn), tuple(reverted.restored), refused))
        return f"Undid turn {turn}: {len(reverted.restored)} restored, {len(refused)} left as they are."

    return Command(undo)


async def undone(engine: "Engine", session: str, result: TurnResult) -> Undone:
    for record in await _scan(engine, session, WorkspaceUndone.type):
        if record.turn == result.turn and isinstance(event := record.event, WorkspaceUndone):
            return Undone(event.turn, list(event.restored), dict(event.refused))
    raise OncewardError(f"the undo did not finish ({result.error or result.status}); run it again")


async def share(engine: "Engine", key: str, new_key: str) -> None:
    if engine.snapshots.exists():
        with suppress(ValueError):  # an imported key that names nothing here
            await engine.workers.run("snapshot", lambda: _store(engine, key).share(new_key))


async def forget(engine: "Engine", keys: list[str]) -> None:
    if engine.snapshots.exists():
        from onceward_tools.workspace.git import SnapshotSkipped
        from onceward_tools.workspace.store import Store

        try:
            await engine.workers.run("snapshot", lambda: Store(engine.snapshots).forget(keys))
        except SnapshotSkipped as reason:
            raise OncewardError(
                f"the session is gone, but its snapshots take up space until the next deletion: {reason}"
            ) from reason
