"""Turns a call's arguments into a request. They fill values, and never change its host, route or shape."""

import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any, Literal
from urllib.parse import quote, unquote

import httpx2
from msgspec import Struct, field

from gateway.config.sources import PLACEHOLDER
from gateway.core.errors import InvalidArguments
from gateway.core.json import JsonObject, as_text, encode
from gateway.core.transport import SAFE_METHODS, header_value
from gateway.core.units import KIB
from gateway.tools.arguments import quoted

JSON = "application/json"
FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"
_USUAL_HEADERS = {b"accept": b"application/json, */*;q=0.8", b"user-agent": b"tool-gateway"}
_LONGEST_URL = 16 * KIB
_DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|", "tabDelimited": "\t"}

Place = Literal["path", "query", "header", "field", "body"]


class Slot(Struct, frozen=True):
    """Where one argument goes. A `field` is a member of the body; `style` and `explode` are OpenAPI's."""

    name: str
    place: Place
    style: str = "form"
    explode: bool = True
    alias: str = ""
    """The argument's name, if another argument has this slot's."""
    objects_as_json: bool = False
    multi_segment: bool = False

    @property
    def argument(self) -> str:
        return self.alias or self.name


class Endpoint(Struct, frozen=True):
    method: str
    url: str
    """With `{name}` for each slot in the path."""
    slots: tuple[Slot, ...]
    media_type: str = JSON
    needs_body: bool = False
    fixed_headers: dict[str, str] = field(default_factory=dict)
    other_routes: tuple[str, ...] = ()
    """Patterns of the service's other URLs, which a value of several segments must not make."""

    @property
    def target(self) -> JsonObject:
        """Its part of a tool's fingerprint, which held calls keep in the store."""
        slots = [
            {"name": s.name, "place": s.place, "style": s.style, "explode": s.explode} for s in self.slots
        ]
        where = {"method": self.method, "url": self.url}
        return where | {"slots": slots, "media_type": self.media_type, "needs_body": self.needs_body}

    @property
    def sent_as_text(self) -> frozenset[str]:
        """The arguments that go anywhere but into a JSON body."""
        places = ("path", "query", "header", *(["field"] if self.media_type in (FORM, MULTIPART) else []))
        return frozenset(slot.argument for slot in self.slots if slot.place in places)

    def refine(self, arguments: JsonObject) -> JsonObject:
        """Finds what cannot be sent before anyone is asked to approve it."""
        self.address(arguments)
        self._headers(arguments)
        self._body(arguments)
        return arguments

    def request(self, arguments: JsonObject, configured: dict[bytes, bytes]) -> httpx2.Request:
        headers = _USUAL_HEADERS | self._headers(arguments)
        media_type, body = self._body(arguments) or ("", None)
        if body is not None:
            headers[b"content-type"] = media_type.encode()
        return httpx2.Request(
            self.method, self.address(arguments), headers=headers | configured, content=body
        )

    def address(self, arguments: JsonObject) -> str:
        template, _, fixed = self.url.partition("?")
        fixed = PLACEHOLDER.sub(
            lambda hole: quote(",".join(_items(arguments.get(hole[1], ""))), safe=""), fixed
        )
        query = "&".join(filter(None, (fixed, self._form(self._filled("query", arguments)))))
        url = self._path(template, arguments) + (f"?{query}" if query else "")
        if len(url) > _LONGEST_URL:
            raise InvalidArguments(f"The arguments make a URL of more than {_LONGEST_URL} characters.")
        return url

    def _path(self, template: str, arguments: JsonObject) -> str:
        def fill(hole: re.Match[str]) -> str:
            slot = next(slot for slot in self.slots if (slot.place, slot.name) == ("path", hole[1]))
            value = arguments.get(slot.argument)
            is_root = slot.multi_segment and value == "" and hole.end() == len(template)
            return "" if is_root and self.method in SAFE_METHODS else _path_value(slot, value)

        path = PLACEHOLDER.sub(fill, template)
        moved = path.rstrip("/").count("/") != template.rstrip("/").count("/")
        if moved and any(re.fullmatch(route, unquote(path).rstrip("/")) for route in self.other_routes):
            raise InvalidArguments("The arguments make the path of another operation of this service.")
        return path

    def _headers(self, arguments: JsonObject) -> dict[bytes, bytes]:
        headers = {name.encode(): value.encode() for name, value in self.fixed_headers.items()}
        for slot, value in self._filled("header", arguments):
            if value is None:
                continue
            items = _simple_items(slot, value)
            text = _delimited(slot, items, ",") if isinstance(value, list | dict) else items[0]
            try:
                headers[slot.name.lower().encode()] = header_value(text)
            except ValueError as error:
                raise InvalidArguments(f"{quoted(slot.argument)}: {error}.") from None
        return headers

    def _body(self, arguments: JsonObject) -> tuple[str, bytes] | None:
        """The media type and the content."""
        fields = self._filled("field", arguments)
        for slot, value in self._filled("body", arguments):
            if self.media_type not in (FORM, MULTIPART):
                is_text = self.media_type.startswith("text/")
                return self.media_type, as_text(value).encode() if is_text else encode(value)
            if not isinstance(value, dict):
                raise InvalidArguments(f"{quoted(slot.argument)} is sent as a form, so it must be an object.")
            fields = [
                (Slot(key, "field", slot.style, objects_as_json=True), item) for key, item in value.items()
            ]
        if not (fields or self.needs_body):
            return None
        if self.media_type == FORM:
            return FORM, self._form(fields).encode()
        if self.media_type == MULTIPART:
            parts = [(key, (None, ",".join(items))) for key, items in self._all_pairs(fields)]
            request = httpx2.Request(self.method, "/", files=parts)
            return (request.headers["content-type"], request.read()) if parts else None
        return self.media_type, encode({slot.name: value for slot, value in fields})

    def _filled(self, place: Place, arguments: JsonObject) -> list[tuple[Slot, Any]]:
        slots = (slot for slot in self.slots if slot.place == place and slot.argument in arguments)
        return [(slot, arguments[slot.argument]) for slot in slots]

    def _form(self, filled: list[tuple[Slot, Any]]) -> str:
        return "&".join(f"{quote(key, safe=',')}={_escaped(items)}" for key, items in self._all_pairs(filled))

    def _all_pairs(self, filled: list[tuple[Slot, Any]]) -> Iterator[tuple[str, list[str]]]:
        return (pair for slot, value in filled if value is not None for pair in self._pairs(slot, value))

    def _pairs(self, slot: Slot, value: object) -> Iterator[tuple[str, list[str]]]:
        """Each key of a query or a form, with the items that commas are to separate."""
        if slot.style == "json":
            yield slot.name, [encode(value).decode()]
        elif slot.style == "deepObject":
            yield from ((key, [text]) for key, text in _bracketed(slot, slot.name, value))
        elif not isinstance(value, list | dict):
            yield slot.name, _text(value).split(",")  # The value is the model's to delimit.
        elif isinstance(value, dict) and slot.objects_as_json:
            yield slot.name, [as_text(value)]
        elif not slot.explode:
            items, delimiter = _items(value), _DELIMITERS.get(slot.style)
            yield slot.name, [_delimited(slot, items, delimiter)] if delimiter else items
        elif isinstance(value, list):
            yield from ((slot.name, [item]) for item in _items(value))
        else:
            taken = {_plain(other.name) for other in self.slots if other is not slot}
            for key, item in value.items():
                if _plain(key) in taken:  # It would stand in for an argument that was bound or judged.
                    raise InvalidArguments(f"{quoted(slot.argument)} cannot have the key {quoted(key)}.")
                if item is not None:
                    yield key, [_text(item)]


