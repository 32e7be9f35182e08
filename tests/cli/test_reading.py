import json
import os
import sqlite3
from contextlib import closing

import pytest

from onceward.cli.doctor import has_wal_reset_bug

NASTY = "[bold red]x[/] [/oops] :smile: \x1b[2J\x1b]0;title\x07\x9b1m\rover\u202e"


@pytest.mark.parametrize(
    "words",
    [
        *("sessions", "show", "log", "search x", "diff", "report", "export x", "backup x", "verify", "fork"),
        *("stop", "approve c", "resolve c", "send hi", "delete -s x", "resume app.py", "replay app.py"),
    ],
)
def test_a_missing_database_is_not_created(onceward, folder, words):
    onceward(*words.split()).refused(1, "no database onceward.db")
    assert list(folder.glob("onceward*")) == []


def test_a_foreign_file_is_named_and_left_alone(onceward, folder):
    before = (folder / "app.py").read_bytes()
    onceward("sessions", "--db", "app.py").refused(1, "not an Onceward database")
    assert onceward("doctor", "--db", "app.py").code == 1
    assert (folder / "app.py").read_bytes() == before


def test_a_misspelt_session_or_call_is_an_error(onceward):
    onceward("send", "hi", "-s", "s")
    for words in ("log", "show", "stop", "search hi", "resume app.py"):
        onceward(*words.split(), "-s", "typo").refused(1, "no session 'typo'", "onceward sessions")
    onceward("approve", "typo").refused(1, "no call 'typo'")
    onceward("show", "s").refused(1, "no call 's'", "--session")


def test_markup_and_escapes_stay_text(onceward):
    arguments = json.dumps({"text": NASTY}, ensure_ascii=False)
    outputs = [
        onceward("run", "app.py", NASTY, "-s", NASTY),
        onceward("run", "app.py", f"fail {NASTY}", "-c"),
        onceward("run", "app.py", f"echo {json.dumps({'text': NASTY})};; echo {arguments}", "-c"),
        onceward("run", "app.py", f"pay {json.dumps({'to': NASTY})}", "-c"),
        *(
            onceward(*words.split())
            for words in ("sessions", "show", "log --all", "search smile", "doctor", "stop")
        ),
        onceward("run", NASTY + ".py", "hi"),
    ]
    for done in outputs:
        shown = done.out + done.err
        assert "[bold red]x[/] [/oops] :smile: " in shown
        assert not set(shown) & set("\x1b\x07\x9b\r\u202e"), shown
    assert onceward("sessions", "--json").json[0]["name"] == NASTY


def test_a_line_break_cannot_forge_a_log_line(onceward):
    onceward("run", "app.py", "hi\n  99 00:00:00  Turn.Ended", "-s", "a\nb")
    assert len(onceward("log", "--all", "--full").out.splitlines()) == len(
        onceward("log", "--json").out.splitlines()
    )


