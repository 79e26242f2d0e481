"""Reads the operations of an OpenAPI 3 document."""

import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from gateway.config.sources import HEADER_NAME, PLACEHOLDER
from gateway.config.values import Globs
from gateway.core.json import JsonObject
from gateway.tools.http.components import Components
from gateway.tools.http.endpoint import FORM, SAFE_METHODS, Endpoint, Slot
from gateway.tools.schema import BadSchema

log = logging.getLogger(__name__)

_METHODS = ("get", "head", "post", "put", "patch", "delete")
_MEDIA_TYPES = tuple(
    map(re.compile, (r"application/json\b", r"application/[\w.-]+\+json\b", FORM, "text/plain"))
)
_NEVER_FROM_A_MODEL = re.compile(
    r"accept|accept-encoding|authorization|baggage|connection|content-.*|cookie|expect|forwarded|host"
    r"|idempotency-key|proxy-.*|te|traceparent|tracestate|trailer|transfer-encoding|upgrade|x-forwarded-.*"
    r"|x-(?:http-)?method(?:-override)?"
)


class Described(NamedTuple):
    name: str
    description: str
    parameters: JsonObject
    endpoint: Endpoint


class Document:
    """Raises `ValueError` for anything that is not an OpenAPI 3 document."""

    def __init__(self, data: Any, configured_headers: set[str]) -> None:
        if not isinstance(data, dict) or not str(data.get("openapi")).startswith("3."):
            raise ValueError("it is not an OpenAPI 3 document; one in Swagger 2 must be converted first")
        if not isinstance(data.get("paths"), dict):
            raise ValueError("it has no paths")
        self._data = data
        self._components = Components(data)
        self._configured_headers = {_header_key(name) for name in configured_headers}

    def server(self) -> str:
        """The first server's URL, which may be relative."""
        try:
            server = self._data["servers"][0]
            return PLACEHOLDER.sub(lambda hole: str(server["variables"][hole[1]]["default"]), server["url"])
        except (LookupError, TypeError):
            return "/"

    def operations(self, base_url: str, chosen: Globs) -> Iterator[Described]:
        """One that cannot be made into a tool is logged and left out, and the rest still work."""
        for path, item in self._data["paths"].items():
            if not path.startswith("/"):
                continue
            for method in _METHODS:
                try:
                    item = self._components.follow(item)
                    if method in item and (name := _name(method, path, item[method])) in chosen:
                        yield self._describe(name, method.upper(), base_url.rstrip("/") + path, item)
                except (BadSchema, AttributeError, LookupError, TypeError) as error:
                    why = error if isinstance(error, BadSchema) else f"it is malformed ({error!r})"
                    log.warning("The operation %s %r is left out: %s", method.upper(), path, why)

    def _describe(self, name: str, method: str, url: str, item: JsonObject) -> Described:
        operation, inputs = item[method.lower()], _Inputs()
        listed = map(self._components.follow, [*item.get("parameters", ()), *operation.get("parameters", ())])
        for parameter in {(each["in"], each["name"]): each for each in listed}.values():
            self._add_parameter(parameter, inputs)
        for hole in PLACEHOLDER.findall(url):
            inputs.add(Slot(hole, "path"), {"type": "string"}, required=True)
        body = {} if method in SAFE_METHODS else self._components.follow(operation.get("requestBody", {}))
        media_type = self._add_body(body, inputs, partial=method == "PATCH")
        texts = (str(operation.get(key) or "").strip() for key in ("summary", "description"))
        parameters = {"type": "object", "properties": inputs.properties, "required": list(inputs.required)}
        return Described(
            name,
            "\n\n".join(dict.fromkeys(filter(None, texts))),
            parameters | {"$defs": self._components.definitions},
            Endpoint(
                method, url.partition("#")[0], tuple(inputs.slots), media_type, bool(body.get("required"))
            ),
        )

    def _add_parameter(self, parameter: JsonObject, inputs: "_Inputs") -> None:
        name, place = parameter["name"], parameter["in"]
        if place not in ("path", "query", "header") or (place == "header" and not self._is_free_header(name)):
            return
        style = "json" if "content" in parameter else parameter.get("style", "form")
        if style in ("label", "matrix"):
            raise BadSchema(f"its parameter {name!r} has the style {style}")
        holder = next(iter(parameter["content"].values())) if "content" in parameter else parameter
        schema = self._components.schema(holder.get("schema", {}))
        if "description" in parameter:
            schema = schema | {"description": parameter["description"]}
        slot = Slot(name, place, style, parameter.get("explode", style == "form"))
        inputs.add(slot, schema, required=place == "path" or bool(parameter.get("required")))

    def _is_free_header(self, name: str) -> bool:
        key = _header_key(name)
        taken = key in self._configured_headers or _NEVER_FROM_A_MODEL.fullmatch(key)
        return not taken and HEADER_NAME.fullmatch(name) is not None

    def _add_body(self, body: JsonObject, inputs: "_Inputs", *, partial: bool) -> str:
        """An object's members become arguments of their own, where `bind` and rules reach them."""
        content, required = body.get("content", {}), bool(body.get("required"))
        offered = next((kind for known in _MEDIA_TYPES for kind in content if known.match(kind)), None)
        if offered is None:
            if required and content:
                raise BadSchema(f"its body is {', '.join(content)}, and not JSON, a form or text")
            return "application/json"
        media_type = FORM if offered.startswith(FORM) else offered
        schema = self._components.schema(content[offered].get("schema", {}))
        members, needed = self._components.members(schema, set())
        if not members and media_type != FORM:
            inputs.add(Slot("body", "body"), schema, required=required)
        for name, member in members.items():
            if partial or not required:  # A default that was sent would overwrite what is stored.
                member = self._components.without_default(member)
            encoding = content[offered].get("encoding", {}).get(name, {})
            slot = Slot(name, "field", encoding.get("style", "form"), encoding.get("explode", True))
            inputs.add(slot, member, required=required and name in needed)
        return media_type


class _Inputs:
    """A name that occurs in two places, such as the path and the body, is one argument that fills both."""

    def __init__(self) -> None:
        self.properties: JsonObject = {}
        self.required: dict[str, None] = {}
        self.slots: list[Slot] = []

    def add(self, slot: Slot, schema: JsonObject, *, required: bool) -> None:
        self.slots.append(slot)
        self.properties.setdefault(slot.name, schema)
        if required:
            self.required[slot.name] = None


def _name(method: str, path: str, operation: JsonObject) -> str:
    return str(operation.get("operationId") or "_".join([method, *re.findall(r"[A-Za-z0-9]+", path)]))


def _header_key(name: str) -> str:
    return name.lower().replace("_", "-")  # CGI and its heirs do not tell the two apart.
