"""Who may see and answer a held call, and what their answer sets going."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import aclosing
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from gateway.calls.approval import APPROVAL_ID, Approval, StoredAnswer
from gateway.calls.executor import Executor
from gateway.calls.question import describe
from gateway.calls.round import CallResult, Round, RoundCall, State
from gateway.calls.round_store import EVERY_ROUND, RoundStore, StoredRound
from gateway.core.decision import Ask, Facts, ToolFacts, Via
from gateway.core.errors import BadRequest, NotFound
from gateway.core.json import JsonObject
from gateway.core.records import Outcome
from gateway.core.tasks import Tasks
from gateway.core.text import cut
from gateway.core.user import Caller, User
from gateway.runtime.context import RequestContext
from gateway.runtime.seen_roles import SeenRoles

_People = Mapping[tuple[str, str], Caller | None]
"""Callers as the gateway knows them now, by their identity. None if their way in is gone."""

_CURSOR = re.compile(rf"(\d{{1,12}}\.\d{{1,20}})~({APPROVAL_ID.pattern})", re.ASCII)
_LONGEST_REASON = 4096
_MOVED_ON = CallResult.error(
    Outcome.WITHDRAWN, "not run, because the user replied with something other than yes."
)
_REPLACED = CallResult.error(Outcome.WITHDRAWN, "not run, because the message that led to it was replaced.")
_REFUSED_ELSEWHERE = CallResult.error(Outcome.WITHDRAWN, "not run, because the same call got a no.")
_BY_OPERATOR = CallResult.error(
    Outcome.WITHDRAWN,
    "the gateway's operator withdrew this call. If the store was restored from a backup, the call may have "
    "run before that. Do not repeat it. Tell the user.",
)


class Answer(Struct, frozen=True):
    ids: tuple[str, ...]
    """Approvals of one round."""
    approved: bool
    reason: str = ""
    always: bool = False


class Held(Struct, frozen=True):
    """A call with its approval. It holds nothing of the conversation."""

    round: Round
    call: RoundCall
    approval: Approval

    @property
    def outcome(self) -> Outcome:
        return self.call.outcome if self.call.result else Outcome.PENDING

    @property
    def cursor(self) -> str:
        """Its place in a listing, which stays usable after it has been answered."""
        return f"{float(self.approval.expires_at)!r}~{self.approval.id}"

    def describe(self) -> JsonObject:
        return describe(self.call, self.approval) | {
            "object": "approval",
            "user": self.round.caller.user.id,
            "outcome": self.outcome,
            "created_at": int(self.approval.asked_at),
        }


class Listing(Struct, frozen=True):
    held: list[Held]
    next: str | None
    """The cursor after which the next page begins, if there is one."""


def held_in(round: Round) -> dict[str, Held]:
    return {call.approval.id: Held(round, call, call.approval) for call in round.calls if call.approval}


def no_such_approval() -> NotFound:
    return NotFound("No approval with this id is waiting for you.", code="approval_not_found")


async def withdraw_all(rounds: RoundStore) -> int:
    """End every user's held calls, approved or not, and return their number."""
    count = 0
    async for stored in rounds.unsettled(limit=EVERY_ROUND):
        held = [call.id for call in stored.round.calls if call.state is State.HELD]
        await stored.update(partial(Round.stop, call_ids=held, result=_BY_OPERATOR, now=rounds.store.now()))
        count += sum(stored.round[id].outcome is Outcome.WITHDRAWN for id in held)
    return count


