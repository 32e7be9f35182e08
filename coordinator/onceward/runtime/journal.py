"""Diagnostic logs, through the standard `onceward` logger. They hold no prompt, argument or result."""

import logging
from collections.abc import Sequence
from typing import Any

from onceward_eventlog.events import Event

_logger = logging.getLogger("onceward")
_logger.addHandler(logging.NullHandler())


def _bound(**context: object) -> Any:
    import structlog  # only once the host has asked for logs: it is slow to import

    renderer = structlog.processors.KeyValueRenderer(
        key_order=["event", "session", "step"], drop_missing=True
    )

    def to_logging(logger: Any, method: str, fields: Any) -> Any:
        exc_info = fields.pop("exc_info", None)
        extra = {key: fields[key] for key in ("session", "step", "call") if key in fields}
        return (renderer(logger, method, fields),), {"exc_info": exc_info, "extra": extra}

    bound = structlog.stdlib.BoundLogger(_logger, [to_logging], {})
    return bound.bind(**{key: value for key, value in context.items() if value is not None})


def committed(session: str, step: int, events: Sequence[Event]) -> None:
    if _logger.isEnabledFor(logging.DEBUG):
        for event in events:
            step = getattr(event, "step", step)
            _bound(session=session, step=step, call=getattr(event, "call", None)).debug(event.type)


def failed(what: str, error: BaseException, session: str, step: int, call: str | None = None) -> None:
    if _logger.isEnabledFor(logging.INFO):
        _bound(session=session, step=step, call=call).info(what, exc_info=error)
