"""Starts runners in scratch folders, and turns what they report into figures."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from peers.temporal_server import serving
from peers.workload import DATABASE, LEDGER, Job

NO_TELEMETRY = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
GROWTH_WINDOW_STEPS = 200


class Failed(Exception):
    """A run gave no figure."""


class Entry(NamedTuple):
    """A product in one configuration."""

    product: str
    options: tuple[str, ...] = ()


class Sample(NamedTuple):
    value: float
    cut_at: int | None = None  # the steps that were done, if time ran out


@dataclass(frozen=True)
class Bench:
    pythons: dict[str, Path]  # by product
    scratch: Path
    shim: Path | None


@dataclass(frozen=True)
class Site:
    """One database, on which runners can be started one after another."""

    bench: Bench
    entry: Entry
    folder: Path
    server: str

    def run(self, *, sync_delay_ms: int = 0, **job: Any) -> dict[str, Any]:
        env = os.environ | NO_TELEMETRY
        if sync_delay_ms or job.get("count_syncs"):
            env |= {"LD_PRELOAD": str(self.bench.shim), "SYNC_DELAY_US": str(1000 * sync_delay_ms)}
        job |= {"options": self.entry.options, "server": self.server}
        runner = Path(__file__).with_name(f"run_{self.entry.product}.py")
        command = [self.bench.pythons[self.entry.product], runner, json.dumps(job)]
        spawned_at = time.time()
        try:
            done = subprocess.run(
                command, cwd=self.folder, env=env, capture_output=True, text=True, timeout=120
            )
        except subprocess.TimeoutExpired as error:
            raise Failed(f"still running after {error.timeout:.0f} s") from None
        if done.returncode == -signal.SIGKILL and (job.get("die_in_model") or job.get("die_in_tool")):
            return {"killed": True}
        if done.returncode:
            raise Failed(done.stderr.strip().rpartition("\n")[2][:200] or f"exit code {done.returncode}")
        report = json.loads(done.stdout.splitlines()[-1])
        steps = len(report["asked_at"])
        cut = not job.get("resume") and steps < job.get("sessions", 1) * job.get("steps", 1)
        return report | {
            "killed": False,
            "spawned_at": spawned_at,
            "steps": steps,
            "cut_at": steps if cut else None,
        }


@contextmanager
def site(bench: Bench, entry: Entry, copy_of: Path | None = None) -> Iterator[Site]:
    with tempfile.TemporaryDirectory(dir=bench.scratch) as name:
        folder = Path(name)
        if copy_of:
            shutil.copytree(copy_of, folder, dirs_exist_ok=True)
            os.sync()  # or the runner's first sync would pay for the copy
        needs_server = entry.product == "temporal"
        with serving(folder, tuned="tuned" in entry.options) if needs_server else nullcontext("") as server:
            yield Site(bench, entry, folder, server)


def _rate_cap(entry: Entry, job: dict[str, Any]) -> float:
    """Seconds after which a peer's rate is known well enough.

    Cutting one session short does a peer no harm, since long histories slow it. With many sessions the cost
    of starting and ending them is spread over fewer steps, so they get longer.
    """
    return Job.cap_seconds if entry.product == "onceward" else 8 if "sessions" in job else 3


def _fill_cap(entry: Entry) -> float:
    """Seconds for writing a long session. The Agents SDK is slow at it, yet may have the smallest file."""
    return Job.cap_seconds if entry.product in ("onceward", "agents") else 12


def _once(bench: Bench, entry: Entry, **job: Any) -> dict[str, Any]:
    with site(bench, entry) as fresh:
        return fresh.run(**job)


def steps_a_second(bench: Bench, entry: Entry, **job: Any) -> Sample:
    report = _once(bench, entry, cap_seconds=_rate_cap(entry, job), **job)
    return Sample(report["steps"] / report["seconds"], report["cut_at"])


def syncs_a_step(bench: Bench, entry: Entry, **job: Any) -> Sample:
    report = _once(bench, entry, count_syncs=True, cap_seconds=_rate_cap(entry, job), **job)
    return Sample(report["syncs"] / report["steps"], report["cut_at"])


def longest_stall_ms(bench: Bench, entry: Entry, **job: Any) -> Sample:
    return Sample(1000 * _once(bench, entry, watch_loop=True, **job)["stall_seconds"])


def growth(bench: Bench, entry: Entry, *, steps: int) -> Sample:
    """The time of the last steps over that of as many from step 10."""
    report = _once(bench, entry, steps=steps)
    at = report["asked_at"]
    late, early = at[-1] - at[-1 - GROWTH_WINDOW_STEPS], at[9 + GROWTH_WINDOW_STEPS] - at[9]
    return Sample(late / early, report["cut_at"])


def start_seconds(bench: Bench, entry: Entry) -> Sample:
    report = _once(bench, entry)
    return Sample(report["asked_at"][0] - report["spawned_at"])


def resume_seconds(bench: Bench, entry: Entry, *, steps: int) -> Sample:
    """Each run resumes a copy of one session that was killed in the model call after `steps` steps."""
    crashed = bench.scratch / "-".join(("crashed", str(steps), entry.product, *entry.options))
    if not crashed.exists():
        with site(bench, entry) as first:
            report = first.run(steps=steps + 1, die_in_model=steps + 1, cap_seconds=_fill_cap(entry))
            if not report["killed"]:
                raise Failed(f"reached only step {report['steps']:,} in {_fill_cap(entry)} s")
            if first.server:
                time.sleep(12)  # the server's timeouts on the dead worker are not charged to the new one
            shutil.copytree(first.folder, crashed)
    with site(bench, entry, crashed) as second:
        report = second.run(steps=steps + 1, resume=True)
    return Sample(report["asked_at"][-1] - report["spawned_at"])


def disk_megabytes(bench: Bench, entry: Entry, **job: Any) -> Sample:
    with site(bench, entry) as fresh:
        report = fresh.run(cap_seconds=_fill_cap(entry), **job)
        # Counting pages leaves out a write-ahead log that a product, or a running server, has yet to remove.
        with closing(sqlite3.connect(fresh.folder / DATABASE)) as database:
            (size,) = database.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()
    return Sample(size / 1e6, report["cut_at"])


def effects(bench: Bench, entry: Entry, *, total: int) -> Sample:
    """How often the tool ran, over a process killed inside the last call and another that resumes."""
    with site(bench, entry) as shared:
        if not shared.run(steps=total + 1, ledger=True, die_in_tool=total)["killed"]:
            raise Failed("did not reach its last call")
        shared.run(steps=total + 1, ledger=True, resume=True)
        return Sample(len((shared.folder / LEDGER).read_text().splitlines()))
