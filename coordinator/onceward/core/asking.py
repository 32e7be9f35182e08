"""Asking the model, and recording each attempt. Only the model call is ever retried here."""

from onceward.core import calls, compaction
from onceward.core.draft import ASK, Ask, Draft, Policy
from onceward.core.state import State, halted, open_step, open_turn
from onceward.models.protocol import ModelError, Reply, Request
from onceward_eventlog import events as e
from onceward_eventlog.values import Usage

MAX_CALLS_A_STEP = 512
MAX_RETRY_AFTER_SECONDS = 300
_MAX_OVERFLOWS = 6


def advance(draft: Draft) -> bool:
    """Ask the model if the step needs that. Return whether the step is done with the model."""
    step, policy = open_step(draft.state), draft.world.policy
    if step.answered:
        return True
    if draft.busy(ASK):
        return False
    if halted(draft.state):
        return True
    if policy is None or draft.world.closing or not draft.reached(step.retry_at_ms):
        return False
    if policy.config is not draft.state.config and policy.config != draft.state.config:
        draft.add(policy.config)
    cut = compaction.plan(draft.state, policy.context_window)
    if cut is None and open_turn(draft.state).kind == "compact":
        return True
    draft.work[ASK] = Ask(draft.state.token, step.asks, *cut or ())
    return False


def request(state: State, ask: Ask) -> Request:
    """Built from the log alone, so that it is the same after a restart."""
    if ask.summarise:
        return compaction.request(state, ask.summarise, ask.limit_chars)
    config = state.config or e.SessionConfigured("")
    return Request(config.instructions, state.history, config.tools, stable_from=state.stable_from)


def record(draft: Draft, policy: Policy, ask: Ask, answer: Reply | ModelError, usage: Usage) -> None:
    step = draft.state.step
    if step is None or step.answered or step.asks != ask.number or not draft.holds(ask.token):
        return  # a later claim has the step, or this is recorded already
    if isinstance(answer, ModelError):
        _failed(draft, policy, answer, usage)
    elif answer.finish == "stopped" and (ask.summarise or not halted(draft.state)):
        worked_ms = draft.world.worked_ms
        draft.add(e.ModelFailed("retry", "the call was cut short", usage, worked_ms, retry_at_ms=worked_ms))
    elif ask.summarise and (answer.finish == "refusal" or not answer.text.strip()):
        _failed(draft, policy, ModelError("the model gave no summary"), usage)
    elif ask.summarise:
        # Refusing a cut summary would leave the session unable to compact, and so stuck.
        summary = answer.text + ("\n[The summary was cut off here.]" if answer.finish == "length" else "")
        draft.add(e.HistoryCompacted(summary, ask.summarise, usage, draft.world.worked_ms))
    elif len(answer.calls) > MAX_CALLS_A_STEP:
        error = (
            f"the model asked for {len(answer.calls):,} calls in one step; the limit is {MAX_CALLS_A_STEP}"
        )
        _failed(draft, policy, ModelError(error, "fatal"), usage)
    else:
        _replied(draft, answer, usage)


def _replied(draft: Draft, reply: Reply, usage: Usage) -> None:
    worked_ms = draft.world.worked_ms
    draft.add(
        e.ModelReplied(
            usage, worked_ms, reply.text, reply.reasoning, reply.finish, reply.finish_detail, reply.opaque
        )
    )
    for position, asked in enumerate(reply.calls):
        draft.add(e.ToolCalled(calls.call_id(draft, position), asked.name, asked.arguments, asked.id))
    if reply.finish in ("length", "refusal"):  # even arguments that parse may not be what was meant
        why = "was cut off at the token limit" if reply.finish == "length" else "did not end normally"
        for call in open_step(draft.state).calls.values():
            calls.settle(draft, call, "invalid", f"The call did not run: the reply {why}.")


def _failed(draft: Draft, policy: Policy, error: ModelError, usage: Usage) -> None:
    step, worked_ms = open_step(draft.state), draft.world.worked_ms
    message, retry_at_ms = str(error), None
    if error.kind == "overflow":
        trial = Draft(draft.state, draft.world)
        trial.add(e.ModelFailed("overflow", message, usage, worked_ms, worked_ms))
        if step.overflows < _MAX_OVERFLOWS and compaction.plan(trial.state, policy.context_window):
            retry_at_ms = worked_ms
    elif error.kind == "retry" and step.faults + 1 < policy.model_retry.attempts:
        if error.retry_after is None:
            retry_at_ms = draft.after_backoff(policy.model_retry, step.faults)
        elif error.retry_after <= MAX_RETRY_AFTER_SECONDS:
            retry_at_ms = worked_ms + int(max(error.retry_after, 0) * 1000)
        else:
            message += f" (the provider asks to wait {error.retry_after:.0f} s)"
    draft.add(e.ModelFailed(error.kind, message, usage, worked_ms, retry_at_ms))
