import json
import shlex
import sys

import pytest

PAY = 'pay {"to": "ann"}'


def suggested(text, word):
    """The arguments of the first printed command that starts with `word`, as a shell reads them."""
    lines = (line.strip() for line in text.splitlines())
    return shlex.split(next(line for line in lines if line.startswith(f"onceward {word}")))[1:]


def test_stdout_gets_the_answer_alone(onceward):
    done = onceward("run", "app.py:agent", 'echo {"text": "hi"}')
    assert (done.code, done.out) == (0, "ok: hi\n")
    assert "→ echo" in done.err and "completed" in done.err


def test_json_is_one_value_whatever_tools_print(onceward):
    done = onceward("run", "app.py:agent", "noisy", "--json")
    assert (done.json["status"], done.json["text"]) == ("completed", "ok: quiet")
    assert sorted(done.err.splitlines()) == ["from a child", "from print", "from the descriptor"]


def test_each_run_is_a_new_session_unless_continued(onceward):
    results = [onceward("run", "app.py", "hi", "--json", *more).json for more in ((), (), ("-c",))]
    assert [result["turn"] for result in results] == [1, 1, 2]
    assert results[0]["session"] != results[1]["session"] == results[2]["session"]


def test_a_run_with_an_id_is_safe_to_repeat(onceward):
    for _ in range(2):
        done = onceward("run", "app.py", "-", "--session", "s", "--id", "once", stdin="piped")
        assert done.out == "heard piped\n"
    assert onceward("sessions", "--json").json[0]["turns"] == 1


def test_a_failed_turn_gives_its_cause_and_code(onceward):
    done = onceward("run", "app.py", "fail badly")
    assert (done.code, done.out) == (4, "") and "failed: fail badly" in done.err


def test_the_environment_overrides_only_the_bounds_that_it_sets(onceward, monkeypatch):
    prompt = 'echo {"text": "hi"}'
    done = onceward("run", "app.py:bounded", prompt, "--json")
    assert (done.code, done.json["bound"]) == (6, "steps")
    monkeypatch.setenv("ONCEWARD_BUDGET_STEPS", "5")
    assert onceward("run", "app.py:bounded", prompt).code == 0
    events = map(json.loads, onceward("log", "--json").out.splitlines())
    [budget] = [event["data"]["budget"] for event in events if event["type"] == "Turn.Started"]
    assert (budget["steps"], budget["tokens"]) == (5, 1000)


@pytest.mark.parametrize(("name", "value"), [("TOKENS", "lots"), ("SECONDS", "inf"), ("TOKEN", "5")])
def test_a_bad_budget_refuses_to_start(onceward, monkeypatch, folder, name, value):
    monkeypatch.setenv(f"ONCEWARD_BUDGET_{name}", value)
    onceward("run", "app.py", "hi").refused(2, f"ONCEWARD_BUDGET_{name}")
    assert not (folder / "onceward.db").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="reads POSIX quoting")
def test_the_printed_commands_finish_a_waiting_turn(onceward, effects):
    waiting = onceward("run", "app.py:agent", PAY, "--session", "it's $HOME; a", "--db", "my file.db")
    assert (waiting.code, effects()) == (3, []) and '{"to": "ann"}' in waiting.err
    assert onceward(*suggested(waiting.err, "approve")).code == 0
    assert effects() == []
    assert onceward(*suggested(waiting.err, "resume")).out == "ok: paid ann\n"
    assert effects() == ["ann"]


@pytest.mark.skipif(sys.platform == "win32", reason="reads POSIX quoting")
def test_instructions_of_several_lines_stay_readable_in_a_printed_command(onceward):
    done = onceward("run", "app.py", PAY, "--instructions", "Be brief.\nDon't guess.")
    assert r"--instructions $'Be brief.\x0aDon\x27t guess.' " in done.err


def waiting_call(onceward, session):
    return onceward("run", "app.py", PAY, "-s", session, "--json").json["approvals"][0]["call_id"]


