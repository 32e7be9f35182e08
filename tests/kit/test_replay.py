import threading

import pytest
from attrs import evolve

from onceward import Agent, BlockingCoordinator, Budget, NotFound, Retry, ToolContext, command, tool
from onceward.models import ModelError, Reply, ToolCall
from onceward.testing import ScriptedModel, replay

effects = []


def refund(cents: int) -> str:
    """Refund an order."""
    effects.append(cents)
    return "refunded " * 100


@command
async def review(ctx, text):
    effects.append(text)
    await ctx.prompt("Refund")


def script(request):
    effects.append("model")
    if request.purpose == "reply" and request.messages[-1].text == "Refund":
        return Reply(calls=[ToolCall("refund", '{"cents": 5}'), ToolCall("refund", '{"cents": "x"}')])
    return "Done."


AGENT = Agent(
    ScriptedModel(script), instructions="Be brief.\nBe kind.", tools=[tool(refund)], commands=[review]
)


def record(db, agent, *prompts):
    with BlockingCoordinator(db, agent) as coordinator:
        for prompt in prompts:
            coordinator.session("s").run(prompt)


def test_the_same_agent_matches_with_no_effect_and_no_write(db):
    record(db, AGENT, "Refund", "/review it", "Bye")
    effects.clear()
    before = db.read_bytes()
    result = replay(db, "s", evolve(AGENT, model=ScriptedModel([], name="another")))
    assert result.to_dict() == {"ok": True, "session": "s", "requests": 5, "divergence": None}
    assert effects == [] and db.read_bytes() == before


@pytest.mark.parametrize(
    ("change", "matched", "shown"),
    [
        ({"instructions": "Be brief.\nBe curt."}, 0, " Be brief.\n-Be kind.\n+Be curt."),
        ({"instructions": "Be brief.\nBe kind.\n"}, 0, r"kind.\n'"),
        ({"tools": []}, 0, "the list of tools"),
        ({"tools": [tool(refund, description="Pay back.")]}, 0, '+  "description": "Pay back.",'),
        ({"tools": [tool(refund, approval=True)]}, 1, "+it waits for approval"),
        ({"budget": Budget(steps=1)}, 1, "+the turn ends as over_budget (steps)"),
        ({"shown_result_chars": 200}, 1, "characters left out"),
        ({"commands": []}, 2, "-a command\n+a prompt"),
        ({"context_window": 500}, 3, "+a summary of the first"),
    ],
)
def test_the_first_difference_is_shown(db, change, matched, shown):
    record(db, AGENT, "Refund", "/review it", "Bye")
    result = replay(db, "s", evolve(AGENT, **change))
    assert (result.ok, result.requests) == (False, matched)
    assert shown in str(result)


@pytest.mark.parametrize(
    ("option", "shown"),
    [
        ({"budget": Budget(steps=1)}, "+another step"),
        ({"budget": Budget(session_tokens=1)}, "+another step"),
        ({"context_window": 500}, "+a reply"),
        ({"shown_result_chars": 200}, "characters left out"),
        ({"output_type": int}, "instructions"),
    ],
)
def test_a_recorded_limit_matches_itself_and_is_missed_once_lifted(db, option, shown):
    limited = evolve(AGENT, **option)
    record(db, limited, "Refund", "Refund", "Bye")
    assert replay(db, "s", limited).ok
    assert shown in str(replay(db, "s", AGENT))


def test_a_gate_that_is_gone_shows_where_a_person_declined(db):
    gated = evolve(AGENT, tools=[tool(refund, approval=True)])
    with BlockingCoordinator(db, gated) as coordinator:
        session = coordinator.session("s")
        for answer in (session.approve, session.decline):
            answer(session.run("Refund").approvals[0].call_id)
            session.resume()
    assert replay(db, "s", gated).ok
    assert replay(db, "s", AGENT).divergence.turn == 2


def test_a_session_with_faults_a_hand_off_a_steer_and_a_stop_matches(db):
    started, faults = threading.Semaphore(0), [ModelError("down")]

    def stuck(ctx: ToolContext, cents: int) -> None:
        started.release()
        ctx.wait(60)
        ctx.raise_if_stopped()

    def flaky(request):
        if faults:
            raise faults.pop()
        return script(request)

    tools, retry = [tool(stuck, name="refund")], Retry(attempts=2, backoff=0.001)
    agent = Agent(ScriptedModel(flaky), tools=tools, model_retry=retry)
    with BlockingCoordinator(db, agent, grace_seconds=0) as coordinator:
        coordinator.session("s").send("Refund")
        started.acquire()
    with BlockingCoordinator(db, agent) as coordinator:
        session = coordinator.session("s")
        session.approve(session.run("Refund", mode="steer").approvals[0].call_id)
        session.resume.future()
        started.acquire()
        session.stop()
        session.compact()
        session.fork("fork").run("Bye")
    assert (
        str(replay(db, "fork", agent))
        == "Session 'fork': 5 of the recorded requests matched, which is all of them."
    )


def test_a_missing_session_is_an_error(db):
    record(db, AGENT)
    with pytest.raises(NotFound, match="'s'"):
        replay(db, "s", AGENT)
