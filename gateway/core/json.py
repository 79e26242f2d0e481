"""JSON values, and the questions that several packages ask about them."""

import gc
import hashlib
from typing import Any

import msgspec

JsonObject = dict[str, Any]

encode = msgspec.json.encode
decode = msgspec.json.decode


def as_text(value: object) -> str:
    """A string as it is; anything else as JSON."""
    return value if isinstance(value, str) else encode(value).decode()


def encodable(text: str) -> str:
    """`text` with a question mark for each lone surrogate, which UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


def digest(value: object) -> str:
    """A fingerprint that ignores the order of keys."""
    return hashlib.sha256(encode(value, order="sorted")).hexdigest()[:32]


def nested_deeper(value: object, limit: int) -> bool:
    """Whether more than `limit` arrays and objects lie one inside another."""
    level = [value]
    for _ in range(limit):
        if not (level := gc.get_referents(*level)):  # All that they hold, without a loop in Python.
            return False
    return any(isinstance(each, dict | list) for each in level)
