import os
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from onceward_tools import NOT_RUN, ToolContext, ToolError, workspace_tools
from onceward_tools.workspace import search
from onceward_tools.workspace.access import MAX_FILE_BYTES, MAX_OUTPUT_BYTES
from tests.workspace.folders import contents, git, posix_only, put

read, glob, grep, write, edit, shell = workspace_tools()


@pytest.fixture
def ctx(root):
    return ToolContext(workspace=root, protected=(root / "app.db", root / "app.db-wal", root / "locks"))


def test_only_reading_needs_no_approval_unless_the_host_allows_more():
    def asking(**options):
        return [tool.name for tool in workspace_tools(**options) if tool.needs_approval({})]

    assert asking() == ["write", "edit", "shell"]
    assert asking(allow_edits=True) == ["shell"]
    assert asking(allow_shell=True) == ["write", "edit"]
    assert [tool.name for tool in workspace_tools() if tool.idempotent] == ["read", "glob", "grep"]
    assert [tool.name for tool in workspace_tools() if tool.read_only] == ["read", "glob", "grep"]
    with pytest.raises(TypeError, match="allow_shell"):
        workspace_tools(allow_shell="no")


def test_every_spelling_of_a_path_has_one_key():
    spellings = ["src/é.py", "./src//é.py", "/home/me/src/É.PY", "x/../src/e\u0301.py", "src/é.py/."]
    assert len({tool.resource({"path": path}) for tool in (read, write, edit) for path in spellings}) == 1
    assert write.resource({"path": "a"}) != write.resource({"path": "b"})


def test_a_missing_workspace_is_named():
    with pytest.raises(ToolError, match=r"Agent\(workspace="):
        read(ToolContext(), "a")


def test_read_numbers_lines_and_pages(ctx, root):
    put(root, {"a": "\ufeffone\r\ntwo\x0c\u2028\nthree", "empty": ""})
    assert read(ctx, "a") == "1\tone\n2\ttwo\x0c\u2028\n3\tthree"
    assert read(ctx, str(root / "a"), limit=1) == "1\tone\n[The file has 3 lines. Use offset=2 for more.]"
    assert read(ctx, "empty") == "[The file is empty.]"
    with pytest.raises(ToolError, match="has 3 lines"):
        read(ctx, "a", offset=4)


def test_following_the_hints_shows_every_character_once(ctx, root):
    lines = ["short", "é€" * 20_000, *["x" * 100] * 500, "last"]
    put(root, {"a": "\n".join(lines)})
    seen, position = [""] * len(lines), {"offset": 1}
    while position:
        page = read(ctx, "a", **position)
        assert len(page.encode()) < MAX_OUTPUT_BYTES + 100
        for number, text in re.findall(r"^(\d+)\t(.*)", page, re.MULTILINE):
            seen[int(number) - 1] += text
        position = {name: int(value) for name, value in re.findall(r"(offset|column)=(\d+)", page)}
    assert seen == lines


@pytest.mark.parametrize("data", ["café".encode("cp1252"), "a".encode("utf-16"), "a".encode("utf-16-le")])
def test_other_encodings_are_refused_and_left_alone(ctx, root, data):
    put(root, {"a": data})
    for call in (lambda: read(ctx, "a"), lambda: edit(ctx, "a", "a", "b")):
        with pytest.raises(ToolError, match="not UTF-8"):
            call()
    assert (root / "a").read_bytes() == data


@posix_only
def test_what_is_no_text_file_is_refused_at_once(ctx, root):
    os.mkfifo(root / "pipe")
    with (root / "huge").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    reasons = {
        "pipe": "not a regular",
        ".": "folder",
        "huge": "limit",
        "none": "No such",
        "\0": "not a valid",
    }
    for path, reason in reasons.items():
        with pytest.raises(ToolError, match=reason):
            read(ctx, path)
    with pytest.raises(ToolError, match="not a regular"):
        write(ctx, "pipe", "x")
    with pytest.raises(ToolError, match="not a valid path"):
        write(ctx, "folder/", "")


@posix_only
@pytest.mark.anyio
async def test_no_file_tool_leaves_the_workspace_or_opens_the_database(ctx, root, tmp_path):
    put(tmp_path, {"work-next/secret": "x", "work/app.db": "x", "work/locks/a": "x", "work/fine": "x"})
    links = {"out": "../work-next", "file": "../work-next/secret", "dangling": "../new", "db": "app.db"}
    for name, target in (links | {"loop": "loop", "inner": "fine"}).items():
        (root / name).symlink_to(target)
    os.link(root / "app.db", root / "hard")
    before = contents(tmp_path)
    paths = ["../work-next/secret", str(tmp_path / "work-next/secret"), "out/secret", "file", "dangling"]
    for path in [*paths, "loop/../out/secret", "app.db", "app.db-wal", "locks/a", "locks/b", "db", "hard"]:
        for tool, arguments in [(read, ()), (write, ("y",)), (edit, ("x", "y"))]:
            with pytest.raises(ToolError, match=r"outside the workspace|session database|loop"):
                tool(ctx, path, *arguments)
        with pytest.raises(ToolError, match=r"outside the workspace|session database|loop"):
            await grep(ctx, "x", path)
    assert await glob(ctx, "**", include_ignored=True) == "fine\ninner"
    assert await grep(ctx, "x") == "fine:1:x\ninner:1:x"
    assert contents(tmp_path) == before


