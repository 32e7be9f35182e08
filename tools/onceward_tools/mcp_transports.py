"""The two ways to reach an MCP server. Each `open` makes a fresh transport for the SDK's client."""

import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

import attrs

_MAX_MESSAGE_BYTES = 64 * 1024 * 1024

# The SDK makes this shell the leader of a new process group. The group ends when the server does. It also
# ends when the host does, however that dies, because the host alone holds the pipe "$0" open for writing.
# The signals come from inside the group, so its id cannot have passed to anyone else.
_SUPERVISOR = """
exec 4<>"$0" 3<"$0" 4>&-
command -p rm -f "$0"
{
    read -r line <&3
    trap '' TERM
    command -p sleep 2; kill -s TERM -- -$$
    command -p sleep 2; kill -s KILL -- -$$
} >/dev/null 2>&1 &
"$@" 3<&-
kill -s KILL -- -$$
"""


@contextmanager
def _supervised(command: list[str]) -> Iterator[list[str]]:
    if sys.platform == "win32":
        yield command  # the SDK puts the server in a job object, which does the same
        return
    lifeline = Path(tempfile.gettempdir(), f"onceward-mcp-{secrets.token_hex(8)}")
    os.mkfifo(lifeline, 0o600)
    try:
        with open(lifeline, "r+b", buffering=0):
            yield ["/bin/sh", "-c", _SUPERVISOR, str(lifeline), *command]
    finally:
        lifeline.unlink(missing_ok=True)


@attrs.define(repr=False)
class Stdio:
    command: str
    args: list[str]
    env: Mapping[str, str]
    cwd: str
    advice: str = "its own messages are on standard error"

    @property
    def label(self) -> str:
        return Path(self.command).name  # arguments may hold a secret

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        from mcp.client.stdio import StdioServerParameters, stdio_client

        where = os.path.join(self.cwd, self.command) if os.path.dirname(self.command) else self.command
        if shutil.which(where, path=self.env.get("PATH")) is None:
            raise FileNotFoundError(f"no such program: {self.command}")
        with _supervised([self.command, *self.args]) as (program, *args):
            # The SDK adds only a few harmless variables to `env`, such as PATH and HOME.
            parameters = StdioServerParameters(command=program, args=args, env=dict(self.env), cwd=self.cwd)
            # None inherits the real standard error; `sys.stderr` may have no descriptor in a GUI or notebook.
            async with stdio_client(parameters, errlog=cast(Any, None)) as streams:
                yield streams


@attrs.define(repr=False)
class Http:
    url: str
    headers: Mapping[str, str]
    advice: str = ""

    @property
    def label(self) -> str:
        return urlsplit(self.url).netloc.rpartition("@")[2]  # the rest of a URL may hold a secret

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        import httpx2
        from mcp.client.streamable_http import streamable_http_client

        async def note_status(response: httpx2.Response) -> None:
            # The SDK reports a refused token and a broken server in the same words.
            self.advice = f"HTTP {response.status_code}" if response.is_error else ""

        self.advice = ""
        async with (
            httpx2.AsyncClient(
                headers=dict(self.headers),
                timeout=httpx2.Timeout(30, read=None),  # a call is bounded by its tool's timeout
                event_hooks={"response": [note_status]},
            ) as http,
            streamable_http_client(
                self.url,
                http_client=http,
                max_sse_event_size=_MAX_MESSAGE_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams
