"""Makes the one masked record of a call, and hands it to all who listen."""

import logging
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from gateway.calls.approval import Approval
from gateway.calls.round import Round, RoundCall, State
from gateway.core.decision import Effect
from gateway.core.errors import StoreUnavailable
from gateway.core.json import as_text, encode
from gateway.core.masking import Mask
from gateway.core.records import RAN, ApprovalRecord, CallEvent, CallRecord, Outcome
from gateway.core.text import cut
from gateway.core.units import KIB
from gateway.core.user import User
from gateway.runtime.snapshot import Snapshots
from gateway.store.ledger import LedgerWriter

Listener = Callable[[CallRecord], None]
log = logging.getLogger(__name__)

_LONGEST_ID = 128
_MARGIN = KIB
"""Masking reads this far past a cut, so that no secret is cut in two and half kept."""


def kept(value: object, mask: Mask, secrets: set[str], limit: int) -> str:
    """A result as the record keeps it: masked and cut."""
    text = as_text(value)
    if isinstance(value, str) or len(text) > limit + _MARGIN:
        head = text[: limit + _MARGIN]
        masked = mask.text(head, secrets | mask.quoted(head))
        return cut(masked if len(head) == len(text) else masked.ljust(limit + 1), limit)
    return cut(as_text(mask.value(value, secrets)), limit)


def secrets_of(call: RoundCall, mask: Mask) -> set[str]:
    """The values that must not appear anywhere in the call's record."""
    return mask.secrets([call.arguments, *call.decision.lookups.values()]).union(call.secrets)


class Recorder:
    def __init__(self, snapshots: Snapshots, ledger: LedgerWriter, listeners: list[Listener]) -> None:
        self._snapshots = snapshots
        self._ledger = ledger
        self._reading: dict[str, tuple[Round, RoundCall]] = {}
        """The reads under way that have no record yet."""
        self.listeners = listeners

    def check_room(self) -> None:
        """No call may begin while the records of earlier ones cannot be written."""
        if self._ledger.full:
            raise StoreUnavailable("calls cannot be recorded")

    def describe(self, round: Round, call: RoundCall, was: RoundCall | None = None) -> CallRecord:
        """The call's record. It has the events since the state `was`, or all of them if there is none."""
        snapshot = self._snapshots.current
        mask, limit = snapshot.policy.mask, snapshot.settings.limits.result_kept
        secrets = secrets_of(call, mask)
        text = ""
        if result := call.result:
            text = kept(result.text, mask, secrets, limit) if result.kept is None else result.kept
        events = _events_between(round, was, call)
        if call.approval:
            events = [replace(e, reason=mask.text(e.reason, secrets)) if e.reason else e for e in events]
        rule, policy_version = _deciding_rule(call)
        arguments, typed = mask.value(call.arguments, secrets), call.decision.typed
        return CallRecord(
            id=call.id,
            call_id=call.call_id[:_LONGEST_ID],
            round=round.id,
            conversation=round.conversation,
            at=round.at,
            started=call.started,
            ended=call.ended,
            user=_with_claims(round.caller.user, snapshot.policy.claims, mask),
            model=round.model,
            tool=call.tool,
            source=call.source,
            read_only=call.read_only,
            arguments=arguments,
            outcome=call.outcome,
            result=text,
            error_type=result.error_type if result else "",
            rule=rule,
            watched=call.decision.watched,
            labels=call.decision.labels,
            typed=_typed_among(arguments, typed) if typed else typed,
            policy_version=policy_version,
            lookups={rule: mask.value(value, secrets) for rule, value in call.decision.lookups.items()},
            lookup_for=round.lookup_for,
            approval=_approval(call, call.approval, mask) if call.approval else None,
            trace=call.trace.without_baggage(),
            events=tuple(events),
        )

    def publish(self, round: Round, calls: Iterable[RoundCall]) -> None:
        """Record calls that no commit carries to the ledger."""
        for call in calls:
            if call.state is State.RUNNING:
                self._reading[call.id] = round, call
            elif call.state is State.DONE:
                self._reading.pop(call.id, None)
                record = self.describe(round, call)
                self._ledger.add(record)
                self.announce(record)

    def record_reads(self, started_by: float) -> None:
        """A quick read is recorded once, at its end. A long one must not vanish if the process dies."""
        for round, call in [each for each in self._reading.values() if each[1].started <= started_by]:
            del self._reading[call.id]
            self._ledger.add(self.describe(round, call))

    def announce(self, record: CallRecord) -> None:
        for listener in self.listeners:
            try:
                listener(record)
            except Exception:
                log.exception("A listener for calls failed.")


