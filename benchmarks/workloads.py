"""What scale.py and wide.py share: agents whose model takes no time, and a fresh process for each case."""

import argparse
import multiprocessing
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import anyio

from onceward import Agent, tool
from onceward.models import Reply, ToolCall
from onceward.testing import ScriptedModel

SPAWN = multiprocessing.get_context("spawn")


@tool
async def look(number: int) -> str:
    """Look something up."""
    return f"found item{number}"


@tool(approval=True)
async def pay(number: int) -> str:
    """Pay a bill."""
    return "paid"


def asking(name, first=0, calls=1):
    return Reply(calls=[ToolCall(name, f'{{"number": {first + at}}}') for at in range(calls)])


def stepper(used=look, *, calls=1, **options):
    """An agent that answers the prompt "N" with N steps of `calls` calls, then a line of text."""

    def script(request):
        messages = request.messages
        done, rest = divmod(len(messages) - 1, calls + 1)
        return "Done." if rest or done >= int(messages[0].text) else asking(used.name, done * calls, calls)

    return Agent(ScriptedModel(script), tools=[used], **options)


def long_liver(used=look, **options):
    """The same for one session of many turns. It counts for itself, since compaction hides the prompt."""
    left = Counter()

    def script(request):
        if request.purpose == "summary":
            return "Many things were looked up."
        if request.messages[-1].role == "user" and request.messages[-1].text.isdigit():
            left["steps"] = int(request.messages[-1].text)
        left["steps"] -= 1
        return asking(used.name, left["steps"]) if left["steps"] >= 0 else "Done."

    return Agent(ScriptedModel(script), tools=[used], **options)


async def run(session, steps, status="completed"):
    result = await session.run(str(steps))
    if result.status != status:
        raise RuntimeError(f"the turn should be {status}: {result}")
    return result


async def run_many(coordinator, numbers, steps, *, at_once=100, status="completed"):
    pending = iter(numbers)

    async def work():
        for number in pending:
            await run(coordinator.session(f"s{number}"), steps, status)

    async with anyio.create_task_group() as tasks:
        for _ in range(at_once):
            tasks.start_soon(work)


@contextmanager
def partner(function, *arguments):
    """Run `await function(pipe, *arguments)` in another process, and give the other end of the pipe."""
    ours, theirs = SPAWN.Pipe()
    process = SPAWN.Process(target=anyio.run, args=(function, theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield ours
    except BaseException:
        process.kill()
        raise
    finally:
        process.join()


async def receive(pipe):
    return await anyio.to_thread.run_sync(pipe.recv, abandon_on_cancel=True)


def alone(function, *arguments):
    """Call `function(db, *arguments)` in a fresh process, with the path for a new database."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, Path(folder, "app.db"), *arguments).result()


def chosen(cases, description):
    """The names of the cases that the command line asks for."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"by default all: {' '.join(cases)}")
    names = parser.parse_args().cases
    if unknown := [name for name in names if name not in cases]:
        parser.error(f"there is no case {unknown[0]!r}; the cases are: {' '.join(cases)}")
    return names or list(cases)


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_head(*titles):
    print_row(*titles)
    print_row(*["---"] * len(titles))
