"""Each adapter's own cost per step, beside the plain SDK call that sends the same request.

    python benchmarks/adapters.py

A step builds a request from the history, posts it to a loopback server and reads a reply of about 100
events. Two of every four messages in the history are replies with signed reasoning. The figure is the
median CPU time of the calling thread, so the server's work is left out.
"""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

import anthropic
import anyio
import openai

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.models.asking import HELLO, ask, history
from tests.models.servers import APIS, KEY, Answer, Call, Server, Thought

from onceward.models import Message

ROUNDS = 15
CALLS = Answer(Thought("Think. " * 30), "Looking it up. " * 10, Call("get_weather", '{"city": "Oslo"}'))
SAYS = Answer(Thought("Think. " * 30), "It is sunny. " * 15)


class TrustingServer(Server):
    def check(self, request):
        """The history repeats two replies, so its signatures would not pass."""


async def conversation(server, model, size):
    server.play(CALLS, SAYS)
    calls, says = await ask(model), await ask(model)
    messages = []
    for turn in range(size // 4):
        messages += [
            Message("user", "What is the weather? " * 10),
            *history(calls, f"t{turn}"),
            *history(says),
        ]
    return messages + [HELLO] * (size - len(messages))


async def plain_step(create, body):
    async with await create(**body, extra_headers={"Connection": "close"}) as stream:  # as the adapter does
        async for _ in stream:
            pass


async def median_ms(step):
    await step()
    seconds = []
    for _ in range(ROUNDS):
        started = time.thread_time()
        await step()
        seconds.append(time.thread_time() - started)
    return statistics.median(seconds) * 1000


async def compare(server, api):
    model = server.model(api)
    sdk = anthropic.AsyncAnthropic if api == "messages" else openai.AsyncOpenAI
    async with sdk(base_url=server.url(api), api_key=KEY, max_retries=0) as client:
        resource = client.chat.completions if api == "chat" else getattr(client, api)
        for size in (10, 1000):
            ours = await median_ms(partial(ask, model, *await conversation(server, model, size)))
            plain = await median_ms(partial(plain_step, resource.create, server.requests[-1].body))
            print(f"{type(model).__name__:<18} {size:>8} {ours:>11.1f} {plain:>13.1f} {plain / ours:>14.1f}")
            server.requests.clear()
    await model.aclose()


async def main():
    print(f"{'adapter':<18} {'messages':>8} {'adapter, ms':>11} {'plain SDK, ms':>13} {'SDK / adapter':>14}")
    with TrustingServer(default=CALLS) as server:
        for api in APIS:
            await compare(server, api)


if __name__ == "__main__":
    anyio.run(main)
