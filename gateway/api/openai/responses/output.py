"""Builds a response, and the events that announce its items as they grow, from a turn's events.

A whole response is a stream that nobody listens to.
"""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from secrets import token_hex

import msgspec
from msgspec import Struct

from gateway.api.openai.responses.options import Options
from gateway.api.openai.responses.tools import SEARCH, SERVER_LABEL, Tools
from gateway.backends.usage import count
from gateway.calls.record import kept, secrets_of
from gateway.core.chat import CallPiece, ToolCall
from gateway.core.errors import GatewayError
from gateway.core.json import JsonObject, as_text, parse_json
from gateway.core.records import Outcome
from gateway.runtime.context import RequestContext
from gateway.turn.events import (
    PARAGRAPH,
    Asked,
    CallEnded,
    ClientCall,
    End,
    Event,
    Reasoning,
    Refusal,
    Text,
    parts,
)

Emit = Callable[[str, JsonObject], None]
"""Takes an event's type, and its fields, which it may change."""


class Kind(Struct, frozen=True):
    """A kind of text: the type of its part, which also names its events, and the field that holds it."""

    part: str
    field: str


TEXT = Kind("output_text", "text")
REFUSAL = Kind("refusal", "refusal")
REASONING = Kind("reasoning_text", "text")
FUNCTION_CALL = Kind("function_call_arguments", "arguments")
CUSTOM_CALL = Kind("custom_tool_call_input", "input")
SEARCH_CALL = Kind("", "arguments")


class _Open(Struct):
    """An item whose last part, or whose arguments, are still being written."""

    item: JsonObject
    kind: Kind
    place: JsonObject
    """The fields by which an event names that part."""
    pieces: list[str] = []
    logprobs: list[JsonObject] = []


