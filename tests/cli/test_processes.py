"""Real processes, signals and terminals."""

import json
import os
import signal
import subprocess
import sys

import pytest

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals or a pseudo-terminal")


def test_a_killed_run_resumes_with_no_session_named(onceward, hanging, effects):
    child = hanging()
    onceward("run", "app.py", "a later session, which is done")
    child.kill()
    child.wait()
    [ailing] = onceward("doctor", "app.py:agent", "--json").json["attention"]
    assert ailing["needs"][0]["commands"][0] == f"onceward resume app.py:agent --session {ailing['session']}"

    done = onceward("resume", "app.py:agent")
    assert done.code == 0 and done.out.startswith("unknown: ") and "onceward resolve" in done.err
    assert effects() == ["hang"]
    assert "after its owner died" in onceward("log").out

    call = onceward("show", "--json").json["unknown"][0]["call_id"]
    assert call in onceward("doctor").out
    assert onceward("resolve", call, "ok", "--result", "it did").code == 0
    onceward("resolve", call, "cancelled").refused(1, "as ok already")
    onceward("resolve", call, "ok", "--result", "a correction").refused(1, "another result")
    assert onceward("resolve", call, "ok", "--result", "it did").code == onceward("resolve", call).code == 0
    assert onceward("show", call).out == "it did\n"
    assert onceward("doctor", "--json").json["attention"] == []


@posix
def test_ctrl_c_is_a_stop(onceward, hanging):
    child = hanging("--json")
    onceward("send", "later")
    child.send_signal(signal.SIGINT)
    out, err = child.communicate()
    assert (child.returncode, json.loads(out)["status"], err) == (130, "interrupted", "")
    view = onceward("show", "--json").json
    assert (view["status"], view["ending"], len(view["inbox"])) == ("idle", "interrupted", 1)


@posix
def test_a_second_ctrl_c_does_not_wait_for_a_stuck_thread(onceward, hanging):
    child = hanging(tool="stuck")
    child.send_signal(signal.SIGINT)
    assert any("Ctrl-C leaves at once" in line for line in child.stderr)
    child.send_signal(signal.SIGINT)
    assert (child.wait(), child.stderr.read()) == (130, "")
    assert onceward("sessions", "--json").json[0]["unknown"] == 1


@posix
@pytest.mark.slow  # waits out the grace period
def test_sigterm_is_a_hand_off(onceward, hanging):
    child = hanging()
    child.terminate()
    assert child.wait() == 143
    assert "Turn.StopRequested" not in onceward("log").out
    assert onceward("resume", "app.py").code == 0


def test_another_process_stops_a_run(onceward, hanging):
    child = hanging("--session", "s")
    onceward("delete", "--session", "s").refused(1, "stop it first")
    assert onceward("stop", "--json").json == {"session": "s", "stopped": True}
    assert child.wait() == 130


def test_a_live_owner_is_ousted_on_request(onceward, hanging, effects):
    hanging()
    result = onceward("resume", "app.py", "--take-over", "--json").json
    assert (result["status"], len(result["unknown"]), effects()) == ("completed", 1, ["hang"])


def test_follow_prints_what_another_process_stores(onceward, spawn):
    onceward("send", "one", "--session", "s")
    child = spawn("log", "--follow", "--json", "--after", "1")
    assert json.loads(child.stdout.readline())["data"]["text"] == "one"
    onceward("send", "two")
    assert json.loads(child.stdout.readline())["data"]["text"] == "two"
    child.stdout.close()
    onceward("send", "three")
    assert child.stderr.read() == ""
    assert child.wait() == 1


