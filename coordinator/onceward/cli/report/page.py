"""The timeline as HTML. `<details>` folds it, and its policy forbids any script or fetch."""

import html
from collections.abc import Callable, Iterator
from importlib.resources import files

from onceward import View
from onceward.cli.reading import diff_style
from onceward.cli.report.timeline import Row, Span, Time, Turn
from onceward.cli.text import count, duration, inert, moment, one_line, tokens

START = '<!doctype html><html lang="en" data-onceward="report">'
_STEPS_A_CHART = 50
_OPEN_TURNS = 10
_LISTED = 20
_WHOLE_IN_A_HEADING = 70
_PAUSE_SHARE = 0.15  # of a chart's work, for a pause of any length
_LEGEND = (
    ("model", "model"),
    ("ok", "tool"),
    ("error", "error"),
    ("unknown", "outcome unknown"),
    ("waiting", "waiting for a person"),
    ("crash", "no process"),
)
_Steps = list[tuple[int, list[Row]]]


def _text(text: str) -> str:
    return html.escape(inert(text))


def _badge(status: str) -> str:
    return f'<span class="badge {_text(status)}">{_text(status.replace("_", " "))}</span>' if status else ""


def render(view: View, turns: list[Turn]) -> str:
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    head = f"""{START}<head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{_text(view.session)} · Onceward</title><style>{style}</style></head><body><main>"""
    parts = [head, *_overview(view, turns), *_notable(turns), *_inbox(view)]
    legend = "".join(f'<span><i class="{tone}"></i>{label}</span>' for tone, label in _LEGEND)
    parts.append(f'<h2>Timeline</h2><p class="legend">{legend}<span>Pauses are not to scale.</span></p>')
    for turn in turns:
        parts += _turn(turn, opened=turn.number > view.turn - _OPEN_TURNS)
    return "\n".join([*parts, "</main></body></html>\n"])


def _overview(view: View, turns: list[Turn]) -> Iterator[str]:
    rows = [row for turn in turns for rows in turn.steps.values() for row in rows]
    period = f"{moment(turns[0].start.at_ms)} to {moment(turns[-1].end.at_ms)}" if turns else "No turn yet"
    yield f'<header><p class="dim">Onceward session · {period}</p>'
    yield f'<h1>{_text(view.session)} {_badge(view.status)}</h1></header><dl class="figures">'
    figures = {
        "Turns": f"{len(turns):,}",
        "Steps": f"{sum(len(turn.steps) for turn in turns):,}",
        "Calls": f"{sum('id' in row.texts for row in rows):,}",
        "Recoveries": f"{sum(row.status in ('crash', 'takeover') for row in rows):,}",
        "Unknown outcomes": f"{len(view.unknown):,}",
        "Tokens, estimated" if view.usage.estimated else "Tokens": f"{view.usage.total_tokens:,}",
        "Working time": duration(view.seconds * 1000),
    }
    yield from (f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in figures.items())
    yield "</dl>"


def _notable(turns: list[Turn]) -> Iterator[str]:
    found = [
        (turn.number, step, row)
        for turn in turns
        for step, rows in turn.steps.items()
        for row in rows
        if row.notable or row.status in ("waiting", "abandoned")
    ]
    if not found:
        return
    # What still needs a person comes first, and then the latest.
    found.sort(key=lambda item: (item[2].status not in ("unknown", "waiting"), -item[1]))
    yield '<h2>Worth a look</h2><ul class="card list">'
    for number, (turn, step, row) in enumerate(found[:_LISTED]):
        row.anchor = f"row-{number}"
        why = "retried" if row.status == "ok" and len(row.spans) > 1 else row.status
        link = f'<a href="#{row.anchor}">Turn {turn}, step {step}</a>'
        yield f"<li>{link}<span>{_badge(why)}</span>{_label(row)}</li>"
    if found[_LISTED:]:
        yield f'<li class="dim">and {len(found) - _LISTED:,} more</li>'
    yield "</ul>"


