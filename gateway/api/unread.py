"""Decodes a long chat request, but leaves `Unread` the messages that need only be passed on.

Making strings of a conversation, and JSON of them again, would be half the cost of the request.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import stringzilla
from msgspec import Raw, ValidationError
from msgspec.json import Decoder

from gateway.core.chat import Unread
from gateway.core.json import JsonObject, decode, encode
from gateway.turn.exchanges import SIGNS_OF_REASONING, is_bare_text

_LONG = 4096
_SHORT_MESSAGE = 64
"""For bodies and messages below these sizes, one plain `decode` is faster."""
_NEEDLESS_ESCAPES = (b"\\u", b"\\/")
_Scalar = str | int | float | bool | None
_with_texts = Decoder(dict[str, _Scalar | JsonObject | list[_Scalar | Unread]]).decode
_with_raw_items = Decoder(dict[str, _Scalar | JsonObject | list[Raw]]).decode
_as_text = Decoder(Unread).decode


def decode_chat(body: bytes) -> Any:
    if len(body) < _LONG or not body.startswith(b"{") or not _is_utf8(body):
        return decode(body)
    if _has_any(_NEEDLESS_ESCAPES, body):
        body = encode(decode(body))
    fields = _outline(body)
    for name, value in fields.items():
        if isinstance(value, list):
            fields[name] = _read_where_needed(value, body) if name == "messages" else decode(encode(value))
    return fields


def _outline(body: bytes) -> JsonObject:
    """With every message `Unread` that has its shape. One pass will do unless there are tools or calls."""
    with suppress(ValidationError):
        return _with_texts(body)
    fields: JsonObject = _with_raw_items(body)
    if not isinstance(items := fields.get("messages"), list) or len(items) * _SHORT_MESSAGE > len(body):
        return decode(body, type=JsonObject)
    return fields | {"messages": list(map(_message, items))}


def _message(item: Raw) -> Any:
    try:
        return _as_text(item)
    except ValidationError:
        return decode(item)


def _read_where_needed(messages: list[Any], body: bytes) -> list[Any]:
    if b"<" in body and _has_any(SIGNS_OF_REASONING, body):
        messages = [
            each.wire()
            if type(each) is Unread and _has_any(SIGNS_OF_REASONING, bytes(each.content))
            else each
            for each in messages
        ]
    return [
        each.wire() if type(each) is Unread and not is_bare_text(each.content) else each for each in messages
    ]


def _is_utf8(body: bytes) -> bool:
    try:  # The search is beside the point. Its check is three times as fast as `bytes.decode`.
        return body.isascii() or stringzilla.utf8_uncased_search(body, "{", validate=True) == 0
    except ValueError:
        return False


def _has_any(signs: Iterable[bytes], json: bytes) -> bool:
    return any(stringzilla.contains(json, sign) for sign in signs)  # Fifty times as fast as `in`.
