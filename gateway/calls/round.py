"""A round's calls and their state machine. It is pure: each transition returns a new round.

    queued ──▶ running ──▶ done
       │          ▲          ▲
       ├──▶ held ─┴──────────┤
       └─────────────────────┘

Only a read goes back from running, when its user must connect their account again.
A transition that does not apply returns the round itself, so a repeated one changes nothing.
"""

from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from gateway.calls.approval import Approval, Status, StoredAnswer
from gateway.core.decision import Ask, PastCall
from gateway.core.json import JsonObject, digest
from gateway.core.records import RAN, Outcome
from gateway.core.trace import Trace
from gateway.core.user import Caller


class State(StrEnum):
    QUEUED = "queued"
    HELD = "held"
    """It waits for answers, or behind a call that does."""
    RUNNING = "running"
    DONE = "done"


class CallResult(Struct, frozen=True, omit_defaults=True):
    outcome: Outcome
    text: str = field(name="result")
    """What the model reads."""
    kept: str | None = None
    """The result for the record, where masking it took more than its text."""
    error_type: str = ""
    images: tuple[str, ...] = ()
    """As data URLs, for the model alone."""

    @classmethod
    def error(cls, outcome: Outcome, message: str, error_type: str = "") -> "CallResult":
        return cls(outcome, f"Error: {message}", error_type=error_type)


class CallDecision(Struct, frozen=True, omit_defaults=True):
    """What a call was decided by."""

    policy_version: str
    rule: str = ""
    lookups: JsonObject = {}
    """Those that are small enough for the ledger, without what is hidden."""
    watched: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    typed: dict[str, bool] = {}
    """What rules asked of `conversation.typed`. A held call is judged again by these answers."""


class CallRefused(Exception):
    """Ends a call before it runs."""

    def __init__(self, result: CallResult, decision: CallDecision | None) -> None:
        self.result = result
        self.decision = decision

    @classmethod
    def because(cls, outcome: Outcome, message: str, decision: CallDecision | None = None) -> "CallRefused":
        return cls(CallResult.error(outcome, message), decision)


