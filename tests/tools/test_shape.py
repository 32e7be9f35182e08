import dataclasses
import datetime
import decimal
import enum
import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, NotRequired, TypedDict, TypeVar

import attrs
import jsonschema
import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Meta
from typing_extensions import TypeAliasType

from onceward_tools import InvalidArguments, Shape
from onceward_tools.strict_json import MAX_ARGUMENT_DEPTH

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@attrs.frozen
class Item:
    """One line of an order.

    Attributes:
        sku: The stock code.
    """

    sku: str
    count: int = attrs.field(default=1, validator=attrs.validators.gt(0))
    _tags: list[str] = attrs.Factory(list)


@dataclasses.dataclass
class Order:
    items: list[Item]
    rush: dataclasses.InitVar[bool] = False
    notes: list[str] = dataclasses.field(default_factory=list)
    total: int = dataclasses.field(default=0, init=False)


class Address(TypedDict):
    city: "str"
    zip: "NotRequired[int]"


class Point(NamedTuple):
    x: int
    y: int = 0


class Size(msgspec.Struct):
    width: int
    marks: list[int] = []


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(min_length=1, alias="petName")
    born: datetime.date | None = None


class Owner(pydantic.BaseModel):
    pets: list[Pet]
    colour: Colour = Colour.RED
    heir: "Owner | None" = None


class Visit(pydantic.BaseModel):
    on: datetime.date
    colour: Colour = Colour.RED
    hours: tuple[int, int] = (9, 17)
    guests: int = 1
    pet: Pet | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def tidy(cls, data):
        return data


@dataclasses.dataclass
class Box(Generic[T]):
    first: T
    rest: list[T]


@dataclasses.dataclass
class Left:
    child: "Left | Right | None"
    left: int = 0


@dataclasses.dataclass
class Right:
    child: "Left | Right | None"
    right: int = 0


ACCEPTED = [
    (int, str(2**70), 2**70),
    (float, "3", 3.0),
    (float | int, "3", 3),
    (str, '"\\u0000é"', "\0é"),
    (bool, "false", False),
    (None, "null", None),
    (Any, '{"a": [1]}', {"a": [1]}),
    (Colour, '"red"', Colour.RED),
    (Literal["a", 1, None], "1", 1),
    (Literal[0.5, 1.0], "1", 1.0),
    (NewType("Id", int), "1", 1),
    (TypeAliasType("Many", list[T], type_params=(T,))[int], "[1]", [1]),
    (Path, '"a/b"', Path("a/b")),
    (bytes, '"aGk="', b"hi"),
    (datetime.date, '"2024-02-29"', datetime.date(2024, 2, 29)),
    (decimal.Decimal, '"1.10"', decimal.Decimal("1.10")),
    (uuid.UUID, f'"{uuid.UUID(int=1)}"', uuid.UUID(int=1)),
    (list, "[1, null]", [1, None]),
    (Sequence[Colour], '["blue"]', [Colour.BLUE]),
    (tuple[int, ...], "[1, 2]", (1, 2)),
    (tuple[int, str], '[1, "a"]', (1, "a")),
    (frozenset[int], "[1, 2]", frozenset({1, 2})),
    (dict[int, str], '{"-1": "a"}', {-1: "a"}),
    (Mapping[Colour, int], '{"red": 1}', {Colour.RED: 1}),
    (Annotated[int, Meta(ge=1)] | None, "null", None),
    (Annotated[list[Item], Meta(min_length=1)], '[{"sku": "a"}]', [Item("a")]),
    (Annotated[Item | None, Meta(description="x")], '{"sku": "a", "tags": ["t"]}', Item("a", 1, ["t"])),
    (Order, '{"items": [{"sku": "a", "count": 2}], "rush": true}', Order([Item("a", 2)])),
    (Address, '{"city": "Oslo"}', {"city": "Oslo"}),
    (Point, '{"x": 1}', Point(1, 0)),
    (Size, '{"width": 1}', Size(1, [])),
    (Item | Point, '{"x": 1}', Point(1)),
    (Box[Colour], '{"first": "red", "rest": ["blue"]}', Box(Colour.RED, [Colour.BLUE])),
    (Left, '{"child": {"child": null, "right": 1}}', Left(Right(None, 1))),
    (
        Visit,
        '{"on": "2024-02-29", "colour": "blue", "hours": [1, 2], "pet": {"petName": "Rex"}}',
        Visit(on="2024-02-29", colour="blue", hours=(1, 2), pet=Pet(petName="Rex")),
    ),
    (
        list[Owner],
        '[{"pets": [{"petName": "Rex", "born": "2020-01-02"}], "colour": "blue", "heir": {"pets": []}}]',
        [Owner(pets=[Pet(petName="Rex", born="2020-01-02")], colour="blue", heir=Owner(pets=[]))],
    ),
]


