"""Workspaces as a user meets them: through an agent and its sessions."""

import json
import os
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from onceward import Agent, Coordinator, NotFound, OncewardError
from onceward.models import Reply, ToolCall
from onceward.testing import ScriptedModel
from onceward_tools import workspace_tools
from tests.workspace.folders import contents, disk_bytes, git, kinds, posix_only, put, wait_until_gone

pytestmark = pytest.mark.anyio

PROJECT = Path(__file__).parents[2]


def follow_the_prompt(request):
    """A prompt is a JSON list of steps, each a list of calls. Any other is answered with the history."""
    start = max(n for n, message in enumerate(request.messages) if message.role == "user")
    if not request.messages[start].text.startswith("["):
        return "\n".join(message.text for message in request.messages)
    steps, since = json.loads(request.messages[start].text), request.messages[start:]
    done = sum(message.role == "assistant" for message in since)
    if done == len(steps):
        return "\n".join(message.text for message in since if message.role == "tool")
    return Reply(calls=[ToolCall(name, json.dumps(arguments)) for name, arguments in steps[done]])


def plan(*steps):
    return json.dumps(steps)


def write(path, content):
    return "write", {"path": path, "content": content}


def shell(command):
    return "shell", {"command": command}


def opened(root, **options):
    """The database lies inside the workspace, as it does for anyone who runs an agent in `.`."""
    tools = workspace_tools(**{"allow_edits": True, "allow_shell": True} | options)
    agent = Agent(ScriptedModel(follow_the_prompt), tools=tools, workspace=root)
    return Coordinator(Path(root, "app.db"), agent)


def files(root):
    return {name: file for name, file in contents(root).items() if not name.startswith("app.db")}


async def logged(session, kind):
    return [record.event async for record in session.events(follow=False) if record.type == kind]


def elsewhere(root, body, setup=""):
    """Run `body` in another process, where `session` is open."""
    program = (
        f"import anyio, os, sys\nfrom onceward import StepHandle\nfrom {__name__} import *\n{setup}\n"
        f"async def main():\n async with opened({str(root)!r}) as coordinator:\n"
        f"  session = coordinator.session('s')\n  {body}\nanyio.run(main)"
    )
    return subprocess.run([sys.executable, "-c", program], cwd=PROJECT, stdout=subprocess.PIPE, text=True)


async def test_diffs_by_step_and_by_turn(root):
    put(root, {"a": "0\n"})
    async with opened(root) as coordinator:
        session = coordinator.session("s")
        await session.run(plan([write("a", "1\n")], [write("a", "2\n"), write("b", "b\n")]))
        await session.run(plan([write("c", "c\n")]))
        assert [kinds(end.changes) for end in await logged(session, "Step.Ended")][:3] == [
            {"a": "changed"},
            {"a": "changed", "b": "created"},
            {},
        ]
        assert "-1\n+2\n" in await session.diff(step=2)
        assert "-0\n+2\n" in await session.diff(turn=1)
        assert kinds(await session.changes()) == {"c": "created"}


async def test_steps_that_only_read_take_no_snapshot(root):
    put(root, {"a": "text"})
    calls = [("read", {"path": "a"}), ("glob", {"pattern": "**"}), ("grep", {"pattern": "e"})]
    async with opened(root) as coordinator:
        session = coordinator.session("s")
        assert (await session.run(plan(calls))).text == "1\ttext\na\na:1:text"
        assert await logged(session, "Workspace.Captured") == []
    assert not (root / "app.db-snapshots").exists()


async def test_calls_of_one_step_see_earlier_writes_however_the_path_is_spelt(root):
    edit = "edit", {"path": str(root / "a"), "old": "one", "new": "two"}
    calls = [write("a", "one"), edit, ("read", {"path": "./a"}), ("grep", {"pattern": "two"})]
    async with opened(root) as coordinator:
        assert (await coordinator.session("s").run(plan(calls))).text.endswith("1\ttwo\na:1:two")


