"""The ledger in bulk: records that need not wait for the disk are written in batches, and read in pages."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from itertools import islice

from msgspec.structs import replace

from gateway.core.ids import random_hex
from gateway.core.records import CallRecord, GatewayEvent
from gateway.core.units import MIB
from gateway.store.base import PAGE, Ledger, Search
from gateway.store.records import NewRecord, new_record, read
from gateway.store.upkeep import log, repeat

MOST_WAITING = 16 * MIB
"""Bytes of entries that may wait for a store that is down."""
_EVERY = 0.1
_BATCH = 2000
"""A busy event loop comes round seldom, and one batch must take all that was added meanwhile."""


class LedgerWriter:
    def __init__(self, store: Ledger) -> None:
        self._store = store
        self._waiting: deque[NewRecord] = deque()
        self._size = 0
        self._added = asyncio.Event()
        self._flushing = asyncio.Lock()

    @property
    def full(self) -> bool:
        """Whether new calls must be refused. There is as much room again for those that cannot be."""
        return self._size >= MOST_WAITING

    def add(self, record: CallRecord | GatewayEvent) -> None:
        if self._size >= 2 * MOST_WAITING:
            what = "call" if isinstance(record, CallRecord) else "event"
            log.error("The ledger has lost the %s %s, because the store is down.", what, record.id)
            return
        new = new_record(record)  # A store can take this, so it cannot hold up those behind it.
        self._waiting.append(new)
        self._size += len(new.body)
        self._added.set()

    def note(self, kind: str, user: str = "", /, **details: object) -> None:
        """Add an event that is no call's, such as `note("key_made", "ada", key="k1")`. Pass no secret."""
        self.add(GatewayEvent(kind, self._store.now(), random_hex(8), user, details))

    async def flush(self) -> None:
        """Write all that was added before this call. Raises `StoreUnavailable`, and then keeps the rest."""
        async with self._flushing:
            left = len(self._waiting)
            while left:
                batch = list(islice(self._waiting, min(left, _BATCH)))
                await self._store.append(batch)
                left -= len(batch)
                self._size -= sum(len(self._waiting.popleft().body) for _ in batch)
            if not self._waiting:
                self._added.clear()

    async def run(self) -> None:
        await repeat(self.flush, _EVERY, self._added)


async def entries(store: Ledger, search: Search) -> AsyncIterator[CallRecord]:
    """What the search finds, read a page at a time, so that its limit can be as high as need be."""
    left = search.limit
    while left and (page := await store.search(replace(search, limit=min(left, PAGE)))):
        for entry in page:
            yield entry
        left -= len(page)
        if len(page) < PAGE:
            return
        search = replace(search, before=(page[-1].at, page[-1].id))


async def gateway_events(store: Ledger, limit: int) -> list[GatewayEvent]:
    """The newest events that belong to no call."""
    found: list[GatewayEvent] = []
    before = None
    while len(found) < limit and (rows := await store.gateway_events(before, min(limit - len(found), PAGE))):
        found += filter(None, (read(row).event for row in rows))
        before = rows[-1].number
    return found


async def with_text(store: Ledger, search: Search, text: str | None) -> Search:
    """The search, narrowed by what a person typed: a call's id, or else words."""
    if text is not None and await store.count_entries(Search(id=text, user=search.user, limit=1)):
        return replace(search, id=text)
    return replace(search, text=text)


def past_retention(since: float | None, until: float | None, oldest: float) -> str:
    """What to tell someone whose period reaches back before the oldest time that is kept, if it does."""
    if all(end is None or end >= oldest for end in (since, until)):
        return ""
    start = datetime.fromtimestamp(oldest, UTC)
    return f"This period reaches past the retention: nothing from before {start:%Y-%m-%d %H:%M} UTC is kept."
