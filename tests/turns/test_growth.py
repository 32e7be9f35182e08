"""Work that must not grow with the size of a session, or with their number. Counts only, never times."""

import anyio
import pytest

from onceward import Coordinator, tool
from onceward.core import history
from onceward.models import Message
from onceward_eventlog.writer import Writer
from tests.turns.support import agent_of, asks, call, opened


def test_a_history_is_not_copied_to_repeat_what_a_dropped_draft_added(monkeypatch):
    old = history.History(Message("user", str(number)) for number in range(100))
    result, more, other = Message("tool", "paid", answers="x"), Message("user", "more"), Message("user", "no")
    dropped = old.plus([result])

    seen, estimate = [], history.estimate
    monkeypatch.setattr(history, "estimate", lambda message: seen.append(message) or estimate(message))
    again = old.plus([result, more])
    assert seen == [result, more]
    assert again.tokens == history.History([*old, result, more]).tokens
    assert (dropped[100:], again[100:], old.plus([other])[100:]) == ([result], [result, more], [other])
    assert old.can_use("x") and not again.can_use("x")


@pytest.mark.anyio
async def test_each_approval_does_not_check_the_other_calls_again(db):
    checked = []

    @tool(approval=lambda number: not checked.append(number))
    async def pay(number: int):
        return "paid"

    agent = agent_of([asks(*(call("pay", number=number) for number in range(5))), "done"], pay)
    async with opened(db, agent) as session:
        result = await session.run("go")
        while result.approvals:
            await session.approve(result.approvals[0].call_id)
            result = await session.resume()
    assert (result.status, checked) == ("completed", [0, 1, 2, 3, 4])


@pytest.mark.anyio
async def test_a_burst_of_sessions_shares_commits_of_a_bounded_size(db, monkeypatch):
    sizes, append = [], Writer.append
    monkeypatch.setattr(Writer, "append", lambda self, batch: sizes.append(len(batch)) or append(self, batch))
    async with Coordinator(db) as coordinator, anyio.create_task_group() as tasks:
        for number in range(600):
            tasks.start_soon(coordinator.session(str(number)).send, "go")
    assert sum(sizes) == 600 and 1 < max(sizes) <= 256
