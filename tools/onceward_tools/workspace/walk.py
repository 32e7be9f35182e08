"""Lists the files that `glob` and `grep` may look at."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs

from onceward_tools.errors import ToolError
from onceward_tools.workspace.access import reach
from onceward_tools.workspace.files import Boundary
from onceward_tools.workspace.ignore import outer_rules, read_rules
from onceward_tools.workspace.patterns import Pattern


@attrs.frozen
class _Rule:
    """One line of an ignore file that lies `depth` folders below the root."""

    pattern: Pattern
    depth: int
    ignores: bool
    folders_only: bool

    @classmethod
    def parse(cls, line: str, depth: int) -> "_Rule":
        text = line.removeprefix("!")
        return cls(Pattern(text, anchored="/" in text.rstrip("/")), depth, text == line, text.endswith("/"))


def walk(
    boundary: Boundary, start: Path, patterns: list[Pattern], include_ignored: bool, tick: Callable[[], None]
) -> Iterator[tuple[str, ...]]:
    """The names from the root to each file that a pattern matches from `start`. `tick` may raise to stop."""

    def rules_in(names: tuple[str, ...]) -> list[_Rule]:
        file = boundary.root.joinpath(*names, ".gitignore")
        if include_ignored or os.path.islink(file) or boundary.is_protected(file):
            return []
        return [_Rule.parse(line, len(names)) for line in read_rules(file)]

    first = start.relative_to(boundary.root).parts
    rules = [] if include_ignored else [_Rule.parse(line, 0) for line in outer_rules(boundary.root)]
    waiting = [(first, rules + [rule for depth in range(len(first)) for rule in rules_in(first[:depth])])]
    while waiting:
        folder, rules = waiting.pop()
        rules = rules + rules_in(folder)
        for entry in _entries(boundary.root.joinpath(*folder)):
            tick()
            names, is_folder = (*folder, entry.name), entry.is_dir(follow_symlinks=False)
            wanted = Pattern.reaches_into if is_folder else Pattern.matches
            if (
                entry.name == ".git"
                or not any(wanted(pattern, names[len(first) :]) for pattern in patterns)
                or _ignored(names, is_folder, rules)
                or boundary.is_protected(Path(entry))
            ):
                continue
            if is_folder:
                waiting.append((names, rules))
            elif entry.is_file(follow_symlinks=False) or _leads_to_file(boundary, entry.path):
                yield names


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _ignored(names: tuple[str, ...], is_folder: bool, rules: list[_Rule]) -> bool:
    for rule in reversed(rules):
        if (is_folder or not rule.folders_only) and rule.pattern.matches(names[rule.depth :]):
            return rule.ignores
    return False


def _leads_to_file(boundary: Boundary, link: str) -> bool:
    try:
        with reach(boundary, link) as target:
            return target.is_file()
    except ToolError:
        return False
