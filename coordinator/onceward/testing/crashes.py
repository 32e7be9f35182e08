"""`check_crash_safety`: a user's own agent, crashed at every commit, on a real loop and real threads."""

import copy
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import anyio.to_thread
from attrs import evolve, field, frozen

from onceward.models.protocol import Emit, Model, Reply, Request
from onceward.runtime.agent import Agent
from onceward.runtime.commands import Command, CommandContext
from onceward.runtime.coordinator import Coordinator
from onceward.runtime.host import Host
from onceward.runtime.session import Session
from onceward.runtime.views import Approval, TurnResult
from onceward.testing.disk import Commit, Dead, Disk, FaultyWriter, is_simulated
from onceward.testing.ledger import Ledger
from onceward.testing.story import CallStory
from onceward_eventlog.errors import LogError
from onceward_eventlog.writer import Append, Stored, Writer
from onceward_tools import Stopped, Tool, ToolContext

_MAX_FAULTS = 3  # a fourth crash in a row with no progress would, rightly, fail the turn
_FAULTS = {
    "before": "crash before",
    "after": "crash after",
    "power": "power cut during",
    "full": "full disk at",
    "busy": "busy database at",
    "doubt": "failure reported for",
}


@frozen(kw_only=True)
class Scenario:
    """One prompt to one agent. `check(result)`, sync or async, asserts what must hold however it crashed.

    `approve(approval)` gives True to approve, False to decline, or a string to decline with that feedback.
    It is never asked about the repeat of a call of unknown outcome: that turn is left `waiting`.
    """

    agent: Agent = field()
    prompt: str
    check: Callable[[TurnResult], object] = lambda result: None
    deps: Any = None
    approve: Callable[[Approval], bool | str] = lambda approval: True

    @agent.validator
    def _is_an_agent(self, _: object, agent: object) -> None:
        if not isinstance(agent, Agent):
            raise TypeError(f"agent must be an onceward.Agent, not {agent!r}")


class _Fault(NamedTuple):
    kind: str
    commits: int  # that pass first, since the fault before


def check_crash_safety(
    scenario: Callable[[], Scenario],
    *,
    schedules: int = 40,
    seed: int = 0,
    backend: str = "asyncio",
    timeout: float = 60.0,
) -> int:
    """Run `scenario()` with a crash on each side of every commit, then with `schedules` mixes of faults.

    Raise `AssertionError`, naming the faults, if an invariant or the scenario's `check` fails, or if one
    run takes over `timeout` seconds. Return the number of runs.
    """
    from onceward.testing.search import pick, search, strategies

    if isinstance(scenario, Scenario) or not callable(scenario):
        raise TypeError("pass a function that returns a Scenario, so that each run starts afresh")
    if type(schedules) is not int or schedules < 0:
        raise ValueError(f"schedules must be a whole number, 0 or more, not {schedules!r}")
    runs = 0

    def attempt(faults: Sequence[_Fault]) -> "_Trial":
        nonlocal runs
        runs += 1
        return _attempt(scenario(), faults, backend, timeout)

    commits = attempt([]).commits
    for number in count():  # concurrent tools make the number of commits vary, so go on until none is left
        if not attempt([_Fault("before", number)]).struck:
            break
        attempt([_Fault("after", number)])
    if schedules:
        fault = strategies.builds(_Fault, pick(list(_FAULTS)), pick(range(commits)))
        search(strategies.lists(fault, min_size=1, max_size=_MAX_FAULTS), attempt, schedules, seed, True)
    return runs


def _attempt(scenario: Scenario, faults: Sequence[_Fault], backend: str, timeout: float) -> "_Trial":
    if not isinstance(scenario, Scenario):
        raise TypeError(f"the scenario function must return a Scenario, not {scenario!r}")
    with closing(Disk()) as disk:
        trial = _Trial(scenario, faults, disk)
        try:
            result = anyio.run(trial.run, timeout, backend=backend)
            if not inspect.iscoroutinefunction(scenario.check):
                _passed(scenario.check(result))
        except BaseException as error:
            story = "Faults:" + ("".join(f"\n  {line}" for line in trial.struck) or " none")
            if isinstance(error, Exception):
                raise AssertionError(f"{type(error).__name__}: {error}\n{story}") from error
            error.add_note(story)  # pytest's own failures come this way
            raise
    return trial


def _passed(verdict: object) -> None:
    if verdict is False:
        raise AssertionError("check returned False")
    if inspect.iscoroutine(verdict):
        verdict.close()
        raise TypeError("check returned a coroutine; make it an `async def`")


class _Trial:
    """One run: processes follow one another on one disk until the turn ends or waits."""

    def __init__(self, scenario: Scenario, faults: Sequence[_Fault], disk: Disk) -> None:
        self.scenario, self.disk, self.ledger = scenario, disk, Ledger()
        self.faults = list(faults)
        self.struck: list[str] = []
        self.commits = 0  # since the last fault

    async def run(self, timeout: float) -> TurnResult:
        result = None
        with anyio.move_on_after(timeout):
            while result is None:
                result = await _Life(self).live()
                self.ledger.check()
        if result is None:
            raise AssertionError(f"liveness: the turn neither ended nor waited within {timeout:g} s")
        self.ledger.conclude(self.disk)
        if inspect.iscoroutinefunction(self.scenario.check):
            _passed(await self.scenario.check(result))
        return result

    def next_fault(self, appends: Sequence[Append]) -> str | None:
        if not self.faults or self.commits < self.faults[0].commits:
            self.commits += 1
            return None
        kind, self.commits = self.faults.pop(0).kind, 0
        names = {
            call.id: call.name for story in self.ledger.stories.values() for call in story.calls.values()
        }
        told = []
        for event in (event for append in appends for event in append.events):
            call = getattr(event, "call", None)
            told.append(
                f"{event.type}({names.setdefault(call, getattr(event, 'name', ''))})" if call else event.type
            )
        self.struck.append(f"{_FAULTS[kind]} the commit of {', '.join(told)}")
        return kind

    def record(self, commit: Commit) -> None:
        for append, answer in commit:
            if isinstance(answer, Stored):
                for event in append.events:
                    self.ledger.story(append.session, answer.stream).add(event)


