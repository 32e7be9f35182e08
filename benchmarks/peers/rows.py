"""What is measured, on which configurations, against which target."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from peers import measures
from peers.measures import Entry, Sample

NAMES = {
    "onceward": "Onceward",
    "dbos": "DBOS",
    "langgraph": "LangGraph",
    "agents": "OpenAI Agents SDK",
    "temporal": "Temporal",
}
OPTION_NAMES = {
    "wal": "WAL",
    "pool1": "one connection",
    "delta": "DeltaChannel",
    "sparse": "sparse DeltaChannel",
    "send": "Send",
    "local": "local activities",
    "once": "maximum_attempts=1",
}
OURS = "onceward+async onceward+sync"
DEFAULTS = "dbos langgraph agents temporal"
PLAUSIBLE = """
    dbos+wal dbos+wal+pool1 dbos+wal+async dbos+wal+pool1+async
    langgraph+async langgraph+delta langgraph+sparse langgraph+delta+async langgraph+sparse+async
    langgraph+delta+send langgraph+sparse+send langgraph+sparse+send+async
    temporal+tuned temporal+tuned+local temporal+tuned+once
"""


@dataclass(frozen=True)
class Row:
    title: str
    unit: str
    measure: Callable[..., Sample]
    job: dict[str, Any] = field(default_factory=dict)
    tuned: str | None = None  # the best of PLAUSIBLE, with near ties; None measures Onceward alone
    ratio: float | None = None  # the target, as a multiple of the best peer
    limit: float | None = None  # or as a figure not to exceed
    timed: bool = True  # what is counted needs only one run

    @property
    def more_is_better(self) -> bool:
        return self.unit == "steps/s"

    @property
    def needs_shim(self) -> bool:
        return "sync_delay_ms" in self.job or self.measure is measures.syncs_a_step

    def entries(self, *, sweep: bool) -> list[Entry]:
        peers = "" if self.tuned is None else f"{DEFAULTS} {PLAUSIBLE if sweep else self.tuned}"
        entries = [Entry(p, tuple(o)) for p, *o in (name.split("+") for name in f"{OURS} {peers}".split())]
        # Temporal's server is written in Go and makes its own system calls, which the shim cannot reach.
        return [entry for entry in entries if not (self.needs_shim and entry.product == "temporal")]

    def met(self, ours: float, best_peer: float | None) -> bool | None:
        """None if there is no target, or no peer to hold it against."""
        if self.limit is not None:
            return ours <= self.limit
        if self.ratio is None or best_peer is None:
            return None
        return ours >= self.ratio * best_peer if self.more_is_better else ours <= self.ratio * best_peer


def label(entry: Entry) -> str:
    options = ", ".join(OPTION_NAMES.get(option, option) for option in entry.options)
    detail = f"{options} tools" if entry.product == "onceward" else options or "default"
    return f"{NAMES[entry.product]} ({detail})"


def records_every_call(entry: Entry, row: Row) -> bool:
    """Is each model reply and tool result stored by itself, before the next step?"""
    if entry.product == "langgraph":
        return "send" in entry.options or row.job.get("calls", 1) == 1
    return entry.product != "agents" and "local" not in entry.options


def _rows() -> dict[str, Row]:
    one, eight, many = {"steps": 200}, {"steps": 50, "calls": 8}, {"sessions": 100, "steps": 10}
    serial = "dbos+wal dbos+wal+pool1 langgraph+delta langgraph+sparse temporal+tuned+local"
    batched = (
        "dbos+wal+pool1 langgraph+delta langgraph+sparse langgraph+sparse+send+async temporal+tuned+local"
    )
    concurrent = "dbos+wal dbos+wal+pool1 langgraph+async temporal+tuned+local"
    loads = {
        "one": ("One session, 200 steps of one call", one, 3, serial),
        "eight": ("One session, 50 steps of eight calls", eight, 3, batched),
        "many": ("100 sessions of 10 steps", many, 15, concurrent),
    }
    rows = {
        key: Row(title, "steps/s", measures.steps_a_second, job, tuned, ratio)
        for key, (title, job, ratio, tuned) in loads.items()
    }
    rows["start"] = Row(
        "Process start to first model call", "s", measures.start_seconds, tuned="dbos+wal", ratio=1 / 2
    )
    rows["resume"] = Row(
        "Process start to first model call, resuming 1,000 steps",
        "s",
        measures.resume_seconds,
        {"steps": 1000},
        "dbos+wal langgraph+delta temporal+tuned+local",
        ratio=1 / 3,
    )
    rows["disk"] = Row(
        "Disk for 1,000 steps of 2 KB results",
        "MB",
        measures.disk_megabytes,
        {"steps": 1000, "result_bytes": 2048},
        "dbos+wal langgraph+sparse",
        ratio=0.8,
        timed=False,
    )
    # Two a step, with room for the few that SQLite adds when it checkpoints.
    for key, limit in (("one", 2.05), ("many", 0.1)):
        title, job, _, _ = loads[key]
        rows[f"syncs-{key}"] = Row(
            f"Syncs a step: {title.lower()}",
            "",
            measures.syncs_a_step,
            job,
            "dbos+wal",
            limit=limit,
            timed=False,
        )
    rows["effects"] = Row(
        "Effects from five calls, killed in the fifth",
        "",
        measures.effects,
        {"total": 5},
        "temporal+once",
        limit=5,
        timed=False,
    )
    rows["growth"] = Row(
        "Cost at step 10,000 over cost at step 10", "", measures.growth, {"steps": 10_000}, limit=1.2
    )
    for key, (title, job, _, tuned) in loads.items():
        slow_title, slow = f"{title}, 5 ms added to each sync", job | {"sync_delay_ms": 5}
        rows[f"slow-{key}"] = Row(slow_title, "steps/s", measures.steps_a_second, slow, tuned)
        rows[f"stall-{key}"] = Row(
            f"Longest stall of the host's loop: {slow_title.lower()}", "ms", measures.longest_stall_ms, slow
        )
    return rows


ROWS = _rows()