async def test_the_tools_cannot_open_the_real_database(root):
    paths = ["app.db", "app.db-wal", "app.db-shm", "app.db-snapshots/HEAD"]
    async with opened(root) as coordinator:
        result = await coordinator.session("s").run(plan([("read", {"path": path}) for path in paths]))
    assert result.text.count("belongs to the session database") == len(paths)


async def test_undo_reverts_only_the_agents_work_and_tells_the_model(root):
    put(root, {"a": "1", "b": "1", ".env": "secret", ".gitignore": ".env\n"})
    git(root, "init")
    git(root, "add", ".")
    expected = files(root)
    async with opened(root) as coordinator:
        session = coordinator.session("s")
        await session.run(plan([write(name, "2") for name in ("a", "b", "new", ".gitignore")]))
        put(root, {"b": "mine", "personal": "mine"})
        undone = await session.undo()
        assert (undone.restored, list(undone.refused)) == ([".gitignore", "a", "new"], ["b"])
        assert files(root) == expected | {"b": (b"mine", 0), "personal": (b"mine", 0)}
        history = (await session.run("What happened?")).text
        assert "restored a" in history and "left b as it is" in history
        with pytest.raises(NotFound, match="no file changes left"):
            await session.undo()


async def test_what_the_user_does_during_an_approval_is_not_the_agents(root):
    async with opened(root, allow_edits=False) as coordinator:
        session = coordinator.session("s")
        result = await session.run(plan([shell("echo > first"), write("a", "1")]))
        put(root, {"personal": "mine"})
        await session.approve(result.approvals[0].call_id)
        await session.resume()
        assert (await session.undo()).restored == ["a", "first"]
    assert list(files(root)) == ["personal"]


async def test_a_skipped_snapshot_is_logged_fails_nothing_and_stops_undo(root, monkeypatch):
    async with opened(root) as coordinator:
        session = coordinator.session("s")
        await session.run(plan([write("a", "1")]))
        monkeypatch.setenv("PATH", "")
        with pytest.raises(OncewardError, match="git is not installed"):
            await session.undo()
        assert (await session.run(plan([write("b", "1")]))).status == "completed"
        assert "git is not installed" in (await logged(session, "Workspace.Captured"))[-1].skipped
        monkeypatch.undo()
        with pytest.raises(NotFound, match="snapshot was skipped: git is not installed"):
            await session.undo()
    assert set(files(root)) == {"a", "b"}


async def test_undo_owns_up_to_a_step_without_a_snapshot(root, monkeypatch):
    async with opened(root, allow_edits=False) as coordinator:
        session = coordinator.session("s")
        result = await session.run(plan([shell("echo > a")], [write("b", "1")]))
        with monkeypatch.context() as without_git:
            without_git.setenv("PATH", "")
            await session.approve(result.approvals[0].call_id)
            await session.resume()
        undone = await session.undo()
    assert undone.restored == ["a"] and "git is not installed" in undone.refused["*"]


async def test_a_fork_outlives_its_parent_and_deleting_both_frees_the_disk(root):
    put(root, {"a": os.urandom(100_000)})
    original = files(root)
    async with opened(root) as coordinator:
        parent = coordinator.session("s")
        await parent.run(plan([write("a", "small")]))
        fork = await parent.fork()
        await parent.delete()
        assert (await fork.undo()).restored == ["a"]
        assert files(root) == original and disk_bytes(root / "app.db-snapshots") > 100_000
        await fork.delete()
    assert disk_bytes(root / "app.db-snapshots") < 1000


@pytest.mark.parametrize("then", ["the same", "another"])
async def test_the_next_deletion_frees_the_snapshots_of_one_that_was_killed(root, then):
    put(root, {"a": os.urandom(100_000)})
    async with opened(root) as coordinator:
        await coordinator.session("s").run(plan([write("a", "small")]))
        await coordinator.session("kept").run(plan([write("a", "smaller")]))
        await coordinator.session("another").send("hello", start=False)
        die = "onceward.runtime.workspace.forget = lambda *_: os._exit(9)"
        code = f"import os, onceward.runtime.workspace; {die}; await session.delete()"
        assert (await anyio.to_thread.run_sync(elsewhere, root, code)).returncode == 9
        assert disk_bytes(root / "app.db-snapshots") > 100_000
        if then == "another":
            await coordinator.session("another").delete()
        else:
            with pytest.raises(NotFound):
                await coordinator.session("s").delete()
        assert disk_bytes(root / "app.db-snapshots") < 10_000
        assert (await coordinator.session("kept").undo()).restored == ["a"]


