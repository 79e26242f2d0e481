"""What each record says on its span, whichever way the span then leaves."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from msgspec import Struct
from opentelemetry.trace import SpanKind

from gateway.core.chat import Message, Reply, fields_of, text_of
from gateway.core.json import JsonObject, as_text, encode, parse_json
from gateway.core.masking import Mask
from gateway.core.records import CallRecord, Outcome, RequestRecord, RoundRecord
from gateway.core.trace import Trace
from gateway.core.units import KIB
from gateway.telemetry import names

FAILURES = frozenset({Outcome.FAILED, Outcome.TIMEOUT, Outcome.UNKNOWN})
"""The outcomes that an operator should look into."""
BUDGET = 64 * KIB
"""Bytes of the newest messages that are kept. Masking runs on the event loop, so it must stay short."""
TEMPLATES = 4096
"""How many templates of one kind are remembered."""

_LONGEST_PATH = 256

Attributes = Mapping[str, Any]
"""Those that are None or empty are left out."""


@dataclass(eq=False, slots=True)
class Template:
    """What many spans have in common, such as those of one user on one route. It is made and encoded once."""

    name: str
    kind: SpanKind
    attributes: Attributes
    encoded: bytes = b""
    """As OTLP, once a span with it has been exported."""


class Event(Struct, frozen=True):
    name: str
    at: float
    attributes: Attributes


class Link(Struct, frozen=True):
    trace: Trace
    attributes: Attributes


class Span(Struct):
    template: Template
    trace: Trace
    started: float
    ended: float
    failed: bool
    attributes: dict[str, Any]
    """Those that the template lacks."""
    description: str = ""
    """Of the failure."""
    events: Sequence[Event] = ()
    links: Sequence[Link] = ()


def present(attributes: Attributes) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if value not in (None, "", ())}


def request_failed(record: RequestRecord) -> bool:
    """A 4xx is the client's fault. A stream that breaks has already sent its 200."""
    return record.status >= 500 or (record.status < 400 and bool(record.error_type))


def round_failed(record: RoundRecord) -> bool:
    """A user who presses stop is no fault of the model."""
    return record.error_type not in ("", "client_left")


def tool_name(record: CallRecord) -> str:
    """A name that a model made up can have any length."""
    return record.tool[:128]


def request_span(record: RequestRecord) -> Span:
    user, varies = record.user, record.path != record.route
    template = _request_template(
        record.method,
        record.route,
        "" if varies else record.path,
        record.scheme,
        record.status,
        record.model,
        record.error_type,
        user and user.id,
        user and user.roles,
    )
    own = {names.CONVERSATION: record.conversation}
    if varies:  # With an id in it, no two requests would share a template.
        own[names.PATH] = record.path[:_LONGEST_PATH]
    return Span(template, record.trace, record.started, record.ended, request_failed(record), own)


@lru_cache(TEMPLATES)
def _request_template(
    method: str,
    route: str,
    path: str,
    scheme: str,
    status: int,
    model: str,
    error: str,
    user: str | None,
    roles: tuple[str, ...] | None,
) -> Template:
    attributes = {
        names.METHOD: method,
        names.ROUTE: route,
        names.PATH: path,
        names.SCHEME: scheme,
        names.STATUS: status,
        names.MODEL: model,
        names.ERROR: error,
        names.USER: user,
        names.ROLES: roles,
    }
    return Template(f"{method} {route}", SpanKind.SERVER, attributes)


def round_span(record: RoundRecord, messages: Attributes | None = None) -> Span:
    template = _round_template(
        record.operation,
        record.provider,
        record.model,
        record.served_by,
        record.backend_model,
        record.finish_reasons,
        record.error_type,
        record.user.id,
        record.user.roles,
    )
    own: dict[str, Any] = {
        names.CONVERSATION: record.conversation,
        names.INPUT_TOKENS: record.input_tokens,
        names.OUTPUT_TOKENS: record.output_tokens,
    }
    if record.cached_tokens:
        own[names.CACHED_TOKENS] = record.cached_tokens
    if record.cost:
        own[names.COST] = record.cost
    if record.first_chunk is not None:
        own[names.FIRST_CHUNK] = record.first_chunk - record.started
    if messages:
        own |= messages
    return Span(template, record.trace, record.started, record.ended, round_failed(record), own)


