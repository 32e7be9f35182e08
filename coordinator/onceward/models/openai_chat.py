"""OpenAI's Chat Completions API, which most other servers also speak.

The opaque part is the fields that a server added to the standard message and to each of its calls.
"""

import json
from typing import Any, ClassVar

from onceward.models.adapter import Adapter
from onceward.models.faults import provider_fault
from onceward.models.protocol import Emit, Message, Request, ToolCall
from onceward.models.providers import OPENAI
from onceward.models.reader import Reader, openai_usage, tool_call
from onceward.models.wire import Json, arguments_text, call_name, image_url, not_blank, own_payload
from onceward_eventlog.values import ImageRef, ToolSpec

_STANDARD = {"role", "content", "refusal", "tool_calls", "function_call"}
_OUTPUT_ONLY = {"annotations", "audio", "channel", "executed_tools", "index", "token_id"}
_STANDARD_IN_A_CALL = {"index", "id", "type", "function"}
_PROSE = {"reasoning", "reasoning_content", "text", "summary", "thinking"}
# Gateways carry Anthropic's thinking in these. Other extras are required back even after a change.
_BOUND_TO_PREFIX = ("reasoning_details", "thinking_blocks")
_USAGE_WAIT_SECONDS = 5.0


class OpenAIChat(Adapter):
    """A model behind the Chat Completions API, at OpenAI or any compatible server."""

    _api = "openai-chat"
    _provider = OPENAI
    _path = "/chat/completions"
    _defaults: ClassVar[Json] = {"stream_options": {"include_usage": True}}

    def _tool(self, tool: ToolSpec) -> Json:
        function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
        return {"type": "function", "function": function}

    def _prompt(self, request: Request, origin: str, options: Json) -> Json:
        wire: list[Json] = (
            [{"role": "system", "content": request.instructions}] if request.instructions else []
        )
        shown: list[str | ImageRef] = []  # for the next user message
        for index, message in enumerate(request.messages):
            if message.role == "user":
                # A run of user messages is sent as one: many chat templates demand that roles alternate.
                shown += [message.text, *message.images]
            elif message.role == "tool":
                text = not_blank(message.text)
                wire.append({"role": "tool", "tool_call_id": message.answers, "content": text})
                if message.images:  # a tool message holds only text
                    shown += [f"Images from tool call {message.answers}:", *message.images]
            elif message.calls or message.text.strip():
                if shown:
                    wire.append(_user(request, shown))
                    shown = []
                wire.append(_assistant(message, origin, stable=index >= request.stable_from))
        return {"messages": [*wire, _user(request, shown)] if shown else wire}

    def _reader(self, emit: Emit) -> Reader:
        return _ChatReader(emit)


def _user(request: Request, shown: list[str | ImageRef]) -> Json:
    texts = [part for part in shown if isinstance(part, str)]
    if len(texts) == len(shown):
        return {"role": "user", "content": not_blank("\n\n".join(texts))}
    parts = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": image_url(request, part)}}
        for part in shown
        if part
    ]
    return {"role": "user", "content": parts}


def _assistant(message: Message, origin: str, *, stable: bool) -> Json:
    wire: Json = {"role": "assistant", "content": message.text or None}
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call_name(call.name), "arguments": arguments_text(call.arguments)},
        }
        for call in message.calls
    ]
    if calls:
        wire["tool_calls"] = calls
    if extras := own_payload(message, origin):
        wire |= {
            key: value for key, value in extras["message"].items() if stable or key not in _BOUND_TO_PREFIX
        }
        for call, fields in zip(calls, extras["calls"], strict=False):
            call |= fields
    return wire


class _Call:
    def __init__(self) -> None:
        self.id: object = None
        self.name = ""
        self.arguments: list[str] = []
        self.extras: Json = {}


class _ChatReader(Reader):
    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        self.linger_seconds = _USAGE_WAIT_SECONDS  # usage follows the finish reason
        self._text: list[str] = []
        self._extras: Json = {}
        self._calls: list[_Call] = []
        self._at_index: dict[int | None, _Call] = {}

    def take(self, event: Json) -> None:
        self.usage = openai_usage(event.get("usage"), "prompt_tokens", "completion_tokens") or self.usage
        for choice in event.get("choices") or ():
            self._take_delta(choice.get("delta") or {})
            if reason := choice.get("finish_reason"):
                if reason in ("error", "abort", "insufficient_system_resource"):
                    raise provider_fault(choice.get("error") or reason, usage=self.usage)
                self.reason, self.ended = reason, True

    def _take_delta(self, delta: Json) -> None:
        if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
            self.show(reasoning, "reasoning")
        text = delta.get("content") or delta.get("refusal")
        if isinstance(text, list):
            text = "".join(part["text"] for part in text if part["type"] == "text")
        if text:
            self._text.append(text)
            self.show(text, "text")
        self.refused |= bool(delta.get("refusal"))
        for piece in delta.get("tool_calls") or ():
            self._take_call(piece)
        if not delta.keys() <= _STANDARD:
            _merge(
                self._extras, {k: v for k, v in delta.items() if k not in _STANDARD and k not in _OUTPUT_ONLY}
            )

    def _take_call(self, piece: Json) -> None:
        index, id, function = piece.get("index"), piece.get("id"), piece.get("function") or {}
        call = self._at_index.get(index)
        # Some servers give every call the same index, or none. A second name then starts the next call.
        named_again = call is not None and call.name and function.get("name")
        if call is None or (named_again and (index is None or (id and id != call.id))):
            call = self._at_index[index] = _Call()
            if piece.get("type") in ("function", None, ""):  # the provider runs the other kinds
                self._calls.append(call)
        call.id = call.id or id
        call.name = call.name or function.get("name") or ""
        if (arguments := function.get("arguments")) is not None:
            call.arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))
            self.show(call.arguments[-1], "arguments")
        _merge(call.extras, {key: value for key, value in piece.items() if key not in _STANDARD_IN_A_CALL})

    def content(self) -> tuple[str, list[ToolCall], Any]:
        calls = [tool_call(call.name, "".join(call.arguments), call.id) for call in self._calls]
        text = "".join(self._text)
        call_extras = [call.extras for call in self._calls]
        keep = (calls or text) and (self._extras or any(call_extras))
        return text, calls, {"message": self._extras, "calls": call_extras} if keep else None


def _merge(whole: Json, delta: Json) -> None:
    """Add streamed fields of unknown meaning to what came before."""
    for key, value in delta.items():
        old = whole.get(key)
        if value is None or (value == old and key not in _PROSE):  # a label, repeated in each chunk
            continue
        if isinstance(old, str) and isinstance(value, str):
            whole[key] = old + value
        elif isinstance(old, dict) and isinstance(value, dict):
            _merge(old, value)
        elif isinstance(old, list) and isinstance(value, list):
            for item in value:
                if old and _continues(old[-1], item):
                    _merge(old[-1], item)
                else:
                    old.append(item)
        else:
            whole[key] = value


def _continues(last: object, item: object) -> bool:
    """Whether a list item is a further piece of the last. A signature or sealed data ends an item."""
    return (
        isinstance(last, dict)
        and isinstance(item, dict)
        and not (last.get("signature") or last.get("data"))
        and not _PROSE.isdisjoint(last)
        and all(last.get(key) == item.get(key) for key in ("type", "index"))
    )
