"""Puts files back as they were, where that destroys nothing that the store does not hold."""

import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import attrs

from onceward_tools.workspace.changes import Change, combine, is_well_formed
from onceward_tools.workspace.files import Boundary, Refused, draft_of, replace_file, sync_folder
from onceward_tools.workspace.git import Git

_LINK, _EXECUTABLE = "120000", "100755"


@attrs.frozen
class Reverted:
    """The files that are as they were before, and for each of the others the reason why not."""

    restored: list[str]
    refused: dict[str, str]


class _File(NamedTuple):
    mode: str
    content: bytes


def revert(git: Git, boundary: Boundary, changes: Sequence[Change]) -> Reverted:
    restored, refused = [], {}
    # Deletions go first: a created file may stand where a folder has to come back, or the reverse.
    runs = sorted(combine(changes).items(), key=lambda item: item[1][0].before is not None)
    with _loader(git) as load:
        for path, run in runs:
            try:
                if len(run) > 1:
                    raise Refused("was also edited by someone else between two steps")
                _revert_file(boundary, run[0], load)
            except Refused as reason:
                refused[path] = str(reason)
            except OSError as error:
                refused[path] = f"could not be restored: {error.strerror}"
            else:
                restored.append(path)
    return Reverted(sorted(restored), dict(sorted(refused.items())))


def _revert_file(boundary: Boundary, change: Change, load: Callable[[str], _File]) -> None:
    if not is_well_formed(change) or Path(change.path).parts != tuple(change.path.split("/")):
        raise Refused("is not a valid record of a file in the workspace")
    path = boundary.root / change.path
    boundary.check(path, writing=True)
    before, after = (load(side) if side else None for side in change[1:])
    if any(os.path.islink(folder) for folder in path.parents) or os.path.realpath(path.parent) != str(
        path.parent
    ):
        if before is None:
            return  # Its folder is a link now, so the file is gone. What the link leads to is not ours.
        raise Refused("is behind a symbolic link")
    if _holds(path, before):
        return
    if not _holds(path, after):
        raise Refused("was edited since")
    if before is None:
        path.unlink()
        sync_folder(path.parent)
        return
    if path.is_dir() and not path.is_symlink():
        _remove_empty_folders(path)
    if before.mode == _LINK:
        _replace_link(path, os.fsdecode(before.content), change.path)
    else:
        replace_file(path, before.content, change.path, executable=before.mode == _EXECUTABLE)


def _holds(path: Path, file: _File | None) -> bool:
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return file is None
    if file is None:
        return stat.S_ISDIR(status.st_mode)
    if file.mode == _LINK:
        return stat.S_ISLNK(status.st_mode) and os.fsencode(os.readlink(path)) == file.content
    return (
        stat.S_ISREG(status.st_mode)
        and (sys.platform == "win32" or bool(status.st_mode & stat.S_IXUSR) == (file.mode == _EXECUTABLE))
        and status.st_size == len(file.content)
        and path.read_bytes() == file.content
    )


def _remove_empty_folders(top: Path) -> None:
    folders = [folder for folder, _, _ in os.walk(top, topdown=False)]
    if not {str(path) for path in top.rglob("*")} <= set(folders):
        raise Refused("is now a folder with other files in it")
    for folder in folders:
        os.rmdir(folder)


def _replace_link(path: Path, target: str, key: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_of(path, key)
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    draft.replace(path)
    sync_folder(path.parent)


@contextmanager
def _loader(git: Git) -> Iterator[Callable[[str], _File]]:
    with git.start("cat-file", "--batch") as process:

        def load(side: str) -> _File:
            assert process.stdin and process.stdout
            mode, id = side.split()
            os.write(process.stdin.fileno(), f"{id}\n".encode())
            header = process.stdout.readline().split()
            if len(header) == 3:
                content = process.stdout.read(int(header[2]) + 1)[:-1]
                if header[1] == b"blob" and len(content) == int(header[2]):
                    return _File(mode, content)
            raise Refused("is not in the snapshot store")

        yield load