@lru_cache(TEMPLATES)
def _round_template(
    operation: str,
    provider: str,
    model: str,
    served_by: str,
    backend_model: str,
    finish_reasons: tuple[str, ...],
    error: str,
    user: str,
    roles: tuple[str, ...],
) -> Template:
    attributes = {
        names.OPERATION: operation,
        names.PROVIDER: names.PROVIDERS.get(provider, provider),
        names.MODEL: model,
        names.SERVED_BY: served_by,
        names.BACKEND_MODEL: backend_model,
        names.FINISH_REASONS: finish_reasons,
        names.ERROR: error,
        names.USER: user,
        names.ROLES: roles,
    }
    return Template(f"{operation} {model}", SpanKind.CLIENT, attributes)


def call_span(record: CallRecord, *, result: bool) -> Span:
    error = record.error_type or (record.outcome.value if record.outcome in FAILURES else "")
    template = _call_template(
        tool_name(record),
        record.source,
        record.model,
        record.outcome,
        record.rule,
        record.watched,
        record.labels,
        record.policy_version,
        error,
        record.user.id,
        record.user.roles,
    )
    own: dict[str, Any] = {
        names.LEDGER_ID: record.id,
        names.CONVERSATION: record.conversation,
        names.CALL_ID: record.call_id,
        names.ARGUMENTS: as_text(record.arguments),
        names.RESULT: record.result if result else None,
        names.LOOKUP_FOR: record.lookup_for,
    }
    if approval := record.approval:
        approver = ", ".join(approval.answered_by)
        own |= {names.APPROVAL: approval.id, names.APPROVER: approver, names.WAIT: approval.wait}
    return Span(template, record.trace, record.started, record.ended or record.started, bool(error), own)


@lru_cache(TEMPLATES)
def _call_template(
    tool: str,
    source: str,
    model: str,
    outcome: Outcome,
    rule: str,
    watched: tuple[str, ...],
    labels: tuple[str, ...],
    policy_version: str,
    error: str,
    user: str,
    roles: tuple[str, ...],
) -> Template:
    attributes = {
        names.OPERATION: names.EXECUTE_TOOL,
        names.TOOL: tool,
        names.SOURCE: source,
        names.MODEL: model,
        names.OUTCOME: outcome.value,
        names.RULE: rule,
        names.WATCHED: watched,
        names.LABELS: labels,
        names.POLICY: policy_version,
        names.ERROR: error,
        names.USER: user,
        names.ROLES: roles,
    }
    return Template(f"{names.EXECUTE_TOOL} {tool}", SpanKind.INTERNAL, attributes)


def message_attributes(record: RoundRecord, mask: Mask) -> dict[str, str]:
    """A round's messages in the shape of the GenAI conventions, for operators who ask for them."""
    reply = record.completion
    choices = reply.choices if isinstance(reply, Reply) else []
    found = {
        names.PROMPT: _newest(map(_message, reversed(record.prompt or []))),
        names.COMPLETION: _newest(
            _message(c.message) | {"finish_reason": c.finish_reason} for c in choices[::-1]
        ),
    }
    secrets = mask.secrets(found)
    return {key: as_text(mask.value(messages, secrets)) for key, messages in found.items() if messages}


def _newest(backwards: Iterator[JsonObject]) -> list[JsonObject]:
    """A message is kept whole or not at all: a cut could leave half a secret that the mask does not know."""
    kept, size = [], 0
    for message in backwards:
        if (size := size + len(encode(message))) > BUDGET:
            kept.append({"role": "system", "parts": [{"type": "text", "content": "[messages left out]"}]})
            break
        kept.append(message)
    return kept[::-1]


def _message(message: Message) -> JsonObject:
    fields = fields_of(message)
    role, text, calls = fields.get("role"), text_of(fields.get("content")), fields.get("tool_calls")
    if role == "tool":
        result = {"type": "tool_call_response", "id": fields.get("tool_call_id"), "response": _parsed(text)}
        return {"role": role, "parts": [result]}
    parts = [{"type": "text", "content": text}] if text else []
    for call in calls if isinstance(calls, list) else []:
        match call:
            case {"id": call_id, "function": {"name": name, "arguments": str(arguments)}}:
                parts.append(
                    {"type": "tool_call", "id": call_id, "name": name, "arguments": _parsed(arguments)}
                )
    return {"role": role, "parts": parts}


def _parsed(text: str) -> Any:
    """JSON is opened up, so that its keys can be masked."""
    try:
        return parse_json(text) if len(text) <= BUDGET else text
    except ValueError:
        return text
