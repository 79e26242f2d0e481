"""One user's stored responses, in room that grows no faster than their conversations.

A conversation is a chain of links, and each holds only what it adds. A response is one link. A client that
resends its whole history every turn makes others: that history is cut into blocks, named for their content
and all before it, so that the next request writes the same ones again.
"""

import re
from collections.abc import Collection, Iterator
from typing import Generic, TypeVar

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_128_hexdigest

from gateway.api.http import check_amount, check_length
from gateway.api.openai.responses import items
from gateway.calls.approval import APPROVAL_ID
from gateway.core.errors import BadRequest, NotFound, StoreUnavailable
from gateway.core.json import JsonObject, encode
from gateway.core.units import KIB
from gateway.runtime.context import RequestContext
from gateway.store.base import Member
from gateway.turn.idempotency import erase_reply
from gateway.turn.services import Services

T = TypeVar("T")

_BLOCK_SIZE = 16 * KIB
_AT_A_TIME = 64
_REACH = 32
"""How many earlier links each one names, so that one read fetches that many."""
_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{32}")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_\d+")


class TurnIds(Struct, frozen=True, omit_defaults=True):
    """Where the turn behind a response is stored."""

    note: str = ""
    steps: tuple[str, ...] = ()
    end_user: str = ""
    reply: str = ""


class _Link(Struct, Generic[T], omit_defaults=True):
    before: list[str]
    added: list[T]
    """Items, which are already encoded when it is written."""
    response: JsonObject = {}
    turn: TurnIds = TurnIds()


_decode = msgspec.json.Decoder(_Link[items.Item]).decode


class Archive:
    def __init__(self, services: Services, context: RequestContext) -> None:
        self.previous = TurnIds()
        self._conversations = services.conversations
        self._store = services.store
        self._user = context.caller.user.id
        self._keep = context.settings.retention.hidden_rounds
        self._limits = context.settings.limits
        self._telemetry = services.telemetry
        self._before: list[str] = []
        self._added: list[items.Item] = []

    async def response(self, response_id: str) -> JsonObject:
        return (await self._get(response_id)).response

    async def delete(self, response_id: str) -> None:
        """With the results of its tools."""
        link = await self._get(response_id)
        await self._conversations.erase(self._user, link.turn.steps)
        if link.turn.reply:
            await erase_reply(self._store, self._user, link.turn.reply)
        await self._store.remember(Member(self._user, _key(response_id), "", b"", keep=0.0))

    async def conversation(self, previous: str, given: list[items.Item]) -> list[items.Item]:
        """All that a request stands on. The response that is saved next follows it."""
        self._added = await self._resolve(given)
        whole = await self._follow(previous) + self._added if previous else self._added
        if whole is not given:  # What a request only names counts as if it had been sent.
            check_length(whole, self._limits)
            size = objects = 0
            for item in map(encode, whole):
                size, objects = size + len(item), objects + item.count(b'{"type":')
                check_amount(size, "size", self._limits)
                check_amount(objects, "objects", self._limits)
        return whole

    async def save(self, response: JsonObject, turn: TurnIds) -> bool:
        """False if the client wants none stored, or the store is down, which must not cost it its answer."""
        if not response["store"]:
            return False
        try:
            links = list(self._links(response, turn))
            for start in range(0, len(links), _AT_A_TIME):
                await self._store.remember(*links[start : start + _AT_A_TIME])
        except StoreUnavailable:
            self._telemetry.count("store_error")
            return False
        return True

    async def _follow(self, response_id: str) -> list[items.Item]:
        if not (last := await self._find(response_id)):
            raise _broken(f"You have no stored response {response_id[:64]!a}.")
        chain, self.previous = [last], last.turn
        while names := chain[-1].before:
            links = await self._read(names)
            if len(links) < len(names):
                raise _broken("An earlier part of this conversation was deleted, or has expired.")
            chain += [links[name] for name in reversed(names)]
        self._before = [*last.before, response_id][-_REACH:]
        return [item for link in reversed(chain) for item in link.added + output_of(link.response)]

    async def _resolve(self, given: list[items.Item]) -> list[items.Item]:
        """The items, with each reference replaced by the output item that it names."""
        wanted = [item.id for item in items.of_type(given, items.Reference)]
        if not wanted:
            return given
        links = await self._read({f"resp_{found[1]}" for found in map(_ITEM_ID.fullmatch, wanted) if found})
        known = {
            raw["id"]: item
            for link in links.values()
            for raw, item in zip(link.response["output"], output_of(link.response), strict=True)
        }
        return [_referred(item.id, known) if isinstance(item, items.Reference) else item for item in given]

    def _links(self, response: JsonObject, turn: TurnIds) -> Iterator[Member]:
        """The history in blocks, and then the response. What is new stays with it, and is deleted with it."""
        before, history = self._before, items.history_length(self._added)
        added: list[Raw] = []
        size = 0
        for position, item in enumerate(self._added):
            added.append(Raw(encoded := encode(item)))
            size += len(encoded)
            if size >= _BLOCK_SIZE and position < history:
                block = encode(_Link(before, added))
                name = xxh3_128_hexdigest(block)
                yield Member(self._user, _key(name), "", block, self._keep)
                before, added, size = [*before, name][-_REACH:], [], 0
        yield Member(
            self._user, _key(response["id"]), "", encode(_Link(before, added, response, turn)), self._keep
        )

    async def _get(self, response_id: str) -> _Link[items.Item]:
        if link := await self._find(response_id):
            return link
        raise NotFound(f"You have no stored response {response_id[:64]!a}.", code="response_not_found")

    async def _find(self, response_id: str) -> _Link[items.Item] | None:
        if not _RESPONSE_ID.fullmatch(response_id):
            return None
        return (await self._read([response_id])).get(response_id)

    async def _read(self, names: Collection[str]) -> dict[str, _Link[items.Item]]:
        found = await self._store.recall(self._user, list(map(_key, names)))
        return {name: _decode(link) for name in names for link in found.get(_key(name), ()) if link}


def _key(name: str) -> str:
    return f"response:{name}"


def output_of(response: JsonObject) -> list[items.Item]:
    return msgspec.convert(response.get("output", ()), list[items.Item])


def _referred(item_id: str, known: dict[str, items.Item]) -> items.Item:
    if item_id in known:
        return known[item_id]
    if item_id.startswith("mcp_"):
        return items.GatewayCall(item_id)
    if APPROVAL_ID.fullmatch(item_id):
        return items.ApprovalRequest(item_id)
    message = f"No stored response of yours has the item {item_id[:64]!a}. Send the item itself."
    raise NotFound(message, code="item_not_found", param="input")


def _broken(cause: str) -> BadRequest:
    message = f"{cause} Send the conversation as input instead."
    return BadRequest(message, code="previous_response_not_found", param="previous_response_id")
