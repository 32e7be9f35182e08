import subprocess
import sys
from collections import Counter

import pytest
from click.testing import CliRunner

from onceward.testing.search import search
from onceward.testing.simulator import explore, play
from onceward.testing.simulator.__main__ import main
from onceward.testing.simulator.moves import Caller
from onceward.testing.simulator.schedules import schedules
from onceward_eventlog.codec import EVENT_TYPES
from tests.simulator.bugs import BUGS

RACE = """
    set order {order}
    replies pay+post+put gated
    A run &
    B takeover &
    C resume &
    wait 0.75
    A crash
    B stop &
    C send
"""


def outcomes(ledger):
    return [call.outcome for story in ledger.stories.values() for call in story.calls.values()]


def test_generated_schedules_break_no_invariant_and_reach_everything():
    moves = {name for name in vars(Caller) if not name.startswith("_")} - {"finish", "prove"}
    faults = ("crash", "pause", "takeover", "clock jump", "model retry", "power before commit")
    faults += ("busy before commit", "full before commit", "doubt before commit")
    wanted = {f"move {name}" for name in moves} | {f"fault {name}" for name in faults}
    wanted |= {
        f"event {tag}" for tag in EVENT_TYPES if tag != "Workspace.Undone"
    }  # rare; it has a script below
    reached = Counter()
    for seed in range(20):
        reached += explore(100, seed)
        if seed >= 2 and wanted <= reached.keys():
            break
    assert wanted - reached.keys() == set()


def test_a_seed_gives_the_same_schedules_in_another_program():
    code = (
        "from onceward.testing.search import search\n"
        "from onceward.testing.simulator.schedules import schedules\n"
        "search(schedules(), print, 50, 7, False)"
    )
    here = []
    search(schedules(), here.append, 50, 7, False)
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n".join(here) + "\n"


def test_a_script_always_gives_the_same_log_and_the_order_changes_it():
    def log(order):
        return repr([story.events for story in play(RACE.format(order=order)).stories.values()])

    assert log(1) == log(1)
    assert len({log(order) for order in range(6)}) > 1


@pytest.mark.parametrize(
    ("fault", "outcome", "effects"),
    [
        ("crash before Tool.Admitted", "ok", 1),
        ("crash after Tool.Admitted", "unknown", 0),
        ("crash before Tool.Settled", "unknown", 1),
        ("blackout after effect", "unknown", 1),
        ("doubt before Tool.Admitted", "unknown", 0),
        ("full before Tool.Settled", "ok", 1),
        ("busy before Tool.Settled", "ok", 1),
    ],
)
def test_a_fault_strikes_where_it_is_laid(fault, outcome, effects):
    [story] = play(f"replies pay pay \n A {fault} \n A run \n wait 1.25").stories.values()
    first = next(iter(story.calls.values()))
    assert (first.outcome, first.effects) == (outcome, effects)


def test_a_power_cut_in_a_commit_sometimes_keeps_it_and_sometimes_tears_it():
    script = "set order {} \n replies pay \n A power before Tool.Settled \n A run \n wait 2"
    assert {outcomes(play(script.format(order)))[0] for order in range(12)} == {"ok", "unknown"}


def test_an_ousted_owner_that_wakes_records_only_its_result():
    script = "replies pay \n A run \n wait 0.5 \n A pause \n B takeover \n wait 2 \n wake"
    [story] = play(script).stories.values()
    [call] = story.calls.values()
    assert (call.outcome, call.resolved, call.effects) == ("unknown", "tool", 1)


def test_an_undo_that_crashes_is_finished_once():
    reached = Counter()
    play("replies edit \n A run \n wait 2 \n A crash before Workspace.Undone \n A undo \n B undo", reached)
    assert reached["event Workspace.Undone"] == reached["fault crash before commit"] == 1


@pytest.mark.parametrize(
    "line",
    [
        *(
            "A dance",
            "A",
            "set colour red",
            "A explode before commit",
            "A crash before lunch",
            "replies tango",
        ),
        *("set lock On", "set budget step:2", "set concurrent 0", "wait -1", "A stop now"),
        *("A:other crash", "A:other crash before commit"),
    ],
)
def test_a_line_that_means_nothing_is_refused(line):
    with pytest.raises(ValueError, match="cannot read the line"):
        play(line)


def test_the_command_prints_what_it_reached():
    command = [sys.executable, "-W", "error", "-m", "onceward.testing.simulator", "--schedules", "20"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "20 of 20\n")
    assert "event Tool.Admitted" in done.stdout
    assert "20 schedules from seed 0" in done.stdout


def test_the_command_shows_a_violation_with_its_script(tmp_path, monkeypatch):
    BUGS["a_started_call_run_again"].plant(monkeypatch)
    (script := tmp_path / "script").write_text("replies pay\nA run\nwait 0.75\nA crash\n")
    result = CliRunner().invoke(main, ["--script", str(script)])
    assert result.exit_code == 1
    assert "at-most-once: pay of step 1 ran twice\n    replies pay\n    A run" in result.output


def test_the_command_names_a_line_that_it_cannot_read(tmp_path):
    (script := tmp_path / "script").write_text("A dance")
    result = CliRunner().invoke(main, ["--script", str(script)])
    assert (result.exit_code, "cannot read the line 'A dance'" in result.output) == (2, True)
