"""What a session needs from a person, each with the commands that deal with it."""

from contextlib import suppress

import msgspec
from msgspec import Struct

from onceward import View
from onceward.cli.invocation import Invocation
from onceward.cli.terminal import Stream, status
from onceward.cli.text import count, one_line
from onceward.runtime.views import Approval


class Need(Struct, frozen=True):
    status: str
    what: str
    commands: list[str]
    arguments: str = ""


def needs(cli: Invocation, view: View) -> list[Need]:
    def suggest(*words: str) -> str:
        return cli.suggest(*words, session=view.session)

    found = [
        Need(
            "waiting",
            request(approval),
            [suggest("approve", approval.call_id), suggest("decline", approval.call_id)],
            whole_arguments(approval),
        )
        for approval in view.approvals
    ]
    for call in view.unknown:
        what = f"{call.name} {one_line(call.arguments, 100)} may have run. Say if it did:"
        commands = [suggest("resolve", call.call_id, outcome) for outcome in ("ok", "cancelled")]
        found.append(Need("unknown", what, commands))
    resume = suggest("resume", *cli.app_words)
    if view.status == "waiting":
        found.append(Need("waiting", "Once you have answered, go on with:", [resume]))
    elif view.status == "abandoned":
        found.append(
            Need("abandoned", "Its process died in the middle of a turn.", [resume, suggest("stop")])
        )
    elif view.status == "ready":
        found.append(Need("ready", "It has work to do, and nobody is driving it.", [resume]))
    elif view.status == "idle" and view.inbox:
        commands = [suggest("resume", *cli.app_words, "--queued"), suggest("withdraw", view.inbox[0].id)]
        found.append(Need("queued", f"A stop left {count(len(view.inbox), 'input')} in the inbox.", commands))
    return found


def tell(stream: Stream, found: list[Need], indent: str = "") -> None:
    for need in found:
        stream.line(indent, status(need.status), ": ", need.what)
        stream.block(need.arguments, indent + "  │ ")
        for command in need.commands:
            stream.line(indent, "  ", (command, "bold"))


def request(approval: Approval) -> str:
    if approval.reason == "repeat":
        return f"{approval.name} needs approval, as it repeats a call that may have run already."
    return f"{approval.name} needs approval."


def whole_arguments(approval: Approval) -> str:
    """Never cut, since what is approved is what runs. Long ones are laid out, a name a line."""
    if len(approval.arguments) > 100:
        with suppress(ValueError):
            named = msgspec.json.decode(approval.arguments, type=dict[str, msgspec.Raw])
            return "\n".join(
                f"{one_line(name)}: {_value(bytes(raw).decode())}" for name, raw in named.items()
            )
    return approval.arguments


def _value(raw: str) -> str:
    text: str = msgspec.json.decode(raw) if raw.startswith('"') else ""
    return ("\n" + text).replace("\n", "\n    ") if "\n" in text else raw
