"""Read the fields that a function or a class declares: their types, defaults and descriptions."""

import contextlib
import dataclasses
import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import msgspec

from onceward_tools.context import ToolContext

EMPTY: Any = inspect.Parameter.empty

_HEADING = "(?:Args|Arguments|Parameters|Params|Attributes)"
_INDENTED = r"(?:\n+[ \t].*)"
_PARAMETER_SECTION = re.compile(
    rf"^(?:{_HEADING}: *{_INDENTED}+"  # Google
    rf"|{_HEADING}\n-+(?:\n+\w+(?: ?:.*)?{_INDENTED}+)+"  # NumPy
    rf"|[:@](?:param|type) .*{_INDENTED}*)\n*",  # Sphinx
    re.MULTILINE,
)
_CONTEXT_HINT = re.compile(r"""['"]?(?:\w+\.)*ToolContext\b""")


class Field(NamedTuple):
    name: str
    hint: Any
    required: bool
    default: Any = EMPTY
    description: str = ""


def read_docstring(docstring: str | None) -> tuple[str, dict[str, str]]:
    """Take the descriptions of parameters out of a docstring. The rest stays as it was written."""
    notes: dict[str, str] = {}

    def take(section: re.Match[str]) -> str:
        import docstring_parser

        # It is given no more than this, because it drops the text that it has no place for.
        listed = docstring_parser.parse("\n" + section[0]).params
        if not listed or not all(each.arg_name.isidentifier() for each in listed):
            return "" if section[0].startswith((":type", "@type")) else section[0]
        notes.update({each.arg_name: each.description for each in listed if each.description})
        return ""

    return _PARAMETER_SECTION.sub(take, inspect.cleandoc(docstring or "")).strip(), notes


def definition(function: Callable[..., Any]) -> Any:
    """The plain function behind decorators, partials and callable objects."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return definition(function.func)
    return function if inspect.isroutine(function) else definition(type(function).__call__)


def is_async(function: Callable[..., Any]) -> bool:
    if isinstance(function, functools.partial):
        return is_async(function.func)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters left to fill. What a partial has fixed is not the model's to change."""
    fixed = {}
    inner = inspect.unwrap(function, stop=lambda each: isinstance(each, functools.partial))
    if isinstance(inner, functools.partial):
        fixed = inner.keywords
        # Made anew, since after `update_wrapper` it would show the signature of the whole function.
        function = functools.partial(inner.func, *inner.args, **fixed)
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # A hint may name a type that is imported only for type checkers.
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    else:
        signature = inspect.signature(function)
    return [each for each in signature.parameters.values() if each.name not in fixed]


def is_context(parameter: inspect.Parameter, function: Callable[..., Any]) -> bool:
    hint = parameter.annotation
    if hint is EMPTY:
        return parameter.name == "ctx"
    if isinstance(hint, str) and _CONTEXT_HINT.match(hint):
        return True  # left unresolved, since the type of deps is often imported only for type checkers
    with contextlib.suppress(TypeError):
        hint = resolve(hint, definition(function))
    members = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else [hint]
    return any((typing.get_origin(member) or member) is ToolContext for member in members)


def resolve(hint: Any, owner: Any) -> Any:
    """Evaluate the strings in a hint, as they would have been where `owner` was defined."""
    holder = types.SimpleNamespace(__annotations__={"hint": hint})
    return _hints(holder, getattr(owner, "__globals__", {}), _local_names(owner))["hint"]


def record_fields(cls: type) -> list[Field] | None:
    """The fields of an attrs class, dataclass, TypedDict, NamedTuple or Struct; None for other classes."""
    typed_dict = issubclass(cls, dict) and hasattr(cls, "__required_keys__")
    named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    made_by_library = attrs.has(cls) or dataclasses.is_dataclass(cls) or issubclass(cls, msgspec.Struct)
    if not (typed_dict or named_tuple or made_by_library):
        return None
    nested = {name: value for name, value in vars(cls).items() if isinstance(value, type)}
    hints = _hints(cls, None, {**_local_names(cls), **nested, cls.__name__: cls})
    _, notes = read_docstring(cls.__doc__)
    if typed_dict:
        return [
            _key(cls, name, hint)._replace(description=notes.get(name, "")) for name, hint in hints.items()
        ]
    hints |= {each.alias: hints.get(each.name, each.type) for each in getattr(cls, "__attrs_attrs__", ())}
    fields = []
    for name, parameter in inspect.signature(cls).parameters.items():
        hint = hints.get(name) or EMPTY
        hint = hint.type if isinstance(hint, dataclasses.InitVar) else hint
        default = EMPTY if parameter.default is attrs.NOTHING else parameter.default  # made by a factory
        fields.append(Field(name, hint, parameter.default is EMPTY, default, notes.get(name, "")))
    return fields


def _key(cls: Any, name: str, hint: Any) -> Field:
    # `__required_keys__` overlooks these two markers when annotations are strings.
    marker = typing.get_origin(hint)
    if marker in (typing.Required, typing.NotRequired):
        return Field(name, typing.get_args(hint)[0], marker is typing.Required)
    return Field(name, hint, name in cls.__required_keys__)


def _hints(owner: Any, global_names: dict[str, Any] | None, local_names: dict[str, Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(owner, global_names, local_names, include_extras=True)
    except (NameError, AttributeError, SyntaxError) as error:
        raise TypeError(f"cannot resolve a type hint ({error}); its type must exist at run time") from None


def _local_names(owner: Any) -> dict[str, Any]:
    """The variables of the still-running functions in which `owner` was defined."""
    names: dict[str, Any] = {}
    qualified = getattr(owner, "__qualname__", "")
    frame: types.FrameType | None = sys._getframe() if "<locals>" in qualified else None
    while frame is not None:
        same_module = frame.f_globals.get("__name__") == owner.__module__
        if same_module and qualified.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            names = {**frame.f_locals, **names}
        frame = frame.f_back
    return names
