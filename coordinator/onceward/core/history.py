"""What the model sees: a list of messages that is handed over, and extended, in constant time."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import overload

from onceward.models.protocol import Message

CHARS_A_TOKEN = 4
_TOKENS_A_MESSAGE = 4
_TOKENS_AN_IMAGE = 1500
_valid_wire_id = re.compile(r"[A-Za-z0-9_-]{1,40}").fullmatch  # what every provider accepts


def estimate(message: Message) -> int:
    chars = len(message.text)
    for call in message.calls:
        chars += len(call.name) + len(call.arguments)
    return _TOKENS_A_MESSAGE + chars // CHARS_A_TOKEN + _TOKENS_AN_IMAGE * len(message.images)


def clip(text: str, limit: int) -> str:
    """At most `limit` characters of `text`: its start, its end, and how much is missing between."""
    if len(text) <= limit:
        return text
    kept = max(limit - 50, 0)
    tail = kept // 4
    gap = f"\n[... {len(text) - kept:,} characters left out ...]\n"
    return text[: kept - tail] + gap + text[len(text) - tail :]


class History(Sequence[Message]):
    """Immutable. Successive histories share one list, and each knows how much of it is its own."""

    __slots__ = ("_answered", "_items", "_length", "images", "tokens")

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self._items: list[Message] = []
        self._answered: dict[str, int] = {}  # a call's id on the wire -> where it is answered
        self._length = 0
        self.tokens = 0  # estimated
        self.images: tuple[str, ...] = ()  # digests
        self._extend(messages)

    def plus(self, messages: Iterable[Message]) -> "History":
        if len(self._items) != self._length:  # a draft that was never committed wrote past our end
            messages = list(messages)
            written = self._items[self._length : self._length + len(messages)]
            if written != messages[: len(written)]:
                return History([*self, *messages])
        longer = History.__new__(History)
        longer._items, longer._answered = self._items, self._answered
        longer._length, longer.tokens, longer.images = self._length, self.tokens, self.images
        longer._extend(messages)
        return longer

    def _extend(self, messages: Iterable[Message]) -> None:
        for message in messages:
            if self._length == len(self._items):
                self._items.append(message)
                if message.answers:
                    self._answered[message.answers] = self._length
            if message.images:
                self.images += tuple(image.digest for image in message.images)
            self.tokens += estimate(message)
            self._length += 1

    def can_use(self, wire_id: str) -> bool:
        return self._answered.get(wire_id, self._length) >= self._length and bool(_valid_wire_id(wire_id))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Message]:
        return islice(self._items, self._length)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        if isinstance(index, slice):
            return [self._items[at] for at in range(self._length)[index]]
        return self._items[range(self._length)[index]]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, History | list | tuple) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))
