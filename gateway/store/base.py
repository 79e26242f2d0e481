"""What a store must do. It knows nothing of approvals: those are built on `commit`."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Final, Protocol

from msgspec import Struct

from gateway.core.records import CallRecord, GatewayEvent, Outcome
from gateway.core.units import MIB
from gateway.store.records import Listing, NewRecord, Row

FORMAT: Final = 2
"""The version of what the stores write. Raise it with any change that an older gateway would misread."""
UPGRADED: Final = "upgraded-from:1"
"""A public document, which lasts as long as the sets that format 1 wrote may."""

DEADLINE: Final = 2.0
"""Seconds that one operation may take."""
SEARCH_DEADLINE: Final = 30.0
"""The same for one that may have much to read, and so can be slow while the store is well."""
CACHED: Final = "cache:"
"""Starts the keys of sets that may be lost at any time."""
ANY: Final = "*"
"""As `Change.expect`: whatever is there."""
PAGE: Final = 1000
PAGE_BYTES: Final = 4 * MIB
"""How much is read or erased at a time, so that other work gets in between."""
MOST_MEMBERS: Final = 32
"""How many members of one set are kept; the oldest go first."""


class Document(Struct, frozen=True):
    owner: str
    key: str
    value: bytes
    version: str


class Change(Struct, frozen=True):
    key: str
    value: bytes | None
    """None deletes the document."""
    keep: float = 0.0
    """Seconds until the document is gone."""
    expect: str | None = ANY
    """The version that it must have now; None if it must not exist."""
    due: float | None = None
    """When, on the store's clock, `Store.due` starts to list it."""
    public: bool = False
    """Whether `Store.find` finds it. The commit fails if another owner has a public document of this key."""
    queues: Mapping[str, float] = {}
    """The queues that list it, each with the time that gives it its place there."""


class Queued(Struct, frozen=True):
    at: float
    document: Document


class Member(Struct, frozen=True):
    """One value in the set at `key`. It replaces a member with the same `id`."""

    owner: str
    key: str
    id: str
    value: bytes
    keep: float
    """Seconds until it is gone. With zero, it only takes out the member that it replaces."""


class Search(Struct, frozen=True, kw_only=True):
    """Which ledger entries to read. They come newest first, by `at` and then `id`."""

    id: str | None = None
    user: str | None = None
    tool: str | None = None
    conversation: str | None = None
    rule: str | None = None
    """Any rule that decided the call or asked about it."""
    approver: str | None = None
    """Anyone who answered a question about it."""
    text: str | None = None
    """Words, each of which is a whole word of its arguments or its approval's id, in any case."""
    outcomes: frozenset[Outcome] | None = None
    since: float | None = None
    until: float | None = None
    """An entry at `since` is included, and one at `until` is not."""
    before: tuple[float, str] | None = None
    """The `at` and `id` of the previous page's last entry."""
    limit: int = 100
    """At least 1."""


class Increment(Struct, frozen=True):
    """An amount to add to a counter. The counter goes back to zero `seconds` after its first amount."""

    owner: str
    name: str
    seconds: float
    amount: int


class Count(Struct, frozen=True):
    total: int
    resets: float
    """When, on the store's clock, it goes back to zero."""


class Usage(Struct, array_like=True):
    """What one user spent on one model in one day."""

    day: int
    """Days since the epoch, in UTC."""
    user: str
    model: str
    rounds: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cost: float = 0.0


class Spending(Struct, frozen=True):
    """A batch to add. Each writer numbers its batches, so that one which is sent twice counts once."""

    writer: str
    number: int
    increments: list[Increment]
    usage: list[Usage]


class Documents(Protocol):
    """Versioned documents, and sets of small values. Each belongs to an owner, the id of a user."""

    def now(self) -> float:
        """The time on the store's clock, which all replicas share."""

    async def read(self, owner: str, keys: Sequence[str]) -> list[Document | None]: ...

    async def find(self, key: str) -> Document | None:
        """A public document, whoever owns it."""

    async def commit(
        self,
        owner: str,
        changes: Sequence[Change],
        entries: Sequence[CallRecord] = (),
        members: Sequence[Member] = (),
        *,
        wait: bool = True,
    ) -> str | None:
        """Write the changes, ledger entries and members, all or nothing, so that a crash cannot undo it.

        Returns the random version that the changed documents now have, or None if an `expect` did not hold.
        Pass `wait=False` if a crash may undo it without harm. A store that syncs its disk only now and then
        does not hold it up, and the next commit that waits makes it last too.
        """

    async def due(self, before: float, *, owner: str | None = None, limit: int = 1000) -> list[Document]:
        """The documents whose `due` is at or before that time, which may be infinity; soonest first."""

    async def queue(
        self, name: str, *, after: tuple[float, str] | None = None, limit: int = 100
    ) -> list[Queued]:
        """The documents of a queue, by their time and then their key, from after that time and key on."""

    async def queue_length(self, name: str) -> int: ...

    async def wait(self, owner: str, key: str, version: str) -> None:
        """Return once a document no longer has that version. It may return early, so read it to know."""

    async def remember(self, *members: Member) -> None:
        """Add to sets. Every replica sees them on return, but it does not wait for the disk."""

    async def recall(self, owner: str, keys: Sequence[str]) -> Mapping[str, Sequence[bytes]]:
        """The members of those sets that have any, oldest first."""


