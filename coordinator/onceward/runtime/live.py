"""One session in this process: decide, commit, then act.

Whoever has something to add (a caller's change, a job's fact) queues it. One task at a time, the pump,
takes all that is queued into one draft and commits it. Only the pump changes `state`, and only to what is
on disk. There is no standing task: the job that finishes pumps, then runs the next job itself.
"""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import anyio

from onceward.core import loop, steps
from onceward.core.draft import Draft, Rule, World
from onceward.core.loop import Wish
from onceward.core.operations import Operation
from onceward.core.state import Call, State, summarise
from onceward.runtime import journal, loading
from onceward.runtime.agent import Agent
from onceward.runtime.errors import CoordinatorClosed
from onceward.runtime.jobs import CallJob, Fact, Job, ModelJob, Why, job_for
from onceward.runtime.loading import Loaded
from onceward_eventlog.errors import LogError
from onceward_eventlog.events import LiveEvent
from onceward_eventlog.writer import Append, Refused

if TYPE_CHECKING:
    from onceward.runtime.engine import Engine

STOP_GRACE_SECONDS = 0.05
_RETRY_WRITE_SECONDS = 1.0
_GO_ON = Wish(resumes=True)


class Change:
    """A caller's request. Answered once its decision is on disk, and `until` holds or the loop rests."""

    def __init__(
        self,
        decide: Callable[[Draft], Any] | None = None,
        *,
        event_id: str | None = None,
        wish: Callable[[State, Any], Wish | None] | None = None,
        until: Callable[[State, Any], bool] | None = None,
        operation: tuple[Callable[[Draft, Operation], Operation], Operation] | None = None,
        agent: Agent | None = None,
        deps: object = None,
    ) -> None:
        self.decide, self.wish, self.until = decide, wish, until
        self.event_id = event_id  # if the log has it already, `value` is the `seq` of that event
        self.operation = operation
        self.agent, self.deps = agent, deps
        self.value: Any = None
        self.state = State()
        self.error: Exception | None = None
        self.answered = anyio.Event()


