"""Runs a row, interleaved, and holds what came of it."""

import statistics
import sys
from dataclasses import dataclass, field

from peers.measures import Bench, Entry, Failed, Sample
from peers.rows import Row, label

FAR_BEHIND = 2  # times worse than the best peer


@dataclass
class Score:
    entry: Entry
    samples: list[Sample] = field(default_factory=list)
    failure: str = ""

    @property
    def ours(self) -> bool:
        return self.entry.product == "onceward"

    @property
    def median(self) -> float:
        return statistics.median(sample.value for sample in self.samples)

    @property
    def cut_at(self) -> int | None:
        return min((sample.cut_at for sample in self.samples if sample.cut_at), default=None)


@dataclass
class Result:
    row: Row
    scores: list[Score]

    def ranked(self) -> list[Score]:
        """The scores that can be compared, best first. A run cut short has a fair rate, but no fair total."""
        whole = [s for s in self.scores if not s.failure and not (s.cut_at and self.row.unit == "MB")]
        return sorted(whole, key=lambda score: score.median, reverse=self.row.more_is_better)

    def best_peer(self) -> Score | None:
        return next((score for score in self.ranked() if not score.ours), None)

    def ratio(self, score: Score) -> float | None:
        best = self.best_peer()
        return score.median / best.median if best else None

    def in_contention(self) -> list[Score]:
        """What is worth another run: Onceward, the best peer, and those near it that finish in time."""

        def near(score: Score) -> bool:
            return not score.cut_at and 1 / FAR_BEHIND <= (self.ratio(score) or 1) <= FAR_BEHIND

        best = self.best_peer()
        return [s for s in self.scores if not s.failure and (s.ours or s is best or near(s))]


def run_row(bench: Bench, row: Row, entries: list[Entry], runs: int) -> Result:
    """Each round runs every entry once, so that a change in the machine's load falls on them all."""
    print(row.title, file=sys.stderr)
    result = Result(row, [Score(entry) for entry in entries])
    for round_number in range(runs if row.timed else 1):
        for score in result.in_contention() if round_number else result.scores:
            try:
                score.samples.append(row.measure(bench, score.entry, **row.job))
            except Failed as error:
                score.failure = str(error)
            outcome = score.failure or f"{figure(score.samples[-1].value)} {row.unit}"
            print(f"  {label(score.entry)}: {outcome}", file=sys.stderr)
    return result


def figure(value: float) -> str:
    """Three significant digits, or a whole number."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
