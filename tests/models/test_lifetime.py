"""One model object among many tasks, loops and coordinators."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import attrs
import pytest

from .asking import ask, failure, happened
from .servers import Answer

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("error")]

KEEP_ALIVE = {"Connection": "keep-alive"}  # as on https


@pytest.fixture(autouse=True)
def answers_by_default(server):
    server.default = Answer("Hello there")


async def test_cancelling_ends_a_silent_stream_and_hangs_up(server, model):
    server.play(Answer("Hello there", fault="stall", at=4))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(ask, model)
        await happened(server.stalled)
        tasks.cancel_scope.cancel()
    await happened(server.hung_up)
    assert (await ask(model)).text == "Hello there"


async def test_closing_spares_a_stream_in_flight_and_then_frees_its_connection(server, connect, api):
    model = connect(api, extra_headers=KEEP_ALIVE)
    server.play(Answer("Still here", fault="stall", at=4))
    replies = []

    async def stream():
        replies.append(await ask(model))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stream)
        await happened(server.stalled)
        await model.aclose()
        await model.aclose()
        server.release.set()
    assert replies[0].text == "Still here"
    await happened(server.hung_up)
    assert (await ask(model)).text == "Hello there"


async def test_a_kept_connection_is_reused_but_plain_http_keeps_none(server, connect, api):
    kept = connect(api, extra_headers=KEEP_ALIVE)
    for model in (kept, kept, connect(api)):
        await ask(model)
    first, second, plain = server.requests
    assert first.client_port == second.client_port
    assert plain.headers["connection"] == "close"


async def test_a_failed_stream_leaves_nothing_for_the_garbage_collector(server, model):
    server.play(Answer("Hello there", fault=("api_error", "Oops"), at=3))
    await failure(model)
    gc.collect(1)
    await happened(server.hung_up)


async def test_a_slow_import_holds_up_neither_the_loop_nor_a_stop(server, model, monkeypatch):
    importing, finish = threading.Event(), threading.Event()
    provider, loads = model._provider, []

    def load():
        loads.append(1)
        importing.set()
        assert finish.wait(30)
        return provider.load()

    monkeypatch.setattr(model, "_provider", attrs.evolve(provider, load=load))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(ask, model)
        await happened(importing)
        tasks.cancel_scope.cancel()
    finish.set()
    async with anyio.create_task_group() as tasks:
        for _ in range(10):
            tasks.start_soon(ask, model)
    assert (len(loads), len(server.requests)) == (2, 10)


def test_one_model_serves_many_loops_in_turn_and_at_once(server, api):
    model = server.model(api, extra_headers=KEEP_ALIVE)
    together = threading.Barrier(4)

    def answer(request):
        together.wait(30)
        return Answer("Hello there")

    async def use():
        texts = [(await ask(model)).text for _ in range(2)]
        await model.aclose()
        return texts

    server.default = answer
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda backend: anyio.run(use, backend=backend), ["asyncio", "trio"] * 4))
    assert results == [["Hello there"] * 2] * 8
