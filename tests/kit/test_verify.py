import sqlite3
import subprocess
import sys
from contextlib import closing

import anyio
import pytest
from msgspec.structs import replace

from onceward import Agent, Coordinator, LogError, tool
from onceward.models import Reply, ToolCall
from onceward.runtime import loading
from onceward.testing import ScriptedModel, verify
from onceward_eventlog.reader import Reader


@tool
def fetch() -> str:
    return "x" * 500


AGENT = Agent(
    ScriptedModel([Reply(calls=[ToolCall("fetch")]), "Done."]), tools=[fetch], shown_result_chars=100
)


async def record(db):
    async with Coordinator(db, AGENT) as coordinator:
        for name in ("a", "gone", "b"):
            await coordinator.session(name).run("Go")
        await coordinator.session("gone").delete()


@pytest.fixture
def recorded(db):
    anyio.run(record, db)
    return db


def tamper(db, statement, *parameters):
    with closing(sqlite3.connect(db, isolation_level=None)) as connection:
        for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'trigger'").fetchall():
            connection.execute(f"DROP TRIGGER {name}")
        return connection.execute(statement, parameters).fetchall()


def test_a_sound_database_passes_untouched(recorded):
    before = {file: file.is_file() and file.read_bytes() for file in recorded.parent.iterdir()}
    progress = []
    report = verify(recorded, lambda done, total: progress.append((done, total)))
    assert {file: file.is_file() and file.read_bytes() for file in recorded.parent.iterdir()} == before
    [(events,)] = tamper(recorded, "SELECT count(*) FROM events")
    assert report.to_dict() == {"ok": True, "sessions": 2, "events": events, "problems": []}
    assert progress == sorted(progress)
    assert (progress[0], progress[-1]) == ((0, events), (events, events))


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        ("DELETE FROM log WHERE stream = 1 AND seq = 4", "'a': event 4 is missing"),
        ("UPDATE log SET data = '{' WHERE stream = 1 AND seq = 2", "event 2: a Input.Admitted event cannot"),
        ("UPDATE log SET data = CAST(x'ff' AS TEXT) WHERE stream = 1 AND seq = 2", "cannot be read"),
        ("UPDATE log SET data = replace(data, 'attempt\":1', 'attempt\":2') WHERE stream = 1", "in order"),
        ("UPDATE log SET turn = 7 WHERE stream = 1 AND seq = 5", "event 5 is stored with"),
        ("UPDATE log SET token = 1 WHERE stream = 1 AND seq = 8", "event 8 is stored with"),
        ("UPDATE log SET id = NULL WHERE stream = 1 AND type = 'Tool.Admitted'", "is stored with"),
        ("UPDATE log SET position = 999 WHERE stream = 1 AND seq = 3", "event 4 comes before event 3"),
        ("DELETE FROM blobs WHERE stream = 1", "lacks its blob"),
        ("UPDATE blobs SET content = 'other' WHERE stream = 1", "does not match its digest"),
        ("UPDATE sessions SET phase = 'waiting' WHERE id = 1", "is listed as"),
        ("INSERT INTO checkpoints VALUES (1, 999, x'00')", "event 999, which is not in the log"),
        ("INSERT INTO sessions (name) VALUES ('hollow')", "has no events"),
        ("INSERT INTO blobs VALUES (99, 'd', x'00')", "belong to no session"),
    ],
)
def test_damage_is_named_and_the_other_sessions_are_still_read(recorded, damage, problem):
    tamper(recorded, damage)
    report = verify(recorded)
    [found] = report.problems
    assert problem in found
    assert not report.ok and report.sessions >= 2


def test_a_checkpoint_must_equal_a_replay(recorded):
    with closing(Reader(recorded)) as reader:
        state = loading.load(reader, "a").state
    store = "REPLACE INTO checkpoints VALUES (1, ?, ?)"
    tamper(recorded, store, state.seq, loading.save(state))
    assert verify(recorded).ok
    tamper(recorded, store, state.seq, loading.save(replace(state, allowed=("fetch",))))
    assert "differs from a replay" in verify(recorded).problems[0]


def test_any_ruined_page_is_a_problem_and_no_exception(recorded):
    sound = recorded.read_bytes()
    for start in range(2048, len(sound), 2048):
        if sound[start] in (2, 5, 10, 13) and start > 2048:  # a page of a table or an index
            recorded.write_bytes(sound[:start] + b"\xff" * 2048 + sound[start + 2048 :])
            assert not verify(recorded).ok


@pytest.mark.parametrize("content", [None, b"", b"not a database, though long enough to be taken for one"])
def test_what_is_no_database_is_refused_and_left_alone(db, content):
    if content is not None:
        db.write_bytes(content)
    with pytest.raises(LogError, match=db.name):
        verify(db)
    assert (db.read_bytes() if db.exists() else None) == content


@pytest.mark.anyio
async def test_a_database_in_use_can_be_verified(db):
    async with Coordinator(db, AGENT) as coordinator:
        await coordinator.session("first").run("Go")
        await coordinator.session("doomed").run("Go")

        async def meddle(done):
            await coordinator.session(f"new-{done}").run("Go")
            if done and (await coordinator.session("doomed").view()).cursor:
                await coordinator.session("doomed").delete()

        report = await anyio.to_thread.run_sync(
            verify, db, lambda done, _: anyio.from_thread.run(meddle, done)
        )
    assert (report.problems, report.sessions) == ([], 2)


def test_it_needs_neither_hypothesis_nor_trio(recorded):
    code = """import sys
sys.modules["hypothesis"] = sys.modules["trio"] = None
from onceward.testing import verify
assert verify(sys.argv[1]).ok"""
    subprocess.run([sys.executable, "-c", code, recorded], check=True)
