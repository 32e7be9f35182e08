"""The promise, with real processes and real signals."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import anyio
import pytest

from onceward import Coordinator
from tests.turns.support import opened, outcomes, rows

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")


@pytest.fixture
def start(tmp_path):
    children = []

    def start(action, **options):
        command = [sys.executable, Path(__file__).with_name("child.py"), action, json.dumps(options)]
        children.append(
            subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


def finish(child):
    output = child.stdout.read()
    assert child.wait() == 0
    return json.loads(output)


def killed(child):
    assert child.wait() == -signal.SIGKILL


def together(children):
    for child in children:
        assert child.stdout.readline() == "ready\n"
    for child in children:
        print(file=child.stdin, flush=True)
    return [finish(child) for child in children]


def ledger(db):
    return [line.split() for line in db.with_name("ledger").read_text().splitlines()]


def control(db, action):
    async def main():
        async with opened(db) as session:
            return await action(session)

    return anyio.run(main)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_kill_inside_the_fifth_of_five_calls_gives_five_effects_and_one_unknown(db, start, backend):
    killed(start("run", SIGKILL="tool 5", backend=backend))
    view = control(db, lambda session: session.view())
    assert (view.status, view.calls[-1].status) == ("abandoned", "abandoned")
    result = finish(start("resume", backend=backend))
    assert [number for _, number, _ in ledger(db)] == list("12345")
    assert (result["status"], [call["arguments"] for call in result["unknown"]]) == (
        "completed",
        ['{"number": 5}'],
    )
    assert outcomes(db) == ["ok"] * 4 + ["unknown"]


def test_an_idempotent_call_runs_again_under_the_same_key(db, start):
    killed(start("run", SIGKILL="tool 1", calls=1, idempotent=True))
    assert finish(start("resume", calls=1, idempotent=True))["unknown"] == []
    first, second = ledger(db)
    assert first == second and [row["attempt"] for row in rows(db, "Tool.Admitted")] == [1, 2]


def test_a_tool_declared_idempotent_only_after_the_crash_is_not_run_again(db, start):
    killed(start("run", SIGKILL="tool 1", calls=1))
    assert len(finish(start("resume", calls=1, idempotent=True))["unknown"]) == len(ledger(db)) == 1


def test_four_processes_on_one_turn_give_one_effect_a_call(db, start):
    results = together([start("run", calls=60, together=True, name=name) for name in "abcd"])
    assert all(result == results[0] for result in results) and results[0]["status"] == "completed"
    assert [int(number) for _, number, _ in ledger(db)] == list(range(1, 61))


def test_two_processes_that_race_for_a_thousand_sessions_give_a_thousand_effects(db, start):
    async def queue():
        async with Coordinator(db) as coordinator, anyio.create_task_group() as tasks:
            for number in range(1000):
                tasks.start_soon(coordinator.session(str(number)).send, "go")

    anyio.run(queue)
    together([start("resume_all", calls=1, together=True) for _ in range(2)])
    assert Counter(session for session, _, _ in ledger(db)) == Counter(map(str, range(1000)))


@pytest.mark.parametrize("place", ["model 2", "tool 2"])
def test_an_owner_woken_after_a_takeover_writes_nothing_stale(db, start, place):
    sleeper = start("run", SIGSTOP=place, calls=3, name="sleeper")
    os.waitpid(sleeper.pid, os.WUNTRACED)
    assert control(db, lambda session: session.view()).status == "running"
    assert finish(start("resume", take_over=True, calls=3, name="successor"))["text"] == "done by successor"
    before = rows(db)
    sleeper.send_signal(signal.SIGCONT)
    assert finish(sleeper)["text"] == "done by successor"
    late = [(row["type"], row["text"]) for row in rows(db)[len(before) :]]
    assert late == ([("Tool.Resolved", "paid")] if place == "tool 2" else [])
    assert [number for _, number, _ in ledger(db)] == list("123")


def test_a_follower_takes_over_as_soon_as_the_owner_dies(db, start):
    owner = start("run", SIGSTOP="tool 1", calls=2)
    os.waitpid(owner.pid, os.WUNTRACED)
    follower = start("resume", calls=2, together=True)
    assert follower.stdout.readline() == "ready\n"
    print(file=follower.stdin, flush=True)
    owner.kill()
    assert (finish(follower)["status"], outcomes(db)) == ("completed", ["unknown", "ok"])


def test_three_processes_complete_a_step_between_them(db, start):
    control(db, lambda session: session.send("go"))
    step = finish(start("model"))
    assert finish(start("tool", handle=step["calls"][0])) == "ok"
    assert finish(start("seal", handle=step)) == {"next_step": 2, "result": None}
    assert len(ledger(db)) == len(rows(db, "Step.Claimed")) == 1


@pytest.mark.parametrize("options", [{"SIGKILL": "model 1"}, {"SIGKILL": "tool 1", "idempotent": True}])
def test_three_recoveries_with_no_progress_end_the_turn(db, start, options):
    for _ in range(4):
        killed(start("run", **options))
    result = finish(start("resume", **options))
    assert result["status"] == "failed" and "3 recoveries" in result["error"]


def test_asking_again_for_the_call_that_killed_the_host_waits_for_a_person(db, start):
    killed(start("run", SIGKILL="tool 1", insists=True))
    result = finish(start("resume", SIGKILL="tool 1", insists=True))
    assert (result["status"], result["approvals"][0]["reason"], len(ledger(db))) == ("waiting", "repeat", 1)


def test_stopping_an_abandoned_turn_runs_nothing_and_needs_no_agent(db, start):
    killed(start("run", SIGKILL="tool 1", idempotent=True))
    assert control(db, lambda session: session.stop())
    result = finish(start("resume", idempotent=True))
    assert (result["status"], outcomes(db), len(ledger(db))) == ("interrupted", ["unknown"], 1)


def test_a_recorded_stop_survives_a_crash(db, start, monkeypatch):
    monkeypatch.setattr("onceward.runtime.session._STOP_WAIT_SECONDS", 0)
    owner = start("run", SIGSTOP="model 2")
    os.waitpid(owner.pid, os.WUNTRACED)
    assert control(db, lambda session: session.stop())
    owner.kill()
    assert (finish(start("resume"))["status"], len(ledger(db))) == ("interrupted", 1)
