"""Ignore rules that apply to a workspace but are not in its own .gitignore files."""

import os
from fnmatch import fnmatchcase
from pathlib import Path

from onceward_tools.workspace.files import DRAFTS


def read_rules(file: Path) -> list[str]:
    try:
        text = file.read_text("utf-8-sig", "surrogateescape") if file.is_file() else ""
    except OSError:
        return []
    return [line.rstrip(" ") for line in text.split("\n") if line.strip() and not line.startswith("#")]


def outer_rules(root: Path) -> list[str]:
    """The user's global rules and those of the repository around `root`, as if written in `root`."""
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    rules = read_rules(Path(config, "git", "ignore"))
    top = next((folder for folder in (root, *root.parents) if os.path.exists(folder / ".git")), root)
    sources = [(top, top / ".git" / "info" / "exclude")]
    sources += [
        (folder, folder / ".gitignore") for folder in reversed(root.parents) if folder.is_relative_to(top)
    ]
    inherited = []
    for folder, file in sources:
        way = root.relative_to(folder).parts
        for rule in read_rules(file):
            sign = "!" if rule.startswith("!") else ""
            moved = _move(rule.removeprefix(sign), way)
            if moved == "" and not sign:
                # The repository ignores the workspace itself, so its rules were not written for it.
                return [*rules, DRAFTS]
            if moved:
                inherited.append(sign + moved)
    return [*rules, *inherited, DRAFTS]


def _move(pattern: str, way: tuple[str, ...]) -> str | None:
    """`pattern` as seen from the folder at the end of `way`: "" if it covers that, None if nothing in it."""
    for name in way:
        if "/" not in pattern.rstrip("/"):
            if fnmatchcase(name, pattern.rstrip("/")):
                return ""
        elif not pattern.lstrip("/").startswith("**/"):
            first, _, rest = pattern.lstrip("/").partition("/")
            if not fnmatchcase(name, first):
                return None
            if not rest:
                return ""
            pattern = "/" + rest
    return "" if way and pattern in ("/*", "/**") else pattern
