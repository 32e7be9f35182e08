import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest


def test_an_app_imports_its_siblings(onceward, folder):
    (folder / "host").mkdir()
    (folder / "app.py").rename(folder / "host" / "tools.py")
    (folder / "host" / "json.py").write_text("print('loading')\nfrom tools import agent as bot\n")
    assert onceward("run", "host/json.py:bot", "hi", "--json").json["text"] == "heard hi"


def test_an_app_can_be_a_module(onceward):
    assert onceward("run", "app:agent", "hi").out == "heard hi\n"


def test_an_app_that_changes_folder_does_not_move_the_database(onceward, folder):
    (folder / "elsewhere").mkdir()
    (folder / "moving.py").write_text("import os\nfrom app import agent\nos.chdir('elsewhere')\n")
    for words in (["run", "moving.py", "hi"], ["resume", "moving.py"], ["replay", "moving.py"]):
        assert onceward(*words).code == 0
        os.chdir(folder)
    assert onceward("doctor", "moving.py", "--json").json["sessions"] == 1
    assert os.listdir(folder / "elsewhere") == []


@pytest.mark.parametrize(
    "source",
    [
        "deps = 'mine'",
        "def deps(): return 'mine'",
        "async def deps(): return 'mine'",
        "import contextlib\n@contextlib.contextmanager\ndef deps(): yield 'mine'",
        "import contextlib\n@contextlib.asynccontextmanager\nasync def deps(): yield 'mine'",
    ],
)
def test_tools_get_the_deps(onceward, folder, source):
    (folder / "wiring.py").write_text(source)
    assert onceward("run", "app.py", "whoami", "--deps", "wiring.py:deps").out == "ok: mine\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py:agent", "hi"], ["no file missing.py"]),
        (["missing:agent", "hi"], ["No module named 'missing'"]),
        (["app.py:agnet", "hi"], ["try app.py:agent"]),
        (["app.py:TOOLS", "hi"], ["not an onceward.Agent"]),
        (["broken.py", "hi"], ["ZeroDivisionError", "broken.py, line 2"]),
        (["Hello there", "app.py"], ["FILE.py:NAME"]),
        (["app.py"], ["an agent and a prompt"]),
        (["app.py", "--model", "nobody:x"], ["an agent and a prompt"]),
        (["app.py", " "], ["must not be empty"]),
        (["app.py", "hi", "--session", ""], ["must not be empty"]),
        (["app.py", "hi", "--id", "1"], ["--session"]),
        (["app.py", "hi", "--image", "app.py"], ["not a PNG"]),
        (["app.py", "hi", "--base-url", "unused"], ["--model"]),
        (["--model", "gpt", "hi"], ["PROVIDER:NAME"]),
        (["--wat"], ["--wat", "onceward run --help"]),
    ],
)
def test_a_bad_start_is_one_line_and_makes_no_database(onceward, folder, arguments, words):
    (folder / "broken.py").write_text("x = 1\n1 / 0\n")
    onceward("run", *arguments).refused(2, *words)
    assert not (folder / "onceward.db").exists()


def test_a_database_must_be_a_file(onceward):
    onceward("run", "app.py", "hi", "--db", ":memory:").refused(1, "is no file")


def test_debugging_shows_the_traceback(onceward, folder, monkeypatch):
    (folder / "broken.py").write_text("1 / 0\n")
    monkeypatch.setenv("ONCEWARD_DEBUG", "1")
    assert 'broken.py", line 1' in onceward("run", "broken.py", "hi").err


def test_a_model_name_needs_no_python_file(onceward):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            chunk = {"choices": [{"index": 0, "delta": {"content": "Hello."}, "finish_reason": "stop"}]}
            self.send_response(200)
            self.send_header("content-type", "text/event-stream")
            self.end_headers()
            self.wfile.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1?key=hunter2"
        done = onceward(
            "chat", "--model", "openai:tiny", "--base-url", url, "--instructions", "Be brief.", stdin="hi"
        )
    assert (done.code, done.out) == (0, "Hello.\n")
    assert requests[0]["model"] == "tiny" and requests[0]["messages"][0]["content"] == "Be brief."
    assert "--base-url URL" in done.err and "hunter2" not in done.err


@pytest.mark.parametrize("option", [["--db", "x.db"], ["--session", "a"], ["--json"]])
def test_a_shared_option_before_the_command_is_told_where_it_goes(onceward, option):
    onceward(*option, "log").refused(2, f"{option[0]} goes after the command")


def test_a_stray_argument_points_to_the_commands_help(onceward):
    onceward("log", "order-17").refused(2, "(order-17). See `onceward log --help`")
