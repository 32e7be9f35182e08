"""An MCP server for the tests: `mcp_server.py FOLDER [stdio | FD]`. Effects go to FOLDER/ledger."""

import base64
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import mcp_types as types
from mcp import MCPError
from mcp.server import Server
from mcp.server.stdio import stdio_server

FOLDER = Path(sys.argv[1])
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\npixels").decode()
PAYMENT = {
    "type": "object",
    "properties": {"cents": {"type": "integer", "minimum": 1}, "ctx": {"type": "string"}},
    "required": ["cents"],
    "additionalProperties": False,
}
NAMES = ["hang", "die", "fail", "refuse", "mismatch", "ask", "picture", "structured", "spawn"]
NAMES += ["a.b", "a_b", "long" * 20]
TOOLS = [
    types.Tool(name="pay", description="Pay.", input_schema=PAYMENT),
    types.Tool(name="look", input_schema={"type": "object"}, annotations={"read_only_hint": True}),
    types.Tool(name="put", input_schema={"type": "object"}, annotations={"idempotent_hint": True}),
    types.Tool(name="off_schema", input_schema={"type": "object"}, output_schema=PAYMENT),
    *(types.Tool(name=name, input_schema={"type": "object"}) for name in NAMES),
]
if os.environ.get("BAD_SCHEMA"):
    TOOLS.append(
        types.Tool(name="bad", input_schema={"type": "object", "properties": {"x": {"type": "txt"}}})
    )


def note(line):
    with open(FOLDER / "ledger", "a") as ledger:
        print(line, file=ledger)


def text(value, **more):
    return types.CallToolResult(content=[types.TextContent(text=value)], **more)


async def list_tools(ctx, params):
    start = int(params.cursor) if params and params.cursor else 0
    more = start + 6 < len(TOOLS) or os.environ.get("ENDLESS")
    return types.ListToolsResult(tools=TOOLS[start : start + 6], next_cursor=str(start + 6) if more else None)


async def call_tool(ctx, params):
    note(params.name)
    match params.name:
        case "look":
            return text(json.dumps({"pid": os.getpid(), "env": dict(os.environ), "cwd": os.getcwd()}))
        case "hang":
            try:
                await ctx.session.report_progress(1, 2, "started")
                await anyio.sleep_forever()
            finally:
                note("cancelled")
        case "die":
            os._exit(1)
        case "fail":
            return text("Card declined", is_error=True)
        case "refuse":
            raise MCPError(code=types.INVALID_PARAMS, message="No such account")
        case "mismatch":
            raise MCPError(code=types.HEADER_MISMATCH, message="Headers differ")
        case "ask":
            return types.InputRequiredResult(request_state="again")
        case "picture":
            images = [types.ImageContent(data=PNG, mime_type=kind) for kind in ("image/png", "image/tiff")]
            return types.CallToolResult(content=[types.TextContent(text="A chart"), *images])
        case "structured":
            return types.CallToolResult(content=[], structured_content={"total": 3})
        case "spawn":
            stubborn = "trap '' TERM; exec sleep 100"
            return text(str(subprocess.Popen(["sh", "-c", stubborn]).pid))
    return text(f"{params.name} {json.dumps(params.arguments)}")


async def serve_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


def serve_http(descriptor):
    import uvicorn
    from starlette.responses import Response

    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer right":
            return await Response(status_code=401)(scope, receive, send)
        if headers.get(b"mcp-name") == b"put":  # a gateway that loses the answer
            note("put")
            return await Response(status_code=502)(scope, receive, send)
        await inner(scope, receive, send)

    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([socket.socket(fileno=descriptor)])


server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)
if sys.argv[2] == "stdio":
    anyio.run(serve_stdio)
else:
    serve_http(int(sys.argv[2]))
