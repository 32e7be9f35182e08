"""Retry policies, and the checks that option values share."""

import math

import attrs


def check_seconds(name: str, value: object, *, allow_zero: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not math.isfinite(value) or value < 0 or (value == 0 and not allow_zero):
        least = "zero or more" if allow_zero else "more than zero"
        raise ValueError(f"{name} must be finite and {least}, not {value!r}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


@attrs.frozen
class Retry:
    """`attempts` tries in all. The pause starts at `backoff` seconds and doubles up to `max_backoff`."""

    attempts: int = 3
    backoff: float = 0.5
    max_backoff: float = 30.0

    def __attrs_post_init__(self) -> None:
        if type(self.attempts) is not int:
            raise TypeError(f"retry attempts must be a whole number, not {self.attempts!r}")
        if self.attempts < 1:
            raise ValueError(f"retry attempts count the first try, so must be 1 or more, not {self.attempts}")
        check_seconds("backoff", self.backoff, allow_zero=True)
        check_seconds("max_backoff", self.max_backoff, allow_zero=True)
