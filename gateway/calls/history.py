"""What the policy knows of a call's conversation. Only a policy that follows conversations comes here.

A turn says what its messages show. Beside that, the store has each conversation's labels and each "always"
under the conversation's id, and the ledger has its calls. A caller without a chat has only those.
"""

import asyncio
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from msgspec import Struct

from gateway.calls.round import Past, Round, RoundCall
from gateway.core.decision import ConversationFacts, Decision, Facts, PastCall
from gateway.core.errors import StoreUnavailable
from gateway.core.json import as_text, digest, leaves
from gateway.core.records import RAN, CallRecord, Outcome
from gateway.core.units import DAY
from gateway.core.user import Caller
from gateway.policy.conversation import holds_whole, past_calls
from gateway.policy.policy import Policy
from gateway.policy.words import Words
from gateway.runtime.context import RequestContext
from gateway.store.base import Member, Search, Store
from gateway.store.ledger import LedgerWriter, entries
from gateway.store.write_behind import WriteBehind

WITHOUT_A_CHAT = DAY
"""How far back the conversation of a caller without a transcript reaches, since it has no beginning."""

_SHORTEST_TRACED = 3
_MOST_TRACED = 20
_LAST_RESULTS = 100


class Reading(Struct, frozen=True):
    """A text that brought labels into the conversation."""

    tool: str
    """Empty for an attachment."""
    labels: frozenset[str]
    text: str


class Texts(Struct, frozen=True):
    """What a turn has at hand while its calls are first decided. None of it is stored."""

    words: str = ""
    readings: Sequence[Reading] = ()


class History:
    def __init__(self, store: Store, ledger: LedgerWriter, write_behind: WriteBehind) -> None:
        self._store = store
        self._ledger = ledger
        self._write_behind = write_behind

    async def labels(self, policy: Policy, caller: Caller, conversation: str) -> frozenset[str]:
        """Those that the store has for a conversation; all, if it cannot be read."""
        try:
            return await self._recall("labels", caller, conversation) if policy.labels.every else frozenset()
        except StoreUnavailable:
            return policy.labels.every

    async def add_labels(self, context: RequestContext, labels: Iterable[str]) -> None:
        """Store labels for the request's conversation."""
        keep = context.settings.retention.hidden_rounds
        await self._add("labels", context.caller, context.record.conversation, labels, keep)

    async def past_without_a_chat(self, context: RequestContext) -> Past:
        labels = await self.labels(context.snapshot.policy, context.caller, context.record.conversation)
        return Past(tuple(labels), endless=True)

    async def note(self, context: RequestContext, round: Round, call: RoundCall, outcome: Outcome) -> None:
        """Keep what a call that ends so leaves in its conversation, before anyone can read its result."""
        if round.lookup_for:
            return
        keep = WITHOUT_A_CHAT if _is_endless(round) else context.settings.retention.hidden_rounds
        labels = context.snapshot.policy.brought_by(round.caller.user, call.tool, outcome, call.client)
        await self._add("labels", round.caller, round.conversation, labels, keep)
        if call.approval and outcome is not Outcome.DENIED:
            await self._add("always", round.caller, round.conversation, call.approval.remembered, keep)

    async def facts(self, policy: Policy, round: Round, call: RoundCall, facts: Facts, texts: Texts) -> None:
        """Fill in `facts.conversation`, as far as the call's rules read it."""
        rules = policy.covering(facts)
        # Without a past, the round was made before the policy had labels.
        labels = policy.labels.known(round.past.labels if round.past else policy.labels.every)
        typed = call.decision.typed | facts.conversation.typed
        known = ConversationFacts(id=round.conversation, labels=labels, words=texts.words, typed=typed)
        if any("calls" in rule.conversation_fields for rule in rules):
            known.calls = await self._calls(policy, round, call)
        if any(rule.remember for rule in rules):
            with suppress(StoreUnavailable):
                known.remembered = await self._recall("always", round.caller, round.conversation)
        facts.conversation = known

    async def warning(self, policy: Policy, round: Round, facts: Facts, why: Decision, texts: Texts) -> str:
        """What a question says of the conversation: its labels, and where the arguments came from."""
        readings = [each for each in texts.readings if not each.labels.isdisjoint(why.labels)]
        if why.labels:
            with suppress(StoreUnavailable):
                readings += await self._recorded_readings(policy, round, why.labels)
        return await asyncio.to_thread(_warning, policy, facts, why, readings)

    async def recorded(
        self, user: str, conversation: str, since: float | None = None, limit: int = sys.maxsize
    ) -> list[CallRecord]:
        """A conversation's calls in the ledger, oldest first."""
        await self._ledger.flush()
        search = Search(user=user, conversation=conversation, since=since, limit=limit)
        return [entry async for entry in entries(self._store, search) if not entry.lookup_for][::-1]

    async def _recorded_for(self, round: Round, limit: int = sys.maxsize) -> list[CallRecord]:
        since = self._store.now() - WITHOUT_A_CHAT if _is_endless(round) else None
        return await self.recorded(round.caller.user.id, round.conversation, since, limit)

    async def _calls(self, policy: Policy, round: Round, call: RoundCall) -> list[PastCall]:
        """The ledger has those that the messages have lost. The messages have those from before a fork."""
        own = {each.id for each in round.calls} | {round.lookup_for}
        recorded = [entry for entry in await self._recorded_for(round) if entry.id not in own]
        ids = {entry.call_id for entry in recorded}
        before = round.calls[: [each.id for each in round.calls].index(call.id)]
        return past_calls(
            [
                *(each for each in (round.past.calls if round.past else ()) if each.call_id not in ids),
                *(PastCall(entry.tool, entry.arguments, entry.outcome) for entry in recorded),
                *(PastCall(c.tool, policy.mask.value(c.arguments, set()), c.outcome) for c in before),
            ]
        )

    async def _recorded_readings(self, policy: Policy, round: Round, labels: Sequence[str]) -> list[Reading]:
        return [
            Reading(entry.tool, brought, entry.result)
            for entry in await self._recorded_for(round, _LAST_RESULTS)
            if entry.outcome in RAN and (brought := policy.labels.of_tool(entry.tool).intersection(labels))
        ]

    async def _recall(self, kind: str, caller: Caller, conversation: str) -> frozenset[str]:
        key = _key(kind, caller, conversation)
        found = await self._write_behind.recall(caller.user.id, [key])
        return frozenset(value.decode() for value in found.get(key, ()))

    async def _add(
        self, kind: str, caller: Caller, conversation: str, names: Iterable[str], keep: float
    ) -> None:
        key = _key(kind, caller, conversation)
        members = [Member(caller.user.id, key, name, name.encode(), keep) for name in names]
        await self._write_behind.add_now(members)  # While the store is down, its readers count every label.


