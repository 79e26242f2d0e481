"""Walks JSON Schemas, and follows their references."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

from gateway.core.json import JsonObject

# Keywords of our own, for what an OpenAPI document allows beyond what its schemas say.
OR_NULL = "x-gateway-or-null"
"""Null is allowed, whatever the branches say."""
MAY_OVERLAP = "x-gateway-may-overlap"
"""A value may fit several branches of `oneOf`, since the service picks one by a discriminator."""

HOLD_SCHEMAS = frozenset(
    {
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
        *("additionalProperties", "unevaluatedProperties", "propertyNames"),
        *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    }
)
"""The keywords whose value is a schema, or a list of them."""
NAME_SCHEMAS = frozenset({"properties", "patternProperties", "dependentSchemas", "dependencies"})
"""Those whose value has a schema for each name."""
NULL = {"type": "null"}
MALFORMED = (AttributeError, LookupError, RecursionError, TypeError)
"""What comes of walking a schema or a document that has not the shape that it should."""


class BadSchema(ValueError):
    """A schema, or an operation around it, that cannot be made into a tool."""


def resolve(reference: object, root: JsonObject) -> Any:
    """What a local reference points at. No other kind is ever fetched."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        raise BadSchema(f"the reference {reference!r} is not of the form #/path; nothing is fetched")
    target: Any = root
    try:
        for key in _steps(reference):
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        raise BadSchema(f"the reference {reference!r} points at nothing") from None
    return target


def with_parts(schema: JsonObject, change: Callable[[JsonObject], Any]) -> JsonObject:
    """A copy with `change` applied to each schema directly inside. Data, such as a default, is left alone."""

    def visit(part: object) -> Any:
        if isinstance(part, list):
            return [visit(item) for item in part]
        return change(part) if isinstance(part, dict) else part

    copy = dict(schema)
    for key, value in schema.items():
        if key in HOLD_SCHEMAS:
            copy[key] = visit(value)
        elif key in NAME_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: visit(part) for name, part in value.items()}
    return copy


def pruned(root: JsonObject) -> JsonObject:
    """Without the `$defs` that nothing reaches. The operations of one API share theirs."""
    references = (str(part.get("$ref")) for part in _reached(root))
    names = {_steps(reference)[1] for reference in references if reference.startswith("#/$defs/")}
    return root | {"$defs": {name: part for name, part in root.get("$defs", {}).items() if name in names}}


def declares(root: JsonObject, name: str) -> bool:
    """Whether an object at any depth has a property of this name."""
    return any(name in part.get("properties", ()) for part in _reached(root))


def _reached(root: JsonObject) -> Iterator[JsonObject]:
    """The schema, and each that it holds or refers to."""
    pending, followed = [root], set()
    while pending:
        yield (part := pending.pop())
        with_parts(part, pending.append)
        if isinstance(reference := part.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            with suppress(BadSchema):  # The validator reports it.
                if isinstance(target := resolve(reference, root), dict):
                    pending.append(target)


def standard(schema: JsonObject, *, lenient: bool) -> JsonObject:
    """Without our own keywords. If lenient, it says what they did as JSON Schema says it."""
    rewrite = partial(standard, lenient=lenient)
    copy = with_parts(schema, rewrite)
    if isinstance(definitions := schema.get("$defs"), dict):
        copy["$defs"] = {
            name: rewrite(part) if isinstance(part, dict) else part for name, part in definitions.items()
        }
    if copy.pop(MAY_OVERLAP, False) and lenient:
        copy["allOf"] = [*copy.get("allOf", ()), {"anyOf": copy.pop("oneOf", [True])}]
    return {"anyOf": [copy, NULL]} if copy.pop(OR_NULL, False) and lenient else copy


def secret_keys(root: JsonObject) -> frozenset[str]:
    """The names of the properties, at any depth, that are a `format: password`, or a list or map of them."""
    found: set[str] = set()
    pending: list[tuple[str | None, Any]] = [(None, root)]
    seen: set[tuple[str | None, int]] = set()
    while pending:
        key, part = pending.pop()
        if not isinstance(part, dict) or (key, id(part)) in seen:
            continue
        seen.add((key, id(part)))
        if key is not None and part.get("format") == "password":
            found.add(key)
        inner: list[Any] = []
        with_parts(
            {keyword: value for keyword, value in part.items() if keyword != "properties"}, inner.append
        )
        if "$ref" in part:
            with suppress(BadSchema):  # The validator reports it.
                inner.append(resolve(part["$ref"], root))
        pending += [(key, each) for each in inner]
        if isinstance(part.get("properties"), dict):
            pending += part["properties"].items()
    return frozenset(found)


def _steps(reference: str) -> list[str]:
    return [step.replace("~1", "/").replace("~0", "~") for step in unquote(reference).split("/")[1:]]
