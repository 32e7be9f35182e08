"""The looks of chat.py. Qt guesses at markup unless told not to, so every text here is set as plain."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtGui import QFontDatabase
from PySide6.QtWidgets import (
    QFrame,
    QHBoxLayout,
    QLabel,
    QPushButton,
    QScrollArea,
    QTextEdit,
    QVBoxLayout,
    QWidget,
)

STYLE = """
* { font-size: 14px; color: #1f2433; }
Chat, Transcript, #page { background: #f4f5f9; border: none; }
#header { background: white; border-bottom: 1px solid #e2e4ec; }
#footer { background: white; border-top: 1px solid #e2e4ec; }
#title { font-size: 17px; font-weight: 600; }
#name { font-weight: 600; }
#error { background: #fde5e3; color: #a3261c; padding: 10px 18px; }
Text { background: transparent; border: none; }
#muted, #code { color: #646b80; font-size: 13px; }
#pill { background: #e9ebf2; color: #4d5468; border-radius: 10px; padding: 3px 10px; font-size: 12px; }
#pill[state=ok], #pill[state=idle] { background: #dcf4e6; color: #14673a; }
#pill[state=running] { background: #e3e5ff; color: #3d3fc4; }
#pill[state=waiting], #pill[state=unknown], #pill[state=abandoned] { background: #ffefcc; color: #855400; }
#pill[state=error], #pill[state=invalid] { background: #fde5e3; color: #a3261c; }
#bubble, Card { background: white; border: 1px solid #e2e4ec; border-radius: 12px; }
#bubble[state=user] { background: #4f52d9; border-color: #4f52d9; }
#bubble[state=queued] { background: #e3e5ff; border: 1px dashed #4f52d9; }
#bubble[state=notice] { background: transparent; border: none; }
Text[state=user] { color: white; }
Text[state=notice] { color: #646b80; }
Card { background: #fafbfd; }
Card[state=asks] { background: #fffcf4; border-color: #efc56b; }
QLineEdit { background: #f4f5f9; border: 1px solid #e2e4ec; border-radius: 9px; padding: 8px 10px; }
QLineEdit:focus { background: white; border-color: #4f52d9; }
QPushButton { background: white; border: 1px solid #cfd3e0; border-radius: 9px; padding: 8px 16px; }
QPushButton:hover, QPushButton:focus { border-color: #1f2433; }
QPushButton:disabled { color: #b4b9c9; border-color: #e9ebf2; }
#primary { background: #4f52d9; border-color: #4f52d9; color: white; }
#primary:hover, #primary:focus { background: #3d3fc4; }
QScrollBar { background: #f4f5f9; width: 8px; }
QScrollBar::handle { background: #cfd3e0; border-radius: 4px; min-height: 30px; }
QScrollBar::add-line, QScrollBar::sub-line, QScrollBar::add-page, QScrollBar::sub-page { height: 0; }
"""


def label(text: str, name: str) -> QLabel:
    return QLabel(text, objectName=name, textFormat=Qt.TextFormat.PlainText)


def button(text: str, action: Callable[[], None], primary: bool = False) -> QPushButton:
    made = QPushButton(text, objectName="primary" if primary else "", clicked=lambda: action())
    made.setFocusPolicy(Qt.FocusPolicy.TabFocus)  # after a click, typing must not press the next button
    return made


def row(name: str, *widgets: QWidget | None) -> QFrame:
    """Widgets side by side, with a gap for each None."""
    frame = QFrame(objectName=name)
    layout = QHBoxLayout(frame, spacing=10)
    layout.setContentsMargins(*(18, 14, 18, 14) if name else (0, 0, 0, 0))
    for widget in widgets:
        if widget:
            layout.addWidget(widget)
        else:
            layout.addStretch()
    return frame


def restyle(widget: QWidget, state: str) -> None:
    if widget.property("state") != state:
        widget.setProperty("state", state)
        widget.style().polish(widget)


class Text(QTextEdit):
    """As tall as its text. Unlike a label it breaks long words, so no part of a call stays out of sight."""

    def __init__(self, name: str = "") -> None:
        super().__init__(objectName=name, readOnly=True)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.document().setDocumentMargin(0)
        self.document().documentLayout().documentSizeChanged.connect(self.fit)

    def fit(self) -> None:
        self.setFixedHeight(round(self.document().size().height()))

    def draw(self, text: str) -> None:
        self.setHidden(not text)
        if text != self.toPlainText():
            self.setPlainText(text)


class Bubble(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.text, self.frame = Text(), QFrame(objectName="bubble")
        inside = QVBoxLayout(self.frame)
        inside.setContentsMargins(13, 9, 13, 9)
        inside.addWidget(self.text)
        QHBoxLayout(self).setContentsMargins(0, 0, 0, 0)
        self.layout().addWidget(self.frame)

    def draw(self, role: str, text: str) -> None:
        side = Qt.AlignmentFlag.AlignRight if role in ("user", "queued") else Qt.AlignmentFlag.AlignLeft
        self.layout().setAlignment(self.frame, side)
        restyle(self.frame, role)
        restyle(self.text, role)
        self.text.draw(text)
        self.text.setFixedWidth(min(self.text.fontMetrics().size(0, text[:500]).width() + 8, 450))


class Card(QFrame):
    def __init__(self) -> None:
        super().__init__()
        self.setFixedWidth(478)
        self.name, self.status, self.code, self.text = (
            label("", "name"),
            label("", "pill"),
            Text("code"),
            Text("muted"),
        )
        self.code.setFont(QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont))
        self.buttons, self.actions_by_name = row("", None), {}
        column = QVBoxLayout(self, spacing=7)
        column.setContentsMargins(13, 10, 13, 11)
        for widget in (row("", self.name, None, self.status), self.code, self.text, self.buttons):
            column.addWidget(widget)

    def draw(
        self, name: str, status: str, code: str, text: str, actions: dict[str, Callable[[], None]]
    ) -> None:
        self.name.setText(name)
        self.status.setText(status)
        self.code.draw(code)
        self.text.draw(text)
        restyle(self.status, status)
        restyle(self, "asks" if actions else "")
        if list(actions) != list(self.actions_by_name):
            for old in self.buttons.findChildren(QPushButton):
                old.hide()
                old.deleteLater()
            for at, title in enumerate(actions, 1):
                self.buttons.layout().addWidget(button(title, partial(self.press, title), at == len(actions)))
        self.actions_by_name = actions
        self.buttons.setHidden(not actions)

    def press(self, title: str) -> None:
        self.actions_by_name[title]()


class Transcript(QScrollArea):
    """Draws rows of (widget class, *arguments). It reuses widgets, so a selection survives a redraw."""

    def __init__(self) -> None:
        super().__init__(widgetResizable=True, minimumWidth=530, focusPolicy=Qt.FocusPolicy.NoFocus)
        self.setWidget(QWidget(objectName="page"))
        self.column = QVBoxLayout(self.widget(), spacing=10)
        self.column.setContentsMargins(18, 18, 18, 18)
        self.column.addStretch(1)
        self.rows: list[Bubble | Card] = []
        self.bottom = 0
        self.verticalScrollBar().rangeChanged.connect(self.follow)

    def follow(self, top: int, bottom: int) -> None:
        if self.verticalScrollBar().value() >= self.bottom:  # unless the reader has scrolled up
            self.verticalScrollBar().setValue(bottom)
        self.bottom = bottom

    def draw(self, rows: list[tuple]) -> None:
        for at, (kind, *arguments) in enumerate(rows):
            if at == len(self.rows) or type(self.rows[at]) is not kind:
                self.cut(at)
                self.rows.append(kind())
                self.column.insertWidget(at, self.rows[at])
            self.rows[at].draw(*arguments)
        self.cut(len(rows))

    def cut(self, length: int) -> None:
        while len(self.rows) > length:
            widget = self.rows.pop()
            self.column.removeWidget(widget)
            widget.hide()
            widget.deleteLater()
