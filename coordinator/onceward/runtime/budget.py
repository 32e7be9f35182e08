"""Budgets, from code or from the environment."""

import math
import os
from collections.abc import Mapping
from typing import Self

from attrs import asdict, fields_dict, frozen

from onceward.runtime.errors import BadSetting
from onceward_eventlog.values import Bounds

ENV_PREFIX = "ONCEWARD_BUDGET_"


@frozen(kw_only=True)
class Budget:
    """Bounds on a turn and on its session. Each is off unless set, and time is working time.

    All but `hard_seconds` are checked between steps, so they let the running step finish.
    """

    tokens: int | None = None
    seconds: float | None = None
    hard_seconds: float | None = None
    steps: int | None = None
    session_tokens: int | None = None
    session_seconds: float | None = None

    def __attrs_post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None and not _fits(name, value):
                raise BadSetting(f"Budget({name}={value!r}) must be {_wanted(name)}, or None for no bound")

    @classmethod
    def from_env(cls, environ: Mapping[str, str] | None = None) -> Self:
        """Read `ONCEWARD_BUDGET_TOKENS` and its like. Anything unreadable is refused, never ignored."""
        names = {ENV_PREFIX + name.upper(): name for name in fields_dict(cls)}
        values = {}
        for variable, text in (os.environ if environ is None else environ).items():
            if not variable.upper().startswith(ENV_PREFIX):
                continue
            if variable not in names:
                raise BadSetting(f"{variable} is not a budget setting; those are {', '.join(names)}")
            name = names[variable]
            try:
                value = float(text) if "seconds" in name else int(text)
            except ValueError:
                value = None
            if not _fits(name, value):
                raise BadSetting(f"{variable}={text!r} must be {_wanted(name)}; unset it for no bound")
            values[name] = value
        return cls(**values)  # type: ignore[arg-type]

    def bounds(self) -> Bounds:
        return Bounds(**asdict(self))


def _fits(name: str, value: object) -> bool:
    kinds = (int, float) if "seconds" in name else (int,)
    return isinstance(value, kinds) and type(value) in kinds and 0 < value < 2**63 and math.isfinite(value)


def _wanted(name: str) -> str:
    return "a positive, finite number of seconds" if "seconds" in name else "a positive whole number"
