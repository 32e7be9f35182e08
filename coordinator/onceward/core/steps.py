"""Starting, claiming, releasing and sealing a step, and the budget checks between steps."""

from typing import NamedTuple

from onceward.core import calls
from onceward.core.draft import CAPTURE, Capture, Draft, Policy
from onceward.core.state import Input, State, Step, open_step, open_turn
from onceward_eventlog import events as e
from onceward_eventlog.values import Ending

UNDO = "workspace.undo"  # a built-in command; the dot keeps it apart from the agent's own
_MAX_UNFINISHED = {"length": 3, "pause": 25}
_MAX_OUTPUT_RETRIES = 2


class End(NamedTuple):
    status: Ending
    error: str | None = None
    bound: str | None = None
    text: str | None = None


def command_of(draft: Draft, item: Input) -> tuple[str, str] | None:
    if item.kind == "undo":
        return UNDO, item.text
    if item.text.startswith("/") and draft.world.policy:
        word = item.text.split(maxsplit=1)[0]
        if word[1:] in draft.world.policy.commands:
            return word[1:], item.text[len(word) :].strip()
    return None


def start_turn(draft: Draft, policy: Policy) -> None:
    """Deliver the oldest input, and claim the turn's first step unless the budget is spent already."""
    item = draft.state.inbox[0]
    command = command_of(draft, item)
    draft.add(e.TurnStarted(draft.state.turns + 1, policy.budget))
    draft.add(e.InputDelivered(item.id, as_command=command is not None))
    if command:
        claim(draft)
        draft.add(e.CommandCalled(calls.call_id(draft, 0), *command))
    else:
        start_step(draft)


def start_step(draft: Draft) -> None:
    """Claim the open turn's next step, or end the turn if it may not have one."""
    if end := _stopped(draft.state) or _over_budget(draft.state, draft.state.worked_ms):
        return end_turn(draft, end)
    for item in _steers(draft):
        draft.add(e.InputDelivered(item.id))
    claim(draft)


def _steers(draft: Draft) -> list[Input]:
    if not draft.state.inbox or open_turn(draft.state).kind != "prompt":
        return []
    return [item for item in draft.state.inbox if item.mode == "steer" and not command_of(draft, item)]


def claim(draft: Draft, *, recovery: bool = False, takeover: bool = False) -> None:
    """Compare-and-set: the claim commits only if the token that it saw is still in force."""
    state = draft.state
    draft.holds(state.token)
    number = state.step.number if state.step else state.steps + 1
    draft.add(e.StepClaimed(number, state.seq + 1, draft.world.me, recovery, takeover))
    if takeover:
        for call in open_step(draft.state).calls.values():
            if call.phase == "running" and call.dispatcher != draft.world.me:
                draft.add(e.ToolAbandoned(call.id, ousted=True))


def enforce_hard_bound(draft: Draft) -> None:
    turn = open_turn(draft.state)
    seconds = turn.budget.hard_seconds
    if seconds and turn.stop is None and draft.reached(turn.started_ms + int(seconds * 1000)):
        draft.add(e.TurnStopRequested("hard_seconds"))


def capture_changes(draft: Draft) -> bool:
    """Snapshot the workspace once its writers are at rest. Return whether nothing is left to record."""
    step, policy = open_step(draft.state), draft.world.policy
    if draft.busy(CAPTURE):
        return False
    if not step.dirty:
        return True
    if any(call.writes and call.phase in ("running", "orphaned") for call in step.calls.values()):
        return False
    if draft.world.closing and CAPTURE in draft.done:
        return False  # the close cut it short; whoever resumes takes it
    if policy is None:
        draft.add(
            e.WorkspaceCaptured(after=True, skipped="the step was closed by a process without the agent")
        )
        return True
    draft.work[CAPTURE] = Capture(draft.state.token, since=step.tree)
    return False