def test_output_survives_a_narrow_encoding(spawn, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    child = spawn("run", "app.py", 'echo {"text": "\\u65e5"}')
    assert (child.communicate()[0], child.returncode) == ("ok: \\u65e5\n", 0)


def test_sessions_page_and_filter(onceward, monkeypatch):
    monkeypatch.setenv("ONCEWARD_DB", "other.db")
    for name in "abc":
        onceward("send", "hi", "-s", name)
    first = onceward("sessions", "--limit", "2")
    assert [line.split()[:2] for line in first.out.splitlines()[1:]] == [["c", "ready"], ["b", "ready"]]
    assert [it["name"] for it in onceward(*first.err.split()[2:], "--json").json] == ["a"]
    assert onceward("sessions", "--status", "idle", "--db", "other.db", "--json").json == []


def test_show_gives_the_whole_of_a_large_result(onceward):
    onceward("run", "app.py", 'echo {"text": "abc", "times": 40000}')
    [call] = onceward("show", "--json").json["calls"]
    assert onceward("show", call["call_id"]).out == "abc" * 40000 + "\n"


def test_search_finds_the_session(onceward):
    onceward("send", "the blue whale", "-s", "sea")
    onceward("send", "the blue sky", "-s", "air")
    assert [hit["session"] for hit in onceward("search", "blue", "whale", "--json").json] == ["sea"]
    assert onceward("search", "whale", "-s", "air").out == "Nothing found.\n"


def test_a_session_moves_between_databases(onceward):
    onceward("run", "app.py", "hi", "-s", "s")
    assert onceward("export", "s.jsonl", "--json").json == {"session": "s", "path": "s.jsonl"}
    onceward("export", "s.jsonl").refused(1, "exists already")
    onceward("import", "s.jsonl").refused(1, "already")
    onceward("import", "app.py").refused(1, "line 1")
    assert onceward("import", "s.jsonl", "--db", "new.db").code == 0
    assert "heard hi" in onceward("show", "--db", "new.db").out


def test_delete_needs_a_name_and_spares_the_backup(onceward):
    onceward("send", "hi", "-s", "s")
    assert onceward("backup", "copy.db").code == 0
    onceward("delete").refused(2, "--session")
    assert onceward("delete", "-s", "s").code == 0
    assert onceward("sessions", "--json").json == []
    assert len(onceward("sessions", "--db", "copy.db", "--json").json) == 1


def test_fork_exclude_and_compact_change_what_the_model_sees(onceward):
    def messages():
        return onceward("show", "-s", "child", "--json").json["messages"]

    for prompt in ("one", "two"):
        onceward("run", "app.py", prompt, "-s", "s")
    assert onceward("fork", "child", "--step", "1", "--json").json == {"session": "child", "parent": "s"}
    assert [message["text"] for message in messages()] == ["one", "heard one"]
    assert onceward("exclude", str(messages()[0]["seq"])).code == 0
    assert messages()[0]["mark"] == "excluded"
    assert onceward("compact", "app.py").code == 0
    assert messages()[0]["mark"] == "summary"


def test_diff_shows_and_undo_reverts_a_turn(onceward, folder):
    saves = (json.dumps({"path": path, "text": "new\x1b\r\n"}) for path in ("a.txt", "b.txt"))
    onceward("run", "app.py:coder", ";;".join(f"save {it}" for it in saves))
    assert "+new\\x1b" in onceward("diff").out and "+new\x1b\r\n" in onceward("diff", "--raw").out
    assert [it["path"] for it in onceward("diff", "--step", "1", "--json").json["changes"]] == [
        "a.txt",
        "b.txt",
    ]
    (folder / "work" / "b.txt").write_text("mine")
    done = onceward("undo", "app.py:coder")
    assert done.code == 1 and "restored a.txt" in done.out and "left b.txt" in done.out
    assert os.listdir(folder / "work") == ["b.txt"]


def test_doctor_gives_each_setting_its_source(onceward, monkeypatch, folder):
    monkeypatch.setenv("ONCEWARD_BUDGET_TOKENS", "77")
    monkeypatch.setenv("ONCEWARD_DB", "mine.db")
    done = onceward("doctor", "app.py:bounded", "--json")
    settings = {it["name"]: (it["value"], it["source"]) for it in done.json["settings"]}
    assert settings["db"] == ("mine.db", "ONCEWARD_DB")
    assert settings["budget.tokens"] == (77, "ONCEWARD_BUDGET_TOKENS")
    assert settings["budget.steps"] == (1, "agent")
    assert settings["budget.seconds"] == (None, "default")
    assert done.code == 0 and not (folder / "mine.db").exists()
    onceward("send", "hi", "-s", "s")
    assert "journal_mode=wal, synchronous=FULL" in onceward("doctor").out


def test_doctor_names_every_bad_setting(onceward, monkeypatch):
    monkeypatch.setenv("ONCEWARD_BUDGET_STEPS", "0")
    monkeypatch.setenv("ONCEWARD_BUDGET_SECS", "5")
    done = onceward("doctor")
    assert done.code == 2 and "_STEPS='0'" in done.err and "_SECS is not" in done.err


def test_the_wal_reset_bug_is_known_by_version():
    assert all(map(has_wal_reset_bug, [(3, 40, 1), (3, 44, 5), (3, 45, 0), (3, 50, 6), (3, 51, 2)]))
    assert not any(map(has_wal_reset_bug, [(3, 44, 6), (3, 50, 7), (3, 51, 3), (3, 54, 1)]))


def test_verify_finds_damage(onceward):
    onceward("run", "app.py", "hi")
    assert onceward("verify").out.startswith("Sound: 1 session")
    with closing(sqlite3.connect("onceward.db")) as connection, connection:
        connection.execute("UPDATE sessions SET turns = 9")
    done = onceward("verify", "--json")
    assert (done.code, len(done.json["problems"])) == (7, 1)


def test_replay_finds_a_changed_agent(onceward):
    onceward("run", "app.py", "hi")
    assert onceward("replay", "app.py").code == 0
    done = onceward("replay", "app.py", "--instructions", "Be rude.")
    assert done.code == 7 and "+Be rude." in done.out
