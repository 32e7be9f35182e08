"""The private git directory: one pool of objects, and for each owner the snapshots that it keeps.

    objects/                  shared, so that many sessions on one folder store it once
    owners/NAME/kept/ID       the record of each snapshot
    owners/NAME/HEAD, index   what the last snapshot saw; only a cache
    owners/NAME/scratch-*/    git writes nowhere else
    forgotten/                owners whose objects are still to be freed

Git works in a scratch folder with a fresh name, and finished files are synced and then moved into place.
So a kill leaves no stale lock and no torn object, and a git that outlives its host can harm nothing.
"""

import hashlib
import json
import os
import re
import secrets
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import attrs
from filelock import FileLock

from onceward_tools.workspace.changes import Change
from onceward_tools.workspace.files import replace_file, sync_folder
from onceward_tools.workspace.git import Git, SnapshotSkipped

# These outrank every .gitattributes file, so that bytes go in and come out unchanged.
_ATTRIBUTES = b"* -text -crlf -eol -filter -ident -working-tree-encoding\n"
_MAX_LOOSE_OBJECTS = 32


@attrs.frozen
class Record:
    """A snapshot: a commit, how the files differed from it, and the paths that were not looked at.

    `unseen` tells a file that was absent from one that was only ignored, too large or unreadable.
    """

    base: str
    noted: list[Change]
    unseen: list[str]

    def objects(self) -> list[str]:
        return [self.base, *(change.after.split()[1] for change in self.noted if change.after)]


