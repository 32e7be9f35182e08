"""Latency, memory and idle cost at scale, each beside its target, as a Markdown table.

    python benchmarks/scale.py [CASE ...]

Each case runs in a fresh process with default settings, and builds its database through the public API.
Memory is the resident size, read with psutil. The exit status is 1 if a target is not met.
"""

import gc
import random
import sqlite3
import sys
import threading
import time
from contextlib import closing
from functools import partial
from statistics import median

import anyio
import psutil
import workloads as w

from onceward import Agent, BlockingCoordinator, Coordinator, tool
from onceward.testing import ScriptedModel

SESSIONS = 10_000
STOPS = 20
FLAT_MIB = 8  # two connections' page caches, and the allocator's slack
IDLE_SECONDS = 3


def under(what, value, limit, unit):
    return what, f"{value:,.2f} {unit}", f"under {limit:g} {unit}", value < limit


def none(what, count):
    return what, f"{count:,}", "0", count == 0


def within(what, seconds, limit_ms):
    middle, worst = median(seconds) * 1000, max(seconds) * 1000
    return what, f"median {middle:.1f} ms, worst {worst:.1f} ms", f"within {limit_ms} ms", worst <= limit_ms


def resident_mib():
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


async def timed(function, *arguments):
    started = time.perf_counter()
    await function(*arguments)
    return time.perf_counter() - started


async def idle_percent():
    await anyio.sleep(0.1)
    cpu = time.process_time()
    await anyio.sleep(IDLE_SECONDS)
    return (time.process_time() - cpu) / IDLE_SECONDS * 100


# Stopping


class Endless:
    name = "endless"

    def __init__(self, started):
        self.started = started

    async def respond(self, request, emit):
        self.started()
        while True:
            emit("word ")
            await anyio.sleep(0.005)


def endless_agents(started):
    @tool
    async def wait(number: int) -> None:
        """Wait for ever."""
        started()
        await anyio.sleep_forever()

    @tool
    def block(number: int) -> None:
        """Wait for ever, deaf to a stop."""
        started()
        threading.Event().wait()

    return {
        "a stream": Agent(Endless(started)),
        "an async tool": w.stepper(wait),
        "a thread that will not stop": w.stepper(block),
    }


async def stopper(pipe, coordinator):
    """Stop each session that is named, at any moment between two ticks, and say when."""
    while name := await w.receive(pipe):
        await anyio.sleep(random.uniform(0.005, 0.045))
        called = time.time()
        await coordinator.session(name).stop()
        pipe.send(called)


async def stopper_apart(pipe, db):
    async with Coordinator(db) as coordinator:
        await stopper(pipe, coordinator)


async def stop_latencies(coordinator, pipe, where):
    names, rows = [], []
    for during, agent in endless_agents(lambda: pipe.send(names[-1])).items():
        seconds = []
        for number in range(STOPS):
            names.append(f"{where} {during} {number}")
            await w.run(coordinator.session(names[-1], agent=agent), 1, "interrupted")
            ended = time.time()  # `run` returns only once Turn.Ended is on disk
            seconds.append(ended - await w.receive(pipe))
        rows.append(within(f"stop during {during}, {where}", seconds, 100))
    pipe.send(None)
    return rows


async def stop(db):
    async with Coordinator(db, grace_seconds=0) as coordinator, anyio.create_task_group() as tasks:
        ours, theirs = w.SPAWN.Pipe()
        tasks.start_soon(stopper, theirs, coordinator)
        rows = await stop_latencies(coordinator, ours, "in the same process")
        with w.partner(stopper_apart, db) as pipe:
            return rows + await stop_latencies(coordinator, pipe, "from another process")


async def parked(db):
    async with Coordinator(db, w.stepper(w.pay)) as coordinator:
        await w.run_many(coordinator, range(100), 1, status="waiting")
        await anyio.sleep(0.1)
        tasks = len(anyio.get_running_tasks())
        await w.run_many(coordinator, range(100, SESSIONS), 1, status="waiting")
        percent, what = await idle_percent(), f"{SESSIONS:,} turns parked on approval"
        threads = threading.active_count() - 1
        return [
            none(f"{what}: tasks, beyond those with 100", len(anyio.get_running_tasks()) - tasks),
            (f"{what}: threads", f"{threads}", "the reader's and the writer's", threads <= 2),
            under(f"{what}: CPU", percent, 0.1, "% of a core"),
        ]


# Many sessions


async def reading(pipe, db):
    """What a window does as it starts, in a process that has not seen the database yet."""
    seconds = {}
    for number in range(10):
        started = time.perf_counter()
        async with Coordinator(db) as coordinator:
            seconds.setdefault("open", []).append(time.perf_counter() - started)
            for what, function in {
                "list a page": coordinator.sessions,
                "list a page by a common status": partial(coordinator.sessions, status="idle"),
                "list a page by a status that none has": partial(coordinator.sessions, status="abandoned"),
                "view one": coordinator.session(f"s{number * SESSIONS // 10}").view,
            }.items():
                seconds.setdefault(what, []).append(await timed(function))
    pipe.send(seconds)


