"""The agent behind chat.py: two tools, and a scripted model for when there is no key."""

import json
import re
from pathlib import Path

import anyio

from onceward import Agent, ToolContext, tool
from onceward.models import Emit, Model, Reply, Request, ToolCall


@tool(idempotent=True)
def look_up_order(order: int) -> str:
    """Say what an order holds and what it cost."""
    return f"Order {order}: a stoneware teapot, 4200 cents, delivered on Tuesday."


@tool(approval=True)
def refund(ctx: ToolContext[Path], order: int, cents: int) -> str:
    """Refund part or all of an order."""
    with ctx.deps.open("a", encoding="utf-8") as books:
        books.write(f"order {order}: {cents} cents\n")
    for seconds in range(5, 0, -1):  # time enough to kill the app between the effect and its record
        ctx.progress(f"Waiting for the bank, {seconds} s")
        if ctx.wait(1):
            break
    return f"Refunded {cents} cents."


class ShopScript:
    """A stand-in that streams as a real model does."""

    name = "scripted"

    async def respond(self, request: Request, emit: Emit) -> Reply:
        reply = self._next(request)
        for word in re.findall(r"\s*\S+", reply.text):
            emit(word)
            await anyio.sleep(0.04)
        return reply

    def _next(self, request: Request) -> Reply:
        last = request.messages[-1]
        prompt = next(message for message in reversed(request.messages) if message.role == "user")
        number = re.search(r"\d{1,9}", prompt.text)
        if number is None:
            return Reply(
                "I am a script, and I know one thing: refunds. Name an order, as in “Refund order 17”. Then"
                " press Stop while I write, or kill this window while the bank is busy and start it again."
            )
        order = {"order": int(number[0])}
        if last.role == "user":
            return Reply("Let me look that order up.", [ToolCall("look_up_order", json.dumps(order))])
        if last.text.startswith("Order"):
            call = ToolCall("refund", json.dumps(order | {"cents": 4200}))
            return Reply("That is the teapot, at $42.00. I can refund it in full.", [call])
        if last.outcome == "ok":
            return Reply("Done. The $42.00 is on its way back.")
        return Reply("I cannot tell whether the refund went through, so I will not send it again.")


def shop_agent(model: Model | None = None) -> Agent:
    instructions = "You help with a shop's orders. Look an order up before you refund it. Be brief."
    return Agent(model or ShopScript(), instructions=instructions, tools=[look_up_order, refund])
