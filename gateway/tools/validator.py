"""Checks arguments against a tool's schema, after converting those that convert exactly."""

import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from decimal import Decimal
from functools import cached_property
from itertools import islice
from typing import Any

import jsonschema_rs

from gateway.core.errors import InvalidArguments
from gateway.core.json import JsonObject, encode
from gateway.tools.arguments import INTEGERS, quoted
from gateway.tools.offered import flattened, inlined
from gateway.tools.schema import BadSchema, declares, pruned, resolve, standard, with_parts

_MOST_FAULTS = 5
MOST_EXPLAINED = 2000
"""A validator gathers every fault before it gives the first, and each value may be one."""
TOO_MANY = "The arguments do not fit the schema, and are too large to say where."
_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    dict: "object",
    list: "array",
    type(None): "null",
}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,19})(?:\.[0-9]{1,20})?")
_EXACT_FLOATS = 2**53

Place = tuple[str | int, ...]


class _Shape:
    """What any branch of a schema allows in one place. It only guides conversion."""

    def __init__(self, parts: list[Any], root: JsonObject) -> None:
        self.types: set[str] = set()
        self.properties: dict[str, list[Any]] = {}
        self.others: list[Any] = []
        self.items: list[Any] = []
        self.prefix_items: list[list[Any]] = []
        self.open = False
        required: list[str] = []
        for branch in _branches(parts, root):
            self.types |= _types(branch)
            for name, part in branch.get("properties", {}).items():
                self.properties.setdefault(name, []).append(part)
            required += branch.get("required", ())
            others = branch.get("additionalProperties", False)
            self.others.append(others)
            self.open |= others is not False or "patternProperties" in branch
            items = branch.get("items")
            self.items.append(items)
            for index, part in enumerate(items if isinstance(items, list) else branch.get("prefixItems", ())):
                if index == len(self.prefix_items):
                    self.prefix_items.append([])
                self.prefix_items[index].append(part)
        if self.properties:
            for name in required:  # Some schemas require what they do not describe.
                self.properties.setdefault(name, self.others)


class Validator:
    """Raises `BadSchema` when made. Names in `hidden` are neither offered to the model nor taken from it.

    That holds at any depth: each object whose schema declares such a name is given its value.
    """

    def __init__(self, schema: JsonObject, hidden: Iterable[str] = ()) -> None:
        self._schema = schema
        self._shapes: dict[frozenset[int], _Shape] = {}
        offered = inlined(schema)
        if not isinstance(schema.get("$defs", {}), dict):
            raise BadSchema("$defs must be an object")
        _compile(offered | {key: schema[key] for key in ("$schema",) if key in schema})
        if offered.get("type", "object") != "object":
            raise BadSchema("the parameters must be of type object")
        self._top = self._shape([schema])
        self.hidden = tuple(name for name in hidden if name in self._top.properties or declares(schema, name))
        self.hidden_at_top = tuple(name for name in self.hidden if name in self._top.properties)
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
    def _compiled(self) -> jsonschema_rs.Validator:
        return _compile(standard(self.schema, lenient=True))

    def check(self, arguments: JsonObject, hidden: JsonObject) -> JsonObject:
        """The model's arguments with the values for the hidden names, converted and with defaults."""
        validator = self._compiled  # First, as it finds what is wrong in the deepest parts of the schema.
        if self._top.properties or not self._top.open:
            for name in arguments:
                if name not in self._top.properties or name in self.hidden:
                    raise _undeclared((name,), self.names)
        if self.hidden and (place := next(_places_of(self.hidden, arguments, ()), None)):
            raise InvalidArguments(f"Leave {_named(place)} out: it comes from the user's identity.")
        checked: JsonObject = self._converted(arguments, self._top, (), hidden)
        if not validator.is_valid(checked):
            if encode(checked).count(b",") > MOST_EXPLAINED:
                raise InvalidArguments(TOO_MANY)
            raise invalid(_faults(validator.iter_errors(checked)))
        for name, default in self._defaults.items():
            # Some schemas give a default that they would refuse.
            if name not in checked and validator.is_valid(checked | {name: default}):
                checked[name] = self._converted(
                    deepcopy(default), self._member(self._top, name), (name,), hidden
                )
        return checked

    def _converted(self, value: Any, shape: _Shape, place: Place, hidden: JsonObject) -> Any:
        if isinstance(value, dict):
            if shape.properties and not shape.open and (unknown := value.keys() - shape.properties.keys()):
                raise _undeclared((*place, min(unknown)), shape.properties)
            filled = value | {name: hidden[name] for name in hidden if name in shape.properties}
            return {
                key: self._converted(
                    item, self._member(shape, key), (*place, key), {} if key in hidden else hidden
                )
                for key, item in filled.items()
            }
        if isinstance(value, list):
            rest = self._shape(shape.items)
            shapes = [self._shape(parts) for parts in shape.prefix_items] + [rest] * len(value)
            return [self._converted(item, shapes[i], (*place, i), hidden) for i, item in enumerate(value)]
        try:
            return _exactly(value, shape.types)
        except ValueError as error:
            raise invalid([(place, str(error))]) from None

    def _member(self, shape: _Shape, name: str) -> _Shape:
        return self._shape(shape.properties.get(name, shape.others))

    def _shape(self, parts: list[Any]) -> _Shape:
        key = frozenset(map(id, parts))
        if key not in self._shapes:
            self._shapes[key] = _Shape(parts, self._schema)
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


def _places_of(names: tuple[str, ...], value: object, place: Place) -> Iterator[Place]:
    if isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from [(*place, step)] if step in names else _places_of(names, item, (*place, step))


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
    copy = with_parts(schema, lambda part: _without(part, names)) if names else dict(schema)
    if "properties" in schema:
        copy["properties"] = {name: part for name, part in copy["properties"].items() if name not in names}
    if "required" in schema:
        copy["required"] = [name for name in schema["required"] if name not in names]
    return copy


def _branches(parts: list[Any], root: JsonObject) -> Iterator[JsonObject]:
    pending, seen = list(parts), set()
    for part in pending:
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            if "$ref" in part:
                pending.append(resolve(part["$ref"], root))
            pending += [*part.get("allOf", ()), *part.get("anyOf", ()), *part.get("oneOf", ())]


def _types(schema: JsonObject) -> set[str]:
    if kind := schema.get("type"):
        return {kind} if isinstance(kind, str) else set(kind)
    values = [schema["const"]] if "const" in schema else schema.get("enum", ())
    return {_TYPES[type(value)] for value in values}


def _exactly(value: object, types: set[str]) -> object:
    """The value in a type that is allowed if nothing is lost on the way, and otherwise as it is.

    Raises `ValueError` for one that a validator would take although it has been rounded.
    """
    if not types or _TYPES.get(type(value)) in types:
        return value
    if type(value) is float and "integer" in types and value.is_integer():
        if abs(value) >= _EXACT_FLOATS:
            raise ValueError("so large an integer must be written in digits alone")
        return int(value)
    if type(value) is int and "string" in types and "number" not in types:
        return str(value)
    if value in ("true", "false") and "boolean" in types:
        return value == "true"
    if isinstance(value, str) and types & {"integer", "number"} and _NUMBER.fullmatch(value):
        number = Decimal(value)
        if number == int(number) and int(number) in INTEGERS:
            return int(number)
        if "number" in types and Decimal(repr(float(number))) == number:
            return float(number)
    return value
