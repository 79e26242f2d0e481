"""Whether a call asks, and the question that a person reads. No model has a part in either."""

import json
import re

from msgspec import Struct

from gateway.calls.approval import Approval, new_approval_id
from gateway.calls.recent import Repeat
from gateway.calls.round import CallDecision, CallRefused, Round, RoundCall
from gateway.core.decision import Ask, Decision
from gateway.core.json import JsonObject
from gateway.core.records import Outcome
from gateway.core.text import printable
from gateway.policy.words import Words

_MARKUP = re.compile(
    r"[\\`*\[\]<|~]|(?<![^\W_])_|_(?![^\W_])|&(?=#|\w+;)|:(?=//)|(?<=www)\.|\$(?=[$\\])|^[#>+=-]",
    re.IGNORECASE,
)


class Question(Struct, frozen=True):
    text: str
    approvals: list[JsonObject]
    """Every open approval of the round, as clients see them."""
    asked: tuple[str, ...]
    """The ids of those that a "yes" in the chat answers."""
    notice: str
    """The part of the text that is about the others."""


def describe(call: RoundCall, approval: Approval) -> JsonObject:
    return {
        "id": approval.id,
        "tool": call.tool,
        "arguments": call.arguments,
        "summary": approval.summary,
        "approvers": approval.approvers,
        "status": approval.status,
        "expires_at": int(approval.expires_at),
    } | ({"connect": {"source": ask.connect, "url": ask.link}} if (ask := approval.connecting) else {})


def needed_approval(
    round: Round,
    call: RoundCall,
    verdict: Decision,
    repeat: Repeat | None,
    decision: CallDecision,
    words: Words,
    now: float,
) -> Approval | None:
    """The approval that a call still needs, or None if it may run. Raises `CallRefused` if it never may."""
    if verdict.repeatable and not round.doubt:
        repeat = None
    if call.approval and call.approval.asks:
        _check_approval(call.approval, verdict, repeat, decision)
        return None
    in_doubt = round.doubt == "writes" and not (call.read_only or call.client)
    if not (verdict.asks or repeat or in_doubt):
        return None
    if round.lookup_for:
        raise CallRefused.because(
            Outcome.DENIED, "a lookup for this call would itself need approval.", decision
        )
    return _new_approval(call, verdict, repeat, in_doubt, words, now)


def _new_approval(
    call: RoundCall, verdict: Decision, repeat: Repeat | None, in_doubt: bool, words: Words, now: float
) -> Approval:
    """A write that may have been made before is put to its user too, with a warning."""
    asks = (verdict.for_repeat() if repeat or in_doubt else verdict).asks
    default = words.default_summary.format(tool=call.tool)
    own = dict.fromkeys(ask.summary for ask in asks if ask.summary not in ("", default))
    summaries = list(own) or [default]
    if repeat:
        warnings = {Outcome.OK: words.repeated, Outcome.UNKNOWN: words.repeated_unknown}
        warning = warnings.get(repeat.outcome, words.repeated_failed)
        summaries.insert(0, warning.format(time=words.duration(repeat.ago)))
    elif in_doubt:
        summaries.insert(0, words.maybe_served)
    return Approval(
        id=new_approval_id(),
        summary=" ".join(summaries),
        asks=asks,
        asked_at=now,
        repeats=repeat.id if repeat else "",
    )


def _check_approval(
    approval: Approval, verdict: Decision, repeat: Repeat | None, decision: CallDecision
) -> None:
    """Raises `CallRefused` unless what was approved is still all that the call needs."""
    if not set(map(_terms, verdict.asks)) <= set(map(_terms, approval.asks)):
        message = "not run, because it now needs another approval than it got."
        raise CallRefused.because(Outcome.DENIED, message, decision)
    if repeat and repeat.id != approval.repeats:
        message = "not run, because the same call was made while this one waited for approval."
        raise CallRefused.because(Outcome.DUPLICATE, message, decision)


def show(call: RoundCall, approval: Approval) -> str:
    """What is to be approved, in Markdown."""
    return f"{inert(approval.summary)}\n\n```\n{_signature(call)}\n```"


def write_question(round: Round, words: Words, now: float) -> Question:
    """What others must approve comes first, so that the last line says what the user's own answer does."""
    theirs, own = [], []
    for call, approval in round.asking:
        shown = show(call, approval)
        if any(not ask.approvers and "chat" in ask.via for ask in approval.open_asks.values()):
            own.append((shown, approval))
            continue
        who = ", ".join(awaited(approval, round.caller.user.id))
        left = words.duration(approval.expires_at - now)
        if ask := approval.connecting:
            waiting = words.connect.format(source=inert(ask.connect), link=ask.link, time=left)
        else:
            waiting = words.waiting.format(approvers=inert(who), time=left)
        theirs.append(f"{shown}\n\n{waiting} ({approval.id})")
    parts = theirs + [shown for shown, _ in own]
    if own:
        left = words.duration(min(approval.expires_at for _, approval in own) - now)
        reply = words.reply_or_always if any(approval.may_remember for _, approval in own) else words.reply
        reply = reply.format(yes=words.yes[0], no=words.no[0], always=words.always[0], time=left)
        parts.append(f"{reply} ({own[0][1].id})")
    approvals = [describe(call, approval) for call, approval in round.asking]
    asked = tuple(approval.id for _, approval in own)
    return Question("\n\n".join(parts), approvals, asked, "\n\n".join(theirs))


def inert(text: str) -> str:
    """One line of Markdown that shows `text` and does nothing else."""
    return printable(_MARKUP.sub(r"\\\g<0>", text))


def awaited(approval: Approval, user: str) -> dict[str, None]:
    """The roles that have yet to answer, with the number of people where one is not enough."""
    names: list[str] = []
    for position, ask in approval.open_asks.items():
        if (missing := approval.missing(position)) > 1:
            names.append(f"{' / '.join(ask.approvers)} \N{MULTIPLICATION SIGN} {missing}")
        else:
            names += ask.approvers or [f"{user} ({', '.join(ask.via)})"]
    return dict.fromkeys(names)


def _terms(ask: Ask) -> tuple[object, ...]:
    return ask.rule, ask.approvers, ask.approver_when, ask.via, ask.quorum


def _signature(call: RoundCall) -> str:
    """One argument a line and short ones first, since a chat may cut a line or fold a long block."""
    pairs = [
        printable(f"{_name(name)}={json.dumps(value, ensure_ascii=False)}")
        for name, value in call.arguments.items()
    ]
    lines = "".join(f"  {pair},\n" for pair in sorted(pairs, key=len))
    arguments = f"\n{lines}" if len(pairs) > 1 else "".join(pairs)
    # Some chat front ends look for tags and fences even inside a code block.
    return f"{printable(call.tool)}({arguments})".replace("`", r"\u0060").replace("<", r"\u003c")


def _name(argument: str) -> str:
    return argument if argument.isidentifier() else json.dumps(argument)
