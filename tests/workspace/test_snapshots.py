import json
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from onceward_tools.workspace.snapshots import Change, Limits, Snapshots, SnapshotSkipped
from onceward_tools.workspace.store import Store
from tests.workspace.folders import contents, disk_bytes, git, kinds, posix_only, put


def step(snapshots, root, act, protected=()):
    start = snapshots.take(root, protected)
    act()
    return snapshots.take(root, protected, start.tree).changes


def writing(snapshots, root, files):
    return step(snapshots, root, lambda: put(root, files))


def test_created_changed_and_deleted_files_are_found_and_reverted(snapshots, root):
    put(root, {"same": "s", "edit": "one\n", "deep/gone": "g"})
    original = contents(root)

    def act():
        put(root, {"edit": "two\n", 'new/é "[*]\n.txt' if os.name == "posix" else "new/é.txt": "n"})
        shutil.rmtree(root / "deep")

    changes = step(snapshots, root, act)
    assert sorted(kinds(changes).values()) == ["changed", "created", "deleted"]
    reverted = snapshots.revert(root, [], changes)
    assert (reverted.restored, reverted.refused) == (sorted(kinds(changes)), {})
    assert contents(root) == original
    assert snapshots.revert(root, [], changes) == reverted


def test_many_files_changed_after_a_few_are_told_apart(snapshots, root):
    put(root, {"a": "0", "b": "0"})
    writing(snapshots, root, {"a": "1", "b": "1", "c": "1"})
    original, many = contents(root), {"a": "0"} | {f"{n}": f"{n}" for n in range(40)}
    changes = writing(snapshots, root, many)
    assert snapshots.revert(root, [], changes).restored == sorted(many)
    assert contents(root) == original


def test_the_same_files_give_the_same_snapshot(snapshots, root):
    empty = snapshots.take(root, [])
    assert snapshots.take(root, [], empty.tree) == empty


@posix_only
def test_the_store_is_private(snapshots, root, store):
    snapshots.take(root, [])
    assert store.stat().st_mode & 0o777 == 0o700


def test_bytes_are_exact_whatever_the_attributes_say(snapshots, root):
    attributes = "* text=auto eol=crlf ident\n*.u working-tree-encoding=UTF-16\n"
    put(root, {".gitattributes": attributes, "a": b"$Id: x $\r\nb\n", "b.u": b"abc"})
    original = contents(root)
    changes = writing(snapshots, root, {"a": b"$Id: x $\nb\n", "b.u": b"abd"})
    assert snapshots.revert(root, [], changes).restored == ["a", "b.u"]
    assert contents(root) == original


@posix_only
def test_the_users_repository_hooks_and_configuration_are_neither_touched_nor_run(
    snapshots, root, tmp_path, monkeypatch
):
    put(root, {"a": "1", ".gitattributes": "* filter=trap diff=trap\n"})
    git(root, "init")
    git(root, "add", ".")
    git(root, "commit", "-m", "first")
    trap = root / ".git/hooks/post-index-change"
    put(root, {trap: f"#!/bin/sh\ntouch {tmp_path}/ran\n"})
    trap.chmod(0o755)
    config = f'[core]\nfsmonitor={trap}\nhooksPath={trap.parent}\n[filter "trap"]\nclean={trap}\n'
    config += f'[diff "trap"]\ntextconv={trap}\n'
    put(tmp_path, {".gitconfig": config, "config/git/config": config, "work/.git/config": config})
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_DIR", str(root / ".git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(root / ".git/index"))
    original = contents(root)
    changes = writing(snapshots, root, {"a": "2"})
    assert "+2" in snapshots.patch(changes)
    assert snapshots.revert(root, [], changes).restored == ["a"]
    assert contents(root) == original
    assert not (tmp_path / "ran").exists()


