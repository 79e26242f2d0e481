"""The ledger's records as every store keeps them, what finds them, and the entries that they make."""

import json
import re
from collections.abc import Awaitable, Callable, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.core.errors import GatewayError
from gateway.core.json import as_text, digest, encode, leaves
from gateway.core.records import CallEvent, CallRecord, GatewayEvent

_LONGEST_TERM = 255
_LONGEST_WORD = 64
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
"""Scripts without spaces between their words. Each of their characters counts as one."""
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


class Erasure(Struct, frozen=True):
    """What `gateway forget` leaves in a record's place."""

    digest: str
    """Of the record that was here."""
    signature: str


class Record(Struct, frozen=True, omit_defaults=True):
    """One addition to the ledger. It has a call with its new events, or else one of the other two."""

    at: float
    call: CallRecord | None = None
    committed: bool = False
    """Whether the call's record came with a commit, and not in a batch."""
    event: GatewayEvent | None = None
    erased: Erasure | None = None


class Row(Struct, frozen=True):
    """A stored record. Seals cover its number and its body."""

    number: int
    call: str
    """The id under which it is filed; empty if it is no call's."""
    body: bytes
    fingerprint: int


class Listing(Struct, frozen=True):
    """What the indexes hold of a call."""

    id: str
    owner: str
    at: float
    tool: str
    outcome: str
    conversation: str
    words: str
    """Those of its arguments, and its approval's id, each between spaces."""
    committed: bool
    tags: frozenset[str]
    """Its rules and approvers. These add up over a call's records; the rest is replaced."""


class NewRecord(Struct, frozen=True):
    body: bytes
    owner: str | None = None
    """The user whom an event of the gateway's own is about."""
    listing: Listing | None = None
    erased: bool = False
    number: int | None = None
    fingerprint: int | None = None
    """The store gives it these two, unless it comes from another store."""

    @property
    def call(self) -> str | None:
        """The call's id; empty for an event of the gateway's own, and None for an erased record."""
        return self.listing.id if self.listing else None if self.erased else ""


unpack = msgspec.json.Decoder(Record).decode


def new_record(entry: CallRecord | GatewayEvent, *, committed: bool = False) -> NewRecord:
    if isinstance(entry, GatewayEvent):
        record = Record(entry.at, event=entry)
    else:
        record = Record(entry.events[-1].at if entry.events else entry.at, entry, committed)
    try:
        return _filed(record, encode(record))
    except UnicodeEncodeError:
        # A tool can return half of a surrogate pair, and its call must be recorded all the same.
        body = json.dumps(msgspec.to_builtins(record), ensure_ascii=False).encode(errors="replace")
        return _filed(unpack(body), body)


def read(row: Row) -> Record:
    try:
        return unpack(row.body)
    except ValueError:
        raise _damaged(f"Record {row.number} of the ledger cannot be read") from None


def copy_of(row: Row) -> NewRecord:
    return replace(_filed(read(row), row.body), number=row.number, fingerprint=row.fingerprint)


def _filed(record: Record, body: bytes) -> NewRecord:
    """A record with all that a store needs to find it again."""
    if record.call:
        return NewRecord(body, listing=_listing(record.call, record.committed, _tags(record.call)))
    if record.event:
        return NewRecord(body, term(record.event.user) or None)
    return NewRecord(body, erased=True)


async def entries_of(
    find: Callable[[], Awaitable[list[str]]], records_of: Callable[[list[str]], Awaitable[list[Row]]]
) -> list[CallRecord]:
    """The entries of the calls that a search finds. A short page would pass for the end of the ledger."""
    missing: set[str] = set()
    while ids := await find():
        calls: dict[str, list[Record]] = {}
        for row in await records_of(ids):
            calls.setdefault(row.call, []).append(read(row))
        if calls.keys() >= set(ids):
            return [_entry(calls[id]) for id in ids]
        if missing.intersection(ids):  # So it was not erased between the two steps.
            raise _damaged(f"The ledger's index lists the call {min(missing)!r}, which has no record")
        missing = set(ids) - calls.keys()
    return []


def listing_of(records: Sequence[Record]) -> Listing:
    """What the indexes should hold once they have taken these records of a call."""
    tags = frozenset().union(*(_tags(record.call) for record in records if record.call))
    return _listing(_entry(records), any(record.committed for record in records), tags)


def _listing(call: CallRecord, committed: bool, tags: frozenset[str]) -> Listing:
    words = words_in([call.arguments, call.approval.id] if call.approval else call.arguments)
    return Listing(
        id=call.id,
        owner=term(call.user.id),
        at=call.at,
        tool=term(call.tool),
        outcome=str(call.outcome),
        conversation=term(call.conversation),
        words=f" {' '.join(words)} ",
        committed=committed,
        tags=tags,
    )


def term(name: str) -> str:
    """A name in a form that every index can hold."""
    return name if len(name) <= _LONGEST_TERM else digest(name)


def tags_for(rule: str | None = None, approver: str | None = None) -> list[str]:
    names = {"rule": rule, "approver": approver}
    return [f"{kind}:{term(name)}" for kind, name in names.items() if name is not None]


def words_in(value: object) -> list[str]:
    """The runs of letters and digits in a JSON value's texts and numbers, in lower case, each once."""
    last_first = map(as_text, reversed(leaves(value)))  # The order of stored indexes, which `verify` checks.
    found = _WORD.findall(" ".join(last_first).casefold())
    return list(dict.fromkeys(word[:_LONGEST_WORD] for word in found))


def words_wanted(text: str | None) -> list[str]:
    """What a search's text asks for. A text without a word asks for one that nothing has."""
    return [] if text is None else words_in(text) or ["-"]


def _damaged(how: str) -> GatewayError:
    return GatewayError(f"{how}. The store was edited, or is damaged.", code="ledger_damaged")


def _entry(records: Sequence[Record]) -> CallRecord:
    """A batch may come late, so its records count only for a call that no commit has recorded."""
    counted = [record for record in records if record.committed] or records
    calls = [record.call for record in counted if record.call]
    if len(calls) == 1:
        return calls[0]
    events: tuple[CallEvent, ...] = ()
    for call in calls:
        from_the_start = call.events and call.events[0].kind == "made"
        events = call.events if from_the_start else events + call.events
    return replace(calls[-1], events=events)


def _tags(call: CallRecord) -> frozenset[str]:
    tags = [tag for rule in call.rules for tag in tags_for(rule=rule)]
    tags += [tag for event in call.events if event.by for tag in tags_for(approver=event.by)]
    return frozenset(tags)
