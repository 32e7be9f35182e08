"""The coordinator: one open database, and the sessions in it."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

import anyio

from onceward.runtime import copies
from onceward.runtime.agent import Agent
from onceward.runtime.content import clean
from onceward.runtime.engine import Engine
from onceward.runtime.errors import BadSetting, CoordinatorClosed
from onceward.runtime.feed import Feed
from onceward.runtime.handles import CallHandle, Seal, StepHandle
from onceward.runtime.host import Host
from onceward.runtime.session import Session
from onceward.runtime.views import SessionInfo, Status, TurnResult, status_of
from onceward_eventlog.reader import Listed, Reader
from onceward_eventlog.values import Outcome
from onceward_eventlog.writer import Writer

if TYPE_CHECKING:
    from onceward_eventlog.search import Hit

_RESUMED_AT_ONCE = 100


class Coordinator:
    """Use it with `async with`. Opening runs nothing.

    Closing is a hand-off, not a stop: running tools get `grace_seconds` to finish, and open turns stay open
    for the next `resume`. Without an `agent` it can still watch, send, approve and stop. `agent` and `deps`
    are the defaults for every session.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        agent: Agent | None = None,
        *,
        deps: Any = None,
        grace_seconds: float = 5.0,
        create: bool = True,
        host: Host | None = None,
    ) -> None:
        if not isinstance(grace_seconds, int | float) or not grace_seconds >= 0:
            raise BadSetting(f"grace_seconds must be 0 or more, not {grace_seconds!r}")
        self._location, self._agent, self._deps = path, _checked(agent), deps
        self._grace_seconds, self._create, self._host = grace_seconds, create, host or Host()
        self._opened: Engine | None = None

    async def __aenter__(self) -> Self:
        if self._opened and not self._opened.closing:
            raise RuntimeError("this coordinator is open already")
        workers = self._host.workers()
        try:
            with anyio.CancelScope(shield=True):
                engine = await workers.run(
                    "open", partial(Engine, self._location, self._create, self._host, workers)
                )
        except BaseException:
            workers.close()
            raise
        self._tasks = anyio.create_task_group()
        engine.start(await self._tasks.__aenter__())
        self._opened = engine
        return self

    async def __aexit__(self, *exception: object) -> None:
        engine = self._opened
        if engine is None:
            return
        try:
            try:
                await engine.close(self._grace_seconds)
            finally:
                # The body's exception is kept from the task group, which would wrap it in a group.
                await self._tasks.__aexit__(None, None, None)
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            await engine.finish()

    @property
    def _engine(self) -> Engine:
        if self._opened is None:
            raise CoordinatorClosed("the coordinator is not open; use `async with Coordinator(...)`")
        self._opened.require_open()
        return self._opened

    @property
    def path(self) -> Path:
        return self._engine.storage.path

    def session(self, name: str, *, agent: Agent | None = None, deps: Any = None) -> Session:
        """A handle on a session, which comes into being with its first input. `deps` is never stored."""
        return Session(
            self._engine, name, _checked(agent) or self._agent, self._deps if deps is None else deps
        )

    async def sessions(
        self, *, status: Status | None = None, limit: int = 100, before: int | None = None
    ) -> list[SessionInfo]:
        """A page of sessions, the latest to change first."""
        if status is not None and status not in get_args(Status):
            raise ValueError(f"status must be one of {', '.join(get_args(Status))}, not {status!r}")
        if limit < 1:
            raise ValueError(f"limit must be at least 1, not {limit!r}")
        engine, found = self._engine, list[SessionInfo]()
        phases = () if status is None else ("owned" if status in ("running", "abandoned") else status,)
        probed: dict[str, bool] = {}
        while True:
            rows = await engine.storage.read(_listing, phases, before, limit)
            for row in rows:
                info = _info(row, engine.liveness(row.name, probed))
                if status in (None, info.status):
                    found.append(info)
            if len(found) >= limit or len(rows) < limit:
                return found[:limit]
            before = rows[-1].position

    async def resume_all(self, session: Callable[[str], Session] | None = None) -> list[TurnResult]:
        """Resume every session that is `abandoned` or `ready`, and wait for each to end or wait.

        `session` makes the handle for a name, where sessions differ in agent or deps. If one raises, the
        others still finish first.
        """
        names = [
            info.name
            for status in ("abandoned", "ready")
            for info in await self.sessions(status=status, limit=2**31)
        ]
        results: dict[str, TurnResult] = {}
        errors: list[Exception] = []
        pending = iter(names)

        async def work() -> None:
            for name in pending:
                try:
                    results[name] = await (session or self.session)(name).resume()
                except Exception as error:
                    errors.append(error)

        async with anyio.create_task_group() as tasks:
            for _ in names[:_RESUMED_AT_ONCE]:
                tasks.start_soon(work)
        if errors:
            raise errors[0]
        return [results[name] for name in dict.fromkeys(names)]

    def events(self, *, after: int = 0, follow: bool = True) -> Feed:
        """The feed over all sessions. Its cursor is each stored record's `position`."""
        return Feed(self._engine, None, after, follow)

    async def position(self) -> int:
        """The cursor from which `events` gives only what is new."""
        return await self._engine.storage.read(Reader.position)

    # The three operations with the default agent and deps. A Session has them too.

    async def run_model_call(self, session: str, step: int | None = None) -> StepHandle | None:
        return await self.session(session).run_model_call(step)

    async def run_tool_call(self, call: CallHandle) -> Outcome | None:
        return await self.session(call.session).run_tool_call(call)

    async def seal_step(self, step: StepHandle) -> Seal:
        return await self.session(step.session).seal_step(step)

    # Upkeep

    async def search(self, text: str, *, session: str | None = None, limit: int = 20) -> list["Hit"]:
        """The messages that hold every word of `text`, the best first."""
        from onceward_eventlog import search

        find = partial(search.find, text=clean(text), session=session, limit=limit)
        return await self._engine.storage.apart(Writer, find)

    async def backup(self, path: str | os.PathLike[str]) -> None:
        """Copy the database to a new file, while turns go on."""
        from onceward_eventlog import upkeep

        await self._engine.workers.run("upkeep", partial(upkeep.backup, self.path, Path(path)))

    async def import_session(self, path: str | os.PathLike[str], *, name: str | None = None) -> Session:
        """Add an exported session, whole or not at all. Nothing runs."""
        return self.session(await copies.import_(self._engine, path, name))


def _checked(agent: Agent | None) -> Agent | None:
    if agent is not None and not isinstance(agent, Agent):
        raise TypeError(f"agent must be an onceward.Agent, not {agent!r}")
    return agent


def _listing(reader: Reader, phases: tuple[str, ...], before: int | None, limit: int) -> list[Listed]:
    return reader.sessions(phases=phases, before=before, limit=limit)


def _info(row: Listed, alive: Callable[[str], bool]) -> SessionInfo:
    summary = row.summary
    status = status_of(summary, alive)
    return SessionInfo(
        row.name,
        status,
        summary.title,
        summary.turns,
        row.events,
        summary.unknown,
        row.updated_ms,
        row.position,
    )
