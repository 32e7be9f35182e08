"""Anthropic's Messages API.

The opaque part is the reply's content blocks, unless they are just text and calls. A `tool_use` block has
None for its id, name and input there: they are filled in from the history, by position.
"""

import json
from collections import defaultdict
from typing import Any, ClassVar, Literal

from onceward.models.adapter import Adapter
from onceward.models.protocol import Emit, Message, Request, ToolCall
from onceward.models.providers import ANTHROPIC
from onceward.models.reader import Reader, tool_call
from onceward.models.wire import (
    Json,
    arguments_object,
    call_name,
    image_base64,
    not_blank,
    own_payload,
    well_formed,
)
from onceward_eventlog.values import ToolSpec, Usage

_PIECES: dict[str, tuple[str, Literal["text", "reasoning", "arguments"] | None]] = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "reasoning"),
    "input_json_delta": ("partial_json", "arguments"),
    "signature_delta": ("signature", None),
}
_THINKING = ("thinking", "redacted_thinking")
_RUN_BY_PROVIDER = ("server_tool_use", "mcp_tool_use")
_SLOT = {"type": "tool_use", "id": None, "name": None, "input": None}


class AnthropicMessages(Adapter):
    """A model behind the Messages API. Prompt caching is on unless `cache_control=None`."""

    _api = "anthropic"
    _provider = ANTHROPIC
    _path = "/v1/messages"
    _defaults: ClassVar[Json] = {"max_tokens": 16_384, "cache_control": {"type": "ephemeral"}}

    def _tool(self, tool: ToolSpec) -> Json:
        return {"name": tool.name, "description": tool.description, "input_schema": tool.schema}

    def _prompt(self, request: Request, origin: str, options: Json) -> Json:
        turns = _turns(request, origin)
        if not request.instructions.strip():
            return {"messages": turns}
        system: Json = {"type": "text", "text": request.instructions}
        if "cache_control" in options:
            # The option marks the end of the history. This mark lets sessions share tools and instructions.
            system["cache_control"] = options["cache_control"]
        return {"system": [system], "messages": turns}

    def _reader(self, emit: Emit) -> Reader:
        return _MessagesReader(emit)


def _turns(request: Request, origin: str) -> list[Json]:
    parts: list[tuple[str, list[Json]]] = []
    # A pause can part a call that the provider runs from its result. If the turn is then stopped, or the
    # history is compacted, one of them stands alone, and the API would refuse it for ever.
    running: dict[str, list[Json]] = {}
    for index, message in enumerate(request.messages):
        if message.role == "assistant":
            blocks: list[Json] = []
            for block in _assistant(message, origin, stable=index >= request.stable_from):
                if block["type"] in _RUN_BY_PROVIDER:
                    running[block["id"]] = blocks
                if "tool_use_id" not in block or running.pop(block["tool_use_id"], None) is not None:
                    blocks.append(block)
            parts.append(("assistant", blocks))
        elif message.role == "user":
            while running:
                abandoned, blocks = running.popitem()
                blocks[:] = _trimmed([block for block in blocks if block.get("id") != abandoned])
            parts.append(("user", _content(request, message)))
        else:
            parts.append(("user", [_result(request, message)]))
    turns: list[Json] = []
    for role, blocks in parts:
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return turns


def _trimmed(blocks: list[Json]) -> list[Json]:
    """A message may not end in thinking. This also removes thinking that was cut before its signature."""
    while blocks and blocks[-1]["type"] in _THINKING:
        blocks.pop()
    return blocks


def _content(request: Request, message: Message) -> list[Json]:
    blocks: list[Json] = []
    if message.text.strip() or not message.images:
        blocks.append({"type": "text", "text": not_blank(message.text)})
    for image in message.images:
        source = {"type": "base64", "media_type": image.media_type, "data": image_base64(request, image)}
        blocks.append({"type": "image", "source": source})
    return blocks


def _result(request: Request, message: Message) -> Json:
    block: Json = {
        "type": "tool_result",
        "tool_use_id": message.answers,
        "content": _content(request, message),
    }
    if message.outcome not in ("ok", None) and not message.images:  # an error result may hold only text
        block["is_error"] = True
    return block


def _plain(text: str, calls: int) -> list[Json]:
    said: list[Json] = [{"type": "text", "text": text}] if text.strip() else []
    return said + [dict(_SLOT) for _ in range(calls)]


def _assistant(message: Message, origin: str, *, stable: bool) -> list[Json]:
    blocks: list[Json] = own_payload(message, origin) or []
    slots = [block for block in blocks if block["type"] == "tool_use"]
    if not blocks or len(slots) != len(message.calls):
        blocks = _plain(message.text, len(message.calls))
        slots = blocks[len(blocks) - len(message.calls) :]
    for slot, call in zip(slots, message.calls, strict=True):
        slot.update(id=call.id, name=call_name(call.name), input=arguments_object(call.arguments))
    return blocks if stable else [block for block in blocks if block["type"] not in _THINKING]


class _MessagesReader(Reader):
    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[int, defaultdict[str, list[str]]] = {}
        self._counts: Json = {}

    def take(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._take_delta(event["index"], event["delta"])
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
                self._pieces[event["index"]] = defaultdict(list)
                self.cut &= event["content_block"]["type"] != "fallback"  # another model carries on
            case "content_block_stop" if event.get("incomplete"):
                del self._blocks[event["index"]]
                self.cut = True
            case "message_start":
                self._count(event["message"].get("usage"))
            case "message_delta":
                self.reason = event["delta"].get("stop_reason") or self.reason
                self._count(event.get("usage"))
            case "message_stop":
                self.ended = True

    def _take_delta(self, index: int, delta: Json) -> None:
        if delta["type"] in _PIECES:
            field, kind = _PIECES[delta["type"]]
            self._pieces[index][field].append(delta[field])
            if kind:
                self.show(delta[field], kind)
        elif delta["type"] == "citations_delta":
            block = self._blocks[index]
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        elif delta["type"] == "compaction_delta":
            self._blocks[index] |= {key: value for key, value in delta.items() if key != "type"}

    def _count(self, usage: Json | None) -> None:
        # The counts are running totals, and the input count leaves out whatever touched the cache.
        counts = self._counts = self._counts | {key: value for key, value in (usage or {}).items() if value}
        cached = int(counts.get("cache_read_input_tokens", 0))
        read = int(counts.get("input_tokens", 0)) + int(counts.get("cache_creation_input_tokens", 0)) + cached
        written = int(counts.get("output_tokens", 0))
        thought = int(counts.get("output_tokens_details", {}).get("thinking_tokens") or 0)
        self.usage = Usage(read, written, cached, thought) if read or written else None

    def content(self) -> tuple[str, list[ToolCall], Any]:
        text, calls, blocks = "", [], []
        for index, block in self._blocks.items():
            streamed = {field: "".join(pieces) for field, pieces in self._pieces[index].items()}
            arguments = streamed.pop("partial_json", "")
            for field, value in streamed.items():
                block[field] = (block.get(field) or "") + value
            if block["type"] == "tool_use":
                arguments = arguments or json.dumps(block.get("input") or {})
                calls.append(tool_call(block.get("name"), arguments, block.get("id")))
                block |= _SLOT
            elif arguments:  # a call that the provider runs
                block["input"] = arguments_object(well_formed(arguments))
            elif block["type"] == "text":
                block["text"] = well_formed(block["text"])
                text += block["text"]
                if not block["text"].strip():  # the API sends these, but does not take them back
                    continue
            blocks.append(block)
        blocks = _trimmed(blocks)
        return text, calls, None if blocks == _plain(text, len(calls)) else blocks
