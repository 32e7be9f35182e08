"""Workspaces and their snapshots, in memory. A file is a name, and each session has its own folder."""

from collections.abc import Sequence
from pathlib import Path

from onceward_tools.workspace.snapshots import Change, Reverted, Snapshot

_CONTENT = "100644 0"


class MemorySnapshots:
    def __init__(self, files: set[str]) -> None:
        self._files = files

    def take(self, root: Path, protected: Sequence[Path], since: str | None = None) -> Snapshot:
        new = [] if since is None else sorted(self._files.difference(since.split()))
        tree = " ".join(["tree", *sorted(self._files)])
        return Snapshot(tree, [Change(name, None, _CONTENT) for name in new], [])

    def revert(self, root: Path, protected: Sequence[Path], changes: Sequence[Change]) -> Reverted:
        names = [change.path for change in changes]
        self._files.difference_update(names)
        return Reverted(names, {})
