"""A deterministic simulator: the real core, runtime and SQLite, on a fake clock, scheduler and disk.

A schedule is a script, one move a line. `schedules` generates them, `world` plays them, and `story`,
`ledger`, `audit` and `moves` hold the invariants. docs/testing.md describes the lines.
"""

from collections import Counter
from functools import partial
from textwrap import indent

from onceward.testing.ledger import Ledger, Violation
from onceward.testing.simulator.world import opened

__all__ = ["Violation", "explore", "play"]


def play(script: str, reached: Counter[str] | None = None) -> Ledger:
    """Play a script, stop its faults and let all finish. Raise `Violation` if an invariant breaks."""
    lines = [line.strip() for line in script.strip().splitlines() if line.strip()]
    with opened(Counter() if reached is None else reached) as world:
        try:
            for line in lines:
                world.perform(line)
            world.heal()
            world.check()
        except Violation as violation:
            violation.script = "\n".join(lines)
            violation.add_note(indent(violation.script, "    "))
            raise
        world.reached["schedules"] += 1
        return world.ledger


def explore(count: int, seed: int = 0, *, shrink: bool = True) -> Counter[str]:
    """Play `count` generated schedules. Return how often each move, fault and event was reached."""
    from onceward.testing.search import search
    from onceward.testing.simulator.schedules import schedules

    reached: Counter[str] = Counter()
    try:
        search(schedules(), partial(play, reached=reached), count, seed, shrink)
    except Violation as violation:
        violation.add_note(f"Give those lines to play(), or find them again with explore({count}, {seed}).")
        raise
    return reached
