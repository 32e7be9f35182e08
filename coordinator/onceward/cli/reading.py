"""The commands that only read."""

from typing import get_args

import click

from onceward import Session, View
from onceward.cli import advice, eventlines
from onceward.cli.exits import Exit, Refusal
from onceward.cli.invocation import Invocation, command
from onceward.cli.terminal import status
from onceward.cli.text import count, duration, moment, one_line, tokens
from onceward.runtime.views import Status

_POSITIVE = click.IntRange(1, 2**31)
_CURSOR = click.IntRange(0, 2**62)
_PREVIEW_CHARS = 100
_DIFF_STYLES = (
    ("+++", "bold"),
    ("---", "bold"),
    ("diff ", "bold"),
    ("+", "green"),
    ("-", "red"),
    ("@@", "cyan"),
)


@command(session=None)
@click.option("--status", "only", type=click.Choice(get_args(Status)), help="List only these.")
@click.option("--limit", type=_POSITIVE, metavar="N", default=50, show_default=True, help="Sessions a page.")
@click.option(
    "--before", type=_CURSOR, metavar="POSITION", help="Start the page after this session's position."
)
async def sessions(cli: Invocation, only: Status | None, limit: int, before: int | None) -> None:
    """List sessions, the latest first."""
    async with cli.open() as coordinator:
        found = await coordinator.sessions(status=only, limit=limit + 1, before=before)
    page = found[:limit]
    if cli.as_json or not page:
        return cli.answer(page, "No sessions.")
    rows = [
        (
            info.name,
            status(info.status),
            str(info.turns),
            (str(info.unknown or ""), "magenta"),
            (moment(info.updated_ms, "%Y-%m-%d %H:%M"), "dim"),
            one_line(info.title, 45),
        )
        for info in page
    ]
    cli.out.table(("SESSION", "STATUS", "TURNS", "UNKNOWN", "UPDATED", "FIRST PROMPT"), rows)
    if found[limit:]:
        words = [
            "--limit",
            str(limit),
            "--before",
            str(page[-1].position),
            *(("--status", only) if only else ()),
        ]
        cli.note("More: ", (cli.suggest("sessions", *words), "bold"))


@command(session="By default, the one that holds the call, or the latest.")
@click.argument("call_id", required=False)
@click.option(
    "--limit", type=_POSITIVE, metavar="N", default=200, show_default=True, help="Last items to show."
)
async def show(cli: Invocation, call_id: str | None, limit: int) -> None:
    """Show a conversation, or a call's whole result."""
    async with cli.open() as coordinator:
        if call_id is not None:
            return await _show_result(cli, await cli.session_of(coordinator, call_id), call_id)
        view = await (await cli.session(coordinator)).view(limit=limit)
    if cli.as_json:
        cli.out.json(view)
    else:
        _show_view(cli, view)


async def _show_result(cli: Invocation, session: Session, call_id: str) -> None:
    result = await session.result(call_id)
    if cli.as_json:
        return cli.out.json(result)
    cli.out.block(result.text)
    cli.note(status(result.outcome), f", with {count(len(result.images), 'image')}" * bool(result.images))


def _show_view(cli: Invocation, view: View) -> None:
    out, calls = cli.out, {call.call_id: call for call in view.calls}
    spent = f"{count(view.turn, 'turn')}, {tokens(view.usage)}, {duration(view.seconds * 1000)} of work"
    out.line((view.session, "bold"), "  ", status(view.status), "  ", (spent, "dim"))
    for message in view.messages:
        marks = [message.mark, count(len(message.images), "image") if message.images else None]
        out.line()
        out.line(
            (message.role, "green" if message.role == "user" else "blue"),
            (f" #{message.seq}" + "".join(f" ({mark})" for mark in marks if mark), "dim"),
        )
        out.block(message.text, "  ")
        for call in map(calls.__getitem__, message.call_ids):
            arguments = one_line(call.arguments, _PREVIEW_CHARS)
            out.line(("  → ", "cyan"), (call.name, "bold"), f" {arguments} ", (call.call_id, "dim"))
            out.line("    ", status(call.status), " ", (one_line(call.result or "", _PREVIEW_CHARS), "dim"))
    out.line()
    if view.ending:
        out.line(f"Turn {view.turn} ended: ", status(view.ending), f": {view.error}" if view.error else "")
    for item in view.inbox:
        out.line(
            ("inbox ", "yellow"), (f"{item.id} ({item.mode}) ", "dim"), one_line(item.text, _PREVIEW_CHARS)
        )
    advice.tell(out, advice.needs(cli, view))


@command()
@click.option("--follow", "-f", is_flag=True, help="Keep printing new events, until Ctrl-C.")
@click.option("--all", "every", is_flag=True, help="The events of every session, in the order stored.")
@click.option(
    "--after", type=_CURSOR, metavar="N", default=0, help="Start past this seq, or with --all position."
)
@click.option("--full", is_flag=True, help="Do not shorten texts.")
async def log(cli: Invocation, follow: bool, every: bool, after: int, full: bool) -> None:
    """Print a session's events.

    With --json, one JSON object a line.
    """
    if every and cli.named is not None:
        raise Refusal("give --all or --session, not both", Exit.USAGE)
    async with cli.open() as coordinator:
        source = coordinator if every else await cli.session(coordinator)
        if isinstance(source, Session) and cli.named is None:
            cli.note((f"Session {source.name}", "dim"))
        async for record in source.events(after=after, follow=follow):
            if cli.as_json:
                cli.out.json(record.to_dict())
            else:
                words = eventlines.line(record, None if full else _PREVIEW_CHARS)
                cli.out.line(f"{record.session} " * every, *words)


@command(session="Search only this one. By default, all.")
@click.argument("words", nargs=-1, required=True)
@click.option("--limit", type=_POSITIVE, metavar="N", default=20, show_default=True, help="The most hits.")
async def search(cli: Invocation, words: tuple[str, ...], limit: int) -> None:
    """Find the messages that hold every word."""
    async with cli.open() as coordinator:
        name = None if cli.named is None else (await cli.session(coordinator)).name
        hits = await coordinator.search(" ".join(words), session=name, limit=limit)
    if cli.as_json or not hits:
        return cli.answer(hits, "Nothing found.")
    rows = [(hit.session, str(hit.seq), (hit.type, "dim"), one_line(hit.excerpt, 200)) for hit in hits]
    cli.out.table(("SESSION", "SEQ", "EVENT", "TEXT"), rows)


@command()
@click.option("--turn", type=_POSITIVE, metavar="N", help="By default, the last turn that changed files.")
@click.option("--step", type=_POSITIVE, metavar="N", help="One step, and not a whole turn.")
@click.option("--raw", is_flag=True, help="Leave control characters as they are, to make a patch.")
async def diff(cli: Invocation, turn: int | None, step: int | None, raw: bool) -> None:
    """Show what a turn or a step changed in the workspace."""
    async with cli.open() as coordinator:
        session = await cli.session(coordinator)
        changes, patch = await session.changes(turn=turn, step=step), await session.diff(turn=turn, step=step)
    if cli.as_json:
        cli.out.json({"session": session.name, "changes": changes, "diff": patch})
    elif not patch:
        cli.note("No files changed.")
    elif raw:
        cli.out.raw(patch)
    else:
        for line in patch.removesuffix("\n").split("\n"):
            cli.out.write((line + "\n", diff_style(line)))


def diff_style(line: str) -> str:
    return next((style for start, style in _DIFF_STYLES if line.startswith(start)), "")
