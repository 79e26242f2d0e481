"""`/v1/messages` and `/v1/messages/count_tokens`, with their errors."""

from gateway.api.anthropic.reply import MessageStream, whole_message
from gateway.api.anthropic.request import NO_THREADS, Body, read_request
from gateway.api.endpoint import begin_turn, make_turn
from gateway.api.http import Http, check_length
from gateway.api.side_tasks import mark_side_task
from gateway.api.stream import EventStream, named_event
from gateway.core.errors import GatewayError
from gateway.core.json import JsonObject
from gateway.runtime.context import RequestContext
from gateway.turn.idempotency import Idempotency
from gateway.turn.request import Retry, TurnRequest
from gateway.turn.services import Services

_PING = named_event({"type": "ping"})
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


async def create_message(services: Services, context: RequestContext, http: Http) -> JsonObject | EventStream:
    http.add_headers({"request-id": f"req_{context.record.trace.span_id}"})
    idempotency = await begin_turn(services, context, http)
    body, request = await _read(context, http)
    mark_side_task(context, http.headers, request)
    turn = make_turn(services, context, http, request, idempotency)
    if not request.stream:
        return whole_message(await turn.run(), context.record, thinking=body.asks_for_thinking)
    stream = MessageStream(context.record, thinking=body.asks_for_thinking)
    return EventStream(turn.run, stream.render, _failure, _PING)


async def count_tokens(services: Services, context: RequestContext, http: Http) -> JsonObject:
    """Of all that the model would read, with the gateway's tools and the hidden rounds."""
    _, request = await _read(context, http)
    turn = make_turn(services, context, http, request, Idempotency(services, context, Retry()))
    router, trace = context.snapshot.router, context.record.trace
    return {"input_tokens": await router.count_tokens(await turn.preview(), request.model, trace)}


def error_body(error: GatewayError) -> JsonObject:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    # By these words Claude Code knows that it has to compact the conversation.
    lead = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    cause: JsonObject = {
        "type": kind,
        "message": lead + error.message,
        "code": error.code,
        "param": error.param,
    }
    if error.code == NO_THREADS:
        cause["details"] = {"error_code": error.code}
    return {"type": "error", "error": cause}


async def _read(context: RequestContext, http: Http) -> tuple[Body, TurnRequest]:
    fields, limits = await http.json(), context.settings.limits
    check_length(fields.get("messages"), limits)
    betas = b",".join(value for name, value in http.scope["headers"] if name == b"anthropic-beta")
    body, request = read_request(fields, betas.decode("latin-1"))
    check_length(request.messages, limits)  # Each result has become a message.
    return body, request


def _failure(error: GatewayError) -> bytes:
    return named_event(error_body(error))
