"""Evidence that the simulator finds bugs: each is planted in the real code, and must be caught."""

import pytest

from onceward.testing.search import search
from onceward.testing.simulator import Violation, explore, play
from onceward.testing.simulator.schedules import schedules
from tests.simulator.bugs import BUGS


@pytest.mark.parametrize("bug", [name for name, bug in BUGS.items() if not bug.script])
def test_generated_schedules_catch(bug):
    plant, invariants, _ = BUGS[bug]

    def attempt(script):
        try:
            play(script)
        except Violation as violation:
            if violation.invariant in invariants:  # a bug may break other invariants too
                raise

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Violation) as caught:
        plant(patch)
        search(schedules(), attempt, count=3000, seed=0, shrink=False)
    play(caught.value.script)  # so it was the bug that broke it


@pytest.mark.parametrize("bug", [name for name, bug in BUGS.items() if bug.script])
def test_a_short_script_catches(bug, monkeypatch):
    plant, invariants, script = BUGS[bug]
    play(script)
    plant(monkeypatch)
    with pytest.raises(Violation) as caught:
        play(script)
    assert caught.value.invariant in invariants


def test_a_failure_shrinks_to_a_few_lines_and_comes_again_from_its_seed(monkeypatch):
    BUGS["an_effect_without_its_approval"].plant(monkeypatch)
    found = []
    for _ in range(2):
        with pytest.raises(Violation) as caught:
            explore(200, seed=1)
        found.append(caught.value)
    assert found[0].script == found[1].script
    assert len(found[0].script.splitlines()) <= 5
    assert "explore(200, 1)" in found[0].__notes__[-1]
    with pytest.raises(Violation, match=r"approval: gated of step \d ran without its approval"):
        play(found[0].script)
