"""Real processes on one database, under SIGKILL and SIGSTOP.

`soak` starts a `supervisor`, which forks and signals the `worker`s. They note effects and acknowledgements
in a ledger outside the database, and `judge` holds the log against it.
"""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from onceward.runtime.errors import BadSetting, OncewardError
from onceward.testing.verify import Findings

DATABASE, LEDGER = "soak.db", "soak.ledger"
_MAX_PROCESSES = 64


class SoakReport(Findings, frozen=True):
    """What the processes went through, and the violations found."""

    kills: int
    pauses: int
    takeovers: int
    recoveries: int
    turns: int
    effects: int
    unknown: int  # calls that settled as unknown
    events: int
    seconds: float

    def __str__(self) -> str:
        return "\n".join(
            [
                f"{self.kills:,} kills and {self.pauses:,} pauses in {self.seconds:.0f} s:"
                f" {self.recoveries:,} recoveries, {self.takeovers:,} takeovers",
                f"{self.turns:,} turns, {self.effects:,} effects, {self.unknown:,} unknown outcomes,"
                f" {self.events:,} events",
                *(self.problems or ["No violation."]),
            ]
        )


def soak(
    folder: str | os.PathLike[str],
    *,
    kills: int = 100,
    processes: int = 3,
    seed: int = 0,
    on_progress: Callable[[int, int], None] | None = None,
) -> SoakReport:
    """Keep `processes` workers on one new database in `folder` until `kills` of them have been killed.

    `seed` fixes the choices, but not the timing. `on_progress` gets the kills so far and their total.
    """
    import subprocess

    if sys.platform == "win32":
        raise OncewardError("the soak needs fork() and SIGSTOP, which Windows lacks")
    if type(kills) is not int or kills < 1:
        raise BadSetting(f"kills must be a whole number of at least 1, not {kills!r}")
    if type(processes) is not int or not 1 <= processes <= _MAX_PROCESSES:
        raise BadSetting(f"processes must be a whole number from 1 to {_MAX_PROCESSES}, not {processes!r}")
    place = Path(folder).expanduser().resolve()
    place.mkdir(parents=True, exist_ok=True)
    for name in (DATABASE, LEDGER):
        if (place / name).exists():
            raise FileExistsError(f"{place / name} exists already; give the soak a folder of its own")

    # Forking is what makes a restart cheap, and only a fresh process with no threads can fork safely.
    command = [sys.executable, "-m", f"{__name__}.supervisor", *map(str, (place, kills, processes, seed))]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, process_group=0) as supervisor:
        try:
            for line in supervisor.stdout or ():
                news = msgspec.json.decode(line, type=int | SoakReport)
                if isinstance(news, SoakReport):
                    return news
                if on_progress:
                    on_progress(news, kills)
        finally:
            # The group holds only it and its workers, and its id cannot be reused before we reap it.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(supervisor.pid, signal.SIGKILL)
    raise OncewardError("the soak's supervisor ended with no report; its error is on standard error")
