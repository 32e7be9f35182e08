"""The commands that wrap `onceward.testing`."""

from typing import TYPE_CHECKING

import click

from onceward.cli.apps import App, app_argument, app_options
from onceward.cli.exits import Exit
from onceward.cli.invocation import Invocation, command
from onceward.cli.text import count

if TYPE_CHECKING:
    from onceward.testing import Replay, SoakReport


@command(session=None)
def verify(cli: Invocation) -> Exit:
    """Replay the whole database, and check the log's invariants."""
    from onceward.testing.verify import verify

    with cli.err.progress("Verifying") as on_progress:
        report = verify(cli.existing_db(), on_progress)
    if not cli.as_json:
        for problem in report.problems:
            cli.out.line(problem)
    verdict = ("Sound", "green") if report.ok else (count(len(report.problems), "problem"), "red")
    cli.answer(
        report.to_dict(), verdict, f": {count(report.sessions, 'session')}, {count(report.events, 'event')}."
    )
    return Exit.OK if report.ok else Exit.CHECK_FAILED


@command()
@app_argument
@app_options
async def replay(cli: Invocation, app: App) -> Exit:
    """Find where today's agent departs from a recorded session.

    No model is called, and no tool runs.
    """
    from onceward.testing.replay import replay

    async with app.load_with_budget(cli) as (agent, _):
        async with cli.open() as coordinator:
            session = await cli.session(coordinator)
        found = replay(cli.path, session.name, agent)
    return _verdict(cli, found)


@command(session=None, db=False)
@click.argument("folder", type=click.Path(file_okay=False), required=False)
@click.option("--kills", metavar="N", default=100, show_default=True, help="How many processes to kill.")
@click.option("--processes", metavar="N", default=3, show_default=True, help="How many run at once.")
@click.option(
    "--seed", metavar="N", default=0, show_default=True, help="Fixes the choices, but not the timing."
)
def soak(cli: Invocation, folder: str | None, kills: int, processes: int, seed: int) -> Exit:
    """Kill and pause real processes on one file, and count the effects.

    The database and the ledger stay in FOLDER. Without one, they are kept only if there is a violation.
    """
    import shutil
    import tempfile

    from onceward.testing.soak import soak

    place, report = folder or tempfile.mkdtemp(prefix="onceward-soak-"), None
    try:
        with cli.err.progress("Killing") as on_progress:
            report = soak(place, kills=kills, processes=processes, seed=seed, on_progress=on_progress)
    finally:
        if report and not report.ok:
            cli.err.line(f"The database and the ledger are in {place}.")
        elif not folder:
            shutil.rmtree(place, ignore_errors=True)
    return _verdict(cli, report)


def _verdict(cli: Invocation, found: "Replay | SoakReport") -> Exit:
    if cli.as_json:
        cli.out.json(found.to_dict())
    else:
        cli.out.block(str(found))
    return Exit.OK if found.ok else Exit.CHECK_FAILED
