"""The one YAML reader: plain data with the place of every value.

It builds on libyaml's events, which makes it fast enough for ten thousand keys. Scalars follow YAML 1.2, so
`no` is a word; keys are always text. No message quotes a value, which may be a secret.
"""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from gateway.core.errors import ConfigError, Fault
from gateway.core.units import MIB

MOST_BYTES = 8 * MIB
MOST_NODES = 500_000
"""Keys and values. Each takes a few hundred bytes to hold, however short it is."""
MOST_DEPTH = 64

Place = tuple[int, int]
KeyPath = Sequence[str | int]
Stamp = tuple[int, ...] | None

_WORDS = {
    spelling: value
    for word, value in {"true": True, "false": False, "null": None, "~": None, "": None}.items()
    for spelling in (word, word.title(), word.upper())
}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,19})(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
_NAME = re.compile(r"[\w./{}-]+")
_NO_BREAK = re.compile(r"(^ *-?|:)\xa0")
_QUOTE = "put the value in quotes"
_CURES = {
    "\t": "indent with spaces, not tabs",
    "${": 'inside { } or [ ], write "${NAME}" in quotes',
    "`": "remove the backticks",
    "*": f"if it starts with *, {_QUOTE}",
    "": f"check the indentation, and {_QUOTE} if it holds a colon or starts with punctuation",
}


class Document:
    """Raises `ConfigError` if the text cannot be read. Faults that leave it readable are in `faults`."""

    def __init__(self, content: bytes | str, name: str, stamp: Stamp = None) -> None:
        self.name = name
        self.stamp = stamp
        self.faults: list[Fault] = []
        self.value: Any = None
        self._places: dict[int, dict[Any, tuple[Place, Place]]] = {}
        self._anchors: dict[str, tuple[Any, int, int, int]] = {}
        self._size = self._nodes = self._deepest = 0
        raw = content.encode() if isinstance(content, str) else content
        if len(raw) > MOST_BYTES:
            raise self._stop((0, 0), "the file is larger than 8 MiB")
        try:
            self._read(yaml.parse(raw, Loader=yaml.CBaseLoader))
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, raw) from None
        except yaml.reader.ReaderError as error:
            line = raw.count(b"\n", 0, error.position) + 1
            column = error.position - raw.rfind(b"\n", 0, error.position)
            raise self._stop((line, column), f"{error.reason}; save the file as UTF-8 text") from None

    def follow(self, path: KeyPath) -> tuple[KeyPath, Any]:
        """The parts of a path that are in the file, and the value that they lead to."""
        present, value = [], self.value
        for part in path:
            if part in self._places.get(id(value), ()):
                present.append(part)
                value = value[part]
        return present, value

    def fault(self, path: KeyPath, message: str, *, at_key: bool = False) -> Fault:
        """A fault at the value that `path` leads to, or as near to it as the file goes."""
        path, value = self.follow(path)
        if not path:
            return Fault(self.name, 1, 1, message)
        key_place, value_place = self._places[id(self.follow(path[:-1])[1])][path[-1]]
        at_key = at_key or isinstance(value, dict | list | None)
        return Fault(self.name, *(key_place if at_key else value_place), message)

    def _read(self, events: Iterator[Any]) -> None:
        starts = (event for event in events if isinstance(event, yaml.DocumentStartEvent))
        if next(starts, None):
            self.value = self._node(next(events), events, 0)
        for start in starts:
            if not (isinstance(event := next(events), yaml.ScalarEvent) and event.value == ""):
                raise self._stop(_place(start), 'a second document starts here; remove the "---"')

    def _node(self, event: Any, events: Iterator[Any], depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        if event.tag is not None:
            raise self._stop(_place(event), f'"!" starts a YAML tag, and tags are not allowed; {_QUOTE}')
        size, nodes, deepest, self._deepest = self._size, self._nodes, self._deepest, 0
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            self._grow(event, len(event.value) + 1, 1, depth)
            value = event.value if event.style else _plain(event.value)
        else:
            self._grow(event, 2, 1, depth)
            build = self._mapping if isinstance(event, yaml.MappingStartEvent) else self._sequence
            value, places = build(events, depth + 1)
            self._places[id(value)] = places
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - size, self._nodes - nodes, self._deepest - depth
        self._deepest = max(self._deepest, deepest)
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise self._stop(_place(event), f'"*" starts a YAML alias, and this one has no anchor; {_QUOTE}')
        value, size, nodes, height = self._anchors[event.anchor]
        self._grow(event, size, nodes, depth + height)
        return value

    def _grow(self, event: Any, size: int, nodes: int, depth: int) -> None:
        self._size += size
        self._nodes += nodes
        self._deepest = max(self._deepest, depth)
        if self._size > MOST_BYTES:
            raise self._stop(_place(event), "with its aliases expanded, the file is larger than 8 MiB")
        if self._nodes > MOST_NODES:
            message = f"with its aliases expanded, the file has more than {MOST_NODES:,} keys and values"
            raise self._stop(_place(event), message)
        if depth > MOST_DEPTH:
            raise self._stop(_place(event), f"the file is nested more than {MOST_DEPTH} deep")

    def _sequence(self, events: Iterator[Any], depth: int) -> tuple[Any, dict[Any, tuple[Place, Place]]]:
        items: list[Any] = []
        places = {}
        while not isinstance(event := next(events), yaml.SequenceEndEvent):
            places[len(items)] = (_place(event),) * 2
            items.append(self._node(event, events, depth))
        return items, places

    def _mapping(self, events: Iterator[Any], depth: int) -> tuple[Any, dict[Any, tuple[Place, Place]]]:
        items: dict[str, Any] = {}
        places: dict[str, tuple[Place, Place]] = {}
        while not isinstance(key := next(events), yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent):
                raise self._stop(_place(key), f'a key must be text; if this is a "{{{{ … }}}}", {_QUOTE}')
            self._node(key, events, depth)
            value = self._node(event := next(events), events, depth)
            if key.value in places:
                named = f'the key "{key.value}"' if _NAME.fullmatch(key.value) else "this key"
                message = f"{named} is already on line {places[key.value][0][0]}"
                self.faults.append(Fault(self.name, *_place(key), message))
            else:
                items[key.value], places[key.value] = value, (_place(key), _place(event))
        if "<<" in items:
            self._merge(items, places)
        return items, places

    def _merge(self, items: dict[str, Any], places: dict[str, tuple[Place, Place]]) -> None:
        merged, (place, _) = items.pop("<<"), places.pop("<<")
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise self._stop(place, '"<<" takes a mapping, or a list of them')
            for key in [key for key in other if key not in items]:
                items[key], places[key] = other[key], self._places[id(other)][key]

    def _syntax_error(self, error: yaml.MarkedYAMLError, raw: bytes) -> ConfigError:
        line, column = (error.problem_mark.line, error.problem_mark.column) if error.problem_mark else (0, 0)
        lines = [text.decode(errors="replace") for text in raw.splitlines()[: line + 1]]
        near = "".join(lines[line:])[max(column - 1, 0) : column + 1]
        cure = next(cure for sign, cure in _CURES.items() if sign in near)
        if pasted := [number for number, text in enumerate(lines, 1) if _NO_BREAK.search(text)]:
            cure = f"line {pasted[0]} has a no-break space where YAML needs a plain one"
        context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        return self._stop((line + 1, column + 1), f"not valid YAML: {error.problem}{context}; {cure}")

    def _stop(self, place: Place, message: str) -> ConfigError:
        return ConfigError([*self.faults, Fault(self.name, *place, message)])


def read_yaml(path: Path, name: str = "") -> Document:
    """Raises `ConfigError`."""
    name, stamp = name or str(path), stamp_of(path)
    try:
        with path.open("rb") as file:
            return Document(file.read(MOST_BYTES + 1), name, stamp)
    except OSError as error:
        raise ConfigError([Fault(name, 0, 0, f"cannot be read: {error.strerror}")]) from None


def stamp_of(path: Path) -> Stamp:
    """Changes when the file is edited or replaced, or a link on the way to it is."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def parse_yaml(content: bytes | str, name: str) -> Any:
    """The data alone. Raises `ConfigError` for any fault."""
    document = Document(content, name)
    if document.faults:
        raise ConfigError(document.faults)
    return document.value


def _place(event: Any) -> Place:
    return event.start_mark.line + 1, event.start_mark.column + 1


def _plain(text: str) -> Any:
    """A number with a leading zero stays text, as a key or a postal code must."""
    if not (number := _NUMBER.fullmatch(text)):
        return _WORDS.get(text, text)
    if not number.lastindex:
        return int(text)
    return value if math.isfinite(value := float(text)) else text
