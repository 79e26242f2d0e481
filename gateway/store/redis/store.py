"""The store's operations, as calls of `store.lua`."""

import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from msgspec import convert, msgpack
from msgspec.structs import astuple, replace

from gateway.config.store import RetentionSettings, StoreSettings
from gateway.core.clock import Clock
from gateway.core.json import JsonObject, decode
from gateway.core.records import CallRecord, GatewayEvent
from gateway.core.units import DAY
from gateway.store.base import (
    ANY,
    MOST_MEMBERS,
    PAGE,
    PAGE_BYTES,
    Change,
    Contents,
    Count,
    Document,
    Increment,
    Member,
    Queued,
    Search,
    Spending,
    Usage,
)
from gateway.store.records import Listing, NewRecord, Row, entries_of, new_record
from gateway.store.redis import lines
from gateway.store.redis.lines import attach, word
from gateway.store.redis.server import Server
from gateway.store.remote import RemoteStore
from gateway.store.signer import Signer
from gateway.store.upkeep import kept_days
from gateway.store.waiters import Waiters

_RECEIPT = 120
"""Seconds for which a commit that arrives again is recognised."""
_CALLS_AT_A_TIME = 100


class RedisStore(RemoteStore):
    _server: Server

    def __init__(
        self,
        settings: StoreSettings,
        clock: Clock,
        retention: RetentionSettings,
        signer: Signer,
        *,
        durable: bool = True,
    ) -> None:
        """With `durable=False` it also takes a Redis that may lose its keys."""
        self._server = Server(settings, clock, retention.hidden_rounds, signer, durable=durable)
        self._retention = retention.ledger
        self._signer = signer
        self._waiters = Waiters(self._listen)

    async def open(self) -> None:
        await self._server.open()

    async def read(self, owner: str, keys: Sequence[str]) -> list[Document | None]:
        found = await self._server.run("read", {"tag": word(owner), "keys": keys})
        return [fields and _document(*fields) for fields in found]

    async def find(self, key: str) -> Document | None:
        fields = await self._server.run("find", {"key": key})
        return _document(*fields) if fields else None

    async def commit(
        self,
        owner: str,
        changes: Sequence[Change],
        entries: Sequence[CallRecord] = (),
        members: Sequence[Member] = (),
        *,
        wait: bool = True,
    ) -> str | None:
        version = secrets.token_hex(12)
        values: list[bytes] = []
        arguments = {
            "tag": word(owner),
            "version": version,
            "receipt": _RECEIPT,
            "any": ANY,
            "changes": [_change(change, values) for change in changes],
            "records": [
                lines.record(new_record(entry, committed=True), values, self._signer) for entry in entries
            ],
            "members": [_member(member, values) for member in members],
        }
        return version if await self._server.commit("commit", arguments, values, wait) else None

    async def due(self, before: float, *, owner: str | None = None, limit: int = 1000) -> list[Document]:
        arguments = {"tag": _only(owner), "before": repr(before), "limit": limit}
        return [_document(*fields) for fields in await self._server.run("due", arguments)]

    async def queue(
        self, name: str, *, after: tuple[float, str] | None = None, limit: int = 100
    ) -> list[Queued]:
        start = {"at": repr(after[0]), "key": after[1]} if after else {}
        found = await self._server.run("queue", {"name": name, "limit": limit, **start})
        return [Queued(float(at), _document(*fields)) for at, fields in found]

    async def queue_length(self, name: str) -> int:
        return int(await self._server.run("queue_length", {"name": name}))

    async def wait(self, owner: str, key: str, version: str) -> None:
        with self._waiters.on(version) as changed:
            current = await self._server.run("watch", {"tag": word(owner), "key": key, "version": version})
            if current is not None:
                await changed.wait()

    async def remember(self, *members: Member) -> None:
        values: list[bytes] = []
        await self._server.run("remember", {"members": [_member(each, values) for each in members]}, values)

    async def recall(self, owner: str, keys: Sequence[str]) -> Mapping[str, Sequence[bytes]]:
        found = await self._server.run("recall", {"tag": word(owner), "keys": keys})
        return {key.decode(): values for key, values in found}

    async def record(self, entries: Sequence[CallRecord | GatewayEvent]) -> None:
        await self.append([new_record(entry) for entry in entries])

    async def search(self, search: Search) -> list[CallRecord]:
        oldest = self.now() - self._retention
        return await entries_of(lambda: self._find_calls(search, oldest), self.records_of)

    async def count_entries(self, search: Search) -> int:
        return len(await self._find_calls(search, self.now() - self._retention))

    async def gateway_events(self, before: int | None, limit: int) -> list[Row]:
        return await self._rows("gateway_events", {"before": str(before or "+inf"), "limit": limit})

    async def count(self, increments: Sequence[Increment]) -> list[Count]:
        counts = await self._server.run("count", {"increments": _increments(increments)})
        return [Count(total, float(resets)) for total, resets in counts]

    async def spend(self, spending: Spending) -> None:
        usage = [(word(used.user), used.day, used.model, astuple(used)[3:]) for used in spending.usage]
        batch = {"writer": spending.writer, "number": spending.number, "keep": self._retention + DAY}
        await self._server.run(
            "spend", {"increments": _increments(spending.increments), "usage": usage, **batch}
        )

    async def usage(self, first_day: int, last_day: int, user: str | None = None) -> list[Usage]:
        found: list[Usage] = []
        for day in kept_days(first_day, last_day, self.now(), self._retention):
            users: dict[bytes, list[bytes]] = {}  # A scan can return a user twice.
            async for some in self._scan("usage", {"tag": _only(user), "day": day}):
                users.update(some)
            for tag, fields in users.items():
                for model, amounts in zip(fields[::2], fields[1::2], strict=True):
                    found.append(_usage(day, unquote(tag), model.decode(), amounts))
        return found

    async def last_number(self) -> int:
        return int(await self._server.run("last_number", {}))

    async def records(self, after: int) -> list[Row]:
        return await self._rows("records", {"after": str(after), "limit": PAGE, "bytes": PAGE_BYTES})

    async def records_of(self, calls: Sequence[str]) -> list[Row]:
        found: list[Row] = []
        for start in range(0, len(calls), PAGE):
            found += await self._rows("records_of", {"ids": list(map(word, calls[start : start + PAGE]))})
        return sorted(found, key=lambda row: row.number)

    async def misfiled(self, listings: Sequence[Listing]) -> list[str]:
        found = await self._server.run("misfiled", {"listings": list(map(lines.listing, listings))})
        return list(map(unquote, found))

    async def seals(self, after: int, limit: int) -> list[tuple[int, bytes]]:
        found = await self._server.run("seals", {"after": str(after), "limit": limit})
        return [(int(float(number)), seal) for seal, number in zip(found[::2], found[1::2], strict=True)]

    async def last_seal(self) -> bytes | None:
        return await self._server.run("last_seal", {}) or None

    async def add_seals(self, seals: Mapping[int, bytes], last: int) -> bool:
        arguments = {"numbers": list(seals), "last": last}
        return await self._server.commit("add_seals", arguments, list(seals.values()), wait=True)

    async def cut(self, number: int, seal: bytes, last: int) -> None:
        await self._server.run("cut", {"number": number, "last": last}, [seal])

    async def records_about(self, owner: str) -> list[Row]:
        if ids := await self._find_calls(Search(user=owner, limit=_CALLS_AT_A_TIME), 0):
            return await self.records_of(ids)
        if owner:  # Events that are about nobody are filed under the empty name.
            async for found in self._scan("events_about", {"owner": word(owner)}):
                if found:
                    return list(map(lines.row, found))
        return []

    async def erase(self, rows: Sequence[Row]) -> None:
        arguments = {"rows": [(row.number, word(row.call)) for row in rows]}
        await self._server.run("erase", arguments, [row.body for row in rows])

    async def drop(self, owner: str) -> None:
        async for _ in self._scan("drop", {"tag": word(owner)}):
            pass

    async def sweep(self, now: float) -> None:
        """Redis does this by itself."""

    async def export(self) -> AsyncIterator[Contents]:
        seen: set[tuple[bytes, ...]] = set()  # A scan can return a key twice, and amounts must count once.
        async for found in self._scan("export", {}):
            part, now = Contents(), self.now()
            for kind, tag, name, *held in found:
                if (kind, tag, name) not in seen:
                    _add_to(part, kind.decode(), unquote(tag), name.decode(), now, *held)
                if kind in (b"count", b"usage"):
                    seen.add((kind, tag, name))
            yield part

    async def append(self, records: Sequence[NewRecord]) -> None:
        values: list[bytes] = []
        await self._server.run(
            "record", {"records": [lines.record(new, values, self._signer) for new in records]}, values
        )

    async def _find_calls(self, search: Search, oldest: float) -> list[str]:
        """In steps, so that a long search does not hold up the server."""
        query = lines.query(replace(search, since=max(search.since or 0, oldest)))
        ids: list[str] = []
        while True:
            step = {"limit": min(search.limit - len(ids), PAGE + 1), "step": PAGE}
            more, places = await self._server.run("search", query | step)
            in_period = [
                place for place in map(bytes.decode, places) if query["since"] <= place < query["before"]
            ]
            ids += [unquote(place.partition(" ")[2]) for place in in_period]
            if not more:
                return ids
            query["before"] = more.decode()

    async def _rows(self, operation: str, arguments: JsonObject) -> list[Row]:
        return list(map(lines.row, await self._server.run(operation, arguments)))

    async def _scan(self, operation: str, arguments: JsonObject) -> AsyncIterator[Any]:
        """What each step of an operation finds, until its cursor is back at the start."""
        cursor = ""
        while cursor != "0":
            following, found = await self._server.run(operation, arguments | {"cursor": cursor or "0"})
            cursor = following.decode()
            yield found

    async def _listen(self) -> None:
        last = await self._server.run("last_replaced", {})
        self._waiters.wake_all()  # They may have missed a change until now.
        while self._waiters:
            for id, version in await self._server.replaced(last):
                self._waiters.wake(version.decode())
                last = id


