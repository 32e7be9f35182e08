import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from onceward.cli.program import execute


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def refused(self, code, *words):
        assert (self.code, self.out) == (code, ""), self
        assert self.err.startswith("error: ") and self.err.count("\n") == 1, self.err
        assert all(word in self.err for word in words), self.err


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("app.py"), tmp_path)
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("ONCEWARD_") or name.endswith("_API_KEY")]:
        monkeypatch.delenv(name)
    return tmp_path


@pytest.fixture
def onceward(capfd, folder):
    """Runs a command in this process, and then undoes what a real one would take with it as it exits."""

    def run(*arguments, stdin=""):
        descriptor, streams, path = os.dup(1), (sys.stdin, sys.stdout), sys.path.copy()
        sys.stdin = io.StringIO(stdin)
        try:
            code = execute(list(arguments))
        finally:
            os.dup2(descriptor, 1)
            os.close(descriptor)
            sys.stdin, sys.stdout = streams
            sys.path[:] = path
            for name, module in list(sys.modules.items()):
                if str(vars(module).get("__file__")).startswith(str(folder)):
                    del sys.modules[name]
        return Done(code, *capfd.readouterr())

    return run


@pytest.fixture
def spawn():
    children = []

    def start(*arguments, **streams):
        streams = streams or {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        children.append(
            subprocess.Popen([sys.executable, "-m", "onceward", *arguments], text=True, **streams)
        )
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


@pytest.fixture
def hanging(spawn):
    """Starts a real process, and returns once it is inside its tool."""

    def start(*options, tool="hang"):
        child = spawn("run", "app.py:agent", tool, *options)
        assert "hanging\n" in child.stderr
        return child

    return start


@pytest.fixture
def effects(folder):
    file = folder / "effects.txt"
    return lambda: file.read_text(encoding="utf-8").splitlines() if file.exists() else []
