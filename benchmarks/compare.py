"""Onceward beside DBOS, LangGraph, the OpenAI Agents SDK and Temporal, in one interleaved run.

    python benchmarks/compare.py

Installs the pinned peers and this checkout in a cache folder, then writes benchmarks.md and benchmarks.svg.
It takes about 12 minutes, and wants a quiet machine. Temporal takes part if its CLI is on PATH. Counting
and delaying syncs needs Linux and a C compiler. It does not run on Windows.
"""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

from peers import chart, install, table
from peers.measures import Bench
from peers.results import Result, run_row
from peers.rows import NAMES, ROWS

PEERS = [product for product in NAMES if product != "onceward"]


def some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [name for name in text.split(",") if name]
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return names

    return parse


def arguments() -> argparse.Namespace:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onceward-benchmarks"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--rows", type=some_of(ROWS), default=list(ROWS), help=f"comma-separated, from: {', '.join(ROWS)}")
    add("--peers", type=some_of(PEERS), default=PEERS, help=f"comma-separated, from: {', '.join(PEERS)}")
    add("--runs", type=int, default=3, help="runs behind each median (%(default)s)")
    add("--sweep", action="store_true", help="try every plausible configuration, not just the known best")
    add("--out", type=Path, default=Path("build"), help="folder for the table and the chart (%(default)s)")
    add("--cache", type=Path, default=cache, help="folder for installs and databases, on a real disk")
    chosen = parser.parse_args()
    if chosen.runs < 1:
        parser.error("--runs must be at least 1")
    return chosen


def main() -> None:
    chosen = arguments()
    cache, products = chosen.cache.resolve(), ["onceward", *chosen.peers]
    if "temporal" in products and not shutil.which("temporal"):
        print("Leaving Temporal out: its CLI is not on PATH.", file=sys.stderr)
        products.remove("temporal")
    for folder in (cache, chosen.out):
        folder.mkdir(parents=True, exist_ok=True)
    print(f"Installing in {cache}", file=sys.stderr)
    pythons = {product: install.python_for(product, cache) for product in products}
    results: dict[str, Result] = {}
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        bench = Bench(pythons, Path(scratch), install.sync_shim(Path(scratch)))
        for key in chosen.rows:
            row = ROWS[key]
            if row.needs_shim and not bench.shim:
                print(f"Leaving {key} out: it needs Linux and a C compiler.", file=sys.stderr)
                continue
            entries = [entry for entry in row.entries(sweep=chosen.sweep) if entry.product in products]
            results[key] = run_row(bench, row, entries, chosen.runs)
    report = table.markdown(list(results.values()))
    (chosen.out / "benchmarks.md").write_text(report, encoding="utf-8")
    (chosen.out / "benchmarks.svg").write_text(chart.svg(results), encoding="utf-8")
    print(report)
    print(f"Wrote benchmarks.md and benchmarks.svg in {chosen.out}", file=sys.stderr)
    if any(score.failure for result in results.values() for score in result.scores if score.ours):
        raise SystemExit("Onceward failed a run: see the table.")


if __name__ == "__main__":
    main()
