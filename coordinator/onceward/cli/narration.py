"""Showing turns as they happen: answers on stdout, and all else on stderr."""

from collections.abc import Awaitable
from typing import TypeVar

import anyio

from onceward import Record, Session, TurnResult, View
from onceward.cli.invocation import Invocation
from onceward.cli.terminal import Part, status
from onceward.cli.text import one_line, tokens
from onceward_eventlog import events as e

T = TypeVar("T")
_PREVIEW_CHARS = 120


class Narrator:
    """At a terminal, replies stream. A pipe gets each turn's answer alone, once the turn has ended."""

    def __init__(self, cli: Invocation, session: Session, view: View, *, quiet_success: bool) -> None:
        self._cli, self._session, self._cursor = cli, session, view.cursor
        self._quiet_success = quiet_success
        self._names = {call.call_id: call.name for call in (*view.calls, *view.unknown)}
        self._streamed = ""  # of the reply under way
        self._last_reply = ""
        self._mid_line = False
        self._told_turns: set[int] = set()

    async def during(self, work: Awaitable[T]) -> T:
        if self._cli.as_json:
            return await work
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._follow, True)
            value = await work
            tasks.cancel_scope.cancel()
        await self._follow(False)
        self._end_line()
        return value

    def ended(self, end: TurnResult | e.TurnEnded) -> None:
        if self._cli.as_json or end.status == "waiting" or end.turn in self._told_turns:
            return
        self._told_turns.add(end.turn)
        self._end_line()
        if end.text != self._last_reply:
            self._cli.out.block(end.text)
        self._last_reply = ""
        if end.status != "completed" or not self._quiet_success:
            cause = f": {end.error or end.bound}" if end.error or end.bound else ""
            facts = f" (session {self._session.name}, turn {end.turn}, {tokens(end.usage)})"
            self._aside(status(end.status), cause, (facts, "dim"))

    async def _follow(self, follow: bool) -> None:
        async for record in self._session.events(after=self._cursor, follow=follow):
            self._cursor = record.seq or self._cursor
            self._tell(record)

    def _tell(self, record: Record) -> None:
        match event := record.event:
            case e.ModelDelta(reasoning=False) if event.offset == len(self._streamed):
                self._stream(event.text)
            case e.ModelReplied() if self._cli.out.is_terminal:
                self._stream(event.text.removeprefix(self._streamed))
                self._streamed, self._last_reply = "", event.text
                self._end_line()
            case e.ModelFailed():
                self._streamed = ""
                if event.retry_at_ms is not None:
                    self._aside(("The model call failed, and will be tried again: ", "yellow"), event.error)
            case e.HistoryCompacted():
                self._streamed = ""
                self._aside((f"Summarised {event.messages} earlier messages.", "dim"))
            case e.StepClaimed() if event.recovery or event.takeover:
                why = "died" if event.recovery else "may be alive"
                self._aside((f"Took over step {event.step} from a process that {why}.", "dim"))
            case e.ToolCalled():
                self._names[event.call] = event.name
                arguments = one_line(event.arguments, _PREVIEW_CHARS)
                self._aside(("→ ", "cyan"), (event.name, "bold"), " ", (arguments, "dim"))
            case e.ToolProgress():
                self._of_call(event.call, "…", event.text)
            case e.ToolFailed():
                self._of_call(event.call, ("will be tried again", "yellow"), event.error)
            case e.ToolSettled() | e.ToolResolved():
                self._of_call(event.call, status(event.outcome), event.text)
            case e.TurnEnded():
                self.ended(event)

    def _of_call(self, call_id: str, state: Part, text: str) -> None:
        if name := self._names.get(call_id):  # a command's result is its turn's text
            self._aside("  ", name, " ", state, " ", (one_line(text, _PREVIEW_CHARS), "dim"))

    def _stream(self, text: str) -> None:
        if text and self._cli.out.is_terminal:
            self._cli.out.write(text)
            self._streamed += text
            self._mid_line = not text.endswith("\n")

    def _aside(self, *words: Part) -> None:
        self._end_line()
        self._cli.note(*words)

    def _end_line(self) -> None:
        if self._mid_line:
            self._cli.out.write("\n")
            self._mid_line = False
