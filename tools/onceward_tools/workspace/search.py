"""The tools `glob` and `grep`."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from onceward_tools.context import ToolContext
from onceward_tools.definition import tool
from onceward_tools.errors import ToolError
from onceward_tools.workspace import matcher
from onceward_tools.workspace.access import MAX_FILE_BYTES, boundary_of, check_at_least, fitting, reach
from onceward_tools.workspace.files import Boundary
from onceward_tools.workspace.patterns import Pattern, alternatives
from onceward_tools.workspace.walk import walk

_MAX_SECONDS = 20
_PAGE = 200


@tool(idempotent=True, read_only=True, serial=True)
async def glob(
    ctx: ToolContext, pattern: str, path: str = ".", offset: int = 0, include_ignored: bool = False
) -> str:
    """List the files whose paths match a pattern, sorted by path.

    Args:
        pattern: Such as `**/*.py` or `src/*.{js,ts}`. Only `**` reaches into folders.
        path: The folder that the pattern starts from.
        offset: How many files to skip.
        include_ignored: Also list what .gitignore hides.
    """
    check_at_least(0, offset=offset)
    patterns = _patterns(pattern, anchored=True)
    with _time_limit():
        files = await _files(boundary_of(ctx), path, patterns, include_ignored)
    return _page(files, offset) or "No files match."


@tool(idempotent=True, read_only=True, serial=True)
async def grep(
    ctx: ToolContext,
    pattern: str,
    path: str = ".",
    glob: str = "*",
    ignore_case: bool = False,
    offset: int = 0,
    include_ignored: bool = False,
) -> str:
    """Find the lines of text files that match a regular expression. Shows path:line number:text.

    Args:
        pattern: A Python regular expression, matched within one line.
        path: The file or folder to search.
        glob: Search only such files, as in `*.py`.
        ignore_case: Match upper and lower case alike.
        offset: How many matching lines to skip.
        include_ignored: Also search what .gitignore hides.
    """
    check_at_least(0, offset=offset)
    if getattr(sys, "frozen", False):
        raise ToolError("grep cannot run in a frozen application, which has no Python. Use glob and read.")
    boundary = boundary_of(ctx)
    with _time_limit():
        paths = await _files(boundary, path, _patterns(glob or "*", anchored="/" in glob), include_ignored)
        if not paths:
            return "No files to search. Check glob, which starts from path, and include_ignored."
        job = {
            "paths": paths,
            "pattern": pattern,
            "ignore_case": ignore_case,
            "count": offset + _PAGE + 1,
            "seconds": _MAX_SECONDS,
            "max_file_bytes": MAX_FILE_BYTES,
        }
        command = [sys.executable, "-I", "-S", matcher.__file__]
        done = await anyio.run_process(
            command, input=json.dumps(job).encode(), cwd=boundary.root, check=False, start_new_session=True
        )
    if done.returncode:
        raise ToolError(done.stderr.decode(errors="replace").strip()[-500:] or "The search was killed.")
    found, skipped = json.loads(done.stdout)
    text = _page(found, offset) or "No lines match."
    if skipped:
        text += f"\n[Files not searched (too large, or not UTF-8): {len(skipped)}, such as {skipped[0]!r}.]"
    return text


@contextmanager
def _time_limit() -> Iterator[None]:
    with anyio.move_on_after(_MAX_SECONDS) as limit:
        yield
    if limit.cancelled_caught:
        raise ToolError(
            f"The search took over {_MAX_SECONDS} seconds. Use a simpler pattern or a smaller folder."
        )


def _patterns(text: str, *, anchored: bool) -> list[Pattern]:
    if os.path.isabs(text) or ".." in text.split("/"):
        raise ToolError("A glob pattern is relative and has no `..`. Give the folder as path.")
    return [Pattern(choice, anchored=anchored) for choice in alternatives(text)]


async def _files(boundary: Boundary, path: str, patterns: list[Pattern], include_ignored: bool) -> list[str]:
    def find() -> list[str]:
        with reach(boundary, path) as start:
            base = start.relative_to(boundary.root).parts
            start.stat()  # A missing path is an error, not an empty result.
            if start.is_file():
                return ["/".join(base)] if any(pattern.matches(base[-1:]) for pattern in patterns) else []
            files = walk(boundary, start, patterns, include_ignored, anyio.from_thread.check_cancelled)
            return ["/".join(names) for names in sorted(files)]

    return await anyio.to_thread.run_sync(find, abandon_on_cancel=True)


def _page(items: list[str], offset: int) -> str:
    shown = fitting(items[offset : offset + _PAGE])
    if offset + len(shown) < len(items):
        shown.append(f"[There are more. Use offset={offset + len(shown)}.]")
    return "\n".join(shown).encode(errors="replace").decode()
