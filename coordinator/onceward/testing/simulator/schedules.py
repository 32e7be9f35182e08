"""Generating schedules. Each has a theme, since a few kinds of move used often find more than all at once."""

from functools import cache

from onceward.testing.search import pick
from onceward.testing.search import strategies as st
from onceward.testing.simulator.cast import MISHAPS, TOOLS

_POINTS = (
    *("commit", "commit", "Step.Claimed", "Model.Replied"),
    *("Tool.Admitted", "Tool.Admitted", "Tool.Settled", "Tool.Settled", "Step.Ended"),
)
_MOMENTS = [f"{when} {point}" for when in ("before", "after") for point in (*_POINTS, *["effect"] * 3)]
_WAITS = ["wait 0.25", "wait 0.5", "wait 0.5", "wait 0.75", "wait 1", "wait 2"]

# `@` stands for a process, and `;` parts the lines of a move that needs several.
_BASICS = ["@ run", "@ run", "@ send", "@ resume", "@ resume", "@ crash", "@ approve"]
_THEMES = {
    "crashes": [
        *(f"@ crash {moment}" for moment in _MOMENTS),
        *["@ close", "@ crash; @ resume", "A close; B resume", "blackout", "sleep", "@ resolve"] * 3,
    ],
    "rivals": [
        *(f"@ pause {moment}" for moment in (*_MOMENTS, "after read")),
        *["@ takeover", "@ takeover &", "@ pause", "wake", "wake &", "@ glance"] * 3,
        # Left to chance, a late wake after a takeover is too rare.
        *[f"A pause; B takeover; wait {seconds}; wake" for seconds in (0.25, 0.5, 2)] * 2,
        *["B pause before Step.Claimed; B takeover; C takeover; wait 0.25; wake"] * 3,
    ],
    "disks": [
        *(f"@ {fault} before {point}" for fault in ("busy", "full", "doubt", "power") for point in _POINTS),
        *(f"@ blackout {moment}" for moment in ("after commit", "before effect", "after effect") * 3),
        *["blackout", "@ run again", "@ send again", "@ close"] * 3,
    ],
    "controls": [
        *["@ stop", "@ stop &", "W stop", "@ approve", "@ approve always", "W approve only", "@ resolve"],
        *[
            "@ approve &",
            "@ decline",
            "wait 0.5; @ decline",
            "@ decline no",
            "W decline &",
            "@ resume queued",
            "W view",
            "sleep",
        ],
    ],
    "inbox": [
        *["@ send steer", "W send steer", "@ send only", "@ send &", "@ send again", "@ run again &"],
        *["@ withdraw", "W withdraw &", "@ run /note", "@ send /ask", "@ run /fail", "@ stop", "@ view"],
    ],
    "operations": [
        *["@ model", "@ model &", "@ model again", "@ call", "@ call &", "@ call old", "@ seal", "@ seal &"],
        *["@ seal old", "@ drive", "@ send only; @ drive", "A call &; B call", "@ seal; @ call"],
        "@ send only; @ model; wait 0.5",
        *["@ model; wait 0.5; A pause before Tool.Admitted; A call; B call; wake"] * 2,
    ],
    "upkeep": [
        *["@ compact", "@ exclude", "@ fork", "W fork 1", "@ copy", "@ delete", "W delete &", "spoil"],
        *[
            "@:other run",
            "@:other resume",
            "@:other delete",
            "@ view",
            "@ undo",
            "replies edit; wait 2; @ undo",
        ],
    ],
}
_SETTINGS = {
    "lock": ["", "", "off"],
    "disk": ["", "", "slow"],
    "order": ["", *map(str, range(1, 32))],
    "budget": [
        *[""] * 12,
        *["steps:2", "tokens:30", "seconds:2", "hard_seconds:1", "session_tokens:60", "session_seconds:3"],
    ],
    "window": ["", "", "", "30", "60"],
    "output": ["", "", "", "int"],
    "concurrent": ["", "", "", "1", "2"],
    "checkpoints": ["", "1", "7"],
}
_CASTS = pick(["A", "AB", "AB", "AAB", "ABC"])
_ASKED = "A send only\nA model\nwait 0.5"
_OPENINGS = pick(
    [
        *["A run"] * 8,
        *("A send only\nA drive", _ASKED, f"{_ASKED}\nA seal\nB call"),
        f"{_ASKED}\nA pause before Tool.Admitted\nA call\nB call\nwake",
    ]
)


@cache
def _moves(themes: frozenset[str], cast: str) -> st.SearchStrategy[list[str]]:
    """One draw a move, which keeps generating cheap and shrinking direct."""
    size = max(map(len, _THEMES.values()))
    themed = [move for name in sorted(themes) for move in _THEMES[name] * (size // len(_THEMES[name]))]
    pool = _WAITS * (len(themed) // 8) + _BASICS * (len(themed) // 20) + themed
    moves = [move.replace("@", name).replace("; ", "\n") for move in pool for name in cast]
    return st.lists(pick(moves), min_size=1, max_size=12)


@st.composite
def schedules(draw: st.DrawFn) -> str:
    lines = [f"set {name} {value}" for name, values in _settings() if (value := draw(values))]
    if replies := draw(_replies()):
        lines.append(f"replies {' '.join(replies)}")
    moves = _moves(draw(_themes()), draw(_CASTS))
    return "\n".join([*lines, draw(_OPENINGS), *draw(moves), *draw(moves)])


@cache
def _settings() -> list[tuple[str, st.SearchStrategy[str]]]:
    return [(name, pick(values)) for name, values in _SETTINGS.items()]


@cache
def _themes() -> st.SearchStrategy[frozenset[str]]:
    return st.lists(pick(list(_THEMES)), min_size=1, max_size=3).map(frozenset)


@cache
def _replies() -> st.SearchStrategy[list[str]]:
    calls = st.lists(pick([*TOOLS, "gated", "serial", "pay"]), min_size=1, max_size=3).map("+".join)
    reply = st.tuples(pick([""] * 24 + ["text"] * 3 + [*MISHAPS]), calls)
    return st.lists(reply.map(lambda pair: pair[0] or pair[1]), min_size=1, max_size=6)
