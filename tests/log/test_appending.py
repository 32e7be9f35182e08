import json
import sqlite3
from contextlib import closing

import pytest

from onceward_eventlog import codec, database, errors, upkeep
from onceward_eventlog import events as e
from onceward_eventlog.reader import Reader
from onceward_eventlog.writer import Append, Refused, Stored, Writer


@pytest.fixture
def writer(db):
    with closing(Writer(database.prepare(db))) as writer:
        assert writer.append([Append("s", 0, 0, [e.SessionCreated("k"), e.StepClaimed(1, 2, "a")])]) == [
            Stored(1, 2)
        ]
        yield writer


@pytest.fixture
def reader(writer):
    with closing(Reader(writer.path)) as reader:
        yield reader


def note(text="x"):
    return e.CommandPrompted(text)


def test_each_append_of_a_commit_is_judged_alone(writer, reader):
    admission = e.ToolAdmitted("c", 1, "a")
    answers = writer.append(
        [
            Append("s", 1, 1, [note("behind")]),
            Append("s", 1, 2, [note("stale")], token=1),
            Append("s", 1, 2, [admission], token=2),
            Append("s", 1, 3, [note("lost with its duplicate"), admission], token=2),
            Append("s", 1, 3, [*[note("so are many")] * 200, admission]),
            Append("s", 0, 0, [e.SessionCreated("again")]),
            Append("s", 7, 3, [note("meant for a deleted namesake")]),
            Append("new", 0, 0, [admission, admission]),
            Append("s", 1, 3, [note("needs no token")]),
        ]
    )
    duplicate = Refused("duplicate", "c/1", 3)
    behind = Refused("behind")
    assert answers == [
        behind,
        Refused("fenced"),
        Stored(1, 3),
        duplicate,
        duplicate,
        behind,
        behind,
        Refused("duplicate"),
        Stored(1, 4),
    ]
    assert list(reader.events(1, after=2)) == [admission, note("needs no token")]
    assert reader.stream("new") == 0


def test_a_claim_moves_the_fence(writer):
    assert writer.append([Append("s", 1, 2, [e.StepClaimed(1, 3, "b")], token=2)]) == [Stored(1, 3)]
    assert writer.append([Append("s", 1, 3, [note()], token=2)]) == [Refused("fenced")]


def test_any_sqlite_client_reads_the_events_and_none_can_change_them(writer):
    with closing(sqlite3.connect(writer.path)) as client:
        rows = client.execute("SELECT session, seq, type, data FROM events").fetchall()
        assert rows[0] == ("s", 1, "Session.Created", '{"key":"k"}')
        for statement in ("UPDATE log SET data = '{}'", "DELETE FROM log"):
            with pytest.raises(sqlite3.IntegrityError, match="append-only"):
                client.execute(statement)


def test_waiting_for_the_write_lock_is_bounded(writer, monkeypatch):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0.01)
    with closing(Writer(writer.path)) as other, other.transaction(), pytest.raises(errors.DatabaseBusy):
        writer.append([Append("s", 1, 2, [note()])])
    assert writer.append([Append("s", 1, 2, [note()])]) == [Stored(1, 3)]


def test_the_wal_is_reused(writer):
    for after in range(2, 302):
        writer.append([Append("s", 1, after, [note("x" * 100_000)])])
    assert writer.path.with_name("app.db-wal").stat().st_size < 10_000_000 < writer.path.stat().st_size


def test_writers_that_come_and_go_do_not_grow_the_wal_without_bound(writer):
    for after in range(2, 42):
        with closing(Writer(writer.path)) as brief:
            brief.append([Append("s", 1, after, [note("x" * 500_000)])])
    assert writer.path.with_name("app.db-wal").stat().st_size < 10_000_000


def test_a_missing_event_is_never_skipped(writer, reader):
    writer.append([Append("s", 1, 2, [note()])])
    writer.connection.executescript("DROP TRIGGER log_leaves_with_its_session; DELETE FROM log WHERE seq = 2")
    with pytest.raises(errors.DatabaseDamaged, match="lacks its event 2"):
        list(reader.events(1))


