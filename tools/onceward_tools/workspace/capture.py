"""Takes one snapshot, from one `git status` against the owner's index."""

import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator, Set
from pathlib import Path
from typing import NamedTuple

import attrs

from onceward_tools.workspace.changes import Change, combine
from onceward_tools.workspace.files import Boundary
from onceward_tools.workspace.git import Git, SnapshotSkipped
from onceward_tools.workspace.ignore import outer_rules
from onceward_tools.workspace.store import Record

_EMPTY_BLOB = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"
_GONE = "000000"
_MAX_NOTED_FILES = 32
_MAX_NOTED_BYTES = 2**18
_SPARE_DISK_BYTES = 100 * 2**20


@attrs.frozen(kw_only=True)
class Limits:
    """What one snapshot may cost. Files that are unchanged since the owner's last one do not count."""

    max_file_bytes: int = 5 * 2**20
    max_total_bytes: int = 500 * 2**20
    max_files: int = 50_000
    max_seconds: float = 30


class _Entry(NamedTuple):
    """A path that differs from the index. If the index has it: as what, and its mode now."""

    indexed: str | None
    mode: str | None


class Capture:
    def __init__(self, git: Git, scratch: Path, boundary: Boundary, limits: Limits) -> None:
        self._root = root = boundary.root
        self._head, self._limits = scratch / "HEAD", limits
        # Whether the index holds exactly the files of the commit in HEAD.
        self._in_step = not self._head.read_bytes().startswith(b"ref:")
        self._protected = {
            p.relative_to(root).as_posix() for p in boundary.protected if p.is_relative_to(root)
        }
        self._unseen = set(self._protected)
        self.left_out: set[str] = set()
        (scratch / "exclude").write_bytes(os.fsencode("\n".join(outer_rules(root))))
        settings = (f"core.excludesFile={scratch / 'exclude'}", f"core.ignoreCase={_ignores_case(root)}")
        self._git = attrs.evolve(git, cwd=root, env={**git.env, "GIT_WORK_TREE": root}, settings=settings)

    def record(self) -> Record:
        entries = self._differing()
        sizes = self._sizes(entries)
        # Rewriting the index costs as much as scanning it, so a few small files are only noted beside it.
        if (
            self._in_step
            and len(entries) <= _MAX_NOTED_FILES
            and sum(sizes.values()) <= _MAX_NOTED_BYTES
            and not any(os.path.islink(self._root / path) for path in sizes)
        ):
            noted = self._note(entries, list(sizes))
        else:
            self._commit(add=list(sizes), remove=[path for path in entries if path not in sizes])
            noted = []
        return Record(self._head.read_text().strip(), noted, sorted(self._unseen | self.left_out))

    def changes(self, since: Record, now: Record) -> list[Change]:
        back = [Change(path, after, before) for path, before, after in since.noted]
        runs = combine([*back, *self._between(since.base, now.base), *now.noted])
        unseen_before, unseen_now = set(since.unseen), set(now.unseen)
        return [
            Change(path, before, after)
            for [(path, before, after)] in runs.values()
            if (before or not _within(path, unseen_before))
            and (after or not (_within(path, unseen_now) and os.path.lexists(self._root / path)))
        ]

    def _between(self, old: str, new: str) -> Iterator[Change]:
        if old != new:
            fields = self._git("diff-tree", "-r", "-z", "--no-renames", old, new, "--").decode().split("\0")
            for line, path in zip(fields[::2], fields[1::2], strict=False):
                old_mode, new_mode, old_id, new_id, kind = line[1:].split()
                before, after = f"{old_mode} {old_id}", f"{new_mode} {new_id}"
                yield Change(path, None if kind == "A" else before, None if kind == "D" else after)

    def _note(self, entries: dict[str, _Entry], paths: list[str]) -> list[Change]:
        ids = self._git("hash-object", "-w", "--no-filters", "--", *paths).decode().split() if paths else []
        sides = {
            path: f"{entries[path].mode or _mode_of(self._root / path)} {id}"
            for path, id in zip(paths, ids, strict=True)
        }
        changes = (Change(path, entry.indexed, sides.get(path)) for path, entry in entries.items())
        return [change for change in changes if change.before != change.after]

    def _commit(self, add: list[str], remove: list[str]) -> None:
        if remove:
            self._git("update-index", "--force-remove", "-z", "--stdin", stdin=_joined(remove))
        if add:
            self._git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=_joined(add))
        # With no parent and no date, the same files give the same commit.
        commit = f"tree {self._git.object_id('write-tree')}\nauthor - <> 0 +0000\ncommitter - <> 0 +0000\n\n"
        self._head.write_bytes(
            self._git("hash-object", "-t", "commit", "-w", "--stdin", stdin=commit.encode())
        )

    def _differing(self) -> dict[str, _Entry]:
        opened: set[str] = set()
        while True:
            entries = self._status()
            folders = {path for path in entries if _is_folder(self._root / path)} - opened
            if not folders:
                return entries
            # Git names a nested repository as a whole, unless the index has an entry inside it. The next
            # pass lists its files, and finds this entry gone.
            lines = [f"100644 {_EMPTY_BLOB}\t{folder}/.onceward-placeholder" for folder in folders]
            self._git("update-index", "--add", "--replace", "-z", "--index-info", stdin=_joined(lines))
            opened |= folders

    def _status(self) -> dict[str, _Entry]:
        options = ("--untracked-files=all", "--ignored=matching", "--ignore-submodules=all", "--no-renames")
        done = self._git.run("status", "--porcelain=v2", "-z", *options)
        closed = re.findall(rb"could not open directory '(.*?)/?': ", done.stderr)
        self.left_out.update(os.fsdecode(path) for path in closed)
        entries = {}
        for line in os.fsdecode(done.stdout).split("\0")[:-1]:
            if line[0] == "1":
                _, state, _, _, indexed_mode, mode, _, indexed_id, path = line.split(" ", 8)
                self._in_step &= state[0] == "."
                if state[1] != ".":
                    entries[path] = _Entry(f"{indexed_mode} {indexed_id}", mode)
            elif _within(path := line[2:].rstrip("/"), self._protected):
                continue
            elif line[0] == "!":
                self._unseen.add(path)
            else:
                entries[path] = _Entry(None, None)
        if len(entries) > self._limits.max_files:
            raise SnapshotSkipped(
                f"too many files: {len(entries):,} are new or changed, and the limit is "
                f"{self._limits.max_files:,}. List folders that need no undo in .gitignore"
            )
        return entries

    def _sizes(self, entries: dict[str, _Entry]) -> dict[str, int]:
        """The files to store."""
        present = [path for path, entry in entries.items() if entry.mode != _GONE]
        sizes = {path: size for path in present if (size := self._storable_size(path)) is not None}
        total_bytes = sum(sizes.values())
        if total_bytes > self._limits.max_total_bytes:
            raise SnapshotSkipped(
                f"too large: {total_bytes:,} bytes are new or changed, and the limit is "
                f"{self._limits.max_total_bytes:,}. List folders that need no undo in .gitignore"
            )
        # Objects are written once loose and once packed, and the database needs room too.
        if 2 * total_bytes + _SPARE_DISK_BYTES > shutil.disk_usage(self._head.parent).free:
            raise SnapshotSkipped("too little free disk space")
        return sizes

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


def _mode_of(file: Path) -> str:
    return "100755" if sys.platform != "win32" and file.lstat().st_mode & stat.S_IXUSR else "100644"


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and os.path.realpath(path) == str(path)


def _ignores_case(root: Path) -> bool:
    # Unless git is told, renaming a to A looks like a new file there, which undo would delete.
    other = root.with_name(root.name.swapcase()) if root.name else root
    return other.name != root.name and other.exists() and other.samefile(root)


def _joined(items: list[str]) -> bytes:
    return os.fsencode("".join(f"{item}\0" for item in items))
