"""Reads each operation of a document as a tool's name, description, parameters and endpoint."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from gateway.config.sources import HEADER_NAME, PLACEHOLDER, SourceSettings
from gateway.config.values import Globs
from gateway.core.json import JsonObject
from gateway.core.transport import SAFE_METHODS
from gateway.tools.http.endpoint import FORM, JSON, MULTIPART, Endpoint, Slot, other_routes
from gateway.tools.openapi import swagger
from gateway.tools.openapi.document import Document
from gateway.tools.openapi.schemas import Schemas
from gateway.tools.schema import MALFORMED, BadSchema

_METHODS = ("get", "head", "post", "put", "patch", "delete")
_JSON_PATCH = "application/json-patch+json"
_MEDIA_TYPES = (
    r"application/json\b",
    r"application/strategic-merge-patch\+json",  # Kubernetes's other patches replace whole lists.
    r"application/[\w.-]+\+json\b",
    FORM,
    "text/plain",
    r"(\*|application)/\*",
    MULTIPART,
    r"text/(?!xml)",
)
"""The kinds of body that can be sent, the best first."""
_NEVER_FROM_A_MODEL = re.compile(
    r"accept|accept-encoding|authorization|baggage|connection|content-.*|cookie|expect|forwarded|host"
    r"|idempotency-key|proxy-.*|te|traceparent|tracestate|trailer|transfer-encoding|upgrade|x-forwarded-.*"
    r"|x-(?:http-)?method(?:-override)?"
)
_GREEDY_PLACEHOLDER = re.compile(r"\{\+([^{}]+)\}|\{([^{}]+)\+\}")
_SLACK_TIMESTAMP = {"type": "string", "pattern": r"^[0-9]+(\.[0-9]+)?$"}


class Described(NamedTuple):
    name: str
    description: str
    parameters: JsonObject
    endpoint: Endpoint


@dataclass(frozen=True)
class _Input:
    slot: Slot
    schema: JsonObject
    required: bool
    required_in_body: bool = False
    """Whether a body must have it, although the body as a whole may be left out."""


class Operations:
    """`base_url` says where the operations go that have a given server, and raises `BadSchema` if nowhere."""

    def __init__(
        self, document: Document, source: SourceSettings, base_url: Callable[[str, str], str]
    ) -> None:
        self.names: list[str] = []
        """Of all the operations that `read` has met, chosen or not."""
        self.left_out: dict[str, str] = {}
        """Why, by method and path."""
        self._document = document
        self._source = source
        self._base_url = base_url
        self._schemas = Schemas(document)
        root = document.root
        self._server = _first_url(swagger.servers(root) if document.is_swagger else root.get("servers"))
        self._configured_headers = {_header_key(name) for name in source.headers}
        # Slack's document calls the id of a message a number, and lists the credential as a parameter.
        self._is_slack = self._server.startswith("https://slack.com/")
        self._has_credential = bool(source.oauth) or "authorization" in self._configured_headers

    def read(self, chosen: Globs) -> list[Described]:
        """One that cannot be made into a whole tool is left out, and the rest still work."""
        described = []
        for path, item in self._document.root["paths"].items():
            if not path.startswith("/"):
                continue
            with self._leaving_out(path):
                item = self._document.follow(item)
                for method in filter(item.keys().__contains__, _METHODS):
                    with self._leaving_out(f"{method.upper()} {path}"):
                        operation = self._document.follow(item[method])
                        self.names.append(name := _name(method, path, operation))
                        if name in chosen:
                            described.append(self._describe(name, method.upper(), path, item, operation))
        return described

    @contextmanager
    def _leaving_out(self, what: str) -> Iterator[None]:
        try:
            yield
        except BadSchema as error:
            self.left_out[what] = str(error)
        except MALFORMED as error:
            self.left_out[what] = f"it is malformed ({error!r})"

    def _describe(
        self, name: str, method: str, path: str, item: JsonObject, operation: JsonObject
    ) -> Described:
        listed, body = self._parameters_and_body(item, operation)
        greedy = {first or second for first, second in _GREEDY_PLACEHOLDER.findall(path)}
        several = {*greedy, *self._source.multi_segment}
        path = _GREEDY_PLACEHOLDER.sub(r"{\1\2}", path).partition("#")[0]
        inputs = [self._parameter(each, several) for each in listed if self._is_for_the_model(each)]
        for hole in PLACEHOLDER.findall(path):
            inputs.append(_Input(Slot(hole, "path", multi_segment=hole in several), {"type": "string"}, True))
        media_type, fields = self._body(body, method)
        needs_body = bool(body.get("required"))
        if method in SAFE_METHODS and not fields:
            media_type, needs_body = JSON, False
        slots, parameters = _arguments([*inputs, *fields], set(self._source.bind))
        parameters["$defs"] = self._schemas.definitions
        self._schemas.require_whole(parameters)

        server = _first_url(operation.get("servers") or item.get("servers")) or self._server
        base_url = self._base_url(self._server, server).rstrip("/")
        paths = self._document.root["paths"]
        routes = (
            base_url + other
            for other in paths
            if other.startswith("/") and {method.lower(), "$ref"} & {*paths[other]}
        )
        others = other_routes(base_url + path, slots, routes)
        endpoint = Endpoint(
            method, base_url + path, slots, media_type, needs_body, self._fixed_headers(listed), others
        )
        texts = (self._document.follow(operation.get(key)) for key in ("summary", "description"))
        description = "\n\n".join(dict.fromkeys(filter(None, (str(text or "").strip() for text in texts))))
        return Described(name, description, parameters, endpoint)

    def _parameters_and_body(
        self, item: JsonObject, operation: JsonObject
    ) -> tuple[list[JsonObject], JsonObject]:
        both = map(self._document.follow, [*item.get("parameters", ()), *operation.get("parameters", ())])
        listed = list({(each["in"], each["name"]): each for each in both}.values())
        if self._is_slack:
            listed = [each | _SLACK_TIMESTAMP if each.get("type") == "number" else each for each in listed]
            listed = [each for each in listed if each["name"] != "token" or not self._has_credential]
        if not self._document.is_swagger:
            return listed, self._document.follow(operation.get("requestBody", {}))
        consumes = operation.get("consumes") or self._document.root.get("consumes") or []
        return swagger.parameters_and_body(listed, consumes)

    def _is_for_the_model(self, parameter: JsonObject) -> bool:
        if parameter["in"] not in ("path", "query", "header", "cookie"):
            raise BadSchema(
                f"its parameter {parameter['name']!r} is in {parameter['in']!r}, which is no known place"
            )
        if parameter["in"] != "header":
            return bool(parameter["in"] != "cookie")
        key = _header_key(parameter["name"])
        taken = key in self._configured_headers or _NEVER_FROM_A_MODEL.fullmatch(key)
        return not taken and HEADER_NAME.fullmatch(parameter["name"]) is not None

    def _fixed_headers(self, parameters: list[JsonObject]) -> dict[str, str]:
        """The values that the document gives for these two, by which some services choose their version."""
        headers = {}
        for each in parameters:
            name = each["name"].lower()
            if each["in"] == "header" and (
                name == "accept" or (name == "content-type" and each.get("required"))
            ):
                schema = self._document.follow(each.get("schema", {}))
                values = map(str, (schema.get("default"), *schema.get("enum", ())))
                if value := next((value for value in values if "json" in value and value.isprintable()), ""):
                    headers[name] = value.strip()
        return headers

    def _parameter(self, parameter: JsonObject, several: set[str]) -> _Input:
        name, place = parameter["name"], parameter["in"]
        style = "json" if "content" in parameter else parameter.get("style", "form")
        holder = next(iter(parameter["content"].values())) if "content" in parameter else parameter
        schema = self._schemas.convert(holder.get("schema", {}))
        if "description" in parameter:
            schema = schema | {"description": self._document.follow(parameter["description"])}
        if schema.get("default") == "" and not parameter.get("allowEmptyValue"):  # It means "left out".
            schema = self._schemas.without_default(schema)
        is_object = self._schemas.opened(schema).get("type") == "object"
        if place != "query" and style == "form" and is_object and parameter.get("explode"):
            style = "simple"
        marked = bool(parameter.get("x-multi-segment") or parameter.get("allowReserved"))
        multi_segment = place == "path" and (marked or name in several)
        slot = Slot(
            name, place, style, parameter.get("explode", style == "form"), multi_segment=multi_segment
        )
        return _Input(slot, schema, place == "path" or bool(parameter.get("required")))

    def _body(self, body: JsonObject, method: str) -> tuple[str, list[_Input]]:
        """An object's members become arguments of their own, where `bind` and rules reach them."""
        content, required = body.get("content", {}), bool(body.get("required"))
        if not content:
            return JSON, []
        offered = self._best_media_type(content)
        media_type = next((kind for kind in (FORM, MULTIPART) if offered.startswith(kind)), offered)
        media_type = JSON if "*" in offered else media_type
        schema = self._schemas.convert(content[offered].get("schema", {}))
        members, needed = self._schemas.members(schema, set())
        encodings = content[offered].get("encoding", {})
        if not members:
            opened = self._schemas.opened(schema)
            is_empty = (
                opened.get("additionalProperties") is False or opened.get("properties") == {} or not opened
            )
            if is_empty and (media_type in (FORM, MULTIPART) or method in SAFE_METHODS):
                return media_type, []
            deep = any(encoding.get("style") == "deepObject" for encoding in encodings.values())
            return media_type, [
                _Input(Slot("body", "body", "deepObject" if deep else "form"), schema, required)
            ]
        if self._schemas.opened(schema).get("minProperties", 0) >= len(members):
            needed = set(members)
        fields = []
        for name, member in members.items():
            if method == "PATCH" or not required:  # A default that was sent would overwrite what is stored.
                member = self._schemas.without_default(member)
            encoding = encodings.get(name, {})
            style, explode = encoding.get("style", "form"), encoding.get("explode", True)
            slot = Slot(
                name, "field", style, explode, objects_as_json=not encoding.keys() & {"style", "explode"}
            )
            fields.append(_Input(slot, member, required and name in needed, not required and name in needed))
        return media_type, fields

    def _best_media_type(self, content: JsonObject) -> str:
        schemas = {kind: self._document.follow(each.get("schema", {})) for kind, each in content.items()}
        usable = [kind for kind in content if "json" in kind or not self._has_file(schemas[kind])]
        if schemas.get(_JSON_PATCH, {}).get("type") == "object" and len(usable) > 1:
            usable.remove(_JSON_PATCH)  # Such a patch is a list, so the schema is that of the others.
        for known in _MEDIA_TYPES:
            for kind in usable:
                if re.match(known, kind):
                    return kind
        if len(usable) < len(content) or "application/octet-stream" in content:
            raise BadSchema("it uploads a file")
        raise BadSchema(f"its body is {', '.join(content)}, and not JSON, a form or text")

    def _has_file(self, schema: JsonObject) -> bool:
        converted = self._schemas.convert(schema)
        parts = map(self._schemas.opened, (converted, *self._schemas.members(converted, set())[0].values()))
        files = (self._schemas.opened(part.get("items", part)) for part in parts)
        return any(each.get("format") == "binary" or "contentMediaType" in each for each in files)


