"""The commands that wrap `onceward.testing`."""

from onceward.cli.apps import App, app_argument, app_options
from onceward.cli.exits import Exit
from onceward.cli.invocation import Invocation, command
from onceward.cli.text import count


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
        found = replay(cli.db, session.name, agent)
    if cli.as_json:
        cli.out.json(found.to_dict())
    else:
        cli.out.block(str(found))
    return Exit.OK if found.ok else Exit.CHECK_FAILED
