"""Anthropic's Messages API, from and to Chat Completions.

In Chat's shape, an assistant's blocks are its `thinking_blocks`, its `content` and its `tool_calls`. When
they came in another order, or there were others, `content_blocks` has an entry for each block: the block
itself if it is in none of those fields, and otherwise only what the field lacks.
"""

from itertools import groupby
from typing import Any

from gateway.backends.failure import unreadable
from gateway.backends.fit.calls import FOUND, arguments_of
from gateway.backends.fit.parts import MARKER, as_users, parts_of, text_part
from gateway.backends.fit.rules import Rules
from gateway.backends.fit.tools import name_of
from gateway.backends.objects import objects_in, stated, without
from gateway.backends.usage import count
from gateway.core.chat import text_of
from gateway.core.errors import BadRequest
from gateway.core.json import JsonObject, as_text

_THINKING = ("thinking", "redacted_thinking")
_USUAL_ORDER = {"thinking": 0, "redacted_thinking": 0, "text": 1, "tool_use": 2}
_CALL_FIELDS = (MARKER, "caller", "toolset_name")
_FINISH_REASONS = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
_ENDING = ("stop_reason", "stop_sequence", "stop_details", "container", "context_management")
_NO_TOOL = {
    "name": "placeholder_never_called",
    "description": "Do not call this.",
    "input_schema": {"type": "object"},
}


def request(body: JsonObject, rules: Rules) -> JsonObject:
    sent = stated(body)
    messages, tools = sent.pop("messages"), [_tool(tool) for tool in sent.pop("tools", ())]
    if messages and messages[0]["role"] == "system":
        first, *messages = messages
        if system := _marked(_blocks(first["content"]), first):
            sent["system"] = system
    sent["messages"] = _turns(_with_system_turns(messages))
    if (found := sent.pop(FOUND, None)) is not None:
        # The first deferred tool adds a preamble to the prompt, so there is one from the start.
        tools += [each | {"defer_loading": True} for each in (_NO_TOOL, *map(_tool, found))]
    if sent.pop("web_search_options", None) is not None:
        tools.append({"type": "web_search_20250305", "name": "web_search"})
    choice = _tool_choice(sent.pop("tool_choice", None), sent.pop("parallel_tool_calls", True))
    if not tools and any("tool_calls" in message for message in messages):
        tools, choice = [_NO_TOOL], {"type": "none"}  # Calls in the history need tools in the request.
    # Anthropic refuses a stop sequence of blanks, and a user who is named by an address.
    stop, user = sent.pop("stop", []), as_text(sent.pop("user", ""))
    stops = [each for each in (stop if isinstance(stop, list) else [stop]) if as_text(each).strip()]
    metadata = user and "@" not in user and {"user_id": user}
    match sent.pop("response_format", None), sent.get("output_config", {}):
        case {"json_schema": {"schema": schema}}, dict(config):
            sent["output_config"] = {"format": {"type": "json_schema", "schema": schema}} | config
    translated = {"tools": tools, "tool_choice": choice, "stop_sequences": stops, "metadata": metadata}
    return sent | {name: value for name, value in translated.items() if value}


def blocks_of(message: JsonObject) -> list[JsonObject]:
    """An assistant's message in Chat's shape, from any backend, as Anthropic's blocks."""
    thinking = [
        without(each, "index") for each in objects_in(message.get("thinking_blocks")) if _is_signed(each)
    ]
    calls = [_tool_use(call) for call in objects_in(message.get("tool_calls"))]
    content, entries = message.get("content"), objects_in(message.get("content_blocks"))
    if not entries:
        return [*thinking, *_blocks(content), *calls]
    # A turn puts the text of its earlier rounds before that of its last.
    text = text_of(content)
    start = max(len(text) - sum(count(entry.get("length")) for entry in entries), 0)
    blocks = _blocks(text[:start])
    for entry in entries:
        block = without(entry, "index", "length")
        if block.get("type") == "text":
            end = start + count(entry.get("length"))
            blocks += [block | {"text": text[start:end]}] if text[start:end] else []
            start = end
        elif block.get("type") in (*_THINKING, "tool_use"):
            source = calls if block["type"] == "tool_use" else thinking
            blocks += [source.pop(0)] if source else []
        else:
            blocks.append(block)
    return [*blocks, *calls]


