"""Which tools a model is offered: the client's own, and ours for the user's roles."""

import logging
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import chain, islice

from cachetools import LRUCache
from msgspec import Raw

from gateway.config.values import Globs
from gateway.core.errors import BadRequest
from gateway.core.json import JsonObject, encode
from gateway.runtime.context import RequestContext
from gateway.runtime.snapshot import Snapshot
from gateway.telemetry.telemetry import Telemetry
from gateway.tools.base import Tool
from gateway.tools.toolbox import Toolbox
from gateway.turn.answers import user_words
from gateway.turn.request import CLIENTS_KINDS, TurnRequest, is_provider_tool
from gateway.turn.search import Catalog, SearchTool, ToolSearch, names_in
from gateway.turn.transcript import Step

log = logging.getLogger(__name__)

_PROVIDER_FIELDS = {"web_search_options": "web_search", "mcp_servers": "mcp"}
_TOOL_FIELDS = frozenset({"tools", *_PROVIDER_FIELDS})

_OPENINGS = 8
"""How many of a conversation's first messages are tried for words that find a tool."""


class Menu:
    """Our tools for one set of roles on one model. Each is encoded once."""

    def __init__(self, tools: Mapping[str, Tool]) -> None:
        self.tools = tools
        self._encoded: dict[str, Raw] = {}

    def encoded(self, name: str) -> Raw:
        if name not in self._encoded:
            self._encoded[name] = _encoded(self.tools[name])
        return self._encoded[name]

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(self.tools)

    @cached_property
    def whole(self) -> Raw:
        return Raw(encode(list(map(self.encoded, self.tools))))


class Offer:
    """The tools that one turn's model is shown. Which are permitted is the executor's to say.

    Past `loop.tools_shown`, those of ours are the best matches for the conversation's first words, and then
    all that its searches have found. So the list stays as it is from turn to turn, and only grows at its end.
    """

    def __init__(
        self,
        request: TurnRequest,
        context: RequestContext,
        menu: Menu,
        theirs: frozenset[str],
        search: ToolSearch,
    ) -> None:
        self.theirs = theirs
        policy, roles = context.snapshot.policy, context.caller.user.roles
        self.ruled: frozenset[str] = frozenset()
        """Those of the client's tools that a rule covers."""
        if policy.rules_clients:
            self.ruled = frozenset(name for name in theirs if policy.rules_for(roles, name, True))
        self.forced = _forces_a_tool(request.fields.get("tool_choice"))
        """Whether the client demands a call."""
        self.tools_off = context.caller.side_task or request.fields.get("tool_choice") == "none"
        self._fields = request.fields
        self._messages = request.messages
        self._menu = menu
        self._client_tools = request.fields.get("tools") or []
        self.clashes = menu.tools.keys() & theirs
        """The client's tools that take the place of ours."""
        self._room = context.settings.loop.tools_shown - len(self._client_tools)
        count = len(menu.tools) - len(self.clashes)
        self.has_ours = not self.tools_off and count > 0 and self._room > 0
        self._search: SearchTool | None = None
        if self.has_ours and count > self._room:
            self._search = SearchTool(search, context, menu.catalog, theirs)
            context.own_tools[self._search.name] = self._search
        self._first: list[str] = []

    def is_judged(self, tool: str) -> bool:
        """Whether a call of it goes to the executor."""
        return tool not in self.theirs or tool in self.ruled

    async def prepare(self) -> None:
        if self._search:
            for words in islice(filter(None, map(user_words, self._messages)), _OPENINGS):
                if found := await self._search.find(words):
                    self._first = found
                    break

    def fields(self, steps: Iterable[Step]) -> tuple[JsonObject, dict[str, tuple[str, ...]] | None]:
        """The request's fields, with both kinds of tool in them; and `RoundRequest.found`."""
        if not self.has_ours:
            return self._fields if self._client_tools else _without_tool_options(self._fields), None
        added = None
        if self._search:
            searches = self._searches(self._search.name, steps)
            shown = self._shown(searches)
            ours = [_encoded(self._search), *map(self._menu.encoded, shown)]
            added = self._added(searches, shown)
        elif self._client_tools:
            ours = [self._menu.encoded(name) for name in self._menu.tools if name not in self.theirs]
        else:
            return {**self._fields, "tools": self._menu.whole}, None
        return {**self._fields, "tools": [*self._client_tools, *ours]}, added

    def _added(self, searches: Mapping[str, list[str]], shown: list[str]) -> dict[str, tuple[str, ...]]:
        """The tools that each search has added to the list, by its call's id."""
        new = set(shown).difference(self._demanded(), self._first)
        added = {}
        for call_id, names in searches.items():
            added[call_id] = tuple(name for name in names if name in new)
            new.difference_update(names)
        return added

    def _searches(self, search: str, steps: Iterable[Step]) -> dict[str, list[str]]:
        calls = ((step, call) for step in steps for call in step.message.calls if call.name == search)
        return {call.id: names_in(step.results.get(call.id, "")) for step, call in calls}

    def _shown(self, searches: Mapping[str, list[str]]) -> list[str]:
        """Where the room is short, the newest finds stay, and of one search the best."""
        finds = [[*self._demanded(), *self._first], *searches.values()]
        by_rank = (name for names in [self._demanded(), *reversed(finds)] for name in names)
        usable = dict.fromkeys(n for n in by_rank if n in self._menu.tools and n not in self.theirs)
        kept = set(islice(usable, self._room - 1))
        return [name for name in dict.fromkeys(chain.from_iterable(finds)) if name in kept]

    def _demanded(self) -> list[str]:
        match self._fields.get("tool_choice"):
            case {"function": {"name": str(name)}}:
                return [name]
        return []