@pytest.mark.parametrize(
    "data",
    [
        {"call": None, "approved": True},
        {"call": "c", "approved": "false"},
        {"call": "c"},
        {"call": "c", "approved": True, "more": 1},
        [],
    ],
)
def test_a_damaged_event_is_not_coerced(data):
    with pytest.raises(errors.DatabaseDamaged, match=r"Approval\.Decided"):
        codec.decode("Approval.Decided", 1, json.dumps(data))


@pytest.mark.parametrize(("tag", "version"), [("Session.Created", 2), ("Session.Teleported", 1)])
def test_an_event_from_a_newer_release_is_named(tag, version):
    with pytest.raises(errors.DatabaseTooNew, match=tag):
        codec.decode(tag, version, '{"key":"k"}')


@pytest.fixture
def rival(writer):
    with closing(Writer(writer.path)) as rival:
        yield rival


def test_an_append_that_follows_our_own_is_one_statement(writer):
    statements = []
    writer.connection.set_trace_callback(statements.append)
    assert writer.append([Append("s", 1, 2, [note(), note()], token=2)]) == [Stored(1, 4)]
    assert len(statements) == 1


@pytest.mark.parametrize("count", [1, 200])
def test_a_head_that_a_rival_moved_refuses_the_append_and_spares_the_rest(writer, rival, reader, count):
    writer.append([Append("t", 0, 0, [e.SessionCreated("k")])])
    rival.append([Append("s", 1, 2, [e.StepClaimed(1, 3, "b")], token=2)])
    answers = writer.append([Append("t", 2, 1, [note()] * count), Append("s", 1, 2, [note()], token=2)])
    assert answers == [Stored(2, 4 + count), Refused("fenced")]
    assert list(reader.events(1, after=2)) == [e.StepClaimed(1, 3, "b")]
    assert list(reader.events(2, after=1)) == [note()] * count


def test_nothing_is_appended_to_a_session_that_moved_on_and_was_deleted(writer, rival, reader):
    rival.append([Append("s", 1, 2, [note(), note()])])
    assert upkeep.delete(rival, 1, 4, "k")
    assert writer.append([Append("s", 1, 2, [note()])]) == [Refused("behind")]
    assert reader.query("SELECT type FROM log") == [(upkeep.TOMBSTONE,)]


def test_a_commit_that_was_rolled_back_leaves_no_head_to_append_after(writer, reader, monkeypatch):
    def fail(*arguments):
        raise sqlite3.OperationalError("disk on fire")

    with monkeypatch.context() as patch, pytest.raises(errors.LogError):
        patch.setattr(Writer, "_store_beside", fail)
        writer.append([Append("s", 1, 2, [note()], checkpoint=b"x")])
    assert writer.append([Append("s", 1, 3, [note()])]) == [Refused("behind")]
    assert reader.position() == 2


def test_appends_that_share_a_statement_keep_their_order_and_their_own_columns(writer, reader):
    writer.append([Append("t", 0, 0, [e.SessionCreated("k")])])
    answers = writer.append(
        [
            Append("t", 2, 1, [e.TurnStarted(1), note()]),
            Append("s", 1, 2, [note(), e.StepClaimed(2, 4, "a")], token=2),
        ]
    )
    assert answers == [Stored(2, 5), Stored(1, 7)]
    rows = reader.query("SELECT session, seq, turn, token FROM events WHERE position > 3 ORDER BY position")
    assert rows == [("t", 2, 1, 0), ("t", 3, 1, 0), ("s", 3, 0, 2), ("s", 4, 0, 4)]


def test_an_event_that_cannot_be_stored_fails_alone(writer):
    writer.append([Append("t", 0, 0, [e.SessionCreated("k")])])
    answers = writer.append([Append("t", 2, 1, [note()]), Append("s", 1, 2, [note("\ud800")])])
    assert answers == [Stored(2, 4), Refused("unstorable")]
