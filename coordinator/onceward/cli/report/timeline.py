"""A session's events, gathered into turns, steps and rows with spans of time."""

from typing import NamedTuple

from msgspec import Struct

from onceward import Record, Session, View
from onceward.cli.text import count, tokens
from onceward.core.history import clip
from onceward.models import Usage
from onceward_eventlog import events as e
from onceward_tools import describe

# A page must open, however long the session. So its texts share this many characters, and so do its diffs.
_PAGE_CHARS = 6_000_000
_LEAST_CHARS, _MOST_CHARS = 200, 50_000
_TURNS_WITH_DIFFS = 50
_LEAST_PAUSE_MS = 100


class Time(NamedTuple):
    """Work and pauses are counted apart, so that a night's wait does not squeeze the work out of a chart."""

    at_ms: int
    work_ms: int
    pauses: int


class Span(Struct):
    tone: str
    start: Time
    end: Time


class Row(Struct):
    name: str
    preview: str
    status: str = ""
    spans: list[Span] = []
    texts: dict[str, str] = {}
    notable: bool = False
    anchor: str = ""


class Turn(Struct):
    number: int
    start: Time
    end: Time
    status: str = "open"
    prompt: str = ""
    answer: str = ""
    cause: str = ""
    usage: Usage = Usage()
    steps: dict[int, list[Row]] = {}
    files: dict[str, None] = {}
    diff: str = ""


