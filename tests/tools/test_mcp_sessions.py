"""MCP tools under a real coordinator."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

from onceward import Agent, Coordinator
from onceward.models import Reply, ToolCall
from onceward.testing import ScriptedModel
from tests.tools.support import eventually, gone, ledger, stdio_server

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")


def agent(tools, *calls):
    return Agent(model=ScriptedModel([*(Reply(calls=[call]) for call in calls), "Done."]), tools=tools)


async def statuses(session):
    return [call.status for call in (await session.view()).calls]


@pytest.mark.anyio
async def test_nothing_reaches_the_server_unchecked_or_unapproved(db, tmp_path):
    calls = [ToolCall("pay", '{"cents": "5"}'), ToolCall("pay", '{"cents": 5}')]
    async with stdio_server(tmp_path) as server, Coordinator(db, agent(await server.atools(), *calls)) as hub:
        session = hub.session("s")
        result = await session.run("Pay")
        assert (result.status, ledger(tmp_path)) == ("waiting", [])
        await session.approve(result.approvals[0].call_id)
        assert (await session.resume()).status == "completed"
        assert await statuses(session) == ["invalid", "ok"]
    assert ledger(tmp_path) == ["pay"]


@pytest.mark.anyio
async def test_a_timeout_and_a_disconnect_are_unknown_and_the_turn_goes_on(db, tmp_path):
    calls = [ToolCall("hang"), ToolCall("die"), ToolCall("pay", '{"cents": 5}')]
    with stdio_server(tmp_path, approval=False) as server:
        tools = [server.tool("hang", timeout=0.2), server.tool("die"), server.tool("pay")]
        async with Coordinator(db, agent(tools, *calls)) as hub:
            session = hub.session("s")
            assert (await session.run("Go")).status == "completed"
            assert await statuses(session) == ["unknown", "unknown", "ok"]
    assert ledger(tmp_path)[-2:] == ["die", "pay"]


# The model asks for the same edit twice. The first run dies after the server has made the edit and before
# the result is recorded.
APP = """
import json, os, signal, sys
import anyio, psutil
from onceward import Agent, Coordinator
from onceward.models import Reply, ToolCall
from onceward.testing import ScriptedModel
from onceward_tools import McpServer

program, folder, mode = sys.argv[1:]
server = McpServer.stdio(program, folder, trusted=True, approval=False)
change = {"path": folder + "/ledger", "edits": [{"oldText": "END", "newText": "paid END"}]}
edit = Reply(calls=[ToolCall("edit_file", json.dumps(change))])
agent = Agent(model=ScriptedModel([edit, edit, "Done."]), tools=server.tools())

if mode == "crash":
    [tool] = [each for each in agent.tools if each.name == "edit_file"]

    async def invoke_and_die(ctx, arguments, invoke=tool.invoke):
        await invoke(ctx, arguments)
        print(json.dumps([child.pid for child in psutil.Process().children(recursive=True)]), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    tool.invoke = invoke_and_die

async def main():
    async with Coordinator("app.db", agent) as coordinator:
        session = coordinator.session("s")
        result = await (session.run("Pay") if mode == "crash" else session.resume())
        print(json.dumps(result.to_dict()))

anyio.run(main)
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(shutil.which("npm") is None, reason="needs npm to install the server")
def test_the_reference_filesystem_server_has_one_effect_through_a_kill(tmp_path):
    package = "@modelcontextprotocol/server-filesystem"
    subprocess.run(["npm", "install", "--ignore-scripts", "--prefix", tmp_path, package], check=True)
    folder = tmp_path / "files"
    folder.mkdir()
    (folder / "ledger").write_text("END")
    command = [sys.executable, "-c", APP, tmp_path / "node_modules/.bin/mcp-server-filesystem", folder]

    crashed = subprocess.run([*command, "crash"], cwd=tmp_path, stdout=subprocess.PIPE)
    assert crashed.returncode == -signal.SIGKILL
    children = json.loads(crashed.stdout)
    assert children
    eventually(lambda: all(map(gone, children)))

    result = json.loads(subprocess.check_output([*command, "resume"], cwd=tmp_path))
    assert ledger(folder) == ["paid", "END"]
    assert [call["name"] for call in result["unknown"]] == ["edit_file"]
    assert [approval["reason"] for approval in result["approvals"]] == ["repeat"]
