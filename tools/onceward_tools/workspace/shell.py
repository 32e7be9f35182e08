"""The tool `shell`."""

import codecs
import hashlib
import os
import re
import secrets
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import anyio
from anyio.abc import Process

from onceward_tools.context import ToolContext
from onceward_tools.definition import Tool, tool
from onceward_tools.errors import OutcomeUnknown, Stopped, ToolError
from onceward_tools.workspace.access import MAX_OUTPUT_BYTES, boundary_of

_HEAD_BYTES = MAX_OUTPUT_BYTES // 3
_SECRET = re.compile(r"^(OPENAI|ANTHROPIC)_|API_?KEY|BEARER|(KEY|TOKEN|SECRET|PASSWORD)S?$", re.IGNORECASE)

# Standard input is a pipe that the host never writes to. It closes however the host dies, and then a
# watcher kills the process group. The command itself reads from /dev/null.
_WATCHED = """
exec 3<&0 </dev/null
( (trap '' HUP INT TERM; read -r _ <&3; kill -s KILL 0) >/dev/null 2>&1 & )
exec "$0" -c "$1" 3<&-
"""


def shell_tool(*, approval: bool, seconds: float, extra_env: dict[str, str]) -> Tool[..., Any]:
    @tool(approval=approval, serial=True, reconcile=_end_survivors)
    async def shell(ctx: ToolContext, command: str) -> str:
        """Run a shell command in the workspace, and show its output and exit code.

        Each call starts a new shell with no input. What it starts in the background ends with it.
        """
        root, end_processes = boundary_of(ctx).root, _killer()
        marker = _marker(ctx.idempotency_key or secrets.token_hex())
        env = {name: value for name, value in os.environ.items() if not _SECRET.search(name)}
        env |= {"PWD": str(root), **extra_env, marker: "1"}
        output = _Output(ctx.progress)
        # Shielded, so that no process exists without the `finally` that ends it.
        with anyio.CancelScope(shield=True):
            process = await anyio.open_process(
                _command_line(command), stderr=subprocess.STDOUT, cwd=root, env=env, start_new_session=True
            )
        async with process, anyio.create_task_group() as readers:
            try:
                readers.start_soon(output.collect, process)
                with anyio.move_on_after(seconds) as limit:
                    await process.wait()
            finally:
                # Not in a thread: a stop must find the processes gone when this call returns.
                end_processes(marker)
            assert process.stdin
            await process.stdin.aclose()  # Sets off the watcher, for systems that hide environments.
            # A process that slipped away may hold the pipe open for ever.
            readers.cancel_scope.deadline = anyio.current_time() + 2
        if limit.cancelled_caught:
            raise Stopped(f"{output.text()}[Ended at the limit of {seconds:g} seconds.]")
        return f"{output.text()}[Exit code {process.returncode}.]"

    return shell


def _end_survivors(ctx: ToolContext) -> None:
    count = _killer()(_marker(ctx.idempotency_key))
    ended = f" {count} of its processes were still running, and were killed." if count else ""
    raise OutcomeUnknown(f"The host stopped during this command, so some or all of it may have run.{ended}")


def _killer() -> Callable[[str], int]:
    try:
        from onceward_tools.workspace.processes import end_processes
    except ImportError:
        raise ToolError("The shell tool needs psutil: pip install psutil") from None
    return end_processes


def _marker(key: str) -> str:
    # In the name, so that a host which was itself started by a shell call passes on both markers.
    return f"ONCEWARD_CALL_{hashlib.sha256(key.encode()).hexdigest()[:32].upper()}"


def _command_line(command: str) -> str | list[str]:
    if "\0" in command:
        raise ToolError("A command cannot contain a NUL character.")
    if sys.platform == "win32":
        return command
    return ["/bin/sh", "-c", _WATCHED, shutil.which("bash") or "/bin/sh", command]


class _Output:
    """Passes output on as it comes, and keeps its start and its end."""

    def __init__(self, progress: Callable[[str], None]) -> None:
        self._progress = progress
        self._kept = bytearray()
        self._dropped = 0

    async def collect(self, process: Process) -> None:
        assert process.stdout
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        async for chunk in process.stdout:
            self._progress(decoder.decode(chunk))
            self._kept += chunk
            excess = max(0, len(self._kept) - MAX_OUTPUT_BYTES)
            del self._kept[_HEAD_BYTES : _HEAD_BYTES + excess]
            self._dropped += excess

    def text(self) -> str:
        kept = self._kept.copy()
        if self._dropped:
            note = (
                f"\n[{self._dropped:,} bytes left out. To see them, send the output to a file and read it.]\n"
            )
            kept[_HEAD_BYTES:_HEAD_BYTES] = note.encode()
        text = kept.decode(errors="replace")
        return text if not text or text.endswith("\n") else text + "\n"