class Live:
    def __init__(self, engine: "Engine", name: str) -> None:
        self.engine, self.name = engine, name
        self.state, self.stream, self._checkpoint_seq = State(), 0, 0
        self.agent: Agent | None = None
        self.deps: object = None
        self.images: dict[str, bytes] = {}
        self.jobs: dict[str, Job] = {}  # until their facts are on disk
        self.token: int | None = None  # the built-in loop's: see `loop.drive`
        self.stranded = False  # a commit failed, and others do not know yet that we have let go

        self._changes: list[Change] = []
        self._waiters: list[Change] = []
        self._operations: list[Change] = []
        self._facts: list[tuple[Job | None, Fact | None]] = []
        self._ready: deque[Job] = deque()
        self._lingering: list[Job] = []  # given up on, yet still running
        self._rules: dict[tuple[str, str, str], Rule] = {}
        self._awaited: set[str] = set()  # other owners whose death would change a decision
        self._dirty = self._pumping = self._spare_runner = self._working = False
        self._stale = True
        self._hoped_seq = 0
        self._wake_at: float | None = None
        self._offset_ms = 0  # from the engine's clock to the session's working time

    # What callers and the engine do

    async def submit(self, change: Change) -> Change:
        """Cancelling the caller ends only its wait: the change still commits, and the turn goes on."""
        self._changes.append(change)
        self._stale = True
        self.poke()
        try:
            await change.answered.wait()
        finally:
            change.until = None
            if change in self._waiters:
                self._waiters.remove(change)
                if self.token == loop.FOLLOWING and not self._waiters:
                    self.token = None  # or we would take over later, with nobody asking
                    self.poke()
        if change.error:
            raise change.error
        return change

    def poke(self) -> None:
        self._dirty = True
        self.engine.activate(self)
        if not self._pumping:
            self._pumping = True
            self.engine.spawn(self._run, True)

    def tick(self, now: float, news: dict[int, int]) -> None:
        for job in self.jobs.values():
            if now >= job.deadline:
                self._interrupt(job, "timeout")
        if news.get(self.stream, 0) > self._hoped_seq:
            self._stale = True
            self.poke()
        elif (self._wake_at is not None and now >= self._wake_at) or not all(
            map(self.engine.alive, self._awaited)
        ):
            self._wake_at = None
            self.poke()

    def abort(self) -> None:
        """The grace period of a close is over."""
        for job in (*self.jobs.values(), *self._lingering):
            job.interrupt("close")

    def announce(self, event: LiveEvent) -> None:
        self.engine.feeds.announce(self.name, self.state, event)

    def take_arguments(self, call: Call) -> Any:
        """The checked arguments. A tool may change them, so each dispatch gets its own."""
        if call.attempt > 1:
            self._rules.pop((call.id, call.name, call.arguments), None)
        return self._rule(call).arguments

    @property
    def busy(self) -> bool:
        return bool(self._pumping or self.jobs or self._waiters or self._operations or self.token is not None)

    # Running jobs

    async def _run(self, pumping: bool) -> None:
        if not pumping:
            self._spare_runner = False
        while True:
            if pumping:
                await self._pump()
            while self._ready:
                job = self._ready.popleft()
                self._keep_a_spare()
                self._report(job, await job.perform())
            if self._pumping or not self._dirty:
                return
            pumping = self._pumping = True

    def _keep_a_spare(self) -> None:
        """If this task comes to wait, the spare takes up the rest. So jobs that never wait share a task."""
        if (self._ready or (self._dirty and not self._pumping)) and not self._spare_runner:
            self._spare_runner = True
            self.engine.spawn(self._run, False)

    def _report(self, job: Job, fact: Fact | None) -> None:
        if job in self._lingering:
            self._lingering.remove(job)
        self._facts.append((None if job.reported else job, fact))
        job.reported = self._dirty = True

    def _interrupt(self, job: Job, why: Why) -> None:
        if not job.why and not job.reported:
            job.interrupt(why)
            self.engine.spawn(self._give_up_on, job)

    async def _give_up_on(self, job: Job) -> None:
        await anyio.sleep(STOP_GRACE_SECONDS)
        if not job.reported and (fact := job.give_up()):
            self._report(job, fact)
            self._lingering.append(job)
            self.poke()

    # The pump

    async def _pump(self) -> None:
        try:
            while self._dirty:
                self._dirty = False
                changes, self._changes = self._changes, []
                try:
                    await self._round(changes)
                except Exception as error:
                    self._fail(error, changes)
                except BaseException:
                    self._fail(CoordinatorClosed("the event loop is shutting down"), changes)
                    raise
                if self._dirty:
                    self._keep_a_spare()
        finally:
            self._pumping = False
            if not (self.busy or self.stranded or self._lingering):
                self.engine.deactivate(self)

    async def _round(self, changes: list[Change]) -> None:
        facts = self._facts.copy()
        for change in changes:
            if (change.wish or change.operation) and change.agent and not (self.agent and self._working):
                self.agent, self.deps = change.agent, change.deps
                self._rules.clear()
        operations = self._operations + [change for change in changes if change.operation]
        while True:
            if self._stale:
                await self._catch_up()
            draft = Draft(self.state, self._world())
            token, progress = self._decide(draft, facts, changes, operations)
            if not draft.events:
                break
            refusal = await self._commit(draft)
            if refusal is None:
                break
            self._reconsider(refusal, changes)

        # From here on, all that the draft says is on disk.
        del self._facts[: len(facts)]
        for job, _ in facts:
            if job:
                del self.jobs[job.key]
        self.token, self.stranded = token, False
        self._wake_at = None if draft.wake_ms is None else (draft.wake_ms - self._offset_ms) / 1000
        self._act(draft)
        if changes or operations or self._waiters:
            self._answer(changes, operations, progress)
        self._working = bool(token or self._operations or self.jobs)

    def _decide(
        self,
        draft: Draft,
        facts: list[tuple[Job | None, Fact | None]],
        changes: list[Change],
        operations: list[Change],
    ) -> tuple[int | None, list[Operation]]:
        for job, fact in facts:
            if fact:
                fact(draft)
            if job:
                draft.done.add(job.key)
        if self.stranded:
            steps.give_up(draft)
        wish = None if self.token is None else _GO_ON
        for change in changes:
            if change.decide:
                change.value = change.decide(draft)
            if change.wish and (more := change.wish(draft.state, change.value)):
                wish = wish or more
                wish = Wish(
                    wish.resumes or more.resumes, wish.ousts or more.ousts, wish.unholds or more.unholds
                )
        progress = [
            change.operation[0](draft, change.operation[1]) for change in operations if change.operation
        ]
        token = loop.drive(draft, self.token or loop.FOLLOWING, wish) if wish else None
        if operations and draft.events:
            self._dirty = True  # what one did may let another go on
        return token, progress

    async def _commit(self, draft: Draft) -> Refused | None:
        before, after = self.state, draft.state
        summary = summarise(after)
        due = self.engine.host.checkpoint_due(after, self._checkpoint_seq)
        checkpoint = loading.save(after) if due else None
        changed = summary if summary != summarise(before) else None
        self._hoped_seq = after.seq
        answer = await self.engine.storage.append(
            Append(
                self.name,
                self.stream,
                before.seq,
                draft.events,
                draft.token,
                draft.blobs,
                changed,
                checkpoint,
            )
        )
        if isinstance(answer, Refused):
            return answer
        self.state, self.stream = after, answer.stream
        if checkpoint:
            self._checkpoint_seq = after.seq
        journal.committed(self.name, before.steps, draft.events)
        self.engine.feeds.wake(self.name)
        return None

    def _reconsider(self, refusal: Refused, changes: list[Change]) -> None:
        self._stale = True
        if refusal.reason == "duplicate":
            repeats = [change for change in changes if change.decide and change.event_id == refusal.event_id]
            if not repeats or not refusal.event_id:
                raise LogError(f"the log refused a second event with the id {refusal.event_id}")
            for change in repeats:
                change.decide, change.value = None, refusal.seq

    async def _catch_up(self) -> None:
        self._stale = False
        self._hoped_seq = self.state.seq
        known = Loaded(self.stream, self.state, self._checkpoint_seq) if self.stream else None
        loaded = await self.engine.storage.read(loading.load, self.name, known)
        if self.stream and loaded.stream != self.stream:  # it was deleted; its tokens mean nothing now
            self.token = None
        self.stream, self.state, self._checkpoint_seq = loaded.stream, loaded.state, loaded.checkpoint_seq
        self._hoped_seq = self.state.seq

    def _world(self) -> World:
        engine, clock_ms = self.engine, int(self.engine.now() * 1000)
        # While we do not work on the session its working time stands still.
        offset_ms = self.state.worked_ms - clock_ms
        self._offset_ms = max(self._offset_ms, offset_ms) if self._working else offset_ms
        self._awaited.clear()
        lingering = (
            tuple(job.call for job in self._lingering if isinstance(job, CallJob)) if self._lingering else ()
        )
        policy = self.agent.policy if self.agent else None
        worked_ms = clock_ms + self._offset_ms
        return World(
            engine.me, policy, self._rule, self._alive, self.jobs, lingering, worked_ms, engine.closing
        )

    def _alive(self, owner: str) -> bool:
        if alive := self.engine.alive(owner):
            self._awaited.add(owner)
        return alive

    def _rule(self, call: Call) -> Rule:
        key = (call.id, call.name, call.arguments)  # a refused draft may have used the id for another call
        rule = self._rules.get(key)
        if rule is None:
            rule = self._rules[key] = self.agent.rule(call) if self.agent else Rule()
        return rule

    def _act(self, draft: Draft) -> None:
        state = self.state
        for job in self.jobs.values():
            if state.turn and state.turn.stop:
                self._interrupt(job, "stop")
            elif isinstance(job, ModelJob) and (job.ask.token != state.token or self.engine.closing):
                self._interrupt(job, "lost")
        if not (state.step and state.step.calls):
            self._rules.clear()
        if self.agent:
            for key, work in draft.work.items():
                job = self.jobs[key] = job_for(self, self.agent, key, work)
                self._ready.append(job)

    def _answer(self, changes: list[Change], operations: list[Change], progress: list[Operation]) -> None:
        self._operations = []
        for change, operation in zip(operations, progress, strict=True):
            if operation.status != "working":
                change.value = operation
                self._finish(change)
            elif self.engine.closing and not self.jobs:
                self._finish(
                    change, CoordinatorClosed("the coordinator closed before the operation finished")
                )
            elif change.operation:
                change.operation = (change.operation[0], operation)
                self._operations.append(change)
        waiters, self._waiters = self._waiters + [change for change in changes if not change.operation], []
        for change in waiters:
            if change.until and self.token is not None and not change.until(self.state, change.value):
                self._waiters.append(change)
            else:
                self._finish(change)

    def _finish(self, change: Change, error: Exception | None = None) -> None:
        change.state, change.error = self.state, error
        change.answered.set()

    def _fail(self, error: Exception, changes: list[Change]) -> None:
        """Nobody knows what was stored. Start nothing, forget the cached state, and keep the facts."""
        journal.failed("a commit failed", error, self.name, self.state.steps)
        for change in (*changes, *self._waiters, *self._operations):
            self._finish(change, error)
        wrote = self._hoped_seq > self.state.seq
        if not isinstance(error, LogError):  # our own bug: these facts would only raise it again
            self._facts = [(job, None) for job, _ in self._facts]
        self._waiters, self._operations = [], []
        self.stranded = not self.engine.closing and (self.stranded or self._working or wrote)
        self.token, self._working, self._stale = None, False, True
        self.state, self.stream = State(), 0
        self._wake_at = self.engine.now() + _RETRY_WRITE_SECONDS
        if self.engine.closing:
            for job, _ in self._facts:
                if job:
                    del self.jobs[job.key]
            self._facts.clear()
