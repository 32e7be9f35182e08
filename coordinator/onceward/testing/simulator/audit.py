"""The invariants that need to know who did what, and when. `Story` and `Ledger` hold the others."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import TYPE_CHECKING, Any

from onceward.core.fold import fold
from onceward.core.state import State
from onceward.models.protocol import Request
from onceward.runtime.errors import AgentRequired, CoordinatorClosed, NotFound, OwnershipLost, SessionBusy
from onceward.testing.disk import Commit, is_simulated
from onceward.testing.simulator.cast import ANSWER, RETRY
from onceward.testing.story import CallStory, Story
from onceward_eventlog import events as e
from onceward_eventlog.errors import SessionExists
from onceward_eventlog.writer import Append, Stored
from onceward_tools import Tool, ToolContext

if TYPE_CHECKING:
    from onceward.testing.simulator.process import Process
    from onceward.testing.simulator.world import World

_ANSWERS = (e.ModelReplied, e.ModelFailed, e.HistoryCompacted)
_NEED_THE_TOKEN = (
    *_ANSWERS,
    *(e.ToolCalled, e.CommandCalled, e.ApprovalRequested, e.ToolAdmitted),
    *(e.OutputRejected, e.WorkspaceCaptured, e.StepReleased, e.StepEnded),
)
_REFUSALS = (NotFound, SessionBusy, SessionExists, OwnershipLost, AgentRequired)
_ROUNDING_MS = 100


class Audit:
    def __init__(self, world: "World") -> None:
        self._world, self._ledger = world, world.ledger
        self._require = world.ledger.require
        self._running: list[tuple[Process, Story, CallStory, Tool[Any, Any] | None]] = []
        self._returned: list[tuple[Process, Story, CallStory]] = []
        self.deleting: set[str] = set()

    # Commits

    def committed(self, process: "Process", commit: Commit) -> None:
        for append, answer in commit:
            if not isinstance(answer, Stored):
                self._world.reached[f"refused {answer.reason}"] += 1
                continue
            story = self._ledger.story(append.session, answer.stream)
            self._require(not story.deleted, "deleted", "an event was added to a deleted session")
            if not story.events and any(isinstance(event, e.SessionForked) for event in append.events):
                self._copied(story, append)
                continue
            if append.checkpoint:
                self._world.reached["checkpoint"] += 1
            for event in append.events:
                self._judge(process, story, event)
                story.add(event)
                self._world.reached[f"event {event.type}"] += 1
                if detail := getattr(event, "outcome", None) or getattr(event, "status", None):
                    self._world.reached[f"event {event.type} {detail}"] += 1
            process.seen[story] = len(story.events)
            awake_ms = self._world.now * 1000 + _ROUNDING_MS
            self._require(story.worked_ms <= awake_ms, "spend", "time asleep was charged as work")

    def _copied(self, story: Story, append: Append) -> None:
        cut, forked = [it for it in enumerate(append.events) if isinstance(it[1], e.SessionForked)][-1]
        assert isinstance(forked, e.SessionForked)
        parents = [it for it in self._ledger.named(forked.parent) if it is not story]
        same = any(parent.events[:cut] == list(append.events[:cut]) for parent in parents)
        self._require(same, "faithful-copy", f"{story.name} does not begin as {forked.parent} did")
        fresh = all(forked.key != other.key for other in self._ledger.stories.values())
        self._require(fresh, "faithful-copy", f"{story.name} has no key of its own")
        for event in append.events:
            story.add(event)
        self._require(not story.owned, "faithful-copy", f"{story.name} was copied with an owner")
        self._world.reached[f"event {forked.type}"] += 1

    def _judge(self, process: "Process", story: Story, event: e.Event) -> None:
        require, claim = self._require, story.claim
        if isinstance(event, _NEED_THE_TOKEN) and claim:
            handed = (story.key, claim.token) in process.handed and not isinstance(event, _ANSWERS)
            stale = f"{process.name} wrote {event.type} under a stale token"
            require(claim.owner == process.me or handed, "fence", stale)
            if isinstance(event, e.ModelReplied) and event.finish != "stopped":
                require(event.finish_detail == str(claim.token), "fence", stale)
        match event:
            case e.StepClaimed():
                self._claimed(process, story, event)
            case e.TurnStarted() if story.held:
                require(story.name in process.unholds, "stop", "input that a stop held started unasked")
            case e.ToolFailed():
                call = story.calls[event.call]
                require(call.failures + 1 < RETRY.attempts, "retries", f"{call} is retried too often")
            case e.ToolSettled(outcome="ok") | e.ToolResolved(outcome="ok", late=True):
                call = story.calls[event.call]
                done = call.name == "workspace.undo" or any(it.id == call.id for it in self._world.done)
                require(done, "true-outcome", f"{call} is ok, but had no effect")
            case e.ToolSettled(outcome="interrupted"):
                call = story.calls[event.call]
                require(story.stop or call.name == "hang", "hand-off", f"{call} is interrupted, with no stop")
                running = any(it[2] is call and it[0] is process for it in self._running)
                require(not running, "true-outcome", f"{call} is interrupted, but still runs")
            case e.StepEnded():
                self._sealed(story, event)
            case e.TurnEnded(status="completed") if self._world.setup.output == "int":
                unchecked = story.kind == "prompt" and event.text != ANSWER
                require(not unchecked, "output", f"a turn completed with {event.text!r}")
            case e.WorkspaceUndone():
                self._undone(story, event)

    def _claimed(self, process: "Process", story: Story, event: e.StepClaimed) -> None:
        if old := story.claim:
            saw = old.owner == process.me or process.seen.get(story, 0) >= old.token
            self._require(saw, "compare-and-set", f"{process.name} displaced a claim that it never saw")
            self._require(event.token > old.token, "compare-and-set", f"token {event.token} is not new")
            if story.owned and old.owner != process.me and self._world.seems_alive(old.owner):
                process.takeovers[story.name] -= 1
                asked = process.takeovers[story.name] >= 0
                self._require(asked, "no-unasked-takeover", f"{process.name} ousted a living owner")
                self._world.reached["fault takeover"] += 1
        process.claimed[story.name] = (story, event.token)

    def _sealed(self, story: Story, event: e.StepEnded) -> None:
        if any(isinstance(it, e.WorkspaceCaptured) and it.skipped for it in story.events):
            return
        changed = {change.path for change in event.changes}
        for call in story.calls.values():
            edited = call.step == event.step and call.outcome == "ok" and not call.resolved
            if edited and call.id in self._world.folders[story.key]:
                self._require(call.id in changed, "workspace", f"the step's changes leave out {call}")

    def _undone(self, story: Story, event: e.WorkspaceUndone) -> None:
        turn, changed = 0, set[str]()
        for earlier in story.events:
            if isinstance(earlier, e.TurnStarted):
                turn = earlier.turn
            elif isinstance(earlier, e.StepEnded) and turn == event.turn:
                changed |= {change.path for change in earlier.changes}
            elif isinstance(earlier, e.WorkspaceUndone):
                self._require(earlier.turn != event.turn, "workspace", f"turn {event.turn} is undone twice")
        whole = set(event.restored) == changed and not changed & self._world.folders[story.key]
        self._require(whole, "workspace", f"the undo of turn {event.turn} did not revert just its changes")

    def after_upkeep(self) -> None:
        """A delete writes on a connection of its own."""
        disk = self._world.disk
        streams = {stream for (stream,) in disk.reader.query("SELECT id FROM sessions")}
        for stream, story in self._ledger.stories.items():
            if stream not in streams and not story.deleted and story.name in self.deleting:
                story.deleted = True
                disk.sync()
                self._world.reached["deleted"] += 1

    # Effects and requests

    @contextmanager
    def running(
        self, process: "Process", ctx: ToolContext[Any], tool: Tool[Any, Any] | None
    ) -> Iterator[tuple[Story, CallStory]]:
        idempotent, gated = bool(tool and tool.idempotent), bool(tool and tool.needs_approval({}))
        call = self._ledger.dispatch(process.me, ctx, idempotent=idempotent, gated=gated)
        self._ledger.check()
        story = next(it for it in self._ledger.stories.values() if it.calls.get(call.id) is call)
        beside = [it for it in self._running if it[0] is process and it[1] is story]
        for _, _, other, its_tool in beside:
            self._require(other is not call, "retries", f"{call} runs again while it still runs")
            serial = tool and its_tool and None not in (tool.resource({}), its_tool.resource({}))
            self._require(not serial, "serial", f"{call} overlaps {other}")
        crowd = sum(not other.outcome for _, _, other, _ in beside)
        self._require(crowd < self._world.setup.concurrent, "serial", f"{call} is one call too many")
        self._running.append(entry := (process, story, call, tool))
        try:
            yield story, call
            if not idempotent and not process.closing.is_set():
                self._returned.append((process, story, call))
        finally:
            self._running.remove(entry)

    @property
    def tools_are_running(self) -> bool:
        return bool(self._running)

    def asked(self, process: "Process", session: str, request: Request) -> str:
        """Judge a model request. Return a stamp for its reply: the token that it was asked under."""
        self._ledger.judge(request)
        story, token = process.claimed[session]
        if request.purpose == "summary":
            return str(token)
        require, messages = self._require, request.messages
        texts = [message.text for message in messages]
        summary = texts[0] if messages and messages[0].mark == "summary" else None
        for seq, prompt in story.prompts.items():
            least = seq < token and summary is None and not story.excluded
            require(least <= texts.count(prompt) <= 1, "input-once", f"the model does not see {prompt} once")
        for message in messages:
            if story.excluded.get(message.seq, token) < token:
                require(message.mark == "excluded", "excluded", f"the model sees item {message.seq}")
        told = {message.call_id for message in messages}
        for call in story.calls.values():
            if call.unknown and not (call.command or story.excluded) and story.claim:
                shown = call.id in told or f"{call.name}(" in (summary or "") or story.claim.token != token
                require(shown, "unknown-is-told", f"the model is not told that {call} is unknown")
        return str(token)

    def answered(self, process: "Process", request: asyncio.Task[Any]) -> None:
        _, move = process.requests.pop(request)
        error = None if request.cancelled() else request.exception()
        if error is None or process.dead or isinstance(error, _REFUSALS):
            return
        closed = isinstance(error, CoordinatorClosed) and process.closing.is_set()
        expected = closed or (is_simulated(error) and process.faulted)
        self._require(expected, "no-surprise", f"`{move}` raised {error!r}")

    # State

    def check_cache(self, process: "Process") -> None:
        for name, (stream, state) in process.cached().items():
            replayed = reduce(fold, self._ledger.stories[stream].events[: state.seq], State())
            self._require(
                state == replayed, "cache", f"{process.name} holds a state of {name} unlike a replay"
            )

    def check_results_are_recorded(self) -> None:
        for process, story, call in self._returned:
            lost = call.unknown and not (story.deleted or process.dead or process.closing.is_set())
            self._require(not lost, "result-recorded", f"{call} returned, but stays unknown")
