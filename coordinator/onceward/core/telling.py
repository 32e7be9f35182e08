"""How calls, outcomes and news are put to the model.

Whatever `fold` takes from here is part of every later request. Changing it spoils prompt caches and signed
reasoning in stored sessions, so treat these words as part of the format.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from onceward.core.history import clip
from onceward.core.state import Call, ImpossibleEvent, State, Step
from onceward.models.protocol import Message, ToolCall
from onceward_eventlog.events import ToolResolved, ToolSettled, WorkspaceUndone

_LISTED_FILES = 50


def result(state: State, call: Call, event: ToolSettled | ToolResolved) -> Message:
    text = event.text if call.is_command or event.text.strip() else "(no output)"
    if event.outcome != "ok":
        text = f"[{event.outcome}] {text}"
    return Message(
        "tool", text, state.seq, call.turn, call_id=call.id, outcome=event.outcome, images=event.images
    )


def exchange(state: State, step: Step) -> list[Message]:
    """What a sealed step adds to history: the reply, then one result for each call, in the order asked."""
    asked: dict[str, ToolCall] = {}
    results = []
    for call in step.calls.values():
        if call.phase != "settled" or call.result is None:
            raise ImpossibleEvent(f"call {call.id} has no outcome")
        wire_id = call.provider_id
        if not wire_id or wire_id in asked or wire_id in step.calls or not state.history.can_use(wire_id):
            wire_id = call.id
        asked[wire_id] = ToolCall(call.name, call.arguments, wire_id)
        results.append(replace(call.result, answers=wire_id))
    reply = step.reply
    if reply is None or not (asked or reply.text.strip() or (reply.finish == "pause" and reply.opaque)):
        return []
    message = Message(
        "assistant", reply.text, step.reply_seq, state.turns, tuple(asked.values()), reply.opaque
    )
    return [replace(message, mark="partial") if reply.finish == "stopped" else message, *results]


def excluded(message: Message) -> Message:
    calls = tuple(replace(call, arguments="{}") for call in message.calls)
    return replace(
        message, text="[This item was removed.]", calls=calls, opaque=None, images=(), mark="excluded"
    )


def _named(call: Call) -> str:
    return f"{'/' if call.is_command else ''}{call.name}({clip(call.arguments, 300)})"


def resolved(call: Call, event: ToolResolved) -> str:
    return f"The outcome of the earlier call {_named(call)} is now known: [{event.outcome}] {event.text}"


def rejected(problem: str) -> str:
    return f"Your answer does not match the schema: {problem}\nAnswer again, with the JSON value alone."


def summary(text: str, unknown: Sequence[Call]) -> str:
    # Added here, and not left to the summariser, so that compaction can never hide one.
    doubts = "".join(f"\n- {_named(call)}" for call in unknown)
    if doubts:
        text += (
            f"\n\nThe outcome of these calls is unknown. They may have run, so do not repeat them:{doubts}"
        )
    return f"Summary of the conversation so far:\n{text}"


def undone(event: WorkspaceUndone) -> str:
    lines = [f"The user undid the file changes of turn {event.turn}."]
    files = [f"- restored {path}" for path in event.restored]
    files = [f"- left {path} as it is: {reason}" for path, reason in event.refused] + files
    if len(files) > _LISTED_FILES:
        files[_LISTED_FILES:] = [f"- and {len(files) - _LISTED_FILES} more"]
    return "\n".join(lines + files)
