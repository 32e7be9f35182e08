"""`python -m onceward.testing.soak`."""

import tempfile

import click

from onceward.runtime.errors import OncewardError
from onceward.testing.soak import soak


@click.command()
@click.argument("folder", required=False)
@click.option("--kills", default=100, show_default=True)
@click.option("--processes", default=3, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(folder: str | None, kills: int, processes: int, seed: int) -> None:
    """Kill and pause real processes that share one database. Name a FOLDER to keep it and the ledger."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            report = soak(folder or scratch, kills=kills, processes=processes, seed=seed)
        except (OncewardError, OSError) as error:
            raise click.ClickException(str(error)) from error
    click.echo(report)
    raise SystemExit(not report.ok)


if __name__ == "__main__":
    main()
