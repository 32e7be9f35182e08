"""Every feature at its usual size and at ten times that, as a Markdown table.

    python benchmarks/wide.py [CASE ...]

The cost is the time for one unit of work. "Growth" is the cost at the large size over the cost at the usual
one: 1 is linear, 10 is quadratic, and below 1 a fixed cost is being shared. "Plain steps" is the cost at the
large size over that of a step of the plain loop in the same run. The stall is the longest that a timer on
the host's event loop was late, and the wait is the longest that a `send` to another session took meanwhile,
both at the large size. Each case runs in a fresh process with default settings.
"""

import time
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import anyio
import commands
import workloads as w

from onceward import Agent, BlockingCoordinator, Coordinator, tool
from onceward.models import Reply
from onceward.testing import Scenario, check_crash_safety, replay, verify

TIMER_SECONDS = 0.002


class Case(NamedTuple):
    what: str
    size: int
    unit: str
    function: Any
    backend: str = "asyncio"
    usual_rounds: int = 3


class Watch:
    seconds = 0.0
    stall = wait = None

    @asynccontextmanager
    async def __call__(self, *, on_the_loop=True, neighbour=None):
        """Time the block. Work that is not `on_the_loop` has no stall to report."""
        async with anyio.create_task_group() as tasks:
            if on_the_loop:
                await tasks.start(self._notice_stalls)
            if neighbour:
                await tasks.start(self._notice_waits, neighbour)
            started = time.perf_counter()
            yield
            self.seconds = time.perf_counter() - started
            await anyio.sleep(TIMER_SECONDS)  # lets the timer report a stall at the very end
            tasks.cancel_scope.cancel()

    async def _notice_stalls(self, task_status):
        self.stall = 0.0
        task_status.started()
        while True:
            due = time.perf_counter() + TIMER_SECONDS
            await anyio.sleep(TIMER_SECONDS)
            self.stall = max(self.stall, time.perf_counter() - due)

    async def _notice_waits(self, session, task_status):
        await session.send("hello", start=False)
        self.wait = 0.0
        task_status.started()
        while True:
            await anyio.sleep(0.01)
            started = time.perf_counter()
            with anyio.CancelScope(shield=True):
                await session.send("hello", start=False)
            self.wait = max(self.wait, time.perf_counter() - started)


@tool
def look_sync(number: int) -> str:
    """Look something up."""
    return f"found item{number}"


@tool
async def fetch(number: int) -> str:
    """Fetch a mebibyte."""
    return f"{number:>7} " * 2**17


@tool
async def staggered(number: int) -> str:
    """Finish apart from the other calls."""
    await anyio.sleep(number % 64 / 10_000)
    return "done"


class Talker:
    name = "talker"

    async def respond(self, request, emit):
        pieces = int(request.messages[0].text)
        for _ in range(pieces):
            emit("word ")
            await anyio.sleep(0)
        return Reply("word " * pieces)


# Driving


async def follow(feed):
    async for record in feed:
        if record.type == "Turn.Ended":
            return


async def steps(db, size, watch, *, agent=w.stepper, readers=0):
    async with Coordinator(db, agent()) as coordinator, watch(), anyio.create_task_group() as tasks:
        for _ in range(readers):
            tasks.start_soon(follow, coordinator.session("s").events())
        await w.run(coordinator.session("s"), size)


async def blocking(db, size, watch, *, busy=False):
    with BlockingCoordinator(db, w.stepper()) as coordinator:
        async with watch(on_the_loop=False):
            turn = coordinator.session("s").run.future(str(size))
            while busy and not turn.done():
                sum(range(1000))
            turn.result()


async def busy_loop(db, size, watch):
    async def compute():
        while True:
            until = time.perf_counter() + 0.001
            while time.perf_counter() < until:
                pass
            await anyio.sleep(0)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(compute)
        await steps(db, size, watch)
        tasks.cancel_scope.cancel()


