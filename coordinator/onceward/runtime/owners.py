"""Who is alive. Each coordinator holds an OS lock on a file of its own, which the OS frees when it dies.

This gives liveness only. Safety rests on the owner token and the admission id.
"""

import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from onceward_eventlog.errors import DatabaseUnwritable

_SWEEP_AFTER_SECONDS = 3600  # a younger file may belong to a coordinator that has yet to lock it


class Owners:
    def __init__(self, folder: Path, me: str) -> None:
        self._folder = folder
        self._me = me
        self._mine = self._lock(me)
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            self._mine.acquire()
        except OSError as error:
            raise DatabaseUnwritable(f"cannot keep a lock file in {folder} ({error})") from error
        for file in folder.glob("*.lock"):
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > _SWEEP_AFTER_SECONDS:
                    self.alive(file.stem)

    def alive(self, owner: str) -> bool:
        if owner == self._me:
            return True
        if not owner.isalnum() or not self._file(owner).exists():
            return False
        lock = self._lock(owner)
        try:
            lock.acquire()
        except (Timeout, OSError):
            return True  # when in doubt, wait
        self._discard(lock, owner)  # names are never used again, so its death is final
        return False

    def close(self) -> None:
        self._discard(self._mine, self._me)

    def _file(self, owner: str) -> Path:
        return self._folder / f"{owner}.lock"

    def _lock(self, owner: str) -> FileLock:
        return FileLock(self._file(owner), blocking=False, thread_local=False, mode=0o600)

    def _discard(self, lock: FileLock, owner: str) -> None:
        lock.release()
        with suppress(OSError):
            self._file(owner).unlink()
