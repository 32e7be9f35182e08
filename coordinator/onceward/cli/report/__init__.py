"""`onceward report`: a session as one HTML page."""

from pathlib import Path

import click

from onceward.cli.exits import Refusal
from onceward.cli.invocation import Invocation, command


@command()
@click.argument(
    "path", metavar="[FILE]", type=click.Path(dir_okay=False, path_type=Path), default="onceward-report.html"
)
async def report(cli: Invocation, path: Path) -> None:
    """Write a session's timeline as one HTML page.

    FILE is onceward-report.html by default. Only an earlier report is ever overwritten.
    """
    from onceward.cli.report import page, timeline

    if path.exists() and path.stat().st_size:
        with path.open("rb") as old:
            if old.read(len(page.START)) != page.START.encode():
                raise Refusal(f"{path} exists and is not a report; pick another name, or remove it first")
    async with cli.open() as coordinator:
        session = await cli.session(coordinator)
        view = await session.view(limit=1)
        turns = await timeline.read(session, view)
    path.write_text(page.render(view, turns), encoding="utf-8")
    cli.answer(
        {"session": session.name, "path": path}, f"Wrote the report on session {session.name} to {path}."
    )