async def sessions(db):
    async with Coordinator(db, w.stepper()) as coordinator:
        await w.run_many(coordinator, range(SESSIONS // 10), 16)
        early = resident_mib()
        await w.run_many(coordinator, range(SESSIONS // 10, SESSIONS), 16)
        growth, events = resident_mib() - early, await coordinator.position()
    with w.partner(reading, db) as pipe:
        seconds = pipe.recv()
    return [
        *(within(f"{SESSIONS:,} sessions, {events:,} events: {it}", seconds[it], 50) for it in seconds),
        under(f"memory growth from session {SESSIONS // 10:,} to {SESSIONS:,}", growth, FLAT_MIB, "MiB"),
    ]


async def blocking(db):
    def without_await(name):
        with BlockingCoordinator(db, w.stepper()) as coordinator:
            started = time.perf_counter()
            coordinator.session(name).run("200")
            return time.perf_counter() - started

    ratios = []
    for number in range(21):
        async with Coordinator(db, w.stepper()) as coordinator:
            seconds = await timed(w.run, coordinator.session(f"a{number}"), 200)
        ratios.append(seconds / without_await(f"b{number}"))
    share = median(ratios)
    return [("blocking API, steps a second", f"{share:.0%} of async", "at least 90%", share >= 0.9)]


async def follower(pipe, db):
    async with Coordinator(db) as coordinator:
        pipe.send("ready")
        async for record in coordinator.session("s").events():
            if record.type == "Input.Admitted":
                pipe.send(time.time())
                if record.event.text == "last":
                    return


async def follow(db):
    async with Coordinator(db) as coordinator:
        with w.partner(follower, db) as pipe:
            pipe.recv()
            seconds = []
            for text in ["more"] * 99 + ["last"]:
                await anyio.sleep(random.uniform(0, 0.04))
                sent = time.time()
                await coordinator.session("s").send(text)
                seconds.append(pipe.recv() - sent)
    return [within("a second process sees an event, from the call that stores it", seconds, 50)]


async def idle(db):
    async def drain(feed):
        async for _ in feed:
            pass

    def written():
        return [(file.stat().st_mtime_ns, file.stat().st_size) for file in (db, db.with_suffix(".db-wal"))]

    rows = []
    async with anyio.create_task_group() as tasks, Coordinator(db, w.stepper()) as coordinator:
        await w.run(coordinator.session("s"), 10)
        for what in ("an idle coordinator", "an idle coordinator with a follower"):
            before = written()
            rows.append(under(f"{what}: CPU", await idle_percent(), 1, "% of a core"))
            changed = sum(old != new for old, new in zip(before, written(), strict=True))
            rows.append(none(f"{what}: files written", changed))
            tasks.start_soon(drain, coordinator.events())
    return rows


# A long session


@tool
async def read(number: int) -> str:
    """Read a page."""
    return f"{number:>6} " + "word " * 100


def bytes_a_step(db):
    with closing(sqlite3.connect(db)) as client:
        [(steps,)] = client.execute("SELECT count(*) FROM events WHERE type = 'Step.Ended'")
    return db.stat().st_size / steps


async def resuming(pipe, db):
    """From opening the file to the first model call, at many distances from the last checkpoint."""
    asked, seconds = [], []
    agent = w.long_liver(read, context_window=16_000)
    probe = Agent(ScriptedModel(lambda _: asked.append(time.perf_counter()) or "Here."), tools=[read])
    for _ in range(31):
        started = time.perf_counter()
        async with Coordinator(db, agent) as coordinator:
            await w.run(coordinator.session("s", agent=probe), 0)
            seconds.append(asked[-1] - started)
            await w.run(coordinator.session("s"), 7)
    pipe.send((median(seconds) * 1000, resident_mib()))


async def long(db):
    found = []
    for steps in (1_000, 100_000):
        path = db.with_stem(str(steps))
        async with Coordinator(path, w.long_liver(read, context_window=16_000)) as coordinator:
            await w.run(coordinator.session("s"), steps)
            driving_mib = resident_mib()
        disk = bytes_a_step(path)
        with w.partner(resuming, path) as pipe:
            found.append((*pipe.recv(), driving_mib, disk))
    (short_ms, long_ms), resumed, driving, (short_disk, long_disk) = zip(*found, strict=True)
    what = "100,000 steps with compaction, against 1,000"
    return [
        (
            f"{what}: time to resume",
            f"{long_ms / short_ms:.2f}x ({long_ms:.1f} ms, {short_ms:.1f} ms)",
            "at most 2x",
            long_ms <= 2 * short_ms,
        ),
        under(f"{what}: more memory to drive", driving[1] - driving[0], FLAT_MIB, "MiB"),
        under(f"{what}: more memory to resume", resumed[1] - resumed[0], FLAT_MIB, "MiB"),
        (
            f"{what}: disk a step",
            f"{long_disk / short_disk:.2f}x ({long_disk:,.0f} bytes, {short_disk:,.0f} bytes)",
            "at most 1.1x",
            long_disk <= 1.1 * short_disk,
        ),
    ]


CASES = {case.__name__: case for case in (stop, parked, sessions, blocking, follow, idle, long)}


def measure(db, name):
    return anyio.run(CASES[name], db)


def main():
    names, all_met = w.chosen(CASES, __doc__), True
    w.print_head("measure", "result", "target", "verdict")
    for name in names:
        for *cells, met in w.alone(measure, name):
            w.print_row(*cells, "met" if met else "**not met**")
            all_met &= met
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
