"""Build Python values from decoded JSON, strictly. Each function makes the converter for one kind of type."""

from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Any

import msgspec

from onceward_tools.results import describe
from onceward_tools.strict_json import clip

Memo = dict[tuple[int, int], Any]  # what each union made of each container, within one parse
Convert = Callable[[Any, Memo], Any]

_JSON_NAMES = {dict: "object", list: "array", type(None): "null"}


class Mismatch(Exception):
    """A value does not fit its type. `path` leads to it from the converter that is being left."""

    def __init__(self, problem: str, path: str = "") -> None:
        self.problem = clip(problem)
        self.path = path

    def __str__(self) -> str:
        return f"`{clip(self.path.removeprefix('.'), 200)}`: {self.problem}" if self.path else self.problem


def _expect(kind: type, value: Any) -> None:
    if type(value) is not kind:
        got = _JSON_NAMES.get(type(value), type(value).__name__)
        raise Mismatch(f"Expected `{_JSON_NAMES.get(kind, kind.__name__)}`, got `{got}`")


def _child(convert: Convert, value: Any, memo: Memo, key: str | int) -> Any:
    try:
        return convert(value, memo)
    except Mismatch as mismatch:
        step = f"[{key}]" if isinstance(key, int) else f".{key}"
        raise Mismatch(mismatch.problem, step + mismatch.path) from None


def _build(build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a constructor, and with it the user's validators."""
    try:
        return build(*args, **kwargs)
    except (Exception, SystemExit) as error:
        raise Mismatch(describe(error)) from None


def anything(value: Any, memo: Memo) -> Any:
    return value


def scalar(hint: Any, *, text_only: bool = False) -> Convert:
    def convert(value: Any, memo: Memo) -> Any:
        if type(value) is hint:
            return value
        if text_only:
            _expect(str, value)  # msgspec would make a Decimal of a number, which is rounded by now
        try:
            return msgspec.convert(value, hint)
        except (msgspec.ValidationError, OverflowError) as error:
            raise Mismatch(str(error)) from None

    return convert


def from_text(build: Callable[[str], Any]) -> Convert:
    def convert(value: Any, memo: Memo) -> Any:
        _expect(str, value)
        return _build(build, value)

    return convert


def choice(options: Sequence[tuple[Any, Any]]) -> Convert:
    """`options` pairs each allowed JSON value with what it stands for."""
    by_value = {(type(wire), wire): meaning for wire, meaning in options}  # with the type, as True == 1
    by_value = {(int, wire): meaning for wire, meaning in options if type(wire) is float} | by_value
    allowed = ", ".join(msgspec.json.encode(wire).decode() for wire, _ in options)

    def convert(value: Any, memo: Memo) -> Any:
        try:
            return by_value[type(value), value]
        except (KeyError, TypeError):
            raise Mismatch(f"Expected one of {allowed}") from None

    return convert


def array(build: Callable[[list[Any]], Any], items: Convert | list[Convert]) -> Convert:
    """`items` converts every item, or is a list with a converter for each position."""

    def convert(value: Any, memo: Memo) -> Any:
        _expect(list, value)
        if isinstance(items, list) and len(value) != len(items):
            raise Mismatch(f"Expected {len(items)} items, got {len(value)}")
        pairs = zip(items if isinstance(items, list) else repeat(items), value, strict=False)
        built = _build(build, [_child(each, item, memo, index) for index, (each, item) in enumerate(pairs)])
        if len(built) < len(value):
            raise Mismatch("Expected no item to be repeated")
        return built

    return convert


def mapping(keys: Convert, values: Convert) -> Convert:
    def convert(value: Any, memo: Memo) -> Any:
        _expect(dict, value)
        built = {_child(keys, key, memo, key): _child(values, item, memo, key) for key, item in value.items()}
        if len(built) < len(value):
            raise Mismatch("Expected no two keys to mean the same")
        return built

    return convert


def record(build: Callable[..., Any], fields: Mapping[str, Convert], required: Sequence[str]) -> Convert:
    needed = frozenset(required)

    def convert(value: Any, memo: Memo) -> Any:
        _expect(dict, value)
        if not fields.keys() >= value.keys() >= needed:
            raise Mismatch(_wrong_keys(value, list(fields), required))
        return _build(build, **{key: _child(fields[key], item, memo, key) for key, item in value.items()})

    return convert


def _wrong_keys(value: dict[str, Any], known: Sequence[str], required: Sequence[str]) -> str:
    def listed(keys: Sequence[str]) -> str:
        return clip(", ".join(f"`{key}`" for key in keys), 400) or "none"

    problems = []
    if unknown := [key for key in value if key not in known]:
        problems.append(f"Unknown key {listed(unknown)} (allowed: {listed(known)})")
    if missing := [key for key in required if key not in value]:
        problems.append(f"Missing required key {listed(missing)}")
    return ". ".join(problems)


def union(members: Sequence[Convert], nullable: bool) -> Convert:
    """The first member that fits wins."""

    def attempt(value: Any, memo: Memo) -> Any:
        mismatches = []
        for member in members:
            try:
                return member(value, memo)
            except Mismatch as mismatch:
                mismatches.append(mismatch)
        if len(mismatches) == 1:
            return mismatches[0]
        return Mismatch("Fits no alternative: " + "; or ".join(dict.fromkeys(map(str, mismatches))))

    def convert(value: Any, memo: Memo) -> Any:
        if value is None and nullable:
            return None
        if type(value) in (dict, list):
            # Without the memo, a recursive union would retry each subtree once for each member above it.
            key = (id(members), id(value))
            if key not in memo:
                memo[key] = attempt(value, memo)
            outcome = memo[key]
        else:
            outcome = attempt(value, memo)
        if isinstance(outcome, Mismatch):
            raise outcome
        return outcome

    return convert


def pydantic_model(model: Any) -> Convert:
    def convert(value: Any, memo: Memo, strict: bool | None = True) -> Any:
        try:
            # From JSON text, since strict mode would want Python objects for dates and enums otherwise.
            return model.model_validate_json(msgspec.json.encode(value), strict=strict, extra="forbid")
        except (Exception, SystemExit) as error:
            if not type(error).__module__.startswith("pydantic_core"):
                raise Mismatch(describe(error)) from None
            details = error.errors()  # type: ignore[union-attr]
        if strict and not (details := [each for each in details if not _wants_python_object(each)]):
            return convert(value, memo, None)
        found = (Mismatch(each["msg"], ".".join(map(str, each["loc"]))) for each in details)
        raise Mismatch("; ".join(map(str, found)))

    return convert


def _wants_python_object(error: Mapping[str, Any]) -> bool:
    """Behind a `before` validator, strict mode forgets that it reads JSON, and asks what no JSON can give."""
    kind = error["type"].removesuffix("_type")
    if kind in ("date", "datetime", "time", "time_delta", "bytes"):
        return type(error["input"]) is str
    return kind in ("is_instance_of", "tuple", "set", "frozen_set", "dataclass_exact")