def test_files_in_nested_repositories_are_ordinary_files(snapshots, root):
    put(root, {"lib/a": "1", "lib/inner/b": "1", "lib/.gitignore": "*.o\n", "was-a-file": "f"})
    git(root / "lib", "init")
    git(root / "lib/inner", "init")
    git(root, "init", "empty")

    def act():
        (root / "was-a-file").unlink()
        git(root, "init", "was-a-file")
        put(root, {"lib/a": "2", "lib/inner/b": "2", "lib/x.o": "", "empty/c": "", "was-a-file/d": ""})

    assert kinds(step(snapshots, root, act)) == {
        "lib/a": "changed",
        "lib/inner/b": "changed",
        "empty/c": "created",
        "was-a-file": "deleted",
        "was-a-file/d": "created",
    }


def test_rules_of_the_surrounding_repository_and_the_global_ones_apply(snapshots, tmp_path):
    root = tmp_path / "repo/apps/web"
    rules = "node_modules/\n/apps/*/dist\n/src\n*.log\n!keep.log\n"
    put(tmp_path, {"repo/.gitignore": rules, "repo/.git/info/exclude": "mine", "config/git/ignore": "*~"})
    root.mkdir(parents=True)
    names = ["node_modules/a", "dist/a", "src/dist", "a.log", "keep.log", "mine", "a~"]
    assert set(kinds(writing(snapshots, root, dict.fromkeys(names, "")))) == {"src/dist", "keep.log"}


def test_a_workspace_that_its_repository_ignores_is_still_recorded(snapshots, root, tmp_path):
    put(tmp_path, {".gitignore": "*\n", ".git/HEAD": ""})
    assert kinds(writing(snapshots, root, {"a": ""})) == {"a": "created"}


def test_changing_the_ignore_rules_neither_creates_nor_deletes_files(snapshots, root):
    put(root, {".gitignore": ".env\nprivate/\n", ".env": "secret", "private/a/b": "mine", "notes": "n"})
    put(root, {"cache/.gitignore": "*", "cache/data": "d"})
    original = contents(root)
    changes = writing(snapshots, root, {".gitignore": "notes\n", "cache/.gitignore": "", "new": ""})
    assert kinds(changes) == {".gitignore": "changed", "new": "created"}
    snapshots.revert(root, [], changes)
    assert contents(root) == original | {"cache/.gitignore": (b"", 0)}


def test_a_fork_does_not_take_a_newly_ignored_file_for_deleted(snapshots, root, store):
    put(root, {"notes": "n"})
    start = snapshots.take(root, [])
    snapshots.share("fork")
    put(root, {".gitignore": "notes"})
    assert kinds(Snapshots(store, "fork").take(root, [], start.tree).changes) == {".gitignore": "created"}


def test_a_file_that_crosses_the_size_limit_is_neither_created_nor_deleted(root, store):
    snapshots = Snapshots(store, "one", Limits(max_file_bytes=10))
    put(root, {"grows": "x", "shrinks": "x" * 11})
    start = snapshots.take(root, [])
    put(root, {"grows": "x" * 11, "shrinks": "x"})
    end = snapshots.take(root, [], start.tree)
    assert (start.left_out, end.left_out, end.changes) == (["shrinks"], ["grows"], [])


def test_files_that_become_readable_are_not_taken_for_new(snapshots, root):
    put(root, {"closed/a": "1", "b": "2"})
    (root / "closed").chmod(0)
    (root / "b").chmod(0)
    if os.access(root / "b", os.R_OK):
        pytest.skip("permissions do not bind this user")
    start = snapshots.take(root, [])
    (root / "closed").chmod(0o700)
    (root / "b").chmod(0o600)
    assert (start.left_out, snapshots.take(root, [], start.tree).changes) == (["b", "closed"], [])


@pytest.mark.skipif(sys.platform != "linux", reason="needs names that are not Unicode")
def test_odd_files_do_not_spoil_a_snapshot(snapshots, root):
    put(root, {"pipe": ""})
    start = snapshots.take(root, [])
    (root / "pipe").unlink()
    os.mkfifo(root / "pipe")
    put(root, {os.fsdecode(b"caf\xe9"): "", "fine": ""})
    end = snapshots.take(root, [], start.tree)
    assert kinds(end.changes) == {"fine": "created"}
    assert json.dumps(end.left_out, ensure_ascii=False).encode() == b'["caf?", "pipe"]'


