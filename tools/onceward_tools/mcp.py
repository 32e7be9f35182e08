"""The tools of an MCP server, as Onceward tools.

The client lives on a thread of its own. So one server object serves blocking code, asyncio and Trio, and
can be made at module level, before any event loop exists.
"""

import atexit
import importlib.util
import os
import re
import threading
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack
from urllib.parse import urlsplit

import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal

from onceward_tools.context import ToolContext
from onceward_tools.definition import Options, Tool
from onceward_tools.errors import OutcomeUnknown, ToolError
from onceward_tools.mcp_transports import Http, Stdio
from onceward_tools.policy import check_flag, check_seconds

if TYPE_CHECKING:
    import mcp_types

    from onceward_tools.mcp_client import Link

T = TypeVar("T")


class ServerOptions(TypedDict, total=False):
    prefix: str
    trusted: bool
    approval: bool | None
    timeout: float | None
    start_timeout: float


class McpServer:
    """An MCP server. Make one with `stdio` or `http`; it starts on first use and closes at exit.

    Args:
        prefix: Goes in front of each tool's name.
        trusted: Believe the server's hints that a tool is idempotent or read-only.
        approval: Whether calls wait for a person. By default all do, but for a trusted server's
            read-only tools.
        timeout: Seconds that a call may take.
        start_timeout: Seconds that the server may take to start, or to show that it is alive.
    """

    def __init__(
        self,
        endpoint: Stdio | Http,
        *,
        prefix: str = "",
        trusted: bool = False,
        approval: bool | None = None,
        timeout: float | None = 300.0,
        start_timeout: float = 60.0,
    ) -> None:
        if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z0-9_-]{0,32}", prefix):
            raise ValueError(f"prefix must be at most 32 ASCII letters, digits, `_` or `-`, not {prefix!r}")
        check_flag("trusted", trusted)
        if approval is not None:
            check_flag("approval", approval)
        if timeout is not None:
            check_seconds("timeout", timeout)
        check_seconds("start_timeout", start_timeout)
        self._endpoint = endpoint
        self._prefix = prefix
        self._trusted = trusted
        self._approval = approval
        self._timeout = timeout
        self._start_timeout = start_timeout
        self._lock = threading.Lock()
        self._closed = False
        self._cleanup = ExitStack()
        self._running: tuple[BlockingPortal, Link] | None = None

    @classmethod
    def stdio(
        cls,
        command: str | os.PathLike[str],
        *args: str | os.PathLike[str],
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] = ".",
        **options: Unpack[ServerOptions],
    ) -> Self:
        """A server run as a child process. It gets `env`, and of ours only basics such as PATH and HOME."""
        words = [os.fspath(arg) for arg in args]
        return cls(Stdio(os.fspath(command), words, _strings("env", env), os.path.abspath(cwd)), **options)

    @classmethod
    def http(
        cls, url: str, *, headers: Mapping[str, str] | None = None, **options: Unpack[ServerOptions]
    ) -> Self:
        """A server at a streamable HTTP endpoint."""
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("url must start with http:// or https:// and name a host")
        return cls(Http(url, _strings("headers", headers)), **options)

    def __repr__(self) -> str:
        return f"<McpServer {self._endpoint.label}>"

    def tools(self) -> list[Tool[..., Any]]:
        """All of the server's tools. Blocks while it starts, and raises `ConnectionError` if it cannot."""
        tools = []
        for name, listed in self._listing().items():
            try:
                tools.append(self._tool(name, listed, {}))
            except ValueError as error:
                warnings.warn(f"MCP tool {listed.name!r} is left out: {error}", stacklevel=2)
        return tools

    async def atools(self) -> list[Tool[..., Any]]:
        """`tools`, without blocking the event loop."""
        return await _in_thread(self.tools)

    def tool(self, server_name: str, /, **options: Unpack[Options]) -> Tool[..., Any]:
        """One tool, by the server's name for it, with any of the options of `@tool`."""
        listing = self._listing()
        for name, listed in listing.items():
            if listed.name == server_name:
                return self._tool(name, listed, options)
        offered = ", ".join(listed.name for listed in listing.values())
        raise ValueError(f"MCP server {self._endpoint.label} has no tool {server_name!r}; it has: {offered}")

    def close(self) -> None:
        """Disconnect for good, and end the server's processes. Calls under way become unknown."""
        with self._lock:
            self._closed = True
            cleanup = self._cleanup.pop_all()
        cleanup.close()

    async def aclose(self) -> None:
        """`close`, without blocking the event loop."""
        with anyio.CancelScope(shield=True):
            await _in_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _submit(self, work: "Callable[[Link], Any]", refusal: type[Exception]) -> Future[Any]:
        with self._lock:
            if self._closed:
                raise refusal(f"MCP server {self._endpoint.label} is closed")
            portal, link = self._running = self._running or self._start_thread()
            return portal.start_task_soon(work, link)

    def _start_thread(self) -> "tuple[BlockingPortal, Link]":
        if importlib.util.find_spec("mcp") is None:
            raise ImportError("MCP needs the official SDK: pip install mcp")
        from onceward_tools.mcp_client import Link

        portal = self._cleanup.enter_context(start_blocking_portal(name="onceward-mcp"))
        self._cleanup.callback(portal.call, portal.stop, True)
        self._cleanup.callback(atexit.unregister, atexit.register(self.close))
        link = Link(self._endpoint, self._start_timeout)
        portal.start_task(link.serve)
        return portal, link

    def _listing(self) -> "dict[str, mcp_types.Tool]":
        listed = self._submit(lambda link: link.tools(), ConnectionError).result()
        from onceward_tools.mcp_values import local_names

        names = local_names(self._prefix, [each.name for each in listed])
        return {names[each.name]: each for each in listed}

    def _tool(self, name: str, listed: "mcp_types.Tool", options: Options) -> Tool[..., Any]:
        from onceward_tools.mcp_values import ServerSchema, read_result

        # The context has a name that none of the server's parameters will have.
        async def call(_onceward_ctx: ToolContext | None = None, **arguments: Any) -> Any:
            progress = (_onceward_ctx or ToolContext()).progress
            future = self._submit(lambda link: link.call(listed.name, arguments, progress), ToolError)
            try:
                return read_result(await _in_thread(lambda: _result(future)))
            finally:
                future.cancel()

        hints = listed.annotations if self._trusted else None
        read_only = bool(hints and hints.read_only_hint)
        settings: dict[str, Any] = {
            "name": name,
            "description": listed.description or listed.title or "",
            "approval": not read_only if self._approval is None else self._approval,
            "timeout": self._timeout,
            "idempotent": read_only or bool(hints and hints.idempotent_hint),
            "read_only": read_only,
        }
        settings.update(options)
        return Tool(call, ServerSchema(listed.input_schema), remote=True, **settings)


def _result(future: Future[T]) -> T:
    try:
        return future.result()
    except CancelledError:
        raise OutcomeUnknown("The MCP server was closed during the call.") from None


async def _in_thread(function: Callable[[], T]) -> T:
    # A limiter of its own, so that slow calls take none of the host's worker threads.
    return await anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))


def _strings(name: str, values: Mapping[str, str] | None) -> dict[str, str]:
    """Checked here, because the SDK's own complaints quote the values, and those are often secrets."""
    for key, value in (values or {}).items():
        if not isinstance(value, str):
            raise TypeError(f"{name}[{key!r}] must be a string, not {type(value).__name__}")
    return dict(values or {})
