"""`check_crash_safety`, used as a user would."""

import asyncio
import subprocess
import sys
import threading

import anyio
import pytest
from attrs import evolve

from onceward import NOT_RUN, Agent, ToolContext, command, tool
from onceward.core import calls
from onceward.models import Reply, ToolCall
from onceward.testing import Scenario, ScriptedModel, check_crash_safety
from tests.simulator.bugs import BUGS, rewrite


def asks(*steps):
    """A model that asks for each step's tools in turn, then answers."""
    return ScriptedModel(
        [*(Reply(calls=[ToolCall(name) for name in step.split()]) for step in steps), "Done."]
    )


def paying(*, keyed=False, seen=None, model=None, approve=lambda approval: True, **options):
    def scenario():
        payments = {}

        @tool(**options)
        def pay(ctx: ToolContext) -> str:
            payments[ctx.idempotency_key if keyed else len(payments)] = 500
            return "paid"

        def check(result):
            if seen is not None:
                seen.add((result.status, len(payments), len(result.unknown)))
            assert len(payments) <= 1, "paid twice"

        agent = Agent(model=model or asks("pay"), tools=[pay])
        return Scenario(agent=agent, prompt="Pay", check=check, approve=approve)

    return scenario


def test_it_crashes_on_both_sides_of_the_effect():
    seen = set()
    runs = check_crash_safety(paying(seen=seen), schedules=0)
    assert seen == {("completed", 1, 0), ("completed", 0, 1), ("completed", 1, 1)}
    assert runs >= 8


def test_a_tool_that_falsely_claims_to_be_idempotent_is_caught():
    with pytest.raises(AssertionError, match="paid twice") as caught:
        check_crash_safety(paying(idempotent=True))
    assert "crash before the commit of Tool.Settled(pay)" in str(caught.value)


def test_a_tool_that_is_truly_idempotent_always_completes():
    seen = set()
    check_crash_safety(paying(idempotent=True, keyed=True, seen=seen))
    assert seen == {("completed", 1, 0)}


def test_a_reconcile_hook_that_lies_is_caught():
    def again_if_it_never_ran(request):
        last = request.messages[-1]
        return (
            Reply(calls=[ToolCall("pay")]) if last.role == "user" or last.outcome == "cancelled" else "Done."
        )

    with pytest.raises(AssertionError, match="paid twice"):
        check_crash_safety(paying(model=ScriptedModel(again_if_it_never_ran), reconcile=lambda: NOT_RUN))


def test_a_bug_that_needs_two_faults_is_found_and_shrunk():
    def scenario():
        attempts = []

        @tool(idempotent=True)
        def pay(ctx: ToolContext) -> None:
            attempts.append(ctx.attempt)

        agent = Agent(model=asks("pay"), tools=[pay])
        return Scenario(agent=agent, prompt="Pay", check=lambda result: max(attempts) < 3)

    check_crash_safety(scenario, schedules=0)
    with pytest.raises(AssertionError, match="check returned False") as caught:
        check_crash_safety(scenario, schedules=300)
    assert str(caught.value).count("the commit of") == 2


def test_a_gated_tool_is_approved_by_default():
    seen = set()
    check_crash_safety(paying(approval=True, idempotent=True, keyed=True, seen=seen), schedules=10)
    assert seen == {("completed", 1, 0)}


def test_an_approval_predicate_may_change_its_mind_once_a_call_is_admitted():
    def scenario():
        payments = []

        @tool(approval=lambda: bool(payments))
        async def pay() -> None:
            payments.append(500)

        return Scenario(agent=Agent(model=asks("pay pay"), tools=[pay]), prompt="Pay")

    check_crash_safety(scenario, schedules=5)


@pytest.mark.parametrize("approval", [True, lambda: True])
@pytest.mark.parametrize(
    ("function", "ignored"),
    [(calls.passes_gate, "rule.gated"), (Agent.rule, "tool.needs_approval(arguments)")],
)
def test_a_gate_that_is_ignored_is_caught(monkeypatch, approval, function, ignored):
    rewrite(monkeypatch, function, ignored, "False")
    with pytest.raises(AssertionError, match="pay of step 1 ran without its approval"):
        check_crash_safety(paying(approval=approval))


