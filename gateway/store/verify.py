"""Checks the ledger against its seals, a page at a time. It only reads."""

import hashlib
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from msgspec import Struct

from gateway.store.base import PAGE, PAGE_BYTES, Upkeep
from gateway.store.records import Record, Row, listing_of, unpack
from gateway.store.seals import Seal, each_seal, unpack_seal
from gateway.store.signer import Signer

_BEFORE_ALL = -(2**53)
_LOOKUP_TRIES = 3
"""How often a call is looked up before it counts as hidden: a running gateway may be changing it."""


class Tampered(Exception):
    """Says what is wrong, and where."""


class Verified(Struct):
    seals: int = 0
    records: int = 0
    events: int = 0
    erased: int = 0
    """Records that `gateway forget` took."""
    unsealed: int = 0
    expired: Seal | None = None
    """The last seal whose records retention took."""
    newest: Seal | None = None


async def verify(
    store: Upkeep, signer: Signer, known: Collection[tuple[int, str]] = (), signed_from: int = 1
) -> Verified:
    """Raises `Tampered` at the first fault. `known` has numbers and hashes of seals, kept elsewhere."""
    while True:
        walk = _Walk(store, signer, known, signed_from)
        try:
            return await walk.run()
        except Tampered:
            if not await walk.overtaken():
                raise


