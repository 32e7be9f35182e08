"""What every command shares: its options, its output, its database and the choice of a session."""

import functools
import inspect
import os
import shlex
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import Any

import anyio
import click

from onceward import Agent, Coordinator, Session
from onceward.cli import signals
from onceward.cli.exits import Exit, Refusal
from onceward.cli.terminal import Part, Stream
from onceward.cli.text import inert
from onceward.runtime.content import MAX_NAME_CHARS, checked_text
from onceward.runtime.views import SessionInfo, Status
from onceward_eventlog.reader import Reader

DEFAULT_DB = "onceward.db"
EVERY = 2**31  # as a limit
_ASKERS = """SELECT DISTINCT session FROM events
    WHERE type IN ('Tool.Called', 'Command.Called') AND json_extract(data, '$.call') = ?"""


class Invocation:
    def __init__(self, db: str, session: str | None, as_json: bool) -> None:
        self.db, self.named, self.as_json = db, session, as_json
        # Fixed now, as an app may change the working folder. The two that name no file are refused later.
        self.path = db if db in ("", ":memory:") else str(Path(db).expanduser().absolute())
        if session is not None:
            checked_text(session, "a session's name", MAX_NAME_CHARS)
        self.out, self.err = Stream(sys.stdout), Stream(sys.stderr)
        self.app_words = ["APP"]  # how to name the agent in a command that we suggest
        self.interactive = not as_json and self.err.is_terminal and bool(sys.stdin and sys.stdin.isatty())

    def existing_db(self) -> str:
        if not Path(self.path).exists():
            raise Refusal(
                f"there is no database {self.db}; name one with --db, or start one with `onceward run`"
            )
        return self.path

    @asynccontextmanager
    async def open(
        self, agent: Agent | None = None, deps: object = None, *, create: bool = False
    ) -> AsyncIterator[Coordinator]:
        path = self.path if create else self.existing_db()
        with ExitStack() as until_closed:
            async with Coordinator(path, agent, deps=deps, create=create) as coordinator:
                try:
                    yield coordinator
                finally:
                    if agent:
                        notice = "Giving running tools a few seconds to finish. Ctrl-C leaves at once."
                        until_closed.enter_context(signals.closing(lambda: self.note((notice, "dim"))))

    async def session(self, coordinator: Coordinator, *preferred: Sequence[Status]) -> Session:
        """The one named, or the latest in the first group of statuses that has any, or just the latest."""
        if self.named is not None:
            session = coordinator.session(self.named)
            if not (await session.view(limit=1)).cursor:
                listing = self.suggest("sessions")
                raise Refusal(f"{self.db} has no session {self.named!r}; `{listing}` lists them")
            return session
        for statuses in (*preferred, (None,)):
            if found := await having(coordinator, statuses, limit=1):
                return coordinator.session(found[0].name)
        raise Refusal(f"{self.db} has no sessions yet; start one with `onceward run`")

    async def session_of(self, coordinator: Coordinator, call_id: str) -> Session:
        if self.named is not None:
            return await self.session(coordinator)
        with closing(Reader(coordinator.path)) as reader:
            names = [name for (name,) in reader.query(_ASKERS, inert(call_id))]
        if not names:
            fix = f"`{self.suggest('show')}` gives calls' ids, and a session's name goes after --session"
            raise Refusal(f"{self.db} has no call {call_id!r}; {fix}")
        return coordinator.session(the_one(names, f"hold the call {call_id}"))

    def answer(self, value: object, *words: Part) -> None:
        """A short result, as JSON or as a line."""
        if self.as_json:
            self.out.json(value)
        else:
            self.out.line(*words)

    def note(self, *words: Part) -> None:
        """An aside for a person, which a script need not read."""
        if not self.as_json:
            self.err.line(*words)

    def suggest(self, *words: str, session: str | None = None) -> str:
        """A command to paste, on this database."""
        in_use = os.environ.get("ONCEWARD_DB") or DEFAULT_DB
        options = [*(("--session", session) if session else ()), *(("--db", self.db) * (self.db != in_use))]
        return " ".join(map(_quote, ("onceward", *words, *options)))


async def having(
    coordinator: Coordinator, statuses: Sequence[Status | None], limit: int = EVERY
) -> list[SessionInfo]:
    """The sessions with any of these statuses, the latest first."""
    found = [info for status in statuses for info in await coordinator.sessions(status=status, limit=limit)]
    return sorted(found, key=lambda info: -info.position)


def the_one(names: list[str], trait: str) -> str:
    if len(names) > 1:
        some = ", ".join(map(repr, names[:5])) + ", …" * (len(names) > 5)
        raise Refusal(f"{len(names)} sessions {trait} ({some}); choose one with --session", Exit.USAGE)
    return names[0]


def _quote(word: str) -> str:
    if sys.platform == "win32":
        return subprocess.list2cmdline([word])
    if word.isprintable():
        return shlex.quote(word)
    # What cannot be shown as it is must be spelt so that the shell reads it back.
    return "$'" + "".join(map(_escape, word)) + "'"


def _escape(char: str) -> str:
    if char.isprintable() and char not in "'\\":
        return char
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))


def command(
    name: str | None = None, *, session: str | None = "By default, the latest.", db: bool = True
) -> Callable[[Callable[..., Any]], click.Command]:
    """Make a command of a function, sync or async, that takes an `Invocation` and may return an `Exit`.

    `session` is the help for `--session`, or None where it has no meaning.
    """

    def make(function: Callable[..., Any]) -> click.Command:
        @functools.wraps(function)
        def call(as_json: bool, db: str = DEFAULT_DB, session: str | None = None, **options: Any) -> Any:
            bound = functools.partial(function, Invocation(db, session, as_json), **options)
            return anyio.run(bound) if inspect.iscoroutinefunction(function) else bound()

        made = click.command(name)(call)
        if session:
            made.params.append(click.Option(["--session", "-s"], metavar="NAME", help=session))
        if db:
            described = f"The database. By default ONCEWARD_DB, or else {DEFAULT_DB}."
            made.params.append(
                click.Option(
                    ["--db"], metavar="PATH", default=DEFAULT_DB, envvar="ONCEWARD_DB", help=described
                )
            )
        made.params.append(click.Option(["--json", "as_json"], is_flag=True, help="Print JSON."))
        return made

    return make
