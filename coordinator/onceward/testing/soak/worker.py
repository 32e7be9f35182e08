"""What each process does until it is killed: send, drive, take over, approve and stop, at random."""

import json
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import anyio

from onceward.models.protocol import Reply, Request, ToolCall
from onceward.runtime.agent import Agent
from onceward.runtime.coordinator import Coordinator
from onceward.runtime.session import Session
from onceward.testing.scripted import ScriptedModel
from onceward.testing.soak import DATABASE, LEDGER
from onceward_eventlog.errors import DatabaseBusy
from onceward_eventlog.values import Mode
from onceward_tools import ToolContext, tool

_SESSIONS_AT_ONCE = 4
_TURNS_A_SESSION = 25  # so that a newborn process spends its short life working, not replaying
_CLIENTS = 2
_LINE_BYTES = 128  # divides a page: SIGKILL can cut a write only where it crosses into another
_DRAIN_MOVES = 200
_DRAIN_SECONDS = 60


class Worker:
    def __init__(self, folder: Path, seed: int) -> None:
        self._path = folder / DATABASE
        self._ledger = os.open(folder / LEDGER, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._chance = random.Random(seed)
        self._agent = Agent(
            ScriptedModel(self._reply),
            tools=[
                tool(self._act, name="charge"),
                tool(self._act, name="refund", approval=True),
                tool(self._act, name="lookup", idempotent=True),
            ],
        )

    def _note(self, *entry: object) -> None:
        os.write(self._ledger, json.dumps(entry).encode().ljust(_LINE_BYTES - 1) + b"\n")

    def _act(self, ctx: ToolContext, order: int) -> str:
        time.sleep(self._chance.uniform(0, 0.01))  # leaves room for a signal on each side of the effect
        self._note("effect", ctx.session, ctx.call_id, ctx.attempt)
        time.sleep(self._chance.uniform(0, 0.01))
        return "done"

    async def _reply(self, request: Request) -> Reply | str:
        chance = self._chance
        await anyio.sleep(chance.uniform(0, 0.005))
        if request.messages[-1].role == "tool" and chance.random() < 0.7:
            return f"Done {chance.getrandbits(32)}."
        names = chance.choices(["charge", "lookup", "refund"], [4, 2, 1], k=chance.randint(1, 3))
        return Reply(
            calls=[ToolCall(name, f'{{"order": {chance.randrange(9)}}}', "call_0") for name in names]
        )

    async def work(self, wanted: Callable[[], bool]) -> None:
        async with Coordinator(self._path, self._agent) as coordinator, anyio.create_task_group() as clients:
            for _ in range(_CLIENTS):
                clients.start_soon(self._client, coordinator, wanted)

    async def _client(self, coordinator: Coordinator, wanted: Callable[[], bool]) -> None:
        while wanted():
            with suppress(DatabaseBusy):  # a paused process may hold the write lock
                await self._move(coordinator.session(await self._pick(coordinator)))

    async def _pick(self, coordinator: Coordinator) -> str:
        """One of the few sessions that all processes contend for. A full one gives way to its successor."""
        lane = self._chance.randrange(_SESSIONS_AT_ONCE)
        number = 0
        for info in await coordinator.sessions(limit=10 * _SESSIONS_AT_ONCE):
            if info.name.startswith(f"{lane}-"):
                number = max(number, int(info.name[2:]) + (info.turns >= _TURNS_A_SESSION))
        return f"{lane}-{number}"

    async def _move(self, session: Session) -> None:
        chance, view = self._chance, await session.view(limit=1)
        if view.status == "idle" or (not view.inbox and chance.random() < 0.1):
            mode: Mode = "steer" if chance.random() < 0.3 else "queue"
            receipt = await session.send("Go", mode=mode)
            self._note("input", session.name, receipt.id, receipt.seq)
        for approval in view.approvals:
            answer = session.approve if chance.random() < 0.8 else session.decline
            if await answer(approval.call_id) == "approved":
                self._note("approved", session.name, approval.call_id, None)
        with anyio.move_on_after(0.1):
            if chance.random() < 0.03:
                await session.stop()
            result = await session.resume(take_over=chance.random() < 0.15)
            if result.status != "waiting":
                self._note("turn", session.name, result.turn, [result.status, result.text])

    async def drain(self) -> list[str]:
        """With the faults over, every session must come to rest, and then take one more message."""
        problems = []
        async with Coordinator(self._path, self._agent) as coordinator:
            for info in await coordinator.sessions(limit=2**31):
                session = coordinator.session(info.name)
                await session.send("Last")
                with anyio.move_on_after(_DRAIN_SECONDS):
                    for _ in range(_DRAIN_MOVES):
                        for approval in (await session.resume(queued=True)).approvals:
                            await session.approve(approval.call_id)
                        if (view := await session.view(limit=1)).status == "idle" and not view.inbox:
                            break
                if (view := await session.view(limit=1)).status != "idle" or view.inbox:
                    problems.append(f"session {info.name!r} never came to rest, and is {view.status}")
        return problems
