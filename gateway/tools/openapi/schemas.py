"""Turns the schemas of an OpenAPI document into plain JSON Schema for what a request may hold."""

import re
from typing import Any

from gateway.core.json import JsonObject, digest
from gateway.tools.openapi.document import Document, followed
from gateway.tools.schema import MALFORMED, MAY_OVERLAP, NULL, OR_NULL, BadSchema, pruned, resolve, with_parts

_NOT_JSON_SCHEMA = re.compile(r"x-.*|nullable|example|xml|externalDocs|discriminator|\$id|\$schema|\$defs")
_IDENTITY = ("id", "type")


class Schemas:
    def __init__(self, document: Document) -> None:
        self.definitions: JsonObject = {}
        """Each schema that has been referred to, converted once for all the operations."""
        self._document = document
        self._keys: dict[str, str] = {}
        self._pending: list[tuple[str, Any]] = []
        self._broken: dict[str, str] = {}

    def convert(self, schema: object) -> JsonObject:
        """Its references then point into `definitions`, which belong under `$defs`."""
        converted = self._convert(schema) if isinstance(schema, dict) else {}
        while self._pending:  # A queue, since references can chain further than Python may recurse.
            key, target = self._pending.pop()
            try:
                target = self._document.resolve(target) if isinstance(target, str) else target
                self.definitions[key] = self._convert(target) if isinstance(target, dict) else target
            except (BadSchema, *MALFORMED) as error:  # It fails only the operations that reach it.
                self.definitions[key], self._broken[key] = {}, str(error)
        return converted

    def require_whole(self, parameters: JsonObject) -> None:
        """Raises `BadSchema` if a reference at any depth leads nowhere."""
        for key in pruned(parameters)["$defs"] if self._broken else ():
            if key in self._broken:
                raise BadSchema(self._broken[key])

    def members(self, schema: JsonObject, seen: set[int]) -> tuple[JsonObject, set[str]]:
        """The properties of a converted schema and the required ones; none unless it is one plain object."""
        schema = self.opened(schema)
        choices = [part for key in ("anyOf", "oneOf") for part in schema.get(key, ()) if part != NULL]
        if len(choices) > 1 or id(schema) in seen:
            return {}, set()
        seen.add(id(schema))
        members: JsonObject = {}
        required = set(schema.get("required", ()))
        for part in (*schema.get("allOf", ()), *choices):
            inner, needed = self.members(part, seen)
            if not inner and self.opened(part).keys() & {"anyOf", "oneOf"}:
                return {}, set()
            members, required = _merged(members, inner), required | needed
        return _merged(members, schema.get("properties", {})), required

    def without_default(self, schema: JsonObject) -> JsonObject:
        if not isinstance(schema, dict) or "default" not in (opened := self.opened(schema) | schema):
            return schema
        return {key: value for key, value in opened.items() if key not in ("default", "$ref")}

    def opened(self, schema: JsonObject) -> JsonObject:
        """A converted schema, or the one that it refers to."""
        opened = followed(schema, lambda reference: resolve(reference, {"$defs": self.definitions}))
        return opened if isinstance(opened, dict) else {}

    def _convert(self, source: JsonObject) -> JsonObject:
        schema = {key: value for key, value in source.items() if not _NOT_JSON_SCHEMA.fullmatch(key)}
        for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
                schema[exclusive] = schema.pop(bound)
        if isinstance(schema.get("required"), bool):  # Documents often write it as a parameter has it.
            del schema["required"]
        if str(schema.get("pattern")).startswith("YYYY"):  # A date's format, which no date matches.
            del schema["pattern"]
        if "discriminator" in source and "oneOf" in schema:
            schema[MAY_OVERLAP] = True
        if "properties" in schema or "allOf" in schema:
            schema |= {"properties": self._properties(schema)} if "properties" in schema else {}
            schema = _without(schema, self._only_in_replies(self._all_of(schema)))
        if "$ref" in schema:
            schema["$ref"] = self._define(str(schema["$ref"]), str(schema["$ref"]))
        inherited = set(map(id, schema.get("allOf", ())))
        schema = with_parts(
            schema, lambda part: (id(part) not in inherited and self._pointer(part)) or self._convert(part)
        )
        return _or_null(schema) if True in (source.get("nullable"), source.get("x-nullable")) else schema

    def _all_of(self, schema: JsonObject) -> list[JsonObject]:
        """A schema of the document and all that it inherits from, the most specific first."""
        found = [schema]
        for part in found:
            inherited = [self._document.resolve(part["$ref"])] if "$ref" in part else []
            for each in (*inherited, *reversed(part.get("allOf", ()))):
                if isinstance(each, dict) and not any(each is known for known in found):
                    found.append(each)
        return found

    def _properties(self, schema: JsonObject) -> Any:
        """Some documents put a reference in place of the whole table."""
        table = schema.get("properties", {})
        is_reference = isinstance(table, dict) and isinstance(table.get("$ref"), str)
        return self._document.follow(table) if is_reference else table

    def _declared(self, parts: list[JsonObject]) -> list[tuple[str, JsonObject]]:
        members = (member for part in parts for member in self._properties(part).items())
        return [(name, member) for name, member in members if isinstance(member, dict)]

    def _only_in_replies(self, parts: list[JsonObject]) -> set[str]:
        """The properties that are `readOnly` wherever these schemas declare them."""
        read_only: dict[str, bool] = {}
        for name, member in self._declared(parts):
            marked = any(each.get("readOnly") for each in self._all_of(member))
            read_only[name] = marked and read_only.get(name, True)
        return {name for name, marked in read_only.items() if marked}

    def _pointer(self, schema: JsonObject) -> JsonObject | None:
        """An object that only points at another needs its `id`, though documents call that `readOnly`."""
        parts = self._all_of(schema)
        declared = self._declared(parts)
        if not any(name == "id" for name, _ in declared) or any(p.keys() & {"anyOf", "oneOf"} for p in parts):
            return None
        hidden = self._only_in_replies(parts)
        required = [
            name for part in parts if isinstance(part.get("required"), list) for name in part["required"]
        ]
        members: JsonObject = {}
        for name, member in declared:
            members[name] = self._document.follow(member) | members.get(name, {})
        kinds = members.get("type", {}).get("enum", ())
        is_pointer = members.keys() <= {*hidden, *_IDENTITY} or any(
            str(k).endswith("reference") for k in kinds
        )
        if "id" not in hidden or not is_pointer:
            return None
        kept = {
            name: {key: value for key, value in member.items() if key != "readOnly"}
            for name, member in members.items()
            if name in _IDENTITY or name not in hidden
        }
        notes = {
            key: part[key] for part in reversed(parts) for key in ("description", "nullable") if key in part
        }
        pointer = {
            "type": "object",
            "properties": kept,
            "required": [name for name in kept if name in required],
        }
        return {"$ref": self._define(f"pointer.{digest(pointer | notes)}", pointer | notes)}

    def _define(self, reference: str, target: str | JsonObject) -> str:
        if reference not in self._keys:
            name = re.sub(r"[^\w.-]", "_", reference.rpartition("/")[2], flags=re.ASCII)
            self._keys[reference] = f"{name}.{digest(reference)[:8]}"
            self._pending.append((self._keys[reference], target))
        return f"#/$defs/{self._keys[reference]}"


def _without(schema: JsonObject, names: set[str]) -> JsonObject:
    """Neither it nor the branches written inside it then declare or require these properties."""
    if not names:
        return schema
    copy = dict(schema)
    if isinstance(schema.get("properties"), dict):
        copy["properties"] = {name: part for name, part in schema["properties"].items() if name not in names}
    if isinstance(schema.get("required"), list):
        copy["required"] = [name for name in schema["required"] if name not in names]
    if "allOf" in schema:
        copy["allOf"] = [_without(part, names) for part in schema["allOf"]]
    return copy


def _or_null(schema: JsonObject) -> JsonObject:
    """How version 3.0 allows null, as later ones say it."""
    if isinstance(schema.get("type"), str):
        schema = schema | {"type": [schema["type"], "null"]}
    return schema | {OR_NULL: True} if schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"} else schema


def _merged(first: JsonObject, second: JsonObject) -> JsonObject:
    return first | {
        name: {"allOf": [first[name], part]} if name in first else part for name, part in second.items()
    }
