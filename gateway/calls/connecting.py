"""A call whose user has not connected their account is held, by an ask that no answer can close."""

from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from gateway.calls.approval import Approval, new_approval_id
from gateway.calls.history import typed_in
from gateway.calls.round import CallRefused, CallResult, Round, RoundCall
from gateway.calls.round_store import RoundStore, StoredRound
from gateway.core.decision import Ask
from gateway.core.errors import ServiceFailed, StoreUnavailable
from gateway.core.records import Outcome
from gateway.core.units import MINUTE
from gateway.core.user import User
from gateway.runtime.context import RequestContext
from gateway.tools.per_user import Connector

_TIME_TO_CONNECT = 15 * MINUTE


class NotConnected(Exception):
    """A call, or a lookup for it, needs the user's account at this source."""

    def __init__(self, source: str, connector: Connector) -> None:
        self.source = source
        self.connector = connector


async def check_connection(context: RequestContext, user: User, source: str, connector: Connector) -> None:
    try:
        if not await connector.is_connected(user.id, context.own_token):
            raise NotConnected(source, connector)
    except ServiceFailed as error:
        raise CallRefused.because(Outcome.SKIPPED, f"not run, because {error}.") from None


async def wait_for_connection(
    context: RequestContext,
    stored: StoredRound,
    call: RoundCall,
    missing: NotConnected,
    words: str,
    rounds: RoundStore,
) -> None:
    """Hold the call. `words` are the user's own, which will be gone by the time that it meets the policy."""
    if stored.round.lookup_for:  # The call that it is for waits in its place.
        message = "not run, because the user has not connected their account."
        await stored.refuse(call, CallRefused.because(Outcome.SKIPPED, message))
        raise missing
    try:
        await rounds.check_may_wait(stored.round, call, call.decision, context.settings.limits)
    except CallRefused as refusal:
        await stored.refuse(call, refusal)
    else:
        await _hold(context, stored, call, missing, words, rounds.store.now())


async def _hold(
    context: RequestContext,
    stored: StoredRound,
    call: RoundCall,
    missing: NotConnected,
    words: str,
    now: float,
) -> None:
    summary = context.snapshot.policy.words.needs_account.format(tool=call.tool, source=missing.source)
    approval = call.approval or Approval(id=new_approval_id(), summary="", asks=(), asked_at=now)
    if not approval.asks:
        approval = replace(approval, summary=summary)
    ask = Ask(
        rule="",
        via=(),
        expires=now - approval.asked_at + _TIME_TO_CONNECT,
        connect=missing.source,
        link=f"{_page(context)}?id={approval.id}",
    )
    approval = replace(approval, asks=(*approval.asks, ask), status="pending", closed_at=None)
    decision = call.decision
    if context.snapshot.policy.follows_conversations:
        decision = replace(decision, typed=typed_in(call.arguments, words) | decision.typed)
    await stored.update(partial(Round.hold, call=call, decision=decision, approval=approval, now=now))
    # A connection that was finished just now found no call to free.
    with suppress(ServiceFailed):
        if await missing.connector.is_connected(stored.round.caller.user.id, ""):
            await stored.update(partial(Round.connected, source=missing.source, now=now))


async def after_tool_error(
    context: RequestContext, stored: StoredRound, call: RoundCall, connector: Connector, result: CallResult
) -> CallResult:
    """If the call has cost its user their connection, a read is put back to wait, and its result is dropped.

    A write is never sent twice, so its result says where to connect.
    """
    with suppress(ServiceFailed, StoreUnavailable):
        if not connector.exchanges and await connector.token(stored.round.caller.user.id) is None:
            if call.read_only:
                await stored.update(partial(Round.put_back, call_id=call.id))
                return result
            advice = f" The user must first connect their account again, at {_page(context)}"
            return replace(result, text=result.text + advice)
    return result


def _page(context: RequestContext) -> str:
    return f"{context.base_url}/console/connections"
