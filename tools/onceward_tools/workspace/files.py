"""The edge of the workspace, and the one way in which files are written."""

import hashlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

DRAFTS = ".onceward-*.tmp"
"""Files that are being written. Snapshots and searches pass over them."""


class Refused(Exception):
    """A path may not be used. The message is the reason, worded to follow the path."""


class Boundary:
    """Says which paths of a workspace may be opened."""

    def __init__(self, root: Path, protected: Sequence[Path]) -> None:
        self.root = Path(os.path.realpath(root))
        self.protected = [Path(os.path.realpath(path)) for path in protected]
        self._identities = {_identity(path) for path in self.protected} - {None}

    def check(self, path: Path, *, writing: bool = False) -> None:
        """Refuse `path`, whose folders are already resolved, unless it may be opened."""
        if not path.is_relative_to(self.root):
            raise Refused("is outside the workspace")
        parts = path.relative_to(self.root).parts
        if any(self.is_protected(step) for step in [path, *path.parents][: len(parts)]):
            raise Refused("belongs to the session database")
        # A hook or a setting written there would run later as a command that nobody approved.
        if writing and any(part.lower().rstrip(". ") in (".git", "git~1") for part in parts):
            raise Refused("is part of a git directory")

    def is_protected(self, path: Path) -> bool:
        # Closing any descriptor of the database drops SQLite's locks, so its other names count too:
        # hard links, and other spellings on a file system that ignores case.
        return path in self.protected or _identity(path) in self._identities


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.lstat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else None


def draft_of(path: Path, key: str) -> Path:
    """Where `path` is prepared. The name depends on `key` alone, so a later run can clear it away."""
    return path.with_name(DRAFTS.replace("*", hashlib.sha256(key.encode()).hexdigest()[:16]))


def replace_file(path: Path, content: bytes, key: str, *, executable: bool | None = None) -> None:
    """Give `path` new content atomically and durably. It keeps its permissions and, if allowed, its owner."""
    old = path.stat() if path.is_file() and not path.is_symlink() else None
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_of(path, key)
    draft.unlink(missing_ok=True)
    first_mode = 0o600 if old else 0o777 if executable else 0o666
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, first_mode)) as file:
            file.write(content)
            file.flush()
            if old:
                _inherit(draft, old, executable)
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def _inherit(draft: Path, old: os.stat_result, executable: bool | None) -> None:
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(draft, old.st_uid, old.st_gid)
    mode = old.st_mode & 0o7777
    if executable is not None and executable != bool(mode & 0o100):
        mode = mode | (mode & 0o444) >> 2 if executable else mode & ~0o111
    draft.chmod(mode)


def sync_folder(folder: Path) -> None:
    """Make the names in `folder` durable, where the system has a way to."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