def test_a_check_that_fails_through_pytest_names_its_faults_too():
    def check(result):
        if result.unknown:
            pytest.fail("in doubt")  # not an Exception

    with pytest.raises(pytest.fail.Exception) as caught:
        check_crash_safety(lambda: evolve(paying()(), check=check))
    assert "Faults:\n  crash after the commit of Model.Replied" in caught.exconly()


@pytest.mark.parametrize(("answer", "status"), [(False, "declined"), ("Too much.", "completed")])
def test_a_scenario_can_decline(answer, status):
    seen = set()
    check_crash_safety(paying(approval=True, approve=lambda approval: answer, seen=seen), schedules=10)
    assert seen == {(status, 0, 0)}


def test_the_repeat_of_an_unknown_call_is_never_approved():
    def insists(request):
        return "Done." if request.messages[-1].outcome == "ok" else Reply(calls=[ToolCall("pay")])

    seen = set()
    check_crash_safety(paying(model=ScriptedModel(insists), approval=True, seen=seen), schedules=10)
    assert ("waiting", 1, 1) in seen


def test_tools_may_use_asyncio_threads_files_and_deps(tmp_path):
    def scenario():
        (file := tmp_path / "lines").write_text("")

        def write(word):
            with file.open("a") as lines:
                lines.write(f"{word}\n")

        @tool
        async def first(ctx: ToolContext) -> None:
            await asyncio.sleep(0.001)
            await asyncio.to_thread(ctx.deps, "first")

        @tool
        def second(ctx: ToolContext) -> None:
            assert threading.current_thread() is not threading.main_thread()
            ctx.wait(0.003)
            ctx.deps("second")

        @tool
        async def third(ctx: ToolContext) -> None:
            ctx.deps("third")

        async def check(result):
            await asyncio.sleep(0)
            words, doubted = file.read_text().split(), {call.name for call in result.unknown}
            assert len(words) == len(set(words))
            assert {*words, *doubted} == {"first", "second", "third"}

        agent = Agent(model=asks("first second", "third"), tools=[first, second, third])
        return Scenario(agent=agent, prompt="Go", check=check, deps=write)

    assert check_crash_safety(scenario, schedules=15) > 25


def test_a_command_is_crashed_too_and_trio_can_be_the_loop():
    counts = set()

    def scenario():
        runs = []

        @command
        async def ship(ctx, text):
            await anyio.sleep(0)
            runs.append(text)
            await ctx.prompt("Say so")

        agent = Agent(model=asks(), commands=[ship])
        return Scenario(agent=agent, prompt="/ship it", check=lambda result: counts.add(len(runs)))

    check_crash_safety(scenario, schedules=5, backend="trio")
    assert counts == {0, 1}


def test_our_own_invariants_are_checked_with_no_help_from_the_scenario(monkeypatch):
    BUGS["a_started_call_run_again"].plant(monkeypatch)
    with pytest.raises(AssertionError, match="at-most-once: pay of step 1 ran twice"):
        check_crash_safety(paying(keyed=True))


def test_a_turn_that_never_ends_fails_the_check():
    @tool
    async def pay() -> None:
        await anyio.sleep_forever()

    with pytest.raises(AssertionError, match=r"neither ended nor waited within 0\.05 s\nFaults: none"):
        check_crash_safety(
            lambda: Scenario(agent=Agent(model=asks("pay"), tools=[pay]), prompt="Go"), timeout=0.05
        )


def test_misuse_is_named():
    with pytest.raises(TypeError, match="a function that returns a Scenario"):
        check_crash_safety(paying()())
    with pytest.raises(TypeError, match="must return a Scenario, not None"):
        check_crash_safety(lambda: None)
    with pytest.raises(AssertionError, match="approve must return True, False or feedback"):
        check_crash_safety(paying(approval=True, approve=lambda approval: None))


def test_hypothesis_is_needed_only_to_search_and_its_absence_names_the_fix():
    code = (
        "import sys; sys.modules['hypothesis'] = sys.modules['trio'] = None\n"
        "from onceward.testing import check_crash_safety\n"
        "check_crash_safety(print)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.endswith("ImportError: this needs Hypothesis: pip install hypothesis\n")
