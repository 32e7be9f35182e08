"""What must hold however a turn is driven. Each case gets a fresh database, which `verify` then reads."""

import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio

from onceward.models.protocol import ModelError, Reply, Request, ToolCall
from onceward.runtime.agent import Agent
from onceward.runtime.budget import Budget
from onceward.runtime.commands import CommandContext, command
from onceward.runtime.session import Session
from onceward.runtime.views import TurnResult
from onceward.testing.drivers import DRIVERS, Driver
from onceward.testing.scripted import ScriptedModel
from onceward.testing.verify import verify
from onceward_tools import Retry, ToolContext, tool

__all__ = ["CASES", "DRIVERS", "Driver", "check_conformance"]


def check_conformance(driver: Driver, case: str | None = None, *, timeout: float = 60) -> None:
    """Run one of `CASES`, or all. A failure, or a case over `timeout` seconds, is an AssertionError."""
    if not isinstance(driver, Driver):
        raise TypeError(f"driver must be a Driver, such as Driver(drive), not {driver!r}")
    if case is not None and case not in CASES:
        raise ValueError(f"there is no case {case!r}; the cases are {', '.join(CASES)}")
    for name in [case] if case else CASES:
        with tempfile.TemporaryDirectory() as folder:
            rig = _Rig(driver, Path(folder) / "conformance.db")
            try:
                anyio.run(_within, timeout, CASES[name], rig, backend=driver.backend)
                _expect("the log's problems", verify(rig.path).problems, [])
            except Exception as error:
                cause: BaseException = error
                while isinstance(cause, BaseExceptionGroup):
                    cause = cause.exceptions[0]
                raise AssertionError(f"{name}: {cause!r}") from error


async def _within(seconds: float, case: Callable[["_Rig"], Awaitable[None]], rig: "_Rig") -> None:
    with anyio.move_on_after(seconds) as scope:
        await case(rig)
    if scope.cancelled_caught:
        raise TimeoutError(f"the case did not finish within {seconds:g} s")


def _expect(what: str, found: object, expected: object) -> None:
    if found != expected:  # not `assert`, which -O strips
        raise AssertionError(f"{what}: expected {expected!r}, found {found!r}")


async def _until(condition: Callable[[], object]) -> None:
    while not condition():  # polled, since the tools may be on another thread's loop
        await anyio.sleep(0.002)


class _Rig:
    """An agent whose tools note their effects, and whose model notes what it was shown."""

    def __init__(self, driver: Driver, path: Path) -> None:
        self.driver, self.path = driver, path
        self.effects: list[str] = []
        self.keys: list[str] = []
        self.shown: list[str] = []
        self.outages = 0  # of the model, once a tool has run
        self.holding = False  # tools do not return while this is set

    @asynccontextmanager
    async def open(self, *calls: str, **options: Any) -> AsyncIterator[Session]:
        """The model answers "Go" with `calls`, each "TOOL LABEL", and anything else with "Done."."""

        async def act(ctx: ToolContext, label: str) -> str:
            self.effects.append(label)
            self.keys.append(ctx.idempotency_key)
            await _until(lambda: not self.holding)
            if label == "fault":
                raise ValueError("it broke")
            return f"did {label}"

        async def note(ctx: CommandContext, text: str) -> str:
            self.effects.append(text)
            return "Noted."

        tools = [
            tool(act, name="plain"),
            tool(act, name="gated", approval=True),
            tool(act, name="serial", serial=True),
            tool(act, name="idempotent", idempotent=True),
        ]
        model = ScriptedModel(lambda request: self._reply(request, calls))
        retry = Retry(attempts=5, backoff=0.001)
        agent = Agent(model, tools=tools, commands=[command(note)], model_retry=retry, **options)
        async with self.driver.open(self.path, agent) as coordinator:
            yield coordinator.session("conformance")

    def _reply(self, request: Request, calls: Sequence[str]) -> Reply | str:
        self.shown = [message.text for message in request.messages]
        if self.effects and self.outages:
            self.outages -= 1
            raise ModelError("the provider is down")
        if not calls or self.shown[-1] != "Go":
            return "Done."
        asked = [call.split() for call in calls]
        return Reply(calls=[ToolCall(name, f'{{"label": "{label}"}}', "call_0") for name, label in asked])

    async def turn(self, session: Session, prompt: str | None, status: str = "completed") -> TurnResult:
        if prompt:
            await session.send(prompt, start=False)
        result = await self.driver.drive(session)
        _expect("the turn's status", result.status, status)
        return result

    @asynccontextmanager
    async def in_flight(self, session: Session, status: str) -> AsyncIterator[None]:
        """Run the body while the first tool of a turn is running."""
        self.holding = True
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.turn, session, "Go", status)
            await _until(lambda: self.effects)
            yield

    async def abandon(self, call: str) -> None:
        """Close the coordinator under a running tool."""

        async def cut_off(session: Session) -> None:
            with suppress(Exception):  # how a driver reports a closed coordinator is its own affair
                await self.turn(session, "Go")

        self.holding = True
        async with anyio.create_task_group() as tasks:
            async with self.open(call) as session:
                tasks.start_soon(cut_off, session)
                await _until(lambda: self.effects)
            tasks.cancel_scope.cancel()
        self.holding = False


async def _outcomes(session: Session) -> list[str]:
    return [call.status for call in (await session.view()).calls]


async def turns_build_on_each_other(rig: _Rig) -> None:
    async with rig.open() as session:
        _expect("the answer", (await rig.turn(session, "One")).text, "Done.")
        _expect("the turn's number", (await rig.turn(session, "Two")).turn, 2)
    _expect("the last request", rig.shown, ["One", "Done.", "Two"])


