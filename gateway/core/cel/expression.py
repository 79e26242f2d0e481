"""A compiled expression, and a text with expressions in it."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from gateway.core.cel.library import ExpressionError, parse
from gateway.core.cel.program import Program
from gateway.core.cel.references import ITEM, PAST_CALLS, TOOL_NAMES, TYPED, Analysis
from gateway.core.cel.syntax import Call, Constant, walk
from gateway.core.json import as_text, encode
from gateway.core.nearest import suggestion
from gateway.core.user import User

NULL_IS_ABSENT = "null_is_absent"
"""True among the values, it makes `has()` false for an argument that is null."""
TYPED_FUNCTION = "conversation.typed"
"""Among the values, the function of that name."""

MOST_VISITS = 10_000
VISITS_PER_RECENT_CALL = 10
"""Together, the items that the macros of one expression may visit."""

_FIELDS = {
    ("user",): ("id", "roles", "claims"),
    ("approver",): ("id", "roles", "claims"),
    ("tool",): ("name", "source", "read_only", "client"),
    ("conversation",): ("id", "labels", "calls", "typed"),
    (*PAST_CALLS, ITEM): ("tool", "args", "outcome"),
    ("recent", ITEM): ("tool", "args", "at", "outcome"),
}
_STRING = r"""[rR](?:"[^"]*"|'[^']*')|"{3}.*?"{3}|'{3}.*?'{3}|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_HOLE = re.compile(rf"\{{\{{((?>{_STRING}|[^\"'])*?)\}}\}}", re.DOTALL)
_HINTS = {
    r"[\u2018-\u201f]": "use straight quotes",
    r"\xa0": "it holds a no-break space",
    r"(?i)(?<![\w.])(and|or|not)\b": "write &&, || and ! for and, or and not",
    r"(?<![=!<>])=(?!=)": "compare with ==",
}
_NUL = re.compile(rb"(?<!\\)(?:\\\\)*\\u0000")


@dataclass(init=False)
class Expression:
    """`tool_names` has the name of each tool that its source spells in another way, by that spelling."""

    source: str

    def __init__(self, source: str, variables: Iterable[str], tool_names: Mapping[str, str] = {}) -> None:
        names = tuple(variables)
        self.source = source
        try:
            self.tree, self.may_be_boolean = parse(source, names)
        except ExpressionError as error:
            raise ExpressionError(f"{error}{_hint(source)}") from None
        analysis = Analysis(self.tree, names)
        self.references, self.comparisons = analysis.references, analysis.comparisons
        self.uses = frozenset(reference.path[0] for reference in self.references)
        for owner, fields in _FIELDS.items():
            for field in (reference.field_of(owner) for reference in self.references):
                if field and field not in fields:
                    raise ExpressionError(f'{owner[0]} has no field "{field}"{suggestion(field, fields)}')
        typed_calls = sum(isinstance(node, Call) and node.function == "typed" for node in walk(self.tree))
        if typed_calls != sum(reference.path == TYPED for reference in self.references):
            raise ExpressionError("typed is a function of the conversation; write conversation.typed(…)")
        for found in self.comparisons:
            if found.path in TOOL_NAMES and isinstance(found.other, Constant) and found.text:
                found.other.value = tool_names.get(found.text, found.text)
        self._program = Program(self.tree, names)

    def evaluate(self, **values: Any) -> Any:
        """The value, as JSON can hold it. Raises `ExpressionError`."""
        return _as_json(self.value(values))

    def holds(self, values: Mapping[str, Any]) -> bool:
        """The value of a condition. Raises `ExpressionError` unless it is true or false."""
        result = self.value(values)
        if not isinstance(result, bool):
            raise ExpressionError("its value is neither true nor false")
        return result

    def value(self, values: Mapping[str, Any]) -> Any:
        """With CEL's own types. Raises `ExpressionError`, which may also stand for a variable's value."""
        data = {name: _as_input(values[name]) for name in self.uses}
        own = (value for name, value in data.items() if name not in ("recent", "conversation"))
        try:
            text = encode([value for value in own if not isinstance(value, ExpressionError)])
        except (TypeError, ValueError):
            raise ExpressionError("it reads a value that JSON cannot hold") from None
        if b"\\u0000" in text and _NUL.search(text):  # A service may read only what comes before it.
            raise ExpressionError("a string holds the character NUL")
        earlier = len(values.get("recent", ())) + len(values.get("conversation", {}).get("calls", ()))
        visits = MOST_VISITS + VISITS_PER_RECENT_CALL * earlier
        return self._program.run(
            data, visits, values.get(TYPED_FUNCTION), null_is_absent=bool(values.get(NULL_IS_ABSENT))
        )


@dataclass(init=False)
class Template:
    source: str

    def __init__(self, source: str, variables: Iterable[str], tool_names: Mapping[str, str] = {}) -> None:
        names = tuple(variables)
        self.source = source
        pieces = _HOLE.split(source)
        self._texts = pieces[::2]
        if any("{{" in text for text in self._texts):
            raise ExpressionError('a "{{" is not closed by "}}"')
        self.expressions = [Expression(piece.strip(), names, tool_names) for piece in pieces[1::2]]
        self.uses = frozenset(name for expression in self.expressions for name in expression.uses)

    def render(self, **values: Any) -> str:
        """Raises `ExpressionError`."""
        filled = [_as_words(expression.evaluate(**values)) for expression in self.expressions]
        return "".join(text + value for text, value in zip(self._texts, [*filled, ""], strict=True))


def _hint(source: str) -> str:
    code = re.sub(_STRING, "", source)
    return next((f"; {cure}" for pattern, cure in _HINTS.items() if re.search(pattern, code)), "")


def _as_input(value: Any) -> Any:
    if isinstance(value, User):
        return {"id": value.id, "roles": list(value.roles), "claims": value.claims}
    return value


def _as_json(value: Any) -> Any:
    match value:
        case dict():
            return {as_text(key): _as_json(item) for key, item in value.items()}
        case list():
            return [_as_json(item) for item in value]
        case datetime():
            return value.isoformat().replace("+00:00", "Z")
        case timedelta():
            return f"{_as_words(value.total_seconds())}s"
        case None | str() | int():
            return value
        case float() if math.isfinite(value):
            return value
    raise ExpressionError("its value is not one that JSON can hold")


def _as_words(value: Any) -> str:
    return as_text(value).removesuffix(".0") if isinstance(value, float) else as_text(value)
