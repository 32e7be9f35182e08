"""OpenAI's Responses API, used without server-side state.

The opaque part is the reply's output items. A call that we dispatch has None for its id, name and
arguments there: they are filled in from the history, by position.
"""

from typing import Any, ClassVar, Literal

from onceward.models.adapter import Adapter
from onceward.models.faults import provider_fault
from onceward.models.protocol import Emit, Message, ModelError, Request, ToolCall
from onceward.models.providers import OPENAI
from onceward.models.reader import Reader, openai_usage, tool_call
from onceward.models.wire import (
    Json,
    arguments_text,
    call_name,
    image_url,
    not_blank,
    own_payload,
    well_formed,
)
from onceward_eventlog.values import ToolSpec

_PIECES: dict[str, Literal["text", "reasoning", "arguments"]] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.function_call_arguments.delta": "arguments",
}
# These wait for an answer of a kind that a tool cannot give. Left in the history, one spoils every request.
_UNANSWERABLE = {
    "apply_patch_call",
    "computer_call",
    "custom_tool_call",
    "local_shell_call",
    "mcp_approval_request",
}


class OpenAIResponses(Adapter):
    """A model behind the Responses API."""

    _api = "openai-responses"
    _provider = OPENAI
    _path = "/responses"
    _defaults: ClassVar[Json] = {"store": False}

    def _tool(self, tool: ToolSpec) -> Json:
        # Strict mode, the default here, would make every optional parameter required.
        return {
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.schema,
            "strict": False,
        }

    def _prompt(self, request: Request, origin: str, options: Json) -> Json:
        items: list[Json] = []
        for index, message in enumerate(request.messages):
            if message.role == "assistant":
                items += _assistant(message, origin, stable=index >= request.stable_from)
            elif message.role == "user":
                items.append({"type": "message", "role": "user", "content": _content(request, message)})
            else:
                output = _content(request, message)
                items.append({"type": "function_call_output", "call_id": message.answers, "output": output})
        return {"input": items, **({"instructions": request.instructions} if request.instructions else {})}

    def _reader(self, emit: Emit) -> Reader:
        return _ResponsesReader(emit, self._options.get("max_output_tokens"))


def _content(request: Request, message: Message) -> str | list[Json]:
    if not message.images:
        return not_blank(message.text)
    text = [{"type": "input_text", "text": message.text}] if message.text else []
    urls = (image_url(request, image) for image in message.images)
    return text + [{"type": "input_image", "image_url": url, "detail": "auto"} for url in urls]


def _assistant(message: Message, origin: str, *, stable: bool) -> list[Json]:
    items: list[Json] = own_payload(message, origin) or []
    if not stable:
        items = _without_reasoning(items)
    slots = [item for item in items if _is_slot(item)]
    if not items or len(slots) != len(message.calls):
        slots = [{"type": "function_call"} for _ in message.calls]
        said = {"type": "message", "role": "assistant", "content": message.text}
        items = [said, *slots] if message.text.strip() else slots
    for slot, call in zip(slots, message.calls, strict=True):
        slot.update(call_id=call.id, name=call_name(call.name), arguments=arguments_text(call.arguments))
    return items


def _is_slot(item: Json) -> bool:
    return item["type"] == "function_call" and item.get("call_id") is None


def _without_reasoning(items: list[Json]) -> list[Json]:
    """The server knows an item by its id, and refuses one that comes without the reasoning before it."""
    kept = (item for item in items if item["type"] == "message" or _is_slot(item))
    return [{key: value for key, value in item.items() if key != "id"} for item in kept]


class _ResponsesReader(Reader):
    def __init__(self, emit: Emit, max_output_tokens: int | None) -> None:
        super().__init__(emit)
        self._max_output_tokens = max_output_tokens
        self._begun = 0
        self._done: dict[int, Json] = {}
        self._items: list[Json] = []

    def take(self, event: Json) -> None:
        kind = event.get("type", "")
        if kind in _PIECES:
            self.show(event["delta"], _PIECES[kind])
        elif kind == "response.output_item.added":
            self._begun += 1
        elif kind == "response.output_item.done":
            self._done[event.get("output_index", len(self._done))] = event["item"]
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self._end(event["response"], event["response"].get("status") or kind.removeprefix("response."))

    def _end(self, response: Json, status: str) -> None:
        self.usage = openai_usage(response.get("usage"), "input_tokens", "output_tokens")
        if status in ("failed", "cancelled"):
            raise provider_fault(response.get("error") or status, usage=self.usage)
        self.reason = (response.get("incomplete_details") or {}).get("reason") or status
        self.ended = True
        # Servers differ in whether the items are streamed, listed at the end, or both.
        self._items = max(
            [item for _, item in sorted(self._done.items())], response.get("output") or [], key=len
        )
        self.cut = (
            status == "incomplete"
            or self._begun > len(self._items)
            or any(
                item["type"] == "function_call" and item.get("status") == "incomplete" for item in self._items
            )
            # A server that always says "completed" still stops at the limit.
            or (self.usage is not None and self.usage.output_tokens == self._max_output_tokens)
        )

    def content(self) -> tuple[str, list[ToolCall], Any]:
        items, texts, calls = self._items, [], []
        ran_there = {item["call_id"] for item in items if item["type"] == "function_call_output"}
        for item in items:
            if item["type"] in _UNANSWERABLE:
                message = (
                    f"the model made a {item['type']}, which no tool can answer: remove its tool from tools="
                )
                raise ModelError(message, "fatal", usage=self.usage)
            if item["type"] == "function_call" and item.get("call_id") not in ran_there:
                calls.append(tool_call(item.get("name"), item.get("arguments"), item.get("call_id")))
                item.update(call_id=None, name=None, arguments=None)
            elif item["type"] == "message":
                texts.append(self._message_text(item))
        items = [item for item in items if item["type"] != "message" or item["content"]]
        # Reasoning is refused when nothing follows it, and when it is only an id that the server forgot.
        while items and items[-1]["type"] == "reasoning":
            items.pop()
        reasoning = (item for item in items if item["type"] == "reasoning")
        if not all(item.get("encrypted_content") or item.get("content") for item in reasoning):
            items = _without_reasoning(items)
        return "\n\n".join(filter(None, texts)), calls, items

    def _message_text(self, item: Json) -> str:
        texts = []
        item["content"] = [
            part for part in item.get("content") or () if part.get("text") or part.get("refusal")
        ]
        for part in item["content"]:
            field = "refusal" if part.get("refusal") else "text"
            self.refused |= field == "refusal"
            part[field] = well_formed(part[field])
            texts.append(part[field])
        return "".join(texts)
