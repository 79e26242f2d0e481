"""Runs the reads that rules need before they can judge a call."""

from collections.abc import Awaitable, Callable
from typing import Any

from gateway.calls.connecting import NotConnected
from gateway.calls.round import CallDecision, CallRefused, CallResult
from gateway.core.cel import ExpressionError
from gateway.core.decision import Facts, Lookup
from gateway.core.json import JsonObject, digest, encode
from gateway.core.records import Outcome
from gateway.policy.hide import Hider
from gateway.policy.policy import Policy

RunLookup = Callable[[Lookup, set[str]], Awaitable[tuple[CallResult, Any]]]
"""Takes the values that its record must not have. Returns how it ended, and what the tool returned."""


async def look_up(policy: Policy, facts: Facts, run: RunLookup) -> None:
    """Fill in `facts.lookups`. Rules that ask the same thing share one run. Raises `CallRefused`."""
    ended: dict[str, tuple[CallResult, Any]] = {}
    failed: set[str] = set()
    while lookups := _next(policy, facts, failed):
        for lookup in lookups:
            question, hidden = digest([lookup.tool, lookup.args]), policy.hidden_in(facts)
            try:
                result, value = ended[question] = ended.get(question) or await run(lookup, hidden)
            except NotConnected:
                if lookup.enforced:
                    raise
                failed.add(lookup.key)
                continue
            if result.outcome is Outcome.OK:
                facts.lookups[lookup.key] = value
            elif lookup.enforced:
                # Its arguments may have come from an earlier lookup, and its error may repeat them.
                text = Hider(()).hide(result.text, hidden) if hidden else result.text
                decision = CallDecision(policy.version, lookup.rule)
                raise CallRefused.because(Outcome.DENIED, text.removeprefix("Error: "), decision)
            else:
                failed.add(lookup.key)


def recorded_lookups(policy: Policy, facts: Facts, limit: int) -> JsonObject:
    """Those of the results that are small enough for the ledger, without what is hidden."""
    return {key: value for key, value in policy.without_hidden(facts).items() if len(encode(value)) <= limit}


def _next(policy: Policy, facts: Facts, failed: set[str]) -> list[Lookup]:
    try:
        return policy.lookups(facts, failed)
    except ExpressionError:
        message = "the policy could not be applied to these arguments."
        raise CallRefused.because(Outcome.DENIED, message) from None
