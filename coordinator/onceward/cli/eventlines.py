"""An event as one line."""

import attrs
import msgspec

from onceward import Record
from onceward.cli.terminal import Part, status
from onceward.cli.text import count, moment, one_line, tokens
from onceward_eventlog import events as e

_TYPE_STYLES = {"Turn": "bold", "Input": "bold", "Model": "blue", "Tool": "cyan", "Approval": "yellow"}
_TYPE_COLUMNS = 19


def line(record: Record, width: int | None) -> list[tuple[str, str]]:
    """`width` is the most characters of any one text."""
    style = _TYPE_STYLES.get(record.type.partition(".")[0], "dim")
    place = f"{record.seq:>4} {moment(record.at_ms, '%H:%M:%S')}  "
    parts = []
    for part in _detail(record.event):
        if isinstance(part, tuple) or part:
            text, tone = part if isinstance(part, tuple) else (one_line(part, width), "")
            parts.append((f" {text}", tone))
    return [(place, "dim"), (record.type.ljust(_TYPE_COLUMNS if parts else 0), style), *parts]


def _detail(event: e.Event) -> list[Part]:
    match event:
        case e.SessionCreated():
            return []
        case e.SessionForked():
            return [f"from {event.parent}"]
        case e.SessionConfigured():
            return [f"{event.model}, {count(len(event.tools), 'tool')}"]
        case e.InputAdmitted():
            return [(event.id, "dim"), "(steer)" * (event.mode == "steer"), event.text]
        case e.InputDelivered() | e.InputWithdrawn():
            return [(event.id, "dim")]
        case e.TurnStarted():
            return [f"turn {event.turn}", _fields(event.budget)]
        case e.TurnEnded():
            return [status(event.status), event.error or event.bound or "", (tokens(event.usage), "dim")]
        case e.StepClaimed():
            how = ", after its owner died" * event.recovery + ", taken over" * event.takeover
            return [(f"step {event.step}{how}", "yellow" if how else "dim")]
        case e.StepReleased():
            return ["waiting for a person" if event.waiting else "handed off"]
        case e.StepEnded():
            changed = ", ".join(change.path for change in event.changes)
            return [(f"step {event.step}", "dim"), changed and f"changed {changed}"]
        case e.ModelReplied():
            return [event.text, f"({event.finish})" * (event.finish != "stop"), (tokens(event.usage), "dim")]
        case e.ModelFailed():
            return [(event.kind, "red"), event.error]
        case e.ToolCalled():
            return [(event.call, "dim"), event.name, event.arguments]
        case e.ToolAdmitted():
            return [(event.call, "dim"), f"dispatch {event.attempt}"]
        case e.ToolSettled() | e.ToolResolved():
            return [(event.call, "dim"), status(event.outcome), event.text]
        case e.ApprovalDecided():
            answer = status("approved" if event.approved else "declined")
            return [(event.call, "dim"), answer, event.feedback or "always" * event.always]
    return [(event.call, "dim"), _fields(event)] if hasattr(event, "call") else [_fields(event)]


def _fields(value: object) -> str:
    fields = attrs.asdict(value)  # type: ignore[arg-type]
    shown = ((name, it) for name, it in fields.items() if it and name not in ("call", "worked_ms"))
    return " ".join(
        f"{name}={it if isinstance(it, str) else msgspec.json.encode(it).decode()}" for name, it in shown
    )
