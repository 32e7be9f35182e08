"""Plays a person at the example's window: `chat_user.py PART SCREENSHOTS [the example's options]`.

A part is a generator of conditions to wait for.
"""

import os
import sys
import traceback
from pathlib import Path

from PySide6.QtCore import Qt, QTimer
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QLabel, QLineEdit, QPushButton, QTextEdit

sys.path.insert(0, str(Path(__file__).parents[2] / "docs" / "examples"))
import chat

MARKUP = "<b>Hi</b> <img src=x> &amp;"


class Person:
    def __init__(self, screenshots):
        [self.window] = [it for it in QApplication.topLevelWidgets() if isinstance(it, chat.Chat)]
        self.screenshots = Path(screenshots)

    def visible(self, kind):
        return [widget for widget in self.window.findChildren(kind) if widget.isVisible()]

    def text(self):
        texts = [it.toPlainText() for it in self.visible(QTextEdit)]
        return "\n".join(texts + [it.text() for it in self.visible(QLabel)])

    def sees(self, *texts):
        return lambda: all(text in self.text() for text in texts)

    def say(self, text):
        QTest.keyClicks(self.visible(QLineEdit)[0], text)
        QTest.keyClick(self.visible(QLineEdit)[0], Qt.Key.Key_Return)

    def press(self, title):
        yield lambda: any(it.text() == title and it.isEnabled() for it in self.visible(QPushButton))
        QTest.mouseClick(next(it for it in self.visible(QPushButton) if it.text() == title), Qt.LeftButton)

    def look(self, name):
        for _ in range(10):  # the layout settles over a few turns of the event loop
            yield lambda: True
        assert self.window.grab().save(str(self.screenshots / f"{name}.png"))

    def approves_a_refund(self):
        self.say("My teapot came cracked. Please refund order 17.")
        yield self.sees("Needs your approval", '"cents": 4200')
        yield from self.look("approval")
        yield from self.press("Approve")
        yield self.sees("Waiting for the bank")
        print("refunding", flush=True)
        yield lambda: False

    def recovers(self):
        yield self.sees("Cut off", "cracked")
        yield from self.look("abandoned")
        yield from self.press("Resume")
        yield self.sees("will not send it again", "unknown", "Ready")
        yield from self.look("chat")
        yield from self.press("It ran")
        yield lambda: "unknown" not in self.text()

    def stops_and_declines(self):
        self.say(MARKUP + " " + "w" * 200)
        yield self.sees("I am a script", MARKUP)
        yield from self.press("Stop")
        yield self.sees("Stopped.", "I am a script")
        assert "start it again" not in self.text()
        self.say("Refund 5")
        yield from self.press("Decline")
        yield self.sees("Declined.")
        yield from self.look("stopped")
        assert all(it.textFormat() == Qt.TextFormat.PlainText for it in self.visible(QLabel))

    def meets_an_error(self):
        self.say("Hello")
        yield self.sees("<b>no such model</b>")


def play(part, screenshots):
    steps, condition = getattr(Person(screenshots), part)(), lambda: True

    def tick():
        nonlocal condition
        if condition() and not (condition := next(steps, None)):
            return QApplication.quit()
        QTimer.singleShot(10, tick)

    tick()


def fail(*error):
    traceback.print_exception(*error)
    os._exit(1)  # Qt would print it and carry on


sys.excepthook = fail
app = QApplication([])
part, screenshots = sys.argv.pop(1), sys.argv.pop(1)
QTimer.singleShot(0, lambda: play(part, screenshots))
QTimer.singleShot(60_000, lambda: fail(TimeoutError(Person(screenshots).text())))
chat.main()
