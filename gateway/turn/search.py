"""The tool by which a model finds ours when they are too many to show."""

import asyncio
import logging
import math
import time
from collections.abc import Container, Mapping, Sequence
from typing import TYPE_CHECKING

import msgspec
from cachetools import LRUCache
from msgspec import Struct

from gateway.config.models import ModelSettings
from gateway.core.errors import GatewayError, InvalidArguments
from gateway.core.json import JsonObject
from gateway.core.records import RoundRecord
from gateway.core.tasks import stop
from gateway.core.user import User
from gateway.runtime.context import RequestContext
from gateway.runtime.quota import Quota
from gateway.runtime.snapshot import Snapshot
from gateway.tools.base import Context, Tool
from gateway.tools.toolbox import Toolbox

if TYPE_CHECKING:
    from gateway.tools.index import Positions, Scores, ToolIndex

log = logging.getLogger(__name__)

NAMES = ("search_tools", "search_gateway_tools")
"""The second is for when a client or a source has a tool of the first name."""

MOST_FOUND = 10

_LONGEST_QUERY = 2000
_LONGEST_DESCRIPTION = 200
_BATCH = 64
_QUERY_TIMEOUT = 5.0
_RETRY_AFTER = 60.0


class Catalog:
    """The tools that one set of roles has on one model."""

    def __init__(self, tools: Mapping[str, Tool]) -> None:
        self.tools = tools
        self.answers: LRUCache[str, list[str]] = LRUCache(256)
        """By query. A conversation's first words are searched again on each of its turns."""
        self._positions: tuple[ToolIndex, Positions] | None = None

    def positions_in(self, index: "ToolIndex") -> "Positions":
        if self._positions is None or self._positions[0] is not index:
            self._positions = index, index.positions(self.tools)
        return self._positions[1]


class ToolSearch:
    def __init__(self, toolbox: Toolbox, quota: Quota) -> None:
        self._toolbox = toolbox
        self._quota = quota
        self._indexed: tuple[Mapping[str, Tool], asyncio.Future[ToolIndex]] | None = None
        self._embeddings: _Embeddings | None = None

    async def close(self) -> None:
        await stop(self._embeddings.task if self._embeddings else None)

    async def find(self, context: RequestContext, catalog: Catalog, query: str) -> list[str]:
        """The names of the best matches. Until the embeddings are there, or if they fail, by words alone."""
        query = query[:_LONGEST_QUERY]
        if (names := catalog.answers.get(query)) is not None:
            return names
        index = await self._index()
        model = context.settings.tool_search.embeddings
        similarity = await self._similarity(context, index, model, query) if model else None
        names = index.search(query, catalog.positions_in(index), MOST_FOUND, similarity)
        catalog.answers[query] = names
        return names

    async def _index(self) -> "ToolIndex":
        tools = self._toolbox.offered
        if self._indexed is None or self._indexed[0] is not tools:
            self._indexed = tools, asyncio.get_running_loop().run_in_executor(None, _make_index, tools)
        built = self._indexed[1]
        return built.result() if built.done() else await asyncio.shield(built)

    async def _similarity(
        self, context: RequestContext, index: "ToolIndex", model: str, query: str
    ) -> "Scores | None":
        """How close the query is in meaning to each tool."""
        if self._embeddings is None or self._embeddings.is_stale(index, context.settings.models[model]):
            self._embeddings = _Embeddings(context, index, model, self._embeddings)
        if (tools := self._embeddings.matrix) is None:
            return None
        try:
            async with self._quota.metered(context, "embeddings", model) as record:
                async with asyncio.timeout(_QUERY_TIMEOUT):
                    [vector] = await _embed(context.snapshot, [query], record)
            return tools @ vector
        except (GatewayError, ValueError, TimeoutError):
            return None  # The span and the log line of a failed request say why.


