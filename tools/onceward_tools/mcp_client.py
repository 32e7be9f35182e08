"""Keep a connection to one MCP server, and send each call over it at most once.

Everything here runs on one event loop. A failure before a call is sent is a `ToolError`. After that, only
the server's own answer says what happened, and anything else is `OutcomeUnknown`.
"""

from collections.abc import Callable
from typing import Any

import anyio
import mcp_types as types
from anyio.abc import TaskGroup, TaskStatus
from mcp import Client, MCPError

from onceward_tools.errors import OutcomeUnknown, ToolError
from onceward_tools.mcp_transports import Http, Stdio
from onceward_tools.results import describe

_MAX_PAGES = 1000
# The SDK makes these errors up when an answer is lost or unreadable, so they are not the server's word.
_LOST = {types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.PARSE_ERROR}
_LOST_OVER_HTTP = _LOST | {types.INTERNAL_ERROR, types.INVALID_REQUEST}  # a gateway's 502, for one


class _Connection:
    """One life of the server. Its client is entered and left by `hold`, in a task of its own."""

    def __init__(self) -> None:
        self.client: Client | None = None
        self.tools: list[types.Tool] = []
        self.failure = "the connection was closed"
        self.settled = anyio.Event()
        self.calls = 0
        self.retired = False
        self._scope = anyio.CancelScope()

    async def hold(self, endpoint: Stdio | Http, start_timeout: float) -> None:
        self._scope.deadline = deadline = anyio.current_time() + start_timeout
        try:
            # A result is not checked against its schema: by then the tool has run, and must be recorded.
            client = Client(endpoint.open(), cache=None, validate_tool_results=False)
            with self._scope:
                async with client:
                    self.tools = await _list_tools(client)
                    self._scope.deadline = float("inf")
                    self.client = client
                    self.settled.set()
                    await anyio.sleep_forever()
            if anyio.current_time() >= deadline:
                self.failure = f"no answer within start_timeout, {start_timeout:g} s"
        except Exception as error:
            self.failure = describe(error) + (f" ({endpoint.advice})" if endpoint.advice else "")
        finally:
            self.client = None
            self.settled.set()

    async def answers(self, timeout: float) -> bool:
        """Ask something harmless, since a real call to a dead server could only be reported as unknown."""
        # A server that works on one call at a time is silent until that call ends.
        with anyio.move_on_after(None if self.calls else timeout):
            try:
                return self.client is not None and await self.client.list_tools() is not None
            except Exception:
                return False
        return self.calls > 0

    def end_if_unused(self) -> None:
        if self.retired and not self.calls:
            self._scope.cancel()


async def _list_tools(client: Client) -> list[types.Tool]:
    tools: dict[str, types.Tool] = {}
    cursor = None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools |= {each.name: each for each in page.tools}
        cursor = page.next_cursor
        if not cursor:
            return list(tools.values())
    raise ToolError(f"its list of tools runs past {_MAX_PAGES:,} pages")


class Link:
    """The current connection to a server, replaced when it is found dead."""

    def __init__(self, endpoint: Stdio | Http, start_timeout: float) -> None:
        self._endpoint = endpoint
        self._start_timeout = start_timeout
        self._current: _Connection | None = None
        self._tasks: TaskGroup

    async def serve(self, *, task_status: TaskStatus[None]) -> None:
        """Own the connections' tasks. Cancelling this ends them, and any server process."""
        async with anyio.create_task_group() as self._tasks:
            task_status.started()
            await anyio.sleep_forever()

    async def tools(self) -> list[types.Tool]:
        connection, _ = await self._connect(ConnectionError)
        return connection.tools

    async def call(
        self, name: str, arguments: dict[str, Any], on_progress: Callable[[str], None]
    ) -> types.CallToolResult:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            on_progress(message or (f"{progress:g} of {total:g}" if total else f"{progress:g}"))

        connection, client = await self._connect(
            lambda problem: ToolError(f"{problem}. The call was not sent.")
        )
        connection.calls += 1
        try:
            # Through the session, because `Client.call_tool` sends a call again after some answers.
            result = await client.session.call_tool(
                name, arguments, progress_callback=report, allow_input_required=True
            )
        except Exception as error:
            lost = _LOST_OVER_HTTP if isinstance(self._endpoint, Http) else _LOST
            if isinstance(error, MCPError) and error.code not in lost:
                raise ToolError(error.message) from None
            label = self._endpoint.label
            raise OutcomeUnknown(f"MCP server {label} gave no usable answer: {describe(error)}") from None
        finally:
            connection.calls -= 1
            connection.end_if_unused()
        if not isinstance(result, types.CallToolResult):
            raise ToolError("The tool stopped to ask for more input, which this client cannot give.")
        return result

    async def _connect(self, refusal: Callable[[str], Exception]) -> tuple[_Connection, Client]:
        known = self._current
        if known and known.settled.is_set() and not await known.answers(self._start_timeout):
            known.retired = True
            known.end_if_unused()
        if self._current is None or self._current.retired:
            self._current = _Connection()
            self._tasks.start_soon(self._current.hold, self._endpoint, self._start_timeout)
        connection = self._current
        await connection.settled.wait()
        if connection.client is None:
            raise refusal(f"Cannot reach MCP server {self._endpoint.label}: {connection.failure}")
        return connection, connection.client