def _inbox(view: View) -> Iterator[str]:
    if view.inbox:
        yield '<h2>Inbox</h2><ul class="card list">'
        for item in view.inbox:
            label = _label(Row("", item.text))
            yield f'<li><span class="dim">{_text(item.id)}</span><span>{_badge(item.mode)}</span>{label}</li>'
        yield "</ul>"


def _turn(turn: Turn, opened: bool) -> Iterator[str]:
    facts = f"{count(len(turn.steps), 'step')} · {tokens(turn.usage)} · {_length(turn.start, turn.end)}"
    yield f'<details class="card turn"{" open" * opened}><summary>'
    yield _label(Row(f"Turn {turn.number}", turn.prompt))
    yield f'<span class="dim">{facts}</span>{_badge(turn.status)}</summary>'
    if len(turn.prompt) > _WHOLE_IN_A_HEADING:
        yield from _said("Prompt", turn.prompt)
    steps = list(turn.steps.items())
    for start in range(0, len(steps), _STEPS_A_CHART):
        part = steps[start : start + _STEPS_A_CHART]
        if len(steps) <= _STEPS_A_CHART:
            yield from _chart(part)
        else:
            marks = {row.status for _, rows in part for row in rows if row.notable}
            yield f'<details class="part"><summary>Steps {part[0][0]:,} to {part[-1][0]:,}'
            yield from (*map(_badge, sorted(marks)), "</summary>", *_chart(part), "</details>")
    yield from _said("Cause", turn.cause)
    yield from _said("Answer", turn.answer)
    if turn.files:
        lines = (f'<span class="{diff_style(line)}">{_text(line)}</span>' for line in turn.diff.split("\n"))
        yield f'<details class="part" open><summary>{count(len(turn.files), "file")} changed</summary>'
        yield '<pre class="diff">' + "".join(lines) + "</pre></details>"
    yield "</details>"


def _said(label: str, text: str) -> Iterator[str]:
    if text:
        yield f'<div class="said"><span class="dim">{label}</span><p>{_text(text)}</p></div>'


def _chart(steps: _Steps) -> Iterator[str]:
    times = [
        time for _, rows in steps for row in rows for span in row.spans for time in (span.start, span.end)
    ]
    work = [time.work_ms for time in times] or [0]
    pause_ms = max((max(work) - min(work)) * _PAUSE_SHARE, 1)
    places = [time.work_ms + time.pauses * pause_ms for time in times] or [0]
    first, length = min(places), max(max(places) - min(places), 1)

    def percent(time: Time) -> float:
        return (time.work_ms + time.pauses * pause_ms - first) / length * 100

    for number, rows in steps:
        yield f'<div class="step"><span class="dim">Step {number:,}</span><div>'
        yield from (_row(row, percent) for row in rows)
        yield "</div></div>"


def _row(row: Row, percent: Callable[[Time], float]) -> str:
    def bar(span: Span) -> str:
        left, right = percent(span.start), percent(span.end)
        return f'<i class="{_text(span.tone)}" style="left:{left:.1f}%;width:{right - left:.1f}%"></i>'

    timed = row.spans and row.spans[-1].tone not in ("unknown", "running", "waiting")
    took = _length(row.spans[0].start, row.spans[-1].end) if timed else ""
    attempts = sum(span.tone != "waiting" for span in row.spans)
    times = f" &times;{attempts}" * (attempts > 1)
    texts = row.texts or {"note": row.preview}
    body = "".join(f"<dt>{label}</dt><dd>{_text(text)}</dd>" for label, text in texts.items())
    anchor = f' id="{row.anchor}"' if row.anchor else ""
    return (
        f'<details class="row"><summary>{_label(row)}'
        f'<span class="track">{"".join(map(bar, row.spans))}</span>'
        f"<span>{_badge(row.status)}{times}</span><time>{took}</time></summary>"
        f"<dl{anchor}>{body}</dl></details>"
    )


def _label(row: Row) -> str:
    return f'<span class="label"><b>{_text(row.name)}</b> {_text(one_line(row.preview, 120))}</span>'


def _length(start: Time, end: Time) -> str:
    return duration(end.at_ms - start.at_ms)
