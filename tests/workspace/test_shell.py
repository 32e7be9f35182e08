import subprocess
import sys

import anyio
import psutil
import pytest

from onceward_tools import OutcomeUnknown, Stopped, ToolContext, workspace_tools
from onceward_tools.workspace.access import MAX_OUTPUT_BYTES
from tests.workspace.folders import posix_only, put, wait_until_gone

pytestmark = [pytest.mark.anyio, posix_only]

shell = workspace_tools()[-1]

# Prints the pids of a child, of an orphan with no environment, and of an orphan in a session of its own.
TREE = f"""
sleep 100 & a=$!
b=$(env -i sleep 100 >/dev/null & echo $!)
c=$({sys.executable} -S daemon.py)
echo $a $b $c
"""
DAEMON = """
import subprocess
print(subprocess.Popen(["sleep", "100"], stdout=subprocess.DEVNULL, start_new_session=True).pid)
"""


@pytest.fixture
def ctx(root):
    put(root, {"daemon.py": DAEMON})
    return ToolContext(workspace=root, idempotency_key=str(root))


async def test_output_and_exit_code_come_back(ctx, root):
    assert (
        await shell(ctx, "pwd; cat; wait; printf 'é\\377' >&2; exit 3") == f"{root}\né\ufffd\n[Exit code 3.]"
    )


async def test_long_output_keeps_its_start_and_end(ctx):
    text = await shell(ctx, "seq 200000")
    assert text.startswith("1\n2\n") and text.endswith("200000\n[Exit code 0.]")
    assert "bytes left out" in text and len(text) < MAX_OUTPUT_BYTES + 200


async def test_keys_stay_out_of_the_environment(ctx, monkeypatch):
    for name in [
        "OPENAI_API_KEY",
        "ANTHROPIC_AUTH_TOKEN",
        "GROQ_API_KEY",
        "HF_TOKEN",
        "AWS_SECRET_ACCESS_KEY",
    ]:
        monkeypatch.setenv(name, "hush-hush")
    monkeypatch.setenv("PLAIN", "visible")
    text = await workspace_tools(shell_env={"NPM_TOKEN": "given"})[-1](ctx, "env")
    assert "hush-hush" not in text
    assert "PLAIN=visible" in text and "NPM_TOKEN=given" in text


async def test_background_processes_end_with_the_command(ctx):
    pids = (await shell(ctx, TREE)).splitlines()[0].split()
    assert len(pids) == 3
    wait_until_gone(pids)


async def test_progress_streams_and_a_stop_ends_the_whole_tree(ctx, root):
    seen = []
    with anyio.CancelScope() as scope:
        ctx = ToolContext(workspace=root, on_progress=lambda text: (seen.append(text), scope.cancel()))
        await shell(ctx, f"trap '' TERM; {TREE} sleep 100")
    assert scope.cancelled_caught and len(seen[0].split()) == 3
    wait_until_gone(seen[0].split())


async def test_a_timeout_ends_the_command_and_keeps_its_output(ctx):
    with pytest.raises(Stopped, match=r"limit of 0\.3 seconds") as stopped:
        await workspace_tools(shell_timeout=0.3)[-1](ctx, "echo $$; sleep 100")
    wait_until_gone([int(str(stopped.value).split()[0])])


HOST = """
import anyio, sys
from onceward_tools import ToolContext, workspace_tools
show = lambda text: print(text, end="", flush=True)
ctx = ToolContext(workspace=sys.argv[1], idempotency_key=sys.argv[1], on_progress=show)
anyio.run(workspace_tools()[-1], ctx, sys.argv[2])
"""


def test_the_group_dies_with_the_host_and_recovery_ends_the_rest(ctx, root):
    command = [sys.executable, "-c", HOST, str(root), f"{TREE} sleep 100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as host:
        *group, daemon = map(int, host.stdout.readline().split())
        host.kill()
    wait_until_gone(group)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as bystander:
        with pytest.raises(OutcomeUnknown, match=r"may have run\.$"):
            shell.reconcile.invoke(ToolContext(workspace=root, idempotency_key=f"{root}, other call"), {})
        assert psutil.Process(daemon).status() != psutil.STATUS_ZOMBIE
        with pytest.raises(OutcomeUnknown, match="1 of its processes"):
            shell.reconcile.invoke(ctx, {})
        wait_until_gone([daemon])
    assert bystander.returncode == 0
