"""Faults below SQLite, injected into a child process through LD_PRELOAD."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc"
)

PRELUDE = """
import ctypes, errno, os, sqlite3, sys, anyio
from onceward import Agent, Coordinator, LogError, tool
from onceward.models import Reply, ToolCall
from onceward.testing import ScriptedModel

library = ctypes.CDLL(os.environ["LD_PRELOAD"])
names = ("syncs", "sync_errno", "write_errno")
syncs, sync_errno, write_errno = (ctypes.c_int.in_dll(library, name) for name in names)
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built = tmp_path_factory.mktemp("faults") / "faults.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", built, Path(__file__).with_name("faults.c"), "-ldl"], check=True
    )
    return built


@pytest.fixture
def run(library, tmp_path):
    def run(code):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
        environment = os.environ | {"LD_PRELOAD": str(library)}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    return run


def test_a_step_syncs_once_before_its_tool_and_once_after(run):
    counts = run("""
        @tool
        async def work():
            print(syncs.value)

        def script(request):
            print(syncs.value)
            return Reply(calls=[ToolCall("work")] if len(request.messages) < 20 else [])

        async def main():
            async with Coordinator("a.db", Agent(ScriptedModel(script), tools=[work])) as coordinator:
                await coordinator.session("s").run("go")
        anyio.run(main)
    """)
    first = int(counts[0])
    assert [int(count) - first for count in counts] == list(range(21))


def test_sessions_that_are_ready_together_share_a_sync(run):
    [count] = run("""
        async def main():
            async with Coordinator("a.db") as coordinator, anyio.create_task_group() as tasks:
                await coordinator.session("first").send("hi")
                syncs.value = 0
                for number in range(100):
                    tasks.start_soon(coordinator.session(str(number)).send, "hi")
                while len(await coordinator.sessions(limit=200)) < 101:
                    pass
                print(syncs.value)
        anyio.run(main)
    """)
    assert 1 <= int(count) <= 5


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("write_errno.value = errno.ENOSPC", "DatabaseUnwritable"),
        ("sync_errno.value = errno.EIO", "CommitUnknown"),
    ],
)
@pytest.mark.parametrize("when", ["admission", "result"])
def test_a_failed_commit_runs_no_effect_and_loses_no_result(run, fault, error, when):
    assert run(f"""
        effects, armed = [], [True]

        def fail_at(moment):
            if moment == {when!r} and armed:
                armed.clear()
                {fault}

        @tool
        def pay():
            effects.append(1)
            fail_at("result")
            return "paid"

        def script(request):
            if request.messages[-1].role == "tool":
                return request.messages[-1].text
            fail_at("admission")
            return Reply(calls=[ToolCall("pay")])

        async def main():
            async with Coordinator("a.db", Agent(ScriptedModel(script), tools=[pay])) as coordinator:
                try:
                    await coordinator.session("s").run("go")
                except LogError as error:
                    print(type(error).__name__, len(effects))
                write_errno.value = sync_errno.value = 0
                print((await coordinator.session("s").resume()).text, len(effects))
        anyio.run(main)
    """) == [error, "0" if when == "admission" else "1", "paid", "1"]


def test_no_commit_can_slip_into_a_checkpoint(run):
    """The window of SQLite's WAL-reset bug. With mmap on, SQLite unmaps inside it, which gives us a hook."""
    assert run("""
        from onceward_eventlog import database, events
        from onceward_eventlog.errors import DatabaseBusy
        from onceward_eventlog.writer import Append, Writer

        database.BUSY_SECONDS = 0.05
        path = database.prepare("a.db")
        one, other, sessions = Writer(path), Writer(path), []

        def grow(writer, count):
            for _ in range(count):
                name = str(len(sessions))
                writer.append([Append(name, 0, 0, [events.SessionCreated("k" * 3000)])])
                sessions.append(name)

        one._checkpointer.execute("PRAGMA mmap_size=100000000")
        grow(one, 20)
        one.checkpoint()
        one._checkpointer.execute("SELECT sum(length(data)) FROM log").fetchall()
        grow(other, 20)
        other.checkpoint()

        @ctypes.CFUNCTYPE(None)
        def intrude():
            try:
                grow(other, 1)
                print("committed")
            except DatabaseBusy:
                print("blocked")

        ctypes.c_void_p.in_dll(library, "on_next_unmap").value = ctypes.cast(intrude, ctypes.c_void_p).value
        one.checkpoint()
        grow(other, 60)
        one.close(), other.close()
        check = sqlite3.connect(path)
        print(*check.execute("PRAGMA integrity_check").fetchone())
        print(check.execute("SELECT count(*) FROM events").fetchone()[0] == len(sessions))
    """) == ["blocked", "ok", "True"]
