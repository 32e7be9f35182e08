import os

import anyio
import pytest

from onceward import Coordinator, NotFound, SessionBusy, tool
from onceward_eventlog.errors import BadExport, SessionExists
from tests.turns.support import agent_of, asks, opened, rows, until

pytestmark = pytest.mark.anyio


@tool
async def hang():
    await anyio.sleep_forever()


@tool
def big():
    return "zebra\u2028" + os.urandom(1_000_000).hex()


async def test_a_backup_of_a_running_turn_opens_and_resumes(db, tmp_path):
    agent = agent_of([asks("hang"), "ok"], hang)
    async with Coordinator(db, agent, grace_seconds=0) as coordinator:
        await coordinator.session("s").send("go")
        await until(coordinator.session("s"), "Tool.Admitted")
        await coordinator.backup(tmp_path / "copy.db")
        with pytest.raises(FileExistsError):
            await coordinator.backup(db)
        async with opened(tmp_path / "copy.db", agent) as copy:
            assert len((await copy.resume()).unknown) == 1


@pytest.fixture
async def exported(db, tmp_path):
    async with opened(db, agent_of([asks("big"), asks("hang")], big, hang)) as session:
        await session.send("go")
        await until(session, "Tool.Admitted", 2)
        await session.export(tmp_path / "s.jsonl")
    return tmp_path / "s.jsonl"


async def test_an_import_is_whole_and_runs_nothing(db, exported, tmp_path):
    agent = agent_of(lambda request: "ok", big, hang)
    async with Coordinator(tmp_path / "other.db", agent) as coordinator:
        session = await coordinator.import_session(exported)
        view = await session.view()
        assert (view.status, agent.model.requests) == ("ready", [])
        assert rows(tmp_path / "other.db")[: len(rows(db)) - 1] == rows(db)[:-1]
        assert len((await session.result(view.calls[0].call_id)).text) == 2_000_006
        assert len((await session.resume()).unknown) == 1
        with pytest.raises(SessionExists):
            await coordinator.import_session(exported)
        assert (await coordinator.import_session(exported, name="twin")).name == "twin"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda lines: [], "line 1"),
        (lambda lines: lines[:-1], "not whole"),
        (lambda lines: lines[:5], "not whole"),
        (lambda lines: lines[:3] + lines[4:], "line 4"),
        (lambda lines: [*lines[:-1], lines[-1][:900]], "line"),
        (lambda lines: [*lines[:-1], lines[-1].replace(b"emVicm", b"emVicn")], "digest"),
        (lambda lines: [line.replace(b'"attempt":1', b'"attempt":2') for line in lines], "cannot be"),
        (
            lambda lines: [line.replace(b'"onceward_export":1', b'"onceward_export":2') for line in lines],
            "newer",
        ),
        (lambda lines: [lines[0].replace(b'"blobs":1', b'"blobs":0'), *lines[1:-1]], "missing"),
    ],
)
async def test_a_damaged_export_is_named_and_imports_nothing(exported, tmp_path, damage, cause):
    exported.write_bytes(b"\n".join(damage(exported.read_bytes().splitlines())))
    async with Coordinator(tmp_path / "other.db") as coordinator:
        with pytest.raises(BadExport, match=cause):
            await coordinator.import_session(exported)
        assert await coordinator.sessions() == []


async def test_deleting_gives_the_disk_back_and_leaves_no_word_behind(db):
    def used():
        return sum(file.stat().st_size for file in db.parent.glob("app.db*"))

    agent = agent_of([asks("big", "big", "big"), "ok"], big)
    async with Coordinator(db, agent) as coordinator:
        await coordinator.session("kept").send("an okapi", start=False)
        await coordinator.session("s").run("a giraffe")
        assert len(await coordinator.search("giraffe")) == 1
        position, before = await coordinator.position(), used()
        await coordinator.session("s").delete()
        assert used() < before / 20
        assert [len(await coordinator.search(word)) for word in ("giraffe", "okapi")] == [0, 1]
        assert [info.name for info in await coordinator.sessions()] == ["kept"]
        with pytest.raises(NotFound):
            await coordinator.session("s").delete()
        await coordinator.session("new").send("hi", start=False)
        assert [record.seq async for record in coordinator.events(after=position, follow=False)] == [1, 2]
    assert not any(word in db.read_bytes() for word in (b"giraffe", b"zebra"))


async def test_a_running_session_is_not_deleted_and_a_reused_name_starts_afresh(db):
    agent = agent_of([asks("hang"), "ok"], hang)
    async with opened(db, agent) as session, opened(db) as other:
        await session.send("go")
        await until(session, "Tool.Admitted")
        with pytest.raises(SessionBusy):
            await other.delete()
        await other.stop()
        await other.delete()
        await other.send("anew")
        assert [(await session.view()).cursor, (await session.view()).messages] == [2, []]


async def test_search_finds_words_and_never_reads_them_as_syntax(db):
    async with Coordinator(db, agent_of(lambda request: "Noted, Café order-17.")) as coordinator:
        await coordinator.session("a").run("refund the blue kettle")
        assert [(hit.session, hit.type) for hit in await coordinator.search("KETTLE refund")] == [
            ("a", "Input.Admitted")
        ]
        await coordinator.session("b").run("a red kettle")
        assert [hit.excerpt for hit in await coordinator.search("kettle", session="b")] == ["a red kettle"]
        assert len(await coordinator.search("cafe order-17")) == 2
        for text in ('"', "kettle OR", "text:*", "NEAR(", "", "'; DROP TABLE log; --", "\0", "\ud800"):
            assert await coordinator.search(text) == []
