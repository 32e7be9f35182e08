"""Errors of use. How a turn ends is a value, never one of these."""

from onceward_eventlog.errors import OncewardError as OncewardError


class CoordinatorClosed(OncewardError):
    """The coordinator is not open. The session is safe in the log; resume it from an open one."""


class AgentRequired(OncewardError):
    """This needs the agent's code, and the coordinator was opened without it."""


class NotFound(OncewardError, LookupError):
    """No such session, turn, step, call or message."""


class SessionBusy(OncewardError):
    """This needs a session at rest. Stop its turn, or let it finish."""


class OwnershipLost(OncewardError):
    """A later attempt claimed the step. This one wrote nothing stale, and need do no more."""


class LimitExceeded(OncewardError, ValueError):
    """An input is past a stated limit. Nothing was stored."""


class BadSetting(OncewardError, ValueError):
    """A budget or option cannot be used as given."""
