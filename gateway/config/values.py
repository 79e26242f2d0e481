"""The kinds of value that both files are made of, as people type them.

A validator's message never repeats its input, which may be a secret. The loader adds it where that is safe.
"""

import re
from collections.abc import Iterable, Mapping
from fnmatch import translate
from pathlib import Path
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WithJsonSchema,
)

from gateway.core.units import DAY, HOUR, MINUTE

SECONDS = {
    name: seconds
    for names, seconds in {
        "ms millisecond milliseconds": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": MINUTE,
        "h hr hrs hour hours": HOUR,
        "d day days": DAY,
        "w week weeks": 7 * DAY,
    }.items()
    for name in names.split()
}
_BYTES = {"b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmg", 1)
    for suffix, base in {"b": 1000, "ib": 1024}.items()
}
_TERM = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) *([a-z]+) *")
_LONGEST = 100 * 365 * DAY


class Section(BaseModel):
    """A mapping with a fixed set of keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
        defer_build=True,
    )


class Globs:
    """Names and shell-style patterns, for `name in globs`. Case matters."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = tuple(patterns)
        self._names = frozenset(self.patterns)
        wild = "|".join(translate(pattern) for pattern in self.patterns if is_glob(pattern))
        self._wild = re.compile(wild) if wild else None

    def __contains__(self, name: str) -> bool:
        return name in self._names or (self._wild is not None and self._wild.match(name) is not None)


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def as_list(value: object) -> object:
    """Lets one item stand for a list of one."""
    return value if value is None or isinstance(value, list | tuple) else (value,)


def _amount(value: object, units: Mapping[str, float], bare: str, expected: str) -> float:
    text = str(value).strip().lower()
    if text[-1:].isdigit() and not re.search("[a-z]", text):
        text += bare
    terms = _TERM.findall(text)
    if not terms or _TERM.sub("", text) or any(unit not in units for _, unit in terms):
        raise ValueError(expected)
    return sum(float(number) * units[unit] for number, unit in terms)


def parse_duration(value: object) -> float:
    """Seconds from `30s`, `5 minutes`, `1h30m` or a bare number. Raises `ValueError`."""
    seconds = _amount(value, SECONDS, "s", "should be a length of time, such as 30s, 5m, 1h or 7d")
    if seconds > _LONGEST:
        raise ValueError("should be at most 100 years")
    return seconds


def _size(value: object) -> int:
    return int(_amount(value, _BYTES, "b", "should be a size, such as 512KiB or 4MiB"))


def _beside_its_file(path: Path, info: ValidationInfo) -> Path:
    if "\0" in str(path) or not path.parts:
        raise ValueError("should be the path of a file")
    base: Path = (info.context or {}).get("base", Path())
    return base / path


_AMOUNT = WithJsonSchema({"type": ["string", "number"]})
_NAME = {"type": "string", "minLength": 1}

Name = Annotated[str, Field(min_length=1)]
Names = Annotated[
    tuple[Name, ...],
    BeforeValidator(as_list),
    WithJsonSchema({"anyOf": [_NAME, {"type": "array", "items": _NAME}]}),
]
Duration = Annotated[float, Field(gt=0), BeforeValidator(parse_duration), _AMOUNT]
DurationOrZero = Annotated[float, BeforeValidator(parse_duration), _AMOUNT]
Size = Annotated[int, Field(gt=0), BeforeValidator(_size), _AMOUNT]
FilePath = Annotated[Path, AfterValidator(_beside_its_file)]