def message_of(blocks: list[JsonObject]) -> JsonObject:
    """Anthropic's blocks as an assistant's message in Chat's shape."""
    order = _Order()
    texts: list[JsonObject] = []
    message: JsonObject = {"role": "assistant", "content": None}
    for block in blocks:
        if (kind := block.get("type")) == "text":
            texts.append(block)
        elif kind == "tool_use":
            message.setdefault("tool_calls", []).append(_call(block))
        elif kind in _THINKING:
            message.setdefault("thinking_blocks", []).append(block)
        if entries := order.add(block):
            message.setdefault("content_blocks", []).extend(entries)
    if marker := _last_marker(blocks):
        message[MARKER] = marker
    if texts:
        message["content"] = text_of(texts) or None
    if thoughts := [text for block in message.get("thinking_blocks", ()) if (text := block.get("thinking"))]:
        message["reasoning_content"] = "".join(map(as_text, thoughts))
    return message


def reply(message: JsonObject) -> JsonObject:
    if not isinstance(message.get("content"), list):
        raise unreadable("it has no content")
    choice = {"message": message_of(objects_in(message["content"])), **_ending(message)}
    return {"choices": [choice], "usage": _usage(message.get("usage"))}


class Stream:
    def __init__(self) -> None:
        self._order = _Order()
        self._usage: JsonObject = {}
        self._block: JsonObject = {}
        self._pieces: list[str] = []
        self._thoughts = 0

    def __call__(self, event: JsonObject) -> JsonObject:
        match event:
            case {"type": "content_block_delta", "delta": dict(piece)}:
                delta = self._continue(piece, event.get("index"))
            case {"type": "content_block_start", "content_block": dict(block)}:
                delta = self._start(block, event.get("index"))
            case {"type": "content_block_stop"}:
                delta = self._stop()
            case {"type": "message_start", "message": {"usage": dict(usage)}}:
                self._usage = usage
                return {"usage": _usage(usage)}
            case {"type": "message_delta", "delta": dict(ending)}:
                if isinstance(more := event.get("usage"), dict):
                    self._usage |= stated(more)
                return {"choices": [_ending(event | ending)], "usage": _usage(self._usage)}
            case _:
                return {}
        return {"choices": [{"delta": delta}]}

    def _start(self, block: JsonObject, index: object) -> JsonObject:
        self._block, self._pieces = block, []
        match block:
            case {"type": "tool_use"}:
                return {"tool_calls": [_call(block, "") | {"index": index}]}
            case {"type": "text", "text": str(text)} if text:
                return self._continue({"text": text}, index)
            case {"type": "thinking", "thinking": str(text)} if text or block.get("signature"):
                return self._thought(block) | {"reasoning_content": text}
            case {"type": "redacted_thinking"}:
                return self._thought(block)
        return {}

    def _continue(self, piece: JsonObject, index: object) -> JsonObject:
        match piece:
            case {"text": str(text)}:
                self._pieces.append(text)
                return {"content": text}
            case {"thinking": str(text)}:
                return self._thought({"type": "thinking", "thinking": text}) | {"reasoning_content": text}
            case {"signature": signature}:
                return self._thought({"type": "thinking", "thinking": "", "signature": signature})
            case {"partial_json": text} if self._block.get("type") == "tool_use":
                return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}
            case {"partial_json": str(text)}:
                self._pieces.append(text)
            case {"citation": citation}:
                self._block["citations"] = [*objects_in(self._block.get("citations")), citation]
            case _:
                self._block |= without(piece, "type")
        return {}

    def _thought(self, piece: JsonObject) -> JsonObject:
        """OpenAI's SDKs join the lists of a stream by `index`, and fail on an entry without one."""
        return {"thinking_blocks": [piece | {"index": self._thoughts}]}

    def _stop(self) -> JsonObject:
        block, text = self._block, "".join(self._pieces)
        self._thoughts += block.get("type") in _THINKING
        if block.get("type") == "text":
            block["text"] = text
        elif text:
            block["input"] = arguments_of(text) or {}
        entries = self._order.add(block)
        return {"content_blocks": entries} if entries else {}