def _arguments(inputs: list[_Input], bound: set[str]) -> tuple[tuple[Slot, ...], JsonObject]:
    """The slots, and the schema of the arguments that fill them.

    Of two inputs with one name, the one in the path, or else the first, keeps it. The other is named like
    `body_name`. A bound name fills both, so that the model is left neither.
    """
    owners = {each.slot.name: each.slot.place for each in reversed(inputs)}
    owners |= {each.slot.name: "path" for each in inputs if each.slot.place == "path"}
    properties: JsonObject = {}
    slots, required, in_body = [], [], []
    for each in inputs:
        slot = each.slot
        if owners[slot.name] != slot.place and slot.name not in bound:
            alias = f"{'body' if slot.place == 'field' else slot.place}_{slot.name}"
            while alias in owners:
                alias += "_"
            slot = replace(slot, alias=alias)
        slots.append(slot)
        properties.setdefault(slot.argument, each.schema)
        if each.required:
            required.append(slot.argument)
        if each.required_in_body:
            in_body.append(slot.argument)
    parameters = {"type": "object", "properties": properties, "required": list(dict.fromkeys(required))}
    fields = (slot.argument for slot in slots if slot.place == "field" and slot.name not in bound)
    needs = {field: [name for name in in_body if name != field and name not in bound] for field in fields}
    if dependent := {field: names for field, names in needs.items() if names}:
        parameters["dependentRequired"] = dependent
    return tuple(slots), parameters


def _first_url(servers: Any) -> str:
    """The URL of the first server, which may be relative, with the defaults that its variables have."""
    try:
        variables = servers[0].get("variables", {})
        return PLACEHOLDER.sub(
            lambda hole: str(variables.get(hole[1], {}).get("default", hole[0])), servers[0]["url"]
        )
    except MALFORMED:
        return ""


def _name(method: str, path: str, operation: JsonObject) -> str:
    return str(operation.get("operationId") or "_".join([method, *re.findall(r"[A-Za-z0-9]+", path)]))


def _header_key(name: str) -> str:
    return name.lower().replace("_", "-")  # CGI and its heirs do not tell the two apart.
