"""What the parts of a session's API share."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from onceward.core.draft import Draft
from onceward.core.state import State, open_turn
from onceward.runtime import views
from onceward.runtime.agent import Agent
from onceward.runtime.change import Caller, Change
from onceward.runtime.content import MAX_NAME_CHARS, checked_text
from onceward.runtime.engine import Engine
from onceward.runtime.errors import AgentRequired, NotFound, SessionBusy
from onceward.runtime.job import RUNNING_JOB
from onceward.runtime.views import TurnResult
from onceward_eventlog.events import Event, ToolResolved, ToolSettled, TurnEnded
from onceward_eventlog.reader import Reader
from onceward_tools import InvalidArguments

T = TypeVar("T")
E = TypeVar("E", bound=Event)


class SessionBase:
    def __init__(self, engine: Engine, name: str, agent: Agent | None, deps: Any) -> None:
        self.name = checked_text(name, "a session's name", MAX_NAME_CHARS)
        self._engine, self._agent, self._deps = engine, agent, deps
        if agent and hasattr(agent.model, "aclose"):
            with suppress(TypeError):  # it allows no weak reference
                engine.models[id(agent.model)] = agent.model

    def __repr__(self) -> str:
        return f"<Session {self.name!r}>"

    async def _submit(self, change: Change) -> Change:
        return await self._engine.live(self.name).submit(change)

    async def _decide(self, decide: Callable[[Draft], T]) -> T:
        return (await self._submit(Change(decide))).value  # type: ignore[no-any-return]

    async def _state(self) -> State:
        return (await self._submit(Change())).state

    async def _existing(self) -> State:
        state = await self._state()
        if not state.seq:
            raise NotFound(f"there is no session {self.name!r}")
        return state

    def _caller(self) -> Caller | None:
        return Caller(self._agent, self._deps) if self._agent else None

    def _need_agent(self) -> Caller:
        caller = self._caller()
        if caller is None:
            raise AgentRequired(f"driving session {self.name!r} needs an agent; pass one to the Coordinator")
        return caller

    def _refuse_from_inside(self) -> None:
        job = running() if (running := RUNNING_JOB.get()) else None
        if job and not job.reported and job.live is self._engine.cached(self.name):
            raise SessionBusy(f"a call of session {self.name!r} cannot wait for its own turn; use send()")

    async def _find(self, like: E) -> tuple[E, int] | None:
        """The stored event that has the same id as `like`, and its turn."""
        record = await self._engine.storage.read(Reader.find, self.name, like.event_id() or "")
        return (record.event, record.turn) if record and isinstance(record.event, type(like)) else None

    async def _outcome(self, call_id: str) -> ToolSettled | ToolResolved | None:
        settled = await self._find(ToolSettled(call_id, "ok", ""))
        if settled and settled[0].outcome == "unknown":
            for late in (True, False):  # the tool's own word stands over a person's
                if later := await self._find(ToolResolved(call_id, "ok", "", late)):
                    return later[0]
        return settled[0] if settled else None

    async def _turn_result(self, state: State, turn: int) -> TurnResult:
        end = state.last
        if end is None or end.turn != turn:
            found = await self._find(TurnEnded(turn, "completed"))
            if found is None:
                raise NotFound(f"session {self.name!r} has no finished turn {turn}; it may have been deleted")
            end = found[0]
        output = None
        if end.status == "completed" and self._agent and self._agent.output_type is not None:
            with suppress(InvalidArguments):  # a command's turn, or one from before this output_type
                output = self._agent.parse_output(end.text)
        unknown = _unknown(state, turn)
        return TurnResult(
            self.name, turn, end.status, end.text, end.usage, output, end.error, end.bound, [], unknown
        )

    def _waiting(self, state: State) -> TurnResult:
        turn = open_turn(state)
        approvals, unknown = views.approvals(state), _unknown(state, turn.number)
        return TurnResult(
            self.name, turn.number, "waiting", turn.text, turn.usage, approvals=approvals, unknown=unknown
        )


def _unknown(state: State, turn: int) -> list[views.CallView]:
    return [views.call_view(call) for call in state.unknown if call.turn == turn]
