"""The demo's agent. Run as a program, it hangs inside its payment tool, to be killed there."""

import os
import sys
from pathlib import Path

import anyio

from onceward import Agent, Coordinator, ToolContext, tool
from onceward.models import Reply, Request, ToolCall
from onceward.testing.scripted import ScriptedModel

DB, LEDGER, SESSION = "shop.db", "ledger.txt", "order-17"
PROMPT = "Charge $42 for order 17."
PAID = "paid"


@tool
def charge(ctx: ToolContext[Path], order: int, dollars: int) -> str:
    """Charge the customer's card."""
    with (ctx.deps / LEDGER).open("a", encoding="utf-8") as ledger:
        ledger.write(f"order {order}: ${dollars} charged by process {os.getpid()}\n")
    if __name__ == "__main__":
        print(PAID, flush=True)
        os.read(0, 1)  # returns only if the demo itself dies, so that no orphan is left
    return "charged"


@tool(idempotent=True)
def statement(ctx: ToolContext[Path]) -> str:
    """List the payments that the bank has on record."""
    return (ctx.deps / LEDGER).read_text(encoding="utf-8")


def _script(request: Request) -> Reply:
    last = request.messages[-1]
    if last.role == "user":
        return Reply(calls=[ToolCall("charge", '{"order": 17, "dollars": 42}')])
    if last.outcome == "unknown":
        return Reply("That may have gone through. Checking.", [ToolCall("statement")])
    return Reply("Order 17 is paid." if "charged" in last.text else "Order 17 is not paid.")


def coordinator(folder: Path) -> Coordinator:
    return Coordinator(folder / DB, Agent(ScriptedModel(_script), tools=[charge, statement]), deps=folder)


async def _take_order(folder: Path) -> None:
    async with coordinator(folder) as shop:
        await shop.session(SESSION).run(PROMPT, id="prompt-1")


if __name__ == "__main__":
    anyio.run(_take_order, Path(sys.argv[1]))
