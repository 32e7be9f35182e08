"""What a snapshot costs beside `git status`, and which steps take one.

    python benchmarks/snapshots.py

The tree has 10,000 files. Each round changes one more of them, then times `git status` in the tree's own
repository, where all else is committed, and a snapshot with its diff. The mean includes the rounds in which
the store rewrites its index.
"""

import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import anyio

from onceward import Agent, Coordinator
from onceward.models import Reply, ToolCall
from onceward.testing import ScriptedModel
from onceward_tools import workspace_tools
from onceward_tools.workspace.snapshots import Snapshots

FILES = 10_000
ROUNDS = 100
STEPS = 20


def git(root, *args):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}
    settings = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com", "-c", "gc.auto=0"]
    subprocess.run(["git", *settings, *args], cwd=root, env=env, check=True, capture_output=True)


def timed(function, *args):
    start = time.perf_counter()
    result = function(*args)
    return result, (time.perf_counter() - start) * 1000


def compare(root, store):
    paths = [root / f"package{n // 1000}" / f"module{n // 100}" / f"file{n}.py" for n in range(FILES)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"value = {number}\n" * 50)
    time.sleep(1.1)  # Git reads every file again that is as new as its index.
    git(root, "init")
    git(root, "add", ".")
    git(root, "commit", "-m", "All files")
    snapshots = Snapshots(store, "benchmark")
    snapshot, first_ms = timed(snapshots.take, root, [])
    status_ms, take_ms = [], []
    for path in paths[:: FILES // ROUNDS]:
        path.write_text(f"# {path.name} was changed\n")
        os.utime(path, (time.time() - 5,) * 2)  # For the same reason, which would slow `git status`.
        status_ms.append(timed(git, root, "status")[1])
        snapshot, ms = timed(snapshots.take, root, [], snapshot.tree)
        take_ms.append(ms)
        assert [root / change.path for change in snapshot.changes] == [path]
        git(root, "commit", "-am", "One file")
    print(f"first snapshot of {FILES:,} files: {first_ms:.0f} ms")
    for average in (statistics.median, statistics.mean):
        status, take = average(status_ms), average(take_ms)
        print(f"{average.__name__}: git status {status:.1f} ms, snapshot {take:.1f} ms, {take / status:.2f}x")


async def count_snapshots(root, database, name, arguments):
    replies = [*[Reply(calls=[ToolCall(name, json.dumps(arguments))])] * STEPS, "Done."]
    agent = Agent(ScriptedModel(replies), tools=workspace_tools(allow_edits=True), workspace=root)
    async with Coordinator(database, agent) as coordinator:
        session = coordinator.session(name)
        await session.run("Go.")
        events = [record.event async for record in session.events(follow=False)]
    assert [event.outcome for event in events if event.type == "Tool.Settled"] == ["ok"] * STEPS
    print(
        f"{STEPS} steps that {name}: {sum(event.type == 'Workspace.Captured' for event in events)} snapshots"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        root, database = Path(folder, "tree"), Path(folder, "app.db")
        compare(root, Path(folder, "store"))
        anyio.run(count_snapshots, root, database, "write", {"path": "notes.txt", "content": "text"})
        anyio.run(count_snapshots, root, database, "read", {"path": "notes.txt"})
