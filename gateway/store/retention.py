"""Erasing, by age and by user. Both keep the chain of seals whole, and leave a signed mark."""

import hashlib
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from gateway.core.errors import StoreUnavailable
from gateway.core.ids import random_hex
from gateway.core.json import encode
from gateway.core.records import GatewayEvent
from gateway.core.units import DAY, HOUR, MINUTE
from gateway.store.base import PAGE, Change, Store
from gateway.store.records import Erasure, Record, Row, term
from gateway.store.seals import Seal, each_seal
from gateway.store.signer import Signer
from gateway.store.upkeep import log, repeat

SWEEP_EVERY = 30.0
_SWEPT = "swept"
"""The document that has the time of the last sweep."""
_SMALL_JUMP = 10 * MINUTE
_WAIT_SHARE = 0.01
"""The share of a larger jump for which the clock must keep to its new time."""
_FOR_EVER = 100 * 365 * DAY


class _Jump(Struct, frozen=True):
    offset: float
    """Of the new time from the machine's steady clock. If that changes, the clock has jumped again."""
    believed_at: float


class Retention:
    """Erases what has expired. Every worker runs one."""

    def __init__(self, store: Store, signer: Signer, seconds: float) -> None:
        self._store = store
        self._signer = signer
        self._seconds = seconds
        self._started = store.now()
        self._jump: _Jump | None = None

    async def run(self) -> None:
        with suppress(StoreUnavailable):
            await self._takes_turn(self._store.now())
        await repeat(self.sweep, SWEEP_EVERY)

    async def sweep(self) -> None:
        now = self._store.now()
        if await self._takes_turn(now):
            await self.erase_expired(now)

    async def erase_expired(self, now: float) -> None:
        await self._store.sweep(now)
        async for seal in self._cuts(now):
            marked = replace(seal, leaves=b"", expired=self._signer.sign("expired", seal.hash))
            await self._store.cut(seal.number, encode(marked), seal.last)

    async def _takes_turn(self, now: float) -> bool:
        """Whether this worker is to sweep: no other has just done so, and the clock can be believed."""
        [swept] = await self._store.read("", [_SWEPT])
        gap = now - (float(swept.value) if swept else self._started)
        if not self._believes(now, gap) or (swept and 0 <= gap < SWEEP_EVERY / 2):
            return False
        change = Change(_SWEPT, repr(now).encode(), _FOR_EVER, swept.version if swept else None)
        return await self._store.commit("", [change], wait=False) is not None

    def _believes(self, now: float, gap: float) -> bool:
        """A clock that has leapt ahead may be wrong, and so may the one that a machine starts with."""
        if gap <= _SMALL_JUMP:
            self._jump = None
            return True
        offset = now - time.monotonic()
        if not self._jump or abs(offset - self._jump.offset) > _SMALL_JUMP:
            self._jump = _Jump(offset, believed_at=now + gap * _WAIT_SHARE)
            if gap > DAY:
                message = "The clock is %.0f days past the last sweep, so nothing is erased for %.1f hours."
                log.warning(message, gap / DAY, gap * _WAIT_SHARE / HOUR)
        return now >= self._jump.believed_at

    async def _cuts(self, now: float) -> AsyncIterator[Seal]:
        """The expired seals at which to cut, about a page of records apart."""
        expired, done = None, 0
        async for seal in each_seal(self._store):
            if seal.expired is not None:
                done = seal.last
            elif seal.newest < now - self._seconds:
                expired = seal
                if seal.last - done >= PAGE:
                    yield seal
                    expired, done = None, seal.last
            elif seal.newest < now + DAY:  # One from a clock that was far ahead goes with those after it.
                break
        if expired:
            yield expired


async def forget(store: Store, signer: Signer, user: str) -> int:
    """Erase all that a user has, and return the number of ledger entries among it."""
    entries = records = 0
    while rows := await store.records_about(term(user)):
        now = store.now()
        await store.erase([replace(row, body=_erasure(row, signer, now)) for row in rows])
        entries, records = entries + len({row.call for row in rows if row.call}), records + len(rows)
    await store.drop(user)
    counts = {"entries": entries, "records": records}
    await store.record([GatewayEvent("forgot", store.now(), random_hex(8), details=counts)])
    return entries


def _erasure(row: Row, signer: Signer, now: float) -> bytes:
    digest = hashlib.sha256(row.body).hexdigest()
    return encode(Record(now, erased=Erasure(digest, signer.sign("erased", digest))))
