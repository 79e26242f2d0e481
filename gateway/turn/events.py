"""What a turn tells its front end. Every API, whole or streamed, is a rendering of these.

Chat Completions is the inner language, so it passes an `Event` on with the fields that only a backend knows.
Every other API renders the typed `parts` of each event.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from gateway.backends.objects import objects_in, without
from gateway.calls.question import Question
from gateway.calls.round import RoundCall
from gateway.core.chat import CallPiece, Choice, Delta, Reply, ToolCall, text_of
from gateway.core.json import JsonObject

PARAGRAPH = "\n\n"


class CallEnded(Struct, frozen=True):
    """One of the gateway's own calls has its final outcome."""

    call: RoundCall
    result: str


class Asked(Struct, frozen=True):
    """The turn ends with a question."""

    question: Question
    as_refusal: bool = False
    """The client expects something other than prose."""
    streamed: bool = False
    """Its text has gone out already, before a wait."""


class Finished(Struct):
    """The last event. In a stream, all of the reply's text has come as deltas, and its first calls."""

    reply: Reply
    asked: Asked | None = None
    streamed_calls: int = 0
    """How many of the reply's calls have come in pieces, one call after the other."""
    note: str = ""
    steps: tuple[str, ...] = ()
    turn: str = ""
    """The ids under which the turn's note, its hidden rounds and its reply for a retry are stored."""


Event = Delta | CallEnded | Finished


class Text(Struct, frozen=True):
    text: str
    logprobs: Any = None


class Reasoning(Struct, frozen=True):
    text: str
    signed: bool = False
    """Its backend wants it back, and a `Signature` ends it."""


class Signature(Struct, frozen=True):
    value: str


class Block(Struct, frozen=True):
    """A whole block that only Anthropic's API has words for, or the end of a text with its citations."""

    fields: JsonObject


class Refusal(Struct, frozen=True):
    text: str


class ClientCall(Struct, frozen=True):
    """One that has not come in pieces."""

    call: ToolCall


class End(Struct, frozen=True):
    choice: Choice
    usage: JsonObject | None


Part = Text | Reasoning | Signature | Block | Refusal | CallPiece | ClientCall | CallEnded | Asked | End

_SAID = ("thinking", "redacted_thinking", "tool_use")
"""The entries of `content_blocks` that only mark the place of what another field has."""


def parts(event: Event, *, streamed: bool) -> list[Part]:
    """What an event says, of the first choice. In a turn that is not streamed, the words come at its end."""
    said: list[Part] = []
    if isinstance(event, Delta):
        for chunk in event.chunks:
            if not (choice := chunk["choices"][0])["index"]:
                said += _words(choice["delta"], choice.get("logprobs"))
        said += event.calls
    elif isinstance(event, CallEnded):
        said.append(event)
    else:
        first = event.reply.choices[0]
        if not streamed:
            said += _words(first.message.wire(), first.extra.get("logprobs"))
        if event.asked:
            said.append(event.asked)
        said += map(ClientCall, first.message.calls[event.streamed_calls :])
        said.append(End(first, event.reply.usage))
    return said


def _words(fields: JsonObject, logprobs: Any) -> list[Part]:
    said: list[Part] = []
    if blocks := fields.get("thinking_blocks"):
        said += _thinking(objects_in(blocks))
    elif (given := fields.get("reasoning_content") or fields.get("reasoning")) and (text := text_of(given)):
        said.append(Reasoning(text))
    if text := text_of(fields.get("content")):
        said.append(Text(text, logprobs))
    if (given := fields.get("refusal")) and (text := text_of(given)):
        said.append(Refusal(text))
    if blocks := fields.get("content_blocks"):
        said += [
            Block(without(each, "index")) for each in objects_in(blocks) if each.get("type") not in _SAID
        ]
    return said


def _thinking(blocks: list[JsonObject]) -> Iterator[Part]:
    for block in blocks:
        if block.get("type") == "redacted_thinking":
            yield Block(without(block, "index"))
        if thought := text_of(block.get("thinking")):
            yield Reasoning(thought, signed=True)
        if signature := text_of(block.get("signature")):
            yield Signature(signature)
