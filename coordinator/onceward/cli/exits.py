"""Exit codes, and the error that carries one."""

from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    ERROR = 1
    USAGE = 2
    WAITING = 3
    FAILED = 4
    DECLINED = 5
    OVER_BUDGET = 6
    CHECK_FAILED = 7
    INTERRUPTED = 130
    TERMINATED = 143


def for_turn(status: str) -> Exit:
    return Exit.OK if status == "completed" else Exit[status.upper()]


class Refusal(Exception):
    """The command cannot go on. The message names the cause and the fix."""

    def __init__(self, message: str, code: Exit = Exit.ERROR) -> None:
        super().__init__(message)
        self.code = code