class _Order:
    """Makes the entries of `content_blocks`, and holds them back for as long as they say nothing new."""

    def __init__(self) -> None:
        self._held: list[JsonObject] = []
        self._count = 0
        self._earliest = 0
        self._usual = True

    def add(self, block: JsonObject) -> list[JsonObject]:
        kind = str(block.get("type"))
        rank = _USUAL_ORDER.get(kind, -1)
        self._usual &= rank >= self._earliest and not (kind == "text" and block.get("citations"))
        self._earliest = rank + (kind == "text")
        self._held.append(block)
        if self._usual:
            return []
        entries = [_entry(held) | {"index": index} for index, held in enumerate(self._held, self._count)]
        self._held, self._count = [], self._count + len(entries)
        return entries


def _entry(block: JsonObject) -> JsonObject:
    if (kind := str(block.get("type"))) != "text":
        return {"type": kind} if kind in _USUAL_ORDER else without(block, MARKER)
    cited = {"citations": block["citations"]} if block.get("citations") else {}
    return {"type": kind, "length": len(text_of([block])), **cited}


def _with_system_turns(messages: list[JsonObject]) -> list[JsonObject]:
    """A system message must follow the user's turn and not precede one. Anywhere else it is the user's."""
    runs = [list(run) for _, run in groupby(messages, lambda message: message["role"] == "system")]
    for place, run in enumerate(runs):
        if run[0]["role"] == "system":
            after_user = place > 0 and runs[place - 1][-1]["role"] != "assistant"
            before_user = place + 1 < len(runs) and runs[place + 1][0]["role"] != "assistant"
            runs[place] = run if after_user and not before_user else list(map(as_users, run))
    return [message for run in runs for message in run]


def _turns(messages: list[JsonObject]) -> list[JsonObject]:
    """Results are the user's, and neighbours with one role are one turn."""
    turns: list[JsonObject] = []
    for message in messages:
        role = message["role"] if message["role"] in ("assistant", "system") else "user"
        if role == "assistant":
            blocks = blocks_of(message)
        elif FOUND in message:
            # Nothing may stand beside a reference in a result.
            references = [{"type": "tool_reference", "tool_name": name_of(tool)} for tool in message[FOUND]]
            blocks = [_tool_result(message | {"content": references}), *_blocks(message["content"])]
        else:
            blocks = [_tool_result(message)] if message["role"] == "tool" else _blocks(message["content"])
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += _marked(blocks, message)
        elif blocks:
            turns.append({"role": role, "content": _marked(blocks, message)})
    for turn in turns:
        turn["content"].sort(key=lambda block: block.get("type") != "tool_result")
    return turns


def _marked(blocks: list[JsonObject], message: JsonObject) -> list[JsonObject]:
    """With the message's cache marker on the last block that can have one."""
    if marker := message.get(MARKER):
        places = [place for place, block in enumerate(blocks) if block.get("type") not in _THINKING]
        for last in places[-1:]:
            blocks[last] = blocks[last] | {MARKER: marker}
    return blocks


def _last_marker(blocks: list[JsonObject]) -> object:
    for block in reversed(blocks):
        if marker := block.get(MARKER):
            return marker
    return None


def _blocks(content: Any) -> list[JsonObject]:
    """Without blank text, which Anthropic refuses, or another provider's thinking."""
    blocks = map(_block, objects_in(parts_of(content)))
    return [
        block
        for block in blocks
        if (text_of([block]).strip() if block.get("type") == "text" else block.get("type") != "thinking")
    ]