class Output:
    def __init__(self, name: str, tools: Tools, emit: Emit) -> None:
        self.items: list[JsonObject] = []
        self._name = name
        self._tools = tools
        self._emit = emit
        self._message: _Open | None = None
        self._reasoning: _Open | None = None
        self._call: _Open | None = None

    @property
    def speaking(self) -> bool:
        return self._message is not None and self._message.kind is TEXT

    def think(self, text: str) -> None:
        if self._reasoning is None:
            self._reasoning = self._open("rs", {"type": "reasoning", "summary": []}, REASONING)
        self._reasoning.pieces.append(text)
        self._emit("response.reasoning_text.delta", {**self._reasoning.place, "delta": text})

    def say(self, kind: Kind, text: str, logprobs: list[JsonObject] | None = None) -> JsonObject:
        """Add to the message, and return it."""
        if self._reasoning:
            self._close(self._reasoning, "completed")
            self._reasoning = None
        message = self._message
        if message is None:
            message = self._message = self._open("msg", {"type": "message", "role": "assistant"}, kind)
        elif message.kind is not kind:
            self._end_part(message)
            self._begin_part(message, kind)
        message.pieces.append(text)
        event = {**message.place, "delta": text}
        if kind is TEXT:
            event["logprobs"] = logprobs or []
            message.logprobs += event["logprobs"]
        self._emit(f"response.{kind.part}.delta", event)
        return message.item

    def pause(self, status: str = "completed") -> None:
        """End the items that are being written. Later text goes into new ones."""
        for writing in filter(None, (self._message, self._reasoning)):
            self._close(writing, status)
        self._message = self._reasoning = None
        self._close_call(status)

    def write_call(self, call: CallPiece | ToolCall) -> None:
        """Begin a call of the client's, or add to the one that is being written."""
        if self._call is None or self._call.item["call_id"] != call.id:
            self.pause()
            self._call = self._open_call(call)
        writing = self._call
        writing.pieces.append(call.arguments)
        if writing.kind is not SEARCH_CALL:
            self._emit(f"response.{writing.kind.part}.delta", {**writing.place, "delta": call.arguments})

    def gateway_call(self, item_id: str, name: str, arguments: object, ending: JsonObject) -> None:
        item = _of_gateway("mcp_call", item_id, name, arguments)
        place = self._add(item | {"arguments": "", "status": "in_progress"})
        self._emit("response.mcp_call.in_progress", {**place})
        self._emit("response.mcp_call_arguments.delta", {**place, "delta": item["arguments"]})
        self._emit("response.mcp_call_arguments.done", {**place, "arguments": item["arguments"]})
        self._emit(f"response.mcp_call.{ending['status']}", {**place})
        self._done(place, item | ending)

    def approval_request(self, approval: JsonObject) -> None:
        item = _of_gateway("mcp_approval_request", approval["id"], approval["tool"], approval["arguments"])
        self._done(self._add(item), item)

    def _next_id(self, prefix: str) -> str:
        return f"{prefix}_{self._name}_{len(self.items)}"

    def _add(self, item: JsonObject) -> JsonObject:
        index = len(self.items)
        self.items.append(item)
        self._emit("response.output_item.added", {"output_index": index, "item": item})
        return {"item_id": item["id"], "output_index": index}

    def _done(self, place: JsonObject, item: JsonObject) -> None:
        self.items[place["output_index"]] = item
        self._emit("response.output_item.done", {"output_index": place["output_index"], "item": item})

    def _open(self, prefix: str, fields: JsonObject, kind: Kind) -> _Open:
        self._close_call("completed")
        item = {"id": self._next_id(prefix), **fields, "status": "in_progress", "content": []}
        writing = _Open(item, kind, self._add(item))
        self._begin_part(writing, kind)
        return writing

    def _close(self, writing: _Open, status: str) -> None:
        self._end_part(writing)
        writing.item["status"] = status
        self._done(writing.place, writing.item)

    def _open_call(self, call: CallPiece | ToolCall) -> _Open:
        item: JsonObject = {"call_id": call.id, "status": "in_progress"}
        if call.name == SEARCH and self._tools.searches:
            prefix, kind = "tsc", SEARCH_CALL
            item.update(type="tool_search_call", execution="client", arguments={})
        elif call.custom:
            prefix, kind = "ctc", CUSTOM_CALL
            item.update(self._tools.place_of(call.name), type="custom_tool_call", input="")
        else:
            prefix, kind = "fc", FUNCTION_CALL
            item.update(self._tools.place_of(call.name), type="function_call", arguments="")
        item["id"] = self._next_id(prefix)
        return _Open(item, kind, self._add(item))

    def _close_call(self, status: str) -> None:
        writing, self._call = self._call, None
        if writing is None:
            return
        kind, item = writing.kind, writing.item
        item[kind.field], item["status"] = "".join(writing.pieces), status
        if kind is SEARCH_CALL:
            with suppress(ValueError):  # The client then tells the model what is wrong with the text.
                item["arguments"] = parse_json(item["arguments"])
        else:
            self._emit(f"response.{kind.part}.done", {**writing.place, kind.field: item[kind.field]})
        self._done(writing.place, item)

    def _begin_part(self, writing: _Open, kind: Kind) -> None:
        writing.kind, writing.pieces, writing.logprobs = kind, [], []
        writing.place["content_index"] = len(writing.item["content"])
        self._emit("response.content_part.added", {**writing.place, "part": _part(writing)})

    def _end_part(self, writing: _Open) -> None:
        kind, part = writing.kind, _part(writing)
        writing.item["content"].append(part)
        event = {**writing.place, kind.field: part[kind.field]}
        if kind is TEXT:
            event["logprobs"] = writing.logprobs
        self._emit(f"response.{kind.part}.done", event)
        self._emit("response.content_part.done", {**writing.place, "part": part})


def _part(writing: _Open) -> JsonObject:
    part: JsonObject = {"type": writing.kind.part, writing.kind.field: "".join(writing.pieces)}
    if writing.kind is TEXT:
        part["annotations"], part["logprobs"] = [], writing.logprobs
    return part


def _of_gateway(kind: str, item_id: str, name: str, arguments: object) -> JsonObject:
    text = as_text(arguments)
    return {"id": item_id, "type": kind, "server_label": SERVER_LABEL, "name": name, "arguments": text}


