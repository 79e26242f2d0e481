"""Joins the rounds of a turn, and the gateway's own notices, into the one reply that the client sees."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from msgspec.structs import replace

from gateway.core.chat import (
    AssistantMessage,
    CallPiece,
    Choice,
    Delta,
    Message,
    Reply,
    RoundRequest,
    ToolCall,
    text_of,
)
from gateway.core.json import JsonObject, parse_json
from gateway.core.sink import Backlog, Sink
from gateway.turn.events import PARAGRAPH


class _StreamedCalls:
    """Lets a round's first calls through as they arrive, so that the client gets all of them in order.

    The first one that cannot go out, and every later one, waits for the end of the round.
    """

    def __init__(self, prompt: list[Message]) -> None:
        self.count = 0
        self._prompt = prompt
        self._ids: set[str] = set()
        self._last: list[CallPiece] = []
        self._stopped = False

    def admits(self, piece: CallPiece) -> bool:
        if piece.position >= self.count:
            self._stopped = self._stopped or not self._may_begin(piece)
            if not self._stopped:
                self._ids.add(piece.id)
                self.count, self._last = self.count + 1, []
        if piece.position != self.count - 1:
            return False
        self._last.append(piece)
        return True

    def _may_begin(self, piece: CallPiece) -> bool:
        if not self.count:
            self._ids = answered_ids(self._prompt)
        return piece.position == self.count and piece.id not in self._ids and self._last_is_whole()

    def _last_is_whole(self) -> bool:
        """A backend may write several calls at once, and only JSON shows where it ends."""
        try:
            arguments = parse_json("".join(piece.arguments for piece in self._last) or "{}")
        except ValueError:
            return False
        return isinstance(arguments, dict)


class ReplyBuilder:
    """With structured output, only the last round's text is the reply, since nothing else would parse."""

    def __init__(self, fields: JsonObject, *, more_rounds: bool) -> None:
        wanted = fields.get("response_format")
        self.structured = isinstance(wanted, dict) and wanted.get("type") != "text"
        self._holds_text = self.structured and more_rounds
        self._held: list[Delta] = []
        self._texts: list[str] = []
        self._notices: list[str] = []
        self._usage: JsonObject | None = None
        self._last: Reply | None = None
        self._gap = False
        self._calls = _StreamedCalls([])

    @property
    def streamed_calls(self) -> int:
        """Once a call of the client's is out, its round is the last."""
        return self._calls.count

    def begin_stream(self, request: RoundRequest, sink: Sink[Delta]) -> Sink[Delta]:
        """Where a round's deltas go, so that as much of them reaches `sink` as the client gets at once."""
        self._held = []
        self._calls = _StreamedCalls(request.messages)
        untouched = not (self._gap or self._holds_text or request.streamed_tools)
        return sink if untouched else partial(self._pass_on, sink)

    def _pass_on(self, sink: Sink[Delta], delta: Delta) -> Backlog:
        """Words wait while it is open whether they are the reply, and where they would cut into a call."""
        if not (self._gap or self._holds_text or delta.calls or self._calls.count):
            return sink(delta)
        chunks = delta.chunks
        deltas = (choice["delta"] for chunk in chunks for choice in chunk["choices"])
        first = next((each for each in deltas if each.get("content")), None)
        if self._gap and first and isinstance(first["content"], str):
            first["content"] = PARAGRAPH + first["content"]
            self._gap = False
        if chunks and (self._calls.count or (self._holds_text and (first or self._held))):
            self._held.append(Delta(chunks))
            chunks = []
        calls = list(filter(self._calls.admits, delta.calls))
        return sink(Delta(chunks, calls)) if chunks or calls else None

    def held_back(self) -> list[Delta]:
        """What had to wait, of the last round."""
        return self._held

    def add_round(self, reply: Reply) -> None:
        self._add_text(text_of(reply.choices[0].message.content))
        self._usage = _sum(self._usage, reply.usage)
        self._last = reply

    def add_notice(self, text: str) -> Delta:
        """Words of the gateway's own, and how a stream brings them. Beside JSON they are a field apart."""
        if self.structured:
            self._notices.append(text)
            fields = {"notice": text}
        else:
            fields = {"content": PARAGRAPH + text if self._texts else text}
            self._add_text(text)
        return Delta([{"choices": [{"index": 0, "delta": fields, "finish_reason": None}]}])

    def build(self, calls: list[ToolCall], finish_reason: str) -> Reply:
        """The last round's reply, with every round's text and usage, and only these calls."""
        last = self._last or gateway_reply(None)
        choice = last.choices[0]
        message = replace(choice.message, calls=calls)
        if self._texts and self._texts != [text_of(message.content)] and not self.structured:
            message.content = PARAGRAPH.join(self._texts)
        if self._notices:
            message.extra = message.extra | {"notice": PARAGRAPH.join(self._notices)}
        choices = [Choice(message, finish_reason, choice.extra), *last.choices[1:]]
        return Reply(choices, self._usage if self._last else last.usage, last.extra)

    def _add_text(self, text: str) -> None:
        if text:
            self._texts.append(text)
        self._gap = bool(self._texts) and not self.structured


def answered_ids(messages: Iterable[Message]) -> set[str]:
    """Of the calls that have a result."""
    return {str(m.get("tool_call_id")) for m in messages if isinstance(m, dict) and m["role"] == "tool"}


def gateway_reply(text: str | None) -> Reply:
    """One that no model gave."""
    usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
    return Reply([Choice(AssistantMessage(text), "stop")], usage)


def as_delta(reply: Reply) -> Delta:
    """A whole reply's text, as a stream would have brought it."""
    choices = [
        {
            **choice.extra,
            "index": index,
            "delta": {**choice.message.extra, "content": choice.message.content},
            "finish_reason": None,
        }
        for index, choice in enumerate(reply.choices)
    ]
    return Delta([{**reply.extra, "choices": choices}])


def _sum(total: Any, more: Any) -> Any:
    if isinstance(total, dict) and isinstance(more, dict):
        return {key: _sum(total.get(key), more.get(key)) for key in total | more}
    if type(total) in (int, float) and type(more) in (int, float):
        return total + more
    return total if more is None else more
