"""A conversation in the shape of Chat Completions, which is the gateway's inner language."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct, field

from gateway.core.json import JsonObject

INSTRUCTIONS = ("system", "developer")


class ToolCall(Struct, omit_defaults=True):
    """One whole call, as a model made it."""

    id: str
    name: str
    arguments: str
    """JSON text; for a custom tool, its free-form input."""
    custom: bool = False
    extra: JsonObject = {}
    """Whatever else the backend attached, such as a signature."""

    def wire(self, *, extra: bool = True) -> JsonObject:
        kind, holder = ("custom", "input") if self.custom else ("function", "arguments")
        call = {"id": self.id, "type": kind, kind: {"name": self.name, holder: self.arguments}}
        return self.extra | call if extra else call


class AssistantMessage(Struct, omit_defaults=True):
    """An assistant message that the gateway got from a backend."""

    content: Any = None
    """Text, None, or the list of parts that a few backends send."""
    calls: list[ToolCall] = []
    extra: JsonObject = {}
    """Every other field of the message: reasoning, thinking blocks, a refusal, audio."""
    origin: str = ""
    """The configured model that said it. Only that one gets the extras back."""
    wanted_back: bool = False
    """Its backend reads its reasoning in later turns, so it is worth keeping even without calls."""

    @property
    def has_state(self) -> bool:
        """Whether the backend attached something that it may want back, and that a client may drop."""
        return any(self.extra.values()) or any(call.extra for call in self.calls)

    def wire(self, *, extra: bool = True) -> JsonObject:
        message = {**(self.extra if extra else {}), "role": "assistant", "content": self.content}
        if self.calls:
            message["content"] = self.content or None
            message["tool_calls"] = [call.wire(extra=extra) for call in self.calls]
        return message


Message = JsonObject | AssistantMessage
"""A client's message is a dict whose `role` is text."""


class Choice(Struct):
    message: AssistantMessage = field(name="said")
    finish_reason: str
    extra: JsonObject = {}
    """The choice's other fields, such as `logprobs`."""


class Reply(Struct):
    """A whole answer, from one round or from a turn. A streamed one is assembled into the same shape."""

    choices: list[Choice]
    """At least one, in the order of their indexes."""
    usage: JsonObject | None = None
    extra: JsonObject = {}
    """Top-level fields other than `id`, `object`, `created`, `model`, `choices` and `usage`."""


class CallPiece(Struct, frozen=True):
    """A further piece of the arguments of a call that is still arriving.

    The pieces of one call join to exactly the `arguments` that it has in the `Reply`.
    """

    choice: int
    position: int
    """Among all the calls of that choice, streamed or not."""
    id: str
    name: str
    arguments: str
    custom: bool = False


class Delta(Struct):
    """The chunks of a stream that arrived together, cut down to what a client may see at once.

    Each has a list `choices`, and each choice an `index`, a `delta` and a null `finish_reason`. Calls, usage
    and `role` are gone, with chunks that had no more. A front end puts its own `id` and `model` on them.
    """

    chunks: list[JsonObject]
    calls: list[CallPiece] = []
    """Only of the tools in the request's `streamed_tools`. With these, `chunks` may be empty."""


class Native(Struct, frozen=True):
    """What a client said in its own API that Chat Completions has no words for.

    It reaches a backend that speaks the same API, and no other.
    """

    api: Literal["messages", "responses"]
    fields: JsonObject = {}
    """Top-level fields of the request, as the client sent them."""
    betas: tuple[str, ...] = ()
    """The values of the header `anthropic-beta`."""


class RoundRequest(Struct):
    """What one round asks of a model."""

    messages: list[Message]
    fields: JsonObject
    """The rest of the body, without `model`, `messages`, `stream` and `stream_options`.

    `tools` may be, or hold, `msgspec.Raw`: JSON that was encoded ahead of time.
    """
    stream: bool
    streamed_tools: frozenset[str] = frozenset()
    """The tools whose calls come in pieces too. A round is not tried again once a piece is out.

    A call that cannot be passed on as the model writes it, such as one without an id, comes only whole.
    """
    native: Native | None = None
    found: Mapping[str, Sequence[str]] | None = None
    """By the id of each search's call, the names that it added to `tools`. None if no search is on offer.

    Some backends can take those tools at that place in the conversation, which keeps the prompt's cache.
    """


def fields_of(message: Message) -> JsonObject:
    return message if isinstance(message, dict) else message.wire()


def text_of(content: object) -> str:
    """The text in a message's `content`, whether that is a string, parts or nothing."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        return ""
    texts = (part.get("text") or part.get("refusal") for part in content if isinstance(part, dict))
    return "".join(text for text in texts if isinstance(text, str))
