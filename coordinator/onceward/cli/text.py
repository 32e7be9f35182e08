"""Text from users, models and tools, made fit to show to a person."""

import re
from datetime import datetime

from onceward.models import Usage

# Control characters, and those that reorder or break a line as it is displayed. CRLF is a plain line end.
_ACTIVE = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)",
)


def inert(text: str) -> str:
    """The text with whatever a terminal would obey spelt out."""
    return _ACTIVE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str, limit: int | None = None) -> str:
    cut = limit is not None and len(text) > limit
    return re.sub(r"\r?\n\s*|\t", " ", inert(text[:limit].strip("\r\n"))) + "…" * cut


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def tokens(usage: Usage) -> str:
    return "about " * usage.estimated + count(usage.total_tokens, "token")


def duration(ms: float) -> str:
    for unit, size in (("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000)):
        if ms >= size:
            return f"{ms / size:.1f} {unit}"
    return f"{max(ms, 0):.0f} ms"


def moment(at_ms: int, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    try:
        return datetime.fromtimestamp(at_ms / 1000).strftime(form)
    except (ValueError, OverflowError, OSError):  # an imported session may hold any number
        return "?"
