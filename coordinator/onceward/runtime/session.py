"""A session's API. A handle is cheap, and holds nothing but its name, agent and deps."""

import os
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Literal

import anyio

from onceward.core import controls
from onceward.core.draft import ASK, Draft
from onceward.core.loop import Wish
from onceward.core.state import State, summarise
from onceward.runtime import content, copies, views, workspace
from onceward.runtime.change import Change
from onceward.runtime.errors import AgentRequired, CoordinatorClosed, LimitExceeded, NotFound, SessionBusy
from onceward.runtime.feed import Feed
from onceward.runtime.handles import Operations
from onceward.runtime.model_job import ModelJob
from onceward.runtime.views import CallResult, Receipt, TurnResult, Undone, View
from onceward_eventlog import events as e
from onceward_eventlog.reader import Reader
from onceward_eventlog.values import FileChange, InputKind, Mode, Usage
from onceward_tools import Image, render

_STOP_WAIT_SECONDS = 2.0


class Session(Operations):
    # Driving

    async def send(
        self,
        text: str,
        *,
        id: str | None = None,
        mode: Mode = "queue",
        images: Sequence[Image] = (),
        start: bool = True,
    ) -> Receipt:
        """Put an input on disk. The same `id` gives the first receipt, for ever.

        `steer` enters the open turn at its next step, and `queue` starts the next turn. If no turn is open,
        one starts in the background, unless `start` is false or there is no agent here.
        """
        item, change = self._input(text, id, mode, images)
        if start and self._agent:
            change.wish = lambda state, seq: None if _has_run(state, item.id, seq) else Wish()
        await self._submit(change)
        return Receipt(self.name, item.id, change.value)

    async def run(
        self, text: str, *, id: str | None = None, mode: Mode = "queue", images: Sequence[Image] = ()
    ) -> TurnResult:
        """Send, then wait for the input's turn to end or wait. An unfinished turn is resumed first."""
        return await self._run(*self._input(text, id, mode, images))

    async def resume(self, *, take_over: bool = False, queued: bool = False) -> TurnResult:
        """Drive the open turn, or join whoever drives it, until it ends or waits.

        With no open turn this starts the next input, or else returns the last turn's result. Input that a
        stop left in the inbox starts only with `queued`. `take_over` ousts an owner that is still alive.
        """
        self._refuse_from_inside()
        first_seen: list[str | None] = []

        def target(draft: Draft) -> int:
            state = draft.state
            first_seen.append(state.step.owner if state.step and take_over else None)
            return state.turns + bool(state.turn is None and state.inbox and (queued or not state.held))

        change = Change(
            target,
            # Only the owner seen first is ousted: a takeover that read before another's claim must lose.
            wish=lambda state, turn: Wish(True, first_seen[0], queued),
            until=_has_ended,
            caller=self._caller(),
        )
        await self._submit(change)
        if not change.value:
            raise NotFound(f"session {self.name!r} has no turn to resume")
        if _has_ended(change.state, change.value):
            return await self._turn_result(change.state, change.value)
        return await self._at_rest(change.state)

    async def compact(self) -> TurnResult:
        """Summarise the history so far, as a turn of its own."""
        await self._existing()
        return await self._run(*self._input("compact", None, "queue", (), "compact"))

    def _input(
        self, text: str, input_id: str | None, mode: Mode, images: Sequence[Image], kind: InputKind = "prompt"
    ) -> tuple[e.InputAdmitted, Change]:
        if mode not in ("queue", "steer"):
            raise ValueError(f"mode must be 'queue' or 'steer', not {mode!r}")
        if len(images) > content.MAX_IMAGES:
            raise LimitExceeded(f"a prompt has {len(images):,} images, and the limit is {content.MAX_IMAGES}")
        random_hex = self._engine.host.random_hex
        input_id = (
            random_hex(16)
            if input_id is None
            else content.checked_text(input_id, "id", content.MAX_NAME_CHARS)
        )
        blobs: dict[str, bytes] = {}
        text = content.checked_text(text, "a prompt", blank=bool(images))
        item = e.InputAdmitted(input_id, text, mode, kind, content.store_images(images, blobs))
        decide = partial(controls.send, item=item, blobs=blobs, new_key=random_hex(32))
        return item, Change(decide, caller=self._caller(), input_id=item.id)

    async def _run(self, item: e.InputAdmitted, change: Change) -> TurnResult:
        self._refuse_from_inside()
        self._need_agent()
        wish = Wish(resumes=True, unholds=True)
        change.wish = lambda state, seq: None if _has_run(state, item.id, seq) else wish
        change.until = lambda state, seq: _has_run(state, item.id, seq)
        state = (await self._submit(change)).state
        if not _has_run(state, item.id, change.value):
            return await self._at_rest(state)
        if state.last and item.id in state.last.inputs:
            return await self._turn_result(state, state.last.turn)
        if delivered := await self._find(e.InputDelivered(item.id)):
            return await self._turn_result(state, delivered[1])
        return TurnResult(self.name, state.turns, "interrupted", "", Usage(), error="the input was withdrawn")

    async def _at_rest(self, state: State) -> TurnResult:
        """The loop stopped short of the turn that the caller waits for."""
        if state.step and state.step.parked:
            return self._waiting(state)
        if self._engine.closing:
            raise CoordinatorClosed(f"the coordinator closed; resume session {self.name!r} from another")
        if not state.held:
            self._need_agent()
        return await self._turn_result(state, state.turns)

    # Controlling, from any process

    async def stop(self) -> bool:
        """Stop the open turn, and wait a moment for it to end. Return whether there was one."""
        turn = await self._decide(controls.stop)
        if turn is not None:
            with anyio.move_on_after(_STOP_WAIT_SECONDS):  # its owner may be suspended
                await self._submit(
                    Change(
                        wish=lambda state, _: None if _has_ended(state, turn) else Wish(),
                        until=lambda state, _: _has_ended(state, turn),
                        caller=self._caller(),
                    )
                )
        return turn is not None

    async def withdraw(self, id: str) -> bool:
        """Take an input out of the inbox. Return whether it was still there."""
        return await self._decide(partial(controls.withdraw, input_id=id))

    async def approve(
        self, call_id: str, *, always: bool = False
    ) -> Literal["approved", "declined", "withdrawn"]:
        """Let a call run, and with `always` its tool from now on. Return the answer that stands."""
        return await self._answer(e.ApprovalDecided(call_id, True, bool(always)))

    async def decline(
        self, call_id: str, *, feedback: str | None = None
    ) -> Literal["approved", "declined", "withdrawn"]:
        """Refuse a call. With `feedback` the model is told and goes on; without, the turn ends."""
        feedback = content.checked_text(feedback or "", "feedback", blank=True).strip()
        return await self._answer(e.ApprovalDecided(call_id, False, feedback=feedback or None))

    async def _answer(self, decision: e.ApprovalDecided) -> Literal["approved", "declined", "withdrawn"]:
        content.checked_text(decision.call, "call_id", content.MAX_NAME_CHARS)
        change = await self._submit(Change(partial(controls.decide, decision=decision)))
        if not change.value:
            found = await self._find(decision)
            if found is None:
                if await self._find(e.ApprovalRequested(decision.call)):
                    return "withdrawn"
                raise NotFound(f"no call {decision.call!r} of session {self.name!r} has asked for approval")
            decision = found[0]
        return "approved" if decision.approved else "declined"

    async def resolve(
        self,
        call_id: str,
        outcome: Literal["ok", "error", "cancelled", "interrupted"] = "ok",
        result: object = None,
    ) -> CallResult:
        """Say what became of a call of unknown outcome; `cancelled` is "it never ran". Return what stands."""
        if outcome not in ("ok", "error", "cancelled", "interrupted"):
            raise ValueError(f"outcome must be ok, error, cancelled or interrupted, not {outcome!r}")
        shown = self._agent.shown_result_chars if self._agent else content.SHOWN_RESULT_CHARS
        packed = content.pack(outcome, render(result), shown)
        await self._decide(partial(controls.resolve, call_id=call_id, result=packed))
        if not isinstance(await self._outcome(call_id), e.ToolResolved):
            raise NotFound(f"session {self.name!r} has no call {call_id!r} of unknown outcome")
        return await self.result(call_id)

    async def exclude(self, item: int | str) -> None:
        """Hide a message, by its `seq`, or a result, by its call id, from the model. The log keeps it."""
        if not await self._decide(partial(controls.exclude, item=item)):
            raise NotFound(f"the history of session {self.name!r} has no item {item!r}")

    # Reading

    async def view(self, *, limit: int = 200) -> View:
        """What a UI draws, with the last `limit` or so items of the live history."""
        live = self._engine.live(self.name)
        state = (await live.submit(Change())).state
        alive = self._engine.liveness(self.name)
        job = live.crew.jobs.get(ASK)
        current = isinstance(job, ModelJob) and live.state is state and not job.why
        streaming = content.clean("".join(job.pieces)) if isinstance(job, ModelJob) and current else ""
        return views.view(
            self.name, state, views.status_of(summarise(state), alive), alive, streaming, max(limit, 1)
        )

    def events(self, *, after: int = 0, follow: bool = True) -> Feed:
        """Stored events past the `seq` given, then new ones as they come, with live-only ones among them."""
        self._engine.require_open()
        return Feed(self._engine, self.name, after, follow)

    async def result(self, call_id: str) -> CallResult:
        """The whole of what a call gave."""
        self._engine.require_open()
        event = await self._outcome(call_id)
        if event is None:
            raise NotFound(f"session {self.name!r} has no finished call {call_id!r}")
        read = self._engine.storage.read
        text = (await read(Reader.blob, self.name, event.blob)).decode() if event.blob else event.text
        images = [Image(await read(Reader.blob, self.name, it.digest), it.media_type) for it in event.images]
        return CallResult(call_id, event.outcome, text, tuple(images))

    # The workspace

    async def changes(self, *, turn: int | None = None, step: int | None = None) -> list[FileChange]:
        """The file changes of a turn or a step, in order. By default, of the last turn that made any."""
        return await workspace.changes(self._engine, self.name, await self._existing(), turn, step)

    async def diff(self, *, turn: int | None = None, step: int | None = None) -> str:
        """The same as a unified diff."""
        state = await self._existing()
        changed = await workspace.changes(self._engine, self.name, state, turn, step)
        return await workspace.diff(self._engine, state, changed)

    async def undo(self) -> Undone:
        """Revert the last turn that changed files and is not yet undone, or finish an undo that crashed."""
        if self._need_agent().agent.workspace is None:
            raise AgentRequired("undo needs an Agent with a workspace")
        state = await self._existing()
        if state.turn and state.turn.kind == "undo":
            result = await self.resume()
        elif state.turn or state.inbox:
            raise SessionBusy(
                f"session {self.name!r} has an open turn or queued input; finish or withdraw it first"
            )
        else:
            turn = await workspace.undoable(self._engine, self.name)
            result = await self._run(*self._input(str(turn), f"undo-{state.seq}", "queue", (), "undo"))
        return await workspace.undone(self._engine, self.name, result)

    # Whole sessions

    async def fork(self, name: str | None = None, *, step: int | None = None) -> "Session":
        """A new session with the history up to a sealed `step`, by default the last. It runs nothing."""
        name = f"{self.name[:150]}-{self._engine.host.random_hex(6)}" if name is None else name
        child = Session(self._engine, name, self._agent, self._deps)
        await self._existing()
        await copies.fork(self._engine, self.name, child.name, step)
        return child

    async def export(self, path: str | os.PathLike[str]) -> None:
        """Write the session to a new JSON Lines file."""
        await self._existing()
        await copies.export(self._engine, self.name, path)

    async def delete(self) -> None:
        """Remove the session, its results and its snapshots, and give the space back to the disk."""
        self._engine.require_open()
        while not await copies.delete(self._engine, self.name):
            pass
        await self._state()


def _has_ended(state: State, turn: int) -> bool:
    return state.turns >= turn and (state.turn is None or state.turn.number > turn)


def _has_run(state: State, input_id: str, seq: int) -> bool:
    """For an input that was admitted at `seq`: whether its turn is over, or it was withdrawn."""
    if state.turn and input_id in state.turn.inputs:
        return False
    # Every waiter asks after every commit, so none may scan the inbox.
    at = bisect_left(state.inbox, seq, key=attrgetter("seq"))
    return at == len(state.inbox) or state.inbox[at].seq != seq
