"""Turns what a backend sends, whole or in chunks, into a `Reply` whose types the turn can trust."""

import time
from collections.abc import Mapping
from typing import Any

from gateway.backends.calls import Calls
from gateway.backends.failure import cut_off, unreadable
from gateway.backends.objects import without
from gateway.backends.pieces import Pieces, collect, join, join_fields
from gateway.backends.reports import reported
from gateway.backends.usage import read_usage
from gateway.core.chat import AssistantMessage, CallPiece, Choice, Delta, Reply
from gateway.core.json import JsonObject, TooDeep, parse_json

_FINISH_REASONS = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "model_context_window_exceeded": "length",
    "content_filter": "content_filter",
    "sensitive": "content_filter",
}
_FAILED = frozenset({"error", "abort", "insufficient_system_resource", "network_error"})
_MOST_CHOICES = 1024
_CONTENT = (str, type(None), list)
_OF_EVERY_CHOICE = ("index", "delta", "finish_reason")
_OF_EVERY_CHUNK = ("choices", "created", "id", "model", "object")


def read_object(text: str) -> JsonObject:
    """One reply or chunk. An error in its place is raised."""
    try:
        document = parse_json(text)
    except ValueError as error:
        raise unreadable(str(error) if isinstance(error, TooDeep) else "it is not JSON") from None
    if type(document) is not dict:
        raise unreadable("it is not a JSON object")
    if "error" in document and not document["error"]:
        del document["error"]
    if "error" in document or document.get("object") == "error":
        raise reported(document)
    return document


class _Choice:
    __slots__ = ("calls", "fields", "finish_reason", "logprobs", "message")

    def __init__(self, calls: Calls) -> None:
        self.message: Pieces = {}
        self.calls = calls
        self.logprobs: list[Any] = []
        self.fields: JsonObject = {}
        self.finish_reason = ""

    def add(self, choice: JsonObject, whole: bool, pieces: list[CallPiece]) -> bool:
        """Cuts a choice down to what a client may see at once, and returns whether anything is left."""
        delta = choice.get("message" if whole else "delta")
        if type(delta) is not dict:
            if whole or delta is not None:
                raise unreadable("a choice has no message")
            delta = {}
        if reason := choice.get("finish_reason"):
            self.finish_reason = str(reason).lower()
            if self.finish_reason in _FAILED:
                raise reported(choice.get("error") or f"it finished with {self.finish_reason}")
        choice["delta"], choice["finish_reason"] = delta, None
        if "role" in delta:
            del delta["role"]
        if "tool_calls" in delta and (fragments := delta.pop("tool_calls")):
            pieces += self.calls.add(fragments, whole)
        if type(content := delta.get("content")) not in _CONTENT:
            raise unreadable("content is neither text nor parts")
        collect(self.message, delta)
        if len(choice) > len(_OF_EVERY_CHOICE):
            choice.pop("message", None)
            self.fields |= choice
            if logprobs := choice.get("logprobs"):
                self.logprobs.append(logprobs)
        return bool(content or any(delta.values()) or any(without(choice, *_OF_EVERY_CHOICE).values()))

    def whole(self, origin: str) -> Choice:
        message = join_fields(self.message)
        calls = self.calls.whole()
        usual = (
            "tool_calls" if calls else "function_call" if self.finish_reason == "function_call" else "stop"
        )
        extra = without(self.fields, *_OF_EVERY_CHOICE)
        if self.logprobs:
            extra["logprobs"] = join("logprobs", self.logprobs)
        assistant = AssistantMessage(message.pop("content", None), calls, message, origin)
        return Choice(assistant, _FINISH_REASONS.get(self.finish_reason, usual), extra)


class Assembler:
    """One reply in the making. A whole reply is read as a stream of one chunk."""

    __slots__ = (
        "_choices",
        "_fields",
        "_origin",
        "_pieces",
        "_streamed",
        "done",
        "first_shown",
        "passed_on",
        "usage",
    )

    def __init__(self, origin: str, streamed: Mapping[str, str] | None = None) -> None:
        self._origin = origin
        self._streamed = streamed or {}
        self._pieces: list[CallPiece] = []
        self._choices: dict[int, _Choice] = {}
        self._fields: JsonObject = {}
        self.usage: JsonObject | None = None
        self.passed_on: set[str] = set()
        """The ids of the calls of which a piece has gone out."""
        self.first_shown: float | None = None
        """When the first delta went out."""
        self.done = False
        """Whether the backend has said that nothing follows."""

    def add(self, chunk: JsonObject, *, whole: bool = False) -> JsonObject | None:
        """Takes a chunk over, and returns what a client may see of it at once, if anything."""
        if "usage" in chunk and (usage := chunk.pop("usage")):
            self.usage = read_usage(usage) or self.usage
        choices = chunk.get("choices") or []
        if type(choices) is not list:
            raise unreadable("choices is not a list")
        self._fields |= chunk
        visible: list[JsonObject] = []
        chunk["choices"] = visible
        for position, choice in enumerate(choices):
            if type(choice) is not dict:
                raise unreadable("a choice is not an object")
            index = choice.get("index")
            if whole or type(index) is not int or index not in self._choices:
                index = choice["index"] = self._open(index, position)
            if self._choices[index].add(choice, whole, self._pieces):
                visible.append(choice)
        if whole:
            self.done = True
        return chunk if visible else None

    def _open(self, index: object, position: int) -> int:
        """The index of a choice that may be new. Its position stands in for one that is unsound, or taken."""
        if type(index) is not int or not 0 <= index < _MOST_CHOICES or index in self._choices:
            index = position
        if index not in self._choices:
            self._choices[index] = _Choice(Calls(index, self._streamed))
        return index

    def delta(self, chunks: list[JsonObject]) -> Delta | None:
        """These visible chunks, with the pieces of calls that have come since the last delta."""
        if not (chunks or self._pieces):
            return None
        self.first_shown = self.first_shown or time.time()
        if not self._pieces:
            return Delta(chunks)
        pieces, self._pieces = self._pieces, []
        self.passed_on.update(piece.id for piece in pieces)
        return Delta(chunks, pieces)

    @property
    def finished(self) -> bool:
        """Whether the stream may end here. Without this, `{"order_id":4` could pass for a whole call."""
        return self.done or (bool(self._choices) and all(c.finish_reason for c in self._choices.values()))

    def choices(self) -> list[Choice]:
        """What has come so far."""
        return [self._choices[index].whole(self._origin) for index in sorted(self._choices)]

    def reply(self) -> Reply:
        if not self.finished:
            raise cut_off()
        if not self._choices:
            raise unreadable("it has no choices")
        return Reply(self.choices(), self.usage, without(self._fields, *_OF_EVERY_CHUNK))