def other_routes(url: str, slots: Iterable[Slot], urls: Iterable[str]) -> tuple[str, ...]:
    """Patterns for those of `urls` that a value of several segments, or of none, could turn `url` into."""
    several = {f"{{{slot.name}}}" for slot in slots if slot.multi_segment}
    own = _segments(url)
    first = next((index for index, segment in enumerate(own) if any(h in segment for h in several)), None)
    if first is None:
        return ()
    start = _segments(PLACEHOLDER.sub("{}", url))[:first]
    patterns = []
    for other in (_segments(PLACEHOLDER.sub("{}", each)) for each in urls):
        if other[:first] == start and (len(other) > len(own) or len(other) == first):
            holes = (".+" if index == first else "[^/]+" for index in range(len(other)))
            parts = (
                hole.join(map(re.escape, part.split("{}"))) for hole, part in zip(holes, other, strict=True)
            )
            patterns.append("/".join(parts))
    return tuple(patterns)


def _segments(url: str) -> list[str]:
    return url.partition("?")[0].rstrip("/").split("/")


def _text(value: object) -> str:
    """A number is written without an exponent, which few services read."""
    return format(Decimal(repr(value)), "f") if isinstance(value, float) else as_text(value)


def _items(value: object) -> list[str]:
    if isinstance(value, Mapping):
        return [_text(part) for pair in value.items() for part in pair]
    return [_text(item) for item in value] if isinstance(value, list) else [_text(value)]