@posix
def test_a_run_whose_reader_has_gone_exits_as_any_other_command(onceward, spawn):
    for prompt in ("one", "two", "three"):  # so that an answer is due while a turn runs
        onceward("send", prompt, "-s", "s")
    reading, writing = os.pipe()
    os.close(reading)
    child = spawn("resume", "app.py", stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (child.stderr.read(), child.wait()) == ("", 1)


def test_the_demo_pays_once_and_leaves_nothing(onceward, folder, monkeypatch):
    (folder / "temp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder / "temp"))
    (folder / "anyio.py").write_text("raise SystemExit")
    before = set(folder.rglob("*"))
    story = onceward("demo", "--json").json
    assert story["ledger"] == [f"order 17: $42 charged by process {story['killed_pid']}"]
    assert (story["status_after_kill"], story["result"]["status"]) == ("abandoned", "completed")
    assert [call["name"] for call in story["result"]["unknown"]] == ["charge"]
    assert "one payment" in onceward("demo").out
    assert set(folder.rglob("*")) == before


@posix
def test_a_soak_that_finds_nothing_leaves_nothing(onceward, folder, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    done = onceward("soak", "--kills", "3", "--json")
    assert (done.code, done.json["problems"]) == (0, []) and done.json["kills"] >= 3
    assert list(folder.glob("*soak*")) == []


def test_json_output_loads_nothing_heavy(onceward):
    onceward("send", "hi", "--session", "s")
    program = """import sys
from onceward.cli.program import execute
execute(["sessions", "--json"])
print({"rich", "openai", "anthropic", "hypothesis", "sqlite_utils"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()[1] == "set()"


class Terminal:
    def __init__(self, spawn, *arguments):
        self._ours, theirs = os.openpty()
        self.child = spawn(*arguments, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        self._unread = b""

    def until(self, text):
        while text.encode() not in self._unread:
            more = os.read(self._ours, 4096)
            assert more, self._unread  # at the end, macOS reads nothing where Linux raises
            self._unread += more
        shown, _, self._unread = self._unread.partition(text.encode())
        return shown.decode()

    def answer(self, question, keys):
        shown = self.until(question)
        os.write(self._ours, keys.encode())
        return shown


@posix
def test_a_terminal_is_asked_and_shown_the_whole_arguments(spawn, effects):
    long = "x" * 500 + "END"
    prompt = ";;".join(f"pay {json.dumps({'to': to})}" for to in (long + "\x9b2J", "bob", "cy", "di"))
    terminal = Terminal(spawn, "run", "app.py", prompt)
    shown = terminal.answer("Run it?", "\n")
    assert long in shown and "\x9b" not in shown
    terminal.answer("Run it?", "f\n")
    terminal.answer("Tell the model", "too long\n")
    terminal.answer("Run it?", "y\n")
    terminal.answer("Run it?", "a\n")
    assert terminal.until("completed").count("ok: paid di") == 1
    assert (terminal.child.wait(), sorted(effects())) == (0, ["bob", "cy", "di"])


@posix
def test_what_was_typed_before_a_call_was_shown_does_not_approve_it(spawn, effects):
    terminal = Terminal(spawn, "run", "app.py", 'pay {"to": "ann"};;pay {"to": "bob"}')
    terminal.answer("Run it?", "y\ny\n")
    terminal.answer("Run it?", "n\n")
    terminal.child.wait()
    assert effects() == ["ann"]


@posix
def test_chat_outlives_a_stop_and_a_decline(spawn, effects):
    terminal = Terminal(spawn, "chat", "app.py")
    terminal.answer("> ", 'pay {"to": "ann"}\n')
    terminal.until("[f]eedback")
    terminal.child.send_signal(signal.SIGINT)
    terminal.until("interrupted")
    terminal.answer("> ", 'pay {"to": "bob"}\n')
    terminal.answer("Run it?", "n\n")
    terminal.until("declined")
    terminal.answer("> ", "hello\n")
    terminal.until("heard hello")
    terminal.answer("> ", "\x04")
    terminal.until("To go on")
    assert (terminal.child.wait(), effects()) == (0, [])


@posix
def test_tables_keep_names_whole_at_eighty_columns(onceward, spawn, monkeypatch):
    name = "customer-7f3c2a10-5b1e-4c7d-9a11-0123456789ab"
    onceward("send", "hello", "-s", name)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("ONCEWARD_BUDGET_TOKENS", "5")
    shown = Terminal(spawn, "sessions").until("hello")
    assert name in shown and "ready" in shown
    assert "ONCEWARD_BUDGET_TOKENS" in Terminal(spawn, "doctor", "app.py").until("SQLite")