def _block(part: JsonObject) -> JsonObject:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            block = {"type": "image", "source": _source(url)}
        case {"type": "file", "file": {"file_data": str(url)} as file}:
            title = {"title": file["filename"]} if file.get("filename") else {}
            block = {"type": "document", "source": _source(url), **title}
        case {"type": "file", "file": {"file_id": str(given)}}:
            source = _source(given) if "://" in given else {"type": "file", "file_id": given}
            block = {"type": "document", "source": source}
        case {"type": "refusal", "refusal": str(text)}:
            block = text_part(text)
        case {"type": "input_audio"}:
            raise BadRequest("This model takes no audio.", code="unsupported_value", param="messages")
        case _:
            return part
    return block | {MARKER: part[MARKER]} if MARKER in part else block


def _source(url: str) -> JsonObject:
    if not url.startswith("data:"):
        return {"type": "url", "url": url}
    head, _, data = url.removeprefix("data:").partition(",")
    return {"type": "base64", "media_type": head.partition(";")[0], "data": data}


def _tool_result(message: JsonObject) -> JsonObject:
    block = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
    if isinstance(message["content"], list):
        inner = _blocks(message["content"])
        block["content"] = [without(each, MARKER) for each in inner]
        if marker := _last_marker(inner):
            block[MARKER] = marker
    return block | {"is_error": True} if message.get("is_error") else block


def _tool_use(call: JsonObject) -> JsonObject:
    function = call.get("function") or {}
    arguments = arguments_of(function.get("arguments", "")) or {}
    block = {"type": "tool_use", "id": call.get("id"), "name": function.get("name"), "input": arguments}
    return block | {key: call[key] for key in _CALL_FIELDS if key in call}


def _call(block: JsonObject, arguments: str | None = None) -> JsonObject:
    text = as_text(block.get("input") or {}) if arguments is None else arguments
    call = {
        "id": block.get("id"),
        "type": "function",
        "function": {"name": block.get("name"), "arguments": text},
    }
    for key in "caller", "toolset_name":
        if (value := block.get(key)) and value != {"type": "direct"}:
            call[key] = value
    return call


def _tool(tool: JsonObject) -> JsonObject:
    match tool:
        case {"type": "function", "function": dict(function), **rest}:
            described = {"description": function["description"]} if function.get("description") else {}
            return {"name": function["name"], **described, "input_schema": function["parameters"], **rest}
    return tool


def _tool_choice(choice: object, parallel: object) -> JsonObject | None:
    single = {} if parallel else {"disable_parallel_tool_use": True}
    match choice:
        case "none":
            return {"type": "none"}
        case "required":
            return {"type": "any", **single}
        case {"function": {"name": name}}:
            return {"type": "tool", "name": name, **single}
    return {"type": "auto", **single} if single else None


def _ending(message: JsonObject) -> JsonObject:
    reason = str(message.get("stop_reason"))
    ending: JsonObject = {"finish_reason": _FINISH_REASONS.get(reason, "stop")}
    told = {name: message[name] for name in _ENDING if message.get(name)}
    if len(told) > 1 or reason not in ("end_turn", "tool_use", "max_tokens", "None"):
        ending["anthropic"] = told
    return ending


def _usage(usage: object) -> JsonObject | None:
    if not isinstance(usage, dict):
        return None
    read, written = (count(usage.get(f"cache_{kind}_input_tokens")) for kind in ("read", "creation"))
    counts: JsonObject = {
        "prompt_tokens": count(usage.get("input_tokens")) + read + written,
        "completion_tokens": usage.get("output_tokens"),
        "prompt_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
    }
    match usage:
        case {"output_tokens_details": {"thinking_tokens": int(thought)}}:
            counts["completion_tokens_details"] = {"reasoning_tokens": thought}
    others = {key: value for key, value in usage.items() if not key.startswith(("input_", "output_"))}
    return counts | stated(others)


def _is_signed(block: JsonObject) -> bool:
    return block.get("type") in _THINKING and bool(block.get("signature") or block.get("data"))
