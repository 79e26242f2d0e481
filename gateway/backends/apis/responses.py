"""OpenAI's Responses API, from and to Chat Completions.

Nothing is stored at the provider. A model's reasoning comes back encrypted, travels as its message's
`reasoning_items`, and is sent again before that message.
"""

from itertools import count
from typing import Any

from gateway.backends.failure import cut_off, unreadable
from gateway.backends.fit.calls import FOUND
from gateway.backends.fit.rules import Rules
from gateway.backends.objects import objects_in, stated, without
from gateway.backends.reports import reported
from gateway.core.chat import text_of
from gateway.core.json import JsonObject

_CALLS = {"function_call": ("function", "arguments"), "custom_tool_call": ("custom", "input")}
_LEAST_OUTPUT = 16
_PARAGRAPH = "\n\n"
_DELTAS = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "refusal",
    "response.reasoning_summary_text.delta": "reasoning_content",
    "response.reasoning_text.delta": "reasoning_content",
}


def request(body: JsonObject, rules: Rules) -> JsonObject:
    sent = without(stated(body), FOUND)
    tools = [_tool(tool) for tool in sent.pop("tools", ())]
    if isinstance(search := sent.pop("web_search_options", None), dict):
        tools.append({"type": "web_search"} | {k: v for k, v in search.items() if k == "search_context_size"})
    most, effort = sent.pop("max_completion_tokens", None), sent.pop("reasoning_effort", None)
    text = {"format": _flat(sent.pop("response_format", None)), "verbosity": sent.pop("verbosity", None)}
    wanted = {
        "reasoning.encrypted_content": rules.efforts != (),
        "message.output_text.logprobs": sent.pop("logprobs", False),
    }
    translated = {
        "tools": tools,
        "tool_choice": _flat(sent.pop("tool_choice", None)),
        "max_output_tokens": max(most, _LEAST_OUTPUT) if isinstance(most, int) else most,
        "reasoning": effort and {"effort": effort},
        "text": {name: value for name, value in text.items() if value},
        "include": [name for name, is_wanted in wanted.items() if is_wanted],
    }
    items = _items(sent.pop("messages"))
    return (
        sent | {name: value for name, value in translated.items() if value} | {"input": items, "store": False}
    )


def reply(response: JsonObject) -> JsonObject:
    if not isinstance(response.get("output"), list):
        raise unreadable("it has no output")
    items = objects_in(response["output"])
    messages = [item for item in items if item.get("type") == "message"]
    parts = [part for message in messages for part in objects_in(message.get("content"))]
    thoughts = [item for item in items if item.get("type") == "reasoning"]
    fields = {
        "refusal": text_of([part for part in parts if part.get("type") == "refusal"]),
        "annotations": _annotations(parts),
        "phase": messages and messages[-1].get("phase"),
        "reasoning_content": _PARAGRAPH.join(filter(None, map(_thought, thoughts))),
        "reasoning_items": _kept(thoughts),
        "tool_calls": [_call(item) for item in items if str(item.get("type")) in _CALLS],
    }
    text = _PARAGRAPH.join(filter(None, map(_text, messages)))
    message = {"content": text or None} | {name: value for name, value in fields.items() if value}
    logprobs = [token for part in parts for token in objects_in(part.get("logprobs"))]
    return _ending(response, {"message": message} | ({"logprobs": {"content": logprobs}} if logprobs else {}))


class Stream:
    def __init__(self) -> None:
        self._begun: set[str] = set()
        """The items of which a piece has come. Some servers send an item only whole."""
        self._numbers = {"reasoning_items": count(), "annotations": count()}
        """OpenAI's SDKs join the lists of a stream by `index`, and fail on an entry without one."""
        self._places: dict[str, tuple[object, object]] = {}
        """For each field, the item and the part of a summary that its last piece was from."""

    def __call__(self, event: JsonObject) -> JsonObject:
        index, choice = event.get("output_index"), {}
        match event:
            case {"type": str(kind), "delta": str(text)} if kind in _DELTAS:
                delta = self._piece(_DELTAS[kind], text, index, event.get("summary_index"))
                choice = {"logprobs": {"content": event["logprobs"]}} if event.get("logprobs") else {}
            case {"type": "response.function_call_arguments.delta", "delta": text}:
                self._begun.add(str(index))
                delta = {"tool_calls": [{"index": index, "function": {"arguments": text}}]}
            case {"type": "response.custom_tool_call_input.delta", "delta": text}:
                self._begun.add(str(index))
                delta = {"tool_calls": [{"index": index, "custom": {"input": text}}]}
            case {"type": "response.output_item.added", "item": {"type": str(kind)} as item} if (
                kind in _CALLS
            ):
                delta = {"tool_calls": [_call(item | {"arguments": "", "input": ""}) | {"index": index}]}
            case {"type": "response.output_item.done", "item": dict(item)}:
                delta = self._done(item, index)
            case {"type": "response.completed" | "response.incomplete", "response": dict(response)}:
                return _ending(response, {})
            case {"type": "response.failed", "response": dict(response)}:
                raise reported(response)
            case {"type": "error"}:
                raise reported(event)
            case _:
                return {}
        return {"choices": [{"delta": delta, **choice}]}

    def _piece(self, field: str, text: str, index: object, part: object = None) -> JsonObject:
        self._begun.add(str(index))
        is_new = self._places.get(field, (index, part)) != (index, part)
        self._places[field] = index, part
        return {field: _PARAGRAPH + text if is_new else text}

    def _done(self, item: JsonObject, index: object) -> JsonObject:
        kind, only_whole = str(item.get("type")), str(index) not in self._begun
        if kind in _CALLS:
            return {"tool_calls": [_call(item) | {"index": index}]} if only_whole else {}
        lists = {
            "reasoning_items": _kept([item]),
            "annotations": _annotations(objects_in(item.get("content"))),
        }
        fields = {"phase": item.get("phase")} | {
            name: [each | {"index": next(self._numbers[name])} for each in entries]
            for name, entries in lists.items()
        }
        if kind == "message" and only_whole and (text := _text(item)):
            fields |= self._piece("content", text, index)
        return {name: value for name, value in fields.items() if value}