class _Embeddings:
    """One model's vectors for the tools of one index. Making this starts to fetch them."""

    def __init__(
        self, context: RequestContext, index: "ToolIndex", model: str, previous: "_Embeddings | None"
    ) -> None:
        self.matrix: Scores | None = None
        """A row for each tool, once all are there."""
        self._index = index
        self._model: ModelSettings = context.settings.models[model]
        self._retry_at = math.inf
        self._by_text: dict[str, Scores] = {}
        if previous:
            previous.task.cancel()
            if previous._model == self._model:  # A changed source costs only its own changes.
                known = previous._by_text
                self._by_text = {text: known[text] for text in index.texts if text in known}
        # The tools are nobody's request, so they count against no user's limits.
        record = RoundRecord(trace=context.record.trace, user=User("gateway"), model=model, started=0.0)
        self.task: asyncio.Task[None] = asyncio.create_task(self._fetch(context.snapshot, record))

    def is_stale(self, index: "ToolIndex", model: ModelSettings) -> bool:
        return index is not self._index or model != self._model or time.monotonic() >= self._retry_at

    async def _fetch(self, snapshot: Snapshot, record: RoundRecord) -> None:
        import numpy as np

        missing = [text for text in dict.fromkeys(self._index.texts) if text not in self._by_text]
        try:
            for start in range(0, len(missing), _BATCH):
                texts = missing[start : start + _BATCH]
                self._by_text.update(zip(texts, await _embed(snapshot, texts, record), strict=True))
            self.matrix = np.stack([self._by_text[text] for text in self._index.texts])
        except (GatewayError, ValueError) as error:
            self._retry_at = time.monotonic() + _RETRY_AFTER
            message = 'Tools are searched by words alone: the model "%s" did not embed them. %s'
            log.error(message, record.model, error)


class SearchTool:
    """`search_tools`, for one request. With `schemas`, its result is all that a caller needs for a call."""

    source = "gateway"
    read_only = True
    bound = ()
    secret_keys: frozenset[str] = frozenset()
    fingerprint = "search"
    timeout = None

    def __init__(
        self,
        search: ToolSearch,
        context: RequestContext,
        catalog: Catalog,
        taken: Container[str],
        *,
        schemas: bool = False,
    ) -> None:
        is_taken = NAMES[0] in taken or NAMES[0] in catalog.tools
        self.name = self.original_name = NAMES[1] if is_taken else NAMES[0]
        self._search = search
        self._context = context
        self._catalog = catalog
        self._schemas = schemas

    @property
    def definition(self) -> JsonObject:
        query = {"type": "string", "description": "What the tool should do, in a few words."}
        return {
            "name": self.name,
            "description": "Search for more tools. Use it when none of the listed tools fits the task.",
            "parameters": {"type": "object", "properties": {"query": query}, "required": ["query"]},
        }

    def check(self, arguments: JsonObject, user: User) -> JsonObject:
        if arguments.keys() != {"query"} or not isinstance(arguments["query"], str):
            raise InvalidArguments('the only argument is "query", and it must be text.')
        return arguments

    async def find(self, query: str) -> list[str]:
        return await self._search.find(self._context, self._catalog, query)

    async def run(self, arguments: JsonObject, context: Context, scope: object) -> object:
        definitions = [self._catalog.tools[name].definition for name in await self.find(arguments["query"])]
        if not self._schemas:
            definitions = [
                {"name": each["name"], "description": each.get("description", "")[:_LONGEST_DESCRIPTION]}
                for each in definitions
            ]
        return {"tools": definitions}


class _Found(Struct):
    name: str


class _Result(Struct):
    tools: list[_Found]


def names_in(result: str) -> list[str]:
    """The tools that a search has found; none if it failed, or middleware made something else of it."""
    try:
        return [found.name for found in msgspec.json.decode(result, type=_Result).tools]
    except msgspec.DecodeError:
        return []


def _make_index(tools: Mapping[str, Tool]) -> "ToolIndex":
    """NumPy is loaded here, off the event loop, and only by a gateway with many tools."""
    from gateway.tools.index import ToolIndex

    return ToolIndex(list(tools.values()))


class _Vector(Struct):
    index: int
    embedding: list[float]


async def _embed(snapshot: Snapshot, texts: Sequence[str], record: RoundRecord) -> "list[Scores]":
    from gateway.tools.index import unit_vector

    answer = await snapshot.router.embed({"input": texts, "encoding_format": "float"}, record)
    embeddings = msgspec.convert(answer.get("data"), list[_Vector])
    return [unit_vector(each.embedding) for each in sorted(embeddings, key=lambda each: each.index)]
