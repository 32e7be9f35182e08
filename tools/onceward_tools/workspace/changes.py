"""What happened to files between snapshots, and its unified diff."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from onceward_tools.workspace.git import Git

_SIDE = re.compile(r"(100644|100755|120000) [0-9a-f]{40}")


class Change(NamedTuple):
    """One file between two snapshots. A side is "MODE OBJECT-ID", or None for no file."""

    path: str
    before: str | None
    after: str | None


def combine(changes: Sequence[Change]) -> dict[str, list[Change]]:
    """The net changes of each path. It has several only if someone else changed it in between."""
    runs: dict[str, list[Change]] = {}
    for path, before, after in changes:
        run = runs.setdefault(path, [])
        if run and run[-1].after == before:
            before = run.pop().before
        if before != after:
            run.append(Change(path, before, after))
    return {path: run for path, run in sorted(runs.items()) if run}


def is_well_formed(change: Change) -> bool:
    """Changes may come from an imported log, so nothing in them is taken on trust."""
    plain = not re.search("[\0\ud800-\udfff]", change.path)
    relative = not {"", ".", ".."} & set(change.path.split("/"))
    return plain and relative and all(side is None or _SIDE.fullmatch(side) for side in change[1:])


def summary(change: Change, why: str = "its content is not in the snapshot store") -> str:
    verb = "created" if change.before is None else "deleted" if change.after is None else "changed"
    return f"File {change.path!r} was {verb}; {why}\n"


def unified_diff(git: Git, changes: Sequence[Change]) -> str:
    """`git` must write to a scratch folder."""
    runs = combine(changes).values()
    ids = {side[7:] for run in runs for c in run if is_well_formed(c) for side in c[1:] if side}
    found = git("cat-file", "--batch-check", stdin="\n".join(ids).encode()).decode().splitlines()
    stored = {line[:40] for line in found if " blob " in line}
    parts = []
    # A tree holds a path once, so a file's second run of changes goes in a second pair of trees.
    for layer in zip_longest(*runs):
        shown = []
        for change in filter(None, layer):
            if is_well_formed(change) and all(side[7:] in stored for side in change[1:] if side):
                shown.append(change)
            else:
                parts.append(summary(change))
        before = _tree(git, {change.path: change.before for change in shown})
        after = _tree(git, {change.path: change.after for change in shown})
        parts.append(git("diff-tree", "-p", "--no-renames", before, after, "--").decode(errors="replace"))
    return "".join(parts)


def _tree(git: Git, sides: dict[str, str | None]) -> str:
    entries = "".join(f"{side}\t{path}\0" for path, side in sides.items() if side)
    git("read-tree", "--empty")
    git("update-index", "--add", "--replace", "-z", "--index-info", stdin=entries.encode())
    return git.object_id("write-tree")
