"""`/v1/chat/completions`: a turn, rendered as one completion or as a stream of chunks."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from gateway.api.endpoint import begin_turn, make_turn
from gateway.api.http import Http, check_length, checked
from gateway.api.stream import EventStream
from gateway.core.chat import CallPiece, Choice, Delta, ToolCall, text_of
from gateway.core.errors import GatewayError
from gateway.core.json import JsonObject, encode
from gateway.core.records import RequestRecord
from gateway.runtime.context import RequestContext
from gateway.turn.conversation import end_user_of
from gateway.turn.events import PARAGRAPH, Event, Finished
from gateway.turn.request import TurnRequest
from gateway.turn.services import Services


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Message(Struct, gc=False):
    role: str


class _Body(Struct):
    """The fields that the gateway reads. All others pass through unchecked."""

    model: str
    messages: Annotated[list[_Message], Meta(min_length=1)]
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    tools: list[dict[str, Any]] | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None


async def create_completion(
    services: Services, context: RequestContext, http: Http
) -> JsonObject | EventStream:
    idempotency = await begin_turn(services, context, http)
    fields = await http.json()
    check_length(fields.get("messages"), context.settings.limits)
    body = checked(fields, _Body)
    messages = fields.pop("messages")
    for name in "model", "stream", "stream_options":
        fields.pop(name, None)
    request = TurnRequest(
        model=body.model,
        messages=messages,
        fields=fields,
        stream=bool(body.stream),
        end_user=end_user_of(fields),
    )
    turn = make_turn(services, context, http, request, idempotency)
    if not request.stream:
        return completion(await turn.run(), context.record)
    usage = bool(body.stream_options and body.stream_options.include_usage)
    return EventStream(turn.run, _Chunks(context.record, usage=usage).render, _failure)


def completion(finished: Finished, record: RequestRecord) -> JsonObject:
    reply = finished.reply
    choices = [
        {
            **choice.extra,
            "index": index,
            "message": choice.message.wire(),
            "finish_reason": choice.finish_reason,
        }
        for index, choice in enumerate(reply.choices)
    ]
    if question := _question(finished):
        message = choices[0]["message"]
        if "content" in question:
            question["content"] = text_of(message["content"]) + question["content"]
        message |= question
    body = {**reply.extra, **_head("chat.completion", record), "choices": choices}
    if reply.usage is not None:
        body["usage"] = reply.usage
    return body


class _Chunks:
    def __init__(self, record: RequestRecord, *, usage: bool) -> None:
        self._head = _head("chat.completion.chunk", record)
        self._usage = usage
        self._opened: set[int] = set()
        self._calls_begun = 0

    def render(self, event: Event) -> bytes:
        if isinstance(event, Delta):
            if event.calls:
                event.chunks += map(self._call_chunk, event.calls)
            return self._encode(event.chunks)
        return (
            self._encode(self._closing(event)) + b"data: [DONE]\n\n" if isinstance(event, Finished) else b""
        )

    def _call_chunk(self, piece: CallPiece) -> JsonObject:
        if piece.position == self._calls_begun:
            self._calls_begun += 1
            call = ToolCall(piece.id, piece.name, piece.arguments, piece.custom).wire()
        else:
            call = _more(piece.arguments, custom=piece.custom)
        call["index"] = piece.position
        return _chunk(0, {"tool_calls": [call]})

    def _closing(self, finished: Finished) -> list[JsonObject]:
        reply = finished.reply
        chunks = [_chunk(0, question)] if (question := _question(finished)) else []
        for index, choice in enumerate(reply.choices):
            unsent = _unsent_calls(choice, finished.streamed_calls)
            chunks += [_chunk(index, {"tool_calls": [call]}) for call in unsent]
            chunks.append(reply.extra | _chunk(index, {}, choice.finish_reason))
        if self._usage and reply.usage is not None:
            chunks.append({"choices": [], "usage": reply.usage})
        return chunks

    def _encode(self, chunks: list[JsonObject]) -> bytes:
        events = []
        for chunk in chunks:
            chunk |= self._head
            for choice in chunk["choices"]:
                if choice["index"] not in self._opened:
                    self._opened.add(choice["index"])
                    choice["delta"]["role"] = "assistant"
            events.append(b"data: %b\n\n" % encode(chunk))
        return b"".join(events)


def _head(kind: str, record: RequestRecord) -> JsonObject:
    return {
        "id": f"chatcmpl-{record.trace.span_id}",
        "object": kind,
        "created": int(record.started),
        "model": record.model,
    }


def _question(finished: Finished) -> JsonObject | None:
    """What a question adds to the message."""
    if not (asked := finished.asked):
        return None
    question = asked.question
    if asked.streamed:
        return {"approvals": question.approvals}
    if asked.as_refusal:
        return {"refusal": question.text, "approvals": question.approvals}
    gap = PARAGRAPH if text_of(finished.reply.choices[0].message.content) else ""
    return {"content": gap + question.text, "approvals": question.approvals}


def _unsent_calls(choice: Choice, streamed: int) -> Iterator[JsonObject]:
    """Of a call that has come in pieces, only what its backend attached is left."""
    for index, call in enumerate(choice.message.calls):
        if index >= streamed:
            yield call.wire() | {"index": index}
        elif call.extra:
            yield call.extra | _more("", custom=call.custom) | {"index": index}


def _more(arguments: str, *, custom: bool) -> JsonObject:
    return {"custom": {"input": arguments}} if custom else {"function": {"arguments": arguments}}


def _chunk(index: int, delta: JsonObject, finish_reason: str | None = None) -> JsonObject:
    return {"choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}]}


def _failure(error: GatewayError) -> bytes:
    return b"data: %b\n\n" % encode(error.body())