@pytest.mark.parametrize(("hint", "text", "value"), ACCEPTED)
def test_what_fits_the_schema_is_parsed_into_the_type(hint, text, value):
    shape = Shape(hint)
    parsed = shape.parse(text)
    assert (parsed, type(parsed)) == (value, type(value))
    assert json.loads(json.dumps(shape.schema, allow_nan=False)) == shape.schema == Shape(hint).schema
    jsonschema.validate(json.loads(text), shape.schema)


@pytest.mark.parametrize(
    ("hint", "text", "message"),
    [
        (int, '"3"', "Expected `int`, got `str`"),
        (int, "3.9", "got `float`"),
        (int, "true", "got `bool`"),
        (float, "true", "got `bool`"),
        (bool, '"false"', "got `str`"),
        (bool, "1", "got `int`"),
        (str, "null", "got `null`"),
        (Path, "1", "Expected `str`"),
        (decimal.Decimal, "12345678901234567.89", "Expected `str`"),
        (list[str], '"abc"', "Expected `array`"),
        (list[str], '{"a": 1}', "got `object`"),
        (Literal[1], "true", "Expected one of 1"),
        (Colour, '"RED"', 'Expected one of "red", "blue"'),
        (Colour, "[]", "Expected one of"),
        (set[int], "[1, 1]", "repeated"),
        (tuple[int, str], "[1]", "Expected 2 items"),
        (dict[int, int], '{"one": 1}', "`one`"),
        (dict[int, int], '{" 1": 1}', "` 1`"),
        (Annotated[int, Meta(ge=1)], "0", ">= 1"),
        (Annotated[list[Item], Meta(min_length=1)], "[]", "length >= 1"),
        (Order, '{"items": [{"sku": "a"}, {"sku": 1}]}', "`items[1].sku`: Expected `str`"),
        (
            Order,
            '{"items": [{"skew": "a"}]}',
            "`skew` (allowed: `sku`, `count`, `tags`). Missing required key",
        ),
        (Order, '{"items": [], "total": 1}', "Unknown key `total`"),
        (Address, '{"city": "a", "x": 1}', "Unknown key `x`"),
        (Item | Point, '{"x": "1"}', "; or `x`: Expected `int`"),
        (Owner, '{"pets": [{"petName": "a", "x": 1}]}', "`pets.0.x`: Extra inputs"),
        (Owner, '{"pets": [{"petName": ""}]}', "at least 1 character"),
        (Visit, '{"on": "2024-02-29", "guests": "2"}', "`guests`: Input should be a valid integer"),
        (Visit, '{"on": "2024-02-29", "colour": "pink"}', "'red' or 'blue'"),
        (Visit, '{"on": 0}', "valid date"),
        (pydantic.RootModel[int], '"3"', "valid integer"),
    ],
)
def test_nothing_is_coerced_and_the_schema_agrees(hint, text, message):
    shape = Shape(hint)
    with pytest.raises(InvalidArguments) as caught:
        shape.parse(text)
    assert message in str(caught.value)
    assert not jsonschema.Draft202012Validator(shape.schema).is_valid(json.loads(text))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "NaN",
        "1e999",
        "{'a': 1}",
        "[1,]",
        "{} {}",
        "```json\n{}\n```",
        '"\\ud800"',
        '"\ud800"',
        "9" * 5000,
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_broken_json_is_never_repaired(text):
    with pytest.raises(InvalidArguments, match="Not valid JSON"):
        Shape(Any).parse(text)


