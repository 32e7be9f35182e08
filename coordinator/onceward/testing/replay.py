"""Holding a recorded session against today's agent.

Up to the first difference, today's session is the recorded one. So wherever the agent had a say, the core
decides again on the recorded state with today's agent, and the two decisions are compared. Replies, results,
approvals and crashes come off the log: no model, tool or command runs, and nothing is written.
"""

import difflib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import msgspec

from onceward.core import calls, compaction, steps
from onceward.core.draft import Draft, World
from onceward.core.fold import fold
from onceward.core.history import clip
from onceward.core.state import ImpossibleEvent, State, open_step
from onceward.runtime.agent import Agent
from onceward.runtime.errors import NotFound
from onceward.runtime.views import Value
from onceward_eventlog import database
from onceward_eventlog import events as e
from onceward_eventlog.errors import DatabaseDamaged
from onceward_eventlog.reader import Reader
from onceward_eventlog.values import ToolSpec

_SHOWN_CHARS = 4000
_Comparison = tuple[str, str, str]  # of what, as recorded, and today


class Divergence(Value, frozen=True):
    """The first place where today's agent differs. `seq` is the recorded event at which it shows."""

    turn: int
    step: int
    seq: int
    what: str
    recorded: str
    today: str

    def __str__(self) -> str:
        lines = difflib.unified_diff(
            self.recorded.splitlines(), self.today.splitlines(), "recorded", "today", lineterm="", n=2
        )
        diff = "\n".join(line for line in lines if not line.startswith("@@"))
        diff = diff or f"recorded: {self.recorded!r}\ntoday:    {self.today!r}"  # only line ends differ
        return f"Turn {self.turn}, step {self.step} differs in {self.what}:\n{clip(diff, _SHOWN_CHARS)}"


class Replay(Value, frozen=True):
    """`requests` counts the model requests that today's agent would send unchanged."""

    session: str
    requests: int
    divergence: Divergence | None

    @property
    def ok(self) -> bool:
        return self.divergence is None

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **super().to_dict()}

    def __str__(self) -> str:
        matched = f"Session {self.session!r}: {self.requests:,} of the recorded requests matched"
        return f"{matched}.\n{self.divergence}" if self.divergence else f"{matched}, which is all of them."


def replay(path: str | os.PathLike[str], session: str, agent: Agent) -> Replay:
    """Find the first place where `agent` would not send the requests that `session` recorded."""
    if not isinstance(agent, Agent):
        raise TypeError(f"agent must be an onceward.Agent, not {agent!r}")
    real = database.existing(path)
    with closing(Reader(real, mode=database.traceless_mode(real))) as reader, reader.snapshot():
        stream = reader.stream(session)
        if not stream:
            raise NotFound(f"there is no session {session!r} in {real}")
        try:
            return _Rerun(agent, lambda digest: reader.blob(session, digest)).run(
                session, reader.events(stream)
            )
        except ImpossibleEvent as error:
            raise DatabaseDamaged(f"{real} is damaged: in session {session!r}, {error}") from error


