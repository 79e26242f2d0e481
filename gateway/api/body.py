"""Reads a request's JSON body, within the limits."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import stringzilla
from starlette.types import Receive

from gateway.config.settings import MIB, LimitSettings
from gateway.core.errors import BadRequest, TooLarge
from gateway.core.json import JsonObject, nested_deeper

T = TypeVar("T")
Decoder = Callable[[bytes], Any]


class ClientLeft(Exception):
    """There is nobody to answer any more."""


async def read_body(receive: Receive, declared_length: bytes, limits: LimitSettings) -> bytes:
    if declared_length.isdigit() and int(declared_length) > limits.request_size:
        raise too_large(limits)
    pieces, size, more = [], 0, True
    while more:
        try:
            async with asyncio.timeout(limits.client_stall):
                message = await receive()
        except TimeoutError:
            text = f"The request's body stopped arriving for {limits.client_stall:g} s (limits.client_stall)."
            raise BadRequest(text, code="request_timeout", status=408) from None
        if message["type"] == "http.disconnect":
            raise ClientLeft
        pieces.append(message.get("body", b""))
        size += len(pieces[-1])
        if size > limits.request_size:
            raise too_large(limits)
        more = message.get("more_body", False)
    return b"".join(pieces)


async def parse_body(body: bytes, decode: Decoder, limits: LimitSettings) -> JsonObject:
    if len(body) > MIB:
        return await asyncio.to_thread(_parse, body, decode, limits)
    return _parse(body, decode, limits)


def checked(value: Any, shape: type[T]) -> T:
    """`value` as that type, or a 400 that says where it differs."""
    try:
        return msgspec.convert(value, shape, from_attributes=True)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        param = place.rstrip("`") or None
        raise BadRequest(
            f"{param or 'The body'}: {problem[:200]}.", code="invalid_value", param=param
        ) from None


def check_length(messages: object, limits: LimitSettings) -> None:
    if isinstance(messages, list) and len(messages) > limits.request_messages:
        message = (
            f"The conversation has more than {limits.request_messages} messages (limits.request_messages)."
        )
        raise TooLarge(message, code="request_too_large")


def _parse(body: bytes, decode: Decoder, limits: LimitSettings) -> JsonObject:
    # Millions of tiny values take seconds and gigabytes to decode, so they are counted first.
    if len(body) > limits.request_values and stringzilla.count_byteset(body, b",[{") > limits.request_values:
        message = f"The request has more than {limits.request_values} values (limits.request_values)."
        raise TooLarge(message, code="request_too_large")
    try:
        value = decode(body)
        too_deep = nested_deeper(value, limits.request_depth)
    except RecursionError:
        too_deep = True
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequest(f"The body is not valid JSON in UTF-8: {error}.", code="invalid_json") from None
    if too_deep:
        message = f"The request is nested more than {limits.request_depth} deep (limits.request_depth)."
        raise BadRequest(message, code="request_too_deep")
    if not isinstance(value, dict):
        raise BadRequest("The body must be a JSON object.", code="invalid_json")
    return value


def too_large(limits: LimitSettings) -> TooLarge:
    message = f"The request is larger than {limits.request_size} bytes (limits.request_size)."
    return TooLarge(message, code="request_too_large")
