"""Takes one snapshot: a commit of the workspace's files, whose message lists the paths it did not look at.

That list is what tells a file that was absent from one that was only ignored, too large or unreadable.
"""

import json
import os
import re
import shutil
import stat
from collections.abc import Set
from pathlib import Path

import attrs

from onceward_tools.workspace.changes import Change
from onceward_tools.workspace.files import Boundary
from onceward_tools.workspace.git import Git, SnapshotSkipped
from onceward_tools.workspace.ignore import outer_rules

_EMPTY_BLOB = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"
_SPARE_DISK_BYTES = 100 * 2**20


@attrs.frozen(kw_only=True)
class Limits:
    """What one snapshot may cost. Files that are unchanged since the owner's last one do not count."""

    max_file_bytes: int = 5 * 2**20
    max_total_bytes: int = 500 * 2**20
    max_files: int = 50_000
    max_seconds: float = 30


class Capture:
    def __init__(self, git: Git, scratch: Path, boundary: Boundary, limits: Limits) -> None:
        self._root = root = boundary.root
        self._scratch, self._limits = scratch, limits
        self._protected = {
            p.relative_to(root).as_posix() for p in boundary.protected if p.is_relative_to(root)
        }
        self._unseen = set(self._protected)
        self.left_out: set[str] = set()
        (scratch / "exclude").write_bytes(os.fsencode("\n".join(outer_rules(root))))
        settings = (f"core.excludesFile={scratch / 'exclude'}", f"core.ignoreCase={_ignores_case(root)}")
        self._git = attrs.evolve(git, cwd=root, env={**git.env, "GIT_WORK_TREE": root}, settings=settings)

    def commit(self) -> str:
        add, remove = self._sort(self._differing())
        if remove:
            self._git("update-index", "--force-remove", "-z", "--stdin", stdin=_joined(remove))
        if add:
            self._git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=_joined(add))
        self._unseen |= self.left_out
        # With no parent and no date, the same files give the same id.
        header = f"tree {self._git.object_id('write-tree')}\nauthor - <> 0 +0000\ncommitter - <> 0 +0000"
        commit = f"{header}\n\n{json.dumps(sorted(self._unseen))}\n"
        return self._git.object_id("hash-object", "-t", "commit", "-w", "--stdin", stdin=commit.encode())

    def changes(self, since: str, now: str) -> list[Change]:
        fields = self._git("diff-tree", "-r", "-z", "--no-renames", since, now, "--").decode().split("\0")
        changes = []
        for line, path in zip(fields[::2], fields[1::2], strict=False):
            old_mode, new_mode, old, new, kind = line[1:].split()
            before, after = f"{old_mode} {old}", f"{new_mode} {new}"
            changes.append(Change(path, None if kind == "A" else before, None if kind == "D" else after))
        unseen_before: set[str] = set()
        if any(change.before is None for change in changes):
            unseen_before = set(json.loads(self._git("cat-file", "commit", since).partition(b"\n\n")[2]))
        return [
            Change(path, before, after)
            for path, before, after in changes
            if (before or not _within(path, unseen_before))
            and (after or not (_within(path, self._unseen) and os.path.lexists(self._root / path)))
        ]

    def _differing(self) -> dict[str, bool]:
        """Each path that differs from the index, and whether it is gone."""
        opened: set[str] = set()
        while True:
            paths = self._status()
            folders = {path for path in paths if _is_folder(self._root / path)} - opened
            if not folders:
                return paths
            # Git names a nested repository as a whole, unless the index has an entry inside it. The next
            # pass lists its files, and finds this entry gone.
            entries = [f"100644 {_EMPTY_BLOB}\t{folder}/.onceward-placeholder" for folder in folders]
            self._git("update-index", "--add", "--replace", "-z", "--index-info", stdin=_joined(entries))
            opened |= folders

    def _status(self) -> dict[str, bool]:
        options = ("--untracked-files=all", "--ignored=matching", "--ignore-submodules=all", "--no-renames")
        done = self._git.run("status", "--porcelain", "-z", *options)
        closed = re.findall(rb"could not open directory '(.*?)/?': ", done.stderr)
        self.left_out.update(os.fsdecode(path) for path in closed)
        paths = {}
        for entry in os.fsdecode(done.stdout).split("\0")[:-1]:
            state, path = entry[1], entry[3:].rstrip("/")
            if state == " " or _within(path, self._protected):
                continue
            if state == "!":
                self._unseen.add(path)
            else:
                paths[path] = state == "D"
        if len(paths) > self._limits.max_files:
            raise SnapshotSkipped(
                f"too many files: {len(paths):,} are new or changed, and the limit is "
                f"{self._limits.max_files:,}. List folders that need no undo in .gitignore"
            )
        return paths

    def _sort(self, paths: dict[str, bool]) -> tuple[list[str], list[str]]:
        """Which paths to store and which to drop from the index."""
        add, remove, total_bytes = [], [], 0
        for path, gone in paths.items():
            size = None if gone else self._storable_size(path)
            if size is None:
                remove.append(path)
            else:
                add.append(path)
                total_bytes += size
        if total_bytes > self._limits.max_total_bytes:
            raise SnapshotSkipped(
                f"too large: {total_bytes:,} bytes are new or changed, and the limit is "
                f"{self._limits.max_total_bytes:,}. List folders that need no undo in .gitignore"
            )
        # Objects are written once loose and once packed, and the database needs room too.
        if 2 * total_bytes + _SPARE_DISK_BYTES > shutil.disk_usage(self._scratch).free:
            raise SnapshotSkipped("too little free disk space")
        return add, remove

    def _storable_size(self, path: str) -> int | None:
        file = os.path.join(self._root, path)
        try:
            status = os.lstat(file)
            path.encode()  # The log holds names as Unicode.
        except FileNotFoundError:
            return None
        except (OSError, UnicodeEncodeError):
            pass
        else:
            readable = stat.S_ISLNK(status.st_mode) or (
                stat.S_ISREG(status.st_mode) and os.access(file, os.R_OK)
            )
            if readable and status.st_size <= self._limits.max_file_bytes:
                return status.st_size
        self.left_out.add(path)
        return None


def _within(path: str, places: Set[str]) -> bool:
    while path and path not in places:
        path = path.rpartition("/")[0]
    return bool(path)


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and os.path.realpath(path) == str(path)


def _ignores_case(root: Path) -> bool:
    # Unless git is told, renaming a to A looks like a new file there, which undo would delete.
    other = root.with_name(root.name.swapcase()) if root.name else root
    return other.name != root.name and other.exists() and other.samefile(root)


def _joined(items: list[str]) -> bytes:
    return os.fsencode("".join(f"{item}\0" for item in items))
