import json
import os
import shutil
import subprocess
import sys

import pytest

from onceward import BadSetting
from onceward.testing.soak import soak
from onceward.testing.soak.judge import judge

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGSTOP")


@pytest.fixture(scope="module")
def soaked(tmp_path_factory):
    folder, progress = tmp_path_factory.mktemp("soak"), []
    return folder, soak(folder, kills=30, on_progress=lambda *done: progress.append(done)), progress


def test_a_short_soak_finds_no_violation(soaked):
    _, report, progress = soaked
    assert report.problems == []
    assert report.kills == 30 and report.pauses and report.effects and report.turns
    assert progress == [(done, 30) for done in range(1, 31)]


@pytest.mark.parametrize(
    ("forge", "problem"),
    [
        (lambda session, call, attempt: ["effect", session, call, attempt], "took effect"),
        (lambda session, call, attempt: ["effect", session, call, 99], "no admission"),
        (lambda session, call, attempt: ["input", session, "lost", 2], "lacks what was acknowledged"),
        (
            lambda session, call, attempt: ["turn", "lost", 1, ["completed", ""]],
            "lacks what was acknowledged",
        ),
    ],
)
def test_the_judge_sees_a_ledger_that_the_log_cannot_explain(soaked, tmp_path, forge, problem):
    folder = shutil.copytree(soaked[0], tmp_path / "copy")
    with (folder / "soak.ledger").open("r+") as ledger:
        effect = next(entry for entry in map(json.loads, ledger.readlines()) if entry[0] == "effect")
        print(json.dumps(forge(*effect[1:])), file=ledger)
    assert any(problem in found for found in judge(folder)[1])


def test_it_never_reuses_a_database(soaked):
    with pytest.raises(FileExistsError):
        soak(soaked[0])


@pytest.mark.parametrize("option", [{"kills": 0}, {"processes": 0}, {"processes": 1000}])
def test_bad_numbers_are_refused(tmp_path, option):
    with pytest.raises(BadSetting):
        soak(tmp_path, **option)


@pytest.mark.slow
def test_it_catches_a_tool_that_runs_again(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "from msgspec.structs import replace\n"
        "from onceward import Agent\n"
        "rule = Agent.rule\n"
        "Agent.rule = lambda agent, call: replace(rule(agent, call), idempotent=True)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert any("took effect 2 times" in problem for problem in soak(tmp_path, kills=100).problems)


@pytest.mark.slow
def test_it_runs_from_the_command_line():
    command = [sys.executable, "-m", "onceward", "soak", "--kills", "200", "--seed", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "No violation" in done.stdout and " 0 takeovers" not in done.stdout