class _Walk:
    def __init__(
        self, store: Upkeep, signer: Signer, known: Collection[tuple[int, str]], signed_from: int
    ) -> None:
        self._store = store
        self._signer = signer
        self._known: dict[int, set[str]] = {}
        for number, hash in known:
            self._known.setdefault(number, set()).add(hash)
        self._signed_from = signed_from
        self._found = Verified()
        self._rows: deque[Row] = deque()
        self._read_to = _BEFORE_ALL
        self._calls: list[Row] = []
        """Records whose calls have yet to be looked up."""
        self._call_bytes = 0
        self._unsigned: tuple[Seal, Seal] | None = None
        """The first and the last seal that lack this key's signature."""

    async def run(self) -> Verified:
        found = self._found
        try:
            async for seal in each_seal(self._store):
                self._check_seal(seal, found.newest)
                found.newest = seal
                await self._check_records(seal)
        except ValueError:
            place = f"after seal {found.newest.number}" if found.newest else "at the start"
            raise Tampered(f"The seal {place} was changed: it cannot be read.") from None
        await self._look_up()
        self._check_end()
        while await self._next_row():
            found.unsealed += len(self._rows)
            self._rows.clear()
        return found

    async def overtaken(self) -> bool:
        """Whether a gateway's retention has meanwhile erased what was being read."""
        cut, start, reached = await self._last_expired(), self._found.expired, self._found.newest
        return bool(cut and reached and cut != start and cut.number >= reached.number)

    async def _last_expired(self) -> Seal | None:
        for _, packed in await self._store.seals(0, 1):
            with suppress(ValueError):
                return seal if (seal := unpack_seal(packed)).expired is not None else None
        return None

    def _check_seal(self, seal: Seal, previous: Seal | None) -> None:
        expected = previous.number + 1 if previous else 1
        if seal.expired is not None and previous is None:
            self._found.expired = seal
            if not self._is_signed(seal, "expired", seal.hash, seal.expired):
                raise Tampered(f"The records up to {_place(seal)} were removed, and not with this key.")
        elif seal.number != expected:
            raise Tampered(f"Seal {expected} was removed; the next is {_place(seal)}.")
        elif seal.previous != (previous.hash if previous else ""):
            raise Tampered(f"The chain breaks at {_place(seal)}: it follows another seal than is stored.")
        elif seal.root != hashlib.sha256(seal.leaves).hexdigest():
            raise Tampered(f"The list of records in {_place(seal)} was changed.")
        if seal.hash != seal.true_hash():
            raise Tampered(f"The head of {_place(seal)} was changed.")
        if self._known.get(seal.number, {seal.hash}) != {seal.hash}:
            raise Tampered(
                f"The ledger was rewritten at or before {_place(seal)}: you gave another hash for it."
            )
        if not self._is_signed(seal, "seal", seal.hash, seal.signature):
            self._unsigned = self._unsigned[0] if self._unsigned else seal, seal
        self._found.seals += 1

    async def _check_records(self, seal: Seal) -> None:
        for number, digest in () if seal is self._found.expired else seal.digests():
            row = await self._next_row()
            if row and row.number < number:
                raise _added(row, seal)
            if not row or row.number > number:
                raise Tampered(f"Record {number}, under {_place(seal)}, was removed.")
            self._check_record(self._rows.popleft(), digest, seal)
        if (row := await self._next_row()) and row.number <= seal.last:
            raise _added(row, seal)
        if len(self._calls) >= PAGE or self._call_bytes >= PAGE_BYTES:
            await self._look_up()

    def _check_record(self, row: Row, digest: bytes, seal: Seal) -> None:
        record, found = _readable(row), self._found
        erased, place = record and record.erased, partial(_under, row, seal)
        actual = hashlib.sha256(row.body).digest()
        if actual != digest and not (erased and erased.digest == digest.hex()):
            moved = actual in (other for _, other in seal.digests())
            raise Tampered(f"{place()} was {'reordered' if moved else 'changed'}.")
        if erased and not self._is_signed(seal, "erased", erased.digest, erased.signature):
            raise Tampered(f"{place()} was erased, and not with this key.")
        if not record or not (erased or self._written_by_a_gateway(row, seal)):
            raise Tampered(f"{place()} was added, and not with this key.")
        found.records += 1
        found.erased += record.erased is not None
        found.events += len(record.call.events) if record.call else record.event is not None
        if row.call != (record.call.id if record.call else ""):
            raise Tampered(f"{place()} was moved to another call.")
        if _is_whole(record, found.expired):
            self._calls.append(row)
            self._call_bytes += len(row.body)

    async def _look_up(self) -> None:
        """A record that is whole is of little use if no search finds it."""
        rows, self._calls, self._call_bytes = self._calls, [], 0
        for _ in range(_LOOKUP_TRIES):
            if not (rows := await self._hidden(rows)):
                return
        cut = await self._last_expired()
        for row in rows:  # Retention or `forget` may just have been at them.
            if _is_whole(unpack(row.body), cut) and row in await self._store.records(row.number - 1):
                raise Tampered(f"{_name(row)} is whole, but the indexes were changed to hide it.")

    async def _hidden(self, rows: Sequence[Row]) -> list[Row]:
        filed = await self._store.records_of(list({row.call for row in rows}))
        numbers, bodies = {row.number for row in filed}, set[bytes]()
        for row in filed:
            if row.body in bodies:
                raise Tampered(f"{_name(row)} was added: it repeats an earlier record.")
            bodies.add(row.body)
        calls: dict[str, list[Record]] = {}
        for row in filed:
            if (record := _readable(row)) and record.call:
                calls.setdefault(row.call, []).append(record)
        misfiled = set(await self._store.misfiled([listing_of(records) for records in calls.values()]))
        return [row for row in rows if row.number not in numbers or row.call in misfiled]

    def _check_end(self) -> None:
        newest = self._found.newest
        if (highest := max(self._known, default=0)) > (newest.number if newest else 0):
            end = f"ends at {_place(newest)}" if newest else "has no seal"
            raise Tampered(f"The end of the ledger was cut off: it {end}, and you gave seal {highest}.")
        if self._unsigned:
            first, last = self._unsigned
            raise Tampered(
                f"From {_place(first)} to {_place(last)}, seals are not signed with this secret_key. If the"
                f" key was set or changed just after that, add --signed-from {last.number + 1}."
            )

    def _is_signed(self, seal: Seal, purpose: str, digest: str, signature: str) -> bool:
        needed = self._signer.has_key and seal.number >= self._signed_from
        return not needed or signature == self._signer.sign(purpose, digest)

    def _written_by_a_gateway(self, row: Row, seal: Seal) -> bool:
        """Under a seal of another key nothing can be told, and that seal is reported at the end."""
        comparable = self._signer.has_key and seal.number >= self._signed_from
        if not comparable or (self._unsigned and self._unsigned[1] is seal):
            return True
        return row.fingerprint == self._signer.fingerprint(row.body)

    async def _next_row(self) -> Row | None:
        if not self._rows and (page := await self._store.records(self._read_to)):
            self._rows += page
            self._read_to = page[-1].number
        return self._rows[0] if self._rows else None


def _readable(row: Row) -> Record | None:
    try:
        return unpack(row.body)
    except ValueError:
        return None


def _is_whole(record: Record, expired: Seal | None) -> bool:
    """Whether it is of a call that is too young for retention to have taken any of its records."""
    return record.call is not None and not (expired and record.call.at <= expired.newest)


def _added(row: Row, seal: Seal) -> Tampered:
    return Tampered(f"{_name(row)} was added: {_place(seal)} does not have it.")


def _under(row: Row, seal: Seal) -> str:
    return f"{_name(row)}, under {_place(seal)},"


def _name(row: Row) -> str:
    return f"Record {row.number} (call {row.call!r})" if row.call else f"Record {row.number}"


def _place(seal: Seal) -> str:
    at = datetime.fromtimestamp(min(max(seal.at, 0), 2**37), UTC)
    return f"seal {seal.number} of {at:%Y-%m-%d %H:%M:%S} UTC"
