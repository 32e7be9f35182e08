"""From APP, `--model`, `--deps` and the environment to an agent."""

import functools
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs
import click

from onceward import Agent, Budget, Coordinator
from onceward.cli.exits import Exit, Refusal
from onceward.cli.invocation import Invocation
from onceward.cli.terminal import reserve_stdout
from onceward.models import model_from_name
from onceward_tools import describe

_OPTIONS = {
    "model": ("PROVIDER:NAME", "The model, such as openai:gpt-5-mini. With it, APP is optional."),
    "base_url": ("URL", "Where --model is served."),
    "instructions": ("TEXT", "Instructions, in place of the agent's."),
    "deps": ("FILE.py:NAME", "What tools get as ctx.deps."),
}


@attrs.frozen
class App:
    spec: str | None = None
    model: str | None = None
    base_url: str | None = None
    instructions: str | None = None
    deps: str | None = None

    @property
    def given(self) -> bool:
        return any(value is not None for value in attrs.astuple(self))

    @asynccontextmanager
    async def load(self, cli: Invocation) -> AsyncIterator[tuple[Agent, object]]:
        """The agent, with its own budget, and the deps."""
        if self.spec is None and self.model is None:
            raise Refusal("name an agent, as in app.py:agent, or give --model PROVIDER:NAME", Exit.USAGE)
        if self.base_url and not self.model:
            raise Refusal("--base-url says where --model is served; give --model too", Exit.USAGE)
        changes: dict[str, Any] = {} if self.instructions is None else {"instructions": self.instructions}
        if self.model is not None:
            changes["model"] = model_from_name(self.model, self.base_url)
        cli.out, cli.app_words = reserve_stdout(), self._words()
        async with AsyncExitStack() as stack:
            agent = Agent(changes["model"]) if self.spec is None else await _obtain(self.spec, "agent", stack)
            if not isinstance(agent, Agent):
                raise Refusal(f"{self.spec} is a {type(agent).__name__}, not an onceward.Agent", Exit.USAGE)
            yield (
                attrs.evolve(agent, **changes),
                await _obtain(self.deps, "deps", stack) if self.deps else None,
            )

    @asynccontextmanager
    async def load_with_budget(self, cli: Invocation) -> AsyncIterator[tuple[Agent, object]]:
        """The same, with each bound that the environment sets in place of the agent's."""
        bounds = attrs.asdict(Budget.from_env(), filter=lambda _, value: value is not None)
        async with self.load(cli) as (agent, deps):
            yield attrs.evolve(agent, budget=attrs.evolve(agent.budget, **bounds)), deps

    @asynccontextmanager
    async def open(self, cli: Invocation, *, create: bool = False) -> AsyncIterator[Coordinator]:
        async with self.load_with_budget(cli) as loaded, cli.open(*loaded, create=create) as coordinator:
            yield coordinator

    def _words(self) -> list[str]:
        words = [self.spec] if self.spec else []
        for name in _OPTIONS:
            if (value := getattr(self, name)) is not None:
                may_hold_a_key = name == "base_url" and ("@" in value or "?" in value)
                words += [_flag(name), "URL" if may_hold_a_key else value]
        return words


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def app_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options that shape an agent. The command gets them, with its own `spec`, as one `app`."""

    @functools.wraps(function)
    async def gathered(cli: Invocation, spec: str | None, **options: Any) -> Any:
        app = App(spec, **{name: options.pop(name) for name in _OPTIONS})
        return await function(cli, app=app, **options)

    decorated: Callable[..., Any] = gathered
    for name, (metavar, described) in reversed(_OPTIONS.items()):
        decorated = click.option(_flag(name), metavar=metavar, help=described)(decorated)
    return decorated


app_argument = click.argument("spec", metavar="[APP]", required=False)


async def _obtain(spec: str, default_name: str, stack: AsyncExitStack) -> object:
    """What `spec` names. A function is called, and a context manager that it returns is entered."""
    source, _, name = spec.rpartition(":")
    if not source or spec.endswith(".py"):
        source, name = spec, default_name
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise Refusal(f"there is no file {source}; give FILE.py:NAME or MODULE:NAME", Exit.USAGE)
    if not is_file and not all(part.isidentifier() for part in source.split(".")):
        raise Refusal(f"{spec!r} is not FILE.py:NAME or MODULE:NAME, such as app.py:agent", Exit.USAGE)
    with _their_code(source):
        module = _import_file(Path(source).resolve()) if is_file else _import_module(source)
    if not hasattr(module, name):
        agents = [key for key, value in vars(module).items() if isinstance(value, Agent)]
        fix = f"; try {source}:{agents[0]}" if agents and default_name == "agent" else ""
        raise Refusal(f"{source} defines no {name!r}{fix}", Exit.USAGE)
    value = getattr(module, name)
    if not inspect.isroutine(value):
        return value
    with _their_code(spec):
        value = value()
        if inspect.isawaitable(value):
            return await value
        if isinstance(value, AbstractAsyncContextManager):
            return await stack.enter_async_context(value)
        return stack.enter_context(value) if isinstance(value, AbstractContextManager) else value


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))  # as `python FILE` does, so that it can import its siblings
    # Under its own name, a sibling that imports it gets the same module. But it must not displace another.
    name = path.stem
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    found = importlib.util.spec_from_file_location(name, path)
    if found is None or found.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


@contextmanager
def _their_code(what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if frame.filename.startswith(sys.path[0] + os.sep)]
        place = f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else ""
        raise Refusal(f"{what} did not load: {describe(error)}{place}", Exit.USAGE) from error