async def read(session: Session, view: View) -> list[Turn]:
    builder = _Builder(min(max(2 * _PAGE_CHARS // view.cursor, _LEAST_CHARS), _MOST_CHARS))
    async for record in session.events(follow=False):
        if record.seq and record.seq <= view.cursor:
            builder.add(record)
    builder.finish(view)
    changed = [turn for turn in builder.turns if turn.files]
    for turn in changed[:-_TURNS_WITH_DIFFS]:
        turn.diff = f"For this older turn's diff, run: onceward diff --turn {turn.number}"
    for turn in changed[-_TURNS_WITH_DIFFS:]:
        try:
            turn.diff = clip(await session.diff(turn=turn.number), _PAGE_CHARS // _TURNS_WITH_DIFFS)
        except Exception as error:  # snapshots stay behind when a session is exported
            turn.diff = f"The diff is not available: {describe(error)}"
    return builder.turns


class _Builder:
    def __init__(self, text_chars: int) -> None:
        self.turns: list[Turn] = []
        self._text_chars = text_chars
        self._now = self._before = self._asked = Time(0, 0, 0)
        self._owned = False
        self._rows: list[Row] = []  # of the latest step
        self._inputs: dict[str, str] = {}
        self._calls: dict[str, Row] = {}
        self._open: dict[str, Span] = {}  # by call
        self._notes: list[Row] = []  # for the step to come
        self._released: tuple[Time, bool] | None = None

    def add(self, record: Record) -> None:
        event = record.event
        self._advance(record.at_ms, died=isinstance(event, e.StepClaimed) and event.recovery)
        self._of_turns(event)
        self._of_steps(event)
        self._of_calls(event)

    def finish(self, view: View) -> None:
        for call in view.calls:
            if call.call_id in self._open:
                self._calls[call.call_id].status = call.status
                self._close(call.call_id)
        if self.turns and self.turns[-1].status == "open":
            self.turns[-1].status, self.turns[-1].end = view.status, self._now

    def _advance(self, at_ms: int, died: bool) -> None:
        now = self._before = self._now
        if self._owned and not died:
            self._now = Time(at_ms, now.work_ms + max(at_ms - now.at_ms, 0), now.pauses)
        else:
            self._now = Time(at_ms, now.work_ms, now.pauses + (died or at_ms - now.at_ms > _LEAST_PAUSE_MS))

    def _clip(self, text: str) -> str:
        return clip(text, self._text_chars)

    def _row(self, name: str, preview: str, status: str = "", since: Time | None = None, **texts: str) -> Row:
        spans = [Span(status if status != "ok" else "model", since, self._now)] if since else []
        kept = {label: self._clip(text) for label, text in texts.items() if text}
        row = Row(name, preview[:200], status, spans, kept, notable=status not in ("", "ok"))
        self._rows.append(row)
        return row

    def _of_turns(self, event: e.Event) -> None:
        match event:
            case e.InputAdmitted():
                text = event.text if event.kind == "prompt" else f"({event.kind})"
                self._inputs[event.id] = self._clip(text) + f" [{count(len(event.images), 'image')}]" * bool(
                    event.images
                )
            case e.TurnStarted():
                self.turns.append(Turn(event.turn, self._now, self._now))
                self._rows = []
            case e.InputDelivered():
                text = self._inputs.pop(event.id, "")
                if self.turns[-1].prompt:
                    self._notes.append(Row("steer", text[:200], texts={"text": text}))
                else:
                    self.turns[-1].prompt = text
            case e.TurnStopRequested():
                self._row("stop", f"the bound {event.bound} was reached" if event.bound else "asked for")
            case e.TurnEnded():
                turn = self.turns[-1]
                turn.status, turn.end, turn.usage = event.status, self._now, event.usage
                turn.answer, turn.cause = self._clip(event.text), self._clip(event.error or event.bound or "")
            case e.SessionForked():
                self._row("copied", f"everything above is from session {event.parent}")
            case e.HistoryExcluded():
                self._row("excluded", f"message {event.item} is hidden from the model")

    def _of_steps(self, event: e.Event) -> None:
        match event:
            case e.StepClaimed():
                self._claimed(event)
            case e.StepReleased():
                self._owned, self._released = False, (self._now, event.waiting)
            case e.StepEnded():
                self._owned = False
                if paths := [change.path for change in event.changes]:
                    self.turns[-1].files |= dict.fromkeys(paths)
                    self._row("files", ", ".join(paths), changed="\n".join(paths))
            case e.ModelReplied():
                outcome = {"stop": "ok", "pause": "ok", "stopped": "interrupted"}.get(
                    event.finish, event.finish
                )
                self._model(
                    "model", event.text, outcome, event.usage, reasoning=event.reasoning, reply=event.text
                )
            case e.ModelFailed():
                self._model("model", event.error, "error", event.usage, error=event.error)
            case e.HistoryCompacted():
                preview = f"{event.messages} messages summarised"
                self._model("compaction", preview, "ok", event.usage, summary=event.summary)
            case e.OutputRejected():
                self._row("output", event.problem, "invalid", problem=event.problem)
            case e.CommandPrompted():
                self._row("prompt", event.text, text=event.text)
            case e.WorkspaceCaptured() if event.skipped:
                self._row("snapshot", event.skipped, "skipped", reason=event.skipped)

    def _claimed(self, event: e.StepClaimed) -> None:
        self._rows = self.turns[-1].steps.setdefault(event.step, [])
        self._rows += self._notes
        if event.recovery:
            self._row("recovery", "the process died, and another went on", "crash", self._before)
            for call_id in [it for it, span in self._open.items() if span.tone == "running"]:
                self._close(call_id, "unknown", self._before)
        elif event.takeover:
            self._row("takeover", "taken from a process that may be alive", "takeover", self._now)
        elif self._released and not self._released[1]:
            self._row("hand-off", "the process closed, and another went on", "paused", self._released[0])
        self._owned, self._asked, self._released, self._notes = True, self._now, None, []

    def _model(self, name: str, preview: str, status: str, usage: Usage, **texts: str) -> None:
        spend = f"{usage.input_tokens:,} in ({usage.cached_tokens:,} cached), {usage.output_tokens:,} out"
        self._row(name, preview or tokens(usage), status, self._asked, **texts, tokens=spend)
        self.turns[-1].usage += usage
        self._asked = self._now

    def _of_calls(self, event: e.Event) -> None:
        match event:
            case e.ToolCalled():
                row = self._row(event.name, event.arguments, id=event.call, arguments=event.arguments)
                self._calls[event.call], row.status = row, "pending"
            case e.CommandCalled():
                self._calls[event.call] = self._row(f"/{event.name}", event.text, id=event.call)
            case e.ApprovalRequested():
                self._begin(event.call, "waiting")
                self._calls[event.call].texts["approval"] = f"asked for ({event.reason})"
            case e.ApprovalDecided():
                self._close(event.call)
                answer = "approved" if event.approved else "declined"
                self._calls[event.call].texts["approval"] += f", and {answer}" + " always" * event.always
            case e.ToolAdmitted():
                self._begin(event.call, "running")
            case e.ToolFailed():
                self._close(event.call, "error")
                row = self._calls[event.call]
                row.texts[f"attempt {len(row.spans)}"] = self._clip(event.error)
            case e.ToolAbandoned():
                self._close(event.call, "unknown")
            case e.ToolSettled() | e.ToolResolved():
                running = event.call in self._open and self._open[event.call].tone == "running"
                self._close(event.call, event.outcome if running else None)
                row = self._calls[event.call]
                row.status = event.outcome
                row.notable = event.outcome != "ok" or sum(it.tone != "waiting" for it in row.spans) > 1
                row.texts["result" if isinstance(event, e.ToolSettled) else "resolved"] = self._clip(
                    event.text
                )

    def _begin(self, call_id: str, tone: str) -> None:
        self._open[call_id] = span = Span(tone, self._now, self._now)
        self._calls[call_id].spans.append(span)

    def _close(self, call_id: str, tone: str | None = None, end: Time | None = None) -> None:
        if span := self._open.pop(call_id, None):
            span.tone, span.end = tone or span.tone, end or self._now
