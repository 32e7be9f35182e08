"""The comparison's Onceward runner does the work that it is timed for. Counts only, never times."""

import importlib
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")]


@pytest.fixture
def measures(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("peers.measures")


@pytest.fixture
def bench(measures, tmp_path):
    shim = importlib.import_module("peers.install").sync_shim(tmp_path)
    return measures.Bench({"onceward": Path(sys.executable)}, tmp_path, shim)


@pytest.fixture(params=["async", "sync"])
def entry(measures, request):
    return measures.Entry("onceward", (request.param,))


def test_every_step_and_call_of_the_job_is_run(measures, bench, entry):
    with measures.site(bench, entry) as site:
        report = site.run(sessions=3, steps=5, calls=2)
    assert (report["steps"], report["results"], report["cut_at"]) == (3 * 5, 3 * 4 * 2, None)


def test_a_job_that_runs_out_of_time_says_so(measures, bench, entry):
    with measures.site(bench, entry) as site:
        assert site.run(steps=5, cap_seconds=-1)["cut_at"] == 1


def test_resuming_repeats_only_the_model_call_that_was_killed(measures, bench, entry):
    with measures.site(bench, entry) as site:
        assert site.run(steps=6, die_in_model=6)["killed"]
        report = site.run(steps=6, resume=True)
    assert (report["steps"], report["results"]) == (1, 0)


def test_five_calls_killed_in_the_fifth_have_five_effects(measures, bench, entry):
    assert measures.effects(bench, entry, total=5).value == 5


def test_a_step_of_one_call_takes_two_syncs(measures, bench, entry):
    if not bench.shim:
        pytest.skip("needs Linux and a C compiler")
    assert measures.syncs_a_step(bench, entry, steps=50).value == pytest.approx(2, abs=0.1)
