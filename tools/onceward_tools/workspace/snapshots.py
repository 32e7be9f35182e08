"""One session's snapshots of a workspace.

Every method blocks, may be called from any thread or process, and may be killed at any point.
"""

import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import attrs
from filelock import Timeout

from onceward_tools.workspace.capture import Capture, Limits
from onceward_tools.workspace.changes import Change, combine, summary, unified_diff
from onceward_tools.workspace.files import Boundary
from onceward_tools.workspace.git import GitFailed, SnapshotSkipped
from onceward_tools.workspace.revert import Reverted, revert
from onceward_tools.workspace.store import Record, Store

__all__ = ["Change", "Limits", "Reverted", "Snapshot", "SnapshotSkipped", "Snapshots"]

_MAX_LEFT_OUT = 20
_CACHE = ("index", "HEAD")


@attrs.frozen
class Snapshot:
    """`left_out` names the first few files that are too large, unreadable or not named in Unicode."""

    tree: str
    changes: list[Change]
    left_out: list[str]


class Snapshots:
    def __init__(self, store: Path, owner: str, limits: Limits | None = None) -> None:
        self._store = Store(store)
        self._owner = _checked(owner)
        self._limits = limits or Limits()

    def take(self, root: Path, protected: Sequence[Path], since: str | None = None) -> Snapshot:
        """Record the files under `root`, and how they differ from the snapshot `since`."""
        seconds = self._limits.max_seconds
        deadline = time.monotonic() + seconds
        try:
            boundary = self._boundary(root, protected)
            with self._store.hold(self._owner, seconds) as home:
                earlier = None if since is None else self._store.record(home, since)
                with self._store.scratch(home) as scratch:
                    return self._take(boundary, earlier, home, scratch, deadline)
        except (Timeout, subprocess.TimeoutExpired):
            raise SnapshotSkipped(f"too slow: not finished after {seconds:g} seconds") from None
        except (OSError, ValueError) as error:
            raise SnapshotSkipped(str(error)) from error

    def _take(
        self, boundary: Boundary, since: Record | None, home: Path, scratch: Path, deadline: float
    ) -> Snapshot:
        git = attrs.evolve(self._store.writer(scratch), deadline=deadline)
        for name in _CACHE:
            with suppress(FileNotFoundError):
                shutil.copy2(home / name, scratch / name)  # Git needs the index's time to trust its entries.
        capture = Capture(git, scratch, boundary, self._limits)
        try:
            record = capture.record()
        except GitFailed:
            if not any((home / name).exists() for name in _CACHE):
                raise
            # The cache is not synced, so a power cut can tear it.
            for name in _CACHE:
                (home / name).unlink(missing_ok=True)
            with self._store.scratch(scratch) as fresh:
                return self._take(boundary, since, home, fresh, deadline)
        changes = capture.changes(since, record) if since else []
        self._store.absorb(git, scratch)
        tree = self._store.keep(home, record)
        # Only now, so that the cache never refers to an object that nobody keeps.
        for name in _CACHE:
            with suppress(FileNotFoundError):
                (scratch / name).replace(home / name)
        left_out = sorted(capture.left_out)[:_MAX_LEFT_OUT]
        return Snapshot(tree, changes, [path.encode(errors="replace").decode() for path in left_out])

    def patch(self, changes: Sequence[Change]) -> str:
        """The unified diff of `changes`, given in the order they happened."""
        why = "the snapshot store is missing"
        if changes and self._store.exists():
            try:
                with tempfile.TemporaryDirectory(prefix="onceward-") as scratch:
                    return unified_diff(self._store.writer(Path(scratch)), changes)
            except SnapshotSkipped as reason:
                why = str(reason)
        return "".join(summary(change, why) for run in combine(changes).values() for change in run)

    def revert(self, root: Path, protected: Sequence[Path], changes: Sequence[Change]) -> Reverted:
        """Undo `changes`, given in the order they happened. A second run finishes the first.

        Raises SnapshotSkipped if it cannot begin.
        """
        if not self._store.exists():
            raise SnapshotSkipped(f"the snapshot store {str(self._store.path)!r} is missing")
        boundary = self._boundary(root, protected)
        with self._store.hold(self._owner):
            return revert(self._store.reader(), boundary, changes)

    def _boundary(self, root: Path, protected: Sequence[Path]) -> Boundary:
        if not root.is_dir():
            raise SnapshotSkipped(f"the workspace {str(root)!r} is not a folder")
        return Boundary(root, [*protected, self._store.path])

    def share(self, new_owner: str) -> None:
        """Let `new_owner` keep these snapshots too."""
        if any(self._store.records(self._owner)):
            with self._store.hold(_checked(new_owner)) as home:
                for record in self._store.records(self._owner):
                    self._store.keep(home, record)


def _checked(owner: str) -> str:
    if not re.fullmatch(r"[\w-][\w.-]*", owner):
        raise ValueError(f"{owner!r} cannot name an owner of snapshots: it must be a plain file name")
    return owner
