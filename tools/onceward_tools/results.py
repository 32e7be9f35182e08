"""Turn whatever a tool returned or raised into text for the model.

Nothing here raises: the tool has already run, so its call must be recordable. User code that runs
on the way (a property, a `__repr__`) may raise anything, which is why `BaseException` is caught.
"""

import dataclasses
import datetime
import json
import math
from collections import deque
from collections.abc import Mapping, MappingView, Sequence, Set
from enum import Enum
from typing import Any, NamedTuple

import attrs
import msgspec

from onceward_tools.errors import OutcomeUnknown, Stopped, ToolError
from onceward_tools.image import Image

_MAX_DEPTH = 100
_MAX_REPEATS = 1_000_000
_MAX_DECIMAL_BITS = 14_000  # Python refuses to print an int of more than 4,300 digits


class Rendered(NamedTuple):
    text: str
    images: tuple[Image, ...] = ()


def render(value: object) -> Rendered:
    """A string stays as it is, None is empty, and structured values become JSON."""
    if type(value) is str:
        return Rendered(value)
    try:
        flattener = _Flattener()
        parts = [value]
        if isinstance(value, list | tuple) and any(isinstance(part, Image) for part in value):
            parts = list(value)
        lines = []
        for part in parts:
            plain = flattener.flatten(part)
            if plain is not None and not isinstance(part, Image):
                lines.append(plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False))
        return Rendered("\n".join(lines), tuple(flattener.images))
    except BaseException:
        return Rendered(_text(value))


def describe(error: BaseException) -> str:
    """An exception as the model reads it: its class and message, with no traceback."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    name, message = type(error).__name__, _text(error)
    if isinstance(error, BaseExceptionGroup):
        try:
            message += ": " + "; ".join(map(describe, error.exceptions))
        except RecursionError:
            return name
    if isinstance(error, ToolError | OutcomeUnknown | Stopped):
        return message or name
    return f"{name}: {message}" if message else name


def _text(value: object) -> str:
    try:
        return str.__str__(str(value))
    except BaseException:
        return f"<unprintable {type(value).__name__}>"


def _contents(value: Any) -> Any:
    """The mapping or the items that a container holds; None for anything else."""
    kind = type(value)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return dict(zip(kind._fields, value, strict=True))
    if isinstance(value, dict | list | tuple | deque | Mapping | MappingView):
        return value
    if isinstance(value, Sequence) and hasattr(value, "keys"):  # a database row, such as sqlite3.Row
        columns = dict(zip(value.keys(), value, strict=True))
        return columns if len(columns) == len(value) else list(value)
    if isinstance(value, Set):
        return sorted(value, key=_text)
    # A field kept out of the repr is often a secret.
    if attrs.has(kind):
        names = [field.name for field in attrs.fields(kind) if field.repr]
    elif dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind) if field.repr]
    elif isinstance(value, msgspec.Struct):
        names = list(value.__struct_fields__)
    else:
        return None
    return {name: getattr(value, name, None) for name in names}


class _Flattener:
    """Reduces one result to JSON data, and collects the images in it."""

    def __init__(self) -> None:
        self.images: list[Image] = []
        self._open: set[int] = set()
        self._shown: dict[int, object] = {}  # holds each object, so that its id is not reused
        self._repeats = 0

    def flatten(self, value: Any) -> Any:
        if value is None or type(value) in (str, bool):
            return value
        try:
            return self._flatten(value)
        except BaseException:
            return _text(value)

    def _flatten(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return self.flatten(value.value)
        if isinstance(value, int):
            return value if value.bit_length() <= _MAX_DECIMAL_BITS else hex(value)
        if isinstance(value, float):
            return value if math.isfinite(value) else json.dumps(value)
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value).decode("utf-8", "backslashreplace")
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if isinstance(value, Image):
            self.images.append(value)
            return f"<image {len(self.images)}>"
        if hasattr(type(value), "model_dump"):
            return self.flatten(value.model_dump())
        contents = _contents(value)
        return _text(value) if contents is None else self._enter(value, contents)

    def _enter(self, value: object, contents: Any) -> Any:
        key = id(value)
        if key in self._open:
            self._repeats = _MAX_REPEATS  # this is a graph, so from here each object is shown once
            return "<cycle>"
        if len(self._open) >= _MAX_DEPTH:
            return "<nested too deeply>"
        if key in self._shown and contents:
            # Writing out every path through a graph of shared objects takes exponential time.
            self._repeats += len(contents)
            if self._repeats > _MAX_REPEATS:
                return "<shown above>"
        self._shown[key] = value
        self._open.add(key)
        try:
            if isinstance(contents, Mapping):
                return self._mapping(contents)
            return [self.flatten(item) for item in contents]
        finally:
            self._open.remove(key)

    def _mapping(self, contents: Mapping[Any, Any]) -> Any:
        pairs = [(self.flatten(key), self.flatten(item)) for key, item in contents.items()]
        named = {key if isinstance(key, str) else json.dumps(key): item for key, item in pairs}
        return named if len(named) == len(pairs) else pairs  # the keys 1 and "1" would collide
