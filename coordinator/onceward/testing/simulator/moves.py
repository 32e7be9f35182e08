"""What callers do. Each move is a request through the public API, and holds its answer to the ledger."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio

from onceward.runtime.errors import OwnershipLost
from onceward.runtime.handles import StepHandle
from onceward.runtime.session import Session
from onceward.runtime.views import TurnResult, View
from onceward.testing.story import Story
from onceward_eventlog import events as e
from onceward_eventlog.values import Mode

if TYPE_CHECKING:
    from onceward.testing.simulator.process import Process

_PATIENCE_SECONDS = 3


class Caller:
    """One request to one session. Each public method is a move, and takes the words that follow its name."""

    def __init__(self, process: "Process", name: str) -> None:
        self._process, self._name, self._world = process, name, process.world

    @property
    def _session(self) -> Session:
        return self._process.session(self._name)

    def _told(self, holds: Callable[[Story], object], what: str, invariant: str = "told-the-truth") -> None:
        """Commit before telling: what a caller hears is in the ledger by then."""
        true = self._process.dead or any(map(holds, self._world.ledger.named(self._name)))
        self._world.ledger.require(true, invariant, f"{self._process.name} was told, falsely, {what}")

    def _result(self, result: TurnResult) -> None:
        if result.status == "waiting":
            asked = {(it.call_id, it.reason) for it in result.approvals}
            self._world.ledger.require(asked, "liveness", "a turn waits, and does not say for what")
            self._told(
                lambda story: asked <= {(it.id, it.gate) for it in story.calls.values()},
                "that calls await approval",
            )
        elif result.error != "the input was withdrawn":
            end = (result.turn, result.status, result.text, result.usage)
            self._told(
                lambda story: end in [(it.turn, it.status, it.text, it.usage) for it in story.endings],
                f"that turn {result.turn} is {result.status}",
            )

    def _input(self, word: str) -> tuple[str, str]:
        """A new prompt or command with its id, or the last one `again`."""
        sent = self._world.sent
        if word != "again" or not sent:
            input_id = f"input-{len(sent) + 1}"
            sent.append((word if word.startswith("/") else f"This is {input_id}.", input_id))
        return sent[-1]

    # The inbox and the turn

    async def run(self, word: str = "") -> None:
        text, input_id = self._input(word)
        self._process.unholds.add(self._name)
        self._result(await self._session.run(text, id=input_id))

    async def send(self, word: str = "") -> None:
        text, input_id = self._input(word)
        mode: Mode = "steer" if word == "steer" else "queue"
        seq = (await self._session.send(text, id=input_id, mode=mode, start=word != "only")).seq
        self._told(
            lambda story: (
                input_id in story.inputs and story.events[seq - 1 : seq] == [story.inputs[input_id]]
            ),
            f"that {input_id} is event {seq}",
        )

    async def withdraw(self) -> None:
        input_id = self._input("again")[1]
        if await self._session.withdraw(input_id):
            self._told(lambda story: e.InputWithdrawn(input_id) in story.events, f"that {input_id} is gone")

    async def resume(self, word: str = "") -> None:
        if word == "queued":
            self._process.unholds.add(self._name)
        self._result(await self._session.resume(queued=word == "queued"))

    async def takeover(self) -> None:
        self._process.takeovers[self._name] += 1
        self._process.unholds.add(self._name)
        self._result(await self._session.resume(take_over=True, queued=True))

    async def glance(self) -> None:
        """Resume, and stop waiting."""
        with anyio.move_on_after(self._process.tick_seconds):
            await self.resume()

    async def stop(self) -> None:
        if await self._session.stop():
            self._told(lambda story: e.TurnStopRequested() in story.events, "that a stop is recorded")

    async def compact(self) -> None:
        self._result(await self._session.compact())

    async def undo(self) -> None:
        try:
            turn = (await self._session.undo()).turn
        except Exception as error:
            if "the undo did not finish" not in str(error):
                raise
        else:
            self._told(
                lambda story: any(
                    isinstance(it, e.WorkspaceUndone) and it.turn == turn for it in story.events
                ),
                f"that turn {turn} is undone",
            )

    # What a person sees, and answers

    async def view(self) -> View:
        view = await self._session.view()
        if cursor := view.cursor:
            tokens, queued = view.usage.total_tokens, [item.id for item in view.inbox]
            self._told(
                lambda story: _queued(story, cursor) == queued, f"that {queued} is queued", "input-once"
            )
            self._told(
                lambda story: (
                    story.tokens[cursor : cursor + 1] == [tokens] and _worked(story, cursor) == view.seconds
                ),
                f"that {tokens} tokens and {view.seconds} s are spent",
                "spend",
            )
        return view

    async def approve(self, word: str = "") -> None:
        """Then resume, unless `only`."""
        for approval in (await self.view()).approvals[-1:]:
            self._stands(
                approval.call_id, await self._session.approve(approval.call_id, always=word == "always")
            )
            if word != "only":
                await self.resume()

    async def decline(self, word: str = "") -> None:
        for approval in (await self.view()).approvals[:1]:
            self._stands(approval.call_id, await self._session.decline(approval.call_id, feedback=word))
            await self.resume()

    def _stands(self, call_id: str, answer: str) -> None:
        def holds(story: Story) -> bool:
            call = story.calls.get(call_id)
            return call is not None and answer == (
                "approved" if call.approved else "declined" if call.outcome == "declined" else "withdrawn"
            )

        if answer != "withdrawn":  # which a stop makes true only at the seal
            self._told(holds, f"that {call_id} is {answer}")

    async def resolve(self) -> None:
        for unknown in (await self.view()).unknown[:1]:
            call_id = unknown.call_id
            await self._session.resolve(call_id, "error", "A person looked.")
            self._told(
                lambda story, call_id=call_id: call_id in story.calls and story.calls[call_id].resolved,  # type: ignore[misc]
                f"that {call_id} is resolved",
            )

    async def exclude(self) -> None:
        view = await self.view()
        items: list[int | str] = [*(it.seq for it in view.messages), *(it.call_id for it in view.calls)]
        if items:
            await self._session.exclude(self._world.order.choice(items))

    # Whole sessions

    async def fork(self, step: str = "") -> None:
        child = (await self._session.fork(self._other(), step=int(step) if step else None)).name
        copies = (story for story in self._world.ledger.named(child) if story.events)
        self._world.ledger.require(
            any(map(_forked_at_rest, copies)), "faithful-copy", "a fork kept its parent's pending work"
        )

    async def copy(self) -> None:
        """Export, then import under the other name."""
        file = self._world.disk.path.with_name(f"{self._process.random_hex(8)}.jsonl")
        await self._session.export(file)
        await self._process.coordinator.import_session(file, name=self._other())

    async def delete(self) -> None:
        self._world.audit.deleting.add(self._name)
        await self._session.delete()
        self._told(lambda story: story.deleted, "that the session is deleted", "deleted")

    def _other(self) -> str:
        return "other" if self._name == "main" else "main"

    # The three operations, as an outside engine delivers them: late, twice, and to any process

    async def model(self, word: str = "") -> StepHandle | None:
        handles = self._world.handles.setdefault(self._name, [])
        self._process.takeovers[self._name] += 1
        handle = await self._session.run_model_call(handles[-1].step if word == "again" and handles else None)
        if handle:
            handles.append(handle := StepHandle.from_dict(handle.to_dict()))
        return handle

    async def call(self, word: str = "") -> None:
        """Deliver each call of the latest handle, or of an `old` one, the last call first."""
        if handle := self._handle(word):
            await self._calls(handle)

    async def seal(self, word: str = "") -> None:
        if (handle := self._handle(word)) and (result := (await self._session.seal_step(handle)).result):
            self._result(result)

    async def drive(self) -> None:
        """A whole turn, with every call delivered twice."""
        while handle := await self.model():
            self._process.handed.add((handle.key, handle.token))
            await self._calls(handle)
            await self._calls(handle)
            if result := (await self._session.seal_step(handle)).result:
                return self._result(result)

    def _handle(self, word: str) -> StepHandle | None:
        handles = self._world.handles.get(self._name, [])[-2 if word == "old" else -1 :]
        if not handles:
            return None
        self._process.handed.add((handles[0].key, handles[0].token))
        return handles[0]

    async def _calls(self, handle: StepHandle) -> None:
        async def deliver(at: int) -> None:
            call_id = handle.calls[at].call_id
            if outcome := await self._session.run_tool_call(handle.calls[at]):
                self._told(
                    lambda story: any(
                        (getattr(it, "call", None), getattr(it, "outcome", None)) == (call_id, outcome)
                        for it in story.events
                    ),
                    f"that {call_id} is {outcome}",
                )

        try:
            async with anyio.create_task_group() as tasks:
                for at in reversed(range(len(handle.calls))):
                    tasks.start_soon(deliver, at)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    # Once the faults have stopped

    async def finish(self) -> None:
        """Do what the session waits for, until it has nothing left to do."""
        while (view := await self.view()).status != "idle" or view.inbox:
            for approval in view.approvals:
                await self._session.approve(approval.call_id)
            if self._name not in self._world.handles:
                await self.resume("queued")
                continue
            # An outside engine that walks away leaves a living owner, whom a plain resume would follow.
            with anyio.move_on_after(_PATIENCE_SECONDS), suppress(OwnershipLost):
                await self.takeover()

    async def prove(self) -> None:
        """The session takes the next message."""
        result = await self._session.run(self._input("")[0])
        fine = result.status in ("completed", "over_budget")
        self._world.ledger.require(fine, "liveness", f"the next prompt is {result.status}: {result.error}")
        await self.view()


def _queued(story: Story, seq: int) -> list[str]:
    events = story.events[:seq]
    taken = {it.id for it in events if isinstance(it, e.InputDelivered | e.InputWithdrawn)}
    return [it.id for it in events if isinstance(it, e.InputAdmitted) and it.id not in taken]


def _worked(story: Story, seq: int) -> float:
    return max(getattr(event, "worked_ms", 0) for event in story.events[:seq]) / 1000


def _forked_at_rest(story: Story) -> bool:
    cut = max((at for at, it in enumerate(story.events) if isinstance(it, e.SessionForked)), default=-1) + 1
    while cut < len(story.events) and isinstance(story.events[cut], e.InputWithdrawn | e.TurnEnded):
        cut += 1
    turns = sum(isinstance(it, e.TurnStarted) - isinstance(it, e.TurnEnded) for it in story.events[:cut])
    return not turns and not _queued(story, cut)