class _Rerun:
    def __init__(self, agent: Agent, blob: Callable[[str], bytes]) -> None:
        self._agent, self._blob = agent, blob
        self._state = State()
        self._earlier = State()  # before the previous event
        self._previous = e.Event()
        self._sealed: list[e.Event] = []  # today's form of the latest seal

    def run(self, session: str, events: Iterator[e.Event]) -> Replay:
        requests = 0
        for event in events:
            if isinstance(event, e.TurnStarted):
                event = e.TurnStarted(event.turn, self._agent.policy.budget)
            after = fold(self._state, event)
            for what, recorded, today in self._compare(event):
                if recorded != today:
                    step = after.steps + isinstance(event, e.InputDelivered)
                    return Replay(
                        session, requests, Divergence(after.turns, step, after.seq, what, recorded, today)
                    )
            requests += isinstance(event, e.ModelReplied | e.ModelFailed | e.HistoryCompacted)
            self._earlier, self._state, self._previous = self._state, after, event
        return Replay(session, requests, None)

    def _draft(self, state: State, worked_ms: int = 0) -> Draft:
        agent, worked_ms = self._agent, max(worked_ms, state.worked_ms)
        return Draft(
            state, World("", agent.policy, agent.rule, lambda owner: False, (), (), worked_ms, False)
        )

    def _compare(self, event: e.Event) -> Iterator[_Comparison]:
        state, previous = self._state, self._previous
        match event:
            case e.InputDelivered():
                item = next(item for item in state.inbox if item.id == event.id)
                today = steps.command_of(self._draft(state), item) is not None
                kinds = ("a prompt", "a command")
                yield f"what the input {clip(item.text, 100)!r} is", kinds[event.as_command], kinds[today]
            case e.ModelReplied() | e.ModelFailed() | e.HistoryCompacted():
                yield from self._request(event)
            case e.ToolAdmitted() | e.ToolSettled():
                yield from self._call(event)
            case e.StepEnded():
                rejected = isinstance(previous, e.OutputRejected)
                draft = self._draft(self._earlier if rejected else state, event.worked_ms)
                steps.seal(draft)
                self._sealed = draft.events
                yield "the verdict on the answer", _verdict([previous]), _verdict(draft.events)
                if event.continues:
                    yield "what follows", _next([]), _next(draft.events)
            case e.TurnEnded() if isinstance(previous, e.StepEnded) and not previous.continues:
                yield "what follows", _next([event]), _next(self._sealed)
            case e.TurnEnded(status="over_budget") | e.StepClaimed() if state.step is None:
                if not getattr(previous, "as_command", False):  # no budget holds a command back
                    draft = self._draft(state)
                    steps.start_step(draft)
                    yield "what follows", _next([event]), _next(draft.events)

    def _request(self, event: e.Event) -> Iterator[_Comparison]:
        summarised, _ = compaction.plan(self._state, self._agent.context_window) or (0, 0)
        if not isinstance(event, e.ModelFailed):  # the log does not say what a failed request was for
            yield "what is asked for", _purpose(getattr(event, "messages", 0)), _purpose(summarised)
        recorded, today = self._state.config or e.SessionConfigured(""), self._agent.policy.config
        if not summarised:
            yield "the instructions", recorded.instructions, today.instructions
            if recorded.tools != today.tools:
                yield "the list of tools", _names(recorded.tools), _names(today.tools)
                for old, new in zip(recorded.tools, today.tools, strict=True):
                    yield f"the definition of the tool {old.name}", _definition(old), _definition(new)

    def _call(self, event: e.ToolAdmitted | e.ToolSettled) -> Iterator[_Comparison]:
        step = open_step(self._state)
        call = step.calls[event.call]
        what, outcome = f"the call {call.name}({clip(call.arguments, 100)})", getattr(event, "outcome", None)
        rule = self._agent.rule(call)
        if isinstance(event, e.ToolAdmitted):
            yield what, "it runs", f"[invalid] {rule.invalid}" if rule.invalid else "it runs"
            if not calls.passes_gate(self._draft(self._state), call, rule):
                yield what, "it runs", "it waits for approval"
        elif outcome == "invalid" and not (step.reply and step.reply.finish in ("length", "refusal")):
            yield (
                what,
                f"[invalid] {event.text}",
                f"[invalid] {rule.invalid}" if rule.invalid else "it is valid",
            )
        elif outcome == "declined" and call.gate == "policy":
            yield what, "it needs approval", "it needs approval" if rule.gated else "it does not"
        elif outcome in ("ok", "error"):
            whole = self._blob(event.blob).decode() if event.blob else event.text
            yield f"the result of {what}", event.text, clip(whole, self._agent.shown_result_chars)


def _purpose(summarised: int) -> str:
    return f"a summary of the first {summarised} messages" if summarised else "a reply"


def _names(tools: tuple[ToolSpec, ...]) -> str:
    return "\n".join(tool.name for tool in tools)


def _definition(tool: ToolSpec) -> str:
    return json.dumps(msgspec.to_builtins(tool), indent=2, ensure_ascii=False)


def _verdict(events: list[e.Event]) -> str:
    problems = (f"rejected: {event.problem}" for event in events if isinstance(event, e.OutputRejected))
    return next(problems, "not rejected")


def _next(events: list[e.Event]) -> str:
    for event in events:
        if isinstance(event, e.TurnEnded):
            return f"the turn ends as {event.status}" + (f" ({event.bound})" if event.bound else "")
    return "another step"
