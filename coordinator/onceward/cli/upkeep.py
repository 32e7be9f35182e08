"""The commands that copy, move and remove whole sessions."""

from pathlib import Path

import click

from onceward.cli import driving
from onceward.cli.exits import Exit, Refusal
from onceward.cli.invocation import Invocation, command
from onceward.cli.text import count

_file = click.argument("file", type=click.Path(dir_okay=False, path_type=Path))


@command()
@_file
async def export(cli: Invocation, file: Path) -> None:
    """Write a session to a new JSON Lines file."""
    async with cli.open() as coordinator:
        session = await cli.session(coordinator)
        await session.export(file)
    cli.answer({"session": session.name, "path": file}, f"Exported session {session.name} to {file}.")


@command("import", session="The name to give it. By default, the one that it had.")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
async def import_(cli: Invocation, file: Path) -> None:
    """Add an exported session, whole or not at all.

    Nothing runs.
    """
    async with cli.open(create=True) as coordinator:
        session = await coordinator.import_session(file, name=cli.named)
        view = await session.view(limit=1)
        cli.answer(
            {"session": session.name, "status": view.status, "turns": view.turn},
            f"Imported session {session.name}, with {count(view.turn, 'turn')}.",
        )
        await driving.advise(cli, session)


@command(session=None)
@_file
async def backup(cli: Invocation, file: Path) -> None:
    """Copy the database to a new file, while turns go on."""
    async with cli.open() as coordinator:
        await coordinator.backup(file)
    cli.answer({"path": file}, f"Copied {cli.db} to {file}.")


@command()
@click.argument("name", metavar="[NEW_NAME]", required=False)
@click.option(
    "--step", type=click.IntRange(1), metavar="N", help="Keep up to this step. By default, the last."
)
async def fork(cli: Invocation, name: str | None, step: int | None) -> None:
    """Start a new session from another's history.

    It repeats no effect.
    """
    async with cli.open() as coordinator:
        parent = await cli.session(coordinator)
        child = await parent.fork(name, step=step)
    cli.answer({"session": child.name, "parent": parent.name}, f"Forked {parent.name} as {child.name}.")


@command(session="The one to delete. There is no default.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask, even at a terminal.")
async def delete(cli: Invocation, yes: bool) -> None:
    """Remove a session, and give its space back."""
    if cli.named is None:
        raise Refusal("say which session to delete, with --session NAME", Exit.USAGE)
    async with cli.open() as coordinator:
        session = await cli.session(coordinator)
        if cli.interactive and not yes:
            try:
                answer = driving.ask(cli, f"Delete session {session.name!r} for good? [y/N] ")
            except (EOFError, KeyboardInterrupt):
                answer = ""
            if answer.lower() not in ("y", "yes"):
                raise Refusal("nothing was deleted")
        await session.delete()
    cli.answer({"session": session.name, "deleted": True}, f"Deleted session {session.name}.")
