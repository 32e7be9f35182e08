"""Driving a session until it rests, with a person's approvals where there is one to ask."""

import sys
from collections.abc import Awaitable, Callable

from onceward import Session, TurnResult
from onceward.cli import advice, signals
from onceward.cli.exits import Exit, for_turn
from onceward.cli.invocation import Invocation
from onceward.cli.narration import Narrator
from onceward.cli.terminal import Part
from onceward.runtime.views import Approval

Go = Callable[[], Awaitable[TurnResult]]


async def drive(cli: Invocation, session: Session, go: Go, *, chatting: bool = False) -> TurnResult:
    """Return the result of `go`, which is called again after approvals, once later turns are done too."""
    narrator = Narrator(cli, session, await session.view(limit=1), quiet_success=chatting)

    async def through_approvals(go: Go) -> TurnResult:
        while True:
            result = await narrator.during(signals.stoppable([session], go))
            if result.status != "waiting" or not cli.interactive:
                return result
            if not await _ask_about(cli, session, result.approvals):
                return result
            if (await session.view(limit=1)).status == "idle":  # stopped; `go` might start what that holds
                go = session.resume

    result = await through_approvals(go)
    narrator.ended(result)
    await through_approvals(lambda: drain(session, result))
    return result


async def drain(session: Session, result: TurnResult) -> TurnResult:
    """Finish the turns that follow `result`, as leaving would hand them off half done. Return the last."""
    while True:
        view = await session.view(limit=1)
        if view.turn == result.turn and view.status == ("waiting" if result.status == "waiting" else "idle"):
            return result
        result = await session.resume()


async def resume(cli: Invocation, session: Session, *, take_over: bool = False, queued: bool = False) -> Exit:
    if (await session.view(limit=1)).status == "running" and not take_over:
        cli.note("Another process drives this turn, so this one follows it. --take-over ousts it.")
    once = [{"take_over": take_over, "queued": queued}]

    async def go() -> TurnResult:
        return await drain(session, await session.resume(**(once.pop() if once else {})))

    return await conclude(cli, session, await drive(cli, session, go))


async def conclude(cli: Invocation, session: Session, result: TurnResult) -> Exit:
    if cli.as_json:
        cli.out.json(result.to_dict())
    await advise(cli, session)
    return for_turn(result.status)


async def advise(cli: Invocation, session: Session) -> None:
    if not cli.as_json:
        advice.tell(cli.err, advice.needs(cli, await session.view(limit=1)))


def ask(cli: Invocation, *question: Part) -> str:
    """Raises EOFError or KeyboardInterrupt. It blocks the event loop, so call it only while no turn runs."""
    with signals.at_a_prompt():
        cli.err.write(*question)
        if line := sys.stdin.readline():
            return line.strip()
    raise EOFError


async def _ask_about(cli: Invocation, session: Session, approvals: list[Approval]) -> bool:
    """Return False if the person leaves the turn waiting."""
    for approval in approvals:
        if approval not in (await session.view(limit=1)).approvals:  # an earlier answer covered it
            continue
        try:
            choice, feedback = _choose(cli, approval)
        except EOFError:
            cli.err.line()
            return False
        except KeyboardInterrupt:
            cli.err.line()
            await session.stop()
            return True
        if choice in ("y", "a"):
            await session.approve(approval.call_id, always=choice == "a")
        else:
            await session.decline(approval.call_id, feedback=feedback)
            if not feedback:  # that ends the turn, and withdraws the other requests
                return True
    return True


def _drop_typed_ahead() -> None:
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)


def _choose(cli: Invocation, approval: Approval) -> tuple[str, str]:
    _drop_typed_ahead()  # a stray "y" must not approve a call that nobody has seen
    cli.err.line((advice.request(approval), "yellow"))
    cli.err.block(advice.whole_arguments(approval), "  │ ")
    choice = ""
    while choice not in ("y", "yes", "a", "always", "n", "no", "f", "feedback"):
        options = " [y]es, [n]o, [a]lways for this tool, no with [f]eedback: "
        choice = ask(cli, ("Run it?", "bold"), options).lower()
    return choice[0], ask(cli, ("Tell the model: ", "bold")) if choice[0] == "f" else ""
