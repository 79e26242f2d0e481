"""What a turn leaves in the store, so that a retry or an answer can take it up again.

A turn's stored rounds are numbered `turn.1`, `turn.2` and so on, and each can be created only once. So two
requests for one turn cannot both get their writes in: the slower one is overtaken, and joins the other.
"""

import hashlib
from typing import TypeVar

import msgspec
from msgspec import Struct

from gateway.calls.journal import Journal, Journals, Overtaken
from gateway.core.chat import Reply
from gateway.core.errors import BadRequest, GatewayError, StoreUnavailable, drop_tracebacks
from gateway.core.ids import random_hex
from gateway.core.json import digest, encode
from gateway.core.records import RAN
from gateway.core.units import DAY, MINUTE
from gateway.core.user import Caller
from gateway.store.base import Change
from gateway.turn.history import Step
from gateway.turn.request import Retry, TurnRequest

T = TypeVar("T")

RETRY_WINDOW = 35 * MINUTE
"""The OpenAI SDKs try three times, for up to ten minutes each."""
_LATE = 10.0
"""A busy replica may read a first try this many seconds after another has read its retry."""


class _Pointer(Struct):
    """From a request to the turn that serves it."""

    turn: str
    body: str
    at: float
    by_retry: bool


class Trail:
    def __init__(self, journals: Journals, caller: Caller, request: TurnRequest, retry: Retry) -> None:
        self.steps: list[Step] = []
        self.journals: list[Journal] = []
        self._home = journals
        self._store = journals.store
        self._user = caller.user.id
        self._caller = caller
        self._request = request
        self._retry = retry
        self._began = journals.store.now()
        self._turn = ""
        self._stored = 0
        self._pointed = False
        self._blind: StoreUnavailable | None = None

    @property
    def next_round(self) -> str:
        self._turn = self._turn or random_hex(12)
        return f"{self._turn}.{self._stored + 1}"

    def passed(self, journal: Journal) -> None:
        """Note that a round is over."""
        if journal.stored:
            self._follow(journal.round.id)

    async def rejoin(self) -> Reply | Journal | None:
        """For a retry: the first try's reply, or its last stored round, or None if it has neither yet."""
        try:
            while not self._pointed:
                pointer, version = await self._pointer()
                if pointer:
                    self._turn, self._pointed = pointer.turn, True
                elif await self._store.commit(self._user, [self._point(version, by_retry=True)]):
                    self._pointed = True
                    return None
            return await self._read(f"reply:{self._turn}", Reply) or await self.resume()
        except StoreUnavailable as error:
            drop_tracebacks(error)
            self._blind = error  # Plain chat may go on, but no write: the first try may have made it.
            return None

    async def resume(self, round_id: str | None = None) -> Journal | None:
        """Go to the turn's last stored round, from `round_id` if given. None if there is none to go to."""
        if round_id:
            self._follow(round_id)
            self._stored -= 1
        last = None
        while found := await self._home.load(self._user, [self.next_round]):
            [last] = found
            self.journals.append(last)
            self._stored += 1
        if last:
            self.steps = await self._read(f"steps:{last.round.id}", list[Step]) or []
        return last if self.steps else None

    async def opening(self, keep: float) -> list[Change]:
        if self._blind:
            raise self._blind
        changes = [Change(f"steps:{self.next_round}", encode(self.steps), keep)]
        if self._pointed or self._stored or not self._retry.body:
            return changes
        pointer, version = await self._pointer()
        # Our own retry got ahead of us.
        if pointer and pointer.by_retry and pointer.at >= self._began - _LATE:
            self._turn, self._pointed = pointer.turn, True
            raise Overtaken
        return [*changes, self._point(version, by_retry=False)]

    def holding(self, keep: float) -> list[Change]:
        return [Change(f"request:{self.next_round}", encode(self._request), keep)]

    async def close(self, reply: Reply) -> None:
        """Keep the reply for a retry, unless asking the model again would do as well."""
        if not self._blind and (self._stored or (self._pointed and self._retry.key)):
            change = Change(f"reply:{self._turn}", encode(reply), self._window)
            await self._store.commit(self._user, [change], wait=False)

    def naming_writes(self, error: GatewayError) -> GatewayError:
        """An error that follows a write says so, and tells SDKs not to send the request again."""
        calls = {call.id: call for journal in self.journals for call in journal.round.calls}
        if ran := [f"{c.tool} ({c.outcome})" for c in calls.values() if not c.read_only and c.outcome in RAN]:
            error.message += f" These calls had already run: {', '.join(ran)}."
            error.headers["x-should-retry"] = "false"
        return error

    @property
    def _window(self) -> float:
        return DAY if self._retry.key else RETRY_WINDOW

    def _follow(self, round_id: str) -> None:
        self._turn, _, number = round_id.partition(".")
        self._stored = int(number)

    def _names(self) -> tuple[str, str]:
        """The pointer's key, and the body's fingerprint."""
        body = hashlib.sha256(self._retry.body).hexdigest()
        name = self._retry.key or [body, self._caller.conversation, self._caller.side_task]
        return f"retry:{digest(name)}", body

    def _point(self, version: str | None, *, by_retry: bool) -> Change:
        key, body = self._names()
        turn = self.next_round.partition(".")[0]
        return Change(key, encode(_Pointer(turn, body, self._store.now(), by_retry)), self._window, version)

    async def _pointer(self) -> tuple[_Pointer | None, str | None]:
        key, body = self._names()
        [document] = await self._store.read(self._user, [key])
        if document is None:
            return None, None
        pointer = msgspec.json.decode(document.value, type=_Pointer)
        if pointer.body != body:
            message = (
                "This Idempotency-Key was already used with another body. Use a new key for a new request."
            )
            raise BadRequest(message, code="idempotency_key_reused")
        return pointer, document.version

    async def _read(self, key: str, kind: type[T]) -> T | None:
        [document] = await self._store.read(self._user, [key])
        return msgspec.json.decode(document.value, type=kind) if document else None


async def held_request(journals: Journals, user: str, round_id: str) -> TurnRequest | None:
    """The request whose turn stopped at this round's question."""
    [document] = await journals.store.read(user, [f"request:{round_id}"])
    return msgspec.json.decode(document.value, type=TurnRequest) if document else None
