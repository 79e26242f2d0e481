"""Rewrites a JSON Schema into the plain form that a model is offered, which every backend takes."""

from collections import Counter, deque
from typing import Any

from gateway.core.json import JsonObject, encode
from gateway.tools.schema import HOLD_SCHEMAS, MAY_OVERLAP, NAME_SCHEMAS, NULL, OR_NULL, resolve, with_parts

_NOT_OFFERED = frozenset(
    {"$defs", "definitions", "$schema", "$id", "$comment", "discriminator", "title", OR_NULL, MAY_OVERLAP}
)
_COMBINING = ("allOf", "anyOf", "oneOf")
_REFUSED_AT_THE_TOP = frozenset({*_COMBINING, "not", "enum"})
_MOST_PARTS = 250
"""Past this many, references stay unexpanded: a few schemas that name each other expand without end."""


def inlined(root: JsonObject) -> JsonObject:
    """With no `$ref`, and no union that only adds null. Where a schema holds itself, only its type is left.

    It works level by level, so that what a huge schema loses is its deepest parts.
    """
    pending: deque[tuple[JsonObject, JsonObject, tuple[str, ...]]] = deque()
    path: tuple[str, ...] = ()

    def later(part: JsonObject) -> JsonObject:
        copy: JsonObject = {}
        pending.append((copy, part, path))
        return copy

    result, done = later(root), 0
    while pending:
        copy, part, path = pending.popleft()
        done += 1
        part, path = _opened(part, root, path, expand=done + len(pending) <= _MOST_PARTS)
        copy.update(with_parts(_portable(part), later))
    return result


def flattened(schema: JsonObject) -> JsonObject:
    """An inlined schema as one object with the properties of all its branches. OpenAI takes no other."""
    properties, required = dict(schema.get("properties", {})), list(schema.get("required", ()))
    for key in _COMBINING:
        branches = [flattened(branch) for branch in schema.get(key, ()) if isinstance(branch, dict)]
        variants: dict[str, dict[bytes, Any]] = {}
        for branch in branches:
            for name, part in branch["properties"].items():
                variants.setdefault(name, {})[encode(part)] = part
        for name, distinct in variants.items():
            first, *others = distinct.values()
            properties.setdefault(name, {key: [first, *others]} if others else first)
        needed = Counter(name for branch in branches for name in branch.get("required", ()))
        required += [name for name, times in needed.items() if key == "allOf" or times == len(branches)]
    flat = {"type": "object"} | {k: v for k, v in schema.items() if k not in _REFUSED_AT_THE_TOP}
    return flat | {"properties": properties} | ({"required": [*dict.fromkeys(required)]} if required else {})


def _portable(part: JsonObject) -> JsonObject:
    part = {key: value for key, value in part.items() if key not in _NOT_OFFERED}
    if "oneOf" in part and "anyOf" not in part:  # On the way to Gemini, litellm drops a oneOf whole.
        part["anyOf"] = part.pop("oneOf")
    if part.get("type") == "array":  # OpenAI refuses the whole request for an array without them.
        part.setdefault("items", {})
    if isinstance(properties := part.get("properties"), dict) and isinstance(part.get("required"), list):
        # Null is not offered as a type, and a model that can leave nothing out would make a value up.
        part["properties"] = properties | {
            name: member | {"description": f"{member.get('description', '')} May be null.".lstrip()}
            for name in part["required"]
            if isinstance(member := properties.get(str(name)), dict) and _allows_null(member)
        }
    return part


def _allows_null(part: JsonObject) -> bool:
    choices = (part.get(key) for key in ("type", "anyOf", "oneOf"))
    return OR_NULL in part or any(
        isinstance(each, list) and ("null" in each or NULL in each) for each in choices
    )


def _opened(
    part: JsonObject, root: JsonObject, path: tuple[str, ...], *, expand: bool
) -> tuple[JsonObject, tuple[str, ...]]:
    """The part, merged with what it merely wraps; and the references that led there."""
    while True:
        if "$ref" in part:
            key, inner = "$ref", resolve(part["$ref"], root)
            inner = inner if isinstance(inner, dict) else {}
            if part["$ref"] in path or (
                not expand and not inner.keys().isdisjoint(HOLD_SCHEMAS | NAME_SCHEMAS)
            ):
                inner = {"type": inner["type"]} if "type" in inner else {}
            path = (*path, part["$ref"])
        elif wrapped := _only_branch(part):
            key, inner = wrapped
        else:
            return _without_null(part), path
        part = inner | {k: v for k, v in part.items() if k != key}


def _only_branch(part: JsonObject) -> tuple[str, JsonObject] | None:
    for key in _COMBINING:
        if isinstance(part.get(key), list) and "properties" not in part:
            branches = [branch for branch in part[key] if branch != NULL]
            if len(branches) == 1 and isinstance(branches[0], dict):
                return key, branches[0]
    return None


def _without_null(part: JsonObject) -> JsonObject:
    kinds = part.get("type")
    if isinstance(kinds, list) and len(kinds) == 2 and "null" in kinds:
        part = part | {"type": kinds[1] if kinds[0] == "null" else kinds[0]}
    return {k: v for k, v in part.items() if k != "default"} if part.get("default", 0) is None else part
