"""The results as Markdown."""

import os
import platform
import sqlite3
from collections.abc import Iterable
from pathlib import Path

from peers.measures import GROWTH_WINDOW_STEPS
from peers.results import FAR_BEHIND, Result, Score, figure
from peers.rows import Row, label, records_every_call

NOTES = f"""\
† Does not record every call by itself. The Agents SDK stores the conversation, not its progress. LangGraph
without `Send` stores a step's results together. Temporal stores local activities in batches.

- Every product gets the same scripted model and tool, which take no time. Onceward has its default settings.
  LangGraph always has `durability="sync"`.
- Steps/s runs from sending the prompts to having the answers. Imports, opening and closing are outside it.
- Figures are medians of interleaved runs. Counts and sizes take one run, and so does a peer that trails the
  best by more than {FAR_BEHIND}x or is cut short. Slow peers are cut short after some seconds, as noted.
- Temporal runs on its development server with SQLite, which is not how it is deployed. The server's start and
  its wait for a dead worker are not timed. Its syncs cannot be counted or delayed here.
- The costs at step 10 and at step 10,000 are each the mean of {GROWTH_WINDOW_STEPS} steps.
- A stall is how late a 1 ms sleep ends on the event loop that hosts Onceward.
"""


def markdown(results: list[Result]) -> str:
    head = ("Work", "Onceward, async tools", "Onceward, sync tools", "Best peer", "Target")
    parts = [_setting(), _table(head, map(_summary, results)), NOTES]
    for result in results:
        ranked = result.ranked()
        scores = ranked + [score for score in result.scores if score not in ranked]
        head = ("Configuration", "Median", "Range", "Runs", "Note")
        parts += [f"### {result.row.title}\n", _table(head, (_detail(s, result.row) for s in scores))]
    return "\n".join(parts)


def name(score: Score, row: Row) -> str:
    return label(score.entry) + ("" if records_every_call(score.entry, row) else " †")


def amount(score: Score, row: Row) -> str:
    return f"{figure(score.median)} {row.unit}".strip()


def _setting() -> str:
    pins = Path(__file__).with_name("requirements.txt").read_text().replace("==", " ").splitlines()
    return (
        f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}. Pinned: {', '.join(pins)}.\n"
    )


def _table(head: tuple[str, ...], lines: Iterable[tuple[str, ...]]) -> str:
    escaped = ([cell.replace("|", r"\|") for cell in line] for line in (head, ("---",) * len(head), *lines))
    return "".join(f"| {' | '.join(line)} |\n" for line in escaped)


def _summary(result: Result) -> tuple[str, ...]:
    row, best = result.row, result.best_peer()
    ours = (_verdict(score, result) for score in result.scores if score.ours)
    return (row.title, *ours, f"{amount(best, row)}, {name(best, row)}" if best else "", _target(row))


def _verdict(score: Score, result: Result) -> str:
    if score not in result.ranked():
        return "**did not finish**"
    best, ratio = result.best_peer(), result.ratio(score)
    met = result.row.met(score.median, best.median if best else None)
    verdict = {True: ": met", False: ": **not met**", None: ""}[met]
    return amount(score, result.row) + (f" ({figure(ratio)}x)" if ratio else "") + verdict


def _target(row: Row) -> str:
    if row.limit is not None:
        return f"at most {figure(row.limit)}"
    if row.ratio is not None:
        return f"at {'least' if row.more_is_better else 'most'} {figure(row.ratio)}x"
    return ""


def _detail(score: Score, row: Row) -> tuple[str, ...]:
    if score.failure:
        return (name(score, row), "", "", "", score.failure)
    values = [sample.value for sample in score.samples]
    spread = f"{figure(min(values))} to {figure(max(values))}" if len(values) > 1 else ""
    note = f"cut short at {score.cut_at:,} steps" if score.cut_at else ""
    return (name(score, row), amount(score, row), spread, str(len(values)), note)
