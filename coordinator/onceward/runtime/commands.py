"""Slash commands."""

import functools
import inspect
import re
from collections.abc import Awaitable, Callable
from typing import Any, overload

from onceward.runtime.content import checked_text
from onceward_eventlog.events import CommandPrompted, Event
from onceward_tools import ToolContext


class CommandContext(ToolContext[Any]):
    """A tool's context, and a way to prompt the model."""

    __slots__ = ("events",)

    def __init__(self, **context: Any) -> None:
        super().__init__(**context)
        self.events: list[Event] = []  # stored together with the command's outcome, if that is `ok`

    async def prompt(self, text: str) -> None:
        """Give the model a prompt, to answer in this turn once the command has returned.

        It does not wait for the answer: a turn may park or crash, and a command never runs twice.
        """
        self.events.append(CommandPrompted(checked_text(text, "a prompt")))


CommandFunction = Callable[[CommandContext, str], Awaitable[object] | object]


class Command:
    """Runs for an input of `/name text`. What it returns is the turn's text, unless it prompts."""

    def __init__(self, function: CommandFunction, name: str | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name: str = name or getattr(function, "__name__", "")
        self.description = (inspect.getdoc(function) or "").partition("\n")[0]
        self.is_async = inspect.iscoroutinefunction(function)
        if not re.fullmatch(r"[\w-]+", self.name):
            raise ValueError(f"a command's name is letters, digits, `_` or `-`, not {self.name!r}")
        try:
            inspect.signature(function).bind(None, "")
        except TypeError:
            raise TypeError(f"command {self.name!r} must take two parameters, (ctx, text)") from None

    def __call__(self, ctx: CommandContext, text: str) -> Any:
        return self.function(ctx, text)


@overload
def command(function: CommandFunction, /, *, name: str | None = None) -> Command: ...
@overload
def command(*, name: str | None = None) -> Callable[[CommandFunction], Command]: ...
def command(function: CommandFunction | None = None, /, *, name: str | None = None) -> Any:
    """Make a slash command of a function of `(ctx, text)`. Only an async one can prompt."""
    return functools.partial(Command, name=name) if function is None else Command(function, name)