def test_a_git_directory_cannot_be_written(ctx):
    with pytest.raises(ToolError, match="git directory"):
        write(ctx, ".git/hooks/pre-commit", "x")


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        ("a\r\nb\r\nc\r\n", "a\nb", "a\nx\nb", "a\r\nx\r\nb\r\nc\r\n"),
        ("a\r\nb", "b", "b\nc", "a\r\nb\r\nc"),
        ("a\r\nb\r\n", "a\r\n", "", "b\r\n"),
        ("a\rb\r", "\nb", "\nc\nd", "a\rc\rd\r"),
        ("a\r\nb\nc\r\nd\n", "a\nb\nc\n", "a\nb\nx\n", "a\r\nb\nx\r\nd\n"),
        ("\ufeffa\n", "a", r"\1 $&", "\ufeff\\1 $&\n"),
    ],
)
def test_edit_keeps_line_endings_and_the_byte_order_mark(ctx, root, before, old, new, after):
    put(root, {"a": before})
    edit(ctx, "a", old, new)
    assert (root / "a").read_bytes() == after.encode()


def test_edit_changes_no_byte_outside_its_match(ctx, root):
    rng = random.Random(0)
    for _ in range(100):
        head, tail = ("".join(rng.choices(["a", "é", "\n", "\r\n", "\r."], k=6)) for _ in "12")
        put(root, {"a": f"{head}<old>{tail}<old>{head}"})
        assert edit(ctx, "a", "<old>", "<new>", replace_all=True) == "Replaced 2 occurrences in a."
        assert (root / "a").read_bytes() == f"{head}<new>{tail}<new>{head}".encode()


@pytest.mark.parametrize(("old", "reason"), [("b", "not contain"), ("aa", "more than once"), ("", "empty")])
def test_edit_refuses_what_is_not_there_exactly_once(ctx, root, old, reason):
    put(root, {"a": "aaa"})
    with pytest.raises(ToolError, match=reason):
        edit(ctx, "a", old, "x")
    assert (root / "a").read_text() == "aaa"


@posix_only
def test_write_keeps_endings_modes_and_links(ctx, root):
    put(root, {"script": "\ufeffa\r\n"})
    (root / "script").chmod(0o750)
    (root / "link").symlink_to("script")
    write(ctx, "link", "b\nc\n")
    write(ctx, "new/file", "x\r\ny\n")
    assert (root / "script").stat().st_mode & 0o777 == 0o750
    assert contents(root) == {
        "link": "script",
        "script": ("\ufeffb\r\nc\r\n".encode(), 0o100),
        "new/file": (b"x\r\ny\n", 0),
    }


def test_a_failed_write_leaves_the_old_file_and_nothing_else(ctx, root, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    put(root, {"a": "old"})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ToolError, match="No space"):
        write(ctx, "a", "new")
    assert contents(root) == {"a": (b"old", 0)}


def test_recovery_finds_out_what_a_cut_off_write_did(ctx, root, monkeypatch):
    put(root, {"a": "old"})
    arguments = {"path": "a", "content": "new"}
    assert write.reconcile.invoke(ctx, arguments) is None
    with monkeypatch.context() as crash, pytest.raises(SystemExit):
        crash.setattr(Path, "replace", lambda *_: sys.exit())
        crash.setattr(Path, "unlink", lambda *_, **__: None)
        write(ctx, **arguments)
    assert write.reconcile.invoke(ctx, arguments) is NOT_RUN
    assert contents(root) == {"a": (b"old", 0)}
    assert write(ctx, **arguments) == write.reconcile.invoke(ctx, arguments)


def test_edits_at_the_same_time_are_all_kept(ctx, root):
    put(root, {"a": "".join(f"<{n}>" for n in range(20))})
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda n: edit(ctx, "a", f"<{n}>", "."), range(20)))
    assert (root / "a").read_text() == "." * 20