class RoundCall(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    call_id: str
    """The id that the model sees. Nothing is keyed on it."""
    tool: str
    arguments: Any
    """The checked values; for a call that was refused at once, as much of the model's as could be read."""
    decision: CallDecision = field(name="grounds")
    trace: Trace
    started: float
    source: str = ""
    read_only: bool = False
    client: bool = False
    """It is for a tool of the client's own, and a rule covers it. It takes its place in line like a write."""
    fingerprint: str = ""
    timeout: float = 0.0
    """Seconds that it may run, if its tool has a time-out of its own."""
    state: State = State.QUEUED
    approval: Approval | None = None
    result: CallResult | None = field(default=None, name="ending")
    ended: float | None = None
    twin: str = ""
    """The same write, earlier in the round, whose result this call shares."""
    secrets: tuple[str, ...] = ()
    """Values in the arguments that no key marks as secret: by their type, or from earlier in the turn."""
    generated: tuple[str, ...] = ()
    """The arguments that a Python tool's own factory made, such as a UUID. `identity` ignores them."""

    @property
    def identity(self) -> str:
        if not self.generated:
            return identity_of(self.tool, self.arguments)
        return identity_of(self.tool, {k: v for k, v in self.arguments.items() if k not in self.generated})

    @property
    def open_asks(self) -> dict[int, Ask]:
        return self.approval.open_asks if self.approval else {}

    @property
    def outcome(self) -> Outcome:
        if self.result:
            return self.result.outcome
        return Outcome.UNKNOWN if self.state is State.RUNNING else Outcome.PENDING


def identity_of(tool: str, arguments: Any) -> str:
    """The same for two calls that do the same."""
    return digest([tool, _whole_numbers(arguments)])


UNSEEN = CallResult.error(
    Outcome.UNKNOWN,
    "the call was started, but its end was not seen, so it may or may not have taken effect. "
    "Do not repeat it. Tell the user.",
    "no_answer",
)
TOO_SLOW = CallResult.error(Outcome.TIMEOUT, "the tool took too long.", "timeout")
INTERRUPTED = CallResult.error(Outcome.SKIPPED, "not run, because the request was interrupted.")
ALREADY_HELD = CallResult(
    Outcome.DUPLICATE, "The same call is already waiting for approval, so it was not made a second time."
)
HANDED_OVER = CallResult(Outcome.CLIENT, "")
PENDING = "This call has not run. It is waiting for approval."
ERASED = "This result was deleted."
_TWICE = CallResult(Outcome.DUPLICATE, "The same call was made earlier in this round.")
_EXPIRED = CallResult.error(Outcome.EXPIRED, "not run, because nobody approved it in time.")
_NOT_CONNECTED = CallResult.error(Outcome.EXPIRED, "not run, because the user did not connect their account.")
_AFTER_REFUSAL = CallResult.error(Outcome.SKIPPED, "not run, because an earlier call was not approved.")
_AFTER_UNKNOWN = CallResult.error(
    Outcome.SKIPPED, "not run, because the outcome of an earlier call is unknown."
)
_MADE_BEFORE = "The same call was made earlier, and that one is not undone. Tell the user so."
_WENT_AHEAD = RAN | {Outcome.CLIENT}
_STATUSES: dict[Outcome, Status] = {Outcome.REJECTED: "rejected", Outcome.EXPIRED: "expired"}


Doubt = Literal["", "repeats", "writes"]
"""Which writes ask first because their request may have been served before: those that repeat one, or all."""


class Past(Struct, frozen=True, omit_defaults=True):
    """A round's conversation, as it stood when the model made the calls."""

    labels: tuple[str, ...] = ()
    calls: tuple[PastCall, ...] = ()
    endless: bool = False
    """It has no transcript, as over MCP, so its user's recent calls stand for it."""


class TurnPlace(Struct, frozen=True, omit_defaults=True):
    """Where a turn stands in its conversation, by which a later one can tell that it replaces it."""

    number: int = 0
    """How many turns came before, whether or not the client still sent them."""
    parents: tuple[str, ...] = ()
    """The note of the turn before, or all that could have been it."""
    prompt: str = ""
    """A digest of the message that it answers."""


class Round(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    caller: Caller
    model: str
    at: float
    trace: Trace
    calls: tuple[RoundCall, ...]
    lease: float = 0.0
    """Whoever is working on the round has until then to make its next change."""
    after_unknown: bool = False
    """A write of an earlier round of the turn is `unknown`."""
    lookup_for: str = ""
    conversation: str = ""
    place: TurnPlace = TurnPlace()
    doubt: Doubt = ""
    past: Past | None = None
    """None if the policy did not follow conversations."""

    def __getitem__(self, call_id: str) -> RoundCall:
        for call in self.calls:
            if call.id == call_id:
                return call
        raise KeyError(call_id)

    @property
    def turn_id(self) -> str:
        return self.id.partition(".")[0]

    @property
    def settled(self) -> bool:
        return all(call.state is State.DONE for call in self.calls)

    @property
    def busy(self) -> bool:
        """Whether it waits for the gateway rather than for people."""
        return any(call.state is State.RUNNING for call in self.calls) or bool(self.ready())

    @property
    def asking(self) -> list[tuple[RoundCall, Approval]]:
        return [(call, call.approval) for call in self.calls if call.approval and call.open_asks]

    @property
    def halted(self) -> bool:
        """Whether the turn's remaining writes are skipped."""
        return self.after_unknown or any(c.result and c.outcome is Outcome.UNKNOWN for c in self.calls)

    @property
    def due(self) -> float | None:
        """When `expire` will next have something to do."""
        times = [approval.expires_at for _, approval in self.asking]
        return min([*times, self.lease] if self.busy else times, default=None)

    def shares_conversation(self, other: "Round") -> bool:
        mine, theirs = (self.conversation, self.caller.end_user), (other.conversation, other.caller.end_user)
        return bool(self.conversation) and mine == theirs

    def results(self) -> dict[str, str]:
        """What the model reads for each of its ids, but for those that the client is to answer."""
        calls = (call for call in self.calls if call.outcome is not Outcome.CLIENT)
        results = {call.call_id: (self[call.twin] if call.twin else call).result for call in calls}
        return {call_id: result.text if result else PENDING for call_id, result in results.items()}

    def ready(self) -> list[RoundCall]:
        """The calls that can be decided now: one write, or reads that may overlap."""
        for call in self.calls:
            if call.state is State.RUNNING and not call.read_only:
                return []
        reads: list[RoundCall] = []
        reading = False
        for call in self.calls:
            if call.state is State.DONE or (
                call.state is State.HELD and (call.open_asks or self.blocks(call))
            ):
                continue
            if not call.read_only:
                return reads if reading else [call]
            reading = True
            if call.state is not State.RUNNING:
                reads.append(call)
        return reads

    def blocks(self, call: RoundCall) -> bool:
        """Whether `call` is a write that must wait behind a held call."""
        if call.read_only:
            return False
        first_in_line = next((c.id for c in self.calls if c.state is State.HELD or c.id == call.id), None)
        return first_in_line != call.id

    def awaits(self, call: RoundCall) -> bool:
        """Whether `call` is ready, and still as its decider last saw it."""
        return call in self.ready()

    def with_calls(self, calls: Iterable[RoundCall]) -> "Round":
        """Fill a new round. A write that it has twice runs once."""
        writes: dict[str, str] = {}
        filled = []
        for call in calls:
            queued_write = call.state is State.QUEUED and not (call.read_only or call.client)
            if queued_write and (first := writes.setdefault(call.identity, call.id)) != call.id:
                call = _ended(replace(call, twin=first), _TWICE, self.at)
            filled.append(call)
        return self._in_order(filled, self.at)

    def hold(self, call: RoundCall, decision: CallDecision, approval: Approval | None, now: float) -> "Round":
        if not self.awaits(call):
            return self
        if approval and not approval.policy_version:
            approval = replace(approval, policy_version=decision.policy_version)
        if call.approval:
            approval = replace(approval or call.approval, id=call.approval.id)
        return self._with(
            [_moved(call, State.HELD, now, decision=decision, approval=approval, ended=now)], now
        )

    def start(self, call: RoundCall, decision: CallDecision, now: float) -> "Round":
        """The claim. Only whoever commits this change may run the call. A client's call ends here."""
        if not self.awaits(call) or self.blocks(call):
            return self
        if call.client:
            return self._with([_ended(replace(call, decision=decision), HANDED_OVER, now)], now)
        return self._with([_moved(call, State.RUNNING, now, decision=decision, started=now, ended=None)], now)

    def put_back(self, call_id: str) -> "Round":
        """A read that its service turned away is to be decided again. A write never is."""
        call = self[call_id]
        if call.state is not State.RUNNING or not call.read_only:
            return self
        again = replace(call, state=State.HELD if call.approval else State.QUEUED)
        return replace(self, calls=tuple(again if each is call else each for each in self.calls))

    def finish(self, call_id: str, result: CallResult, now: float) -> "Round":
        """The end of a run. It also corrects an `unknown` that a lapsed lease gave a slow runner."""
        call = self[call_id]
        if call.result == result or (call.state is not State.RUNNING and call.result != UNSEEN):
            return self
        return self._with([_ended(call, result, now)], now)

    def stop(
        self, call_ids: Iterable[str], result: CallResult, now: float, decision: CallDecision | None = None
    ) -> "Round":
        """End those of the calls that have not started."""
        calls = (call for call in map(self.__getitem__, call_ids) if _unstarted(call))
        return self._with(
            [_ended(replace(c, decision=decision or c.decision), result, now) for c in calls], now
        )

    def answer(self, answers: Mapping[str, Iterable[StoredAnswer]], now: float) -> "Round":
        """Answer the open asks of calls, given by their ids. A no ends its call."""
        changed = []
        for call, approval in self.asking:
            new = [answer for answer in answers.get(call.id, ()) if _applies(answer, approval)]
            if not new or approval.expires_at <= now:
                continue
            answered = replace(approval, answers=(*approval.answers, *new))
            if no := next((answer for answer in new if not answer.approved), None):
                changed.append(_ended(replace(call, approval=answered), self._refused(no), now))
                continue
            if not answered.open_asks:
                answered = replace(answered, status="approved", closed_at=now)
            changed.append(replace(call, approval=answered))
        return self._with(changed, now)

    def connected(self, source: str, now: float) -> "Round":
        """The user has connected their account there. That ask is last, so answers keep their places."""
        changed = []
        for call, approval in self.asking:
            asks = tuple(ask for ask in approval.asks if ask.connect != source)
            if asks != approval.asks and approval.expires_at > now:
                approval = replace(approval, asks=asks)
                if not approval.open_asks:
                    approval = replace(approval, status="approved", closed_at=now)
                changed.append(replace(call, approval=approval))
        return self._with(changed, now)

    def void(self, stands: Callable[[RoundCall, StoredAnswer], bool], now: float) -> "Round":
        """Stop counting each yes that no longer stands. Unless the call has started, it asks again."""
        changed = []
        for call in self.calls:
            if call.state is not State.HELD or not (approval := call.approval):
                continue
            answers = tuple(
                replace(answer, voided_at=now) if answer.counts and not stands(call, answer) else answer
                for answer in approval.answers
            )
            if answers != approval.answers:
                reopened = replace(approval, answers=answers, status="pending", closed_at=None)
                changed.append(replace(call, approval=reopened))
        return self._with(changed, now)

    def expire(self, now: float) -> "Round":
        """Let time pass: approvals expire, and the work of whoever lost the lease is written off."""
        expired = [call.id for call, approval in self.asking if approval.expires_at <= now]
        unconnected = [id for id in expired if any(ask.connect for ask in self[id].open_asks.values())]
        after = self.stop(unconnected, _NOT_CONNECTED, now).stop(expired, _EXPIRED, now)
        if now < self.lease:
            return after
        for call in after.calls:
            if call.state is State.RUNNING:
                after = after.finish(call.id, TOO_SLOW if call.read_only else UNSEEN, now)
        while ready := after.ready():
            after = after.stop((call.id for call in ready), INTERRUPTED, now)
        return after

    def without_results(self) -> "Round":
        """Without what tools returned. How each call ended stays."""
        return replace(self, calls=tuple(map(_without_result, self.calls)))

    def _refused(self, no: StoredAnswer) -> CallResult:
        who = "the user" if no.by.user.id == self.caller.user.id else "the approver"
        reason = f" Reason: {no.reason}" if no.reason else ""
        outcome = Outcome.WITHDRAWN if no.ask is None else Outcome.REJECTED
        return CallResult.error(outcome, f"not run, because {who} said no.{reason}")

    def _with(self, changed: list[RoundCall], now: float) -> "Round":
        if not changed:
            return self
        by_id = {call.id: call for call in changed}
        return self._in_order([by_id.get(call.id, call) for call in self.calls], now)

    def _in_order(self, calls: list[RoundCall], now: float) -> "Round":
        """The round with these calls. Writes that follow a refusal or an unknown outcome are skipped."""
        round = replace(self, calls=tuple(calls))
        waiting = {call.id for call in calls if not call.read_only and _unstarted(call)}
        if not waiting:
            return round
        reason = _AFTER_UNKNOWN if round.halted else None
        for position, call in enumerate(round.calls):
            if reason and call.id in waiting:
                calls[position] = _ended(call, reason, now)
            elif call.result and _was_refused(call):
                reason = reason or _AFTER_REFUSAL
        return replace(round, calls=tuple(calls))


def _applies(answer: StoredAnswer, approval: Approval) -> bool:
    if answer.ask is None:
        return not answer.approved
    return answer.ask in approval.open_asks and answer.by.user.id not in approval.approved_by(answer.ask)


def _unstarted(call: RoundCall) -> bool:
    return call.state is State.QUEUED or call.state is State.HELD


def _was_refused(ended: RoundCall) -> bool:
    return ended.result == ALREADY_HELD or (ended.approval is not None and ended.outcome not in _WENT_AHEAD)


def _moved(call: RoundCall, state: State, now: float, **changes: object) -> RoundCall:
    if call.state is State.HELD or call.state is State.DONE:  # It has a span already; the next is its child.
        changes = {"trace": call.trace.child(), "started": now} | changes
    return replace(call, state=state, **changes)


def _ended(call: RoundCall, result: CallResult, now: float) -> RoundCall:
    approval = call.approval
    if approval and approval.status == "pending":
        approval = replace(approval, status=_STATUSES.get(result.outcome, "withdrawn"), closed_at=now)
    if approval and approval.repeats and result.outcome not in RAN:
        result = replace(result, text=f"{result.text}\n{_MADE_BEFORE}")
    return _moved(call, State.DONE, now, result=result, ended=now, approval=approval)


def _without_result(call: RoundCall) -> RoundCall:
    if call.outcome not in (Outcome.OK, Outcome.TOOL_ERROR):
        return call
    return replace(call, result=CallResult(call.outcome, ERASED), decision=replace(call.decision, lookups={}))


def _whole_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_whole_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
