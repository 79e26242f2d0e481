"""Keeps a round: in memory while it only reads, and in the store from its first write or question on.

In the store every change is a compare-and-set that carries its ledger entries with it.
"""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Mapping, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.calls.approval import Approval
from gateway.calls.record import Recorder
from gateway.calls.round import ALREADY_HELD, CallDecision, CallRefused, Round, RoundCall, State
from gateway.calls.webhook import Webhook
from gateway.config.settings import LimitSettings
from gateway.core.errors import Unavailable
from gateway.core.json import encode
from gateway.core.records import CallRecord, Outcome
from gateway.core.tasks import stop
from gateway.core.units import DAY
from gateway.runtime.snapshot import Snapshots
from gateway.store.base import ANY, Change, Document, Documents, Member

Transition = Callable[[Round], Round]

LEASE_MARGIN = 5.0

EVERY_ROUND = 1_000_000
"""As the limit of a listing that must leave none out."""

_MOST_LISTED = 10_000
_AT_A_TIME = 50
_CHECK_EVERY = 0.25
"""How often a waiting request looks at the clock and at its own condition. The store is not asked."""
_LONGEST_WAIT = 15.0
"""After this long a waiting request reads the round again, in case a notification was lost."""

ASKED = "asked"
"""The queue of all open approvals, oldest first. Each role has another, by when they expire."""

_decode = msgspec.json.Decoder(Round).decode


class Overtaken(Unavailable):
    """Another request for the same turn got into the store first. The turn catches this, and joins it."""

    def __init__(self) -> None:
        super().__init__("Another request is working on this turn.", code="turn_overtaken")


class Attachments(Struct, frozen=True, kw_only=True):
    """What the round's maker wants stored beside it, by key. It is encoded only if the round is stored."""

    documents: Mapping[str, object] = {}
    members: Mapping[str, object] = {}
    changes: Sequence[Change] = ()
    """These three go into the round's first commit. The first two last as long as the round."""
    unless: Sequence[str] = ()
    """If one of these documents exists, the round is not stored but overtaken."""
    with_question: Mapping[str, object] = {}
    """Documents that are needed only while a call of the round waits for an answer."""


NO_ATTACHMENTS = Attachments()


