"""What the webhook says of a held call: as an event, or as a message for Slack."""

from datetime import UTC, datetime
from html import escape

from gateway.core.json import JsonObject, as_text
from gateway.core.records import ApprovalRecord, CallRecord, Outcome
from gateway.core.text import printable

_SLACK_LONGEST = 3000
_CUT = " … (cut)"


def event(record: CallRecord, approval: ApprovalRecord, link: str | None) -> JsonObject:
    return {
        "type": "approval.held" if record.outcome is Outcome.PENDING else "approval.decided",
        "timestamp": datetime.fromtimestamp(record.ended or record.started, UTC),
        "data": {
            "id": approval.id,
            "user": record.user.id,
            "tool": record.tool,
            "arguments": record.arguments,
            "summary": approval.summary,
            "rule": record.rule,
            "approvers": approval.approvers,
            "answered_by": approval.answered_by,
            "outcome": record.outcome,
            "expires_at": int(approval.expires_at),
            "trace_id": record.trace.trace_id,
            "url": link,
        },
    }


def slack_message(record: CallRecord, approval: ApprovalRecord, link: str | None) -> JsonObject:
    """What a user or a model wrote goes only into plain-text blocks, where it cannot link or mention."""
    facts = [f"Asked by {record.user.id}"]
    if record.outcome is Outcome.PENDING:
        headline = f"Approval {approval.id} is waiting"
        facts.append(f"For {', '.join(approval.approvers)}")
    else:
        headline = f"Approval {approval.id} has ended: {record.outcome}"
        if approval.answered_by:
            facts.append(f"Answered by {', '.join(approval.answered_by)}")
    opening = f"*{headline}*  <{link}|Open in the console>" if link else f"*{headline}*"
    return {
        "text": headline,
        "blocks": [
            {"type": "section", "text": {"type": "mrkdwn", "text": opening, "verbatim": True}},
            {"type": "section", "text": _plain(approval.summary or record.tool)},
            {"type": "section", "text": _plain(f"{record.tool} {as_text(record.arguments)}")},
            {"type": "context", "elements": [_plain(fact) for fact in facts]},
        ],
        "unfurl_links": False,
    }


def _plain(text: str) -> JsonObject:
    shown = escape(printable(text[: _SLACK_LONGEST + 1]), quote=False)
    if len(shown) > _SLACK_LONGEST:
        shown = shown[: _SLACK_LONGEST - len(_CUT)] + _CUT
    return {"type": "plain_text", "text": shown, "emoji": False}
