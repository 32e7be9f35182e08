"""Sorts a provider's error into the next move. No provider has one reliable signal, so several are read."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from onceward.models.protocol import ModelError
from onceward_eventlog.values import FaultKind, Usage

_OVERFLOW = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input) is too long|request[ _]too[ _]large"
    r"|maximum (prompt length|model length|number of tokens allowed)",
    re.IGNORECASE,
)
# These two are matched against the error's code alone: a passing rate limit can mention billing in its text.
_NO_CREDIT = re.compile(r"insufficient_(quota|balance)|billing")
_BAD_REQUEST = re.compile(r"invalid|authentication|permission|not_found|policy|image|mismatch")


def unusable(message: str) -> ModelError:
    """The error for a fault in the model's settings, which no retry cures and which costs nothing."""
    return ModelError(message, "fatal", usage=Usage())


def provider_fault(
    body: object,
    status: int | None = None,
    headers: Mapping[str, str] | None = None,
    usage: Usage | None = None,
) -> ModelError:
    """The error for an HTTP refusal, or with no `status` for an error event inside a stream."""
    error = _innermost(body)
    message = str(error.get("message") or body or "no reason given")
    code = " ".join(str(error[key]) for key in ("type", "code") if error.get(key) not in (None, "", "error"))
    where = f"HTTP {status}" if status else "the stream failed"
    if status == 404:
        message += " (check base_url and the model's name)"
    if status is None and isinstance(error.get("code"), int):
        status = error["code"]  # gateways report the upstream status this way
    return ModelError(
        f"{where} ({code}): {message}" if code else f"{where}: {message}",
        _kind(status, code, message, headers or {}),
        retry_after=_retry_after(headers or {}),
        usage=usage,
    )


def _innermost(body: object) -> Mapping[str, Any]:
    if isinstance(body, list) and body:
        return _innermost(body[0])
    if isinstance(body, dict):
        return _innermost(body["error"]) if body.get("error") else body
    return {"message": body}


def _kind(status: int | None, code: str, message: str, headers: Mapping[str, str]) -> FaultKind:
    if _NO_CREDIT.search(code):
        return "fatal"
    if status == 413 or _OVERFLOW.search(f"{code} {message}"):
        return "overflow"
    if (advice := headers.get("x-should-retry")) in ("true", "false"):
        passing = advice == "true"
    elif status is not None and 300 <= status < 600:
        passing = status in (408, 409, 429) or (status >= 500 and status != 501)
    else:
        passing = not _BAD_REQUEST.search(code)
    return "retry" if passing else "fatal"


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import parsedate_to_datetime

    for header, to_seconds in (
        ("retry-after-ms", lambda value: float(value) / 1000),
        ("retry-after", float),
        ("retry-after", lambda value: parsedate_to_datetime(value).timestamp() - time.time()),
    ):
        with suppress(KeyError, ValueError, OverflowError):
            if math.isfinite(seconds := to_seconds(headers[header])):
                return max(float(seconds), 0.0)
    return None