def test_approve_finds_its_session_and_can_resume(onceward, effects):
    call = waiting_call(onceward, "first")
    waiting_call(onceward, "second")
    result = onceward("approve", call, "--resume", "app.py", "--json").json
    assert (result["session"], result["status"], effects()) == ("first", "completed", ["ann"])
    assert onceward("approve", call).code == 0
    onceward("decline", call).refused(1, "approved already")


def test_an_answer_is_not_recorded_if_the_agent_does_not_load(onceward):
    onceward("approve", waiting_call(onceward, "s"), "--resume", "nowhere.py").refused(2, "nowhere.py")
    assert onceward("show", "--json").json["status"] == "waiting"


def test_a_decline_ends_the_turn_unless_it_has_feedback(onceward, effects):
    assert onceward("decline", waiting_call(onceward, "a"), "--resume", "app.py").code == 5
    done = onceward("decline", waiting_call(onceward, "b"), "--feedback", "too much", "--resume", "app.py")
    assert done.code == 0 and "too much" in done.out and effects() == []


def test_a_call_that_two_sessions_hold_needs_a_choice(onceward):
    call = waiting_call(onceward, "original")
    onceward("export", "s.jsonl")
    onceward("import", "s.jsonl", "--session", "copy")
    onceward("approve", call).refused(2, "'original'", "'copy'", "--session")
    onceward("stop").refused(2, "--session")


def test_resume_drains_the_queue(onceward):
    receipts = [onceward("send", word, "-s", "s", "--json").json for word in ("one", "two", "three")]
    assert onceward("withdraw", receipts[1]["id"]).code == 0
    onceward("withdraw", receipts[1]["id"]).refused(1, "not in the inbox")
    assert onceward("resume", "app.py").out == "heard one\nheard three\n"
    assert onceward("resume", "app.py").out == "heard three\n"


def test_a_queued_turn_that_waits_decides_the_exit_code(onceward):
    for prompt in ("one", PAY):
        onceward("send", prompt, "-s", "s")
    done = onceward("resume", "app.py", "--json")
    assert (done.code, done.json["turn"]) == (3, 2)


def test_a_steer_joins_the_open_turn(onceward):
    call = waiting_call(onceward, "s")
    onceward("send", "--steer", "hurry")
    result = onceward("approve", call, "--resume", "app.py", "--json").json
    assert (result["turn"], result["text"]) == (1, "heard hurry")


def test_input_that_a_stop_holds_runs_only_when_asked(onceward):
    waiting_call(onceward, "s")
    onceward("send", "later")
    assert "--queued" in onceward("stop").err
    assert onceward("resume", "app.py").code == 130
    assert onceward("resume", "app.py", "--queued").out == "heard later\n"
    assert onceward("stop", "--json").json == {"session": "s", "stopped": False}


def test_resume_all_leaves_nothing_half_done(onceward):
    for session, prompt in (("a", "one"), ("a", "two"), ("b", "fail")):
        onceward("send", prompt, "-s", session)
    done = onceward("resume", "app.py", "--all", "--json")
    assert done.code == 4
    assert {it["session"]: (it["turn"], it["status"]) for it in done.json} == {
        "a": (2, "completed"),
        "b": (1, "failed"),
    }
    assert onceward("resume", "app.py", "--all", "--json").json == []


def test_chat_takes_a_line_a_prompt(onceward):
    done = onceward("chat", "app.py", stdin="one\n\n/ping x\n/help\n/compact\n/nothing\n/exit\nunread\n")
    assert (done.code, done.out) == (0, "heard one\npong x\nheard /nothing\n")
    assert "Answer at once." in done.err and "Summarised" in done.err


def test_chat_from_a_pipe_never_takes_a_line_as_an_approval(onceward, effects):
    assert onceward("chat", "app.py", stdin=f"{PAY}\ny\n").code == 3
    assert effects() == []
