"""What happened, as plain data. The ledger, spans, metrics, logs and webhooks are all made from these."""

from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct

from gateway.core.json import JsonObject
from gateway.core.trace import Trace
from gateway.core.user import User


class Outcome(StrEnum):
    OK = "ok"
    TOOL_ERROR = "tool_error"
    FAILED = "failed"
    TIMEOUT = "timeout"
    UNKNOWN = "unknown"
    UNKNOWN_TOOL = "unknown_tool"
    INVALID_ARGUMENTS = "invalid_arguments"
    DENIED = "denied"
    SKIPPED = "skipped"
    DUPLICATE = "duplicate"
    PENDING = "pending"
    REJECTED = "rejected"
    EXPIRED = "expired"
    WITHDRAWN = "withdrawn"
    CLIENT = "client"


RAN = frozenset({Outcome.OK, Outcome.TOOL_ERROR, Outcome.FAILED, Outcome.TIMEOUT, Outcome.UNKNOWN})
"""The outcomes of a call that started."""


class ApprovalRecord(Struct, kw_only=True, omit_defaults=True):
    id: str
    summary: str
    expires_at: float
    approvers: tuple[str, ...] = ()
    """The roles that were asked; none if only the user was."""
    answered_by: tuple[str, ...] = ()
    wait: float | None = None
    """Seconds from the question to its last answer, or to its end; None while it is open."""


class CallEvent(Struct, frozen=True, omit_defaults=True, gc=False):
    """One thing that happened to a call. Each kind has only the fields that say something about it."""

    kind: Literal["made", "decided", "asked", "answered", "voided", "started", "ended"]
    at: float
    effect: Literal["", "allow", "ask", "deny"] = ""
    rule: str = ""
    policy_version: str = ""
    approvers: tuple[str, ...] = ()
    """The roles that were asked; none if the user was."""
    by: str = ""
    via: str = ""
    approved: bool | None = None
    always: bool = False
    reason: str = ""
    outcome: Outcome | None = None


class GatewayEvent(Struct, frozen=True, omit_defaults=True):
    """Something that happened to the gateway itself, such as a reload or a new key."""

    kind: str
    at: float
    id: str
    user: str = ""
    """Whom it is about. Forgetting them erases it."""
    details: JsonObject = {}


class CallRecord(Struct, kw_only=True, omit_defaults=True):
    """One call, masked, as it stands after `events`.

    The ledger only adds records. A call's entry is its latest record, with the events of them all.

    A write is in the ledger as `unknown`, with no `ended`, from just before it starts until its end is seen.
    """

    id: str
    """The gateway's own id, which is also the tool's idempotency key."""
    call_id: str
    """The id that the model sees."""
    round: str = ""
    conversation: str = ""
    at: float
    """When the model made the call."""
    started: float
    ended: float | None = None
    """With `started`, the time that this record's span covers."""
    user: User
    model: str
    tool: str
    source: str = ""
    """Empty when the gateway has no such tool, so the name came from a model or a client."""
    read_only: bool = False
    arguments: Any
    """An object; or text, if the model's arguments could not be read as one."""
    outcome: Outcome
    result: str = ""
    error_type: str = ""
    rule: str = ""
    watched: tuple[str, ...] = ()
    """The rules in watch mode that matched, and were not enforced."""
    labels: tuple[str, ...] = ()
    """Those that its conversation had when the call was made."""
    typed: dict[str, bool] = {}
    """For each text of its arguments that a rule asked about, whether the user had typed it."""
    policy_version: str
    lookups: JsonObject = {}
    """What each lookup returned, by its rule's name. One in a `let` goes by `rule.name`."""
    lookup_for: str = ""
    """For a call that is itself a lookup, the `id` of the call that was being judged."""
    approval: ApprovalRecord | None = None
    trace: Trace
    events: tuple[CallEvent, ...] = ()

    @property
    def rules(self) -> list[str]:
        """Every rule that decided the call or asked about it."""
        return list(dict.fromkeys(filter(None, [event.rule for event in self.events] + [self.rule])))


class RoundRecord(Struct, kw_only=True):
    """One request to a model, with its retries and fallbacks."""

    trace: Trace
    user: User
    model: str
    """The name that the client asked for."""
    started: float
    operation: str = "chat"
    conversation: str = ""
    ended: float = 0.0
    first_chunk: float | None = None
    served_by: str = ""
    """The configured model that was tried last: `model`, or one of its fallbacks."""
    provider: str = ""
    backend_model: str = ""
    """The provider's name for the model, from the config."""
    finish_reasons: tuple[str, ...] = ()
    unparsed_call: bool = False
    """The reply has a tool call as plain text, which its backend failed to parse."""
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cost: float = 0.0
    """In US dollars; zero where no price is known."""
    error_type: str = ""
    prompt: Any = None
    completion: Any = None
    """The messages sent and received. They are exported only when the operator asks."""


class RequestRecord(Struct, kw_only=True):
    """One HTTP request. Its parts are filled in as it goes."""

    trace: Trace
    method: str
    route: str
    """The route's pattern, never the path that the client sent."""
    path: str = ""
    scheme: str = ""
    started: float
    ended: float = 0.0
    status: int = 0
    user: User | None = None
    model: str = ""
    """Set only once the name is known to be a configured one."""
    conversation: str = ""
    error_type: str = ""
    waited: float = 0.0
    """Seconds spent on models, tools and people. The rest is the gateway's own overhead."""
