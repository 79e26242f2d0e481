"""What a client asks of a turn, whichever API it came through."""

import re

from msgspec import Struct

from gateway.calls.approvals import Answer
from gateway.core.chat import Native
from gateway.core.json import JsonObject

CLIENTS_KINDS = ("function", "custom")
_ANTHROPICS_FOR_CLIENTS = re.compile(r"(bash|computer|memory|text_editor)_\d{8}")


def is_provider_tool(tool: JsonObject) -> bool:
    """Whether the provider would run it. Anthropic also defines some types that the client runs."""
    kind = tool.get("type", "function")
    return kind not in CLIENTS_KINDS and not _ANTHROPICS_FOR_CLIENTS.fullmatch(str(kind))


class Retry(Struct, frozen=True):
    """What tells one request from another, and whether the client says that it has sent it before."""

    body: bytes = b""
    marked: bool = False
    key: str = ""
    """The client's `Idempotency-Key`."""


class TurnRequest(Struct, kw_only=True):
    model: str
    messages: list[JsonObject]
    """As the client sees the conversation."""
    fields: JsonObject
    """The rest of a Chat Completions body, without `stream` and `stream_options`."""
    native: Native | None = None
    stream: bool = False
    answers: tuple[Answer, ...] = ()
    """Answers that came apart from the messages, as Responses items do."""
    answered: frozenset[int] = frozenset()
    """The positions of the questions that were answered in that way, now or earlier."""
    end_user: str = ""
    """From `end_user_of`."""
    follows: str = ""
    """The note of the turn before, where the API names that turn."""
