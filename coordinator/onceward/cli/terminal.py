"""All output. Whatever is written here is first made inert, so no caller can forget to."""

import atexit
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TextIO

import click
import msgspec

from onceward.cli.text import inert, one_line

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

Part = str | tuple[str, str]  # text, alone or with its style: a colour, "bold" or "dim"

_COLOURS = {
    "green": ("ok", "completed", "approved"),
    "cyan": ("running", "ready"),
    "yellow": ("waiting", "interrupted", "declined", "cancelled", "over_budget"),
    "red": ("error", "invalid", "failed", "abandoned"),
    "magenta": ("unknown",),
}
_STYLE_OF = {word: colour for colour, words in _COLOURS.items() for word in words}
_UNLIMITED_COLUMNS = 10_000
_LEAST_LAST_COLUMNS = 20


def status(word: str) -> tuple[str, str]:
    return word, _STYLE_OF.get(word, "dim")


class Stream:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.is_terminal = file.isatty()
        self._styled = (
            self.is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        )

    def write(self, *parts: Part) -> None:
        self._send("".join(self._paint(part, inert) for part in parts))

    def line(self, *parts: Part) -> None:
        """Exactly one line, so that a name or a result cannot forge another."""
        self._send("".join(self._paint(part, one_line) for part in parts) + "\n")

    def block(self, text: str, indent: str = "") -> None:
        if text:
            self.write(indent + text.removesuffix("\n").replace("\n", "\n" + indent) + "\n")

    def json(self, value: object) -> None:
        plain = msgspec.to_builtins(value, enc_hook=str)
        self._send(json.dumps(plain) + "\n")  # ASCII, whatever the encoding and whatever the text holds

    def raw(self, text: str) -> None:
        self._file.flush()
        self._file.buffer.write(text.encode())
        self._file.buffer.flush()

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[Part]]) -> None:
        """Only the last column gives way to a narrow terminal, so that names can be copied whole."""
        from rich.table import Table

        cells = [[*map(_cell, row)] for row in rows]
        table = Table(box=None, pad_edge=False, header_style="dim", show_header=any(headings))
        for heading in headings[:-1]:
            table.add_column(heading, no_wrap=True)
        table.add_column(headings[-1], overflow="fold")
        for row in cells:
            table.add_row(*row)
        console = self._console()
        widths = [max(cell.cell_len for cell in it) for it in zip(map(_cell, headings), *cells, strict=True)]
        least = sum(width + 2 for width in widths[:-1]) + _LEAST_LAST_COLUMNS
        console.size = max(console.width, least), console.height
        with console.capture() as captured:
            console.print(table)
        self._send("".join(line.rstrip() + "\n" for line in captured.get().splitlines()))

    @contextmanager
    def progress(self, label: str) -> Iterator[Callable[[int, int], None]]:
        """A bar that shows at a terminal only. Call what it gives with how much is done, and of what."""
        if not self.is_terminal:
            yield lambda done, total: None
            return
        from rich.progress import Progress

        with Progress(console=self._console(), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)

    def _console(self) -> "Console":
        from rich.console import Console

        return Console(file=self._file, width=None if self.is_terminal else _UNLIMITED_COLUMNS)

    def _paint(self, part: Part, clean: Callable[[str], str]) -> str:
        text, style = (part, "") if isinstance(part, str) else part
        if not (style and self._styled):
            return clean(text)
        if style in ("bold", "dim"):
            return click.style(clean(text), bold=style == "bold" or None, dim=style == "dim" or None)
        return click.style(clean(text), fg=style)

    def _send(self, text: str) -> None:
        encoding = self._file.encoding
        click.echo(
            text.encode(encoding, "backslashreplace").decode(encoding), self._file, nl=False, color=True
        )


def _cell(part: Part) -> "Text":
    from rich.text import Text

    text, style = (part, "") if isinstance(part, str) else part
    return Text(one_line(text), style)


def reserve_stdout() -> Stream:
    """Keep stdout for ourselves. What an app's code or its child processes print goes to stderr.

    It is never given back, since a thread or an exit handler may print after we are done.
    """
    sys.stdout.flush()
    ours = open(os.dup(1), "w", encoding=sys.stdout.encoding)  # noqa: SIM115
    os.dup2(2, 1)
    sys.stdout = sys.stderr

    @atexit.register
    def close() -> None:
        with suppress(OSError):  # each write is flushed, so what is left has raised its error already
            ours.close()

    return Stream(ours)
