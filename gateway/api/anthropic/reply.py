"""A turn's events as one message, or as the stream that builds it."""

from gateway.api.stream import named_event
from gateway.backends.apis.messages import blocks_of
from gateway.backends.objects import objects_in, stated
from gateway.backends.usage import count
from gateway.core.chat import CallPiece, Choice, ToolCall, text_of
from gateway.core.json import JsonObject, encode
from gateway.core.records import RequestRecord
from gateway.turn.events import (
    PARAGRAPH,
    Asked,
    Block,
    ClientCall,
    Event,
    Finished,
    Part,
    Reasoning,
    Refusal,
    Signature,
    Text,
    parts,
)

_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
_ANTHROPICS_USAGE = ("cache_creation", "inference_geo", "server_tool_use", "service_tier", "speed")


def whole_message(finished: Finished, record: RequestRecord, *, thinking: bool) -> JsonObject:
    """With `thinking`, the reasoning of a backend that does not sign it is shown too."""
    message = finished.reply.choices[0].message
    blocks = blocks_of(message.wire())
    for part in parts(finished, streamed=False):
        if isinstance(part, Reasoning) and thinking and not part.signed:
            blocks.insert(0, {"type": "thinking", "thinking": part.text, "signature": ""})
        elif isinstance(part, Refusal):
            _add_text(blocks, part.text)
        elif isinstance(part, Asked):
            _add_text(blocks, _question(part, after_words=bool(text_of(blocks))))
    return _head(record) | _ending(finished) | {"content": blocks, "usage": _usage(finished.reply.usage)}


class MessageStream:
    """One block is open at a time. The gateway's own calls have none."""

    def __init__(self, record: RequestRecord, *, thinking: bool) -> None:
        self._thinking = thinking
        self._index = -1
        self._open: tuple[str, str] | None = None
        """The block's type, and its id if it is a call."""
        self._spoken = False
        self._unsent: list[bytes] = []
        start: JsonObject = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(None)}
        self._emit("message_start", message=_head(record) | start)

    def render(self, event: Event) -> bytes:
        for part in parts(event, streamed=True):
            self._add(part)
        if isinstance(event, Finished):
            self._finish(event)
        unsent, self._unsent = self._unsent, []
        return b"".join(unsent)

    def _add(self, part: Part) -> None:
        match part:
            case Text() | Refusal():
                self._say(part.text)
            case CallPiece():
                self._write_call(part.id, part.name, part.arguments)
            case Reasoning() if part.signed or self._thinking:
                self._think({"type": "thinking_delta", "thinking": part.text})
            case Signature():
                self._think({"type": "signature_delta", "signature": part.value})
                self._stop()
            case Block():
                self._add_block(part.fields)
            case ClientCall():
                self._write_call(part.call.id, part.call.name, _input(part.call))
            case Asked() if not part.streamed:
                self._say(_question(part, after_words=self._spoken))

    def _say(self, text: str) -> None:
        if self._open != ("text", ""):
            self._start({"type": "text", "text": ""})
            self._spoken = True
        self._continue({"type": "text_delta", "text": text})

    def _think(self, delta: JsonObject) -> None:
        if self._open != ("thinking", ""):
            self._start({"type": "thinking", "thinking": "", "signature": ""})
        self._continue(delta)

    def _write_call(self, call_id: str, name: str, arguments: str) -> None:
        if self._open != ("tool_use", call_id):
            self._start({"type": "tool_use", "id": call_id, "name": name, "input": {}})
        self._continue({"type": "input_json_delta", "partial_json": arguments})

    def _add_block(self, block: JsonObject) -> None:
        if block.get("type") != "text":
            self._start(block)
            self._stop()
        elif self._open == ("text", ""):
            for citation in objects_in(block.get("citations")):
                self._continue({"type": "citations_delta", "citation": citation})
            self._stop()

    def _finish(self, finished: Finished) -> None:
        self._stop()
        ending = _ending(finished)
        beside = stated({"context_management": ending.pop("context_management", None)})
        self._emit("message_delta", delta=ending, usage=_usage(finished.reply.usage), **beside)
        self._emit("message_stop")

    def _start(self, block: JsonObject) -> None:
        self._stop()
        self._index += 1
        self._open = block.get("type", ""), block.get("id", "")
        self._emit("content_block_start", index=self._index, content_block=block)

    def _continue(self, delta: JsonObject) -> None:
        self._unsent.append(
            named_event({"type": "content_block_delta", "index": self._index, "delta": delta})
        )

    def _stop(self) -> None:
        if self._open:
            self._emit("content_block_stop", index=self._index)
            self._open = None

    def _emit(self, kind: str, **fields: object) -> None:
        self._unsent.append(named_event({"type": kind, **fields}))


def _head(record: RequestRecord) -> JsonObject:
    return {
        "id": f"msg_{record.trace.span_id}",
        "type": "message",
        "role": "assistant",
        "model": record.model,
    }


def _add_text(blocks: list[JsonObject], text: str) -> None:
    """A client that reads only the first text then reads all of it."""
    if blocks and blocks[-1].get("type") == "text":
        blocks[-1] = blocks[-1] | {"text": blocks[-1]["text"] + text}
    else:
        blocks.append({"type": "text", "text": text})


def _question(asked: Asked, *, after_words: bool) -> str:
    return PARAGRAPH + asked.question.text if after_words else asked.question.text


def _input(call: ToolCall) -> str:
    """As a whole message has it, which is an object whatever the model wrote."""
    [block] = blocks_of({"tool_calls": [call.wire(extra=False)]})
    return encode(block["input"]).decode()


def _ending(finished: Finished) -> JsonObject:
    choice, asked = finished.reply.choices[0], finished.asked
    ending: JsonObject = {"stop_sequence": None, **choice.extra.get("anthropic", {})}
    ending["stop_reason"] = "refusal" if asked and asked.as_refusal else _stop_reason(choice)
    if asked:
        ending["approvals"] = asked.question.approvals
    if notice := choice.message.extra.get("notice"):
        ending["notice"] = notice
    return ending


def _stop_reason(choice: Choice) -> str:
    """Anthropic's own, unless that was about calls which the client does not get."""
    told: str = choice.extra.get("anthropic", {}).get("stop_reason", "tool_use")
    if told != "tool_use":
        return told
    if choice.message.extra.get("refusal"):
        return "refusal"
    return _STOP_REASONS.get(choice.finish_reason, "tool_use" if choice.message.calls else "end_turn")


def _usage(usage: JsonObject | None) -> JsonObject:
    """Here the input is what was neither read from the cache nor written to it."""
    usage = usage or {}
    details = usage.get("prompt_tokens_details") or {}
    read, written = count(details.get("cached_tokens")), count(details.get("cache_write_tokens"))
    counts: JsonObject = {
        "input_tokens": max(count(usage.get("prompt_tokens")) - read - written, 0),
        "cache_creation_input_tokens": written,
        "cache_read_input_tokens": read,
        "output_tokens": count(usage.get("completion_tokens")),
    }
    if thought := count((usage.get("completion_tokens_details") or {}).get("reasoning_tokens")):
        counts["output_tokens_details"] = {"thinking_tokens": thought}
    return counts | {name: usage[name] for name in _ANTHROPICS_USAGE if name in usage}
