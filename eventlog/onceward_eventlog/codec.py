"""The stored form of an event: its tag, its version, and its fields as JSON with defaults left out."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import cattrs
import msgspec

from onceward_eventlog import events
from onceward_eventlog.errors import DatabaseDamaged, DatabaseTooNew
from onceward_eventlog.events import Event, LiveEvent

EVENT_TYPES: dict[str, type[Event]] = {
    kind.type: kind
    for kind in vars(events).values()
    if isinstance(kind, type)
    and issubclass(kind, Event)
    and kind is not Event
    and not issubclass(kind, LiveEvent)
}


def _exactly(*kinds: type) -> Callable[[object, object], object]:
    def check(value: object, _: object) -> object:
        if type(value) not in kinds:
            raise TypeError(f"expected {kinds[0].__name__}, got {type(value).__name__}")
        return value

    return check


# Stock cattrs would turn None into "None" and "false" into True, and so hide damage.
_converter = cattrs.Converter(omit_if_default=True, forbid_extra_keys=True, detailed_validation=False)
for _kinds in ((str,), (int,), (bool,), (float, int)):
    _converter.register_structure_hook(_kinds[0], _exactly(*_kinds))
_to_json = msgspec.json.Encoder().encode
_from_json = msgspec.json.Decoder(dict[str, Any]).decode


@cache
def _unstructurer(tag: str) -> Callable[[Event], dict[str, Any]]:
    return _converter.get_unstructure_hook(EVENT_TYPES[tag])


@cache
def _structurer(tag: str, version: int) -> Callable[[dict[str, Any], None], Event]:
    kind = EVENT_TYPES.get(tag)
    if kind is None or version > kind.version:
        raise DatabaseTooNew(f"event {tag!r}, version {version}, is from a newer release; upgrade Onceward")
    return _converter.get_structure_hook(kind)


def prepare(tags: Iterable[str]) -> None:
    """Compile the encoders of these events now, and not on first use."""
    for tag in tags:
        _unstructurer(tag)


def encode(event: Event) -> str:
    return _to_json(_unstructurer(event.type)(event)).decode()


def decode(tag: str, version: int, data: str | bytes) -> Event:
    try:
        return _structurer(tag, version)(_from_json(data), None)
    except DatabaseTooNew:
        raise
    except Exception as error:  # cattrs has no one class for bad input
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DatabaseDamaged(f"a {tag} event cannot be read: {problem}") from error
