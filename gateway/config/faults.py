"""Says in plain words, and at the right line, why data does not fit its model."""

import re
from collections.abc import Callable, Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from gateway.core.errors import ConfigError, Fault
from gateway.core.json import encode
from gateway.core.nearest import nearest, suggestion
from gateway.core.yaml import Document, KeyPath

_MAPPING = "should be a mapping of keys to values"
_MESSAGES = {
    "model_type": _MAPPING,
    "model_attributes_type": _MAPPING,
    "dict_type": _MAPPING,
    "tuple_type": "should be a list",
    "list_type": "should be a list",
    "string_type": "should be text",
    "path_type": "should be the path of a file",
    "bool_type": "should be true or false",
    "bool_parsing": "should be true or false",
    "int_type": "should be a whole number",
    "int_parsing": "should be a whole number",
    "int_from_float": "should be a whole number",
    "float_parsing": "should be a number",
    "timezone_aware": "should have a time zone, as in 2030-01-31T09:00:00Z",
}
_MOST_FAULTS = 20_000
_LONGEST_SHOWN = 60
_OF_SECRETS = ("headers", "env", "params")


def faults_of(
    error: ValidationError, model: type[BaseModel], document: Document, may_show: Callable[[KeyPath], bool]
) -> list[Fault]:
    """A wrong value is quoted only where `may_show`, and then from the file, with no variable filled in."""
    if error.error_count() > _MOST_FAULTS:
        message = f"has {error.error_count():,} faults, too many to list; check a short part of it first"
        raise ConfigError([Fault(document.name, 0, 0, message)])
    details = error.errors()
    # A key that is misspelt is missing too, and a list whose items are all wrong is empty too.
    explained = {(*found["loc"][:-1], _meant(found, model)) for found in details}
    explained |= {found["loc"][:end] for found in details for end in range(len(found["loc"]))}
    return [
        _fault(found, model, document, may_show)
        for found in details
        if found["type"] not in ("missing", "too_short") or found["loc"] not in explained
    ]


def complaint(found: ErrorDetails) -> str:
    """What is wrong with a value, in words that follow its name and do not repeat it."""
    context = found.get("ctx", {})
    if shortest := context.get("min_length"):
        return "should not be empty" if shortest == 1 else f"should have at least {shortest} characters"
    said = re.sub(r"^(Input|String|Value) ", "", found["msg"]).replace("'", '"')
    return _MESSAGES.get(found["type"], str(context.get("error", said)))


def dotted(path: KeyPath) -> str:
    """Such as `auth.keys[0]`. A key among secrets is left out, as a slip like `{TOKEN=…}` puts one there."""
    for end in range(3, len(path)):
        if path[end - 1] in _OF_SECRETS:
            return f"an entry of {dotted(path[:end])}"
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:] or "the file"


def _fault(
    found: ErrorDetails, model: type[BaseModel], document: Document, may_show: Callable[[KeyPath], bool]
) -> Fault:
    path, value = document.follow(found["loc"])
    if found["type"] == "missing":
        return document.fault(path, f'{dotted(path)} needs the key "{found["loc"][-1]}"')
    if found["type"] == "extra_forbidden":
        message = _unknown_key(str(found["loc"][-1]), _keys(model, found["loc"][:-1]))
        return document.fault(path, f"{dotted(path[:-1])} {message}", at_key=True)
    message = complaint(found)
    if not message.startswith("should"):
        return document.fault(path, f"{dotted(path)}: {message}")
    if value is None:
        message = f"is empty, and {message}"
    elif not isinstance(value, dict | list) and value != "" and may_show(path):
        shown = encode(value).decode()
        message += f", not {shown if len(shown) <= _LONGEST_SHOWN else shown[:_LONGEST_SHOWN] + '…'}"
    return document.fault(path, f"{dotted(path)} {message}")


def _unknown_key(key: str, known: list[str]) -> str:
    """With a slip in the punctuation a secret lands in a key, so only what looks like a name is quoted."""
    if joined := re.match(r"([a-z_0-9]+)[:= ]", key):
        if joined[1] in known:
            return f'needs a colon and a space after "{joined[1]}"'
    elif re.fullmatch(r"[A-Za-z_-]{1,20}", key) or (len(key) <= 30 and nearest(key, known)):
        return f'has the unknown key "{key}"{suggestion(key, known)}'
    return f"has an unknown key{suggestion('', known)}"


def _meant(found: ErrorDetails, model: type[BaseModel]) -> str | None:
    """The key that an unknown one is a misspelling of."""
    if found["type"] != "extra_forbidden":
        return None
    return nearest(str(found["loc"][-1]), _keys(model, found["loc"][:-1]))


def _keys(model: type[BaseModel], location: KeyPath) -> list[str]:
    models = [model]
    for part in location:
        fields = [field for m in models for name, field in m.model_fields.items() if part == name]
        models = [inner for field in fields for inner in _models(field.annotation)] or models
    return [field.alias or name for m in models for name, field in m.model_fields.items()]


def _models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models(argument)
