"""Runs git on the private store, cut off from the user's repository, configuration and hooks."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs


class SnapshotSkipped(Exception):
    """The snapshot store could not do what was asked. The message is the reason."""


class GitFailed(SnapshotSkipped):
    """Git ran and reported an error."""


@attrs.frozen
class Git:
    """How to call git: in which folder, with which variables and settings, and until when."""

    cwd: Path
    env: dict[str, str | Path]
    settings: tuple[str, ...] = ()
    deadline: float | None = None

    def __call__(self, *args: str, stdin: bytes = b"") -> bytes:
        return self.run(*args, stdin=stdin).stdout

    def object_id(self, *args: str, stdin: bytes = b"") -> str:
        return self(*args, stdin=stdin).decode().strip()

    def run(self, *args: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        timeout = None if self.deadline is None else self.deadline - time.monotonic()
        done = subprocess.run(**self._process(args), input=stdin, capture_output=True, timeout=timeout)
        if done.returncode:
            raise GitFailed(f"git {args[0]} failed: {done.stderr.decode(errors='replace').strip()[-300:]}")
        return done

    @contextmanager
    def start(self, *args: str) -> Iterator[subprocess.Popen[bytes]]:
        pipe = subprocess.PIPE
        with subprocess.Popen(
            **self._process(args), stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
        ) as git:
            yield git

    def _process(self, args: tuple[str, ...]) -> dict[str, Any]:
        program = shutil.which("git")
        if program is None:
            raise SnapshotSkipped("git is not installed, or not on PATH")
        # The store syncs new objects itself. Windows has no executable bit, and links need a privilege.
        settings = ["core.fsync=none", "core.compression=1", "core.quotePath=false", *self.settings]
        if sys.platform == "win32":
            settings += ["core.fileMode=false", "core.longPaths=true"]
        # Without HOME and the caller's GIT_* variables, git finds none of the user's configuration.
        env = {name: os.environ[name] for name in ("PATH", "SYSTEMROOT") if name in os.environ}
        env |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull, "GIT_ATTR_NOSYSTEM": "1"}
        return {
            "args": [os.path.abspath(program), *(part for item in settings for part in ("-c", item)), *args],
            "cwd": self.cwd,
            "env": env | {"LC_ALL": "C"} | {name: str(value) for name, value in self.env.items()},
            # Ctrl-C in the host's terminal stops the turn, and must leave its last snapshot alone.
            "start_new_session": True,
        }
