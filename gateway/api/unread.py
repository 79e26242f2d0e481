"""Decodes a long chat request, but leaves `Unread` the messages that need only be passed on.

Making strings of a conversation, and JSON of them again, would be half the cost of the request.
"""

from collections.abc import Iterable
from typing import Any

import stringzilla
from msgspec import Raw, ValidationError
from msgspec.json import Decoder

from gateway.core.chat import Unread
from gateway.core.json import JsonObject, decode
from gateway.turn.exchanges import MUST_BE_READ, is_bare_text

_LONG = 4096
_SHORT_ITEM = 64
"""For bodies and items below these sizes, one plain `decode` is faster."""
_decode_but_items = Decoder(dict[str, str | int | float | bool | JsonObject | list[Raw] | None]).decode
_decode_unread = Decoder(Unread).decode


def decode_chat(body: bytes) -> Any:
    if len(body) < _LONG or not body.startswith(b"{") or not _is_utf8(body):
        return decode(body)
    fields: JsonObject = _decode_but_items(body)
    if sum(len(value) for value in fields.values() if isinstance(value, list)) > len(body) / _SHORT_ITEM:
        return decode(body)
    signs = _found(MUST_BE_READ, body)
    for name, value in fields.items():
        if isinstance(value, list):
            fields[name] = _messages(value, signs) if name == "messages" else list(map(decode, value))
    return fields


def _messages(items: list[Raw], signs: list[bytes]) -> list[Any]:
    messages = []
    for item in items:
        try:
            message = _decode_unread(item)
            if not is_bare_text(message.content) or (signs and _found(signs, bytes(item))):
                message = decode(item)
        except ValidationError:
            message = decode(item)
        messages.append(message)
    return messages


def _is_utf8(body: bytes) -> bool:
    try:  # The search is beside the point. Its check is three times as fast as `bytes.decode`.
        return body.isascii() or stringzilla.utf8_uncased_search(body, "{", validate=True) == 0
    except ValueError:
        return False


def _found(signs: Iterable[bytes], json: bytes) -> list[bytes]:
    return [sign for sign in signs if stringzilla.contains(json, sign)]  # Fifty times as fast as `in`.
