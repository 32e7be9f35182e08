"""Call a user's function with those of a call's arguments that it names."""

import inspect
from collections.abc import Callable, Collection, Mapping
from types import CoroutineType
from typing import Any

from onceward_tools import signatures
from onceward_tools.context import ToolContext


class Hook:
    """A tool's own function, or one of its `approval`, `serial` and `reconcile` functions.

    `names` are the arguments on offer. A function that needs any other fails here, at definition.
    """

    def __init__(self, role: str, function: Callable[..., Any], names: Collection[str]) -> None:
        if not callable(function):
            raise TypeError(f"{role} must be a function, not {function!r}")
        self.is_async = signatures.is_async(function)
        self.contexts: list[str] = []
        self._role = role
        self._function = function
        self._names: list[str] = []
        self._takes_all = False
        for parameter in signatures.parameters(function):
            if parameter.kind is parameter.VAR_KEYWORD:
                self._takes_all = True
            elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise TypeError(
                    f"{role} must take its arguments by name, and cannot take {parameter.name!r} so"
                )
            elif parameter.name in names:
                self._names.append(parameter.name)
            elif signatures.is_context(parameter, function):
                self.contexts.append(parameter.name)
            elif parameter.default is parameter.empty:
                offered = ", ".join(names) or "none"
                raise TypeError(
                    f"{role} takes {parameter.name!r}, which is not an argument (there are: {offered})"
                )
        body = signatures.definition(function)
        if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
            raise TypeError(
                f"{role} cannot be a generator; return the result, and use ctx.progress() on the way"
            )

    def invoke(self, ctx: ToolContext[Any] | None, arguments: Mapping[str, Any]) -> Any:
        """Call the function. If `is_async`, the result is to be awaited."""
        given = dict(arguments) if self._takes_all else {}
        for name in self._names:
            given[name] = arguments.get(name)  # only an MCP tool's optional arguments can be missing
        for name in self.contexts:
            given[name] = ctx
        result = self._function(**given)
        if type(result) is CoroutineType and not self.is_async:
            # Nobody would await it, and work that never began would be recorded as done.
            result.close()
            raise TypeError(f"{self._role} returned a coroutine; it and its decorators must be `async def`")
        return result
