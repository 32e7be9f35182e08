"""Choosing what to summarise, and asking for the summary."""

from itertools import accumulate

from onceward.core.history import CHARS_A_TOKEN, clip, estimate
from onceward.core.state import State, open_step, open_turn
from onceward.models.protocol import Message, Request

# Shares of the context window.
_TRIGGER = 0.8
_SUMMARISED_AT_ONCE = 0.6
_KEPT = 0.25

_INSTRUCTIONS = (
    "You write the summary that will replace the start of a conversation between a user and an assistant "
    "with tools. Keep the user's requests and constraints, the decisions made, what each tool call did, "
    "exact names and numbers, and what is left to do. Do not continue the conversation."
)


def plan(state: State, window: int | None) -> tuple[int, int] | None:
    """How many messages to summarise now, and in how many characters to send them. None for no need."""
    step, history = open_step(state), state.history
    size = history.tokens + state.unseen_tokens
    everything = open_turn(state).kind == "compact"
    if not (everything or step.must_compact or (window and size > window * _TRIGGER)):
        return None
    if step.overflows:  # the provider knows better than `window`, and each overflow halves our guess
        window = min(window or size, size) >> (step.overflows - 1)
    room = window * history.tokens / max(size, 1) if window else 2.0 * history.tokens  # in our own tokens

    before = [0, *accumulate(estimate(message) for message in history)]
    first = 2 if history and history[0].mark == "summary" else 1
    cuts = [at for at in range(first, len(history) + 1) if at == len(history) or history[at].role != "tool"]
    if not everything:
        spared = [at for at in cuts if at <= _unseen_from(state)]
        # Results that overflow on their own must go too, but a prompt is never summarised unread.
        cuts = spared or (cuts if step.must_compact and history and history[-1].role == "tool" else [])
    if not cuts:
        return None
    enough = (
        cuts[-1]
        if everything
        else next((at for at in cuts if before[-1] - before[at] <= room * _KEPT), cuts[-1])
    )
    fitting = [at for at in cuts if at <= enough and before[at] <= room * _SUMMARISED_AT_ONCE]
    limit_chars = int(room * _TRIGGER * CHARS_A_TOKEN)
    return (fitting[-1] if fitting else cuts[0]), max(limit_chars, 200)


def _unseen_from(state: State) -> int:
    """Where the part of history starts that the model has yet to answer."""
    at = len(state.history)
    while at and state.history[at - 1].role == "user" and state.history[at - 1].turn == state.turns:
        at -= 1
    if at == len(state.history):
        while at and state.history[at - 1].role != "assistant":
            at -= 1
        return at - 1
    return at


def request(state: State, messages: int, limit_chars: int) -> Request:
    """One plain-text message, which every provider accepts whatever tools and reasoning the history holds."""
    lines = []
    for message in state.history[:messages]:
        lines.append(f"{message.role}: {message.text}{' [image]' * len(message.images)}")
        lines += [f"{message.role} calls {call.name}({call.arguments})" for call in message.calls]
    transcript = clip("\n".join(lines), limit_chars)
    prompt = Message("user", f"<conversation>\n{transcript}\n</conversation>\nSummarise this conversation.")
    return Request(_INSTRUCTIONS, [prompt], purpose="summary")
