"""The three wire formats as a server sees them, written without the adapters' code.

`read_*` checks a request and flattens it to atoms, so that one test can speak of all three:
    ("user", text)  ("image", media type, bytes)  ("text", text)  ("thought", text, signature)
    ("call", id, name, arguments)  ("result", id, text)  ("search", id)  ("found", id)
`write_*` turns a reply's atoms into stream events.
"""

import json
import re
from base64 import b64decode

USAGE = {"input": 100, "cached": 60, "output": 20, "reasoning": 7}


class Invalid(Exception):
    """A request that a hosted provider would refuse."""


def require(condition, message):
    if not condition:
        raise Invalid(message)


def check_calls(atoms):
    waiting, seen = [], set()
    for before, (kind, *rest) in zip([("start",), *atoms], atoms, strict=False):
        if kind == "result":
            require(rest[0] in waiting, "a result has no call")
            waiting.remove(rest[0])
        elif kind != "image":
            answering = before[0] in ("result", "image") or kind == "user"
            require(not (waiting and answering), "a call has no result")
        if kind == "call":
            require(re.fullmatch(r"[\w-]{1,40}", rest[0] or "") and rest[0] not in seen, "bad call id")
            require(re.fullmatch(r"[\w-]{1,64}", rest[1]), "bad call name")
            require(isinstance(rest[2], dict), "arguments are not an object")
            waiting.append(rest[0])
            seen.add(rest[0])
        if kind in ("user", "text"):
            require(rest[0].strip(), "empty text")
    require(not waiting, "a call has no result")


def _arguments(text):
    try:
        return json.loads(text)
    except ValueError:
        raise Invalid("arguments are not JSON") from None


def _image(url):
    media_type, data = re.fullmatch(r"data:(.+);base64,(.+)", url).groups()
    return "image", media_type, b64decode(data)


def _pieces(text):
    return [text[at : at + 4] for at in range(0, len(text), 4)]


def read_chat(body):
    atoms, last = [], None
    for message in body["messages"]:
        role, content = message["role"], message.get("content")
        require(content or message.get("tool_calls"), "empty message")
        require((last, role) != ("user", "user"), "roles must alternate")
        last = role
        if role == "user":
            for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
                atoms.append(("user", part["text"]) if "text" in part else _image(part["image_url"]["url"]))
        elif role == "tool":
            require(isinstance(content, str), "a tool message holds only text")
            atoms.append(("result", message["tool_call_id"], content))
        elif role == "assistant":
            atoms += [("thought", d["text"], d["signature"]) for d in message.get("reasoning_details", ())]
            atoms += [("text", content)] if content else []
            for call in message.get("tool_calls", ()):
                function = call["function"]
                atoms.append(("call", call["id"], function["name"], _arguments(function["arguments"])))
    return atoms


def write_chat(atoms, ending, usage):
    deltas = [{"role": "assistant", "content": None}]
    for index, (kind, *rest) in enumerate(atoms):
        if kind == "text":
            deltas += [{"content": piece} for piece in _pieces(rest[0])]
        elif kind == "thought":
            label = {"type": "reasoning.text", "format": "v1", "index": index}
            deltas += [
                {"reasoning": p, "reasoning_details": [{**label, "text": p}]} for p in _pieces(rest[0])
            ]
            deltas.append({"reasoning_details": [{**label, "text": "", "signature": rest[1]}]})
        elif kind == "call":
            start = {"index": index, "id": rest[0], "type": "function", "function": {"name": rest[1]}}
            deltas.append({"tool_calls": [start]})
            deltas += [
                {"tool_calls": [{"index": index, "function": {"arguments": p}}]} for p in _pieces(rest[2])
            ]
        elif kind == "search":
            deltas.append({"tool_calls": [{"index": index, "id": rest[0], "type": "web_search"}]})
    reason = {"calls": "tool_calls", "refusal": "content_filter"}.get(ending, ending)
    events = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    events.append({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]})
    if usage:
        counts = {
            "prompt_tokens": usage["input"],
            "completion_tokens": usage["output"],
            "total_tokens": usage["input"] + usage["output"],
            "prompt_tokens_details": {"cached_tokens": usage["cached"]},
            "completion_tokens_details": {"reasoning_tokens": usage["reasoning"]},
        }
        events.append({"choices": [], "usage": counts})
    return [*events, "[DONE]"]


