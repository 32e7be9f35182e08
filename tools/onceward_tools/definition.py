"""`@tool`, and the `Tool` that it makes."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

from onceward_tools import signatures
from onceward_tools.context import ToolContext
from onceward_tools.errors import InvalidArguments
from onceward_tools.hooks import Hook
from onceward_tools.policy import Retry, check_flag, check_seconds
from onceward_tools.shape import Parameters
from onceward_tools.signatures import EMPTY, Field

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # what every provider accepts


class Arguments(Protocol):
    @property
    def schema(self) -> dict[str, Any]: ...

    def parse(self, text: str) -> dict[str, Any]: ...


class Options(TypedDict, total=False):
    name: str | None
    description: str | None
    approval: bool | Callable[..., object]
    timeout: float | None
    idempotent: bool
    retry: int | Retry | None
    serial: bool | Callable[..., object]
    reconcile: Callable[..., object] | None
    read_only: bool


class Tool(Generic[P, R]):
    """A function that a model may call, with its schema and policy. Make one with `tool`.

    Calling it calls the function, with no checks and no policy. `stoppable` says whether cancelling
    what `invoke` returned really ends the work.
    """

    def __init__(
        self,
        function: Callable[P, R],
        arguments: Arguments,
        *,
        name: str,
        description: str,
        approval: bool | Callable[..., object] = False,
        timeout: float | None = None,
        idempotent: bool = False,
        retry: int | Retry | None = None,
        serial: bool | Callable[..., object] = False,
        reconcile: Callable[..., object] | None = None,
        read_only: bool = False,
        remote: bool = False,
    ) -> None:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError("a name is 1 to 64 ASCII letters, digits, `_` or `-`; give one with name=")
        if not isinstance(description, str):
            raise TypeError(f"description must be a string, not {description!r}")
        check_flag("idempotent", idempotent)
        check_flag("read_only", read_only)
        if timeout is not None:
            check_seconds("timeout", timeout)
        if retry is not None and not idempotent:
            raise ValueError("retry needs idempotent=True: a call that failed may still have had its effect")
        functools.update_wrapper(self, function, updated=())
        names = arguments.schema.get("properties", {}).keys()
        self.name = name
        self.description = description
        self.schema = arguments.schema
        self.idempotent = idempotent
        self.read_only = read_only
        self.timeout = timeout
        self.retry = retry if retry is None or isinstance(retry, Retry) else Retry(retry)
        self.reconcile = None if reconcile is None else Hook("reconcile", reconcile, names)
        self._function = function
        self._arguments = arguments
        self._body = Hook("the function", function, names)
        self._approval = _rule("approval", approval, names)
        self._serial = _rule("serial", serial, names)
        self.is_async = self._body.is_async
        self.stoppable = self.is_async and not remote

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    def check(self, raw: str) -> dict[str, Any]:
        """Parse the model's argument text into keyword arguments, or raise `InvalidArguments`."""
        if not raw or raw.isspace():
            # Some providers send nothing for a tool with no parameters. Elsewhere it may be a cut-off call.
            if self.schema.get("properties"):
                raise InvalidArguments("The arguments are empty. Send a JSON object.")
            raw = "{}"
        return self._arguments.parse(raw)

    def needs_approval(self, arguments: Mapping[str, Any]) -> bool:
        """Whether this call waits for a person. It does if the predicate raises."""
        if isinstance(self._approval, bool):
            return self._approval
        return self._ask(self._approval, arguments, bool, True)

    def resource(self, arguments: Mapping[str, Any]) -> str | None:
        """What this call holds while it runs: None for nothing, a key, or "" for every key.

        It is "" if the key function raises.
        """
        if isinstance(self._serial, bool):
            return "" if self._serial else None
        return self._ask(self._serial, arguments, str, "")

    def invoke(self, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        """Call the function with checked arguments. If `is_async`, the result is to be awaited."""
        return self._body.invoke(ctx, arguments)

    def _ask(self, rule: Hook, arguments: Mapping[str, Any], read: Callable[[Any], T], safe: T) -> T:
        try:
            return read(rule.invoke(None, arguments))
        except Exception:
            import logging

            message = "the approval or serial function of tool %r raised; taking the cautious answer"
            logging.getLogger("onceward.tools").warning(message, self.name, exc_info=True)
            return safe


def _rule(role: str, rule: bool | Callable[..., object], names: Collection[str]) -> bool | Hook:
    if isinstance(rule, bool):
        return rule
    if not callable(rule):
        raise TypeError(f"{role} must be True, False or a function of the arguments, not {rule!r}")
    hook = Hook(role, rule, names)
    if hook.is_async or hook.contexts:
        raise TypeError(f"{role} must be a plain function of the arguments: not async, and with no context")
    return hook


@overload
def tool(function: Callable[P, R], /, **options: Unpack[Options]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[Options]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Any = EMPTY, /, **options: Unpack[Options]) -> Any:
    """Make a tool of a sync or async function. Its hints and docstring give the schema.

    Args:
        name: What the model calls it. The function's name by default.
        description: What the model reads. The docstring by default.
        approval: Whether a call waits for a person: a bool, or a predicate on any of the arguments, by name.
        timeout: Seconds that one dispatch may take.
        idempotent: Running a call twice is harmless, so it may run again after a crash.
        retry: Attempts in all, or a `Retry`. Only for idempotent tools.
        serial: True to run apart from every other serial call, or a function of any of the arguments
            that gives a key. Calls with equal keys run in the order asked.
        reconcile: Finds out what a call did when a crash hid it. Takes the context and any of the
            arguments; returns the result, `NOT_RUN`, or None if it cannot tell.
        read_only: The tool does not change the workspace.
    """
    if unknown := sorted(options.keys() - Options.__optional_keys__):
        raise TypeError(f"tool() has no option {unknown[0]!r}; it has {', '.join(Options.__annotations__)}")
    if function is EMPTY:
        return lambda function: tool(function, **options)
    if isinstance(function, Tool):
        raise TypeError(f"{function.name!r} is a tool already; give all of its options in one place")
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"tool() takes a function, with options by keyword, not {function!r}")
    body = signatures.definition(function)
    description, notes = signatures.read_docstring(
        inspect.getdoc(function if hasattr(function, "__name__") else body)
    )
    settings: dict[str, Any] = {
        "name": getattr(function, "__name__", body.__name__),
        "description": description,
    }
    settings |= {key: value for key, value in options.items() if value is not None or key not in settings}
    try:
        if settings["name"] == "__call__":
            raise ValueError("a callable object has no name; give one with name=")
        return Tool(function, Parameters(_fields(function, notes)), **settings)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"tool {settings['name']!r}: {error}") from None


def _fields(function: Callable[..., Any], notes: Mapping[str, str]) -> list[Field]:
    fields = []
    for parameter in signatures.parameters(function):
        name, default = parameter.name, parameter.default
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(
                f"{name!r} is {parameter.kind.description}; each parameter must have its own name"
            )
        if name in ("self", "cls") and parameter.annotation is EMPTY:
            raise TypeError("make a tool of a bound method, as in tool(instance.method)")
        if not signatures.is_context(parameter, function):
            hint = signatures.resolve(parameter.annotation, signatures.definition(function))
            fields.append(Field(name, hint, default is EMPTY, default, notes.get(name, "")))
    return fields
