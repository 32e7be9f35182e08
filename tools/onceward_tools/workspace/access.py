"""What the built-in tools share: the way from a model's path to a file, and their bounds."""

import os
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onceward_tools.context import ToolContext
from onceward_tools.errors import ToolError
from onceward_tools.workspace.files import Boundary, Refused

MAX_FILE_BYTES = 16 * 2**20
MAX_OUTPUT_BYTES = 24_000


def boundary_of(ctx: ToolContext) -> Boundary:
    if ctx.workspace is None:
        raise ToolError("This tool needs a workspace, and the agent has none. Set Agent(workspace=...).")
    if not os.path.isdir(ctx.workspace):
        raise ToolError(f"The workspace {str(ctx.workspace)!r} is not a folder.")
    return Boundary(ctx.workspace, ctx.protected)


@contextmanager
def reach(boundary: Boundary, path: str, *, writing: bool = False) -> Iterator[Path]:
    """Resolve `path`, and word for the model whatever goes wrong with it."""
    try:
        if "\0" in path or (writing and path.endswith("/")):
            raise Refused("is not a valid path of a file")
        target = Path(os.path.realpath(boundary.root / path))
        # At a loop of links `realpath` gives up, and returns the rest of the path unresolved.
        if any(os.path.islink(step) for step in (target, *target.parents)):
            raise Refused("leads through a loop of symbolic links")
        boundary.check(target, writing=writing)
        yield target
    except Refused as reason:
        raise ToolError(f"{path!r} {reason}.") from None
    except OSError as error:
        raise ToolError(f"{path!r}: {error.strerror}.") from None


def file_key(path: str) -> str:
    """The same for every spelling of a path. Only its last part is, without a look at the disk."""
    return "file:" + unicodedata.normalize("NFC", os.path.basename(os.path.normpath(path))).casefold()


def check_at_least(least: int, **numbers: int) -> None:
    for name, number in numbers.items():
        if number < least:
            raise ToolError(f"{name} must be {least} or more, not {number}.")


def fitting(lines: list[str]) -> list[str]:
    """As many of the first lines as fit in one result."""
    room = MAX_OUTPUT_BYTES
    for count, line in enumerate(lines):
        room -= len(line.encode(errors="replace")) + 1
        if room < 0:
            return lines[:count]
    return lines
