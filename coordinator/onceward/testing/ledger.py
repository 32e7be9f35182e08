"""What happened, as seen from outside the database: commits, dispatches and model requests.

The product catches whatever a tool or a model raises. So a broken invariant is noted here, and `check`
raises it later.
"""

import re
from collections.abc import Sequence

from onceward.models.protocol import Message, Request
from onceward.testing.disk import Disk
from onceward.testing.story import NEVER_RAN, CallStory, Story
from onceward.testing.verify import verify
from onceward_eventlog import codec
from onceward_eventlog import events as e
from onceward_eventlog.reader import Reader
from onceward_tools import ToolContext

_WIRE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


class Violation(AssertionError):
    """An invariant does not hold."""

    def __init__(self, invariant: str, detail: str) -> None:
        super().__init__(invariant, detail)
        self.invariant, self.detail = invariant, detail
        self.script = ""  # that leads to it, in the simulator

    def __str__(self) -> str:
        return f"{self.invariant}: {self.detail}"


class Ledger:
    def __init__(self) -> None:
        self.stories: dict[int, Story] = {}  # by stream
        self.violation: Violation | None = None  # the first
        self._keys: dict[str, str] = {}  # idempotency key -> call id
        self._dispatches: list[tuple[int, int, CallStory]] = []  # with the stream and `seq` of the admission

    def require(self, condition: object, invariant: str, detail: str) -> None:
        if not condition and self.violation is None:
            self.violation = Violation(invariant, detail)

    def check(self) -> None:
        if self.violation:
            raise self.violation

    def story(self, session: str, stream: int) -> Story:
        if stream not in self.stories:
            self.stories[stream] = Story(session, self.require)
        return self.stories[stream]

    def named(self, session: str) -> list[Story]:
        """Every session that has had the name, the latest first."""
        return [story for story in reversed(self.stories.values()) if story.name == session]

    def dispatch(self, owner: str, ctx: ToolContext[object], *, idempotent: bool, gated: bool) -> CallStory:
        """A tool's or command's own code is starting."""
        admission = (ctx.attempt, owner)
        known = [
            (stream, story, story.calls[ctx.call_id])
            for stream, story in self.stories.items()
            if story.name == ctx.session and ctx.call_id in story.calls
        ]
        if not known:
            self.require(False, "durable-admission", f"{ctx.call_id} ran before it was in the log")
            return CallStory(ctx.call_id, "a call", "", 0, False)
        stream, story, call = next((it for it in known if admission in it[2].undispatched), known[-1])
        self.require(idempotent or not call.effects, "at-most-once", f"{call} ran twice")
        self.require(admission in call.undispatched, "durable-admission", f"{call} ran with no admission")
        self.require(call.outcome not in NEVER_RAN, "true-outcome", f"{call} is {call.outcome}, but ran")
        approved = call.approved or not (call.gate or (gated and call.name not in story.allowed))
        self.require(approved or len(call.admissions) > 1, "approval", f"{call} ran without its approval")
        own_key = self._keys.setdefault(ctx.idempotency_key, call.id) == call.id
        steady = sum(call_id == call.id for call_id in self._keys.values()) == 1
        self.require(own_key and steady, "idempotency-key", f"{call} has a shared or changing key")
        call.undispatched.discard(admission)
        call.effects += 1
        if call.admissions:
            self._dispatches.append((stream, story.events.index(call.admissions[-1]) + 1, call))
        return call

    def judge(self, request: Request) -> None:
        """Hold a request to what the strictest provider accepts."""
        if problem := _malformed(request.messages):
            self.require(False, "well-formed-request", problem)

    def compare(self, reader: Reader) -> None:
        """The database holds all that was committed, and nothing else."""
        stored: dict[int, list[tuple[str, str]]] = {stream: [] for stream in self.stories}
        query = "SELECT stream, type, data FROM log JOIN sessions s ON s.id = stream ORDER BY stream, seq"
        for stream, tag, data in reader.query(query):
            stored.setdefault(stream, []).append((tag, data))
        for stream, seq, call in self._dispatches:
            kept = self.stories[stream].deleted or len(stored[stream]) >= seq
            self.require(kept, "durable-admission", f"{call} ran, and its admission was then lost")
        for stream, rows in stored.items():
            story = self.stories.get(stream)
            told: Sequence[e.Event] = story.events if story and not story.deleted else ()
            same = rows == [(event.type, codec.encode(event)) for event in told]
            self.require(same, "nothing-lost", f"{len(told)} events were committed; the log has {len(rows)}")

    def conclude(self, disk: Disk) -> None:
        """The last checks of a run. Raise its first violation."""
        self.compare(disk.reader)
        for problem in verify(disk.path).problems:
            self.require(False, "verify", problem)
        self.check()


def _malformed(messages: Sequence[Message]) -> str | None:
    if not messages or messages[0].role != "user":
        return "the request does not start with a user's message"
    seen: set[str | None] = set()
    awaited: list[str | None] = []
    for at, message in enumerate(messages):
        if not (message.text.strip() or message.calls or message.images or message.opaque):
            return f"message {at} is empty"
        if (message.role == "tool") != bool(awaited) or (awaited and message.answers != awaited.pop(0)):
            return f"message {at} parts a call from its result"
        for call in message.calls:
            if call.id in seen or not _WIRE_ID.fullmatch(call.id or ""):
                return f"message {at} has the call id {call.id!r}, which is repeated or not valid"
            seen.add(call.id)
            awaited.append(call.id)
    return "the last call has no result" if awaited else None
