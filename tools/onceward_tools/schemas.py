"""Compile a type hint into its JSON Schema and its converter, together, so that the two cannot disagree."""

import collections.abc as abc
import datetime
import inspect
import math
import types
import typing
from collections.abc import Callable, Iterable
from enum import Enum
from pathlib import PurePath
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from onceward_tools import converters
from onceward_tools.converters import Convert, Memo
from onceward_tools.signatures import EMPTY, Field, read_docstring, record_fields

Schema = dict[str, Any]

_REF = "#/$defs/"
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_TEXT_TYPES = (bytes, datetime.datetime, datetime.date, datetime.time, datetime.timedelta)
_TEXT_MODULES = ("uuid", "decimal")  # by name, to spare importing them
# msgspec names these formats only where a time zone is required.
_FORMATS = {datetime.datetime: {"format": "date-time"}, datetime.time: {"format": "time"}}
_ARRAYS: dict[Any, type] = {
    **dict.fromkeys([list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable], list),
    **dict.fromkeys([set, abc.Set, abc.MutableSet], set),
    frozenset: frozenset,
    tuple: tuple,
}


class Compiled(NamedTuple):
    schema: Schema
    convert: Convert


class Compiler:
    """Compiles the types of one schema. An unsupported type raises `TypeError`."""

    def __init__(self) -> None:
        self._definitions: dict[str, Schema] = {}
        self._named: dict[Any, Compiled] = {}

    def finish(self, root: Schema) -> Schema:
        """Write definitions out where they are used; only those that contain themselves stay references."""
        recursive: list[str] = []

        def inline(node: Any, inside: tuple[str, ...]) -> Any:
            if isinstance(node, list):
                return [inline(item, inside) for item in node]
            if not isinstance(node, dict):
                return node
            copy = {key: inline(value, inside) for key, value in node.items()}
            if not isinstance(copy.get("$ref"), str):
                return copy
            name = copy["$ref"].removeprefix(_REF)
            if name in inside or name in recursive:
                if name not in recursive:
                    recursive.append(name)
                return copy
            del copy["$ref"]
            return inline(self._definitions[name], (*inside, name)) | copy

        schema: Schema = inline(root, ())
        for name in recursive:
            schema.setdefault("$defs", {})[name] = inline(self._definitions[name], (name,))
        return schema

    def compile(self, hint: Any) -> Compiled:
        origin, args = typing.get_origin(hint) or hint, typing.get_args(hint)
        if hint is EMPTY:
            raise TypeError("it needs a type hint")
        if hint is Any or hint is object:
            return Compiled({}, converters.anything)
        if origin is Annotated:
            return self._annotated(args[0], args[1:])
        if origin is Literal:
            return _choice(args)
        if origin in (typing.Union, types.UnionType):
            return self._union(args)
        if isinstance(hint, typing.NewType):
            return self.compile(hint.__supertype__)
        if type(origin).__name__ == "TypeAliasType":
            return self._name(hint, lambda _: self.compile(_fill(origin.__value__, origin, args)))
        if hint is None or isinstance(origin, type):
            return self._class(hint, type(None) if hint is None else origin, args)
        raise _unsupported(hint)

    def record(self, build: Callable[..., Any], fields: Iterable[Field]) -> Compiled:
        properties, convert, required = {}, {}, []
        for field in fields:
            try:
                if type(field.default).__module__.startswith("pydantic.fields"):
                    raise _foreign_constraint(field.default)
                schema, convert[field.name] = self.compile(field.hint)
            except TypeError as error:
                raise TypeError(f"{field.name!r}: {error}") from None
            properties[field.name] = _described(field.description) | schema | _default(field.default)
            if field.required:
                required.append(field.name)
        schema = {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": False,
        }
        return Compiled(schema, converters.record(build, convert, required))

    def _class(self, hint: Any, cls: Any, args: tuple[Any, ...]) -> Compiled:
        if issubclass(cls, Enum):
            return _choice(list(cls))
        if cls in _JSON_TYPES:
            return Compiled({"type": _JSON_TYPES[cls]}, converters.scalar(cls))
        if cls in _TEXT_TYPES or cls.__module__ in _TEXT_MODULES:
            schema = msgspec.json.schema(cls) | _FORMATS.get(cls, {})
            return Compiled(schema, converters.scalar(cls, text_only=True))
        if issubclass(cls, PurePath):
            return Compiled({"type": "string"}, converters.from_text(cls))
        if cls in _ARRAYS:
            return self._array(_ARRAYS[cls], args)
        if cls in (dict, abc.Mapping, abc.MutableMapping):
            return self._mapping(*(args or (str, Any)))
        if hasattr(cls, "model_json_schema"):
            return self._name(hint, lambda name: self._pydantic(cls, name))
        return self._name(hint, lambda _: self._record_class(cls, args))

    def _name(self, hint: Any, compile_body: Callable[[str], Compiled]) -> Compiled:
        """Register a type before compiling it, so that it may contain itself."""
        if hint not in self._named:
            name = "".join(filter(str.isalnum, hint.__name__))
            while name in self._definitions:
                name += "_"
            self._definitions[name] = {}
            self._named[hint] = Compiled({"$ref": _REF + name}, lambda value, memo: body.convert(value, memo))
            body: Compiled = compile_body(name)
            self._definitions[name] = body.schema
        return self._named[hint]

    def _record_class(self, cls: type, args: tuple[Any, ...]) -> Compiled:
        fields = record_fields(cls)
        if fields is None:
            raise _unsupported(cls)
        schema, convert = self.record(
            cls, (each._replace(hint=_fill(each.hint, cls, args)) for each in fields)
        )
        description, _ = read_docstring(cls.__doc__)
        generated = description.startswith(f"{cls.__name__}(")  # dataclasses put their signature there
        return Compiled(schema | _described("" if generated else description), convert)

    def _pydantic(self, model: Any, name: str) -> Compiled:
        if "extra" not in inspect.signature(model.model_validate_json).parameters:
            raise TypeError("pydantic models need pydantic 2.12 or later, which can refuse unknown keys")
        try:
            schema = _closed(model.model_json_schema(ref_template=f"{_REF}{name}.{{model}}"))
        except Exception as error:
            raise TypeError(f"{model.__name__} has no JSON Schema: {error}") from None
        self._definitions |= {f"{name}.{key}": value for key, value in schema.pop("$defs", {}).items()}
        return Compiled(schema, converters.pydantic_model(model))

    def _array(self, build: type, args: tuple[Any, ...]) -> Compiled:
        if build is tuple and args and args[-1] is not ...:
            places = [self.compile(arg) for arg in args]
            schemas = [place.schema for place in places]
            # Some providers refuse an array that has no `items`, even beside `prefixItems`.
            schema: Schema = {"type": "array", "items": _any_of(schemas), "prefixItems": schemas}
            schema |= {"minItems": len(args), "maxItems": len(args)}
            return Compiled(schema, converters.array(tuple, [place.convert for place in places]))
        item = self.compile(args[0] if args else Any)
        schema = {"type": "array", "items": item.schema}
        if build in (set, frozenset):
            if args and (typing.get_origin(args[0]) or args[0]).__hash__ is None:
                raise TypeError(f"a set cannot hold {args[0]!r}, which is not hashable")
            schema["uniqueItems"] = True
        return Compiled(schema, converters.array(build, item.convert))

    def _mapping(self, key_hint: Any, value_hint: Any) -> Compiled:
        if key_hint is int:
            keys = Compiled({"type": "string", "pattern": "^-?[0-9]+$"}, converters.from_text(_whole_number))
        else:
            keys = self.compile(str if key_hint is Any else key_hint)
        if keys.schema.get("type") != "string":
            raise TypeError(f"the keys of a JSON object are strings, and cannot be {key_hint!r}")
        values = self.compile(value_hint)
        schema = {"type": "object", "additionalProperties": values.schema or True}
        if len(keys.schema) > 1:
            schema["propertyNames"] = keys.schema
        return Compiled(schema, converters.mapping(keys.convert, values.convert))

    def _union(self, args: tuple[Any, ...]) -> Compiled:
        # float comes last, because it would take a whole number that int keeps exact.
        members = {arg: self.compile(arg) for arg in sorted(args, key=lambda arg: arg is float)}
        others = [member.convert for arg, member in members.items() if arg is not type(None)]
        schema = _any_of([members[arg].schema for arg in args])
        return Compiled(schema, converters.union(others, nullable=type(None) in args))

    def _annotated(self, hint: Any, notes: tuple[Any, ...]) -> Compiled:
        schema, convert = self.compile(hint)
        for note in notes:
            if isinstance(note, str):
                schema = schema | _described(note)
            elif isinstance(note, msgspec.Meta):
                schema, convert = _constrain(Compiled(schema, convert), hint, note)
            elif type(note).__module__.startswith(("pydantic", "annotated_types")):
                raise _foreign_constraint(note)
        return Compiled(schema, convert)


