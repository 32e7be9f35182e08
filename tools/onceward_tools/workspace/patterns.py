"""Glob patterns, matched without backtracking so that none can hang the host."""

import glob
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from onceward_tools.errors import ToolError

_MAX_CHARACTERS = 1000
_MAX_ALTERNATIVES = 100


class Pattern:
    """`*`, `?` and `[...]` stay within a name; `**` stands for any number of folders."""

    def __init__(self, text: str, *, anchored: bool) -> None:
        text = re.sub(r"\\(.)|\[\^", lambda found: glob.escape(found[1]) if found[1] else "[!", text)
        parts = [part for part in text.split("/") if part not in ("", ".")]
        if parts[-1:] == ["**"]:
            parts.append("*")
        self._parts = parts if anchored or not parts else ["**", *parts]

    def matches(self, names: Sequence[str]) -> bool:
        if not self._parts or not fnmatchcase(names[-1], self._parts[-1]):
            return False
        used = {0}  # How many names the parts so far can account for.
        for part in self._parts:
            if part == "**":
                used = set(range(min(used), len(names) + 1))
            elif not (used := {n + 1 for n in used if n < len(names) and fnmatchcase(names[n], part)}):
                return False
        return len(names) in used

    def reaches_into(self, folder: Sequence[str]) -> bool:
        for name, part in zip(folder, self._parts, strict=False):
            if part == "**":
                return True
            if not fnmatchcase(name, part):
                return False
        return len(folder) < len(self._parts)


def alternatives(text: str) -> list[str]:
    """Expand `{a,b}`."""
    if len(text) > _MAX_CHARACTERS:
        raise ToolError(f"A glob pattern may have {_MAX_CHARACTERS} characters at most.")
    done, waiting = [], [text]
    while waiting:
        text = waiting.pop()
        if group := re.search(r"\{([^{},]*,[^{}]*)\}", text):
            waiting += [
                text[: group.start()] + choice + text[group.end() :] for choice in group[1].split(",")
            ]
        else:
            done.append(text)
        if len(done) + len(waiting) > _MAX_ALTERNATIVES:
            raise ToolError(f"A glob pattern may have {_MAX_ALTERNATIVES} alternatives at most.")
    return done