async def approvals(db, size, watch, *, in_one_step=False):
    async with Coordinator(db, w.stepper(w.pay, calls=size if in_one_step else 1)) as coordinator, watch():
        session = coordinator.session("s")
        result = await w.run(session, 1 if in_one_step else size, "waiting")
        while result.status == "waiting":
            await session.approve(result.approvals[0].call_id)
            result = await session.resume()


async def calls(db, size, watch, *, used=w.look, **options):
    async with Coordinator(db, w.stepper(used, calls=size, **options)) as coordinator, watch():
        await w.run(coordinator.session("s"), 1)


async def turns(db, size, watch):
    async with Coordinator(db, w.long_liver()) as coordinator, watch():
        for _ in range(size):
            await w.run(coordinator.session("s"), 0)


async def queued(db, size, watch):
    async with Coordinator(db, w.long_liver()) as coordinator, watch():
        session = coordinator.session("s")
        for _ in range(size - 1):
            await session.send("0", start=False)
        await w.run(session, 0)


async def sessions(db, size, watch):
    async with Coordinator(db, w.stepper()) as coordinator, watch():
        await w.run_many(coordinator, range(size), 1, at_once=size)


async def one_of_four(pipe, db, name, size):
    async with Coordinator(db, w.stepper()) as coordinator:
        pipe.send("ready")
        pipe.recv()
        await w.run(coordinator.session(name), size)
        pipe.send("done")


