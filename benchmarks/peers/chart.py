"""The results as an SVG chart: a panel of bars for each row, with each peer at its best."""

from html import escape

from peers.results import Result, Score, figure
from peers.table import amount, name

CHARTED = ("one", "eight", "many", "slow-many", "start", "resume", "disk", "syncs-one")
MARGIN, GUTTER, PANEL_WIDTH, BAR_WIDTH = 24, 36, 440, 275
HEADING_HEIGHT, BAR_PITCH = 46, 36
# The chart has a background of its own, because a page's theme need not be the one that the browser reports.
STYLE = """
text { font: 12px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #59636e }
.card { fill: #fff; stroke: #d1d9e0 }
.title { font-size: 14px }
.title, .strong { font-weight: 600; fill: #1f2328 }
.ours { fill: #0969da }
.peer { fill: #afb8c1 }
@media (prefers-color-scheme: dark) {
  text { fill: #9da7b3 }
  .card { fill: #0d1117; stroke: #3d444d }
  .title, .strong { fill: #f0f6fc }
  .ours { fill: #4493f8 }
  .peer { fill: #59636e }
}
"""


def svg(results: dict[str, Result]) -> str:
    panels = [results[key] for key in CHARTED if key in results and results[key].ranked()]
    shapes, top = [], MARGIN
    for first in range(0, len(panels), 2):
        pair = panels[first : first + 2]
        for column, result in enumerate(pair):
            shapes += _panel(result, MARGIN + column * (PANEL_WIDTH + GUTTER), top)
        top += HEADING_HEIGHT + BAR_PITCH * max(len(_shown(result)) for result in pair) + MARGIN
    note = (
        "Each peer in its best configuration. Multiples are of the best peer. † Does not record every call."
    )
    shapes.append(_text(MARGIN, top + 4, note))
    width, height = 2 * (MARGIN + PANEL_WIDTH) + GUTTER, top + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}">',
            "<title>Onceward beside its peers</title>",
            f"<style>{STYLE}</style>",
            f'<rect class="card" x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="10"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _shown(result: Result) -> list[Score]:
    best: dict[object, Score] = {}
    for score in result.ranked():
        best.setdefault(score.entry if score.ours else score.entry.product, score)
    return list(best.values())


def _panel(result: Result, left: int, top: int) -> list[str]:
    row, scores = result.row, _shown(result)
    longest = max(score.median for score in scores)
    shapes = [
        _text(left, top + 14, row.title, "title"),
        _text(left, top + 32, f"{'Higher' if row.more_is_better else 'Lower'} is better"),
    ]
    for place, score in enumerate(scores):
        y = top + HEADING_HEIGHT + place * BAR_PITCH
        length = max(2, round(BAR_WIDTH * score.median / longest))
        ink, paint = ("strong", "ours") if score.ours else ("", "peer")
        ratio = result.ratio(score) if score.ours else None
        value = amount(score, row) + (f" ({figure(ratio)}x)" if ratio else "")
        shapes += [
            _text(left, y + 11, name(score, row), ink),
            f'<rect class="{paint}" x="{left}" y="{y + 16}" width="{length}" height="11" rx="2"/>',
            _text(left + length + 6, y + 26, value, ink),
        ]
    return shapes


def _text(x: int, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" class="{style}">{escape(words)}</text>'