def _deciding_rule(call: RoundCall) -> tuple[str, str]:
    """The rule and its policy's version. An approved call ran by the rule that asked, despite later edits."""
    decision, approval = call.decision, call.approval
    if approval and approval.rules and decision.rule not in approval.rules and call.outcome in RAN:
        return approval.rules[0], approval.policy_version or decision.policy_version
    return decision.rule, decision.policy_version


def _typed_among(arguments: object, typed: dict[str, bool]) -> dict[str, bool]:
    """Only the answers about texts that the record shows. Others may be about a secret or a lookup."""
    shown = encode(arguments)
    return {text: answer for text, answer in typed.items() if encode(text)[1:-1] in shown}


def _with_claims(user: User, read: frozenset[str] | None, mask: Mask) -> User:
    """The user with only those claims that the policy reads, masked."""
    if not user.claims:
        return user
    claims = {name: value for name, value in user.claims.items() if read is None or name in read}
    return User(user.id, user.roles, mask.value(claims, mask.secrets(user.claims)))


def _approval(call: RoundCall, approval: Approval, mask: Mask) -> ApprovalRecord:
    return ApprovalRecord(
        id=approval.id,
        summary=mask.text(approval.summary, set(call.secrets)) if call.secrets else approval.summary,
        expires_at=approval.expires_at,
        approvers=approval.approvers,
        answered_by=approval.answered_by,
        wait=None if approval.closed_at is None else approval.closed_at - approval.asked_at,
    )


def _events_between(round: Round, was: RoundCall | None, call: RoundCall) -> list[CallEvent]:
    """What happened since it `was` recorded, or from the start. A queued call has no record yet."""
    state, outcome = was.state if was else State.QUEUED, call.outcome
    events = [CallEvent("made", round.at)] if state is State.QUEUED else []
    if call.approval:
        events += _of_approval(call, was.approval if was else None, call.approval)
    if state is State.QUEUED or state is State.HELD:
        if outcome in RAN:
            events += _decided(call, call.started, "allow"), CallEvent("started", call.started)
        elif call.client and outcome is Outcome.CLIENT:
            events.append(_decided(call, call.ended or call.started, "allow"))
        elif outcome is Outcome.DENIED:
            events.append(_decided(call, call.ended or call.started, "deny"))
    if call.result and call.ended and not (was and was.result == call.result):
        events.append(CallEvent("ended", call.ended, outcome=outcome))
    return events


def _decided(call: RoundCall, at: float, effect: Effect) -> CallEvent:
    return CallEvent("decided", at, effect, call.decision.rule, call.decision.policy_version)


def _of_approval(call: RoundCall, was: Approval | None, approval: Approval) -> Iterator[CallEvent]:
    version = approval.policy_version
    if approval.asks_people and not (was and was.asks_people):
        yield _decided(call, approval.asked_at, "ask")
        for ask in approval.asks:
            yield CallEvent("asked", approval.asked_at, "", ask.rule, version, ask.approvers)
    earlier = was.answers if was else ()
    for before, answer in zip(earlier, approval.answers, strict=False):
        if answer.voided_at and not before.voided_at:
            yield CallEvent("voided", answer.voided_at, rule=answer.rule, by=answer.by.user.id)
    for answer in approval.answers[len(earlier) :]:
        yield CallEvent(
            "answered",
            answer.at,
            rule=answer.rule,
            policy_version=version,
            by=answer.by.user.id,
            via=answer.via or "",
            approved=answer.approved,
            always=answer.always and answer.ask is not None and bool(approval.asks[answer.ask].remember),
            reason=answer.reason,
        )
