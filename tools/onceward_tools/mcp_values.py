"""Translate what an MCP server sends: its tools' names, their schemas and their results."""

import base64
import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import islice
from typing import Any

import mcp_types as types
from jsonschema import SchemaError, ValidationError  # type: ignore[import-untyped]
from jsonschema.exceptions import best_match  # type: ignore[import-untyped]
from jsonschema.validators import extend, validator_for  # type: ignore[import-untyped]
from referencing import Registry

from onceward_tools.converters import Mismatch
from onceward_tools.errors import InvalidArguments, ToolError
from onceward_tools.image import Image
from onceward_tools.results import describe, render
from onceward_tools.strict_json import decode


def local_names(prefix: str, names: Sequence[str]) -> dict[str, str]:
    """For each of a server's names, a distinct one that providers accept, the same in every process."""
    plain = {name: prefix + re.sub(r"[^A-Za-z0-9_-]", "_", name) for name in names}
    uses = Counter(plain.values())
    for name, local in plain.items():
        if not 0 < len(local) <= 64 or (uses[local] > 1 and local != prefix + name):
            plain[name] = f"{local[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return plain


class ServerSchema:
    """Checks arguments against the schema that the server listed, and passes them on as written."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.schema = {"type": "object", "properties": {}} | schema
        try:
            validator = validator_for(self.schema)
            validator.check_schema(self.schema, format_checker=None)
        except SchemaError as error:
            raise ValueError(f"its schema is invalid: {error.message}") from None
        validator = extend(validator, {"pattern": _pattern, "multipleOf": _multiple_of})
        # With an empty registry, a `$ref` to a URL is never fetched.
        self._validator = validator(self.schema, registry=Registry())

    def parse(self, text: str) -> dict[str, Any]:
        arguments = decode(text)
        if not isinstance(arguments, dict):
            raise InvalidArguments("Expected a JSON object.")
        try:
            error = best_match(islice(self._validator.iter_errors(arguments), 20))
        except Exception as failure:
            raise InvalidArguments(f"The server's schema cannot be applied: {describe(failure)}") from None
        if error is not None:
            raise InvalidArguments(str(Mismatch(error.message, error.json_path.removeprefix("$"))))
        return arguments


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    # Patterns are JavaScript's. One that Python cannot read, such as \p{L}, is left to the server.
    with suppress(re.error):
        if isinstance(value, str) and not re.search(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[ValidationError]:
    # In decimal, as it was written: in binary, 19.99 is no multiple of 0.01.
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def read_result(result: types.CallToolResult) -> str | list[str | Image]:
    """Text, or a list of text and images. A result marked as an error raises `ToolError`."""
    parts = [_read_block(block) for block in result.content]
    if result.structured_content is not None and not any(block.type == "text" for block in result.content):
        parts.append(render(result.structured_content).text)
    text = "\n".join(part for part in parts if isinstance(part, str))
    if result.is_error:
        raise ToolError(text or "The tool failed and gave no reason.")
    return parts if any(isinstance(part, Image) for part in parts) else text


def _read_block(block: types.ContentBlock) -> str | Image:
    match block:
        case (
            types.TextContent(text=text)
            | types.EmbeddedResource(resource=types.TextResourceContents(text=text))
        ):
            return text
        case types.ImageContent():
            try:
                return Image(base64.b64decode(block.data), block.mime_type)
            except ValueError as error:
                return f"[image left out: {error}]"
        case types.ResourceLink():
            return f"[resource {block.name}: {block.uri}]"
        case types.EmbeddedResource():
            return f"[binary resource left out: {block.resource.uri}]"
        case _:
            return f"[{block.type} left out]"