def test_the_database_and_the_store_are_left_out_of_their_own_workspace(root):
    snapshots = Snapshots(root / "app.db-snapshots", "one")
    protected = [root / "app.db", root / "app.db-wal", root / "locks"]
    files = {"app.db": "1", "app.db-wal": "1", "locks/a": "", ".gitignore": "!*\n"}
    assert kinds(step(snapshots, root, lambda: put(root, files), protected)) == {".gitignore": "created"}


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        (Limits(max_files=2), "too many files"),
        (Limits(max_total_bytes=25_000), "too large"),
        (Limits(max_seconds=0), "too slow"),
    ],
)
def test_a_snapshot_past_a_limit_is_skipped_and_leaves_nothing(root, store, limits, reason):
    put(root, {name: os.urandom(10_000) for name in "abc"})
    with pytest.raises(SnapshotSkipped, match=reason):
        Snapshots(store, "one", limits).take(root, [])
    assert disk_bytes(store) < 1000


def test_other_reasons_to_skip_are_named(snapshots, root, monkeypatch):
    with pytest.raises(SnapshotSkipped, match="not a folder"):
        snapshots.take(root / "missing", [])
    with pytest.raises(SnapshotSkipped, match="earlier snapshot"):
        snapshots.take(root, [], "--output=x")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(SnapshotSkipped, match="disk space"):
        snapshots.take(root, [])
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SnapshotSkipped, match="git is not installed"):
        snapshots.take(root, [])


@pytest.mark.parametrize("name", ["index", "HEAD"])
def test_a_torn_cache_is_rebuilt(snapshots, root, store, name):
    put(root, {"a": "1"})
    start = snapshots.take(root, [])
    put(store, {f"owners/one/{name}": b"\0" * 50, "owners/one/index.lock": ""})
    put(root, {"a": "2"})
    assert kinds(snapshots.take(root, [], start.tree).changes) == {"a": "changed"}


def test_the_patch_is_the_net_change_and_git_can_apply_it(snapshots, root):
    put(root, {"a": "one\ntwo\n", "back": "same\n", "gone": "no newline"})
    original = contents(root)
    changes = writing(snapshots, root, {"a": "one\ndraft\n", "back": "other\n"})
    changes += writing(snapshots, root, {"a": "one\nfinal\n", "back": "same\n", "é b": "new\n"})
    changes += step(snapshots, root, (root / "gone").unlink)
    patch = snapshots.patch(changes)
    assert "-two\n+final\n" in patch
    assert "draft" not in patch and "back" not in patch
    git(root, "apply", "--reverse", stdin=patch.encode())
    assert contents(root) == original


def test_the_patch_summarises_binary_files_and_missing_content(snapshots, root, tmp_path):
    changes = writing(snapshots, root, {"image": b"\0\1\2"})
    patch = snapshots.patch([*changes, Change("lost", "100644 " + "1" * 40, None)])
    assert "Binary files /dev/null and b/image differ" in patch
    assert "'lost' was deleted; its content is not in the snapshot store" in patch
    assert "'image' was created" in Snapshots(tmp_path / "none", "one").patch(changes)


def test_an_edit_between_two_steps_is_not_shown_as_the_agents_and_not_reverted(snapshots, root):
    changes = writing(snapshots, root, {"a": "first\n"})
    put(root, {"a": "first\nmine\n"})
    changes += writing(snapshots, root, {"a": "first\nmine\nsecond\n"})
    added = [line for line in snapshots.patch(changes).splitlines() if line[0] == "+" and line[1] != "+"]
    assert added == ["+first", "+second"]
    assert list(snapshots.revert(root, [], changes).refused) == ["a"]
    assert (root / "a").read_text() == "first\nmine\nsecond\n"


def test_revert_refuses_files_edited_since_and_leaves_the_users_own(snapshots, root):
    put(root, {"a": "1", "b": "1", "gone": "1"})
    changes = writing(snapshots, root, {"a": "2", "b": "2", "new/c": "2"})
    changes += step(snapshots, root, (root / "gone").unlink)
    mine = {"b": "3", "gone": "3", "new/c": "3", "new/personal": "3", ".gitignore": "a\n"}
    put(root, mine)
    reverted = snapshots.revert(root, [], changes)
    assert reverted.restored == ["a"]
    assert reverted.refused == dict.fromkeys(["b", "gone", "new/c"], "was edited since")
    assert {name: file[0].decode() for name, file in contents(root).items()} == mine | {"a": "1"}


