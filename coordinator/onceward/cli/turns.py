"""The commands that run an agent."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from functools import partial

import attrs
import click

from onceward import Coordinator, Image, Session, TurnResult
from onceward.cli import driving, signals
from onceward.cli.apps import App, app_argument, app_options
from onceward.cli.exits import Exit, Refusal, for_turn
from onceward.cli.invocation import Invocation, command, having
from onceward.cli.terminal import status
from onceward.cli.text import count, one_line
from onceward.runtime.content import MAX_PROMPT_CHARS, checked_text

_NEW_SESSION = "The session, made if it is new. By default, a new one."
image_option = click.option("--image", "images", metavar="FILE", multiple=True, help="Attach a picture.")
id_option = click.option("--id", "input_id", metavar="ID", help="Makes the command safe to repeat.")
_continue_option = click.option("--continue", "-c", "latest", is_flag=True, help="Use the latest session.")


def read_input(prompt: str, images: Sequence[str]) -> tuple[str, list[Image]]:
    """Checked here, so that a refused prompt makes no database."""
    text = sys.stdin.read(MAX_PROMPT_CHARS + 1) if prompt == "-" else prompt
    return checked_text(text, "a prompt", blank=bool(images)), [Image.from_file(path) for path in images]


async def _session(cli: Invocation, coordinator: Coordinator, latest: bool) -> Session:
    if latest:
        return await cli.session(coordinator)
    return coordinator.session(f"s-{os.urandom(5).hex()}" if cli.named is None else cli.named)


@command(session=_NEW_SESSION)
@click.argument("spec", metavar="[APP]", required=False)
@click.argument("prompt", metavar="PROMPT", required=False)
@_continue_option
@id_option
@image_option
@app_options
async def run(
    cli: Invocation, app: App, prompt: str | None, latest: bool, input_id: str | None, images: Sequence[str]
) -> Exit:
    """Send a prompt, and run its turn.

    APP is file.py:agent or module:agent. A PROMPT of - is read from stdin. Ctrl-C stops the turn.
    """
    if prompt is None:
        if app.spec is None or app.model is None or re.fullmatch(r"\S+\.py(:\w+)?", app.spec):
            raise Refusal('give an agent and a prompt, as in: onceward run app.py:agent "Hello"', Exit.USAGE)
        prompt, app = app.spec, attrs.evolve(app, spec=None)
    if input_id is not None and cli.named is None:
        raise Refusal("an --id counts within one session; give --session too", Exit.USAGE)
    text, pictures = read_input(prompt, images)
    async with app.open(cli, create=not latest) as coordinator:
        session = await _session(cli, coordinator, latest)
        result = await driving.drive(cli, session, _runner(session, text, input_id, pictures))
        return await driving.conclude(cli, session, result)


def _runner(
    session: Session, text: str, input_id: str | None = None, images: Sequence[Image] = ()
) -> driving.Go:
    # With an id, running it again after an approval waits for the same input, and sends no second one.
    return partial(session.run, text, id=os.urandom(8).hex() if input_id is None else input_id, images=images)


@command(session=_NEW_SESSION)
@app_argument
@_continue_option
@app_options
async def chat(cli: Invocation, app: App, latest: bool) -> Exit:
    """Talk with an agent, a line a prompt.

    /help lists the slash commands. Ctrl-C stops a turn, and Ctrl-D leaves.
    """
    results: list[TurnResult] = []
    async with app.load_with_budget(cli) as (agent, deps), cli.open(agent, deps, create=not latest) as opened:
        session = await _session(cli, opened, latest)
        built_in = {"help": "List the commands.", "compact": "Summarise the history.", "exit": "Leave."}
        known = built_in | {name: it.description for name, it in agent.commands_by_name.items()}
        cli.note(
            (f"Session {session.name}, on {agent.model.name}. /help for commands, Ctrl-D to leave.", "dim")
        )
        go: driving.Go | None = None if (await session.view(limit=1)).status == "idle" else session.resume
        while True:
            if go:
                results.append(await driving.drive(cli, session, go, chatting=True))
                if results[-1].status == "waiting":
                    break
            go, line = None, _next_line(cli)
            ours = line[1:] if line[:1] == "/" and line[1:] not in agent.commands_by_name else None
            if ours == "exit" or not line:
                break
            if ours == "help":
                cli.err.table(("", ""), [((f"/{name}", "bold"), what) for name, what in known.items()])
            elif ours != "compact":
                go = _runner(session, line)
            elif (await session.view(limit=1)).cursor:
                go = session.compact
        if cli.as_json:
            cli.out.json([result.to_dict() for result in results])
        await driving.advise(cli, session)
        if results:
            cli.note((f"To go on: {cli.suggest('chat', *cli.app_words, session=session.name)}", "dim"))
    return (
        Exit.OK if not results or (cli.interactive and results[-1].status != "waiting") else _worst(results)
    )


def _next_line(cli: Invocation) -> str:
    """The next line that is not blank, or "" at the end."""
    with suppress(EOFError):
        while True:
            try:
                if line := _read_line(cli).strip():
                    return line
            except KeyboardInterrupt:
                if not cli.interactive:
                    raise
    if cli.interactive:
        cli.err.line()
    return ""


def _read_line(cli: Invocation) -> str:
    if not cli.interactive:
        return driving.ask(cli)
    with suppress(ImportError):  # Windows has none, and its console edits lines itself
        import readline  # noqa: F401  (it gives `input` editing and history)
    cli.err.line()
    with signals.at_a_prompt(), redirect_stdout(sys.__stdout__):  # only there does `input` use readline
        return input("> ")


def _worst(results: list[TurnResult]) -> Exit:
    return max((for_turn(result.status) for result in results), default=Exit.OK)


@command(session="By default, the latest that has work to do.")
@app_argument
@click.option("--all", "every", is_flag=True, help="Resume every session that is abandoned or ready.")
@click.option("--take-over", is_flag=True, help="Oust a process that is alive but stuck.")
@click.option("--queued", is_flag=True, help="Also start input that a stop left in the inbox.")
@app_options
async def resume(cli: Invocation, app: App, every: bool, take_over: bool, queued: bool) -> Exit:
    """Go on after a crash, an approval or a send.

    It drives the open turn, then the queued ones. With nothing to do, it repeats the last turn's result.
    """
    if every and (cli.named is not None or take_over or queued):
        raise Refusal("--session, --take-over and --queued are for one session; drop --all", Exit.USAGE)
    async with app.open(cli) as coordinator:
        if every:
            return await _resume_all(cli, coordinator)
        if take_over:
            session = await cli.session(coordinator, ["running"], ["abandoned", "ready"])
        elif queued:
            session = await cli.session(coordinator)
        else:
            session = await cli.session(coordinator, ["abandoned", "ready"], ["waiting", "running"])
        return await driving.resume(cli, session, take_over=take_over, queued=queued)


async def _resume_all(cli: Invocation, coordinator: Coordinator) -> Exit:
    async def work() -> list[TurnResult]:
        return [
            await driving.drain(coordinator.session(it.session), it) for it in await coordinator.resume_all()
        ]

    sessions = [coordinator.session(info.name) for info in await having(coordinator, ["abandoned", "ready"])]
    results = await signals.stoppable(sessions, work)
    if cli.as_json:
        cli.out.json([result.to_dict() for result in results])
    elif results:
        rows = [(it.session, status(it.status), one_line(it.error or it.text, 100)) for it in results]
        cli.out.table(("SESSION", "STATUS", "ANSWER"), rows)
    cli.note(f"Resumed {count(len(results), 'session')}.")
    for result in results:
        await driving.advise(cli, coordinator.session(result.session))
    return _worst(results)


@command()
@app_argument
@app_options
async def compact(cli: Invocation, app: App) -> Exit:
    """Summarise a session's history for the model.

    The log keeps the originals.
    """
    async with app.open(cli) as coordinator:
        session = await cli.session(coordinator)
        if (now := (await session.view(limit=1)).status) != "idle":
            raise Refusal(f"session {session.name!r} is {now}; finish or stop its turn first")
        return await driving.conclude(cli, session, await driving.drive(cli, session, session.compact))


@command()
@app_argument
@app_options
async def undo(cli: Invocation, app: App) -> Exit:
    """Revert the last turn's file changes.

    A file that was edited since is left as it is, and the exit code is then 1.
    """
    async with app.open(cli) as coordinator:
        undone = await (await cli.session(coordinator)).undo()
    if cli.as_json:
        cli.out.json(undone)
    else:
        for path in undone.restored:
            cli.out.line(("restored ", "green"), path)
        for path, why in undone.refused.items():
            cli.out.line(("left ", "yellow"), f"{path}: {why}")
        cli.note(f"Undid turn {undone.turn}.")
    return Exit.ERROR if undone.refused else Exit.OK
