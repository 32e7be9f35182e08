"""`onceward demo`: the promise, kept across a real kill."""

import shutil
import subprocess
import sys
from pathlib import Path

import anyio
from msgspec import Struct

from onceward import Record, TurnResult
from onceward.cli import eventlines
from onceward.cli.exits import Exit, Refusal
from onceward.cli.invocation import Invocation, command
from onceward.cli.terminal import Part, Stream, status
from onceward_eventlog import events as e

_BEAT_SECONDS = 0.7  # at a terminal, so that the story can be followed
_SHOWN = ("Input.Admitted", "Step.Claimed", "Model.", "Tool.", "Turn.Ended")
_LINE_START_COLUMNS = 37  # what an event's line takes before its text


class Story(Struct, frozen=True):
    killed_pid: int
    status_after_kill: str
    events_before_kill: int
    events: list[Record]
    result: TurnResult
    ledger: list[str]


@command(session=None, db=False)
async def demo(cli: Invocation) -> Exit:
    """Kill an agent inside a payment, resume it, and see one payment.

    It needs no key and no network, and leaves nothing behind.
    """
    from tempfile import TemporaryDirectory

    with TemporaryDirectory(prefix="onceward-demo-") as folder:
        story = await _play(Path(folder))
    if cli.as_json:
        facts = {"killed_pid": story.killed_pid, "status_after_kill": story.status_after_kill}
        events = [record.to_dict() for record in story.events]
        cli.out.json({**facts, "events": events, "result": story.result, "ledger": story.ledger})
    else:
        await _tell(cli.out, story)
    return Exit.OK if len(story.ledger) == 1 and story.result.status == "completed" else Exit.CHECK_FAILED


async def _play(folder: Path) -> Story:
    from onceward.cli import shop

    # With -P, no file in the user's folder can stand in for a module.
    program = [sys.executable, "-P", "-m", shop.__name__, str(folder)]
    with subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        said = child.stdout.readline().strip() if child.stdout else ""
        child.kill()
        child.wait()
    if said != shop.PAID:
        raise Refusal("the demo's child process ended before it reached the payment")
    async with shop.coordinator(folder) as coordinator:
        session = coordinator.session(shop.SESSION)
        found = await session.view()
        result = await session.resume()
        events = [record async for record in session.events(follow=False)]
    ledger = (folder / shop.LEDGER).read_text(encoding="utf-8").splitlines()
    return Story(child.pid, found.status, found.cursor, events, result, ledger)


def _matters(record: Record) -> bool:
    match record.event:
        case e.StepClaimed(recovery=False) | e.ModelReplied(text="") | e.ToolAbandoned():
            return False
    return record.type.startswith(_SHOWN)


async def _tell(out: Stream, story: Story) -> None:
    width = max(shutil.get_terminal_size((160, 0)).columns - _LINE_START_COLUMNS, 16)

    async def chapter(number: int, *title: Part) -> None:
        await anyio.sleep(_BEAT_SECONDS if out.is_terminal and number > 1 else 0)
        out.line()
        out.line((f"{number}. ", "bold"), *title)

    def show(records: list[Record]) -> None:
        for record in filter(_matters, records):
            _, kind, *details = eventlines.line(record, width)
            out.line((f"{record.seq:>5}  ", "dim"), kind, *(part for part in details if part[1] != "dim"))

    await chapter(1, ("An agent takes a payment. ", "bold"), "From its log, synced before each effect:")
    show(story.events[: story.events_before_kill])
    await chapter(2, (f"Process {story.killed_pid} is killed inside the payment tool.", "red"))
    out.line("   The card is charged, but the tool never returned.")
    out.line("   The session is now ", status(story.status_after_kill), ".")
    await chapter(3, ("Another process resumes. ", "bold"), "It neither repeats the call nor guesses:")
    show(story.events[story.events_before_kill :])
    await chapter(4, ("The bank's ledger, ", "bold"), "which Onceward knows nothing of:")
    out.block("\n".join(story.ledger), "   │ ")
    out.line()
    verdict = f"One kill, one resume, {'one payment' if len(story.ledger) == 1 else 'and a wrong ledger'}."
    out.line((verdict, "green" if len(story.ledger) == 1 else "red"))
    out.line("Now your own agent: ", ('onceward run app.py:agent "Hello"', "bold"))