def record_capture(draft: Draft, capture: Capture, event: e.WorkspaceCaptured) -> None:
    step = draft.state.step
    if step and (step.dirty if event.after else not step.captured) and draft.holds(capture.token):
        draft.add(event)


def release(draft: Draft, *, waiting: bool = False) -> None:
    draft.add(e.StepReleased(draft.world.worked_ms, waiting))


def give_up(draft: Draft) -> None:
    """After a failed commit: tell the others that this coordinator, though alive, has dropped the step."""
    if step := draft.state.step:
        for call in step.calls.values():
            if call.phase == "running" and call.dispatcher == draft.world.me and not draft.busy(call.id):
                draft.add(e.ToolAbandoned(call.id))
        if step.owner == draft.world.me and draft.holds(draft.state.token):
            release(draft)


def seal(draft: Draft) -> None:
    """Close a step whose calls all have outcomes, and the turn too unless it continues."""
    step, worked_ms = open_step(draft.state), draft.world.worked_ms
    end = _stopped(draft.state) or _ending(draft, step) or _over_budget(draft.state, worked_ms)
    draft.add(e.StepEnded(step.number, end is None, worked_ms, step.changes))
    if end:
        end_turn(draft, end)


def end_turn(draft: Draft, end: End) -> None:
    turn = open_turn(draft.state)
    text = turn.text if end.text is None else end.text
    draft.add(e.TurnEnded(turn.number, end.status, turn.inputs, text, turn.usage, end.error, end.bound))


def _stopped(state: State) -> End | None:
    stop = open_turn(state).stop
    return End("over_budget" if stop.bound else "interrupted", bound=stop.bound) if stop else None


def _ending(draft: Draft, step: Step) -> End | None:
    turn, reply = open_turn(draft.state), step.reply
    if step.failure:
        return End("failed", step.failure)
    if step.declined:
        return End("declined")
    if reply is None:
        return _ending_without_reply(draft.state, step)
    if reply.finish == "refusal":
        return End(
            "failed", f"the provider withheld or broke off the reply ({reply.finish_detail or 'refusal'})"
        )
    if reply.finish == "length" and not step.calls:
        return End("failed", "the reply was cut off at the token limit")
    if turn.unfinished and turn.unfinished >= _MAX_UNFINISHED[reply.finish]:
        return End("failed", f"{turn.unfinished} replies in a row were cut off or paused ({reply.finish})")
    if step.calls or reply.finish == "pause" or _steers(draft):  # what the reply holds counts, not its label
        return None
    policy = draft.world.policy
    if policy and policy.check_output and (problem := policy.check_output(reply.text)):
        if turn.rejections >= _MAX_OUTPUT_RETRIES:
            return End("failed", f"the answer never matched output_type: {problem}")
        draft.add(e.OutputRejected(problem))
        return None
    return End("completed")


def _ending_without_reply(state: State, step: Step) -> End | None:
    for call in step.calls.values():
        if call.result is None or call.result.outcome != "ok":
            return End("failed", f"/{call.name} failed: {call.result.text if call.result else ''}")
        return None if step.prompts else End("completed", text=call.result.text)
    return End("completed") if open_turn(state).kind == "compact" else None


def _over_budget(state: State, worked_ms: int) -> End | None:
    turn = open_turn(state)
    budget, seconds = turn.budget, (worked_ms - turn.started_ms) / 1000
    if budget.steps and turn.steps >= budget.steps:
        bound = "steps"
    elif budget.tokens and turn.usage.total_tokens >= budget.tokens:
        bound = "tokens"
    elif budget.session_tokens and state.usage.total_tokens >= budget.session_tokens:
        bound = "session_tokens"
    elif budget.seconds and seconds >= budget.seconds:
        bound = "seconds"
    elif budget.hard_seconds and seconds >= budget.hard_seconds:
        bound = "hard_seconds"
    elif budget.session_seconds and worked_ms / 1000 >= budget.session_seconds:
        bound = "session_seconds"
    else:
        return None
    return End("over_budget", bound=bound)
