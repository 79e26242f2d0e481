"""Checks arguments against a tool's schema, after converting those that convert exactly."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from functools import cached_property
from itertools import islice
from typing import Any

import jsonschema_rs

from gateway.core.errors import InvalidArguments
from gateway.core.json import JsonObject, encode
from gateway.tools.arguments import quoted
from gateway.tools.schema import BadSchema, flattened, inlined, pruned
from gateway.tools.shape import Shape, exactly

_MOST_FAULTS = 5
MOST_EXPLAINED = 2000
"""A validator gathers every fault before it gives the first, and each value may be one."""
TOO_MANY = "The arguments do not fit the schema, and are too large to say where."

Place = tuple[str | int, ...]


class Checker:
    """Raises `BadSchema` when made. Names in `hidden` are neither offered to the model nor taken from it."""

    def __init__(self, schema: JsonObject, hidden: Iterable[str] = ()) -> None:
        self._schema = schema
        self._shapes: dict[frozenset[int], Shape] = {}
        offered = inlined(schema)
        if not isinstance(schema.get("$defs", {}), dict):
            raise BadSchema("$defs must be an object")
        _compile(offered | {key: schema[key] for key in ("$schema",) if key in schema})
        if offered.get("type", "object") != "object":
            raise BadSchema("the parameters must be of type object")
        self._top = self._shape([schema])
        self.hidden = tuple(name for name in hidden if name in self._top.properties)
        self.names = [name for name in self._top.properties if name not in self.hidden]
        self.offered = _without(flattened(offered), self.hidden)
        self._defaults = {
            name: part["default"]
            for name, part in _without(offered, self.hidden).get("properties", {}).items()
            if isinstance(part, dict) and "default" in part and name not in offered.get("required", ())
        }

    @cached_property
    def schema(self) -> JsonObject:
        return pruned(self._schema)

    @cached_property
    def _validator(self) -> jsonschema_rs.Validator:
        return _compile(self.schema)

    def check(self, arguments: JsonObject, hidden: JsonObject) -> JsonObject:
        """The model's arguments with the values for the hidden names, converted and with defaults."""
        validator = self._validator  # First, as it finds what is wrong in the deepest parts of the schema.
        if self._top.properties or not self._top.open:
            for name in arguments:
                if name not in self._top.properties or name in self.hidden:
                    raise _undeclared((name,), self.names)
        checked: JsonObject = self._converted(arguments | hidden, self._top, ())
        if not validator.is_valid(checked):
            if encode(checked).count(b",") > MOST_EXPLAINED:
                raise InvalidArguments(TOO_MANY)
            raise invalid(_faults(validator.iter_errors(checked)))
        for name, default in self._defaults.items():
            # Some schemas give a default that they would refuse.
            if name not in checked and validator.is_valid(checked | {name: default}):
                checked[name] = self._converted(deepcopy(default), self._member(self._top, name), (name,))
        return checked

    def _converted(self, value: Any, shape: Shape, place: Place) -> Any:
        if isinstance(value, dict):
            if shape.properties and not shape.open:
                for name in value.keys() - shape.properties.keys():
                    raise _undeclared((*place, name), shape.properties)
            return {k: self._converted(v, self._member(shape, k), (*place, k)) for k, v in value.items()}
        if isinstance(value, list):
            rest = self._shape(shape.items)
            shapes = [self._shape(parts) for parts in shape.first_items] + [rest] * len(value)
            return [self._converted(item, shapes[i], (*place, i)) for i, item in enumerate(value)]
        try:
            return exactly(value, shape.types)
        except ValueError as error:
            raise invalid([(place, str(error))]) from None

    def _member(self, shape: Shape, name: str) -> Shape:
        return self._shape(shape.properties.get(name, shape.others))

    def _shape(self, parts: list[Any]) -> Shape:
        key = frozenset(map(id, parts))
        if key not in self._shapes:
            self._shapes[key] = Shape(parts, self._schema)
        return self._shapes[key]


def invalid(faults: Iterable[tuple[Iterable[str | int], str]]) -> InvalidArguments:
    """One error for several faults, each a place in the arguments and what is wrong there."""
    lines = (f"{_named(place)}: {message[:300]}" if place else message[:300] for place, message in faults)
    return InvalidArguments("; ".join(islice(lines, _MOST_FAULTS)) + ".")


def _faults(errors: Iterable[Any]) -> Iterator[tuple[Place, str]]:
    """For a union, what is wrong in the branches of the value's own type. "Matches none" helps no model."""
    for error in errors:
        branches = [
            branch
            for branch in getattr(error.kind, "context", ())
            if not any(
                each.kind.name == "type" and each.instance_path == error.instance_path for each in branch
            )
        ]
        if len(branches) == 1 and branches[0]:
            yield from _faults(branches[0])
        else:
            yield error.instance_path, error.message


def _named(place: Iterable[str | int]) -> str:
    return quoted(".".join(map(str, place)))


def _undeclared(place: Place, names: Iterable[str]) -> InvalidArguments:
    known = ", ".join(names)
    return InvalidArguments(
        f"There is no parameter {_named(place)}. " + (f"There are: {known}." if known else "Send none.")
    )


def _compile(schema: JsonObject) -> jsonschema_rs.Validator:
    try:
        return jsonschema_rs.validator_for(schema, offline=True, validate_formats=False, mask="the value")
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        place = "/".join(map(str, getattr(error, "instance_path", ())))
        reason = str(error).partition("\n")[0]
        raise BadSchema(f"the schema is not valid at #/{place}: {reason}") from None


def _without(schema: JsonObject, names: tuple[str, ...]) -> JsonObject:
    copy = dict(schema)
    if "properties" in schema:
        copy["properties"] = {name: part for name, part in schema["properties"].items() if name not in names}
    if "required" in schema:
        copy["required"] = [name for name in schema["required"] if name not in names]
    return copy
