"""What a user did before, as far as it bears on their next call."""

import asyncio
import sys
from bisect import bisect_left
from contextlib import suppress
from operator import attrgetter
from weakref import WeakValueDictionary

import msgspec
from cachetools import TTLCache
from msgspec import Struct
from msgspec.structs import replace

from gateway.calls.round import Round, RoundCall
from gateway.calls.round_store import RoundStore
from gateway.core.decision import REPEAT_WINDOW, RecentCall
from gateway.core.json import JsonObject, as_text, encode
from gateway.core.masking import MASK
from gateway.core.records import RAN, Outcome
from gateway.core.units import DAY, HOUR, MIB, MINUTE
from gateway.core.user import User
from gateway.policy.file import RECENT
from gateway.policy.policy import Policy
from gateway.store.base import Change, Document, Search, Store
from gateway.store.ledger import LedgerWriter, entries

_SEQUENCE = "decided"

_LONG_DAY = 200
"""With this many calls, a user's day is kept in memory."""
_CACHE_SIZE = 128 * MIB
_CACHED_FOR = 10 * MINUTE
_ROW_SIZE = 400
"""Bytes that a row takes beside its arguments."""
_STEPS_BACK = (1, MINUTE, HOUR)
"""How far before its last call a kept day is read again: the least that brings it up to date."""

_AT = attrgetter("at")
_UNKNOWN = frozenset({Outcome.UNKNOWN})
_DayKey = tuple[str | None, str | None, frozenset[str] | None]
"""The user, the tool and the arguments."""


class Repeat(Struct, frozen=True):
    """An identical write that was started a short while ago."""

    id: str
    ago: float
    outcome: Outcome


class Earlier(Struct, frozen=True):
    """What a decision rests on."""

    recent: list[RecentCall] = []
    repeat: Repeat | None = None
    guards: list[Change] = []
    """Commit these with the decision. They fail if another call of the user was decided in between."""
    claim: list[Change] = []
    """Commit these too if the write starts."""


class _Started(Struct, frozen=True):
    round_id: str
    id: str


class _Row(Struct, frozen=True):
    """What rules need of a ledger entry."""

    at: float
    id: str
    call: RecentCall
    lookup: bool
    size: int


