"""Responses over a WebSocket.

The handshake, and then each message, goes through an `Endpoint` as an HTTP request with the handshake's
headers. So each is authenticated, limited and recorded as any request is.
"""

import asyncio
import re
import time
from contextlib import suppress
from functools import partial
from typing import Annotated
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct
from starlette import status
from starlette.types import Message, Scope
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from gateway.api.endpoint import Endpoint, begin_turn
from gateway.api.http import ClientLeft, Http, checked
from gateway.api.openai.responses.archive import Archive, TurnIds
from gateway.api.openai.responses.handlers import Events, keep_alive, prepare, read_conversation
from gateway.api.openai.responses.options import Options
from gateway.api.openai.responses.output import Builder
from gateway.api.openai.responses.tools import Tools
from gateway.api.openai.responses.unstored import ConnectionArchive, Latest
from gateway.api.stream import EventStream, named_event
from gateway.backends.objects import stated, without
from gateway.core.errors import BadRequest, Forbidden, GatewayError
from gateway.core.json import JsonObject, encode
from gateway.core.sink import Sink
from gateway.core.tasks import stop
from gateway.core.units import MINUTE
from gateway.runtime.context import RequestContext
from gateway.turn.services import Services

LIFETIME = 60 * MINUTE
MOST_WAITING = 16
"""Messages behind the one that is being answered."""

_DATA = re.compile(rb"^data: (.*)", re.MULTILINE)
_OF_ONE_REQUEST = (b"content-length", b"idempotency-key", b"upgrade", b"x-stainless-retry-count")
"""Headers of the handshake that say nothing of its messages."""


class _Envelope(Struct):
    """The fields of a message that the connection reads."""

    generate: bool = True
    previous_response_id: str = ""
    stream_id: Annotated[str, Meta(max_length=256)] = ""


class Connection:
    def __init__(self, services: Services, route: str, websocket: WebSocket) -> None:
        self._services = services
        self._route = route
        self._websocket = websocket
        self._latest: Latest = {}
        self._waiting: asyncio.Queue[bytes] = asyncio.Queue()
        self._waiting_size = 0
        self._left = asyncio.Event()
        self._closing: tuple[int, str] | None = None
        """The code and the reason, once no further message is to be answered."""

    async def serve(self) -> None:
        await self._websocket.receive()
        handshake = Endpoint(self._services, self._route, {"GET": self._admit})
        await handshake(_as_http(self._websocket.scope, "GET"), self._websocket.receive, self._shake_hands)
        if self._websocket.application_state is not WebSocketState.CONNECTED:
            return
        reading = asyncio.create_task(self._read())
        try:
            with suppress(ClientLeft, WebSocketDisconnect):
                await self._answer_all()
        finally:
            await stop(reading)

    async def _admit(self, services: Services, context: RequestContext, http: Http) -> None:
        """Browsers leave it to the server to keep other sites' pages from a WebSocket."""
        own = "{0.scheme}://{0.netloc}".format(urlsplit(context.base_url))
        origin = self._websocket.headers.get("origin", own)
        if {origin, "*"}.isdisjoint(context.settings.cors_origins) and origin != own:
            message = f"Pages at {origin[:200]!a} may not connect. An operator can list them in cors_origins."
            raise Forbidden(message, code="other_origin")
        await http.respond(b"", status.HTTP_101_SWITCHING_PROTOCOLS)

    async def _shake_hands(self, message: Message) -> None:
        websocket = self._websocket
        try:
            if message.get("status") == status.HTTP_101_SWITCHING_PROTOCOLS:
                await websocket.accept(headers=[each for each in message["headers"] if each[0][:2] == b"x-"])
            elif websocket.application_state is not WebSocketState.CONNECTED:
                await websocket.send({**message, "type": f"websocket.{message['type']}"})
        except (OSError, WebSocketDisconnect):
            raise ClientLeft from None

    async def _read(self) -> None:
        """Also while a response is under way, since only a read shows that the client has left."""
        while (message := await self._websocket.receive())["type"] == "websocket.receive":
            if not self._closing:
                self._enqueue(message.get("bytes") or (message.get("text") or "").encode())
        if message["code"] != status.WS_1012_SERVICE_RESTART or not self._services.stopping.is_set():
            self._left.set()
        self._close_next(status.WS_1012_SERVICE_RESTART, "The gateway is stopping.")

    def _enqueue(self, body: bytes) -> None:
        room = self._services.snapshots.current.settings.limits.request_size - self._waiting_size
        if self._waiting.qsize() >= MOST_WAITING or (self._waiting.qsize() and len(body) > room):
            self._close_next(status.WS_1008_POLICY_VIOLATION, "Too much was sent ahead of its turn.")
        else:
            self._waiting_size += len(body)
            self._waiting.put_nowait(body)

    def _close_next(self, code: int, reason: str) -> None:
        self._closing = code, reason
        self._waiting.put_nowait(b"")  # Ends the wait for a message.

    async def _answer_all(self) -> None:
        deadline = time.monotonic() + LIFETIME
        while not self._closing:
            body = await self._next_message(deadline)
            if self._closing:
                break
            exchange = _Exchange(self._websocket, self._left, self._latest, body or b"")
            if body is None:
                message = f"A connection lasts {LIFETIME / MINUTE:g} minutes. Open a new one."
                error = BadRequest(message, code="websocket_connection_limit_reached")
                await exchange.send_event(encode(_error_event(error)))
                self._close_next(status.WS_1000_NORMAL_CLOSURE, message)
            elif await exchange.run(self._services, self._route) == status.HTTP_401_UNAUTHORIZED:
                self._close_next(status.WS_1008_POLICY_VIOLATION, "The key or token is no longer valid.")
        if self._closing and not self._left.is_set():
            await self._websocket.close(*self._closing)

    async def _next_message(self, deadline: float) -> bytes | None:
        """None once the connection has had its time."""
        if (remaining := deadline - time.monotonic()) > 0:
            with suppress(TimeoutError):
                body = await asyncio.wait_for(self._waiting.get(), remaining)
                self._waiting_size -= len(body)
                return body
        return None


