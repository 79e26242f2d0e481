"""A round's tools in a form that its backend takes, and the way back from that form to the real names."""

import hashlib
import re
from collections.abc import Container, Iterable
from functools import cached_property
from threading import Lock
from typing import Any

from cachetools import LRUCache, cached
from msgspec import Raw, Struct

from gateway.backends.fit.parts import MARKER
from gateway.backends.fit.rules import Rules
from gateway.backends.fit.schemas import plain
from gateway.backends.objects import without
from gateway.core.json import JsonObject, as_text, decode, encode
from gateway.core.units import KIB, MIB

_LONGEST_NAME = 64
_TOOL_NAME = re.compile(r"[A-Za-z_][\w-]{0,63}", re.ASCII)
_PARAMETER_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
_ONLY_ANTHROPICS = ("allowed_callers", "defer_loading", "eager_input_streaming", "input_examples", "strict")

INPUT = "input"
"""The one parameter of a function that stands in for a custom tool."""


class OfferedTool(Struct, frozen=True):
    name: str
    alias: str
    """The name that the model sees."""
    schema: Any = None
    aliases: dict[str, str] = {}
    """By their real names, those of its parameters that the model sees under another."""
    emulated: bool = False
    """It is a custom tool, offered as a function."""


class Toolset:
    """Shared between requests, so nothing may change it or its definitions."""

    def __init__(self, tools: list[JsonObject], rules: Rules, size: int) -> None:
        self.size = size
        self.definitions: list[JsonObject] = []
        self.by_name: dict[str, OfferedTool] = {}
        self.by_alias: dict[str, OfferedTool] = {}
        self._rules = rules
        self._aliases = _aliases(filter(None, map(name_of, tools)), _TOOL_NAME)
        for tool in tools:
            if name := name_of(tool):
                self._add(name, tool)
            elif rules.provider_tools and rules.provider_tools.fullmatch(str(tool.get("type"))):
                self.definitions.append(tool)

    @cached_property
    def encoded(self) -> Raw:
        return Raw(encode(self.definitions))

    def alias(self, name: str) -> str:
        """Also of a name that is no longer on offer, or that a model made up."""
        if tool := self.by_name.get(name):
            return tool.alias
        return name if _TOOL_NAME.fullmatch(name) else _portable(name, self.by_alias)

    def streamable(self, names: Iterable[str]) -> dict[str, str]:
        """By alias, the names of those tools whose arguments need no way back."""
        tools = filter(None, map(self.by_name.get, names))
        return {tool.alias: tool.name for tool in tools if not (tool.aliases or tool.emulated)}

    def _add(self, name: str, tool: JsonObject) -> None:
        rules, alias, kind = self._rules, self._aliases.get(name, name), tool.get("type", "function")
        definition = tool.pop(kind) | {"name": alias}
        if kind == "function":
            schema = definition.get("parameters")
            offered = OfferedTool(name, alias, schema, _fit_parameters(definition, rules))
        else:
            offered = OfferedTool(name, alias, emulated=not rules.custom_tools)
            if offered.emulated:
                kind, definition = "function", _as_function(definition)
        if marker := definition.pop(MARKER, None):
            tool[MARKER] = marker
        if rules.cache_markers == "drop":
            tool.pop(MARKER, None)
        if rules.api != "messages":
            tool = without(tool, *_ONLY_ANTHROPICS)
        self.by_name[name] = self.by_alias[alias] = offered
        self.definitions.append(tool | {"type": kind, kind: definition})


def toolset_of(tools: object, rules: Rules) -> Toolset:
    """A conversation offers the same tools in every round, so the work is done once."""
    return _toolset(encode(tools or []), rules)


@cached(LRUCache(8 * MIB, lambda toolset: max(toolset.size, 16 * KIB)), lock=Lock())
def _toolset(encoded: bytes, rules: Rules) -> Toolset:
    return Toolset(decode(encoded), rules, len(encoded))


def name_of(tool: object) -> str | None:
    """Of a function or a custom tool, or of a choice of one."""
    kind = tool.get("type", "function") if isinstance(tool, dict) else None
    match tool.get(kind) if isinstance(tool, dict) and kind in ("function", "custom") else None:
        case {"name": str(name)}:
            return name
    return None


def _fit_parameters(function: JsonObject, rules: Rules) -> dict[str, str]:
    """Changes the function, and returns the aliases of its parameters."""
    schema = function.get("parameters")
    if rules.plain_schemas:
        schema = function["parameters"] = plain(schema if isinstance(schema, dict) else {})
    if rules.claude:
        function.pop("strict", None)  # Claude's strict mode refuses schemas that OpenAI's takes.
    if not (isinstance(schema, dict) and isinstance(properties := schema.get("properties"), dict)):
        return {}
    if aliases := _aliases(properties, _PARAMETER_NAME):
        renamed: JsonObject = {"properties": {aliases.get(k, k): v for k, v in properties.items()}}
        if isinstance(required := schema.get("required"), list):
            renamed["required"] = [aliases.get(str(name), name) for name in required]
        function["parameters"] = schema | renamed
    return aliases


def _as_function(custom: JsonObject) -> JsonObject:
    description = "The tool's whole input, as plain text."
    match custom.pop("format", None):
        case {"grammar": {"syntax": syntax, "definition": grammar}}:
            description += f" It must follow this {syntax} grammar:\n{as_text(grammar)}"
    properties = {INPUT: {"type": "string", "description": description}}
    return custom | {"parameters": {"type": "object", "properties": properties, "required": [INPUT]}}


def _aliases(names: Iterable[str], allowed: re.Pattern[str]) -> dict[str, str]:
    """For the names that are not allowed. No alias is another's, or a real name."""
    taken, aliases = set(names), {}
    for name in sorted(name for name in taken if not allowed.fullmatch(name)):
        aliases[name] = _portable(name, taken)
        taken.add(aliases[name])
    return aliases


def _portable(name: str, taken: Container[str]) -> str:
    alias = re.sub(r"[^\w-]+", "_", name, flags=re.ASCII).strip("_")
    if not alias[:1].isalpha():
        alias = f"_{alias}"
    while alias in taken or len(alias) > _LONGEST_NAME:
        mark = hashlib.sha256(encode([name, alias])).hexdigest()[:6]
        alias = f"{alias[: _LONGEST_NAME - 7]}_{mark}"
    return alias