class StoredRound:
    """A round as one task last saw it. Others may have moved it on in the store since."""

    def __init__(self, rounds: "RoundStore", round: Round, version: str | None = None) -> None:
        self.round = round
        self.attachments = NO_ATTACHMENTS
        self._rounds = rounds
        self._store = rounds.store
        self._version = version
        self._question_kept_until = 0.0
        self._unannounced: list[tuple[RoundCall, CallRecord]] = []
        self._lock = asyncio.Lock()

    @property
    def in_store(self) -> bool:
        return self._version is not None

    async def update(self, transition: Transition) -> bool:
        """Apply a transition, again on each newer state until it sticks. False if it changes nothing."""
        while (changed := await self.attempt(transition)) is None:
            pass
        return changed

    async def attempt(self, transition: Transition, guards: Sequence[Change] = ()) -> bool | None:
        """Like `update`, once. None means that the round or a guard had changed, and nothing was done."""
        async with self._lock:
            before = self.round
            after = transition(before)
            if after is before:
                return False
            changed = [
                (was, now) for was, now in zip(before.calls, after.calls, strict=True) if was is not now
            ]
            calls = [call for _, call in changed]
            if self.in_store or guards or any(map(_needs_store, calls)):
                return await self._commit(after, changed, guards)
            self.round = after
            self._rounds.recorder.publish(after, calls)
            return True

    async def refuse(self, call: RoundCall, refusal: CallRefused) -> None:
        await self.update(
            lambda round: round.stop([call.id], refusal.result, self._store.now(), refusal.decision)
        )

    async def refresh(self) -> None:
        """Read the round again, and expire what is due."""
        async with self._lock:
            await self._reload()
        await self.expire()

    async def wait_while(self, condition: Callable[[Round], bool]) -> None:
        """Wait for others to move the round on, on any replica. Their commits wake it."""
        while self._version is not None and condition(self.round):
            key, owner = _round_key(self.round.id), self.round.caller.user.id
            until = min(self.round.due or math.inf, self._store.now() + _LONGEST_WAIT)
            changed = asyncio.create_task(self._store.wait(owner, key, self._version))
            try:
                await asyncio.wait([changed], timeout=_CHECK_EVERY)
                while not changed.done() and self._store.now() < until and condition(self.round):
                    await asyncio.wait([changed], timeout=_CHECK_EVERY)
                if changed.done():
                    changed.result()
            finally:
                await stop(changed)
            await self.refresh()

    async def expire(self) -> None:
        await self.update(lambda round: round.expire(self._store.now()))

    async def erase_results(self) -> None:
        """Erase what tools returned from the stored round. The ledger keeps its own, masked copy."""
        async with self._lock:
            while not await self._commit(self.round.without_results(), [], ()):
                pass

    async def list_approvals(self) -> None:
        """Put its open approvals in their queues. Only a round of format 1 needs this."""
        async with self._lock:
            while not await self._commit(self.round, [], [], [approval for _, approval in self.round.asking]):
                pass

    async def _commit(
        self,
        after: Round,
        changed: list[tuple[RoundCall, RoundCall]],
        guards: Sequence[Change],
        listed: Sequence[Approval] = (),
    ) -> bool | None:
        settings, owner = self._rounds.snapshots.current.settings, after.caller.user.id
        now, attached = self._store.now(), self.attachments
        timeouts = [call.timeout for call in after.calls if call.state is State.RUNNING]
        after = replace(after, lease=now + max([settings.loop.tool_timeout, *timeouts]) + LEASE_MARGIN)
        asked = [call.approval for was, call in changed if call.approval and not was.approval]
        open_for = max((ask.expires for call in after.calls for ask in call.open_asks.values()), default=0.0)
        keep = open_for + max(settings.retention.hidden_rounds, DAY)

        changes = [Change(_round_key(after.id), encode(after), keep, self._version, after.due), *guards]
        moved = [call.approval for was, call in changed if call.approval and call.approval != was.approval]
        changes += [_pointer(after, approval, keep, new=approval in asked) for approval in (*moved, *listed)]
        members = []
        if not self.in_store:
            changes += [*_documents(attached.documents, keep), *attached.changes]
            changes += [Change(key, None, expect=None) for key in attached.unless]
            members = [Member(owner, key, "", encode(value), keep) for key, value in attached.members.items()]
        if longer := bool(asked) and now + open_for > self._question_kept_until:
            changes += _documents(attached.with_question, open_for + DAY)

        describe = self._rounds.recorder.describe
        records = [describe(after, call, was if self.in_store else None) for was, call in changed]
        unconfirmed = self._unannounced
        self._unannounced = [
            (call, record)
            for (was, call), record in zip(changed, records, strict=True)
            if call.state is not State.RUNNING and (call.state is not was.state or call.trace != was.trace)
        ]
        changes += self._rounds.webhook.outgoing(
            record for call, record in self._unannounced if _is_for_webhook(call)
        )
        if not self.in_store:  # Their later records will have only what is new.
            reading = (c for was, c in zip(self.round.calls, after.calls, strict=True) if was is c)
            records += [describe(after, call) for call in reading if call.state is State.RUNNING]
        wait = any(_is_binding(was, call) for was, call in changed)
        version = await self._store.commit(owner, changes, records, members, wait=wait)
        if version is None:
            self._unannounced = unconfirmed
            await self._reload()
            return None
        self.round, self._version = after, version
        if longer:
            self._question_kept_until = now + open_for + DAY / 2
        self._announce()
        return True

    def _announce(self) -> None:
        """Announce those of our changes that took, also from a commit whose confirmation was lost."""
        for call, record in self._unannounced:
            if (self.round[call.id].state, self.round[call.id].ended) == (call.state, call.ended):
                self._rounds.recorder.announce(record)
                if record.approval:
                    self._rounds.webhook.wake()
        self._unannounced = []

    async def _reload(self) -> None:
        keys = [_round_key(self.round.id), *self.attachments.unless]
        document, *rivals = await self._store.read(self.round.caller.user.id, keys)
        if not self.in_store:
            if document or any(rivals):
                raise Overtaken
        elif document:
            self.round, self._version = _decode(document.value), document.version
            self._announce()
        else:
            raise Unavailable("The calls of this turn were erased from the store.", code="round_erased")


