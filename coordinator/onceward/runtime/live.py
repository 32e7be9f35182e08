"""One session in this process: decide, commit, then act.

Callers queue changes, and jobs queue facts. A round takes all that is queued into one draft and commits it.
Only a round changes `state`, and only to what is on disk.
"""

from typing import TYPE_CHECKING, Any

from onceward.core import loop, steps
from onceward.core.draft import Ask, Capture, Draft, Rule, Work, World
from onceward.core.loop import Wish
from onceward.core.operations import Operation
from onceward.core.state import Call, State, summarise
from onceward.runtime import journal, loading
from onceward.runtime.call_job import CallJob
from onceward.runtime.change import Caller, Change, OperationChange
from onceward.runtime.crew import Crew, Report
from onceward.runtime.errors import CoordinatorClosed
from onceward.runtime.job import Job
from onceward.runtime.loading import Loaded
from onceward.runtime.model_job import ModelJob
from onceward.runtime.workspace import CaptureJob
from onceward_eventlog.errors import LogError
from onceward_eventlog.events import InputAdmitted, LiveEvent
from onceward_eventlog.writer import Append, Refused

if TYPE_CHECKING:
    from onceward.runtime.engine import Engine

_RETRY_WRITE_SECONDS = 1.0
_REPLAYED_AT_ONCE = 2000
_GO_ON = Wish(resumes=True)


