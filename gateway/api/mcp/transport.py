"""Streamable HTTP for the SDK's server, with nothing kept in the process from one request to the next.

The SDK's own transport holds the sessions of the revisions up to 2025-11-25 in memory, and without one it
cannot elicit. Here the session's id says whether the client can, and its answer goes to the store.
"""

import asyncio
from collections.abc import Mapping
from typing import Any

import anyio
from mcp.server.connection import Connection
from mcp.server.runner import ServerRunner
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import MCPError, NoBackChannelError
from mcp.shared.inbound import (
    ERROR_CODE_HTTP_STATUS,
    MCP_PROTOCOL_VERSION_HEADER,
    InboundLadderRejection,
    classify_inbound_request,
    find_duplicated_routing_header,
)
from mcp.shared.transport_context import TransportContext
from mcp_types import (
    DEFAULT_NEGOTIATED_VERSION,
    HEADER_MISMATCH,
    INVALID_PARAMS,
    ElicitResult,
    JSONRPCError,
    JSONRPCNotification,
    JSONRPCRequest,
    JSONRPCResponse,
    RequestId,
    jsonrpc_message_adapter,
)
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from pydantic import ValidationError
from starlette.datastructures import Headers

from gateway.api.http import Http
from gateway.api.mcp.calls import McpCalls
from gateway.api.mcp.routes import error_body
from gateway.api.mcp.server import Exchange, can_elicit, make_server, take_answer
from gateway.api.stream import EventStream
from gateway.core.errors import BadRequest
from gateway.core.ids import random_hex
from gateway.core.json import JsonObject, encode
from gateway.core.sink import Sink
from gateway.runtime.context import RequestContext
from gateway.turn.services import Services

_SESSION = "mcp-session-id"
_ELICITS = "elicits-"
"""How the id of a session begins whose client can elicit. Other clients need no session."""

_STREAM_AFTER = 1.0
"""Seconds after which a response becomes a stream, which can be kept alive."""

_Serving = asyncio.Task[tuple[int, JsonObject]]


class Transport:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._server = make_server()

    async def post(self, context: RequestContext, http: Http) -> EventStream | None:
        body = await http.json()
        message = _read_message(body)
        exchange = Exchange(self._services, context, http, McpCalls(self._services, context))
        if isinstance(message, JSONRPCRequest):
            return await _respond(exchange, asyncio.create_task(self._serve(exchange, message, body)))
        if not isinstance(message, JSONRPCNotification):
            await take_answer(exchange, str(message.id), _elicited(message))
        await http.respond(b"", 202)
        return None

    async def _serve(
        self, exchange: Exchange, request: JSONRPCRequest, body: JsonObject
    ) -> tuple[int, JsonObject]:
        """The HTTP status and the response."""
        exchange.request_id = request.id
        headers = Headers(scope=exchange.http.scope)
        version = headers.get(MCP_PROTOCOL_VERSION_HEADER, DEFAULT_NEGOTIATED_VERSION)
        handshakes = version in HANDSHAKE_PROTOCOL_VERSIONS
        try:
            connection = _resume_session(version, headers) if handshakes else _read_envelope(body, headers)
            runner = ServerRunner(self._server, connection, exchange)
            result = await runner.on_request(_NoBackChannel(request.id), request.method, request.params)
        except ValidationError as invalid:
            fault = invalid.errors()[0]
            message = f"{'.'.join(map(str, fault['loc']))[:200]}: {fault['msg']}."
            error, status = MCPError(INVALID_PARAMS, message), 400
        except _Malformed as malformed:
            error, status = malformed, 400
        except MCPError as raised:
            error = raised
            status = 200 if error.code == INVALID_PARAMS else ERROR_CODE_HTTP_STATUS.get(error.code, 200)
        else:
            if request.method == "initialize" and can_elicit(connection.client_capabilities):
                exchange.http.add_headers({_SESSION: _ELICITS + random_hex(16)})
            return 200, {"jsonrpc": "2.0", "id": request.id, "result": result}
        exchange.http.record.error_type = str(error.code)
        described = error.error.model_dump(exclude_none=True)
        return 200 if handshakes else status, {"jsonrpc": "2.0", "id": request.id, "error": described}


class _Malformed(MCPError):
    """A fault in a request's envelope, rather than in what it asks for."""


class _NoBackChannel:
    """The SDK's `DispatchContext`. Its requests would wait in this process for their answers."""

    transport = TransportContext(kind="streamable-http", can_send_request=False)
    can_send_request = False
    message_metadata = None

    def __init__(self, request_id: RequestId) -> None:
        self.request_id = request_id
        self.cancel_requested = anyio.Event()

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None
    ) -> JsonObject:
        raise NoBackChannelError(method)

    async def notify(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None
    ) -> None:
        raise NoBackChannelError(method)

    async def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        raise NoBackChannelError("notifications/progress")


def _read_message(body: JsonObject) -> JSONRPCRequest | JSONRPCNotification | JSONRPCResponse | JSONRPCError:
    try:
        if "method" in body and "id" in body:  # Or one with a bad id would pass for a notification.
            return JSONRPCRequest.model_validate(body)
        return jsonrpc_message_adapter.validate_python(body)
    except ValidationError:
        raise BadRequest("The body is not a JSON-RPC 2.0 message.", code="invalid_message") from None


def _elicited(response: JSONRPCResponse | JSONRPCError) -> ElicitResult:
    """A client that fails to ask is like one whose user put the question aside."""
    if isinstance(response, JSONRPCError):
        return ElicitResult(action="cancel")
    try:
        return ElicitResult.model_validate(response.result)
    except ValidationError:
        raise BadRequest("The result is not that of an elicitation.", code="invalid_message") from None


def _resume_session(version: str, headers: Headers) -> Connection:
    elicits = headers.get(_SESSION, "").startswith(_ELICITS)
    return Connection.from_envelope(version, None, {"elicitation": {}} if elicits else {})


def _read_envelope(body: JsonObject, headers: Headers) -> Connection:
    if repeated := find_duplicated_routing_header(headers.items()):
        raise _Malformed(HEADER_MISMATCH, f"The header {repeated} was sent more than once.")
    found = classify_inbound_request(body, headers=headers)
    if isinstance(found, InboundLadderRejection):
        raise _Malformed(found.code, found.message, found.data)
    return Connection.from_envelope(found.protocol_version, found.client_info, found.client_capabilities)


async def _respond(exchange: Exchange, serving: _Serving) -> EventStream | None:
    """A response is plain JSON, unless it is slow or a question goes before it."""
    serving.add_done_callback(lambda _: exchange.outbox.put_nowait(None))
    try:
        async with asyncio.timeout(_STREAM_AFTER):
            first = await exchange.outbox.get()
    except TimeoutError:
        return _stream(exchange, serving, None)
    except asyncio.CancelledError:
        serving.cancel()
        raise
    if first:
        return _stream(exchange, serving, first)
    status, response = serving.result()
    await exchange.http.respond(encode(response), status)
    return None


def _stream(exchange: Exchange, serving: _Serving, first: JsonObject | None) -> EventStream:
    async def messages(sink: Sink[JsonObject]) -> JsonObject:
        try:
            message = first or await exchange.outbox.get()
            while message:
                if backlog := sink(message):
                    await backlog.wait()
                message = await exchange.outbox.get()
            return serving.result()[1]
        finally:
            serving.cancel()

    return EventStream(messages, _event, lambda error: _event(error_body(error, exchange.request_id)))


def _event(message: JsonObject) -> bytes:
    return b"event: message\ndata: %b\n\n" % encode(message)
