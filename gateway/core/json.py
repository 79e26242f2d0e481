"""JSON values, and the questions that several packages ask about them."""

import gc
import hashlib
from collections.abc import Callable
from operator import countOf
from typing import Any

import msgspec

JsonObject = dict[str, Any]

encode = msgspec.json.encode
decode = msgspec.json.decode
_held_by = gc.get_referents
"""Of decoded values, all that they hold directly. It is ten times as fast as a loop in Python."""

_ARRAYS = list, tuple

DEEPEST = 128
"""What nests deeper might be read, and then overflow the stack where it is masked or written."""


class TooDeep(ValueError):
    def __str__(self) -> str:
        return "it is nested too deep"


def as_text(value: object) -> str:
    """A string as it is; anything else as JSON."""
    return value if isinstance(value, str) else encode(value).decode()


def digest(value: object) -> str:
    """A fingerprint that ignores the order of keys."""
    return hashlib.sha256(encode(value, order="sorted")).hexdigest()[:32]


def parse_json(json: bytes | str, deepest: int = DEEPEST, decode: Callable[[Any], Any] = decode) -> Any:
    """JSON from outside. Raises `ValueError`, which is a `TooDeep` if it is only that."""
    try:
        value = decode(json)
    except RecursionError:
        raise TooDeep from None
    if len(json) > 2 * deepest and nested_deeper(value, deepest):
        raise TooDeep
    return value


def nested_deeper(value: object, limit: int) -> bool:
    """Whether more than `limit` arrays and objects lie one inside another."""
    level = [value]
    for _ in range(limit):
        if not (level := _held_by(*level)):
            return False
    return any(isinstance(each, dict | list) for each in level)


def count_objects(value: object) -> int:
    count, level = 0, [value]
    while level:
        count, level = count + countOf(map(type, level), dict), _held_by(*level)
    return count


def leaves(value: object) -> list[object]:
    """All in a value that is neither an array nor an object, at any depth and in order."""
    found, pending = [], [value]
    while pending:
        if isinstance(item := pending.pop(), dict):
            pending += reversed(item.values())
        elif isinstance(item, _ARRAYS):
            pending += reversed(item)
        else:
            found.append(item)
    return found
