"""Every call passes here: role, arguments, lookups, policy, approval, run, record."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gateway.calls.admit import admit, admit_clients, beside_question, no_such_tool, paced, unrun
from gateway.calls.connecting import NotConnected, after_tool_error, check_connection, wait_for_connection
from gateway.calls.history import History, Texts
from gateway.calls.lookups import look_up, recorded_lookups
from gateway.calls.question import needed_approval
from gateway.calls.recent import Earlier, RecentCalls
from gateway.calls.record import secrets_of
from gateway.calls.round import (
    INTERRUPTED,
    CallDecision,
    CallRefused,
    CallResult,
    Doubt,
    Past,
    Round,
    RoundCall,
    State,
    TurnPlace,
)
from gateway.calls.round_store import NO_ATTACHMENTS, Attachments, RoundStore, StoredRound, Transition
from gateway.calls.run import Runner
from gateway.core.chat import ToolCall
from gateway.core.decision import Facts, Lookup, ToolFacts
from gateway.core.errors import StoreUnavailable
from gateway.core.ids import random_hex
from gateway.core.json import as_text
from gateway.core.records import Outcome
from gateway.core.tasks import Tasks
from gateway.core.tool import facts_of
from gateway.core.user import User
from gateway.runtime.context import RequestContext
from gateway.tools.base import Tool
from gateway.tools.toolbox import Toolbox

_RECORDING_TRIES = 600
"""How often, a second apart, the end of a run is offered to a store that is down."""

_MANY_RECENT = 2000
"""With more calls in `recent`, the policy decides off the event loop."""


class Origin(Struct, frozen=True, kw_only=True):
    """What a turn knows about the round that its calls make. A call without a chat needs none of it."""

    round_id: str = ""
    """A round of this id can be stored only once."""
    place: TurnPlace = TurnPlace()
    tools_off: bool = False
    after_unknown: bool = False
    doubt: Doubt = ""
    attachments: Attachments = NO_ATTACHMENTS
    client_tools: frozenset[str] = frozenset()
    """Calls of these are judged and then handed over, even if one of ours has the same name."""
    past: Past | None = None
    texts: Texts = Texts()


class _Chain(Struct, frozen=True):
    """What a call shares with its lookups."""

    texts: Texts = Texts()
    rules: tuple[str, ...] = ()
    """The rules whose lookups led to this call. Another lookup by one of them would be a loop."""


_NO_CHAT, _NO_CHAIN, _NOTHING_EARLIER = Origin(), _Chain(), Earlier()
_refusal = CallRefused.because


class Executor:
    def __init__(
        self,
        toolbox: Toolbox,
        rounds: RoundStore,
        recent: RecentCalls,
        history: History,
        runner: Runner,
        tasks: Tasks,
    ) -> None:
        self._toolbox = toolbox
        self._rounds = rounds
        self._recent = recent
        self._history = history
        self._runner = runner
        self._tasks = tasks
        self._now = rounds.store.now

    async def execute(
        self, context: RequestContext, calls: Sequence[ToolCall], origin: Origin = _NO_CHAT
    ) -> StoredRound:
        """Make a round of the calls, and take it as far as it goes without people."""
        return await context.shield(self._tasks.spawn(self._execute(context, calls, origin)))

    async def _execute(
        self, context: RequestContext, calls: Sequence[ToolCall], origin: Origin
    ) -> StoredRound:
        round, admitted = self._new_round(context, origin), []
        if round.past is None and context.snapshot.policy.follows_conversations:
            round = replace(round, past=await self._history.past_without_a_chat(context))
        async for made in paced(calls):
            if made.name in origin.client_tools:
                admitted.append(admit_clients(context, round, made))
                continue
            tool = context.own_tools.get(made.name) or self._toolbox.offered.get(made.name)
            permitted = not origin.tools_off and _is_permitted(context, made.name)  # Role.
            admitted.append(admit(context, round, made, tool, permitted))  # Arguments.
        stored = self._rounds.create(round.with_calls(admitted))
        stored.attachments = origin.attachments
        try:
            await self.advance(context, stored, _Chain(origin.texts))
        finally:
            stored.attachments = NO_ATTACHMENTS
        return stored

    async def _process(
        self, context: RequestContext, stored: StoredRound, call: RoundCall, chain: _Chain
    ) -> Any:
        """Decide one call, run it if it may run, and return what the tool returned."""
        if call.state is State.HELD:
            context = context.for_held_call(self._rounds.snapshots.current)
        try:
            user, tool = self._check_again(context, stored.round, call)
            connector = self._toolbox.connectors.get(tool.source) if tool else None
            if tool and connector:
                await check_connection(context, user, tool.source, connector)
            described = facts_of(tool) if tool else ToolFacts(call.tool, "", read_only=False, client=True)
            facts = Facts(user, described, call.arguments, self._now())
            if context.snapshot.policy.looks_up(facts):
                await self._look_up(context, stored.round, call, facts, chain)  # Lookups.
            if not await self._decide(context, stored, call, facts, chain.texts):  # Policy and approval.
                return None
        except CallRefused as refusal:
            await self._note(context, stored.round, call, refusal.result.outcome)
            return await stored.refuse(call, refusal)
        except NotConnected as missing:
            return await wait_for_connection(context, stored, call, missing, chain.texts.words, self._rounds)
        await self._note(context, stored.round, call, Outcome.OK if tool else Outcome.CLIENT)
        if tool is None:  # Its claim has handed it over.
            return None
        result, value = await self._runner.run(tool, stored.round[call.id], user, context)  # Run.
        if connector and result.outcome is Outcome.TOOL_ERROR:
            result = await after_tool_error(context, stored, call, connector, result)
        await self._record(stored, partial(Round.finish, call_id=call.id, result=result, now=self._now()))
        return value

    async def advance(self, context: RequestContext, stored: StoredRound, chain: _Chain = _NO_CHAIN) -> Any:
        """Process every call that is ready. Call it in a task that outlasts the request.

        For the round of a lookup, it returns what the tool returned.
        """
        value = None
        try:
            while ready := stored.round.ready():
                if len(ready) > 1 and context.settings.loop.parallel:
                    await _all([asyncio.create_task(self._process(context, stored, c, chain)) for c in ready])
                else:
                    value = await self._process(context, stored, ready[0], chain)
                if stored.round.settled:
                    break
                await asyncio.sleep(0)  # A tool may never wait, and other requests must get their turn.
        except BaseException:
            if not stored.in_store:  # In the store, the lease sees to calls that were left behind.
                await stored.update(lambda r: r.stop([c.id for c in r.calls], INTERRUPTED, self._now()))
            raise
        return value

    async def record_unrun(
        self, context: RequestContext, calls: Sequence[ToolCall], result: CallResult
    ) -> None:
        """Record calls that the gateway will not consider, such as the client's own."""

        async def record() -> None:
            round = self._new_round(context, _NO_CHAT)
            async for made in paced(calls):
                tool = None if result.outcome is Outcome.CLIENT else self._toolbox.offered.get(made.name)
                self._rounds.recorder.publish(round, [unrun(context, round, made, tool, result)])

        if calls:
            await context.shield(self._tasks.spawn(record()))

    async def record_beside(
        self, context: RequestContext, calls: Sequence[ToolCall], round: Round, *, handed_over: bool
    ) -> None:
        """Record a client's calls that were made with a round that asks. Each keeps its one entry."""
        async for made in paced(calls):
            self._rounds.recorder.publish(
                round, [beside_question(context, round, made, handed_over=handed_over)]
            )

    def release(self, context: RequestContext) -> None:
        """The request is over."""
        if context.leave():
            self._tasks.spawn(context.close())

    def _new_round(self, context: RequestContext, origin: Origin) -> Round:
        self._rounds.recorder.check_room()
        return Round(
            id=origin.round_id or f"{random_hex(12)}.1",
            caller=context.caller,
            model=context.record.model,
            at=self._now(),
            trace=context.record.trace,
            calls=(),
            after_unknown=origin.after_unknown,
            conversation=context.record.conversation,
            place=origin.place,
            doubt=origin.doubt,
            past=origin.past,
        )

    def _check_again(
        self, context: RequestContext, round: Round, call: RoundCall
    ) -> tuple[User, Tool | None]:
        """The user and our tool, if it is one. Either may have changed while the call waited."""
        if not call.client and (own := context.own_tools.get(call.tool)):
            return round.caller.user, own
        snapshot = context.snapshot
        caller = snapshot.auth.refresh(round.caller) if call.state is State.HELD else round.caller
        if caller and call.client:
            return caller.user, None
        tool = self._toolbox.tools.get(call.tool)
        if not caller or not snapshot.policy.grant(caller.user.roles).allows_tool(call.tool):
            raise _refusal(Outcome.DENIED, no_such_tool(call.tool), CallDecision(snapshot.policy.version))
        if tool is None or not snapshot.may_run(tool):
            raise _refusal(Outcome.SKIPPED, "not run, because the tool is not available now.")
        if tool.fingerprint != call.fingerprint or tool.read_only != call.read_only:
            raise _refusal(Outcome.DENIED, "not run, because the tool has changed since the call was made.")
        return caller.user, tool

    async def _look_up(
        self, context: RequestContext, round: Round, call: RoundCall, facts: Facts, chain: _Chain
    ) -> None:
        policy = context.snapshot.policy
        if any(rule.lookups and "recent" in rule.uses for rule in policy.covering(facts)):
            facts.recent = await self._recent.of(facts.user, call.tool, policy, call.client)
        if policy.follows_conversations:
            await self._history.facts(policy, round, call, facts, chain.texts)
        caller = replace(round.caller, user=facts.user)
        empty = replace(round, id="", caller=caller, at=facts.now, calls=(), lookup_for=call.id)
        await look_up(policy, facts, partial(self._run_lookup, context, empty, call, chain))

    async def _run_lookup(
        self,
        context: RequestContext,
        empty: Round,
        judged: RoundCall,
        chain: _Chain,
        lookup: Lookup,
        hidden: set[str],
    ) -> tuple[CallResult, Any]:
        """A lookup is a call like any other, in a round of its own."""
        policy, tool = context.snapshot.policy, self._toolbox.tools.get(lookup.tool)
        if lookup.rule in chain.rules or (tool and not tool.read_only):
            return CallResult.error(Outcome.DENIED, "the policy's lookup for this call cannot be run."), None
        self._rounds.recorder.check_room()
        made = ToolCall(f"lookup_{judged.id[-9:]}", lookup.tool, as_text(lookup.args))
        call = admit(context, empty, made, tool, True, secrets_of(judged, policy.mask) | hidden)
        call = replace(call, decision=replace(call.decision, typed=judged.decision.typed))
        stored = self._rounds.create(empty.with_calls([call]))
        value = await self.advance(context, stored, replace(chain, rules=(*chain.rules, lookup.rule)))
        result = stored.round.calls[0].result or INTERRUPTED
        if context.left and result.outcome is not Outcome.OK:
            raise CallRefused(replace(result, outcome=Outcome.SKIPPED, error_type=""), None)
        return result, value

    async def _decide(
        self, context: RequestContext, stored: StoredRound, call: RoundCall, facts: Facts, texts: Texts
    ) -> bool:
        """Hold the call or claim it. Returns whether this task has the claim.

        A write, and a call that a rule counts, is decided on all the user's calls before it. The store's
        guards see to that; the lock only saves them retries.
        """
        policy = context.snapshot.policy
        counted = not (call.read_only or call.client) or policy.counts(facts)
        async with self._recent.lock(facts.user.id) if counted else nullcontext():
            while stored.round.awaits(call):
                earlier = await self._recent.read(stored.round, call, policy) if counted else _NOTHING_EARLIER
                if await self._try_to_claim(context, stored, call, facts, earlier, texts):
                    return True
        return False

    async def _try_to_claim(
        self,
        context: RequestContext,
        stored: StoredRound,
        call: RoundCall,
        facts: Facts,
        earlier: Earlier,
        texts: Texts,
    ) -> bool:
        policy = context.snapshot.policy
        if policy.follows_conversations:
            await self._history.facts(policy, stored.round, call, facts, texts)
        if context.left:
            raise _refusal(Outcome.SKIPPED, "not run, because the client left.")
        facts.recent, facts.now = earlier.recent, self._now()
        many = len(facts.recent) > _MANY_RECENT
        verdict = await asyncio.to_thread(policy.decide, facts) if many else policy.decide(facts)
        lookups = (
            recorded_lookups(policy, facts, context.settings.limits.result_kept) if facts.lookups else {}
        )
        labels, typed = facts.conversation.labels, dict(facts.conversation.typed)
        decision = CallDecision(policy.version, verdict.rule, lookups, verdict.watched, labels, typed)

        if verdict.effect == "deny":
            raise _refusal(Outcome.DENIED, verdict.reason or "the policy does not allow this call.", decision)
        approval = None
        if verdict.asks or call.approval or earlier.repeat or stored.round.doubt:
            approval = needed_approval(
                stored.round, call, verdict, earlier.repeat, decision, policy.words, self._now()
            )
        if approval:
            await self._rounds.check_may_wait(stored.round, call, decision, context.settings.limits)
            if verdict.labels or verdict.arguments:
                warning = await self._history.warning(policy, stored.round, facts, verdict, texts)
                approval = replace(approval, summary=f"{approval.summary} {warning}".rstrip())
        if approval or stored.round.blocks(call):
            hold = partial(Round.hold, call=call, decision=decision, approval=approval, now=facts.now)
            await stored.attempt(hold, earlier.guards)
            return False
        start = partial(Round.start, call=call, decision=decision, now=facts.now)
        return bool(await stored.attempt(start, earlier.guards + earlier.claim))

    async def _note(self, context: RequestContext, round: Round, call: RoundCall, outcome: Outcome) -> None:
        if context.snapshot.policy.follows_conversations:
            await self._history.note(context, round, call, outcome)

    async def _record(self, stored: StoredRound, finish: Transition) -> None:
        try:
            await stored.update(finish)
        except StoreUnavailable:
            self._tasks.spawn(_record_later(stored, finish))
            raise


def _is_permitted(context: RequestContext, name: str) -> bool:
    return name in context.own_tools or (name in context.snapshot.tools and context.may_use(name))


async def _all(tasks: list[asyncio.Task[Any]]) -> None:
    """Wait for every task, and only then raise what one of them did."""
    for result in await asyncio.gather(*tasks, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


async def _record_later(stored: StoredRound, finish: Transition) -> None:
    for _ in range(_RECORDING_TRIES):
        await asyncio.sleep(1)
        with suppress(StoreUnavailable):
            await stored.update(finish)
            return