def _key(kind: str, caller: Caller, conversation: str) -> str:
    return f"{kind}:{digest([caller.end_user, conversation])}"


def _is_endless(round: Round) -> bool:
    return round.past is not None and round.past.endless


def _warning(policy: Policy, facts: Facts, why: Decision, readings: Sequence[Reading]) -> str:
    words, conversation = policy.words, facts.conversation
    sentences = [words.labelled.format(labels=", ".join(why.labels))] if why.labels else []
    for name in why.arguments:
        values = [value for value in _texts_in(facts.args[name]) if not conversation.typed.get(value)]
        untyped = [value for value in values[:_MOST_TRACED] if not holds_whole(conversation.words, value)]
        if source := _source(untyped, readings, words):
            sentences.append(words.copied.format(argument=name, source=source))
        elif any(value in conversation.typed for value in values):
            sentences.append(words.not_typed.format(argument=name))
    return " ".join(sentences)


def _source(values: Sequence[str], readings: Sequence[Reading], words: Words) -> str:
    """A model that is told to call an address often adds to its query what it should give away."""
    wanted = [part for value in values if len(part := value.partition("?")[0].lower()) >= _SHORTEST_TRACED]
    for reading in readings if wanted else ():
        if any(map(reading.text.lower().__contains__, wanted)):
            return words.result_of.format(tool=reading.tool[:64]) if reading.tool else words.attachment
    return ""


def typed_in(arguments: object, words: str) -> dict[str, bool]:
    """What `conversation.typed` says of the first values of a call's arguments."""
    return {value: holds_whole(words, value) for value in islice(_texts_in(arguments), _MOST_TRACED)}


def _texts_in(value: object) -> Iterator[str]:
    """Its strings and numbers."""
    return (as_text(leaf) for leaf in leaves(value) if leaf is not None and not isinstance(leaf, bool))