class Store:
    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(path))
        self._objects = self.path / "objects"

    def exists(self) -> bool:
        return (self.path / "HEAD").exists()

    def reader(self) -> Git:
        return Git(self.path, {"GIT_DIR": self.path})

    def writer(self, scratch: Path) -> Git:
        """A git that sees every stored object and puts new ones, and its index, in `scratch`."""
        (scratch / "objects" / "info").mkdir(parents=True)
        (scratch / "objects" / "info" / "alternates").write_bytes(os.fsencode(self._objects))
        (scratch / "HEAD").write_bytes(b"ref: refs/heads/none\n")
        env = {"GIT_DIR": scratch, "GIT_COMMON_DIR": self.path, "GIT_OBJECT_DIRECTORY": scratch / "objects"}
        return Git(scratch, {**env})

    @contextmanager
    def hold(self, owner: str, timeout: float = -1) -> Iterator[Path]:
        """Lock one owner's folder. Owners work side by side, but enter by the gate that `forget` shuts."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        home = self.path / "owners" / owner
        with ExitStack() as held:
            with FileLock(self.path / "gate.lock", timeout=timeout):
                if not self.exists():
                    self._create()
                (home / "kept").mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(home / "lock", timeout=timeout))
            yield home

    def _create(self) -> None:
        for folder in ("objects/pack", "refs", "owners"):
            (self.path / folder).mkdir(parents=True, exist_ok=True)
        # The first keeps the store out of the user's own `git status`. HEAD marks it complete.
        files = {".gitignore": b"*\n", "info/attributes": _ATTRIBUTES, "HEAD": b"ref: refs/heads/none\n"}
        for name, content in files.items():
            replace_file(self.path / name, content, name)

    @contextmanager
    def scratch(self, parent: Path) -> Iterator[Path]:
        """A fresh folder in `parent`, which the caller has locked. Clears away what a crash left there."""
        for stale in parent.glob("scratch-*"):
            _remove(stale)
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=parent, ignore_cleanup_errors=True) as path:
            yield Path(path)

    def absorb(self, git: Git, scratch: Path) -> None:
        """Move the objects that were written in `scratch` into the pool."""
        loose = list((scratch / "objects").glob("??/*"))
        if len(loose) > _MAX_LOOSE_OBJECTS:
            self._pack(git, scratch, (file.parent.name + file.name for file in loose))
        else:
            self._move_in(loose)

    def _pack(self, git: Git, scratch: Path, ids: Iterable[str], *options: str) -> list[Path]:
        base = scratch / "objects" / "pack" / "pack"
        base.parent.mkdir(exist_ok=True)
        lines = "".join(f"{id}\n" for id in ids).encode()
        name = git.object_id("pack-objects", "--quiet", "--window=0", *options, str(base), stdin=lines)
        # Git finds a pack by its index, so that goes last.
        return self._move_in([base.with_name(f"pack-{name}.{kind}") for kind in ("pack", "idx")])

    def _move_in(self, files: list[Path]) -> list[Path]:
        for file in files:
            file.chmod(0o600)
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())
        targets = [self._objects / file.parent.name / file.name for file in files]
        for file, target in zip(files, targets, strict=True):
            target.parent.mkdir(exist_ok=True)
            if not target.exists():
                file.replace(target)
        for folder in {folder for target in targets for folder in target.parents[:2]}:
            sync_folder(folder)
        return targets

    def keep(self, home: Path, record: Record) -> str:
        data = json.dumps(attrs.astuple(record, recurse=False)).encode()
        file = home / "kept" / hashlib.sha256(data).hexdigest()[:40]
        if not file.exists():
            replace_file(file, zlib.compress(data), "record")
        return file.name

    def record(self, home: Path, id: str) -> Record:
        if not re.fullmatch("[0-9a-f]{40}", id) or not (home / "kept" / id).exists():
            raise SnapshotSkipped("the earlier snapshot is not in the store")
        return _read(home / "kept" / id)

    def records(self, owner: str = "*") -> Iterator[Record]:
        """Those that can be read. A damaged one leads to no object, so it keeps none."""
        for file in self.path.glob(f"owners/{owner}/kept/[0-9a-f]*"):
            with suppress(SnapshotSkipped):
                yield _read(file)

    def forget(self, owners: Iterable[str]) -> None:
        """Free what no other owner keeps. If git fails this raises SnapshotSkipped; a later call finishes."""
        names, forgotten = set(owners), self.path / "forgotten"
        homes = [home for home in self.path.glob("owners/*") if home.name in names]
        if not homes and not forgotten.exists():
            return
        with FileLock(self.path / "gate.lock"):
            for lock in self.path.glob("owners/*/lock"):
                with FileLock(lock):
                    pass  # Whoever was inside has finished, and nobody else can enter.
            forgotten.mkdir(exist_ok=True)
            for home in homes:
                with suppress(FileNotFoundError):
                    home.rename(forgotten / secrets.token_hex(8))
            self._collect()
            _remove(forgotten)

    def _collect(self) -> None:
        """Pack all that is still kept, then delete everything else."""
        wanted = []
        if kept := {id for record in self.records() for id in record.objects()}:
            with self.scratch(self.path / "forgotten") as scratch:
                git = self.writer(scratch)
                # A snapshot that a power cut left incomplete must not block every later deletion.
                found = git("cat-file", "--batch-check", stdin="\n".join(kept).encode()).decode().splitlines()
                ids = [line.split()[0] for line in found if not line.endswith("missing")]
                wanted = self._pack(git, scratch, ids, "--revs", "--missing=allow-any")
        for path in [*self._objects.glob("??"), *sorted(self._objects.glob("pack/*"))]:
            if path not in wanted:
                _remove(path)


def _read(file: Path) -> Record:
    try:
        base, noted, unseen = json.loads(zlib.decompress(file.read_bytes()))
    except zlib.error:
        raise SnapshotSkipped(f"the snapshot record {str(file)!r} is damaged") from None
    return Record(base, [Change(*change) for change in noted], unseen)


def _remove(path: Path) -> None:
    # Git makes its objects read-only, and Windows will not delete those. What is in use goes next time.
    for file in [path, *path.rglob("*")]:
        with suppress(OSError):
            if file.is_file():
                file.chmod(stat.S_IRUSR | stat.S_IWUSR)
                file.unlink()
    shutil.rmtree(path, ignore_errors=True)