def _constrain(inner: Compiled, hint: Any, meta: msgspec.Meta) -> Compiled:
    """Leave bounds to msgspec: on a scalar as it is, and on a container without regard to its items."""
    kind = inner.schema.get("type")
    bare = list if kind == "array" else dict if kind == "object" else hint
    if kind is None or "enum" in inner.schema:
        bare = Any  # takes a description, and no bounds
    elif isinstance(hint, type) and issubclass(hint, PurePath):
        bare = str
    bounded: Any = Annotated[bare, meta]
    check = converters.scalar(bounded)

    def convert(value: Any, memo: Memo) -> Any:
        check(value, memo)
        return inner.convert(value, memo)

    try:
        return Compiled(inner.schema | msgspec.json.schema(bounded), convert)
    except TypeError:
        raise TypeError(f"{meta!r} cannot apply to {hint!r}") from None


def _choice(options: abc.Sequence[Any]) -> Compiled:
    values = [option.value if isinstance(option, Enum) else option for option in options]
    kinds = {type(value) for value in values}
    if not kinds or not kinds <= _JSON_TYPES.keys():
        raise TypeError(f"choices must be strings, numbers, booleans or None, not {values!r}")
    schema: Schema = {"type": _JSON_TYPES[kinds.pop()]} if len(kinds) == 1 else {}
    return Compiled(schema | {"enum": values}, converters.choice(list(zip(values, options, strict=True))))