@posix_only
def test_revert_keeps_permissions(snapshots, root):
    put(root, {"secret": "1", "script": "1"})
    (root / "secret").chmod(0o600)
    (root / "script").chmod(0o750)
    changes = writing(snapshots, root, {"secret": "2"})
    changes += step(snapshots, root, lambda: (root / "script").chmod(0o640))
    snapshots.revert(root, [], changes)
    assert [(root / name).stat().st_mode & 0o777 for name in ("secret", "script")] == [0o600, 0o750]


@posix_only
def test_revert_does_not_follow_a_link_out_of_the_workspace(snapshots, root, tmp_path):
    put(root, {"src/a": "1"})
    changes = writing(snapshots, root, {"src/a": "2", "src/new": "2"})
    (root / "src").rename(tmp_path / "outside")
    (root / "src").symlink_to(tmp_path / "outside")
    outside = contents(tmp_path / "outside")
    assert snapshots.revert(root, [], changes).refused == {"src/a": "is behind a symbolic link"}
    assert contents(tmp_path / "outside") == outside


def test_revert_does_not_trust_the_recorded_paths(snapshots, root, tmp_path):
    side = writing(snapshots, root, {"a": "1"})[0].after
    paths = ["../escape", str(tmp_path / "escape"), ".git/hooks/x", "sub/.GIT/config", "app.db", "", "a\0"]
    forged = [Change(path, side, None) for path in paths] + [Change("b", "100644 HEAD:a", None)]
    before = contents(root)
    reverted = snapshots.revert(root, [root / "app.db"], forged)
    assert (reverted.restored, set(reverted.refused)) == ([], {*paths, "b"})
    assert contents(root) == before and not (tmp_path / "escape").exists()
    assert "'../escape' was deleted" in snapshots.patch(forged)


def test_revert_deletes_nothing_that_the_store_does_not_hold(snapshots, root, store):
    changes = writing(snapshots, root, {"a": "1"})
    Store(store).forget(["one"])
    assert snapshots.revert(root, [], changes).refused == {"a": "is not in the snapshot store"}
    assert (root / "a").exists()


