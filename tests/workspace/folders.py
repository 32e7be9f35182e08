"""Builds and inspects folders."""

import os
import subprocess
import sys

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