class Offers:
    def __init__(self, toolbox: Toolbox, search: ToolSearch, telemetry: Telemetry) -> None:
        self._toolbox = toolbox
        self._search = search
        self._telemetry = telemetry
        self._tools = toolbox.offered
        self._menus: LRUCache[object, Menu] = LRUCache(1024)
        self._clashes: LRUCache[str, None] = LRUCache(1024)

    def permitted(self, context: RequestContext) -> list[Tool]:
        return list(self._menu(context).tools.values())

    def search_tool(self, context: RequestContext) -> Tool | None:
        """For a caller that is no model of ours: the search, if its tools are too many to list."""
        menu = self._menu(context)
        if len(menu.tools) <= context.settings.loop.tools_shown:
            return None
        tool = SearchTool(self._search, context, menu.catalog, (), schemas=True)
        context.own_tools[tool.name] = tool
        return tool

    def make(self, request: TurnRequest, context: RequestContext) -> Offer:
        menu, theirs = self._menu(context), _client_names(request, context.snapshot)
        offer = Offer(request, context, menu, theirs, self._search)
        if offer.has_ours and (request.fields.get("n") or 1) > 1:
            message = (
                'n above 1 cannot be used while the gateway offers tools. Send tool_choice: "none", or n: 1.'
            )
            raise BadRequest(message, code="unsupported_value", param="n")
        if offer.ruled and (request.fields.get("n") or 1) > 1:
            message = (
                f'n above 1 cannot be used with the tool "{min(offer.ruled)[:64]}", which the policy covers.'
            )
            raise BadRequest(message, code="unsupported_value", param="n")
        if not offer.tools_off and offer.clashes:
            self._report(offer.clashes)
        return offer

    def _report(self, clashes: set[str]) -> None:
        self._telemetry.count("tool_clash")
        for name in clashes:
            if name not in self._clashes:
                self._clashes[name] = None
                log.warning("A client's tool %r takes the place of ours. Give our source a prefix.", name)

    def _menu(self, context: RequestContext) -> Menu:
        if self._tools is not self._toolbox.offered:
            self._tools = self._toolbox.offered
            self._menus.clear()
        snapshot, model = context.snapshot, context.settings.models.get(context.record.model)
        key = snapshot.policy.version, snapshot.tools, context.caller.user.roles, model and model.tools
        if (menu := self._menus.get(key)) is None:
            names = (name for name in self._tools if name in snapshot.tools and context.may_use(name))
            menu = self._menus[key] = Menu({name: self._tools[name] for name in names})
        return menu


def _encoded(tool: Tool) -> Raw:
    return Raw(encode({"type": "function", "function": tool.definition}))


def _forces_a_tool(choice: object) -> bool:
    if isinstance(choice, dict) and isinstance(allowed := choice.get("allowed_tools"), dict):
        return allowed.get("mode") == "required"
    return choice == "required" or isinstance(choice, dict)


def _without_tool_options(fields: JsonObject) -> JsonObject:
    """A client may send these for our tools' sake, and OpenAI refuses them in a request that has no tools."""
    kept = {name: value for name, value in fields.items() if name != "parallel_tool_calls"}
    if kept.get("tool_choice") in ("none", "auto"):
        del kept["tool_choice"]
    return kept


def provider_tools(request: TurnRequest) -> list[str]:
    """The types of the tools that the client wants the provider to run."""
    hosted = [kind for field, kind in _PROVIDER_FIELDS.items() if request.fields.get(field) is not None]
    return hosted + [
        str(tool["type"]) for tool in request.fields.get("tools") or () if is_provider_tool(tool)
    ]


def _client_names(request: TurnRequest, snapshot: Snapshot) -> frozenset[str]:
    """The names of the client's own tools. One that the provider would run outside the policy is refused."""
    if _TOOL_FIELDS.isdisjoint(request.fields):
        return frozenset()
    names = set()
    for position, tool in enumerate(request.fields.get("tools") or ()):
        kind = str(tool.get("type", "function"))
        if kind not in CLIENTS_KINDS:
            if not is_provider_tool(tool):
                names.add(str(tool.get("name")))
        elif isinstance(tool.get(kind), dict) and isinstance(name := tool[kind].get("name"), str):
            names.add(name)
        else:
            param = f"tools[{position}].{kind}.name"
            raise BadRequest(f"{param} is missing, or is not text.", code="invalid_value", param=param)
    for kind in provider_tools(request):
        if kind not in Globs(snapshot.settings.models[request.model].provider_tools):
            message = (
                f'The provider would run a tool of type "{kind[:64]}" outside the gateway\'s policy. '
                f"An operator can allow it in models.{request.model}.provider_tools."
            )
            raise BadRequest(message, code="unsupported_tool", param="tools")
    return frozenset(names)
