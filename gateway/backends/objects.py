"""Taking JSON objects apart without changing them."""

from gateway.core.json import JsonObject


def objects_in(value: object) -> list[JsonObject]:
    """Of what should be a list of objects, as much as is."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def stated(fields: JsonObject) -> JsonObject:
    """Without those that are null."""
    return {name: value for name, value in fields.items() if value is not None}


def without(fields: JsonObject, *names: str) -> JsonObject:
    kept = fields.copy()
    for name in names:
        kept.pop(name, None)
    return kept