def _add_to(part: Contents, kind: str, owner: str, name: str, now: float, held: Any, due: Any = None) -> None:
    """Add what one key holds, unless it has expired."""
    if kind == "set":
        part.members.extend(Member(owner, name, id.decode(), value, float(left)) for id, left, value in held)
        return
    fields = dict(zip(map(bytes.decode, held[::2]), held[1::2], strict=True))
    if kind == "usage":
        part.usage.extend(_usage(int(name), owner, model, amounts) for model, amounts in fields.items())
    elif (left := float(fields["expires"]) - now) <= 0:
        return
    elif kind == "count":
        part.counters.append(Increment(owner, name, left, int(fields["total"])))
    else:
        queues = {queue: float(at) for queue, at in decode(fields.get("queues", b"{}")).items()}
        change = Change(name, fields["value"], left, ANY, due and float(due), "public" in fields, queues)
        part.documents.append((owner, change))


def _usage(day: int, user: str, model: str, amounts: bytes) -> Usage:
    return convert([day, user, model, *msgpack.decode(amounts)], Usage)


def _only(owner: str | None) -> str | bool:
    return owner is not None and word(owner)


def _document(tag: bytes, key: bytes, value: bytes, version: bytes) -> Document:
    return Document(unquote(tag), key.decode(), value, version.decode())


def _change(change: Change, values: list[bytes]) -> JsonObject:
    return {
        "key": change.key,
        "value": change.value is not None and attach(change.value, values),
        "keep": change.keep,
        "expect": change.expect is not None and change.expect,
        "due": change.due is not None and repr(change.due),
        "public": change.public,
        "queues": {name: repr(at) for name, at in change.queues.items()} or False,
    }


def _member(member: Member, values: list[bytes]) -> JsonObject:
    return {
        "tag": word(member.owner),
        "key": member.key,
        "id": member.id,
        "keep": member.keep,
        "most": MOST_MEMBERS,
        "value": attach(member.value, values),
    }


def _increments(increments: Sequence[Increment]) -> list[tuple[Any, ...]]:
    return [
        (word(increment.owner), increment.name, increment.seconds, str(increment.amount))
        for increment in increments
    ]
