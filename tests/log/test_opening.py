import os
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import pytest

from onceward import Coordinator
from onceward_eventlog import database, errors, schema
from onceward_eventlog.events import SessionCreated
from onceward_eventlog.reader import Reader
from onceward_eventlog.writer import Append, Writer


def sql(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def ours(path):
    with closing(Writer(database.prepare(path))) as writer:
        writer.append([Append(str(n), 0, 0, [SessionCreated("k" * 500)]) for n in range(50)])


def newer(path):
    ours(path)
    sql(path, "PRAGMA user_version=99")


def cut_short(path):
    ours(path)
    os.truncate(path, path.stat().st_size // 2)


def scrambled(path):
    ours(path)
    content = path.read_bytes()
    path.write_bytes(content[:100] + b"\xff" * 1900 + content[2000:])


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (
            lambda path: path.write_text("Dear diary,\n" * 100),
            errors.NotOurDatabase,
            "not an Onceward database",
        ),
        (lambda path: path.write_text("\n"), errors.NotOurDatabase, "not an Onceward database"),
        (lambda path: sql(path, "CREATE TABLE events (x)"), errors.NotOurDatabase, "another program"),
        (
            lambda path: sql(path, "PRAGMA journal_mode=WAL; CREATE TABLE t (x)"),
            errors.NotOurDatabase,
            "another",
        ),
        (lambda path: path.mkdir(), errors.NotOurDatabase, "folder"),
        (newer, errors.DatabaseTooNew, "upgrade"),
        (cut_short, errors.DatabaseDamaged, "damaged"),
        (scrambled, errors.DatabaseDamaged, "damaged"),
    ],
)
@pytest.mark.anyio
async def test_a_file_that_we_cannot_use_is_named_and_left_untouched(db, make, error, cause):
    make(db)
    before, names = files(db.parent), set(db.parent.iterdir())
    with pytest.raises(error, match=cause):
        async with Coordinator(db):
            pass
    assert (files(db.parent), set(db.parent.iterdir())) == (before, names)


def test_a_strangers_leftover_wal_is_not_folded_into_their_file(db):
    crash = (
        "import os, sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.executescript(sys.argv[2]); os._exit(0)"
    )
    subprocess.run(
        [sys.executable, "-c", crash, db, "PRAGMA journal_mode=WAL; CREATE TABLE t (x)"], check=True
    )
    before = files(db.parent)
    with pytest.raises(errors.NotOurDatabase):
        database.prepare(db)
    assert all(files(db.parent)[name] == before[name] for name in ("app.db", "app.db-wal"))


def test_places_that_cannot_hold_a_log_are_refused(db, monkeypatch):
    for location, cause in [(db / "x.db", "does not exist"), (":memory:", "needs a path")]:
        with pytest.raises(errors.DatabaseUnwritable, match=cause):
            database.prepare(location)
    with pytest.raises(errors.DatabaseUnwritable, match="does not exist"):
        database.prepare(db, create=False)
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere, so modes would not show it
    with pytest.raises(errors.DatabaseUnwritable, match="read-only"):
        database.prepare(db)
    assert files(db.parent) == {}


@pytest.mark.skipif(sys.platform == "win32", reason="reads POSIX mounts")
def test_a_network_drive_is_refused(tmp_path, monkeypatch):
    (home := tmp_path.resolve() / "my home").mkdir()
    mounts = tmp_path / "mounts"
    mounts.write_text(f"/dev/a / ext4 rw 0 0\nserver:/h {home.parent}/my\\040home nfs4 rw 0 0\n")
    monkeypatch.setattr(database, "_MOUNTS", mounts)
    with pytest.raises(errors.DatabaseUnwritable, match="network drive"):
        database.prepare(home / "app.db")
    assert database.prepare(tmp_path / "app.db").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX modes")
def test_the_file_and_its_side_files_are_private(tmp_path):
    path = database.prepare(tmp_path / "odd ?#%20 name é.db")
    with closing(Writer(path)) as writer:
        writer.append([Append("s", 0, 0, [SessionCreated("k")])])
        modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}
    assert modes == {f"odd ?#%20 name é.db{end}": 0o600 for end in ("", "-wal", "-shm")}


def test_every_connection_syncs_fully_and_never_checkpoints_by_itself(db):
    with closing(Reader(database.prepare(db))) as reader:
        settings = [
            reader.query(f"PRAGMA {name}")[0][0]
            for name in ("journal_mode", "synchronous", "fullfsync", "wal_autocheckpoint")
        ]
    assert settings == ["wal", 2, 1, 0]


RACER = """
import sys, sqlite_utils
from onceward_eventlog import database, events, writer
for line in sys.stdin:
    log = writer.Writer(database.prepare(line.strip()))
    log.append([writer.Append(sys.argv[1], 0, 0, [events.SessionCreated("k")])])
    log.close()
    print("done", flush=True)
"""


def test_processes_that_race_to_create_the_file_all_succeed(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    racers = [subprocess.Popen([sys.executable, "-c", RACER, str(n)], **pipes) for n in range(4)]
    try:
        for attempt in range(25):
            for racer in racers:
                print(tmp_path / f"{attempt}.db", file=racer.stdin)
            assert [racer.stdout.readline() for racer in racers] == ["done\n"] * 4
            with closing(Reader(tmp_path / f"{attempt}.db")) as reader:
                assert len(reader.sessions()) == 4
                assert reader.query("PRAGMA auto_vacuum") == [(2,)]
    finally:
        for racer in racers:
            racer.communicate()


def test_a_migration_is_all_or_nothing(db, monkeypatch):
    ours(db)
    step = "CREATE TABLE added (x)"
    monkeypatch.setattr(schema, "FORMATS", (*schema.FORMATS, (step, "not SQL")))
    with pytest.raises(errors.LogError):
        database.prepare(db)
    monkeypatch.setattr(schema, "FORMATS", (*schema.FORMATS[:-1], (step,)))
    with closing(Reader(database.prepare(db))) as reader:
        assert reader.query("PRAGMA user_version") == [(len(schema.FORMATS),)]
        assert (reader.query("SELECT * FROM added"), len(reader.sessions())) == ([], 50)
