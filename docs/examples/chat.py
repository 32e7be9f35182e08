"""A chat window that survives being killed.

    pip install PySide6-Essentials
    python chat.py                              # a scripted model; needs no key
    python chat.py --model openai:gpt-5-mini

The window keeps no conversation of its own. Whenever the feed stirs, it asks for a view and draws that.
"""

import argparse
import signal
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from chat_agent import shop_agent
from chat_widgets import STYLE, Bubble, Card, Transcript, button, label, restyle, row
from PySide6.QtCore import Qt, QTimer, Signal
from PySide6.QtWidgets import QApplication, QLineEdit, QVBoxLayout, QWidget

from onceward import BlockingCoordinator, BlockingSession, LogError, Record, View
from onceward.models import model_from_name

STATUS = {
    "idle": "Ready",
    "running": "Working",
    "waiting": "Needs your approval",
    "ready": "Paused",
    "abandoned": "Cut off",
}
ENDINGS = {"interrupted": "Stopped.", "declined": "Declined.", "over_budget": "Out of budget."}


class Chat(QWidget):
    # Feeds and futures call back on other threads. A queued signal carries each call to this one.
    posted = Signal(object)

    def __init__(self, session: BlockingSession) -> None:
        super().__init__()
        self.session = session
        self.progress: dict[str, str] = {}
        self.fetching = self.stale = False
        self.lay_out()
        self.posted.connect(self.run_posted, Qt.ConnectionType.QueuedConnection)

        view = session.view()
        self.draw(view)
        self.feed = session.events(after=view.cursor)
        self.feed.subscribe(lambda record: self.posted.emit(partial(self.hear, record)))
        # A process that dies writes no event, so look now and then in case another window was driving.
        QTimer(self, interval=1000, timeout=self.refresh).start()

    def lay_out(self) -> None:
        self.setWindowTitle("Onceward")
        self.resize(620, 660)
        self.spend, self.status, self.error = label("", "muted"), label("", "pill"), label("", "error")
        self.error.setWordWrap(True)
        self.error.hide()
        self.transcript = Transcript()
        self.entry = QLineEdit(placeholderText="Try “Refund order 17”", returnPressed=self.send)
        self.stop = button("Stop", lambda: self.start(self.session.stop.future()))
        column = QVBoxLayout(self, spacing=0)
        column.setContentsMargins(0, 0, 0, 0)
        column.addWidget(row("header", label("Order desk", "title"), None, self.spend, self.status))
        column.addWidget(self.transcript, 1)
        column.addWidget(self.error)
        column.addWidget(row("footer", self.entry, self.stop, button("Send", self.send, primary=True)))
        self.entry.setFocus()

    def closeEvent(self, event: object) -> None:
        self.feed.close()

    # Talking to the session, without ever blocking this thread

    def run_posted(self, function: Callable[[], None]) -> None:
        function()

    def start(self, future: Future, then: Callable[[], object] = lambda: None) -> None:
        def finish() -> None:
            if error := future.exception():
                self.error.setText(str(error))
                self.error.show()
            then()

        future.add_done_callback(lambda _: self.posted.emit(finish))

    def send(self) -> None:
        if text := self.entry.text().strip():
            self.entry.clear()
            self.error.hide()
            sent = self.session.send.future(text, mode="steer")
            self.start(sent, lambda: sent.exception() and self.entry.setText(text))

    def resume(self) -> None:
        self.start(self.session.resume.future(queued=True))

    def answer(self, decide: Callable[[str], Future], call_id: str) -> None:
        self.start(decide(call_id), self.resume)

    def resolve(self, call_id: str, outcome: str) -> None:
        self.start(self.session.resolve.future(call_id, outcome, "The user checked."))

    def hear(self, record: Record) -> None:
        if record.type == "Tool.Progress":
            self.progress[record.event.call] = record.event.text
        self.refresh()

    def refresh(self) -> None:
        """Keep one request for a view in flight, however fast the records come."""
        self.stale = self.fetching
        if not self.fetching:
            self.fetching, fetched = True, self.session.view.future()
            self.start(fetched, partial(self.arrive, fetched))

    def arrive(self, fetched: Future) -> None:
        self.fetching = False
        if not fetched.exception():
            self.draw(fetched.result())
        if self.stale:
            self.refresh()

    # Drawing

    def draw(self, view: View) -> None:
        self.status.setText(STATUS[view.status])
        restyle(self.status, view.status)
        self.spend.setText(f"{view.usage.total_tokens:,} tokens")
        self.stop.setEnabled(view.status != "idle")

        calls, rows = {call.call_id: call for call in view.calls}, []
        for message in view.messages:
            if message.text and message.mark not in ("note", "summary"):
                rows.append((Bubble, message.role, message.text))
            rows += [self.card(view, calls[call_id]) for call_id in message.call_ids]
        if view.streaming:
            rows.append((Bubble, "assistant", view.streaming))
        rows += [(Bubble, "queued", item.text) for item in view.inbox]
        if ending := view.error or ENDINGS.get(view.ending):
            rows.append((Bubble, "notice", ending))
        if view.status in ("abandoned", "ready"):
            text = "This turn has not finished. Resuming repeats nothing that may already have happened."
            rows.append((Card, "Pick up where you left off?", view.status, "", text, {"Resume": self.resume}))
        self.transcript.draw(rows)

    def card(self, view: View, call) -> tuple:
        session, call_id, arguments, actions = self.session, call.call_id, call.arguments, {}
        text = self.progress.get(call_id, "") if call.status == "running" else call.result or ""
        for approval in view.approvals:
            if approval.call_id == call_id:
                arguments = approval.arguments  # whole, where the call's own are a preview
                text = "An equal call may have run already." if approval.reason == "repeat" else ""
                actions["Decline"] = partial(self.answer, session.decline.future, call_id)
                actions["Approve"] = partial(self.answer, session.approve.future, call_id)
        if call.status == "unknown":
            text = "It started, but its result was never recorded. Check, then say what happened."
            actions["It did not run"] = partial(self.resolve, call_id, "cancelled")
            actions["It ran"] = partial(self.resolve, call_id, "ok")
        return Card, call.name, call.status, arguments, text, actions


def main() -> None:
    parser = argparse.ArgumentParser(description="A chat window that survives being killed.")
    parser.add_argument("--db", type=Path, default="chat.db")
    parser.add_argument("--model", help="PROVIDER:NAME, such as openai:gpt-5-mini")
    parser.add_argument("--base-url", help="for a local server or a gateway")
    options = parser.parse_args()
    try:
        agent = shop_agent(model_from_name(options.model, options.base_url) if options.model else None)
        coordinator = BlockingCoordinator(options.db, agent, deps=options.db.with_suffix(".refunds.txt"))
    except (ValueError, LogError) as error:
        parser.error(str(error))

    app = QApplication.instance() or QApplication([])
    app.setStyle("Fusion")
    app.setStyleSheet(STYLE)
    signal.signal(signal.SIGINT, lambda *_: app.quit())
    with coordinator:
        window = Chat(coordinator.session("chat"))
        window.show()
        app.exec()


if __name__ == "__main__":
    main()