@posix_only
@pytest.mark.parametrize("seed", range(12))
def test_any_run_of_steps_is_reverted_exactly(snapshots, root, seed):
    rng = random.Random(seed)

    def scramble():
        for _ in range(5):
            path = root.joinpath(*rng.choices("ab", k=rng.randint(1, 3)))
            for place in [*reversed(path.parents), path]:
                if place.is_relative_to(root) and (place.is_symlink() or place.is_file()):
                    place.unlink()
            shutil.rmtree(path, ignore_errors=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            kind = rng.choice(["file", "file", "link", "nothing"])
            if kind == "file":
                path.write_bytes(rng.randbytes(2))
                path.chmod(rng.choice([0o644, 0o755]))
            elif kind == "link":
                path.symlink_to(rng.choice(["a", "b", "..", "missing"]))

    scramble()
    original = contents(root)
    changes = [change for _ in range(3) for change in step(snapshots, root, scramble)]
    reverted = snapshots.revert(root, [], changes)
    assert (reverted.refused, contents(root)) == ({}, original)
    assert (snapshots.revert(root, [], changes), contents(root)) == (reverted, original)


def test_owners_share_content_and_forgetting_frees_only_what_nobody_keeps(snapshots, root, store):
    put(root, {"common": os.urandom(100_000)})
    other = Snapshots(store, "two")
    changes = writing(other, root, {"common": "small"})
    writing(snapshots, root, {"own": os.urandom(100_000)})
    assert 200_000 < disk_bytes(store) < 220_000
    Store(store).forget(["one"])
    assert disk_bytes(store) < 120_000
    assert other.revert(root, [], changes).restored == ["common"]
    Store(store).forget(["two"])
    assert disk_bytes(store) < 1000


def test_a_fork_keeps_the_snapshots_of_a_forgotten_parent(snapshots, root, store):
    put(root, {f"{n}": f"{n}" for n in range(50)})
    changes = writing(snapshots, root, {"7": "new"})
    snapshots.share("fork")
    Store(store).forget(["one"])
    assert Snapshots(store, "fork").revert(root, [], changes).restored == ["7"]
    assert (root / "7").read_text() == "7"


def test_nothing_but_a_snapshot_creates_the_store(snapshots, root, store):
    snapshots.share("fork")
    Store(store).forget(["one"])
    assert snapshots.patch([]) == ""
    with pytest.raises(SnapshotSkipped, match="is missing"):
        snapshots.revert(root, [], [])
    assert not store.exists()


def test_owners_work_and_are_forgotten_side_by_side(tmp_path, store):
    def work(name):
        root, snapshots = tmp_path / name, Snapshots(store, name)
        for round in range(3):
            put(root, {"a": f"{round}"})
            assert snapshots.revert(root, [], writing(snapshots, root, {"a": "new"})).restored == ["a"]
            Store(store).forget([name])

    with ThreadPoolExecutor() as pool:
        list(pool.map(work, "abcd"))


DYING = """
import json, os, sys
from pathlib import Path
from onceward_tools.workspace.snapshots import Change, Snapshots
from onceward_tools.workspace.store import Store

store, root, start, changes, left = json.loads(sys.argv[1])

def die(event, args):
    global left
    if event in ("os.rename", "os.remove", "subprocess.Popen") and (left := left - 1) < 0:
        os._exit(9)

snapshots = Snapshots(Path(store), "one")
sys.addaudithook(die)
snapshots.take(Path(root), [], start)
snapshots.revert(Path(root), [], [Change(*change) for change in changes])
Store(Path(store)).forget(["other"])
"""


@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.slow)])
def test_a_kill_at_any_point_is_recovered_from(tmp_path, stride):
    for point in range(3, 1000, stride):
        root, store = tmp_path / f"work{point}", tmp_path / f"store{point}"
        snapshots, other = Snapshots(store, "one"), Snapshots(store, "other")
        put(root, {"a": "1", "b": "1"})
        original = contents(root)
        other.take(root, [])
        changes = writing(snapshots, root, {"a": "2", "b": "2", "c": "2"})
        start = snapshots.take(root, []).tree
        put(root, {"mine": "m"})
        job = json.dumps([str(store), str(root), start, changes, point])
        status = subprocess.run([sys.executable, "-c", DYING, job]).returncode
        Store(store).forget(["other"])
        assert kinds(snapshots.take(root, [], start).changes)["mine"] == "created"
        assert snapshots.revert(root, [], changes).restored == ["a", "b", "c"]
        assert contents(root) == original | {"mine": (b"m", 0)}
        assert not [*store.rglob("scratch-*"), *store.glob("forgotten")]
        if status == 0:
            break
        assert status == 9
    assert point > 3


def test_a_damaged_record_does_not_keep_others_from_being_freed(snapshots, root, store):
    put(root, {"big": os.urandom(100_000)})
    Snapshots(store, "two").take(root, [])
    put(root, {"big": "small"})
    changes = writing(snapshots, root, {"a": "1"})
    (store / "owners" / "one" / "kept" / ("0" * 40)).write_bytes(b"torn")
    Store(store).forget(["two"])
    assert disk_bytes(store) < 10_000
    assert snapshots.revert(root, [], changes).restored == ["a"]


def test_a_diff_without_git_says_that_git_is_missing(snapshots, root, monkeypatch):
    changes = writing(snapshots, root, {"a": "1"})
    monkeypatch.setenv("PATH", "")
    assert snapshots.patch(changes) == "File 'a' was created; git is not installed, or not on PATH\n"


def test_the_names_of_new_objects_are_synced_before_the_record_that_needs_them(
    snapshots, root, store, monkeypatch
):
    synced = set()

    def note(folder):
        if not any(Store(store).records()):
            synced.add(folder)

    monkeypatch.setattr("onceward_tools.workspace.store.sync_folder", note)
    put(root, {"a": "1"})
    snapshots.take(root, [])
    objects = Store(store).path / "objects"
    assert synced == {objects, *(file.parent for file in objects.rglob("*") if file.is_file())}