class Ledger(Protocol):
    """The record of calls. An entry that must not be lost is written by `Documents.commit`."""

    def now(self) -> float: ...

    async def record(self, entries: Sequence[CallRecord | GatewayEvent]) -> None:
        """Add records of any users, without waiting for the disk. One that is sent twice is added once.

        These may come late, so none of them changes the entry of a call that a commit has recorded.
        """

    async def append(self, records: Sequence[NewRecord]) -> None:
        """The same, for records that are already in their stored form."""

    async def search(self, search: Search) -> list[CallRecord]: ...

    async def count_entries(self, search: Search) -> int:
        """How many the search finds, up to its limit."""

    async def gateway_events(self, before: int | None, limit: int) -> list[Row]:
        """The records that belong to no call, newest first, from below that number."""


class Counters(Protocol):
    """What limits count, and each day's usage."""

    def now(self) -> float: ...

    async def count(self, increments: Sequence[Increment]) -> list[Count]:
        """Add to counters, in one round trip, and return where each then stands."""

    async def spend(self, spending: Spending) -> None: ...

    async def usage(self, first_day: int, last_day: int, user: str | None = None) -> list[Usage]: ...


class Upkeep(Protocol):
    """What sealing, verifying, erasing and moving need. No request uses any of it.

    Records have rising numbers, with gaps. A seal is stored as bytes, under its own number.
    """

    def now(self) -> float: ...

    async def last_number(self) -> int:
        """A number up to which no more records can appear; 0 if that cannot be told at present."""

    async def records(self, after: int) -> list[Row]:
        """The next records, in order: at most `PAGE`, and little more than `PAGE_BYTES`."""

    async def records_of(self, calls: Sequence[str]) -> list[Row]:
        """The records that make the entries of these calls. Those of one call are in order."""

    async def misfiled(self, listings: Sequence[Listing]) -> list[str]:
        """The calls of which the indexes say something else than this."""

    async def seals(self, after: int, limit: int) -> list[tuple[int, bytes]]:
        """The next seals, in order, each with its number."""

    async def last_seal(self) -> bytes | None: ...

    async def add_seals(self, seals: Mapping[int, bytes], last: int) -> bool:
        """False if the number of the first is taken. Later records get numbers above `last`."""

    async def cut(self, number: int, seal: bytes, last: int) -> None:
        """Make this the first seal, and drop the records up to `last`, all or nothing."""

    async def records_about(self, owner: str) -> list[Row]:
        """Some of a user's records, with all the records of each call among them."""

    async def erase(self, rows: Sequence[Row]) -> None:
        """Put these in place of the records of their numbers, and take their calls out of the indexes."""

    async def drop(self, owner: str) -> None:
        """Erase all else that an owner has, and what is left in the store's files of their records."""

    async def sweep(self, now: float) -> None:
        """Free the room of what had expired by then, the ledger aside. Reads never depend on it."""

    def export(self) -> AsyncIterator["Contents"]:
        """All but the ledger, some at a time."""


class Contents(Struct, frozen=True, kw_only=True):
    """Part of a store, in the terms in which it is written."""

    documents: list[tuple[str, Change]] = []
    """Each with its owner."""
    members: list[Member] = []
    counters: list[Increment] = []
    usage: list[Usage] = []


class Store(Documents, Ledger, Counters, Upkeep, Protocol):
    """Every operation has a deadline and raises `StoreUnavailable` past it. None blocks the event loop."""

    async def open(self) -> None:
        """Upgrades an older format. Raises `SettingError` if the store is unfit, but not if it is down.

        Call `close` even if this fails.
        """

    async def close(self) -> None: ...

    async def ping(self) -> None:
        """Raises `StoreUnavailable`, with the reason, unless a commit could be made now."""


def newer_format(found: int) -> str:
    return (
        f"a newer gateway wrote it, in format {found}, and this one reads format {FORMAT};"
        " upgrade the gateway, or restore a backup from before the upgrade"
    )
