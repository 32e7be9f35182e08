"""Bugs to plant in the real code. Each goes through every layer that would otherwise refuse it."""

import inspect
import textwrap
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from onceward.core import calls, controls, draft, fold, loop, operations, steps, telling
from onceward.runtime import live, loading
from onceward.runtime.agent import Agent
from onceward.runtime.host import Host
from onceward_eventlog import database, upkeep, writer
from onceward_eventlog import events as e

BUGS = {}


class Bug(NamedTuple):
    plant: Callable
    invariants: tuple
    script: str | None  # that shows it; with none, a generated schedule must


def caught_by(*invariants, script=None):
    def register(plant):
        BUGS[plant.__name__] = Bug(plant, invariants, script and script.replace("; ", "\n"))

    return register


def rewrite(patch, function, old, new):
    """Replace text in a function's source. It fails if the text is gone, so no bug goes unplanted."""
    source = textwrap.dedent(inspect.getsource(function)).removeprefix("@_handles\n")
    assert old in source, f"{function.__name__} no longer has {old!r}"
    scope = {}
    exec(source.replace(old, new), function.__globals__, scope)
    patch.setattr(function, "__code__", scope[function.__name__].__code__)


def let_fold_accept(patch, *rules):
    require = fold._require
    patch.setattr(fold, "_require", lambda holds, rule: require(holds or rule in rules, rule))


def write_blindly(patch, chosen):
    """The log stores the chosen appends at its head, whatever state they were decided on."""
    alone = writer.Writer._store_alone

    def blind(self, append):
        for _, seq, _, _ in self.connection.execute(writer._HEAD, (append.session,)).fetchall():
            if chosen(append):
                append = replace(append, after=seq, token=None)
        return alone(self, append)

    patch.setattr(writer.Writer, "_store_alone", blind)


@caught_by("fence")
def no_fence(patch):
    rewrite(patch, draft.Draft.holds, "token != self.state.token", "False")
    rewrite(patch, writer.judge, "append.token is not None", "False")


@caught_by("compare-and-set")
def a_claim_without_compare_and_set(patch):
    write_blindly(patch, lambda append: isinstance(append.events[0], e.StepClaimed))


@caught_by("at-most-once")
def a_random_admission_id(patch):
    """Owners' names are random. Under one token, only the id and the sequence check part two attempts."""
    patch.setattr(e.ToolAdmitted, "event_id", lambda self: f"{self.owner}/{self.call}/{self.attempt}")
    write_blindly(patch, lambda append: all(isinstance(it, e.ToolAdmitted) for it in append.events))


@caught_by("liveness", "no-surprise")
def an_admission_id_from_the_providers_id(patch):
    """The simulated provider calls every call `call_0`, so real work is refused as a duplicate."""
    provider_ids, add_call = {}, fold._add_call

    def remember(state, call_id, name, arguments, provider_id, command):
        provider_ids[call_id] = provider_id or call_id
        return add_call(state, call_id, name, arguments, provider_id, command)

    patch.setattr(fold, "_add_call", remember)
    patch.setattr(e.ToolAdmitted, "event_id", lambda self: f"{provider_ids[self.call]}/{self.attempt}")


@caught_by("durable-admission")
def an_admission_that_is_not_synced(patch):
    append = writer.Writer.append

    def hasty(self, appends):
        admits = any(isinstance(event, e.ToolAdmitted) for it in appends for event in it.events)
        self.connection.execute(f"PRAGMA synchronous={'NORMAL' if admits else 'FULL'}")
        return append(self, appends)

    patch.setattr(writer.Writer, "append", hasty)


@caught_by("durable-admission")
def the_effect_before_the_admission(patch):
    commit = live.Live._commit

    async def act_first(self, decided):
        for key, work in list(decided.work.items()):
            if isinstance(work, draft.Dispatch):
                self.crew.start(live.job_for(self, self._caller, decided.work.pop(key)))
                self.crew._keep_a_spare()
        return await commit(self, decided)

    patch.setattr(live.Live, "_commit", act_first)


@caught_by("at-most-once")
def a_started_call_run_again(patch):
    rewrite(patch, calls.recover, "call.idempotent and rule.idempotent and ", "")
    let_fold_accept(patch, "only an idempotent call is dispatched again")


@caught_by("admission-in-step")
def an_admission_after_the_seal(patch):
    """A late `run_tool_call` admits the call that its seal cancelled."""
    tool_call, cancelled = operations.tool_call, set()
    settle = calls.settle

    def remember(decided, call, outcome, text):
        cancelled.update([call.id] * (outcome == "cancelled"))
        settle(decided, call, outcome, text)

    def late(decided, operation):
        if operation.call in cancelled and not decided.state.step:
            decided.add(e.ToolAdmitted(operation.call, 1, decided.world.me))
        return tool_call(decided, operation)

    admitted = fold._HANDLERS[e.ToolAdmitted]
    patch.setattr(calls, "settle", remember)
    patch.setattr(operations, "tool_call", late)
    patch.setitem(
        fold._HANDLERS, e.ToolAdmitted, lambda state, it: admitted(state, it) if state.step else state
    )


@caught_by("liveness")
def an_orphaned_call_never_settled(patch):
    rewrite(patch, calls.recover, '_close(draft, call, "")', "pass")


