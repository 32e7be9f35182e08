"""One dispatch: of a tool, a command, or the `reconcile` hook of a tool."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from onceward.core import calls
from onceward.core.calls import MAY_HAVE_RUN, Result
from onceward.core.draft import Dispatch, Reconcile
from onceward.runtime import journal, workspace
from onceward.runtime.change import Caller
from onceward.runtime.commands import CommandContext
from onceward.runtime.content import clean, pack
from onceward.runtime.errors import CoordinatorClosed
from onceward.runtime.job import Fact, Job, Why
from onceward.runtime.threads import with_context
from onceward_eventlog.events import ToolProgress
from onceward_eventlog.values import Outcome
from onceward_tools import NOT_RUN, OutcomeUnknown, Rendered, Stopped, ToolContext, describe, render

if TYPE_CHECKING:
    from onceward.runtime.live import Live

_PACKED_ON_THE_LOOP_CHARS = 200_000
_MAX_PROGRESS_CHARS = 10_000


class CallJob(Job):
    def __init__(self, live: "Live", caller: Caller, work: Dispatch | Reconcile) -> None:
        call, agent = work.call, caller.agent
        super().__init__(live, caller, call.id)
        self.call = call
        self.reconciling = type(work) is Reconcile
        self.timeout: float | None = None
        self.context: ToolContext[Any] = (CommandContext if call.is_command else ToolContext)(
            call_id=call.id,
            idempotency_key=call.idempotency_key,
            session=live.name,
            attempt=call.attempt,
            deps=caller.deps,
            workspace=agent.workspace,
            protected=live.engine.protected,
            on_progress=partial(_progress, live, call.id),
        )
        self.function: Callable[[], Any]
        if call.is_command:
            command = agent.commands_by_name.get(call.name) or workspace.undo_command(live)
            self.is_async = self.stoppable = command.is_async
            self.function = partial(command.function, self.context, call.arguments)  # type: ignore[arg-type]
        else:
            tool = agent.tools_by_name[call.name]
            target = tool.reconcile if self.reconciling and tool.reconcile else tool
            self.is_async, self.stoppable, self.timeout = target.is_async, tool.stoppable, tool.timeout
            self.function = partial(target.invoke, self.context, live.take_arguments(call))

    def interrupt(self, why: Why) -> None:
        self.why = why
        self.context.request_stop()
        if self.is_async or why == "close":  # a thread cannot be cancelled, so we go on listening for it
            self.scope.cancel()

    async def perform(self) -> Fact | None:
        engine = self.live.engine
        if self.why and self.call.attempt == 1 and not self.reconciling:
            return self._fact(Result("cancelled", "The call did not run: it was stopped as it was to start."))
        if self.timeout:
            self.deadline = engine.now() + self.timeout
        ended = None
        with self.scope:
            try:
                if self.is_async:
                    ended = self._returned(await self.function())
                else:
                    ended = self._returned(
                        await engine.workers.run(self.call.name, with_context(self.function))
                    )
            except BaseException as error:
                if not self._is_own_fault(error):
                    raise
                if engine.closing and isinstance(error, CoordinatorClosed):  # it was running a sub-session
                    return self.left()
                ended = self._raised(error)
        if self.why == "close" and (ended is None or ended[0] == "interrupted"):
            return self.left()  # a hand-off is no stop
        if ended is None:
            stopped = self.stoppable and not self.reconciling
            return self._fact(Result("interrupted", self._cut_short())) if stopped else self.give_up()
        # Outside the scope: a tool that returned is recorded, whoever cancels meanwhile.
        self.deadline = math.inf
        if len(ended[1].text) > _PACKED_ON_THE_LOOP_CHARS:
            result = await engine.workers.run("pack", partial(pack, *ended, self.agent.shown_result_chars))
        else:
            result = pack(*ended, self.agent.shown_result_chars)
        if isinstance(self.context, CommandContext) and result.outcome == "ok":
            result = replace(result, events=tuple(self.context.events))
        return self._fact(result)

    def _returned(self, value: object) -> tuple[Outcome, Rendered]:
        if self.reconciling and value is NOT_RUN and not self.call.ousted:  # an ousted owner may yet run it
            return "cancelled", Rendered("The call did not run: its process died first.")
        if self.reconciling and (value is None or value is NOT_RUN):
            return "unknown", Rendered(calls.UNRECORDED)
        return "ok", render(value)

    def _raised(self, error: BaseException) -> tuple[Outcome, Rendered]:
        if isinstance(error, Stopped):
            return "interrupted", Rendered(describe(error) if error.args else self._cut_short())
        if isinstance(error, OutcomeUnknown):
            return "unknown", Rendered(f"{describe(error)}\n{MAY_HAVE_RUN}")
        journal.failed("a call raised", error, self.live.name, self.live.state.steps, self.call.id)
        if self.reconciling:
            return "unknown", Rendered(f"{calls.UNRECORDED} Its reconcile hook raised {describe(error)}")
        return "error", Rendered(describe(error))

    def _cut_short(self) -> str:
        how = f"timed out after {self.timeout:g} s" if self.why == "timeout" else "was stopped"
        return f"The call {how} before it finished."

    def give_up(self) -> Fact:
        return self._fact(Result("unknown", f"{self._cut_short()} It may still be running. {MAY_HAVE_RUN}"))

    def left(self) -> Fact | None:
        # Our lock will be free while a thread or a server may still be at it. Our successor must know.
        return None if self.stoppable else partial(calls.abandon, dispatched=self.call)

    def _fact(self, result: Result) -> Fact:
        call = self.call
        return lambda draft: calls.record(draft, call, result)


def _progress(live: "Live", call_id: str, text: str) -> None:
    if live.engine.feeds.readers:
        event = ToolProgress(call_id, clean(str(text)[-_MAX_PROGRESS_CHARS:]))
        live.engine.workers.on_loop(partial(live.announce, event))