def test_a_repeated_key_is_refused_however_it_is_spelt():
    with pytest.raises(InvalidArguments, match="'a' appears more than once"):
        Shape(Any).parse('[{"b": 0, "a": 1, "\\u0061": 9999}]')


def test_nesting_is_bounded_and_brackets_in_strings_do_not_count():
    shape = Shape(Any)
    assert shape.parse("[" * MAX_ARGUMENT_DEPTH + '"[\\"{"' + "]" * MAX_ARGUMENT_DEPTH)
    assert len(shape.parse(json.dumps([[]] * 1000))) == 1000
    for depth in (MAX_ARGUMENT_DEPTH + 1, 1_000_000):
        with pytest.raises(InvalidArguments, match="nested more than 64"):
            shape.parse("[" * depth + "]" * depth)
    with pytest.raises(InvalidArguments, match="Not valid JSON"):
        shape.parse('"' + '\\"[' * 300_000)


def test_a_recursive_union_fails_at_full_depth_without_trying_every_path():
    with pytest.raises(InvalidArguments) as caught:
        Shape(Left).parse('{"child":' * 64 + "1" + "}" * 64)
    assert len(str(caught.value)) < 1300


def test_a_validator_that_raises_gives_invalid_arguments():
    class Picky(pydantic.BaseModel):
        def model_post_init(self, context):
            raise KeyError("region")

    with pytest.raises(InvalidArguments, match=r"`\[0\]`: ValueError: 'count' must be > 0"):
        Shape(list[Item]).parse('[{"sku": "a", "count": 0}]')
    with pytest.raises(InvalidArguments, match="KeyError: 'region'"):
        Shape(Picky).parse("{}")


def test_a_message_stays_short_however_large_the_input():
    with pytest.raises(InvalidArguments, match="allowed: `x`, `y`") as caught:
        Shape(dict[str, Point]).parse(json.dumps({"k" * 100_000: {"z" * 100_000: 1}}))
    assert len(str(caught.value)) < 1300


def test_classes_are_written_inline_with_their_descriptions_and_defaults():
    assert Shape(list[Item]).schema["items"] == {
        "type": "object",
        "description": "One line of an order.",
        "properties": {
            "sku": {"type": "string", "description": "The stock code."},
            "count": {"type": "integer", "default": 1},
            "tags": {"type": "array", "items": {"type": "string"}},
        },
        "required": ["sku"],
        "additionalProperties": False,
    }
    assert "description" not in Shape(Order).schema
    assert Shape(Left).schema["type"] == Shape(Owner).schema["type"] == "object"


def test_the_schema_tells_a_time_from_other_strings():
    kinds = [datetime.datetime, datetime.date, datetime.time, datetime.timedelta]
    assert [Shape(kind).schema["format"] for kind in kinds] == ["date-time", "date", "time", "duration"]


def test_classes_of_one_name_keep_their_own_schemas():
    first, second = (dataclasses.make_dataclass("Same", [(key, int)]) for key in "ab")
    assert [each["required"] for each in Shape(first | second).schema["anyOf"]] == [["a"], ["b"]]


@pytest.mark.parametrize(
    "hint",
    [
        complex,
        Callable[[], int],
        type[int],
        list[Exception],
        dict[float, int],
        set[list[int]],
        Literal[b"x"],
        Annotated[str, Meta(ge=1)],
        Annotated[int, pydantic.Field(gt=0)],
        "int",
    ],
)
def test_a_type_that_cannot_be_enforced_is_refused(hint):
    with pytest.raises(TypeError):
        Shape(hint)


KEYS = st.sampled_from(["sku", "count", "x", "y", "child", "left", "right", "city", "zip", "pets"])
JSON = st.recursive(
    st.sampled_from([None, True, 1, 2**64, 10**400, 1.5, "", "red"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=5,
)
SHAPES = [Shape(hint) for hint, _, _ in ACCEPTED]
VALIDATORS = [jsonschema.Draft202012Validator(shape.schema) for shape in SHAPES]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(JSON)
def test_parse_accepts_nothing_outside_the_schema_and_raises_nothing_else(value):
    for shape, validator in zip(SHAPES, VALIDATORS, strict=True):
        try:
            shape.parse(json.dumps(value))
        except InvalidArguments:
            continue
        validator.validate(value)