async def test_a_seal_in_another_process_records_the_changes_once(root):
    async with opened(root) as coordinator:
        session = coordinator.session("s")
        await session.send(plan([write("a", "1")]), start=False)
        step = await session.run_model_call()
        assert await session.run_tool_call(step.calls[0]) == "ok"
        seal = f"await session.seal_step(StepHandle.from_dict({step.to_dict()!r}))"
        assert (await anyio.to_thread.run_sync(elsewhere, root, seal)).returncode == 0
        put(root, {"later": "mine"})
        await session.seal_step(step)
        assert [kinds(end.changes) for end in await logged(session, "Step.Ended")] == [{"a": "created"}]


async def test_what_the_user_does_between_a_call_and_its_seal_is_not_the_agents(root):
    async with opened(root) as coordinator:
        session = coordinator.session("s")
        await session.send(plan([write("a", "1")]), start=False)
        step = await session.run_model_call()
        await session.run_tool_call(step.calls[0])
        put(root, {"personal": "mine"})
        await session.seal_step(step)
        assert kinds(await session.changes()) == {"a": "created"}


@posix_only
async def test_a_call_of_unknown_outcome_shows_what_it_changed(root):
    prompt = plan([shell("echo $$ > pid; kill -9 $PPID; sleep 100")])
    assert elsewhere(root, f"await session.run({prompt!r})").returncode == -9
    async with opened(root) as coordinator:
        session = coordinator.session("s")
        assert len((await session.resume()).unknown) == 1
        wait_until_gone([(root / "pid").read_text()])
        assert kinds(await session.changes()) == {"pid": "created"}


@posix_only
async def test_a_stop_ends_the_command_and_its_changes_can_be_undone(root):
    async with opened(root) as coordinator:
        session = coordinator.session("s")
        await session.send(plan([shell("touch a; sleep 100 & while :; do echo $$ $!; sleep 0.05; done")]))
        async for record in session.events():
            if record.type == "Tool.Progress":
                break
        await session.stop()
        assert (await session.resume()).status == "interrupted"
        wait_until_gone(record.event.text.split())
        assert (await session.undo()).restored == ["a"]


@pytest.mark.parametrize("finish", ["undo", "resume"])
async def test_an_undo_that_was_killed_is_finished(root, finish):
    put(root, {"a": "1", "b": "1"})
    original = files(root)
    async with opened(root) as coordinator:
        await coordinator.session("s").run(plan([write("a", "2"), write("b", "2")]))
    die = "sys.addaudithook(lambda e, a: e == 'os.rename' and os.path.basename(a[1]) == 'b' and os._exit(9))"
    assert elsewhere(root, "await session.undo()", die).returncode == 9
    assert ((root / "a").read_text(), (root / "b").read_text()) == ("1", "2")
    async with opened(root) as coordinator:
        session = coordinator.session("s")
        await getattr(session, finish)()
        assert [event.restored for event in await logged(session, "Workspace.Undone")] == [("a", "b")]
    assert files(root) == original


def test_the_coding_agent_is_killed_resumes_shows_its_diff_and_is_undone():
    example = PROJECT / "docs/examples/coding_agent.py"
    output = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True).stdout
    story, after_undo = output.split("After undo:")
    assert "Outcome unknown: shell" in story
    assert "completed: The test passes now." in story
    assert story.count("diff --git") == 1
    assert "-    return sum(prices[1:])\n+    return sum(prices)\n" in story
    assert "sum(prices[1:])" in after_undo