def read_responses(body):
    atoms, items = [], body["input"]
    for before, item, after in zip([{}, *items], items, [*items[1:], {}], strict=False):
        kind, content = item["type"], item.get("content", item.get("output"))
        if "after_reasoning" in item.get("id", ""):
            require(before.get("type") == "reasoning", "an item lacks its reasoning item")
        if kind == "reasoning":
            follows = after and after["type"] != "function_call_output" and after.get("role") != "user"
            require(follows, "a reasoning item lacks its following item")
            require(item.get("encrypted_content"), "item not found, as store is false")
            atoms.append(("thought", "".join(s["text"] for s in item["summary"]), item["encrypted_content"]))
        elif kind == "function_call":
            atoms.append(("call", item["call_id"], item["name"], _arguments(item["arguments"])))
        elif kind == "web_search_call":
            atoms += [("search", item["action"]["query"]), ("found", item["action"]["query"])]
        else:
            require(content, "empty message")
            parts = [{"text": content}] if isinstance(content, str) else content
            text = "".join(part.get("text", "") for part in parts)
            if kind == "function_call_output":
                atoms.append(("result", item["call_id"], text))
            elif any("text" in part for part in parts):
                atoms.append(("user" if item["role"] == "user" else "text", text))
            atoms += [_image(part["image_url"]) for part in parts if "image_url" in part]
    return atoms


def write_responses(atoms, ending, usage):
    events, items = [{"type": "response.created", "response": {"status": "in_progress", "error": None}}], []
    for kind, *rest in atoms:
        if kind == "text":
            stream, text = "output_text", rest[0]
            content = [{"type": "output_text", "text": text, "annotations": []}]
            item = {"type": "message", "role": "assistant", "phase": "commentary", "content": content}
        elif kind == "thought":
            stream, text = "reasoning_summary_text", rest[0]
            summary = [{"type": "summary_text", "text": text}]
            item = {"type": "reasoning", "summary": summary, "encrypted_content": rest[1]}
        elif kind == "call":
            stream, text = "function_call_arguments", rest[2]
            item = {"type": "function_call", "call_id": rest[0], "name": rest[1], "arguments": text}
        elif kind == "search":
            stream, text = "", ""
            item = {"type": "web_search_call", "action": {"type": "search", "query": rest[0]}}
        else:
            continue
        at = {"output_index": len(items)}
        item["id"] = f"item{len(items)}" + ("_after_reasoning" if items and "summary" in items[-1] else "")
        begun = {"type": item["type"], "id": item["id"], "encrypted_content": "partial"}
        events.append({"type": "response.output_item.added", **at, "item": begun})
        events += [{"type": f"response.{stream}.delta", **at, "delta": piece} for piece in _pieces(text)]
        events.append({"type": "response.output_item.done", **at, "item": item})
        items.append(item)
    response = {"status": "completed", "output": items, "error": None}
    if ending not in ("stop", "calls"):
        reason = {"length": "max_output_tokens", "refusal": "content_filter"}.get(ending, ending)
        response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
    if usage:
        response["usage"] = {
            "input_tokens": usage["input"],
            "output_tokens": usage["output"],
            "total_tokens": usage["input"] + usage["output"],
            "input_tokens_details": {"cached_tokens": usage["cached"]},
            "output_tokens_details": {"reasoning_tokens": usage["reasoning"]},
        }
    return [*events, {"type": f"response.{response['status']}", "response": response}]


