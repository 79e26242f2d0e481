"""Weighs the policy's decision against what was approved, and against what the user just did."""

from gateway.calls.call import Approval, Call, Grounds, Refusal, new_approval_id
from gateway.calls.precedent import Repeat
from gateway.core.decision import Ask, Decision
from gateway.core.records import Outcome
from gateway.policy.words import Words


def approval_needed(
    call: Call, decision: Decision, repeat: Repeat | None, grounds: Grounds, words: Words, now: float
) -> Approval | None:
    """The approval that a call still needs, or None if it may run. Raises `Refusal` if it never may."""
    if decision.effect == "deny":
        raise Refusal(Outcome.DENIED, decision.reason or "the policy does not allow this call.", grounds)
    if decision.repeatable:
        repeat = None
    if call.approval:
        _check_again(call.approval, decision, repeat, grounds)
        return None

    asks = decision.asks
    if repeat and all(ask.approvers for ask in asks):
        asks = (*asks, Ask(rule=""))
    if not asks:
        return None
    default = words.default_summary.format(tool=call.tool)
    summaries = list(dict.fromkeys(ask.summary for ask in asks if ask.summary not in ("", default))) or [
        default
    ]
    if repeat:
        warnings = {Outcome.OK: words.repeated, Outcome.UNKNOWN: words.repeated_unknown}
        warning = warnings.get(repeat.outcome, words.repeated_failed)
        summaries.insert(0, warning.format(time=words.duration(repeat.ago)))
    return Approval(
        id=new_approval_id(),
        summary=" ".join(summaries),
        asks=asks,
        asked_at=now,
        repeats=repeat.id if repeat else "",
    )


def _check_again(approval: Approval, decision: Decision, repeat: Repeat | None, grounds: Grounds) -> None:
    if not set(map(_terms, decision.asks)) <= set(map(_terms, approval.asks)):
        raise Refusal(Outcome.DENIED, "not run, because it now needs another approval than it got.", grounds)
    if repeat and repeat.id != approval.repeats:
        message = "not run, because the same call was made while this one waited for approval."
        raise Refusal(Outcome.DUPLICATE, message, grounds)


def _terms(ask: Ask) -> tuple[object, ...]:
    return ask.rule, ask.approvers, ask.approver_when, ask.via