async def a_tool_round_trip(rig: _Rig) -> None:
    async with rig.open("plain a") as session:
        await rig.turn(session, "Go")
    _expect("the effects", rig.effects, ["a"])
    _expect("the last request", rig.shown, ["Go", "", "did a"])


async def each_call_gets_one_outcome_in_the_order_asked(rig: _Rig) -> None:
    async with rig.open("plain a", "missing b", "plain fault", "plain d") as session:
        await rig.turn(session, "Go")
        _expect("the outcomes", await _outcomes(session), ["ok", "invalid", "error", "ok"])
    _expect("the effects", sorted(rig.effects), ["a", "d", "fault"])
    _expect("the first and last results", rig.shown[2::3], ["did a", "did d"])


async def serial_calls_run_in_the_order_asked(rig: _Rig) -> None:
    async with rig.open(*(f"serial {label}" for label in "abcde")) as session:
        await rig.turn(session, "Go")
    _expect("the effects", rig.effects, list("abcde"))


async def an_approval_survives_a_restart_and_repeats_no_sibling(rig: _Rig) -> None:
    async with rig.open("plain a", "gated b") as session:
        [approval] = (await rig.turn(session, "Go", "waiting")).approvals
        _expect("the effects before approval", rig.effects, ["a"])
    async with rig.open() as session:
        await session.approve(approval.call_id)
        await rig.turn(session, None)
    _expect("the effects", rig.effects, ["a", "b"])


async def a_decline_ends_the_turn_unless_it_has_feedback(rig: _Rig) -> None:
    async with rig.open("gated a") as session:
        for feedback, status in ((None, "declined"), ("Not now", "completed")):
            [approval] = (await rig.turn(session, "Go", "waiting")).approvals
            await session.decline(approval.call_id, feedback=feedback)
            await rig.turn(session, None, status)
    _expect("the effects", rig.effects, [])
    _expect("that the model got the feedback", "Not now" in rig.shown[-1], True)


async def a_stop_with_a_tool_in_flight(rig: _Rig) -> None:
    async with rig.open("serial a", "serial b") as session:
        async with rig.in_flight(session, "interrupted"):
            await session.stop()
        _expect("the outcomes", await _outcomes(session), ["interrupted", "cancelled"])
        await rig.turn(session, "Next")
    _expect("the effects", rig.effects, ["a"])


async def a_steer_enters_at_the_next_step(rig: _Rig) -> None:
    async with rig.open("plain a") as session, rig.in_flight(session, "completed"):
        await session.send("Steer", mode="steer", start=False)
        rig.holding = False
    _expect("the last request", rig.shown, ["Go", "", "did a", "Steer"])


async def overlapping_drivers_dispatch_once(rig: _Rig) -> None:
    async with (
        rig.open("plain a") as first,
        rig.open("plain a") as second,
        rig.in_flight(first, "completed"),
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(rig.turn, second, None)
        for _ in range(10):  # each is a trip to the log, and gives the second driver time for one
            await second.view()
        rig.holding = False
    _expect("the effects", rig.effects, ["a"])


async def a_started_call_is_unknown_and_never_repeated(rig: _Rig) -> None:
    await rig.abandon("plain a")
    async with rig.open() as session:
        _expect("the unknown calls", len((await rig.turn(session, None)).unknown), 1)
    _expect("the effects", rig.effects, ["a"])


async def an_idempotent_call_runs_again_under_its_key(rig: _Rig) -> None:
    await rig.abandon("idempotent a")
    async with rig.open() as session:
        await rig.turn(session, None)
        _expect("the outcomes", await _outcomes(session), ["ok"])
    _expect("the keys", rig.keys, rig.keys[:1] * 2)


async def only_the_model_call_is_retried(rig: _Rig) -> None:
    rig.outages = 2
    async with rig.open("plain a") as session:
        await rig.turn(session, "Go")
    _expect("the effects, and the outages left", (rig.effects, rig.outages), (["a"], 0))


async def a_budget_ends_the_turn(rig: _Rig) -> None:
    async with rig.open("plain a", budget=Budget(steps=1, session_tokens=1)) as session:
        _expect("the bound", (await rig.turn(session, "Go", "over_budget")).bound, "steps")
        _expect("the bound", (await rig.turn(session, "Go", "over_budget")).bound, "session_tokens")
    _expect("the effects", rig.effects, ["a"])


async def a_command_runs_once_with_no_model(rig: _Rig) -> None:
    async with rig.open() as session:
        _expect("the answer", (await rig.turn(session, "/note a")).text, "Noted.")
    _expect("the effects and the request", (rig.effects, rig.shown), (["a"], []))


async def an_input_id_runs_once(rig: _Rig) -> None:
    async with rig.open("plain a") as session:
        for _ in range(2):
            await session.send("Go", id="once", start=False)
            _expect("the turn's number", (await rig.turn(session, None)).turn, 1)
    _expect("the effects", rig.effects, ["a"])


CASES = {
    case.__name__: case
    for case in (
        turns_build_on_each_other,
        a_tool_round_trip,
        each_call_gets_one_outcome_in_the_order_asked,
        serial_calls_run_in_the_order_asked,
        an_approval_survives_a_restart_and_repeats_no_sibling,
        a_decline_ends_the_turn_unless_it_has_feedback,
        a_stop_with_a_tool_in_flight,
        a_steer_enters_at_the_next_step,
        overlapping_drivers_dispatch_once,
        a_started_call_is_unknown_and_never_repeated,
        an_idempotent_call_runs_again_under_its_key,
        only_the_model_call_is_retried,
        a_budget_ends_the_turn,
        a_command_runs_once_with_no_model,
        an_input_id_runs_once,
    )
}
