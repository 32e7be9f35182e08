import pytest

from onceward_tools.workspace.snapshots import Snapshots


@pytest.fixture(autouse=True)
def no_global_ignore_rules(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture
def root(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "app.db-snapshots"


@pytest.fixture
def snapshots(store):
    return Snapshots(store, "one")