def _block_atoms(role, block):
    match block["type"]:
        case "text":
            return [("user" if role == "user" else "text", block["text"])]
        case "image":
            return [("image", block["source"]["media_type"], b64decode(block["source"]["data"]))]
        case "thinking":
            return [("thought", block["thinking"], block["signature"])]
        case "redacted_thinking":
            return [("thought", "", block["data"])]
        case "tool_use":
            return [("call", block["id"], block["name"], block["input"])]
        case "server_tool_use":
            return [("search", block["input"]["query"])]
        case "web_search_tool_result":
            return [("found", block["tool_use_id"])]
    inner = [atom for part in block["content"] for atom in _block_atoms("user", part)]
    require(all(atom[1].strip() for atom in inner), "empty text")
    text = "".join(atom[1] for atom in inner if atom[0] == "user")
    return [("result", block["tool_use_id"], text), *(atom for atom in inner if atom[0] == "image")]


def read_messages(body):
    require(body.get("max_tokens"), "max_tokens is required")
    atoms, last = [], "assistant"
    for message in body["messages"]:
        require(message["role"] != last, "roles must alternate")
        require(message["content"], "empty message")
        require("thinking" not in message["content"][-1]["type"], "a message ends in thinking")
        last = message["role"]
        atoms += [atom for block in message["content"] for atom in _block_atoms(last, block)]
    for at, (kind, *rest) in enumerate(atoms):
        require(kind != "found" or ("search", *rest) in atoms[:at], "a search result has no call")
        abandoned = any(atom[0] == "user" for atom in atoms[at:]) and ("found", *rest) not in atoms[at:]
        require(kind != "search" or not abandoned, "a search has no result")
    return atoms


def write_messages(atoms, ending, usage):
    first, final = {}, {}
    if usage:
        first = {
            "input_tokens": usage["input"] - usage["cached"] - 10,
            "cache_creation_input_tokens": 10,
            "cache_read_input_tokens": usage["cached"],
            "output_tokens": 1,
        }
        details = {"thinking_tokens": usage["reasoning"]}
        final = {**first, "output_tokens": usage["output"], "output_tokens_details": details}
    message = {"role": "assistant", "content": [], "usage": first}
    events = [{"type": "message_start", "message": message}, {"type": "ping"}]
    for index, (kind, *rest) in enumerate(atoms):
        if kind == "text":
            block = {"type": "text", "text": ""}
            deltas = [{"type": "text_delta", "text": piece} for piece in _pieces(rest[0])]
        elif kind == "thought" and not rest[0]:
            block, deltas = {"type": "redacted_thinking", "data": rest[1]}, []
        elif kind == "thought":
            block = {"type": "thinking", "thinking": "", "signature": ""}
            deltas = [{"type": "thinking_delta", "thinking": piece} for piece in _pieces(rest[0])]
            deltas.append({"type": "signature_delta", "signature": rest[1]})
        elif kind == "call":
            block = {"type": "tool_use", "id": rest[0], "name": rest[1], "input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in _pieces(rest[2])]
        elif kind == "search":
            block = {"type": "server_tool_use", "id": rest[0], "name": "web_search", "input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps({"query": rest[0]})}]
        else:
            block, deltas = {"type": "web_search_tool_result", "tool_use_id": rest[0], "content": []}, []
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    reasons = {"stop": "end_turn", "calls": "tool_use", "length": "max_tokens", "pause": "pause_turn"}
    events.append(
        {"type": "message_delta", "delta": {"stop_reason": reasons.get(ending, ending)}, "usage": final}
    )
    return [*events, {"type": "message_stop"}]


FORMATS = {
    "chat": (read_chat, write_chat),
    "responses": (read_responses, write_responses),
    "messages": (read_messages, write_messages),
}


def error_event(api, code, message):
    if api == "responses":
        error = {"code": code, "message": message}
        return {"type": "response.failed", "response": {"status": "failed", "error": error}}
    return {**({"type": "error"} if api == "messages" else {}), "error": {"type": code, "message": message}}
