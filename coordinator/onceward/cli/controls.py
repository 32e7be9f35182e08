"""The commands that steer a session through the log. They need no agent, and work from any process."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Literal

import click

from onceward import Session
from onceward.cli import driving
from onceward.cli.apps import App, app_options
from onceward.cli.exits import Exit, Refusal
from onceward.cli.invocation import Invocation, command, having, the_one
from onceward.cli.terminal import status
from onceward.cli.turns import id_option, image_option, read_input
from onceward.runtime.content import clean

_OF_THE_CALL = "By default, the one that holds the call."
_resume_option = click.option(
    "--resume", "spec", metavar="APP", help="Then go on with the turn, on this agent."
)


@command(session="The session, made if it is new. By default, the latest.")
@click.argument("prompt")
@click.option("--steer", is_flag=True, help="Enter the open turn at its next step, and not after it.")
@id_option
@image_option
async def send(
    cli: Invocation, prompt: str, steer: bool, input_id: str | None, images: Sequence[str]
) -> None:
    """Put a prompt in a session's inbox.

    Whoever drives the session takes it up, or else the next resume does. A PROMPT of - is read from stdin.
    """
    text, pictures = read_input(prompt, images)
    async with cli.open(create=cli.named is not None) as coordinator:
        session = await cli.session(coordinator) if cli.named is None else coordinator.session(cli.named)
        receipt = await session.send(text, id=input_id, mode="steer" if steer else "queue", images=pictures)
        cli.answer(receipt, f"Input {receipt.id} is in session {session.name}.")
        await driving.advise(cli, session)


@command()
@click.argument("input_id", metavar="INPUT_ID")
async def withdraw(cli: Invocation, input_id: str) -> None:
    """Take a prompt back out of the inbox."""
    async with cli.open() as coordinator:
        session = await cli.session(coordinator)
        if not await session.withdraw(input_id):
            show = cli.suggest("show", session=session.name)
            raise Refusal(f"{input_id!r} is not in the inbox, and may have run; `{show}` lists what is")
    cli.answer({"session": session.name, "id": input_id}, f"Withdrew {input_id} from session {session.name}.")


@command(session=_OF_THE_CALL)
@click.argument("call_id")
@click.option("--always", is_flag=True, help="Approve this tool for the rest of the session.")
@_resume_option
@app_options
async def approve(cli: Invocation, app: App, call_id: str, always: bool) -> Exit:
    """Let a waiting call run."""
    return await _decide(cli, app, call_id, "approved", lambda it: it.approve(call_id, always=always))


@command(session=_OF_THE_CALL)
@click.argument("call_id")
@click.option("--feedback", metavar="TEXT", help="Tell the model why, and let the turn go on.")
@_resume_option
@app_options
async def decline(cli: Invocation, app: App, call_id: str, feedback: str | None) -> Exit:
    """Refuse a waiting call."""
    return await _decide(cli, app, call_id, "declined", lambda it: it.decline(call_id, feedback=feedback))


async def _decide(
    cli: Invocation, app: App, call_id: str, wanted: str, answer: Callable[[Session], Awaitable[str]]
) -> Exit:
    async with app.open(cli) if app.given else cli.open() as coordinator:
        session = await cli.session_of(coordinator, call_id)
        if (stands := await answer(session)) != wanted:
            raise Refusal(f"call {call_id} was {stands} already, and that stands")
        if app.given:
            return await driving.resume(cli, session)
        cli.answer(
            {"session": session.name, "call_id": call_id, "answer": stands}, status(stands), f" {call_id}"
        )
        await driving.advise(cli, session)
    return Exit.OK


@command(session="By default, the only one with an open turn.")
async def stop(cli: Invocation) -> None:
    """Stop the open turn.

    Queued input stays queued.
    """
    async with cli.open() as coordinator:
        if cli.named is None and (
            busy := await having(coordinator, ["running", "waiting", "ready", "abandoned"])
        ):
            cli.named = the_one([info.name for info in busy], "have work under way")
        session = await cli.session(coordinator)
        stopped = await session.stop()
        words = f"Stopped session {session.name}." if stopped else f"Session {session.name} has no open turn."
        if stopped and (await session.view(limit=1)).status == "running":
            words = f"Session {session.name} will stop once its process, which may be suspended, sees this."
        cli.answer({"session": session.name, "stopped": stopped}, words)
        await driving.advise(cli, session)


@command(session=_OF_THE_CALL)
@click.argument("call_id")
@click.argument("outcome", type=click.Choice(["ok", "error", "cancelled", "interrupted"]), default="ok")
@click.option("--result", metavar="TEXT", help="What the call gave, for the model.")
async def resolve(
    cli: Invocation,
    call_id: str,
    outcome: Literal["ok", "error", "cancelled", "interrupted"],
    result: str | None,
) -> None:
    """Say what became of a call of unknown outcome.

    It ran (ok, the default), it failed (error), it never ran (cancelled), or it ran in part (interrupted).
    """
    async with cli.open() as coordinator:
        session = await cli.session_of(coordinator, call_id)
        stands = await session.resolve(call_id, outcome, result)
    if stands.outcome != outcome:
        raise Refusal(f"call {call_id} was resolved as {stands.outcome} already, and that stands")
    if result is not None and stands.text != clean(result):
        raise Refusal(f"call {call_id} was resolved with another result already, and that stands")
    cli.answer(stands, f"Resolved {call_id} as ", status(outcome), ".")


@command(session="By default, the one that holds the call, or the latest.")
@click.argument("item", metavar="SEQ|CALL_ID")
async def exclude(cli: Invocation, item: str) -> None:
    """Hide a message or a result from the model.

    It frees a session whose provider keeps refusing one item. `onceward show` gives the numbers and ids.
    """
    target = int(item) if item.isdecimal() else item
    async with cli.open() as coordinator:
        session = await (cli.session(coordinator) if item.isdecimal() else cli.session_of(coordinator, item))
        await session.exclude(target)
    cli.answer({"session": session.name, "excluded": target}, f"Excluded {item} from session {session.name}.")