class RoundStore:
    def __init__(self, store: Documents, recorder: Recorder, webhook: Webhook, snapshots: Snapshots) -> None:
        self.webhook = webhook
        self.store = store
        self.recorder = recorder
        self.snapshots = snapshots

    def create(self, round: Round) -> StoredRound:
        """The calls that were refused at once are recorded here."""
        self.recorder.publish(round, round.calls)
        return StoredRound(self, round)

    async def load(self, owner: str, round_ids: Sequence[str]) -> list[StoredRound]:
        """Those of the rounds that exist."""
        documents = await self.store.read(owner, [_round_key(round_id) for round_id in round_ids])
        return [self._open(document) for document in documents if document]

    async def find(self, approval_id: str) -> StoredRound | None:
        """The round that holds an approval, whoever's it is."""
        pointer = await self.store.find(_approval_key(approval_id))
        found = await self.load(pointer.owner, [pointer.value.decode()]) if pointer else []
        return found[0] if found else None

    async def unsettled(
        self, *, owner: str | None = None, due_by: float = math.inf, limit: int = _MOST_LISTED
    ) -> AsyncIterator[StoredRound]:
        documents = await self.store.due(due_by, owner=owner, limit=limit)
        for count, document in enumerate(documents, 1):
            yield self._open(document)
            if count % _AT_A_TIME == 0:
                await asyncio.sleep(0)

    async def check_may_wait(
        self, round: Round, call: RoundCall, decision: CallDecision, limits: LimitSettings
    ) -> None:
        """Raises `CallRefused` if the same call waits in the conversation, or too many of the user's do."""
        now = self.store.now()
        held = [
            (stored.round, other)
            async for stored in self.unsettled(owner=round.caller.user.id)
            for other, approval in stored.round.asking
            if approval.expires_at > now
        ]
        if any(round.shares_conversation(its) and other.identity == call.identity for its, other in held):
            raise CallRefused(ALREADY_HELD, decision)
        if len(held) >= (limit := limits.pending_approvals):
            message = f"not run, because {limit} calls already wait for approval (limits.pending_approvals)."
            raise CallRefused.because(Outcome.DENIED, message, decision)

    async def waiting(
        self, user: str, roles: Collection[str], after: tuple[float, str] | None = None
    ) -> AsyncGenerator[tuple[Round, str], None]:
        """The open approvals that are the user's own or ask one of the roles, each with its round.

        They come by when they expire and then by id, from after that time and id on.
        """
        start = max(after or (0, ""), (self.store.now(), "~"))
        own = {
            (approval.expires_at, approval.id): stored.round
            async for stored in self.unsettled(owner=user)
            for _, approval in stored.round.asking
        }
        while True:
            others, end = await self._next_asking(roles, start)
            found = others | {place: round for place, round in own.items() if start < place <= end}
            for place in sorted(found):
                yield found[place], place[1]
            if end[0] == math.inf:
                return
            start = end

    async def _next_asking(
        self, roles: Collection[str], after: tuple[float, str]
    ) -> tuple[dict[tuple[float, str], Round], tuple[float, str]]:
        """The next approvals in the queues of the roles, and the place up to which those are all."""
        start = after[0], _approval_key(after[1])
        pages = await asyncio.gather(
            *(self.store.queue(_role_queue(role), after=start, limit=_AT_A_TIME) for role in roles)
        )
        pointers = {
            (each.at, each.document.key.removeprefix(_approval_key(""))): each.document
            for page in pages
            for each in page
        }
        places = sorted(pointers)[:_AT_A_TIME]
        loaded = await asyncio.gather(
            *(self.load(pointers[place].owner, [pointers[place].value.decode()]) for place in places)
        )
        found = {
            place: stored.round
            for place, rounds in zip(places, loaded, strict=True)
            for stored in rounds
            if any(approval.id == place[1] for _, approval in stored.round.asking)
        }
        return found, places[-1] if len(places) == _AT_A_TIME else (math.inf, "")

    def _open(self, document: Document) -> StoredRound:
        return StoredRound(self, _decode(document.value), document.version)


def _documents(values: Mapping[str, object], keep: float) -> list[Change]:
    return [Change(key, encode(value), keep) for key, value in values.items()]


def _pointer(round: Round, approval: Approval, keep: float, *, new: bool) -> Change:
    """The document that leads from an approval's id, and from its approvers' queues, to its round."""
    asks = approval.open_asks.values()
    queues = {_role_queue(role): approval.expires_at for ask in asks for role in ask.approvers}
    queues |= {ASKED: approval.asked_at} if asks else {}
    key, expect = _approval_key(approval.id), None if new else ANY
    return Change(key, round.id.encode(), keep, expect, public=True, queues=queues)


def _needs_store(call: RoundCall) -> bool:
    return call.state is State.HELD or (call.state is State.RUNNING and not call.read_only)


def _is_for_webhook(call: RoundCall) -> bool:
    """The webhook tells of approvals, and a wait for a connection is none."""
    return call.approval is not None and call.approval.asks_people and not call.approval.connecting


def _is_binding(was: RoundCall, call: RoundCall) -> bool:
    """Whether a write could run twice, or after its refusal, if a crash of the store undid this change."""
    if call.state is State.RUNNING:
        return not call.read_only
    return was.state is State.HELD and call.state is State.DONE and call.outcome is not Outcome.EXPIRED


def _round_key(round_id: str) -> str:
    return f"round:{round_id}"


def _role_queue(role: str) -> str:
    return f"asks:{role}"


def _approval_key(approval_id: str) -> str:
    return f"approval:{approval_id}"