@pytest.mark.anyio
async def test_glob_patterns(ctx, root):
    put(root, dict.fromkeys(["a.py", ".b.py", "src/c.py", "src/d.ts", "src/deep/e.py", ".git/f.py"], ""))
    assert await glob(ctx, "*.py") == ".b.py\na.py"
    assert await glob(ctx, "**/[ace].py") == "a.py\nsrc/c.py\nsrc/deep/e.py"
    assert await glob(ctx, "./*.{py,ts}", "src") == "src/c.py\nsrc/d.ts"
    assert await glob(ctx, "**/f.py") == await glob(ctx, "") == "No files match."
    for pattern, path in [("../*", "."), ("*", "missing"), ("{a,b}" * 30, ".")]:
        with pytest.raises(ToolError):
            await glob(ctx, pattern, path)


@pytest.mark.anyio
async def test_searches_hide_what_git_hides(ctx, root):
    rules = "# note\n*.log\n!keep.log\n/top\nbuild/\ndocs/**/draft\n\\#x\ngen/**\n[^a]b  \n.\n/\n"
    names = (
        "a.log keep.log top sub/top build/a sub/build docs/draft docs/a/draft #x gen/a ab bb sub/a.log sub/z"
    )
    put(root, {".gitignore": rules, "sub/.gitignore": "!a.log\r\nz\r\n", **dict.fromkeys(names.split(), "")})
    git(root, "init")
    expected = git(root, "ls-files", "--others", "--exclude-standard").decode().split()
    assert (await glob(ctx, "**")).split() == expected
    assert await glob(ctx, "build/*", include_ignored=True) == await glob(ctx, "*", "build") == "build/a"


@pytest.mark.anyio
@pytest.mark.parametrize("rule", ["work/", "work/*", "/work/**"])
async def test_a_repository_that_ignores_the_whole_workspace_hides_nothing_in_it(ctx, root, snapshots, rule):
    git(root.parent, "init")
    put(root.parent, {".gitignore": f"{rule}\n!work/.gitkeep\n"})
    first = snapshots.take(root, [])
    put(root, {"a": ""})
    assert await glob(ctx, "*") == "a"
    assert [change.path for change in snapshots.take(root, [], first.tree).changes] == ["a"]


@pytest.mark.anyio
async def test_glob_opens_no_folder_that_its_pattern_rules_out(ctx, root, monkeypatch):
    put(root, dict.fromkeys(["a.py", "src/b.py", "src/deep/c.py", "huge/d.py"], ""))
    opened, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: opened.append(folder.name) or scandir(folder))
    assert await glob(ctx, "{*.py,src/*.py}") == "a.py\nsrc/b.py"
    assert opened == ["work", "src"]
    assert await glob(ctx, "s*/**/c.py") == await glob(ctx, "deep/*", "src") == "src/deep/c.py"
    assert "huge" not in opened


@pytest.mark.anyio
async def test_grep_says_when_it_had_no_file_to_search(ctx, root):
    put(root, {"src/a.py": "needle"})
    assert (await grep(ctx, "needle", "src", glob="src/*.py")).startswith("No files to search")


@pytest.mark.anyio
async def test_grep_does_not_start_a_frozen_application_again(ctx, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(ToolError, match=r"frozen application.*Use glob and read"):
        await grep(ctx, "needle")


@pytest.mark.anyio
async def test_grep_finds_lines_and_says_what_it_skipped(ctx, root):
    put(root, {"a.py": "\ufeffone\r\nTwo\r\n", "sub/b.py": "two", "c.txt": "two", "image": b"two\0"})
    assert (
        await grep(ctx, "^(one|two)$", glob="*.py", ignore_case=True)
        == "a.py:1:one\na.py:2:Two\nsub/b.py:1:two"
    )
    assert await grep(ctx, "two", "c.txt") == "c.txt:1:two"
    assert re.fullmatch(r"No lines match.\n\[Files not searched.*'image'.\]", await grep(ctx, "three"))
    with pytest.raises(ToolError, match="not a valid regular expression"):
        await grep(ctx, "(")


@pytest.mark.anyio
async def test_grep_pages_and_shows_the_match_in_a_long_line(ctx, root):
    put(root, {"a": f"{'x' * 1000}needle{'x' * 1000}\n" * 100})
    first = await grep(ctx, "needle")
    offset = int(re.search(r"offset=(\d+)", first)[1])
    rest = await grep(ctx, "needle", offset=offset)
    assert re.findall(r"a:(\d+):.*needle", first + rest) == [str(n) for n in range(1, 101)]


@pytest.mark.anyio
async def test_no_pattern_can_hang_the_host(ctx, root, monkeypatch):
    put(root, {"a/" * 20 + "a" * 60: "a" * 60 + "!"})
    assert await glob(ctx, "**/" * 50 + "b/**/" + "*a" * 30) == await glob(ctx, "**/" + "*a" * 30 + "b")
    monkeypatch.setattr(search, "_MAX_SECONDS", 0.2)
    with pytest.raises(ToolError, match="simpler pattern"):
        await grep(ctx, "(a+)+$")
