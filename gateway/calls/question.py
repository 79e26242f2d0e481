"""The question that a person reads. It comes from the policy and the real arguments, never a model."""

import json
import re

from msgspec import Struct

from gateway.calls.call import APPROVAL_ID, Approval, Call
from gateway.calls.round import Round
from gateway.core.json import JsonObject
from gateway.core.text import printable
from gateway.policy.words import Words

_MARKUP = re.compile(
    r"[\\`*\[\]<|~]|(?<![^\W_])_|_(?![^\W_])|&(?=#|\w+;)|:(?=//)|(?<=www)\.|\$(?=[$\\])|^[#>+=-]",
    re.IGNORECASE,
)
_CODE = re.compile(rf"\(({APPROVAL_ID.pattern})\)")
_CODE_LENGTH = 10


class Question(Struct, frozen=True):
    text: str
    approvals: list[JsonObject]
    """Every open approval of the round, as clients see them."""
    asked: tuple[str, ...]
    """The ids of those that a "yes" in the chat answers."""
    notice: str
    """The part of the text that is about the others."""


def code_at_end(text: str) -> str | None:
    """The id that closes a question."""
    found = _CODE.fullmatch(text[-_CODE_LENGTH:])
    return found[1] if found else None


def describe(call: Call, approval: Approval) -> JsonObject:
    return {
        "id": approval.id,
        "tool": call.tool,
        "arguments": call.arguments,
        "summary": approval.summary,
        "approvers": approval.approvers,
        "status": approval.status,
        "expires_at": int(approval.expires_at),
    }


def write_question(round: Round, words: Words, now: float) -> Question:
    """What others must approve comes first, so that the last line says what the user's own answer does."""
    theirs, own = [], []
    for call, approval in round.asking:
        shown = f"{inert(approval.summary)}\n\n```\n{_signature(call)}\n```"
        if any(not ask.approvers and "chat" in ask.via for ask in approval.open_asks.values()):
            own.append((shown, approval))
            continue
        who = ", ".join(_awaited(approval, round.caller.user.id))
        waiting = words.waiting.format(approvers=inert(who), time=words.duration(approval.expires_at - now))
        theirs.append(f"{shown}\n\n{waiting} ({approval.id})")
    parts = theirs + [shown for shown, _ in own]
    if own:
        left = words.duration(min(approval.expires_at for _, approval in own) - now)
        parts.append(f"{words.reply.format(yes=words.yes[0], no=words.no[0], time=left)} ({own[0][1].id})")
    approvals = [describe(call, approval) for call, approval in round.asking]
    asked = tuple(approval.id for _, approval in own)
    return Question("\n\n".join(parts), approvals, asked, "\n\n".join(theirs))


def inert(text: str) -> str:
    """One line of Markdown that shows `text` and does nothing else."""
    return printable(_MARKUP.sub(r"\\\g<0>", text))


def _awaited(approval: Approval, user: str) -> dict[str, None]:
    asks = approval.open_asks.values()
    return dict.fromkeys(who for ask in asks for who in ask.approvers or [f"{user} ({', '.join(ask.via)})"])


def _signature(call: Call) -> str:
    pairs = (
        f"{name if name.isidentifier() else json.dumps(name)}={json.dumps(value, ensure_ascii=False)}"
        for name, value in call.arguments.items()
    )
    # Some chat front ends look for tags and fences even inside a code block.
    return printable(f"{call.tool}({', '.join(pairs)})").replace("`", r"\u0060").replace("<", r"\u003c")
