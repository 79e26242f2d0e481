"""Turns what a model wrote into a round's call: queued if its role and its arguments fit, and done if not."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from gateway.calls.record import kept
from gateway.calls.round import HANDED_OVER, CallDecision, CallResult, Round, RoundCall, State
from gateway.config.settings import LimitSettings
from gateway.core.chat import ToolCall
from gateway.core.errors import InvalidArguments
from gateway.core.ids import TIME_DIGITS, rising_hex
from gateway.core.json import JsonObject, digest, encode
from gateway.core.masking import Mask
from gateway.core.records import Outcome
from gateway.core.units import KIB
from gateway.runtime.context import RequestContext
from gateway.tools.arguments import read_arguments
from gateway.tools.base import Tool

_LONGEST_NAME = 128

_BYTES_AT_A_TIME = 16 * KIB
"""Of arguments, which are checked without a pause."""
_LEAST_BYTES = 300
"""What the smallest call counts for."""

_NOT_HANDED_OVER = CallResult.error(
    Outcome.SKIPPED, "not handed over while a question about another call is open."
)


def no_such_tool(name: str) -> str:
    """The same words for a tool that is hidden from the user as for one that does not exist."""
    return f'there is no tool named "{name[:_LONGEST_NAME]}".'


async def paced(calls: Sequence[ToolCall]) -> AsyncIterator[ToolCall]:
    """The calls, with pauses: there may be thousands, or huge ones, and other requests must get in."""
    size = 0
    for call in calls:
        if size > _BYTES_AT_A_TIME:
            size = 0
            await asyncio.sleep(0)
        size += max(len(call.arguments), _LEAST_BYTES)
        yield call


def admit(
    context: RequestContext,
    round: Round,
    made: ToolCall,
    tool: Tool | None,
    permitted: bool,
    secrets: Iterable[str] = (),
) -> RoundCall:
    """The call with its arguments checked: queued if they fit a permitted tool, and done if not."""
    if tool is None or not permitted:
        refused = CallResult.error(Outcome.DENIED if tool else Outcome.UNKNOWN_TOOL, no_such_tool(made.name))
        return unrun(context, round, made, tool, refused, secrets)
    try:
        given = read_arguments(made.arguments, context.settings.limits)
        arguments = tool.check(given, round.caller.user)
    except InvalidArguments as error:
        refused = CallResult.error(Outcome.INVALID_ARGUMENTS, str(error))
        return unrun(context, round, made, tool, refused, secrets)
    call = _new_call(context, round, made, tool, arguments, secrets)
    filled = arguments.keys() - given.keys()
    return replace(call, generated=_generated(tool, arguments, filled)) if filled else call


def admit_clients(context: RequestContext, round: Round, made: ToolCall) -> RoundCall:
    """Arguments that a rule cannot read are not handed over, unless the rules only watch."""
    try:
        arguments = read_client_arguments(made, context.settings.limits)
    except InvalidArguments as error:
        rules = context.snapshot.policy.rules_for(round.caller.user.roles, made.name, True)
        refused = CallResult.error(Outcome.INVALID_ARGUMENTS, str(error))
        result = refused if any(rule.enforced for rule in rules) else HANDED_OVER
        return replace(unrun(context, round, made, None, result), client=True)
    return replace(_new_call(context, round, made, None, arguments, ()), tool=made.name, client=True)


def read_client_arguments(call: ToolCall, limits: LimitSettings) -> JsonObject:
    """Rules see the free text of a custom tool as its one argument. Raises `InvalidArguments`."""
    return {"input": call.arguments} if call.custom else read_arguments(call.arguments, limits)


def unrun(
    context: RequestContext,
    round: Round,
    made: ToolCall,
    tool: Tool | None,
    result: CallResult,
    secrets: Iterable[str] = (),
) -> RoundCall:
    """A call that ends at once, with as much of its arguments as can be read."""
    limits = context.settings.limits
    arguments: Any
    try:
        arguments = read_arguments(made.arguments, limits)
    except InvalidArguments:
        typed = Mask(tool.secret_keys).quoted(made.arguments[: 2 * limits.result_kept]) if tool else ()
        known = {*context.secrets, *secrets, *typed}
        arguments = kept(made.arguments, context.snapshot.policy.mask, known, limits.result_kept)
    call = _new_call(context, round, made, tool, arguments, secrets)
    return replace(call, state=State.DONE, result=result, ended=round.at)


def beside_question(context: RequestContext, round: Round, made: ToolCall, *, handed_over: bool) -> RoundCall:
    """A client's call that was made with a round that asks. Each record of it has the same id."""
    call = unrun(context, round, made, None, HANDED_OVER if handed_over else _NOT_HANDED_OVER)
    return replace(call, id=call.id[:TIME_DIGITS] + digest([round.id, made.id])[: len(call.id) - TIME_DIGITS])


def _generated(tool: Tool, arguments: JsonObject, filled: Iterable[str]) -> tuple[str, ...]:
    """Of the arguments that the tool filled in, those that are neither bound nor a default of its schema."""
    shown = tool.definition["parameters"].get("properties", {})
    return tuple(
        name for name in filled if arguments[name] and name in shown and "default" not in shown[name]
    )


def _new_call(
    context: RequestContext,
    round: Round,
    made: ToolCall,
    tool: Tool | None,
    arguments: Any,
    secrets: Iterable[str],
) -> RoundCall:
    found: set[str] = set()
    if known := {*context.secrets, *secrets}:
        text = encode(arguments)
        found = {secret for secret in known if encode(secret)[1:-1] in text}
    if tool and tool.secret_keys:
        found |= Mask(tool.secret_keys).secrets(arguments)
    return RoundCall(
        id=rising_hex(round.at, 10),
        call_id=made.id,
        tool=made.name[:_LONGEST_NAME],
        arguments=arguments,
        decision=CallDecision(context.snapshot.policy.version),
        trace=round.trace.child(),
        started=round.at,
        source=tool.source if tool else "",
        read_only=tool.read_only if tool else False,
        fingerprint=tool.fingerprint if tool else "",
        timeout=(tool.timeout or 0.0) if tool else 0.0,
        secrets=tuple(found),
    )
