"""A schema for a model to write to, and the strict parser for what it wrote."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar, overload

from onceward_tools.converters import Convert, Mismatch
from onceward_tools.errors import InvalidArguments
from onceward_tools.schemas import Compiler
from onceward_tools.signatures import Field
from onceward_tools.strict_json import decode

T = TypeVar("T")


def _parse(convert: Convert, text: str) -> Any:
    try:
        return convert(decode(text), {})
    except Mismatch as mismatch:
        raise InvalidArguments(str(mismatch)) from None


class Shape(Generic[T]):
    """Any type that a tool's parameter may have. Another type raises `TypeError`."""

    @overload
    def __init__(self, hint: type[T], /) -> None: ...
    @overload
    def __init__(self: "Shape[Any]", hint: object, /) -> None: ...
    def __init__(self, hint: object, /) -> None:
        compiler = Compiler()
        schema, self._convert = compiler.compile(hint)
        self.schema = compiler.finish(schema)

    def parse(self, text: str) -> T:
        """The value that the JSON `text` stands for. Raises `InvalidArguments`."""
        value: T = _parse(self._convert, text)
        return value


class Parameters:
    """The parameters of a function, as one JSON object."""

    def __init__(self, fields: Sequence[Field]) -> None:
        compiler = Compiler()
        defaults = {field.name: field.default for field in fields if not field.required}
        schema, self._convert = compiler.record(lambda **given: defaults | given, fields)
        self.schema = compiler.finish(schema)

    def parse(self, text: str) -> dict[str, Any]:
        arguments: dict[str, Any] = _parse(self._convert, text)
        return arguments
