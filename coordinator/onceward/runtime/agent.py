"""An agent: a model, its instructions, tools and commands, and the policy that governs them."""

import json
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from attrs import field, frozen

from onceward.core.draft import Policy, Rule
from onceward.core.history import CHARS_A_TOKEN
from onceward.core.state import Call
from onceward.core.steps import UNDO
from onceward.models.protocol import Model
from onceward.runtime.budget import Budget
from onceward.runtime.commands import Command
from onceward.runtime.content import SHOWN_RESULT_CHARS, checked_text, clean
from onceward.runtime.errors import BadSetting
from onceward_eventlog.events import SessionConfigured
from onceward_eventlog.values import ToolSpec
from onceward_tools import InvalidArguments, Retry, Shape, Tool

_Named = TypeVar("_Named", Tool[Any, Any], Command)
_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


def _tools(tools: Iterable[Tool[Any, Any]]) -> tuple[Tool[Any, Any], ...]:
    return (tools,) if isinstance(tools, Tool) else tuple(tools)


def _commands(commands: Iterable[Command]) -> tuple[Command, ...]:
    return (commands,) if isinstance(commands, Command) else tuple(commands)


def _folder(path: str | os.PathLike[str] | None) -> Path | None:
    return None if path is None else Path(path).expanduser().resolve()


@frozen(eq=False)
class Agent:
    """Holds no state, so one agent can serve any number of sessions. `attrs.evolve` makes a variant."""

    model: Model
    instructions: str = field(default="", kw_only=True)
    tools: tuple[Tool[Any, Any], ...] = field(default=(), kw_only=True, converter=_tools)
    commands: tuple[Command, ...] = field(default=(), kw_only=True, converter=_commands)
    budget: Budget = field(default=Budget(), kw_only=True)
    output_type: Any = field(default=None, kw_only=True)
    context_window: int | None = field(default=None, kw_only=True)
    workspace: Path | None = field(default=None, kw_only=True, converter=_folder)
    serial_tools: bool = field(default=False, kw_only=True)
    max_concurrent_calls: int = field(default=64, kw_only=True)
    shown_result_chars: int = field(default=SHOWN_RESULT_CHARS, kw_only=True)
    model_retry: Retry = field(default=Retry(attempts=5), kw_only=True)
    model_idle_seconds: float = field(default=300.0, kw_only=True)

    policy: Policy = field(init=False, repr=False)
    tools_by_name: dict[str, Tool[Any, Any]] = field(init=False, repr=False)
    commands_by_name: dict[str, Command] = field(init=False, repr=False)
    preamble_tokens: int = field(init=False, repr=False)  # estimated, for instructions and tools
    _output: Shape[Any] | None = field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        self._check()
        instructions = checked_text(self.instructions, "instructions", blank=True)
        output = None if self.output_type is None else Shape(self.output_type)
        if output:
            instructions += (
                "\n\nGive your final answer as one JSON value, and nothing else, of this schema:\n"
            )
            instructions = (instructions + json.dumps(output.schema)).lstrip()
        derive = object.__setattr__
        derive(self, "_output", output)
        derive(self, "tools_by_name", _by_name(self.tools, Tool, "tool"))
        derive(self, "commands_by_name", _by_name(self.commands, Command, "command"))
        specs = tuple(ToolSpec(t.name, clean(t.description), t.schema) for t in self.tools_by_name.values())
        policy = Policy(
            SessionConfigured(clean(self.model.name), instructions, specs),
            self.budget.bounds(),
            frozenset(self.commands_by_name),
            self.model_retry,
            self.max_concurrent_calls,
            self.context_window,
            self._output_problem if output else None,
        )
        derive(self, "policy", policy)
        derive(
            self, "preamble_tokens", (len(instructions) + len(msgspec.json.encode(specs))) // CHARS_A_TOKEN
        )

    def _check(self) -> None:
        if not hasattr(self.model, "respond") or not isinstance(getattr(self.model, "name", None), str):
            raise TypeError(f"model must be a Model, such as OpenAIChat('gpt-5-mini'), not {self.model!r}")
        for name, kind in (("budget", Budget), ("model_retry", Retry)):
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} must be a {kind.__name__}, not {getattr(self, name)!r}")
        for name, least in (("context_window", 1), ("max_concurrent_calls", 1), ("shown_result_chars", 100)):
            value = getattr(self, name)
            if not (type(value) is int and value >= least) and (name, value) != ("context_window", None):
                raise BadSetting(f"{name} must be a whole number of at least {least}, not {value!r}")
        if (
            not isinstance(self.model_idle_seconds, int | float)
            or not 0 < self.model_idle_seconds <= math.inf
        ):
            raise BadSetting(f"model_idle_seconds must be a positive number, not {self.model_idle_seconds!r}")
        if self.workspace and not self.workspace.is_dir():
            raise BadSetting(f"the workspace {self.workspace} is not a folder")

    def parse_output(self, text: str) -> Any:
        """A final answer as `output_type`, or None if there is none. Raises `InvalidArguments`."""
        fenced = _FENCE.fullmatch(text.strip())
        return self._output.parse(fenced[1] if fenced else text) if self._output else None

    def _output_problem(self, text: str) -> str | None:
        try:
            self.parse_output(text)
        except InvalidArguments as problem:
            return clean(str(problem))
        return None

    def rule(self, call: Call) -> Rule:
        """Check a call's raw arguments, and ask its tool how the call is to be handled."""
        if call.is_command:
            known = call.name in self.commands_by_name or (call.name == UNDO and self.workspace)
            return Rule(None if known else "This agent has no such command.", idempotent=call.name == UNDO)
        tool = self.tools_by_name.get(call.name)
        if tool is None:
            names = ", ".join(self.tools_by_name) or "none"
            return Rule(f"There is no tool named {call.name[:100]!r}. The tools are: {names}.")
        try:
            arguments = tool.check(call.arguments)
        except InvalidArguments as problem:
            return Rule(clean(str(problem)))
        return Rule(
            None,
            arguments,
            tool.needs_approval(arguments),
            "" if self.serial_tools else tool.resource(arguments),
            tool.idempotent,
            tool.reconcile is not None,
            self.workspace is not None and not tool.read_only,
            tool.retry,
        )


def _by_name(items: Iterable[_Named], kind: type, word: str) -> dict[str, _Named]:
    named: dict[str, _Named] = {}
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(f"{item!r} is not a {word}; decorate it with @{word}")
        if named.setdefault(item.name, item) is not item:
            raise BadSetting(f"two {word}s are named {item.name!r}")
    return named
