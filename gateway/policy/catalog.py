"""What exists outside the policy, for checking the names and the types in it."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from gateway.config.settings import Settings
from gateway.config.sources import is_url
from gateway.config.values import Globs, is_glob
from gateway.core.cel.references import ITEM, Path
from gateway.core.json import JsonObject
from gateway.core.tool import ToolLike

History = Mapping[str, tuple[Mapping[str, str], ...]]
"""The last lists of each remote source, newest first. A list has each tool's name by its original name."""

_LISTS_KEPT = 10


class Catalog:
    """A source is remote if it can change its tools while the files stay the same.

    `unlisted` names the sources whose tools are not known. `settings` is None when they have faults.
    """

    def __init__(
        self,
        settings: Settings | None,
        tools: Mapping[str, ToolLike],
        unlisted: Collection[str] = (),
        history: History | None = None,
    ) -> None:
        self.settings = settings
        self.tools = tools
        self.unlisted = frozenset(unlisted)
        sources = settings.tools if settings else {}
        self.remote = dict.fromkeys(unlisted, "") | {
            name: source.prefix or ""
            for name, source in sources.items()
            if source.mcp or is_url(source.openapi or "")
        }
        """The prefix of each remote source."""
        self.history: History = {
            name: self._lists(name, (history or {}).get(name, ())) for name in self.remote
        }
        lists = [listed for lists in self.history.values() for listed in reversed(lists)]
        spellings = [pair for listed in lists for pair in listed.items()]
        spellings += [(tool.original_name, tool.name) for tool in tools.values()]
        self.tool_names = {original: name for original, name in spellings if original != name}
        """The name of each tool that its source spells in another way, by that spelling."""
        self.matching = cache(self._matching)

    @classmethod
    def unknown(cls, settings: Settings | None, tools: Mapping[str, ToolLike] = {}) -> "Catalog":
        """For when there may be any tool beside these, as if from a source without a name that is down."""
        return cls(settings, tools, unlisted=[""])

    def with_settings(self, settings: Settings) -> "Catalog":
        return Catalog(settings, self.tools, self.unlisted, self.history)

    def with_tools(self, tools: Mapping[str, ToolLike], unlisted: Collection[str]) -> "Catalog":
        """A source that has gone down keeps its last tools, so that no fault comes or goes with an outage."""
        kept = {name: tool for name, tool in self.tools.items() if tool.source in unlisted}
        return Catalog(self.settings, kept | dict(tools), self.unlisted.intersection(unlisted), self.history)

    def may_have(self, pattern: str) -> frozenset[str]:
        """The remote sources whose prefix allows such a tool."""
        start = re.split(r"[*?\[]", pattern)[0]
        return frozenset(
            name
            for name, prefix in self.remote.items()
            if start.startswith(prefix) or (is_glob(pattern) and prefix.startswith(start))
        )

    def sources_behind(self, patterns: tuple[str, ...]) -> frozenset[str]:
        """The remote sources that have tools for these patterns, or may turn out to."""
        open_ended = [pattern for pattern in patterns if is_glob(pattern) or not self.matching((pattern,))]
        unseen = {source for pattern in open_ended for source in self.may_have(pattern) & self.unlisted}
        return frozenset(unseen | ({tool.source for tool in self.matching(patterns)} & self.remote.keys()))

    def is_whole(self, patterns: tuple[str, ...]) -> bool:
        """Whether `matching` has every tool that the patterns can mean."""
        return self.sources_behind(patterns).isdisjoint(self.unlisted)

    def binds(self, tool: ToolLike, name: str) -> bool:
        """Whether its source fills this name in, at any depth. The tool's schema then lacks it."""
        source = self.settings.tools.get(tool.source) if self.settings else None
        return source is not None and name in source.bind

    def of_sources(self, sources: Collection[str]) -> list[ToolLike]:
        return [tool for tool in self.tools.values() if tool.source in sources]

    def _matching(self, patterns: tuple[str, ...]) -> tuple[ToolLike, ...]:
        if not any(map(is_glob, patterns)):
            names = dict.fromkeys(self.tool_names.get(name, name) for name in patterns)
            return tuple(self.tools[name] for name in names if name in self.tools)
        globs = Globs(patterns)
        return tuple(t for t in self.tools.values() if t.name in globs or t.original_name in globs)

    def _lists(self, source: str, earlier: tuple[Mapping[str, str], ...]) -> tuple[Mapping[str, str], ...]:
        if source in self.unlisted:
            return earlier
        latest = {tool.original_name: tool.name for tool in self.of_sources([source])}
        return (latest, *(listed for listed in earlier if listed != latest))[:_LISTS_KEPT]


def parameters(tool: ToolLike) -> JsonObject:
    return tool.definition.get("parameters") or {}


def arguments(tool: ToolLike) -> JsonObject:
    """The schema of each argument that the policy sees: the model's and the bound ones."""
    return dict.fromkeys(tool.bound, True) | properties(parameters(tool))


def properties(schema: Any) -> JsonObject:
    return schema.get("properties", {}) if isinstance(schema, dict) else {}


def schemas_at(tool: ToolLike, path: Path) -> list[JsonObject]:
    """A value at this path of the arguments fits one of these schemas. Empty if there can be no value."""
    found = [parameters(tool) | {"type": "object", "properties": arguments(tool)}]
    for step in path:
        found = list(_branches(below for schema in found for below in _below(schema, step)))
    return found


def types_of(schema: JsonObject) -> list[str]:
    """Empty if it names none, and so allows all."""
    stated = schema.get("type", [])
    return stated if isinstance(stated, list) else [stated]


def _branches(schemas: Iterable[Any]) -> Iterator[JsonObject]:
    for schema in schemas:
        if not isinstance(schema, dict):
            yield {}
        elif (options := schema.get("anyOf") or schema.get("oneOf")) and not types_of(schema):
            yield from _branches(options)
        else:
            yield schema


def _below(schema: JsonObject, step: str) -> list[Any]:
    types = types_of(schema)
    if step == ITEM:
        return [schema.get("items") if types == ["array"] and "prefixItems" not in schema else True]
    if step in properties(schema):
        return [properties(schema)[step]]
    wider = ("additionalProperties", "patternProperties", "anyOf", "oneOf", "allOf", "$ref")
    is_open = "properties" not in schema or any(schema.get(key, False) is not False for key in wider)
    return [True] if is_open and (not types or "object" in types) else []