async def processes(db, size, watch):
    with ExitStack() as stack:
        pipes = [stack.enter_context(w.partner(one_of_four, db, name, size // 4)) for name in "abcd"]
        for pipe in pipes:
            pipe.recv()
        async with Coordinator(db) as coordinator, watch(neighbour=coordinator.session("neighbour")):
            for pipe in pipes:
                pipe.send("go")
            for pipe in pipes:
                await w.receive(pipe)


# Working on a stored session


async def fill(db, size):
    async with Coordinator(db, w.stepper()) as coordinator:
        await w.run(coordinator.session("s"), size)
        await coordinator.session("s").export(db.with_suffix(".jsonl"))


def stored(action):
    """Time `action(coordinator, session)` on a session of `size` steps, in a coordinator that is new."""

    async def case(db, size, watch):
        await fill(db, size)
        async with Coordinator(db) as coordinator, watch(neighbour=coordinator.session("neighbour")):
            await action(coordinator, coordinator.session("s"))

    return case


async def approve_twice(db, size, watch):
    async with Coordinator(db, w.stepper(w.pay)) as coordinator:
        session = coordinator.session("s")
        result = await w.run(session, size + 1, "waiting")
        for _ in range(size):
            await session.approve(answered := result.approvals[0].call_id)
            result = await session.resume()
        await session.stop()
        async with watch():
            for _ in range(size // 2):
                await session.approve(answered)
                await session.approve(result.approvals[0].call_id)


async def checking(db, size, watch, *, check):
    await fill(db, size)
    async with watch(on_the_loop=False):
        if not (report := check(db)).ok:
            raise RuntimeError(report)


async def crash_kit(db, size, watch):
    def scenario():
        return Scenario(agent=w.stepper(), prompt=str(size))

    async with watch(on_the_loop=False):
        await anyio.to_thread.run_sync(check_crash_safety, scenario)


async def followed_sessions(db, size, watch):
    async with Coordinator(db, w.stepper()) as coordinator, watch(), anyio.create_task_group() as tasks:
        for number in range(size):
            tasks.start_soon(follow, coordinator.session(f"s{number}").events())
        await w.run_many(coordinator, range(size), 1)


async def waiters(db, size, watch):
    async with Coordinator(db, w.long_liver()) as coordinator, watch(), anyio.create_task_group() as tasks:
        for _ in range(size):
            tasks.start_soon(w.run, coordinator.session("s"), 0)


def using(used):
    return partial(steps, agent=partial(w.stepper, used))


CASES = {
    "plain": Case("the plain loop: an async tool, asyncio", 200, "step", steps),
    "sync": Case("a sync tool", 200, "step", using(look_sync)),
    "trio": Case("an async tool, Trio", 200, "step", steps, "trio"),
    "trio-sync": Case("a sync tool, Trio", 200, "step", using(look_sync), "trio"),
    "blocking": Case("the blocking API", 200, "step", blocking),
    "feed-1": Case("a feed with 1 reader", 200, "step", partial(steps, readers=1)),
    "feed-50": Case("a feed with 50 readers", 200, "step", partial(steps, readers=50)),
    "deltas": Case(
        "streaming to 1 reader", 2000, "delta", partial(steps, agent=lambda: Agent(Talker()), readers=1)
    ),
    "approvals": Case("an approval in each step", 100, "step", approvals),
    "approve-twice": Case("late answers to approvals", 100, "answer", approve_twice),
    "large": Case("1 MiB results", 10, "step", using(fetch)),
    "calls": Case("calls in one step", 51, "call", calls),
    "calls-apart": Case("calls in one step that finish apart", 51, "call", partial(calls, used=staggered)),
    "calls-serial": Case("serial calls in one step", 51, "call", partial(calls, serial_tools=True)),
    "calls-gated": Case("gated calls in one step", 51, "call", partial(approvals, in_one_step=True)),
    "turns": Case("turns in one session", 500, "turn", turns),
    "queued": Case("inputs queued, then run", 1000, "input", queued),
    "waiters": Case("callers that wait on one session", 100, "turn", waiters),
    "feeds": Case("sessions with a reader each", 200, "session", followed_sessions),
    "sessions": Case("sessions at once", 1000, "session", sessions),
    "processes": Case("four processes on one file", 400, "step", processes),
    "busy-loop": Case("a host that computes on the loop, 1 ms at a time", 10, "step", busy_loop),
    "busy-thread": Case("a host that computes on another thread", 5, "step", partial(blocking, busy=True)),
    "load": Case("load and view a session", 1000, "step", stored(lambda _, session: session.view())),
    "verify": Case("verify", 1000, "step", partial(checking, check=verify)),
    "replay": Case("replay", 1000, "step", partial(checking, check=lambda db: replay(db, "s", w.stepper()))),
    "crash-kit": Case("the crash kit", 2, "step", crash_kit),
    "export": Case("export", 1000, "step", stored(lambda it, session: session.export(f"{it.path}.copy"))),
    "import": Case(
        "import",
        1000,
        "step",
        stored(lambda it, _: it.import_session(it.path.with_suffix(".jsonl"), name="t")),
    ),
    "fork": Case("fork", 1000, "step", stored(lambda _, session: session.fork())),
    "diff": Case("diff", 1000, "step", stored(lambda _, session: session.diff())),
    "delete": Case("delete", 1000, "step", stored(lambda _, session: session.delete())),
    "search": Case("the first search", 1000, "step", stored(lambda it, _: it.search("found"))),
}
for line in commands.COMMANDS:
    word, function = line.split()[0], partial(commands.command, line=line)
    CASES[f"cli-{word}"] = Case(f"`onceward {word}`", 200, "step", function, usual_rounds=1)


def measure(db, name):
    """The seconds for a unit at the usual size and at the large one, and the delays at the large one."""
    case, costs = CASES[name], []
    for number, size in enumerate([case.size] * case.usual_rounds + [case.size * 10]):
        watch = Watch()
        anyio.run(case.function, db.with_stem(str(number)), size, watch, backend=case.backend)
        costs.append(watch.seconds / size)
    return median(costs[:-1]), costs[-1], watch.stall, watch.wait


def main():
    names = dict.fromkeys(["plain", *w.chosen(CASES, __doc__)])
    w.print_head(
        "work", "usual size", "cost, µs", "at 10x, µs", "growth", "plain steps", "stall, ms", "wait, ms"
    )
    plain = None
    for name in names:
        case = CASES[name]
        usual, large, *delays = w.alone(measure, name)
        plain = plain or large
        w.print_row(
            case.what,
            f"{case.size:,} {case.unit}s",
            f"{usual * 1e6:,.0f}",
            f"{large * 1e6:,.0f}",
            f"{large / usual:.2f}",
            f"{large / plain:.2f}",
            *("" if delay is None else f"{delay * 1000:.0f}" for delay in delays),
        )


if __name__ == "__main__":
    main()
