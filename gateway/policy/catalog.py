"""What exists outside the policy, for checking the names in it."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from gateway.config.settings import Settings
from gateway.config.values import Globs, is_glob
from gateway.core.json import JsonObject
from gateway.core.tool import ToolLike


class Catalog:
    """`complete` is false when a source could not be asked. `settings` is None when they have faults."""

    def __init__(self, settings: Settings | None, tools: Mapping[str, ToolLike], complete: bool) -> None:
        self.settings = settings
        self.tools = tools
        self.complete = complete
        self.matching = cache(self._matching)
        sources = settings.tools if settings else {}
        seen = {tool.source for tool in tools.values()}
        unseen = tuple(source.prefix or "" for name, source in sources.items() if name not in seen)
        self._unseen_prefixes = () if complete else unseen or ("",)

    def may_be_unseen(self, pattern: str) -> bool:
        """Whether a source that could not be asked may have such a tool."""
        return not self.complete and (is_glob(pattern) or pattern.startswith(self._unseen_prefixes))

    def is_whole(self, patterns: tuple[str, ...]) -> bool:
        """Whether `matching` has every tool that the patterns can mean."""
        return all(pattern in self.tools or not self.may_be_unseen(pattern) for pattern in patterns)

    def _matching(self, patterns: tuple[str, ...]) -> tuple[ToolLike, ...]:
        globs = Globs(patterns)
        return tuple(tool for name, tool in self.tools.items() if name in globs)


def parameters(tool: ToolLike) -> JsonObject:
    return tool.definition.get("parameters") or {}


def arguments(tool: ToolLike) -> JsonObject:
    """The schema of each argument that the policy sees: the model's and the bound ones."""
    return dict.fromkeys(tool.bound, True) | properties(parameters(tool))


def properties(schema: Any) -> JsonObject:
    return schema.get("properties", {}) if isinstance(schema, dict) else {}


def is_open(schema: Any) -> bool:
    """Whether an object of this schema may have keys beyond its `properties`."""
    wider = ("additionalProperties", "patternProperties", "anyOf", "oneOf", "allOf", "$ref")
    return not isinstance(schema, dict) or any(schema.get(key, False) is not False for key in wider)
