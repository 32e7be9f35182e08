"""The tools `read`, `write` and `edit`.

The model sees every line ending as "\\n" and no byte order mark. The file keeps its own.
"""

import os
import re
import stat
import threading
from collections import Counter, defaultdict, deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from onceward_tools.context import ToolContext
from onceward_tools.definition import Tool, tool
from onceward_tools.errors import NOT_RUN, ToolError
from onceward_tools.workspace.access import (
    MAX_FILE_BYTES,
    MAX_OUTPUT_BYTES,
    boundary_of,
    check_at_least,
    file_key,
    fitting,
    reach,
)
from onceward_tools.workspace.files import Refused, draft_of, replace_file

_BOM = "\ufeff"
_ENDING = re.compile(r"(\r\n|\r|\n)")


@tool(idempotent=True, read_only=True, serial=file_key)
def read(ctx: ToolContext, path: str, offset: int = 1, limit: int = 2000, column: int = 1) -> str:
    """Read a text file. Each line is shown after its number and a tab, which are not part of the file.

    Args:
        path: Relative to the workspace.
        offset: The first line to show, counted from 1.
        limit: The most lines to show.
        column: The first character of that line to show, for a very long line.
    """
    check_at_least(0, offset=offset)
    check_at_least(1, limit=limit, column=column)
    offset = max(offset, 1)
    with reach(boundary_of(ctx), path) as file:
        text = _plain(_load(file)[1])
    if not text:
        return "[The file is empty.]"
    lines = text.removesuffix("\n").split("\n")
    if offset > len(lines):
        raise ToolError(f"offset {offset} is past the end: {path!r} has {len(lines)} lines.")
    page = lines[offset - 1 : offset - 1 + min(limit, MAX_OUTPUT_BYTES)]
    page[0] = page[0][column - 1 :]
    shown = fitting([f"{number}\t{line}" for number, line in enumerate(page, offset)])
    if not shown:
        part = page[0].encode()[: MAX_OUTPUT_BYTES - 20].decode(errors="ignore")
        return f"{offset}\t{part}\n[The line goes on. Use offset={offset} and column={column + len(part)}.]"
    if (following := offset + len(shown)) <= len(lines):
        shown.append(f"[The file has {len(lines)} lines. Use offset={following} for more.]")
    return "\n".join(shown)


def editing_tools(*, approval: bool) -> list[Tool[..., Any]]:
    # A key orders the calls of one step. This covers links to one file, and sessions that share a folder.
    lock = threading.Lock()

    @tool(approval=approval, serial=file_key, reconcile=_reconcile_write)
    def write(ctx: ToolContext, path: str, content: str) -> str:
        """Create a text file, with any missing folders, or replace all of its content.

        Args:
            path: Relative to the workspace.
            content: The whole file. An existing file keeps its line endings.
        """
        with lock, reach(boundary_of(ctx), path, writing=True) as file:
            _save(ctx, file, _in_style_of(file, content))
        return f"Wrote {path}."

    @tool(approval=approval, serial=file_key, reconcile=_clear_draft)
    def edit(ctx: ToolContext, path: str, old: str, new: str, replace_all: bool = False) -> str:
        """Replace a piece of a text file.

        Args:
            path: Relative to the workspace.
            old: The exact text to replace, without line numbers. It must occur once.
            new: What to put there.
            replace_all: Replace every occurrence instead.
        """
        old, new = _plain(old), _plain(new)
        if not old or old == new:
            raise ToolError("old must not be empty, and new must differ from it.")
        with lock, reach(boundary_of(ctx), path, writing=True) as file:
            mark, text = _load(file)
            edited, count = _replace(text, old, new, replace_all)
            _save(ctx, file, mark + edited)
        return f"Replaced {count} occurrence{'s' * (count > 1)} in {path}."

    return [write, edit]


def _clear_draft(ctx: ToolContext, path: str) -> object:
    """A draft that is still there was never moved into place."""
    with suppress(ToolError), reach(boundary_of(ctx), path, writing=True) as file:
        draft_of(file, ctx.idempotency_key).unlink()
        return NOT_RUN
    return None


def _reconcile_write(ctx: ToolContext, path: str, content: str) -> object:
    if _clear_draft(ctx, path) is NOT_RUN:
        return NOT_RUN
    with suppress(ToolError), reach(boundary_of(ctx), path, writing=True) as file:
        if "".join(_load(file)) == _in_style_of(file, content):
            return f"Wrote {path}."
    return None


def _load(file: Path) -> tuple[str, str]:
    """The file's byte order mark, if it has one, and its text."""
    if (size := _regular(file).st_size) > MAX_FILE_BYTES:
        raise Refused(f"has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
    try:
        text = file.read_bytes().decode()
    except UnicodeDecodeError as error:
        raise Refused(f"is not UTF-8 text (see byte {error.start}); convert it first") from None
    if "\0" in text:
        raise Refused("is not UTF-8 text: it has NUL bytes")
    return _BOM if text.startswith(_BOM) else "", text.removeprefix(_BOM)


def _regular(file: Path) -> os.stat_result:
    # Opening a pipe or a device can block for ever.
    status = file.stat()
    if not stat.S_ISREG(status.st_mode):
        raise Refused("is a folder" if stat.S_ISDIR(status.st_mode) else "is not a regular file")
    return status


def _save(ctx: ToolContext, file: Path, text: str) -> None:
    if file.exists():
        _regular(file)
        if not os.access(file, os.W_OK):
            raise Refused("is read-only")
    replace_file(file, text.encode(), ctx.idempotency_key)


def _in_style_of(file: Path, content: str) -> str:
    try:
        mark, text = _load(file)
    except (FileNotFoundError, Refused):
        return content
    if ending := _ENDING.search(text):
        content = _restyle(_plain(content), text, ending[0])
    return mark + content.removeprefix(mark)


def _replace(text: str, old: str, new: str, everywhere: bool) -> tuple[str, int]:
    plain = _plain(text)
    if (start := plain.find(old)) < 0:
        raise Refused("does not contain old. Read the file, and copy the text exactly, with its indentation")
    if not everywhere and plain.find(old, start + 1) >= 0:
        raise Refused("contains old more than once. Add the lines around it, or set replace_all")
    endings = _ENDING.findall(text)
    pieces, line, height = [], 0, old.count("\n")
    for index, between in enumerate(plain.split(old)):
        if index:
            replaced = _with_endings(old, endings[line : line + height])
            pieces.append(_restyle(new, replaced, endings[min(line, len(endings) - 1)] if endings else "\n"))
            line += height
        pieces.append(_with_endings(between, endings[line : (line := line + between.count("\n"))]))
    return "".join(pieces), len(pieces) // 2


def _plain(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _with_endings(plain: str, endings: list[str]) -> str:
    return "".join(line + ending for line, ending in zip(plain.split("\n"), [*endings, ""], strict=True))


def _restyle(plain: str, model: str, default: str) -> str:
    """End each line as the same line ends in `model`, and the others as most do there."""
    parts = _ENDING.split(model)
    known: dict[str, deque[str]] = defaultdict(deque)
    counts = Counter(parts[1::2])
    usual = max(counts, key=counts.__getitem__, default=default)
    if len(counts) > 1:
        for line, ending in zip(parts[::2], parts[1::2], strict=False):
            known[line].append(ending)
    lines = plain.split("\n")[:-1]
    return _with_endings(plain, [known[line].popleft() if known.get(line) else usual for line in lines])
