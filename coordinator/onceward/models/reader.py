"""What the three stream formats share: turning events into one reply, and judging how it ended."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from onceward.models.faults import provider_fault
from onceward.models.protocol import Emit, ModelError, Reply, ToolCall
from onceward.models.wire import Json, is_cut_off, well_formed
from onceward_eventlog.values import Finish, Opaque, ToolSpec, Usage

# Compatible servers borrow each other's words, so all the formats share one table.
_FINISHES: dict[str, Finish] = {
    **dict.fromkeys(("stop", "end_turn", "stop_sequence", "completed", "eos", "eos_token"), "stop"),
    **dict.fromkeys(("tool_calls", "tool_call", "tool_use", "function_call"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "model_length", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("refusal", "content_filter", "schema_enforcement_failed"), "refusal"),
    "pause_turn": "pause",
}


class Reader(ABC):
    """Gathers one streamed reply."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._reasoning: list[str] = []
        self.ended = False  # the terminal event has come
        self.linger_seconds = 0.1  # how long after it to wait for the server to end the body
        self.reason = ""  # the provider's word for the ending
        self.cut = False  # there is other evidence that the reply is not whole
        self.refused = False
        self.usage: Usage | None = None

    @abstractmethod
    def take(self, event: Json) -> None:
        """Take in one event."""

    @abstractmethod
    def content(self) -> tuple[str, list[ToolCall], Any]:
        """The text, the calls that are ours to run, and what must go back with them (if anything)."""

    def read(self, data: str) -> None:
        self._emit()
        if data.strip() == "[DONE]":
            self.linger_seconds = 0.1
        elif data.strip():
            with _understood():
                event = json.loads(data)
                if event.get("error") or event.get("type") == "error":
                    raise provider_fault(event, usage=self.usage if self.ended else None)
                self.take(event)

    def show(self, piece: str, kind: Literal["text", "reasoning", "arguments"]) -> None:
        if kind == "reasoning":
            self._reasoning.append(piece)
        self._emit(well_formed(piece), kind)

    def reply(self, origin: str, tools: Sequence[ToolSpec]) -> Reply:
        with _understood():
            text, calls, kept = self.content()
            calls = [call if call.arguments else _without_arguments(call, tools) for call in calls]
            finish = self._finish(calls)
            opaque = None
            if kept and finish != "refusal":
                opaque = Opaque(origin, json.dumps(kept, separators=(",", ":")))
            reasoning = well_formed("".join(self._reasoning))
            return Reply(well_formed(text), tuple(calls), self.usage, finish, self.reason, reasoning, opaque)

    def _finish(self, calls: list[ToolCall]) -> Finish:
        finish = _FINISHES.get(self.reason.lower())
        if self.refused or finish == "refusal":
            return "refusal"
        # Some servers call a reply complete although it breaks off inside a call.
        if self.cut or (calls and is_cut_off(calls[-1].arguments)):
            return "length"
        # A new stop reason may be a new way to disown calls, so it never lets one run.
        return finish or ("refusal" if calls else "stop")


def tool_call(name: str | None, arguments: str | None, id: object) -> ToolCall:
    return ToolCall(
        well_formed(name or ""), well_formed(arguments or ""), well_formed(str(id)) if id else None
    )


def _without_arguments(call: ToolCall, tools: Sequence[ToolSpec]) -> ToolCall:
    """Some servers send no text for no arguments. Only if the tool takes none can that not be a cut."""
    takes_none = any(tool.name == call.name and not tool.schema.get("properties") for tool in tools)
    return ToolCall(call.name, "{}", call.id) if takes_none else call


def openai_usage(usage: Mapping[str, Any] | None, input_name: str, output_name: str) -> Usage | None:
    """Both OpenAI formats count alike, under different names."""
    if not usage:
        return None
    input_tokens = int(usage.get(input_name) or 0)
    # Some servers leave reasoning out of the output count, but not out of the total.
    output_tokens = max(int(usage.get(output_name) or 0), int(usage.get("total_tokens") or 0) - input_tokens)
    if not input_tokens and not output_tokens:  # a placeholder, not a count
        return None
    cached = (usage.get(f"{input_name}_details") or {}).get("cached_tokens")
    reasoning = (usage.get(f"{output_name}_details") or {}).get("reasoning_tokens")
    return Usage(input_tokens, output_tokens, int(cached or 0), int(reasoning or 0))


@contextmanager
def _understood() -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(f"the stream is malformed ({type(error).__name__}: {error})") from None
