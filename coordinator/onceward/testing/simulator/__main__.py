"""`python -m onceward.testing.simulator`: a long run, with counts of what it reached."""

import gc
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

from onceward.testing.simulator import Violation, explore, play

_BATCH = 500  # Hypothesis remembers every case of a search, so a long run is many short ones


@click.command()
@click.option("--schedules", default=1000, type=click.IntRange(1), show_default=True)
@click.option("--seed", default=0, type=click.IntRange(0), show_default=True)
@click.option("--jobs", default=1, type=click.IntRange(1), show_default=True, help="Processes to use.")
@click.option(
    "--script", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="Play only this."
)
def main(schedules: int, seed: int, jobs: int, script: Path | None) -> None:
    """Play generated schedules of faults against the real coordinator. Exit 1 if an invariant breaks."""
    started, reached = time.monotonic(), Counter[str]()
    counts = [min(_BATCH, schedules - done) for done in range(0, schedules, _BATCH)]
    seeds = [seed * 1_000_000 + number for number in range(len(counts))]
    pool = ProcessPoolExecutor(jobs, initializer=gc.set_threshold, initargs=(20_000,))  # a tenth faster
    try:
        if script:
            try:
                play(script.read_text(encoding="utf-8"), reached)
            except ValueError as error:
                raise click.BadParameter(str(error), param_hint="--script") from error
        for batch in () if script else pool.map(explore, counts, seeds):
            reached += batch
            click.echo(f"{reached['schedules']:,} of {schedules:,}", err=True)
    except Violation as violation:
        raise click.ClickException("\n".join([str(violation), *violation.__notes__])) from None
    finally:
        pool.shutdown(cancel_futures=True)
    played = reached.pop("schedules")
    for name, count in sorted(reached.items()):
        click.echo(f"{count:>12,}  {name}")
    click.echo(f"{played:,} schedules from seed {seed} in {time.monotonic() - started:.0f} s: no violation")


if __name__ == "__main__":
    main()
