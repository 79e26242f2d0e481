"""Reads a call's arguments, refusing JSON that two parsers could read differently."""

import json
import math
import re
from typing import Any

from gateway.config.settings import LimitSettings
from gateway.core.errors import InvalidArguments
from gateway.core.json import JsonObject, TooDeep, parse_json

INTEGERS = range(-(2**63), 2**63)
_FORBIDDEN = re.compile("[\0\ud800-\udfff]")


def read_arguments(text: str, limits: LimitSettings) -> JsonObject:
    """Raises `InvalidArguments`. No text at all means no arguments."""
    if len(text.encode(errors="replace")) > limits.arguments_size:
        raise InvalidArguments(
            f"The arguments are over {limits.arguments_size} bytes (limits.arguments_size)."
        )
    try:
        value = parse_json(text.strip(" \t\r\n") or "{}", limits.arguments_depth, _DECODER.decode)
    except TooDeep:
        message = f"The arguments nest over {limits.arguments_depth} deep (limits.arguments_depth)."
        raise InvalidArguments(message) from None
    except ValueError as error:
        raise InvalidArguments(f"The arguments are not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidArguments("The arguments must be a JSON object.")
    if ("\\u" in text or not text.isascii()) and _has_forbidden_text(value):
        raise InvalidArguments("The arguments hold a NUL character or half of a surrogate pair.")
    return value


def quoted(name: str) -> str:
    """A name that a model made up, made short and harmless enough for a message."""
    return json.dumps(name[:64])


def _has_forbidden_text(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_has_forbidden_text, (*value, *value.values())))
    if isinstance(value, list):
        return any(map(_has_forbidden_text, value))
    return isinstance(value, str) and _FORBIDDEN.search(value) is not None


def _object(pairs: list[tuple[str, Any]]) -> JsonObject:
    members: JsonObject = {}
    for key, value in pairs:
        if key in members:
            raise InvalidArguments(f"The arguments have the key {quoted(key)} twice.")
        members[key] = value
    return members


def _integer(digits: str) -> int:
    if len(digits) > 20 or (value := int(digits)) not in INTEGERS:
        raise InvalidArguments("The arguments hold an integer that does not fit in 64 bits.")
    return value


def _finite(digits: str) -> float:
    if not math.isfinite(value := float(digits)):
        raise InvalidArguments("The arguments hold a number that is not finite.")
    return value


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_int=_integer, parse_float=_finite, parse_constant=_finite
)