class Approvals:
    def __init__(self, executor: Executor, rounds: RoundStore, seen_roles: SeenRoles, tasks: Tasks) -> None:
        self._seen_roles = seen_roles
        self._executor = executor
        self._rounds = rounds
        self._tasks = tasks
        self._now = rounds.store.now

    async def waiting(
        self, user: User, limit: int, after: str = "", chosen: Callable[[Held], bool] | None = None
    ) -> Listing:
        """A page of the open approvals that are the user's own or wait for them, soonest to expire first."""
        roles = self._rounds.snapshots.current.policy.grant(user.roles).roles
        found: list[Held] = []
        async with aclosing(self._rounds.waiting(user.id, roles, _place(after))) as listed:
            async for round, approval_id in listed:
                held = held_in(round)[approval_id]
                theirs = round.caller.user.id == user.id or self.asks_for(held, user)
                if theirs and (chosen is None or chosen(held)):
                    if len(found) == limit:
                        return Listing(found, found[-1].cursor)
                    found.append(held)
        return Listing(found, None)

    async def open(self, user: User, approval_id: str) -> StoredRound:
        """The round of an approval that the user asked for, may answer, or did answer."""
        stored = await self._rounds.find(approval_id) if APPROVAL_ID.fullmatch(approval_id) else None
        if stored:
            held = held_in(stored.round)[approval_id]
            own = stored.round.caller.user.id == user.id
            if own or any(self._is_asked(ask, held, user) for ask in held.approval.asks):
                await stored.expire()
                return stored
        raise no_such_approval()

    async def read(self, user: User, approval_id: str) -> Held:
        return held_in((await self.open(user, approval_id)).round)[approval_id]

    def asks_for(self, held: Held, user: User, via: Via | None = None) -> list[int]:
        """The positions of the open asks that the user can answer, in that way if one is given."""
        return [
            position
            for position, ask in held.approval.open_asks.items()
            if via is None or via in ask.via
            if user.id not in held.approval.approved_by(position) and self._is_asked(ask, held, user)
        ]

    async def decide(self, context: RequestContext, answer: Answer, via: Via) -> Held:
        """Answer one approval by its id. Raises `NotFound` unless the answer counted."""
        [approval_id] = answer.ids
        stored = await self.open(context.caller.user, approval_id)
        if await self.answer(context, stored, answer, via) is None:
            raise no_such_approval()
        return held_in(stored.round)[approval_id]

    async def answer(
        self, context: RequestContext, stored: StoredRound, answer: Answer, via: Via
    ) -> list[Held] | None:
        """Record an answer, and run what it frees. Returns the calls that it withdrew, if it counted.

        Once begun it goes on whether or not the client stays, so that no approved call is left unrun.
        """
        return await context.shield(self._tasks.spawn(self._answer(context, stored, answer, via)))

    async def connected(self, context: RequestContext, source: str) -> list[str]:
        """The calls that waited for the user's account at a source go on. Returns their approvals' ids."""

        def freed(before: Round, people: _People) -> Round:
            round = self._judged_again(before, people)
            after = round.connected(source, self._now())
            return before if after is round else after

        async def free() -> list[str]:
            ids = []
            async for stored in self._rounds.unsettled(owner=context.caller.user.id):
                asking = stored.round.asking
                people = await self._refresh(stored.round, context.caller)
                if await stored.update(partial(freed, people=people)):
                    ids += [
                        each.id for _, each in asking if (ask := each.connecting) and ask.connect == source
                    ]
                    await self._executor.advance(context, stored)
            return ids

        return await context.shield(self._tasks.spawn(free()))

    async def withdraw_unanswered(self, stored: StoredRound, approval_ids: Collection[str]) -> list[Held]:
        """The user moved on without answering."""

        def unanswered(held: Held) -> bool:
            asks = held.call.open_asks.values()
            return held.approval.id in approval_ids and any(not ask.approvers for ask in asks)

        return await self._withdraw(stored, unanswered, _MOVED_ON)

    async def withdraw_replaced(self, stored: StoredRound) -> list[Held]:
        """The round's turn was edited or regenerated."""
        return await self._withdraw(stored, lambda held: True, _REPLACED)

    async def _answer(
        self, context: RequestContext, stored: StoredRound, answer: Answer, via: Via
    ) -> list[Held] | None:
        was_open = {approval.id for _, approval in stored.round.asking}.intersection(answer.ids)
        people = await self._refresh(stored.round, context.caller)
        change = partial(self._answered, caller=context.caller, answer=answer, via=via, people=people)
        if not await stored.update(change):
            return None
        answered = [held for held in held_in(stored.round).values() if held.approval.id in was_open]
        withdrawn = [held for held in answered if held.outcome is Outcome.WITHDRAWN]
        await self._advance(context, stored)
        if not answer.approved:
            withdrawn += await self._withdraw_identical(stored.round.caller, answered)
        return withdrawn

    async def _advance(self, context: RequestContext, stored: StoredRound) -> None:
        """The calls run as the asker, whoever answered."""
        if stored.round.caller.user.id == context.caller.user.id:
            await self._executor.advance(context, stored)
            return
        as_asker = RequestContext(stored.round.caller, context.snapshot, context.record)
        try:
            await self._executor.advance(as_asker, stored)
        finally:
            self._executor.release(as_asker)

    async def _withdraw_identical(self, asker: Caller, answered: list[Held]) -> list[Held]:
        """A no covers the same call wherever else it waits."""
        refused = {held.call.identity for held in answered if held.call.result}

        def identical(held: Held) -> bool:
            return held.round.caller.end_user == asker.end_user and held.call.identity in refused

        withdrawn: list[Held] = []
        async for stored in self._rounds.unsettled(owner=asker.user.id):
            withdrawn += await self._withdraw(stored, identical, _REFUSED_ELSEWHERE)
        return withdrawn

    async def _withdraw(
        self, stored: StoredRound, chosen: Callable[[Held], bool], result: CallResult
    ) -> list[Held]:
        """End those of the chosen calls that have not started, and return them."""
        calls: dict[str, str] = {}

        def withdrawn(round: Round) -> Round:
            calls.clear()
            for held in held_in(round).values():
                if held.call.state is State.HELD and chosen(held):
                    calls[held.approval.id] = held.call.id
            return round.stop(calls.values(), result, self._now())

        await stored.update(withdrawn)
        return [held for id, held in held_in(stored.round).items() if id in calls]

    async def _refresh(self, round: Round, answering: Caller) -> _People:
        """The asker, those who have answered, and the one who is answering."""
        earlier = (answer.by for held in held_in(round).values() for answer in held.approval.answers)
        # Format 1 kept no credential with an answer, so there is nothing to judge its sender by.
        callers = {each.identity: each for each in (round.caller, *earlier, answering) if each.credential}
        return {identity: await self._seen_roles.refresh(each) for identity, each in callers.items()}

    def _answered(self, before: Round, caller: Caller, answer: Answer, via: Via, people: _People) -> Round:
        """Every answer may be the one that lets a call run, so everybody is judged again with it."""
        now, own = self._now(), before.caller.user.id == caller.user.id
        round = self._judged_again(before, people)
        reason = cut(answer.reason, _LONGEST_REASON)
        given = StoredAnswer(
            by=caller,
            ask=None,
            via=via,
            approved=answer.approved,
            reason=reason,
            always=answer.always,
            at=now,
        )
        answers = {}
        for held in held_in(round).values():
            if held.approval.id in answer.ids:
                asks = self.asks_for(held, caller.user, via)
                to_asks = [replace(given, ask=i, rule=held.approval.asks[i].rule) for i in asks]
                to_asks = [each for each in to_asks if self._stands(round, people, held.call, each)]
                # The asker can always take a call back, also one that is not theirs to approve.
                answers[held.call.id] = to_asks or ([given] if own else [])
        after = round.answer(answers, now)
        return before if after is round else after

    def _judged_again(self, round: Round, people: _People) -> Round:
        round = replace(round, caller=self._asker(round.caller, people))
        return round.void(partial(self._stands, round, people), self._now())

    def _asker(self, asker: Caller, people: _People) -> Caller:
        """With their newest roles. Another credential that they answered with can only take some away."""
        asker = people.get(asker.identity) or asker
        policy, roles = self._rounds.snapshots.current.policy, asker.user.roles
        for other in people.values():
            if other and other.user.id == asker.user.id:
                granted = {*other.user.roles, *policy.grant(other.user.roles).roles}
                roles = tuple(role for role in roles if role in granted)
        return replace(asker, user=replace(asker.user, roles=roles))

    def _stands(self, round: Round, people: _People, call: RoundCall, answer: StoredAnswer) -> bool:
        """Whether its sender could give this answer now."""
        if answer.by.identity not in people or call.approval is None or answer.ask is None:
            return True
        sender, held = people[answer.by.identity], Held(round, call, call.approval)
        return sender is not None and self._is_asked(call.approval.asks[answer.ask], held, sender.user)

    def _is_asked(self, ask: Ask, held: Held, user: User) -> bool:
        asker, call = held.round.caller.user, held.call
        tool = ToolFacts(call.tool, call.source, call.read_only, call.client)
        facts = Facts(asker, tool, call.arguments, self._now())
        return self._rounds.snapshots.current.policy.may_answer(ask, facts, user)


def _place(cursor: str) -> tuple[float, str] | None:
    if not cursor:
        return None
    if not (parts := _CURSOR.fullmatch(cursor)):
        raise BadRequest(
            '"after" must be the "next" of an earlier page.', code="invalid_value", param="after"
        )
    return float(parts[1]), parts[2]