_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class Builder:
    """`shown` has the ids of the gateway's calls that earlier responses of the conversation have listed."""

    def __init__(
        self,
        context: RequestContext,
        options: Options,
        tools: Tools,
        shown: Collection[str | None],
        emit: Emit,
    ) -> None:
        name = token_hex(16)
        self._snapshot = context.snapshot
        self._options = options
        self._takes_approval_items = tools.takes_approval_items
        self._shown = shown
        self._output = Output(name, tools, emit)
        self._parted = False
        """The break before the next round's words has been said already."""
        self.response: JsonObject = {
            "id": f"resp_{name}",
            "object": "response",
            "created_at": int(context.record.started),
            "completed_at": None,
            "model": options.body.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output.items,
            "usage": None,
            **options.echo(),
        }

    def add(self, event: Event) -> None:
        for part in parts(event, streamed=self._options.body.stream):
            match part:
                case Text():
                    text = part.text.removeprefix(PARAGRAPH) if self._parted else part.text
                    self._output.say(TEXT, text, _logprobs(part.logprobs) if part.logprobs else None)
                    self._parted = False
                case Reasoning():
                    self._output.think(part.text)
                case Refusal():
                    self._output.say(REFUSAL, part.text)
                case CallEnded():
                    self._add_call(part)
                case Asked():
                    self._ask(part)
                case CallPiece():
                    self._output.write_call(part)
                case ClientCall():
                    self._output.write_call(part.call)
                case End():
                    self._finish(part)

    def fail(self, error: GatewayError) -> None:
        self._output.pause("incomplete")
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        self.response.update(status="failed", error={"code": code, "message": error.message})

    def _add_call(self, event: CallEnded) -> None:
        """A call is shown as the ledger keeps it: masked, and cut if it is long."""
        call, mask = event.call, self._snapshot.policy.mask
        if (item_id := f"mcp_{call.id}") in self._shown:
            return
        secrets = secrets_of(call, mask)
        limit = self._snapshot.settings.limits.result_kept
        result = (call.result and call.result.kept) or kept(event.result, mask, secrets, limit)
        ending: JsonObject = {"approval_request_id": call.approval.id if call.approval else None}
        if call.outcome in (Outcome.OK, Outcome.DUPLICATE):
            ending.update(status="completed", output=result, error=None)
        else:
            error = {"type": "mcp_tool_execution_error", "content": result}
            ending.update(status="failed", output=None, error=error)
        if self._output.speaking:  # The SDKs' `output_text` joins the messages with nothing between them.
            self._output.say(TEXT, PARAGRAPH)
            self._parted = True
        self._output.pause()
        self._output.gateway_call(item_id, call.tool, mask.value(call.arguments, secrets), ending)

    def _ask(self, asked: Asked) -> None:
        """Say what has to be said in words. What the user can answer goes as items, where it may."""
        question, output = asked.question, self._output
        as_items = question.asked if self._takes_approval_items else ()
        self.response["approvals"] = question.approvals
        if not asked.streamed and (text := question.notice if as_items else question.text):
            gap = PARAGRAPH if output.speaking and not asked.as_refusal else ""
            output.say(REFUSAL if asked.as_refusal else TEXT, gap + text)["approvals"] = question.approvals
        output.pause()
        for approval in question.approvals:
            if approval["id"] in as_items:
                output.approval_request(approval)

    def _finish(self, end: End) -> None:
        if all(item["type"] in ("reasoning", "mcp_call") for item in self._output.items):
            self._output.say(TEXT, "")  # Otherwise nothing would mark this turn in the client's history.
        reason = _INCOMPLETE.get(end.choice.finish_reason)
        status = "incomplete" if reason else "completed"
        self._output.pause(status)
        details = {"reason": reason} if reason else None
        self.response.update(status=status, incomplete_details=details, usage=usage_of(end.usage))
        if not reason:
            self.response["completed_at"] = int(time.time())
        if notice := end.choice.message.extra.get("notice"):
            self.response["notice"] = notice


class _Token(Struct):
    token: str
    logprob: float
    bytes: list[int] | None = None
    top_logprobs: "list[_Token] | None" = None

    def wire(self) -> JsonObject:
        return {"token": self.token, "logprob": self.logprob, "bytes": self.bytes or []}


class _Logprobs(Struct):
    content: list[_Token]


def _logprobs(logprobs: object) -> list[JsonObject]:
    """Empty for a backend that has a shape of its own for them."""
    try:
        tokens = msgspec.convert(logprobs, _Logprobs).content
    except msgspec.ValidationError:
        return []
    return [
        each.wire() | {"top_logprobs": [top.wire() for top in each.top_logprobs or ()]} for each in tokens
    ]


def usage_of(usage: JsonObject | None) -> JsonObject | None:
    if usage is None:
        return None
    read, written = usage.get("prompt_tokens_details") or {}, usage.get("completion_tokens_details") or {}
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": {
            "cached_tokens": count(read.get("cached_tokens")),
            "cache_write_tokens": count(read.get("cache_write_tokens")),
        },
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": count(written.get("reasoning_tokens"))},
        "total_tokens": usage["total_tokens"],
    }