def _whole_number(text: str) -> int:
    number = int(text)
    if str(number) != text:
        raise ValueError("write the key as a plain whole number")
    return number


def _fill(hint: Any, generic: Any, args: tuple[Any, ...]) -> Any:
    """Put the arguments of `generic[args]` in place of its type variables in `hint`."""
    given = dict(zip(getattr(generic, "__parameters__", ()), args, strict=False))
    if isinstance(hint, typing.TypeVar):
        return given.get(hint, Any)
    if typing.get_origin(hint) and getattr(hint, "__parameters__", ()):
        return hint[tuple(given.get(variable, Any) for variable in hint.__parameters__)]
    return hint


def _closed(node: Any) -> Any:
    """Say in a pydantic schema that unknown keys are refused, and drop its references by tag."""
    if isinstance(node, list):
        return [_closed(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {
        key: _closed(value) for key, value in node.items() if key != "discriminator" or "oneOf" not in node
    }
    return (
        node | {"additionalProperties": False}
        if node.get("type") == "object" and "properties" in node
        else node
    )


def _any_of(schemas: list[Schema]) -> Schema:
    distinct = [schema for index, schema in enumerate(schemas) if schema not in schemas[:index]]
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def _described(description: str) -> Schema:
    return {"description": description} if description else {}


def _default(value: Any) -> Schema:
    value = value.value if isinstance(value, Enum) else value
    plain = type(value) in _JSON_TYPES and (type(value) is not float or math.isfinite(value))
    return {"default": value} if plain else {}


def _unsupported(hint: Any) -> TypeError:
    return TypeError(
        f"a model cannot write {hint!r} as JSON; use a primitive, enum, literal, container, union, "
        "attrs class, dataclass, TypedDict or pydantic model"
    )


def _foreign_constraint(note: object) -> TypeError:
    return TypeError(
        f"{type(note).__name__} works only inside a pydantic model; use Annotated with msgspec.Meta"
    )
