"""The example window and a frozen app. These need the extra `ci`."""

import http.server
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from onceward.testing import verify

pytestmark = pytest.mark.slow


@contextmanager
def window(db, part, *options):
    command = [
        sys.executable,
        Path(__file__).with_name("chat_user.py"),
        part,
        db.parent,
        "--db",
        db,
        *options,
    ]
    environment = {**os.environ, "QT_QPA_PLATFORM": "offscreen", "OPENAI_API_KEY": "unused"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_the_window_recovers_from_a_kill_and_refunds_once(db):
    with window(db, "approves_a_refund") as process:
        assert process.stdout.readline() == "refunding\n"
        process.kill()
    with window(db, "recovers") as process:
        assert process.wait() == 0
    assert db.with_suffix(".refunds.txt").read_text() == "order 17: 4200 cents\n"
    assert verify(db).ok


def test_the_window_streams_stops_declines_and_shows_markup_as_text(db):
    with window(db, "stops_and_declines") as process:
        assert process.wait() == 0
    assert not db.with_suffix(".refunds.txt").exists()


def test_the_window_takes_a_provider_and_shows_its_error_as_text(db):
    class Refuses(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(b'{"error": {"message": "<b>no such model</b>"}}')

    with http.server.HTTPServer(("127.0.0.1", 0), Refuses) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            with window(db, "meets_an_error", "--model", "openai:none", "--base-url", url) as process:
                assert process.wait() == 0
        finally:
            server.shutdown()


APP = '''
import sys
from onceward import Agent, BlockingCoordinator, tool
from onceward.models import Reply, ToolCall
from onceward.testing import ScriptedModel, verify

@tool(approval=True)
def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
    """
    return a + b

def script(request):
    last = request.messages[-1]
    return Reply(calls=[ToolCall("add", '{"a": 2, "b": 3}')]) if last.role == "user" else f"Sum: {last.text}"

session = BlockingCoordinator("app.db", Agent(ScriptedModel(script), tools=[add])).session("s")
if session.view().approvals:
    session.approve(session.view().approvals[0].call_id)
    print(session.resume().text, len(BlockingCoordinator("app.db").search("sum")), verify("app.db").ok)
else:
    print(session.run("Add").status, sys.frozen)
'''


@pytest.mark.timeout(900)
def test_a_frozen_app_runs_with_no_hooks(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    build = [sys.executable, "-m", "PyInstaller", "--log-level=ERROR", "app.py"]
    environment = {**os.environ, "PYINSTALLER_CONFIG_DIR": str(tmp_path / "cache")}
    subprocess.run(build, cwd=tmp_path, env=environment, check=True)
    (tmp_path / "app.py").unlink()
    for expected in ("waiting True\n", "Sum: 5 1 True\n"):
        done = subprocess.run(
            [tmp_path / "dist" / "app" / "app"], cwd=tmp_path, capture_output=True, text=True
        )
        assert (done.stdout, done.stderr) == (expected, "")