class Live:
    def __init__(self, engine: "Engine", name: str) -> None:
        self.engine, self.name = engine, name
        self.state, self.stream, self._checkpoint_seq = State(), 0, 0
        self.crew = Crew(engine, self._round, self._rest)
        self.senders = engine.senders.pop(name, {})  # of the inputs that have yet to finish, by id
        self.images: dict[str, bytes] = {}
        self.stranded = False  # a commit failed, and others do not know yet that we have let go

        self._summary = summarise(self.state)  # as the log has it
        self._token: int | None = None  # what `loop.drive` last returned
        self._caller: Caller | None = None  # of the turn that we drive
        self._driver: Caller | None = None  # who set us going; stands in for senders that we do not know
        self._changes: list[Change] = []
        self._waiters: list[Change] = []
        self._operations: list[OperationChange] = []
        self._rules: dict[tuple[str, str, str], Rule] = {}
        self._awaited: set[str] = set()  # other owners whose death would change a decision
        self._stale = True  # the log may hold more than `state`
        self._hoped_seq = 0  # where the log will stand if the commit under way is stored
        self._working = False  # the session's working time is running
        self._offset_ms = 0  # from the engine's clock to that time
        self._wake_at: float | None = None

    # What callers, jobs and the engine do

    async def submit(self, change: Change) -> Change:
        """Cancelling the caller ends only its wait: the change still commits, and the turn goes on."""
        self._changes.append(change)
        self._stale = True
        self.engine.activate(self)
        self.crew.poke(change.caller)
        try:
            await change.answered.wait()
        finally:
            change.until = None
            if change in self._waiters:
                self._waiters.remove(change)
                self.crew.poke()
        if change.error:
            raise change.error
        return change

    def tick(self, now: float, news: dict[str | None, int]) -> None:
        for job in self.crew.jobs.values():
            if now >= job.deadline:
                self.crew.interrupt(job, "timeout")
        if news.get(self.name, 0) > self._hoped_seq or None in news:  # a deleted session may be this one
            self._stale = True
            self.crew.poke()
        elif (self._wake_at is not None and now >= self._wake_at) or not all(
            map(self.engine.alive, self._awaited)
        ):
            self._wake_at = None
            self.crew.poke()

    def announce(self, event: LiveEvent) -> None:
        self.engine.feeds.announce(self.name, self.state, event)

    def take_arguments(self, call: Call) -> Any:
        """The checked arguments. A tool may change them, so each dispatch gets its own."""
        if call.attempt > 1:
            self._rules.pop((call.id, call.name, call.arguments), None)
        return self._rule(call).arguments

    def dismiss(self) -> None:
        """The coordinator's tasks have ended, so nobody is left to answer."""
        for change in (*self._changes, *self._waiters, *self._operations):
            change.answer(self.state, CoordinatorClosed("the coordinator is closed"))

    def _rest(self) -> None:
        if self._token is None and not (self._waiters or self._operations or self.stranded):
            self.engine.deactivate(self)

    # A round

    async def _round(self) -> None:
        changes, self._changes = self._changes, []
        reports = self.crew.reports.copy()
        try:
            self._receive(changes)
            operations = self._operations
            while True:
                if self._stale:
                    await self._catch_up()
                draft = Draft(self.state, self._world())
                self._record(draft, reports)
                wish = self._apply(draft, changes)
                progress = [change.advance(draft, change.operation) for change in operations]
                token = loop.drive(draft, self._token or loop.FOLLOWING, wish) if wish else None
                if not draft.events or not (refusal := await self._commit(draft)):
                    break
                self._reconsider(refusal, changes)
        except Exception as error:
            return self._fail(error, changes)
        except BaseException:
            self._fail(CoordinatorClosed("the event loop is shutting down"), changes)
            raise

        # From here on, all that the draft says is on disk.
        self.crew.recorded(len(reports))
        self._token, self.stranded = token, False
        self._wake_at = None if draft.wake_ms is None else (draft.wake_ms - self._offset_ms) / 1000
        self._act(draft)
        if len(self.senders) > 2 * len(self.state.inbox) + bool(self.state.turn):
            self._forget_senders()
        if operations:
            self._answer_operations(progress)
        if changes or self._waiters:
            self._answer(changes)
        if token == loop.FOLLOWING and not self._waiters:
            self._token = None  # or we would take over later, with nobody asking
        if self._token is None:
            self._driver = None
        if (operations and draft.events) or token == loop.NEXT_TURN:
            self.crew.dirty = True  # one operation may have let another go on, or the next turn is due
        self._working = bool(token or self._operations or self.crew.jobs)

    def _receive(self, changes: list[Change]) -> None:
        for change in changes:
            if isinstance(change, OperationChange):
                self._operations.append(change)
            if change.caller and change.input_id:
                self.senders.setdefault(change.input_id, change.caller)

    def _record(self, draft: Draft, reports: list[Report]) -> None:
        for report in reports:
            job = report.job
            if report.fact and job.state.key == draft.state.key:  # else the session was deleted under the job
                try:
                    report.fact(draft)
                except Exception:
                    report.fact = None  # it would only raise again
                    raise
            if not report.late:
                draft.done.add(job.key)
        if self.stranded:
            steps.give_up(draft)

    def _apply(self, draft: Draft, changes: list[Change]) -> Wish | None:
        """Decide the callers' changes, and return what all who ask allow the loop to do."""
        wishes: list[tuple[Wish, Change]] = []
        holding = self._holding
        if not holding:
            for waiter in self._waiters:  # to oust or to unhold was for the moment of asking only
                if (
                    waiter.wish
                    and waiter.waits(draft.state)
                    and (wish := waiter.wish(draft.state, waiter.value))
                ):
                    wishes.append((Wish(wish.resumes), waiter))
        for change in changes:
            if change.decide:
                try:
                    change.value = change.decide(draft)
                except Exception as error:  # a control refuses before it adds anything, so it fails alone
                    change.error, change.decide, change.wish, change.until = error, None, None, None
            if change.wish and (wish := change.wish(draft.state, change.value)):
                wishes.append((wish, change))
        if not holding:
            self._choose_caller(draft, wishes)
        allowed = _GO_ON if self._token else None
        for wish, _ in wishes:
            allowed = wish | allowed if allowed else wish
        return allowed

    @property
    def _holding(self) -> bool:
        return (
            self._token is not None
            and self._token > 0
            and self._token == self.state.token
            and bool(self.state.turn)
        )

    def _choose_caller(self, draft: Draft, wishes: list[tuple[Wish, Change]]) -> None:
        """A turn runs for whoever resumes it by name, else for its sender, else for whoever set us going."""
        state = draft.state
        asking = [
            change for wish, change in sorted(wishes, key=lambda pair: not pair[0].resumes) if change.caller
        ]
        self._driver = asking[0].caller if asking else self._driver
        if self._operations:
            caller = self._operations[0].caller
        elif not (wishes or self._token):
            return
        elif state.turn is None:
            caller = self.senders.get(state.inbox[0].id, self._driver) if state.inbox else self._driver
        else:
            resumers = (change.caller for wish, change in wishes if wish.resumes and not change.input_id)
            sender = self.senders.get(state.turn.inputs[0]) if state.turn.inputs else None
            caller = next(filter(None, resumers), None) or sender or self._driver
        policy = caller.agent.policy if caller else None
        if policy is not draft.world.policy:
            self._rules.clear()
        self._caller, draft.world.policy = caller, policy

    async def _commit(self, draft: Draft) -> Refused | None:
        before, after = self.state, draft.state
        summary = summarise(after)
        checkpoint = (
            loading.save(after) if self.engine.host.checkpoint_due(after, self._checkpoint_seq) else None
        )
        changed = summary if summary != self._summary else None
        self._hoped_seq = after.seq
        append = Append(
            self.name, self.stream, before.seq, draft.events, draft.token, draft.blobs, changed, checkpoint
        )
        answer = await self.engine.storage.append(append, alone=self.engine.has_one_session)
        if isinstance(answer, Refused):
            return answer
        self.state, self.stream, self._summary = after, answer.stream, summary
        if checkpoint:
            self._checkpoint_seq = after.seq
        journal.committed(self.name, before.steps, draft.events)
        self.engine.feeds.wake(self.name)
        return None

    def _reconsider(self, refusal: Refused, changes: list[Change]) -> None:
        self._stale = True
        if refusal.reason in ("behind", "fenced"):
            return
        repeats = [
            change
            for change in changes
            if change.decide
            and change.input_id
            and InputAdmitted(change.input_id, "").event_id() == refusal.event_id
        ]
        if not repeats:  # our own bug, which these facts would only meet again
            for report in self.crew.reports:
                report.fact = None
            raise LogError(f"the log refused an event as {refusal.reason}: {refusal.event_id}")
        for change in repeats:
            change.decide, change.value = None, refusal.seq

    async def _catch_up(self) -> None:
        self._stale = False
        self._hoped_seq = self.state.seq
        loaded = Loaded(self.stream, self.state, self._checkpoint_seq, whole=False)
        while not loaded.whole:  # in parts, so that a long replay does not hold up other sessions' reads
            loaded = await self.engine.storage.read(loading.load, self.name, loaded, _REPLAYED_AT_ONCE)
        if self.stream and loaded.stream != self.stream:  # it was deleted; its tokens mean nothing now
            self._token = None
        self.stream, self.state, self._checkpoint_seq = loaded.stream, loaded.state, loaded.checkpoint_seq
        self._hoped_seq, self._summary = self.state.seq, summarise(self.state)

    def _world(self) -> World:
        engine, crew, clock_ms = self.engine, self.crew, int(self.engine.now() * 1000)
        # While we do not work on the session its working time stands still.
        offset_ms = self.state.worked_ms - clock_ms
        self._offset_ms = max(self._offset_ms, offset_ms) if self._working else offset_ms
        self._awaited.clear()
        lingering = (
            tuple(job.call for job in crew.lingering if isinstance(job, CallJob)) if crew.lingering else ()
        )
        policy = self._caller.agent.policy if self._caller else None
        worked_ms = clock_ms + self._offset_ms
        return World(
            engine.me,
            policy,
            self._rule,
            self._alive,
            crew.jobs,
            lingering,
            worked_ms,
            engine.closing,
            self._calls_here,
        )

    def _calls_here(self) -> list[Call]:
        return [job.call for job in self.crew.jobs.values() if isinstance(job, CallJob)]

    def _alive(self, owner: str) -> bool:
        if alive := self.engine.alive(owner):
            self._awaited.add(owner)
        return alive

    def _rule(self, call: Call) -> Rule:
        key = (call.id, call.name, call.arguments)  # a refused draft may have used the id for another call
        rule = self._rules.get(key)
        if rule is None:
            rule = self._rules[key] = self._caller.rule(call) if self._caller else Rule()
        return rule

    def _act(self, draft: Draft) -> None:
        state = self.state
        for job in self.crew.jobs.values():
            if (state.turn and state.turn.stop) or job.state.key != state.key:
                self.crew.interrupt(job, "stop")
            elif isinstance(job, ModelJob) and (job.ask.token != state.token or self.engine.closing):
                self.crew.interrupt(job, "lost")
        if not (state.step and state.step.calls):
            self._rules.clear()
        if self._caller:
            for work in draft.work.values():
                self.crew.start(job_for(self, self._caller, work))

    def _forget_senders(self) -> None:
        unfinished = [item.id for item in self.state.inbox] + list(
            self.state.turn.inputs[:1] if self.state.turn else ()
        )
        self.senders = {id: self.senders[id] for id in unfinished if id in self.senders}

    def _answer_operations(self, progress: list[Operation]) -> None:
        changes, self._operations = self._operations, []
        for change, operation in zip(changes, progress, strict=True):
            change.operation = operation
            if operation.status != "working":
                change.answer(self.state)
            elif self.engine.closing and not self.crew.jobs:
                change.answer(self.state, CoordinatorClosed("the coordinator closed under the operation"))
            else:
                self._operations.append(change)

    def _answer(self, changes: list[Change]) -> None:
        waiters, self._waiters = self._waiters + changes, []
        for change in waiters:
            if self._token is not None and change.waits(self.state):
                self._waiters.append(change)
            elif not isinstance(change, OperationChange):
                change.answer(self.state)

    def _fail(self, error: Exception, changes: list[Change]) -> None:
        """Nobody knows what was stored. Start nothing, forget the cached state, and keep the facts."""
        journal.failed("a commit failed", error, self.name, self.state.steps)
        for change in (*changes, *self._waiters, *self._operations):
            change.answer(self.state, error)
        self._waiters, self._operations = [], []
        wrote = self._hoped_seq > self.state.seq
        if self.engine.aborted:
            self.crew.recorded(len(self.crew.reports))
        # While closing, only a result is worth waiting for: our lock, once free, tells the rest.
        unsaid = not self.engine.closing and (self.stranded or self._working or wrote)
        self.stranded = unsaid or bool(self.crew.reports)
        self._token, self._working, self._stale = None, False, True
        self.state, self.stream = State(), 0
        self._wake_at = self.engine.now() + _RETRY_WRITE_SECONDS


def job_for(live: Live, caller: Caller, work: Work) -> Job:
    if isinstance(work, Ask):
        return ModelJob(live, caller, work)
    if isinstance(work, Capture):
        return CaptureJob(live, caller, work)
    return CallJob(live, caller, work)
