"""Holds the log against the ledger. It reads both as plain data, and shares no logic with the core."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from onceward.testing.soak import DATABASE, LEDGER
from onceward_eventlog.reader import Reader

_Events = dict[str, list[dict[str, Any]]]  # by type
_Entries = dict[str, list[tuple[Any, Any]]]  # by kind


def judge(folder: Path) -> tuple[Counter[str], list[str]]:
    """What happened, counted, and the violations. Every session must be at rest."""
    ledger: dict[str, _Entries] = defaultdict(lambda: defaultdict(list))
    for line in (folder / LEDGER).read_bytes().splitlines():
        kind, session, subject, detail = json.loads(line)
        ledger[session][kind].append((subject, detail))
    counts, problems = Counter[str](), list[str]()
    with closing(Reader(folder / DATABASE)) as reader:
        for session in sorted({name for (name,) in reader.query("SELECT name FROM sessions")} | set(ledger)):
            events: _Events = defaultdict(list)
            for seq, tag, data in reader.query(
                "SELECT seq, type, data FROM events WHERE session = ?", session
            ):
                events[tag].append({**json.loads(data), "seq": seq})
            for check in (_effects, _acknowledgements, _endings):
                problems += [f"session {session!r}: {problem}" for problem in check(events, ledger[session])]
            counts.update(
                takeovers=sum("takeover" in claim for claim in events["Step.Claimed"]),
                recoveries=sum("recovery" in claim for claim in events["Step.Claimed"]),
                turns=len(events["Turn.Ended"]),
                effects=len(ledger[session]["effect"]),
                unknown=sum(settled["outcome"] == "unknown" for settled in events["Tool.Settled"]),
            )
    return counts, problems


def _approved(events: _Events) -> set[str]:
    return {decision["call"] for decision in events["Approval.Decided"] if decision["approved"]}


def _effects(events: _Events, entries: _Entries) -> Iterator[str]:
    tools = {call["call"]: call["name"] for call in events["Tool.Called"]}
    admitted = {(admission["call"], admission["attempt"]) for admission in events["Tool.Admitted"]}
    approved, effects = _approved(events), Counter(call for call, _ in entries["effect"])
    for (call, attempt), times in Counter(entries["effect"]).items():
        if times > 1 or (effects[call] > 1 and tools.get(call) != "lookup"):
            yield f"call {call} took effect {effects[call]} times"
        if (call, attempt) not in admitted:
            yield f"dispatch {attempt} of call {call} took effect with no admission"
        if tools.get(call) == "refund" and call not in approved:
            yield f"call {call} took effect with no approval"
    for event in events["Tool.Settled"] + events["Tool.Resolved"]:
        call, outcome = event["call"], event["outcome"]
        if outcome != "unknown" and (outcome == "ok") != (call in effects):
            yield f"call {call} is recorded as {outcome}, yet took effect {effects[call]} times"


def _acknowledgements(events: _Events, entries: _Entries) -> Iterator[str]:
    stored: dict[str, set[object]] = {
        "input": {(item["id"], item["seq"]) for item in events["Input.Admitted"]},
        "approved": {(call, None) for call in _approved(events)},
        "turn": {(end["turn"], (end["status"], end.get("text", ""))) for end in events["Turn.Ended"]},
    }
    for kind, known in stored.items():
        for subject, detail in entries[kind]:
            if (subject, tuple(detail) if isinstance(detail, list) else detail) not in known:
                yield f"the log lacks what was acknowledged: {kind} {subject} {detail}"


def _endings(events: _Events, entries: _Entries) -> Iterator[str]:
    for start, end, key in (
        ("Input.Admitted", "Input.Delivered", "id"),
        ("Turn.Started", "Turn.Ended", "turn"),
        ("Tool.Called", "Tool.Settled", "call"),
    ):
        ends = Counter(event[key] for event in events[end])
        for event in events[start]:
            if ends[event[key]] != 1:
                yield f"{start} {event[key]} is followed by {ends[event[key]]} of {end}"