class _Exchange:
    """One message as a streamed request, and the events of its response as messages."""

    def __init__(self, websocket: WebSocket, left: asyncio.Event, latest: Latest, body: bytes) -> None:
        self._websocket = websocket
        self._left = left
        self._latest = latest
        self._unread: list[Message] = [{"type": "http.request", "body": body}]
        self._stream_id = ""
        self._status = 0
        self._whole = False

    async def run(self, services: Services, route: str) -> int:
        """Returns the status that the request got."""
        endpoint = Endpoint(services, route, {"POST": self._create}, error_body=_error_event)
        await endpoint(_as_http(self._websocket.scope, "POST"), self._receive, self._send)
        if not self._whole:
            raise ClientLeft
        return self._status

    async def send_event(self, event: bytes) -> None:
        if self._left.is_set():
            raise ClientLeft
        if self._stream_id:
            event = encode(msgspec.json.decode(event) | {"stream_id": self._stream_id})
        try:
            await self._websocket.send_text(event.decode())
        except WebSocketDisconnect:
            self._left.set()
            raise ClientLeft from None

    async def _create(self, services: Services, context: RequestContext, http: Http) -> EventStream:
        fields = stated(await http.json())
        envelope = _envelope(fields)
        self._stream_id = envelope.stream_id
        archive = ConnectionArchive(services, context, self._latest, envelope.previous_response_id)
        idempotency = await begin_turn(services, context, http)
        options = Options(without(fields, "type", "generate", "stream_id") | {"stream": True})
        if envelope.generate:
            produce = (await prepare(services, context, http, idempotency, options, archive)).run
        else:
            produce = partial(_warm_up, context, options, archive)
        # No `response.failed` follows the error: a client would take it for the end of its next response.
        return EventStream(
            produce, Events.take, lambda error: named_event(_error_event(error)), keep_alive(http)
        )

    async def _receive(self) -> Message:
        if self._unread:
            return self._unread.pop()
        await self._left.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            return
        body = message["body"]
        for event in _DATA.findall(body) if self._status == status.HTTP_200_OK else [body]:
            await self.send_event(event)
        self._whole = not message.get("more_body")


async def _warm_up(context: RequestContext, options: Options, archive: Archive, sink: Sink[Events]) -> Events:
    """A response with no output, which only holds its input for the one that follows it."""
    context.choose_model(options.body.model)
    tools = Tools(options.body.tools, await read_conversation(context, options, archive))
    events = Events(wanted=True)
    response = Builder(context, options, tools, (), events.add).response
    events.add("response.created", {"response": response})
    response.update(status="completed", completed_at=int(time.time()))
    turn = TurnIds(archive.previous.note, end_user=options.end_user or archive.previous.end_user)
    response["store"] = await archive.save(response, turn)
    events.add("response.completed", {"response": response})
    return events


def _envelope(fields: JsonObject) -> _Envelope:
    if fields.get("type") != "response.create":
        message = 'The gateway takes only messages with "type": "response.create".'
        raise BadRequest(message, code="invalid_value", param="type")
    return checked(fields, _Envelope)


def _error_event(error: GatewayError) -> JsonObject:
    cause: JsonObject = {**error.body()["error"], "headers": error.headers}
    return {"type": "error", "status": error.status, "error": cause}


def _as_http(scope: Scope, method: str) -> Scope:
    headers = [header for header in scope["headers"] if header[0] not in _OF_ONE_REQUEST]
    scheme = "https" if scope.get("scheme") == "wss" else "http"
    return {**scope, "type": "http", "method": method, "scheme": scheme, "headers": headers}