@caught_by("approval")
def an_effect_without_its_approval(patch):
    """Whoever decides next takes a request for an approval."""
    rewrite(patch, calls.passes_gate, 'if call.phase == "gated":', 'if call.phase == "gated" and allowed:')
    patch.setitem(fold.LIFE_CYCLE, "admitted", ({*fold.LIFE_CYCLE["admitted"][0], "gated"}, "running"))


@caught_by("no-admission-after-stop")
def an_admission_after_a_stop(patch):
    rewrite(patch, calls.advance, "if halted(draft.state):", "if open_step(draft.state).failure:")
    let_fold_accept(patch, "nothing is admitted after a stop")


@caught_by("input-once")
def a_stop_that_drops_queued_input(patch):
    rewrite(patch, fold._stop_requested, "held=", "inbox=(), held=")


@caught_by("spend")
def a_checkpoint_that_forgets_spend(patch):
    save = loading.save
    patch.setattr(loading, "save", lambda state: save(replace(state, usage=type(state.usage)())))


# The other invariants can fail too.


@caught_by("repeat-gate", script="replies pay pay; A run; wait 0.5; A crash")
def an_unknown_call_repeated_with_no_gate(patch):
    rewrite(patch, calls.passes_gate, "if draft.state.unknown and", "if False and")


@caught_by("no-unasked-takeover", script="A run; B resume")
def a_living_owner_taken_for_dead(patch):
    patch.setattr(loop, "_owned_elsewhere", lambda decided, step: False)


@caught_by("serial", script="replies serial+serial; A run")
def serial_calls_that_overlap(patch):
    patch.setattr(calls, "_conflict", lambda one, other: False)


@caught_by("budget", script="set budget steps:1; replies pay; A run")
def a_budget_that_is_never_checked(patch):
    patch.setattr(steps, "_over_budget", lambda state, worked_ms: None)


@caught_by("well-formed-request", script="replies pay pay; A run")
def a_providers_repeated_id_sent_back(patch):
    rewrite(patch, telling.exchange, " or not state.history.can_use(wire_id)", "")


@caught_by("unknown-is-told", script="replies pay; A run; wait 0.5; A crash; A compact")
def a_summary_that_hides_an_unknown_call(patch):
    rewrite(patch, telling.summary, "if doubts:", "if False:")


@caught_by("faithful-copy", script="A run; A fork")
def a_fork_that_keeps_pending_work(patch):
    rewrite(patch, controls.detach, "if not keep_pending:", "if False:")


@caught_by("stop", script="A run; A stop")
def a_stopped_turn_that_completes(patch):
    rewrite(patch, steps._stopped, '"interrupted"', '"completed"')


@caught_by("true-outcome", script="replies pay; A run; wait 0.75; A crash")
def an_unknown_call_reported_as_cancelled(patch):
    rewrite(patch, calls._close, '"unknown"', '"cancelled"')


@caught_by("hand-off", script="replies pay; A run; wait 0.75; A crash")
def an_unknown_call_reported_as_interrupted(patch):
    rewrite(patch, calls._close, '"unknown"', '"interrupted"')


@caught_by("result-recorded", script="replies pay; A run; wait 0.5; A pause; B takeover")
def a_late_result_that_is_dropped(patch):
    rewrite(patch, calls.record, 'elif result.outcome != "unknown"', "elif False")


@caught_by("retries", script="replies flaky; A run")
def one_retry_too_many(patch):
    rewrite(patch, calls.record, "call.failures + 1 <", "call.failures <")


@caught_by("liveness", script="replies hang; A run")
def a_timeout_that_never_fires(patch):
    rewrite(patch, live.Live.tick, "now >= job.deadline", "False")


@caught_by("output", script="set output int; replies junk; A run")
def an_answer_that_is_never_checked(patch):
    patch.setattr(Agent, "_output_problem", lambda self, text: None)


@caught_by("excluded", script="A run; wait 1; A exclude")
def an_excluded_item_that_is_still_sent(patch):
    patch.setattr(telling, "excluded", lambda message: message)


@caught_by("workspace", script="replies edit; A run")
def a_seal_that_forgets_its_changes(patch):
    rewrite(patch, steps.seal, "step.changes", "()")


@caught_by("deleted", script="A run; wait 1; A delete")
def a_delete_that_deletes_nothing(patch):
    patch.setattr(upkeep, "delete", lambda writer, stream, seq, key: True)


@caught_by("nothing-lost", script="A send only; blackout; " * 6)
def a_receipt_before_the_sync(patch):
    rewrite(patch, database.connect, "synchronous=FULL", "synchronous=NORMAL")


@caught_by("spend", script="A run; sleep")
def sleep_charged_as_work(patch):
    patch.setattr(Host, "suspension_seconds", float("inf"))


def refuse_the_first_reply(patch):
    append, refused = writer.Writer.append, []

    def once(self, appends):
        if refused or not isinstance(appends[0].events[0], e.ModelReplied):
            return append(self, appends)
        refused.append(writer.Refused("duplicate"))
        return refused

    patch.setattr(writer.Writer, "append", once)


@caught_by("no-surprise", script="A send")
def a_refusal_with_no_caller_to_hear_it(patch):
    refuse_the_first_reply(patch)


@caught_by("no-surprise", script="A busy before commit; A send; A run")
def a_refusal_that_follows_a_fault(patch):
    refuse_the_first_reply(patch)