def _simple_items(slot: Slot, value: object) -> list[str]:
    """The items of a value in a path or a header."""
    if slot.style == "json":
        return [encode(value).decode()]
    if isinstance(value, dict) and slot.explode and slot.style != "form":
        return [f"{key}={_text(item)}" for key, item in value.items()]
    return _items(value)


def _escaped(items: list[str]) -> str:
    return ",".join(quote(item, safe="") for item in items)


def _delimited(slot: Slot, items: list[str], delimiter: str) -> str:
    """For a delimiter that cannot be escaped."""
    if slot.style != "json" and any(delimiter in item for item in items):
        raise InvalidArguments(f"No item of {quoted(slot.argument)} can hold {quoted(delimiter)}.")
    return delimiter.join(items)


def _bracketed(slot: Slot, key: str, value: object) -> Iterator[tuple[str, str]]:
    """As in `items[0][price]`."""
    if isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not re.fullmatch(r"[^][]+", str(step)):
                raise InvalidArguments(f"No key in {quoted(slot.argument)} can be empty or hold a bracket.")
            yield from _bracketed(slot, f"{key}[{step}]", item)
    elif value is not None:
        yield key, _text(value)


def _plain(name: str) -> str:
    """What is left of a key for the most lenient server, which takes `User.Id[0]` for `user_id`."""
    return re.sub(r"\[.*|[\W_]", "", name).casefold()


def _path_value(slot: Slot, value: object) -> str:
    """Many servers decode a path before they route it, so an encoded slash counts as a slash."""
    items = [] if value is None else _simple_items(slot, value)
    safe = "/" if slot.multi_segment else ""
    if isinstance(value, dict) and slot.explode:
        safe += "="
    elif not isinstance(value, list | dict):
        safe += ","
    items = [quote(item, safe=safe) for item in items]
    text = ",".join(items)
    if slot.style == "label":
        text = "." + (".".join(items) if slot.explode else text)
    elif slot.style == "matrix":
        name = "" if slot.explode and isinstance(value, dict) else f"{slot.name}="
        text = "".join(f";{name}{item}" for item in (items if slot.explode else [text]))
    segments = unquote(unquote(text)).split("/")
    odd = any(segment.partition(";")[0].strip() in (".", "..") or not segment.strip() for segment in segments)
    if odd or "\\" in "".join(segments) or (len(segments) > 1 and not slot.multi_segment):
        rule = "no part of it between slashes can" if slot.multi_segment else "it cannot hold a slash, or"
        raise InvalidArguments(
            f'{quoted(slot.argument)} is part of a URL\'s path, so {rule} be empty, "." or "..".'
        )
    return text