class _Life(Host):
    """One process. Once it is dead, it can reach neither the disk nor a tool."""

    def __init__(self, trial: _Trial) -> None:
        self._trial, self._me = trial, ""
        self._dead = False
        self._fault: str | None = None
        self._torn: Commit | None = None
        self._threads = 0
        self._changed = threading.Condition()

    async def live(self) -> TurnResult | None:
        trial, agent, result = self._trial, self._trial.scenario.agent, None
        agent = evolve(
            agent,
            model=_Judged(agent.model, trial.ledger),
            tools=map(self._watched_tool, agent.tools),
            commands=map(self._watched_command, agent.commands),
        )
        async with Coordinator(trial.disk.path, agent, grace_seconds=0, host=self) as coordinator:
            session = coordinator.session("scenario", deps=trial.scenario.deps)
            while result is None and not self._dead:
                try:
                    result = await self._drive(session)
                except LogError as error:
                    if not (self._dead or is_simulated(error)):
                        raise
        self._dead = True
        # A thread cannot be killed. Letting it finish is the same as a crash that came a little later.
        while self._threads:
            await anyio.to_thread.run_sync(self._wait_for_threads)
        if self._torn:
            trial.disk.cut_power(kept=1 if len(trial.struck) % 2 else 0.5)  # the commit lands, or tears
            if trial.disk.holds(self._torn):
                trial.record(self._torn)
        return result

    async def _drive(self, session: Session) -> TurnResult:
        scenario = self._trial.scenario
        result = await session.run(scenario.prompt, id="prompt")
        while asked := [approval for approval in result.approvals if approval.reason == "policy"]:
            for approval in asked:
                answer = scenario.approve(approval)
                if answer is True:
                    await session.approve(approval.call_id)
                elif answer is False or isinstance(answer, str):
                    await session.decline(approval.call_id, feedback=answer or None)
                else:
                    raise TypeError(f"approve must return True, False or feedback, not {answer!r}")
            result = await session.resume()
        return result

    # The disk

    def writer(self, path: Path) -> Writer:
        return FaultyWriter(self._trial.disk, self)

    def liveness(self, folder: Path, me: str) -> Any:
        self._me = me
        return super().liveness(folder, me)

    def before_commit(self, appends: Sequence[Append]) -> str | None:
        if not self._dead:
            self._fault = self._trial.next_fault(appends)
            self._dead = self._fault == "before"
        if self._dead:
            raise Dead
        return self._fault

    def after_commit(self, commit: Commit, *, torn: bool) -> None:
        if torn:
            self._torn = commit
        else:
            self._trial.record(commit)
        if torn or self._fault == "after":
            self._dead = True
            raise Dead

    # Tools and commands

    def _watched_tool(self, tool: Tool[Any, Any]) -> Tool[Any, Any]:
        # A predicate may read the world, so what binds a call is the answer given before its admission.
        ungated: list[Mapping[str, Any]] = []

        def needs_approval(arguments: Mapping[str, Any]) -> bool:
            if not (gated := tool.needs_approval(arguments)):
                ungated.append(arguments)
            return gated

        def invoke(ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
            gated = not any(it is arguments for it in ungated)
            with self._dispatch(ctx, tool.idempotent, gated) as call:
                call.reconciles = tool.reconcile is not None
                return tool.invoke(ctx, arguments)

        watched = copy.copy(tool)
        watched.needs_approval = needs_approval  # type: ignore[method-assign]
        watched.invoke = invoke  # type: ignore[method-assign]
        return watched

    def _watched_command(self, command: Command) -> Command:
        def function(ctx: CommandContext, text: str) -> Any:
            with self._dispatch(ctx, False, False):
                return command.function(ctx, text)

        watched = copy.copy(command)
        watched.function = function
        return watched

    @contextmanager
    def _dispatch(self, ctx: ToolContext[Any], idempotent: bool, gated: bool) -> Iterator[CallStory]:
        with self._changed:
            self._threads += 1
        try:
            with self._changed:
                if self._dead:
                    raise Stopped
                call = self._trial.ledger.dispatch(self._me, ctx, idempotent=idempotent, gated=gated)
            yield call
        finally:
            with self._changed:
                self._threads -= 1
                self._changed.notify_all()

    def _wait_for_threads(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._threads, timeout=0.1)


class _Judged:
    """A model behind a strict provider."""

    def __init__(self, model: Model, ledger: Ledger) -> None:
        self.name, self._model, self._ledger = model.name, model, ledger

    async def respond(self, request: Request, emit: Emit) -> Reply:
        self._ledger.judge(request)
        return await self._model.respond(request, emit)

    async def aclose(self) -> None:
        if hasattr(self._model, "aclose"):
            await self._model.aclose()
