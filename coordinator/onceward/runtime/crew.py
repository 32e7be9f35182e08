"""The tasks of one session. There is no standing one: the job that finishes commits, then runs the next.

One task at a time is the pump, which calls `round` until nothing new has come in.
"""

import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import anyio
from msgspec import Struct

from onceward.runtime.change import Caller
from onceward.runtime.job import RUNNING_JOB, Fact, Job, Why

if TYPE_CHECKING:
    from onceward.runtime.engine import Engine

STOP_GRACE_SECONDS = 0.05


class Report(Struct):
    job: Job
    fact: Fact | None
    late: bool  # we had given up on the job, and reported that


class Crew:
    def __init__(
        self, engine: "Engine", round: Callable[[], Awaitable[None]], rest: Callable[[], None]
    ) -> None:
        self._engine, self._round, self._rest = engine, round, rest
        self.jobs: dict[str, Job] = {}  # until their reports are on disk
        self.lingering: list[Job] = []  # given up on, yet still running
        self.reports: list[Report] = []
        self.dirty = False  # something came in that no round has seen
        self._ready: deque[Job] = deque()
        self._pumping = self._has_spare = False

    def poke(self, caller: Caller | None = None) -> None:
        self.dirty = True
        if not self._pumping:
            self._pumping = True
            self._spawn(caller, pumping=True)

    def start(self, job: Job) -> None:
        self.jobs[job.key] = job
        self._ready.append(job)
        if self._engine.aborted:
            job.interrupt("close")

    def interrupt(self, job: Job, why: Why) -> None:
        if not job.why and not job.reported:
            job.interrupt(why)
            self._engine.spawn(self._give_up_on, job)

    def abort(self) -> None:
        """The grace period of a close is over."""
        for job in (*self.jobs.values(), *self.lingering):
            job.interrupt("close")

    def recorded(self, count: int) -> None:
        """Forget the first reports, and their jobs."""
        for report in self.reports[:count]:
            if not report.late:
                del self.jobs[report.job.key]
        del self.reports[:count]

    def _spawn(self, caller: Caller | None, *, pumping: bool) -> None:
        self._engine.spawn(self._work, caller, pumping, context=caller.context if caller else None)

    async def _work(self, caller: Caller | None, pumping: bool) -> None:
        if not pumping:
            self._has_spare = False
        while True:
            if pumping:
                await self._pump()
            # A job sees the context variables of its own caller, so it runs only in a task that has them.
            while self._ready and self._ready[0].caller is caller:
                job = self._ready.popleft()
                self._keep_a_spare()
                RUNNING_JOB.set(weakref.ref(job))
                try:
                    self._report(job, await job.perform())
                except BaseException:  # the loop is shutting down, or Ctrl-C struck inside the job
                    job.interrupt("close")
                    self._report(job, job.left())
                    self._keep_a_spare()
                    raise
            if self._pumping or not self.dirty:
                return self._keep_a_spare()
            pumping = self._pumping = True

    async def _pump(self) -> None:
        try:
            while self.dirty:
                self.dirty = False
                await self._round()
                if self.dirty:
                    self._keep_a_spare()
        finally:
            self._pumping = False
            if not (self.jobs or self.lingering or self.dirty):
                self._rest()

    def _keep_a_spare(self) -> None:
        """If this task comes to wait, the spare takes up the rest. So jobs that never wait share a task."""
        if (self._ready or (self.dirty and not self._pumping)) and not self._has_spare:
            self._has_spare = True
            self._spawn(self._ready[0].caller if self._ready else None, pumping=False)

    def _report(self, job: Job, fact: Fact | None) -> None:
        if job.reported:
            self.lingering.remove(job)
        self.reports.append(Report(job, fact, late=job.reported))
        job.reported = self.dirty = True

    async def _give_up_on(self, job: Job) -> None:
        await anyio.sleep(STOP_GRACE_SECONDS)
        if not job.reported and (fact := job.give_up()):
            self._report(job, fact)
            self.lingering.append(job)
            self.poke()
