import itertools

import anyio
import pytest

from onceward import NOT_RUN, NotFound, OutcomeUnknown, Stopped, tool
from onceward.models import ToolCall
from tests.turns.support import agent_of, asks, call, opened, outcomes, rows, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool(approval=lambda cents: cents >= 100)
    def pay(cents: int):
        paid.append(cents)

    return pay


def pays(*amounts):
    return asks(*(call("pay", "same id", cents=cents) for cents in amounts))


async def test_free_siblings_run_meanwhile_and_are_not_repeated_after_a_restart(db, pay, paid):
    agent = agent_of([pays(500, 1), "ok"], pay)
    async with opened(db, agent) as session:
        result = await session.run("go")
        assert (result.status, paid, len(rows(db, "Tool.Admitted"))) == ("waiting", [1], 1)
    async with opened(db, agent) as session:
        before = rows(db)
        assert (await session.resume(), (await session.view()).status, rows(db)) == (
            result,
            "waiting",
            before,
        )
        await session.approve(result.approvals[0].call_id)
        assert (await session.resume()).unknown == []
    assert paid == [1, 500]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("feedback", [None, "too much"])
async def test_each_answer_reaches_only_its_call_in_any_order(db, pay, paid, order, feedback):
    agent = agent_of([pays(100, 200, 300), "ok"], pay)
    async with opened(db, agent) as session:
        ids = [approval.call_id for approval in (await session.run("go")).approvals]
    for at in order:
        async with opened(db) as controller:
            first = await (
                controller.decline(ids[at], feedback=feedback) if at == 1 else controller.approve(ids[at])
            )
            assert await controller.approve(ids[at]) == await controller.decline(ids[at]) == first
    async with opened(db, agent) as session:
        assert (await session.resume()).status == ("completed" if feedback else "declined")
    assert (sorted(paid), outcomes(db)) == ([100, 300], ["ok", "declined", "ok"])
    assert not feedback or feedback in agent.model.saw("tool")[1]


async def test_a_plain_decline_ends_the_turn_without_the_other_answers(db, pay, paid):
    async with opened(db, agent_of([pays(100, 200), "ok"], pay)) as session:
        first, second = (await session.run("go")).approvals
        await session.decline(first.call_id)
        assert (await session.resume()).status == "declined"
        assert await session.approve(second.call_id) == "withdrawn"
        assert (await session.run("next")).status == "completed"
        with pytest.raises(NotFound):
            await session.approve("no such call")
    assert (paid, outcomes(db)) == ([], ["declined", "cancelled"])


@pytest.mark.parametrize(("always", "status"), [(False, "waiting"), (True, "completed")])
async def test_an_approval_covers_one_call_unless_it_says_always(db, pay, always, status):
    agent = agent_of([pays(100), pays(100), "ok"], pay)
    async with opened(db, agent) as session:
        await session.approve((await session.run("go")).approvals[0].call_id, always=always)
    async with opened(db, agent) as session:
        assert (await session.resume()).status == status


async def test_an_approval_from_elsewhere_reaches_a_running_step(db):
    ran = anyio.Event()

    @tool(approval=True)
    async def gated():
        ran.set()

    @tool
    async def free():
        await controller.approve((await controller.view()).approvals[0].call_id)
        await ran.wait()

    async with (
        opened(db, agent_of([asks("gated", "free"), "ok"], gated, free)) as session,
        opened(db) as controller,
    ):
        assert (await session.run("go")).status == "completed"


async def test_input_waits_behind_an_approval_and_a_parked_turn_holds_no_task(db, pay):
    agent = agent_of([pays(100), "one", "two"], pay)
    async with opened(db, agent) as session:
        await anyio.wait_all_tasks_blocked()
        tasks = len(anyio.get_running_tasks())
        waiting = await session.run("go")
        assert await session.run("then this") == waiting
        await session.send("steer", mode="steer")
        await anyio.wait_all_tasks_blocked()
        assert len(anyio.get_running_tasks()) == tasks
        await session.approve(waiting.approvals[0].call_id)
        assert (await session.resume()).text == "one"
        await until(session, "Turn.Ended", 2)
    assert agent.model.saw("user") == ["go", "steer", "then this"]


@pytest.fixture
def wire(paid):
    @tool
    def wire(to: str, cents: int = 1):
        paid.append(to)
        if len(paid) == 1:
            raise OutcomeUnknown("the bank hung up")

    return wire


@pytest.mark.parametrize("again", ['{ "to" : "a" }', '{"cents": 1, "to": "a"}'])
async def test_repeating_an_unknown_call_is_gated_until_one_repeat_is_approved(db, wire, paid, again):
    repeat = asks(ToolCall("wire", again))
    agent = agent_of([asks(call("wire", to="a")), asks(call("wire", to="b")), repeat, repeat, "ok"], wire)
    async with opened(db, agent) as session:
        [approval] = (await session.run("go")).approvals
        assert (approval.reason, paid) == ("repeat", ["a", "b"])
        await session.approve(approval.call_id)
        assert (await session.resume()).status == "completed"


async def test_a_person_resolves_an_unknown_call_and_the_model_is_told(db, wire):
    once = asks(call("wire", to="a"))
    agent = agent_of([once, "hm", once, "ok"], wire)
    async with opened(db, agent) as session, opened(db) as controller:
        [unknown] = (await session.run("go")).unknown
        assert (
            await controller.resolve(unknown.call_id, "cancelled", "never arrived")
        ).outcome == "cancelled"
        assert (await controller.resolve(unknown.call_id, "ok")).outcome == "cancelled"
        assert (await session.view()).calls[0].status == "cancelled"
        assert (await session.run("again")).status == "completed"
        with pytest.raises(NotFound):
            await session.resolve((await session.view()).calls[1].call_id)
    assert "[cancelled] never arrived" in agent.model.saw("user")[1]


@pytest.mark.parametrize(
    ("finding", "outcome"),
    [
        ("paid", "ok"),
        (NOT_RUN, "cancelled"),
        (None, "unknown"),
        (OSError(), "unknown"),
        (Stopped("half"), "interrupted"),
    ],
)
async def test_a_reconcile_hook_finds_out_what_a_crash_hid(db, finding, outcome):
    def look_up(cents):
        assert cents == 5
        if isinstance(finding, BaseException):
            raise finding
        return finding

    @tool(reconcile=look_up)
    async def pay(cents: int):
        await anyio.sleep_forever()

    agent = agent_of([pays(5), "ok"], pay)
    async with opened(db, agent) as session:
        await session.send("go")
        await until(session, "Tool.Admitted")
    async with opened(db, agent) as session:
        await session.resume()
    assert (outcomes(db), len(rows(db, "Tool.Admitted"))) == ([outcome], 1)
