"""Turns a call's arguments into a request. They fill values, and never change its host, route or shape."""

import re
from collections.abc import Iterator
from typing import Any, Literal
from urllib.parse import quote, unquote, urlencode

import httpx2
from msgspec import Struct

from gateway.config.sources import PLACEHOLDER
from gateway.core.errors import InvalidArguments
from gateway.core.json import JsonObject, as_text, encode
from gateway.core.units import KIB
from gateway.tools.arguments import quoted
from gateway.tools.http.headers import header_value

FORM = "application/x-www-form-urlencoded"
SAFE_METHODS = ("GET", "HEAD")
_LONGEST_URL = 16 * KIB
_DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|"}

Place = Literal["path", "query", "header", "field", "body"]


class Slot(Struct, frozen=True):
    """Where one argument goes. A `field` is a member of the body; `style` and `explode` are OpenAPI's."""

    name: str
    place: Place
    style: str = "form"
    explode: bool = True


class Endpoint(Struct, frozen=True):
    method: str
    url: str
    """With `{name}` for each slot in the path."""
    slots: tuple[Slot, ...]
    media_type: str = "application/json"
    needs_body: bool = False

    def refine(self, arguments: JsonObject) -> JsonObject:
        """Finds what cannot be sent before anyone is asked to approve it."""
        self.address(arguments)
        self.content(arguments)
        return arguments

    def address(self, arguments: JsonObject) -> str:
        path, _, fixed = self.url.partition("?")
        path = PLACEHOLDER.sub(lambda hole: _segment(hole[1], arguments.get(hole[1])), path)
        fixed = PLACEHOLDER.sub(lambda hole: quote(_joined(arguments.get(hole[1], "")), safe=""), fixed)
        query = "&".join(filter(None, (fixed, self._form(self._filled("query", arguments)))))
        url = f"{path}?{query}" if query else path
        if len(url) > _LONGEST_URL:
            raise InvalidArguments(f"The arguments make a URL of more than {_LONGEST_URL} characters.")
        return url

    def content(self, arguments: JsonObject) -> tuple[dict[bytes, bytes], bytes | None]:
        """The headers and the body."""
        headers = {}
        for slot, value in self._filled("header", arguments):
            try:
                if value is not None:
                    headers[slot.name.lower().encode()] = header_value(_joined(value))
            except ValueError as error:
                raise InvalidArguments(f"{quoted(slot.name)}: {error}.") from None
        body = self._body(arguments)
        if body is not None:
            headers[b"content-type"] = self.media_type.encode()
        return headers, body

    def request(self, arguments: JsonObject, configured: dict[bytes, bytes]) -> httpx2.Request:
        headers, body = self.content(arguments)
        return httpx2.Request(
            self.method, self.address(arguments), headers=headers | configured, content=body
        )

    def _body(self, arguments: JsonObject) -> bytes | None:
        for _, value in self._filled("body", arguments):
            return as_text(value).encode() if self.media_type.startswith("text/") else encode(value)
        fields = self._filled("field", arguments)
        if not (fields or self.needs_body):
            return None
        if self.media_type == FORM:
            return self._form(fields).encode()
        return encode({slot.name: value for slot, value in fields})

    def _filled(self, place: Place, arguments: JsonObject) -> list[tuple[Slot, Any]]:
        return [
            (slot, arguments[slot.name])
            for slot in self.slots
            if slot.place == place and slot.name in arguments
        ]

    def _form(self, filled: list[tuple[Slot, Any]]) -> str:
        pairs = [pair for slot, value in filled if value is not None for pair in self._pairs(slot, value)]
        return urlencode(pairs, quote_via=quote, safe=",")

    def _pairs(self, slot: Slot, value: object) -> Iterator[tuple[str, str]]:
        if slot.style == "json":
            yield slot.name, encode(value).decode()
        elif isinstance(value, list) and slot.explode:
            yield from ((slot.name, as_text(item)) for item in value)
        elif isinstance(value, dict) and slot.style == "deepObject":
            yield from ((f"{slot.name}[{key}]", as_text(item)) for key, item in value.items())
        elif isinstance(value, dict) and slot.explode:
            taken = {_plain(other.name) for other in self.slots if other is not slot}
            for key, item in value.items():
                if _plain(key) in taken:  # It would stand in for an argument that was bound or judged.
                    raise InvalidArguments(f"{quoted(slot.name)} cannot have the key {quoted(key)}.")
                yield key, as_text(item)
        else:
            yield slot.name, _joined(value, _DELIMITERS.get(slot.style, ","))


def _plain(name: str) -> str:
    return re.sub(r"\[.*|[\W_]", "", name).casefold()


def _joined(value: object, delimiter: str = ",") -> str:
    if isinstance(value, dict):
        value = [part for pair in value.items() for part in pair]
    return delimiter.join(map(as_text, value)) if isinstance(value, list) else as_text(value)


def _segment(name: str, value: object) -> str:
    """Many servers decode a path before they route it, so an encoded slash would reach another operation."""
    text = "" if value is None else _joined(value)
    decoded = unquote(text)
    if decoded.strip() in ("", ".", "..") or "/" in decoded or "\\" in decoded:
        raise InvalidArguments(
            f'{quoted(name)} is part of a URL\'s path, so it cannot be empty, "." or "..", or hold a slash.'
        )
    return quote(text, safe=",")
