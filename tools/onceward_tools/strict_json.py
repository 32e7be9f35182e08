"""Read JSON that a model wrote. What is broken, cut off or ambiguous is refused, never repaired."""

import json
import re
from collections import Counter
from typing import Any

import msgspec

from onceward_tools.errors import InvalidArguments

MAX_ARGUMENT_DEPTH = 64
_MAX_MESSAGE_CHARS = 1000

# The closing quote is optional so that a cut-off string is passed over once, not once for each quote in it.
_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|([\[{])|([\]}])', re.DOTALL)


def clip(text: str, limit: int = _MAX_MESSAGE_CHARS) -> str:
    """Shorten the middle of a message that may quote a huge value."""
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-limit // 2 :]}"


def decode(text: str) -> Any:
    if text.count("{") + text.count("[") > MAX_ARGUMENT_DEPTH:
        _refuse_deep_nesting(text)
    try:
        value = msgspec.json.decode(text)
    except (msgspec.MsgspecError, ValueError) as error:
        raise InvalidArguments(f"Not valid JSON: {error}. Send one complete JSON value.") from None
    # msgspec keeps the last of two equal keys, while a person who approves the call may read the first.
    # Every pair has a colon, so none was lost if there are no more colons than keys.
    if text.count(":") > (len(value) if type(value) is dict else 0):
        _KEY_CHECKER.decode(text)
    return value


def _refuse_deep_nesting(text: str) -> None:
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token.lastindex:
            depth += 1 if token.lastindex == 1 else -1
            if depth > MAX_ARGUMENT_DEPTH:
                raise InvalidArguments(f"The JSON is nested more than {MAX_ARGUMENT_DEPTH} levels deep.")


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidArguments(clip(f"The key {key!r} appears more than once in one object."))


_KEY_CHECKER = json.JSONDecoder(object_pairs_hook=_refuse_repeated_keys, parse_int=len)
