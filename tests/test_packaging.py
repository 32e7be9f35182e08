"""As a user gets it: built, installed elsewhere, and run beside modules of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_install_beside_a_hosts_own_modules(tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, ROOT)
        [package] = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is no git checkout")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin") / "python"
    run(python, "-m", "pip", "install", package)

    (host := tmp_path / "host").mkdir()
    modules = {"tools.py", "coordinator.py", "eventlog.py"}
    for module in modules:
        (host / module).write_text("raise SystemExit('the host\\'s own module was imported')")
    assert "unknown" in run(python.with_name("onceward"), "demo", cwd=host)
    assert "unknown" in run(python, "-m", "onceward", "demo", cwd=host)
    assert {file.name for file in host.iterdir()} == modules
