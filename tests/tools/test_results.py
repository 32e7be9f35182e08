import collections
import dataclasses
import datetime
import decimal
import enum
import json
import math
import sqlite3
from contextlib import closing
from pathlib import PurePosixPath

import attrs
import pydantic
import pytest

from onceward_tools import Image, Rendered, ToolError, describe, render
from onceward_tools.image import MAX_IMAGE_BYTES

PNG = Image(b"\x89PNG\r\n\x1a\n...", "image/png")
Colour = enum.StrEnum("Colour", ["red"])


@dataclasses.dataclass
class Node:
    links: list


@attrs.frozen
class Receipt:
    total: decimal.Decimal
    token: str = attrs.field(default="SECRET", repr=False)


class Day(pydantic.BaseModel):
    on: datetime.date
    token: pydantic.SecretStr


class Hostile(Exception):
    def __repr__(self):
        raise SystemExit

    __str__ = __repr__


class BrokenDict(dict):
    def items(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (' "a"\0\ud800', ' "a"\0\ud800'),
        (None, ""),
        (False, "false"),
        (Colour.red, "red"),
        ("é".encode() + b"\xff", "é\\xff"),
        (math.nan, "NaN"),
        ([math.inf, 2**70, None, "é"], f'["Infinity", {2**70}, null, "é"]'),
        (PurePosixPath("a/b"), "a/b"),
        ({"b", "a"}, '["a", "b"]'),
        ({1: "a", (2, 3): "b"}, '{"1": "a", "[2, 3]": "b"}'),
        ({1: "a", "1": "b"}, '[[1, "a"], ["1", "b"]]'),
        ({"a": 1}.items(), '[["a", 1]]'),
        (collections.namedtuple("Point", "x")(1), '{"x": 1}'),
        (Node([Receipt(decimal.Decimal("1.10"))]), '{"links": [{"total": "1.10"}]}'),
        (Day(on="2024-01-02", token="SECRET"), '{"on": "2024-01-02", "token": "**********"}'),
        ([1, Hostile()], '[1, "<unprintable Hostile>"]'),
        (BrokenDict(a=1), "{'a': 1}"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_value_becomes_text(value, text):
    assert render(value) == Rendered(text, ())


def test_database_rows_show_their_values():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        assert render(database.execute("SELECT 1 id, 'a' name").fetchall()).text == '[{"id": 1, "name": "a"}]'
        assert render(database.execute("SELECT 1 id, 2 id").fetchone()).text == "[1, 2]"


def test_an_int_too_long_for_decimal_is_kept_exactly():
    assert int(render(10**5000).text, 16) == 10**5000


def test_cycles_and_depth_are_cut_and_shared_values_are_not():
    shared, deep = [1], []
    loop = [shared, shared]
    loop.append(loop)
    for _ in range(10_000):
        deep = [deep]
    assert render(loop).text == '[[1], [1], "<cycle>"]'
    assert "<nested too deeply>" in render(deep).text


def test_a_densely_linked_graph_ends():
    nodes = [Node([]) for _ in range(30)]
    for node in nodes:
        node.links.extend(nodes)
    assert len(json.loads(render(nodes).text)) == 30


def test_images_are_taken_out_of_the_text():
    assert render(PNG) == Rendered("", (PNG,))
    assert render(("A chart", PNG, {"n": 1}, PNG)) == Rendered('A chart\n{"n": 1}', (PNG, PNG))
    assert render({"chart": PNG}) == Rendered('{"chart": "<image 1>"}', (PNG,))


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (KeyError("a"), "KeyError: 'a'"),
        (TimeoutError(), "TimeoutError"),
        (ToolError("No such order"), "No such order"),
        (ExceptionGroup("g", [ExceptionGroup("h", [ToolError("inner")])]), "inner"),
        (
            ExceptionGroup("g", [OSError(1), OSError(2)]),
            "ExceptionGroup: g (2 sub-exceptions): OSError: 1; OSError: 2",
        ),
        (Hostile(), "Hostile: <unprintable Hostile>"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_exception_is_described(error, text):
    assert describe(error) == text


@pytest.mark.parametrize(
    ("data", "media_type"),
    [(PNG.data, "png"), (b"\xff\xd8\xff.", "jpeg"), (b"GIF89a.", "gif"), (b"RIFF\n\0\0\0WEBP", "webp")],
)
def test_a_files_bytes_give_its_media_type(tmp_path, data, media_type):
    (tmp_path / "a.bmp").write_bytes(data)
    assert Image.from_file(tmp_path / "a.bmp") == Image(data, f"image/{media_type}")


def test_an_image_that_providers_would_refuse_is_refused_here(tmp_path):
    (tmp_path / "large").write_bytes(PNG.data.ljust(MAX_IMAGE_BYTES + 1))
    (tmp_path / "text.png").write_text("hello")
    with pytest.raises(ValueError, match="larger than the limit"):
        Image.from_file(tmp_path / "large")
    with pytest.raises(ValueError, match="not a PNG"):
        Image.from_file(tmp_path / "text.png")
    with pytest.raises(ValueError, match="not image/jpeg"):
        Image(PNG.data, "image/jpeg")
    with pytest.raises(ValueError, match="must be one of"):
        Image(PNG.data, "image/svg+xml")
    with pytest.raises(TypeError, match="bytes"):
        Image("aGk=", "image/png")