def _items(messages: list[JsonObject]) -> list[JsonObject]:
    items: list[JsonObject] = []
    kinds: dict[str, str] = {}
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "assistant":
            items += _kept(objects_in(message.get("reasoning_items")))
            if text := text_of(content):
                phase = {"phase": message["phase"]} if message.get("phase") else {}
                items.append({"type": "message", "role": role, "content": text, **phase})
            for call in message.get("tool_calls", ()):
                kind = kinds[call["id"]] = "function_call" if "function" in call else "custom_tool_call"
                items.append({"type": kind, "call_id": call["id"], **call[call["type"]]})
        elif role == "tool":
            call_id = message["tool_call_id"]
            items.append(
                {"type": f"{kinds[call_id]}_output", "call_id": call_id, "output": _content(content)}
            )
            if FOUND in message:
                tools = list(map(_tool, message[FOUND]))
                items.append({"type": "additional_tools", "role": "developer", "tools": tools})
        else:
            items.append({"type": "message", "role": role, "content": _content(content)})
    return items


def _content(content: str | list[JsonObject]) -> str | list[JsonObject]:
    return content if isinstance(content, str) else list(map(_part, content))


def _part(part: JsonObject) -> JsonObject:
    match part:
        case {"type": "text"}:
            return part | {"type": "input_text"}
        case {"type": "image_url", "image_url": {"url": url} as image}:
            return {"type": "input_image", "image_url": url, "detail": image.get("detail") or "auto"}
        case {"type": "file", "file": dict(file)}:
            return {**file, "type": "input_file"}
    return part


def _flat(nested: Any) -> Any:
    """Chat puts under the type's name what Responses puts beside it."""
    match nested:
        case {"type": str(kind)} if isinstance(inner := nested.get(kind), dict):
            flat = {"type": kind, **inner}
            if kind == "custom" and "format" in flat:
                flat["format"] = _flat(flat["format"])
            elif kind == "allowed_tools":
                flat["tools"] = list(map(_flat, objects_in(flat.get("tools"))))
            return flat
    return nested


def _tool(tool: JsonObject) -> JsonObject:
    flat: JsonObject = _flat(tool)
    # Left to itself, Responses makes a function strict, and so every optional parameter required.
    return {"strict": False, "parameters": None} | flat if flat.get("type") == "function" else flat


def _kept(items: list[JsonObject]) -> list[JsonObject]:
    """The reasoning that can be sent back. For one with only an id, the provider would look in its store."""
    return [
        {"summary": []} | without(stated(item), "index", "status")
        for item in items
        if item.get("type") == "reasoning" and (item.get("encrypted_content") or item.get("content"))
    ]


def _text(message: JsonObject) -> str:
    return text_of([part for part in objects_in(message.get("content")) if part.get("type") != "refusal"])


def _thought(item: JsonObject) -> str:
    return _PARAGRAPH.join(text_of([part]) for part in objects_in(item.get("summary") or item.get("content")))


def _annotations(parts: list[JsonObject]) -> list[JsonObject]:
    return [
        {"type": "url_citation", "url_citation": without(each, "type")}
        for part in parts
        for each in objects_in(part.get("annotations"))
        if each.get("type") == "url_citation"
    ]


def _call(item: JsonObject) -> JsonObject:
    kind, field = _CALLS[item["type"]]
    return {"id": item.get("call_id"), "type": kind, kind: {"name": item.get("name"), field: item.get(field)}}


def _ending(response: JsonObject, choice: JsonObject) -> JsonObject:
    match response:
        case {"incomplete_details": {"reason": "content_filter"}}:
            reason = "content_filter"
        case {"status": "incomplete"}:
            reason = "length"
        case {"status": "cancelled" | "failed" | "in_progress" | "queued"}:
            raise cut_off()
        case _:
            reason = "stop"
    chunk: JsonObject = {"choices": [choice | {"finish_reason": reason}]}
    if isinstance(usage := response.get("usage"), dict):
        chunk["usage"] = {
            name.replace("input_", "prompt_").replace("output_", "completion_"): value
            for name, value in usage.items()
        }
    return chunk | {"service_tier": response["service_tier"]} if response.get("service_tier") else chunk
