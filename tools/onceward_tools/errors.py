"""What a tool raises or returns to say how its call ended."""

from enum import Enum
from typing import Final


class InvalidArguments(ValueError):
    """Model-written JSON does not fit its schema. The message tells the model what to change."""


class ToolError(Exception):
    """The tool failed. The model reads the message as written, with no class name in front."""


class OutcomeUnknown(Exception):
    """The tool cannot tell whether its effect happened. The call is recorded as `unknown`."""


class Stopped(BaseException):
    """The tool really ended early. The call is recorded as `interrupted`.

    It is no `Exception`, so that a tool's own `except Exception` cannot swallow a stop.
    """


class _Verdict(Enum):
    NOT_RUN = "NOT_RUN"

    def __repr__(self) -> str:
        return self.name


NOT_RUN: Final = _Verdict.NOT_RUN
"""Returned by a `reconcile` hook that knows the call had no effect."""