class RecentCalls:
    def __init__(self, rounds: RoundStore, store: Store, ledger: LedgerWriter) -> None:
        self._rounds = rounds
        self._store = store
        self._ledger = ledger
        self._days: TTLCache[_DayKey, list[_Row]] = TTLCache(_CACHE_SIZE, _CACHED_FOR, getsizeof=_size)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def lock(self, user: str) -> asyncio.Lock:
        """Lines a user's decisions up in this process."""
        return self._locks.setdefault(user, asyncio.Lock())

    async def read(self, round: Round, call: RoundCall, policy: Policy) -> Earlier:
        user = round.caller.user
        if round.lookup_for:  # No rule counts it.
            return Earlier(await self.of(user, call.tool, policy))
        key = f"write:{call.identity}{round.caller.end_user}"
        # The sequence is read first, so whatever is decided after it fails the guard.
        sequence, last = await self._store.read(user.id, [_SEQUENCE, key])
        is_write = not (call.read_only or call.client)
        return Earlier(
            recent=await self.of(user, call.tool, policy, call.client),
            repeat=await self._repeat(last) if last and not call.client else None,
            guards=[Change(_SEQUENCE, b"", DAY, sequence.version if sequence else None)],
            claim=[Change(key, encode(_Started(round.id, call.id)), DAY)] if is_write else [],
        )

    async def has_just_made(self, user: str, identity: str) -> bool:
        """Whether that write would be a repeat now."""
        [last] = await self._store.read(user, [f"write:{identity}"])
        return last is not None and await self._repeat(last) is not None

    async def _repeat(self, document: Document) -> Repeat | None:
        started = msgspec.json.decode(document.value, type=_Started)
        for stored in await self._rounds.load(document.owner, [started.round_id]):
            call = stored.round[started.id]
            repeat = Repeat(call.id, self._store.now() - call.started, call.outcome)
            if repeat.outcome is Outcome.UNKNOWN or repeat.ago < REPEAT_WINDOW:
                return repeat
        return None

    async def of(self, user: User, tool: str, policy: Policy, client: bool = False) -> list[RecentCall]:
        """The calls that the tool's rules can see in `recent`, oldest first."""
        if (needs := policy.recent_needs(user, tool, client)) is None:
            return []
        await self._ledger.flush()
        since = self._store.now() - RECENT
        # The ledger is in the order in which calls were made, and a held call starts later than that.
        made_since = since - max(rule.expires for rule in policy.rules)
        search = Search(user=user.id, outcomes=RAN, since=made_since, limit=sys.maxsize)
        rows: list[_Row] = []
        for name in [None] if needs.tools is None else needs.tools:
            rows += await self._day(replace(search, tool=name), needs.arguments)
        if len(needs.tools or ()) > 1:
            rows.sort(key=attrgetter("at", "id"))
        return [row.call for row in rows if row.call.at >= since and not row.lookup]

    async def _day(self, search: Search, arguments: frozenset[str] | None) -> list[_Row]:
        """What the search finds. Of a long day, only the part that has changed is read again."""
        key = search.user, search.tool, arguments
        rows, since = await self._unchanged(search, self._days.get(key, []))
        rows += await self._read(replace(search, since=since), arguments)
        if len(rows) >= _LONG_DAY:
            with suppress(ValueError):  # It is larger than the whole cache.
                self._days[key] = rows
        return rows

    async def _unchanged(self, search: Search, known: list[_Row]) -> tuple[list[_Row], float | None]:
        """The known rows before some time, if the ledger has no others before it; and that time."""
        first = bisect_left(known, search.since or 0, key=_AT)
        for step in _STEPS_BACK if known else ():
            until = known[-1].at - step
            if not (rows := known[first : bisect_left(known, until, key=_AT)]):
                break
            if await self._still_finds(replace(search, until=until), rows):
                return rows, until
        return [], search.since

    async def _still_finds(self, search: Search, rows: list[_Row]) -> bool:
        """Whether the search would find these rows, told by counting.

        An entry can come late: a call is approved, a read is slow, or another replica is. And an outcome can
        change, but only from `unknown`.
        """
        if await self._store.count_entries(search) != len(rows):
            return False
        unknown = sum(row.call.outcome is Outcome.UNKNOWN for row in rows)
        return not unknown or await self._store.count_entries(replace(search, outcomes=_UNKNOWN)) == unknown

    async def _read(self, search: Search, arguments: frozenset[str] | None) -> list[_Row]:
        """What the search finds, oldest first, with only those arguments."""
        rows, masked = [], set()
        async for entry in entries(self._store, search):
            args = _only(arguments, entry.arguments)
            text = as_text(args)
            if not entry.read_only and MASK in text:
                masked.add(entry.round)
            call = RecentCall(entry.tool, args, entry.started, entry.outcome)
            rows.append(_Row(entry.at, entry.id, call, bool(entry.lookup_for), _ROW_SIZE + len(text)))
        rows.reverse()
        if not masked:
            return rows
        # Without the real arguments, a rule that counts writes by a redacted one would never match.
        rounds = await self._rounds.load(search.user or "", list(masked))
        real = {call.id: call.arguments for stored in rounds for call in stored.round.calls}
        return [
            replace(row, call=replace(row.call, args=_only(arguments, real[row.id])))
            if row.id in real
            else row
            for row in rows
        ]


def _size(rows: list[_Row]) -> int:
    return sum(row.size for row in rows)


def _only(names: frozenset[str] | None, arguments: JsonObject) -> JsonObject:
    return arguments if names is None else {name: arguments[name] for name in names if name in arguments}
