"""Checked by mypy and never run. An ignore that is not needed fails the check."""

from typing import Any, assert_type

from onceward_tools import McpServer, Retry, Shape, Tool, ToolContext, tool


@tool
def add(a: int, b: int = 1) -> int:
    return a + b


@tool(approval=lambda cents: cents > 100, idempotent=True, retry=Retry(2))
async def refund(ctx: ToolContext[list[str]], cents: int) -> str:
    assert_type(ctx.deps, list[str])
    return ctx.deps[cents]


@tool
def bare(ctx: ToolContext) -> None:
    assert_type(ctx.deps, Any)


async def use() -> None:
    assert_type(add(1, b=2), int)
    assert_type(await refund(ToolContext(deps=["a"]), 0), str)
    assert_type(tool("".zfill, name="pad")(3), str)
    assert_type(Shape(list[int]).parse("[]"), list[int])
    add("1")  # type: ignore[arg-type]
    tool(timeout="1")  # type: ignore[call-overload]
    McpServer.stdio("server", trusted="yes")  # type: ignore[arg-type]


tools: list[Tool[..., Any]] = [add, refund, bare, *McpServer.stdio("server").tools()]
