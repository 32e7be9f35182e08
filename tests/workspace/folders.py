"""Builds and inspects folders."""

import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes, links or signals")


def put(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def contents(root):
    """Every file and link under `root`."""
    return {
        path.relative_to(root).as_posix(): (
            os.readlink(path) if path.is_symlink() else (path.read_bytes(), path.stat().st_mode & 0o100)
        )
        for path in root.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def disk_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def git(folder, *args, stdin=None):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *args]
    return subprocess.run(command, cwd=folder, env=env, input=stdin, check=True, capture_output=True).stdout


def kinds(changes):
    return {
        change.path: "created" if change.before is None else "deleted" if change.after is None else "changed"
        for change in changes
    }


def wait_until_gone(pids):
    """A signal takes a moment to act, and an orphan stays a zombie where nothing reaps it."""
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(pid))
            for _ in range(2000):
                if process.status() == psutil.STATUS_ZOMBIE:
                    break
                with suppress(psutil.TimeoutExpired):
                    process.wait(0.01)
            else:
                pytest.fail(f"{process} is still running")
