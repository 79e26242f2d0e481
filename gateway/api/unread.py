"""Decodes a long chat request, but leaves `Unread` the messages that need only be passed on.

Making strings of a conversation, and JSON of them again, would be half the cost of the request.
"""

from collections.abc import Iterable
from typing import Any

import stringzilla
from msgspec import Raw, ValidationError
from msgspec.json import Decoder

from gateway.core.chat import Unread
from gateway.core.json import JsonObject, decode, encode
from gateway.turn.exchanges import SIGNS_OF_REASONING, is_bare_text

_LONG = 4096
_SHORT_ITEM = 64
"""For bodies and items below these sizes, one plain `decode` is faster."""
_NEEDLESS_ESCAPES = (b"\\u", b"\\/")
_decode_but_items = Decoder(dict[str, str | int | float | bool | JsonObject | list[Raw] | None]).decode
_decode_unread = Decoder(Unread).decode


def decode_chat(body: bytes) -> Any:
    if len(body) < _LONG or not body.startswith(b"{") or not _is_utf8(body):
        return decode(body)
    if _has_any(_NEEDLESS_ESCAPES, body):
        body = encode(decode(body))
    fields: JsonObject = _decode_but_items(body)
    lists = {name: value for name, value in fields.items() if isinstance(value, list)}
    if sum(map(len, lists.values())) * _SHORT_ITEM > len(body):
        return decode(body)
    for name, items in lists.items():
        fields[name] = _messages(items, body) if name == "messages" else list(map(decode, items))
    return fields


def _messages(items: list[Raw], body: bytes) -> list[Any]:
    messages, reasoning = [], _has_any(SIGNS_OF_REASONING, body)
    for item in items:
        try:
            message = _decode_unread(item)
            if not is_bare_text(message.content) or (reasoning and _has_any(SIGNS_OF_REASONING, bytes(item))):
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


def _has_any(signs: Iterable[bytes], json: bytes) -> bool:
    return any(stringzilla.contains(json, sign) for sign in signs)  # Fifty times as fast as `in`.
