"""One HTTP request and its response, over plain ASGI and within the limits."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any, Literal, TypeVar

import msgspec
from starlette.types import Receive, Scope, Send

from gateway.api.stream import WRITE_NOW, EventStream, StreamWriter
from gateway.config.settings import LimitSettings
from gateway.core.errors import BadRequest, GatewayError, TooLarge
from gateway.core.json import JsonObject, TooDeep, count_objects, encode, parse_json
from gateway.core.records import RequestRecord
from gateway.core.tasks import being_cancelled
from gateway.core.units import KIB
from gateway.turn.request import Retry

T = TypeVar("T")
ErrorBody = Callable[[GatewayError], JsonObject]

_ON_THE_LOOP = 256 * KIB
_JSON = b"application/json"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_WATCH_AFTER = 0.05
"""Seconds before a task starts to watch for the client leaving. A quicker request saves its cost."""


def usual_body(error: GatewayError) -> JsonObject:
    return error.body()


class ClientLeft(Exception):
    """There is nobody to answer any more."""


class Http:
    __slots__ = (
        "_body",
        "_extra",
        "_handler",
        "_limits",
        "_receive",
        "_send",
        "_watch",
        "headers",
        "left",
        "record",
        "scope",
    )

    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        headers: Mapping[bytes, bytes],
        record: RequestRecord,
        limits: LimitSettings,
    ) -> None:
        self.scope = scope
        self.headers = headers
        self.record = record
        self.left = False
        self._receive = receive
        self._send = send
        self._limits = limits
        self._body: bytes | None = None
        self._watch: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._handler = asyncio.current_task()
        self._extra = identifying_headers(record)

    def add_headers(self, headers: Mapping[str, str]) -> None:
        self._extra += [(name.encode(), value.encode()) for name, value in headers.items()]

    async def body(self) -> bytes:
        """From here on, a client that leaves cancels the handler."""
        if self._body is None:
            length = self.headers.get(b"content-length", b"")
            self._body = await read_body(self._receive, length, self._limits)
            if not self._body and b"upgrade" in self.headers and length.strip(b"0"):
                message = "This server dropped the body, because of the header Upgrade. Send no such header."
                raise BadRequest(message, code="unsupported_upgrade")
            self._watch = asyncio.get_running_loop().call_later(_WATCH_AFTER, self._begin_watch)
        return self._body

    async def json(self) -> JsonObject:
        if len(body := await self.body()) > _ON_THE_LOOP:
            return await asyncio.to_thread(_parse, body, self._limits)
        return _parse(body, self._limits)

    async def retry(self) -> Retry:
        key = self.headers.get(b"idempotency-key", b"").decode("latin-1")
        count = self.headers.get(b"x-stainless-retry-count", b"0")
        return Retry(await self.body(), bool(key) or (count.isdigit() and bool(count.strip(b"0"))), key)

    def stop_watching(self) -> None:
        if self._watch:
            self._watch.cancel()
            self._watch = None  # Its traceback leads back here, and the body must not wait for the collector.

    async def respond(self, body: bytes, status: int = 200, content_type: bytes = _JSON) -> None:
        self.stop_watching()
        await self._start(status, [(b"content-type", content_type), (b"content-length", b"%d" % len(body))])
        await self._send({"type": "http.response.body", "body": body})

    async def refuse(self, error: GatewayError, error_body: ErrorBody = usual_body) -> None:
        self.record.error_type = error.code
        self.add_headers(error.headers)
        await self.respond(encode(error_body(error)), error.status)

    async def stream(self, stream: EventStream, as_error: Callable[[Exception], GatewayError]) -> None:
        write_now = (self.scope.get("extensions") or {}).get(WRITE_NOW)
        with closing(StreamWriter(stream, self, write_now, self._limits.client_stall)) as writer:
            try:
                last = stream.render(await stream.produce(writer.put))
            except Exception as cause:
                if not writer.begun:
                    raise
                if being_cancelled() and (self.left or writer.behind):  # A gateway that stops cannot wait.
                    raise ClientLeft from None
                error = as_error(cause)
                self.record.error_type = error.code
                last = stream.failure(error)
            self.stop_watching()
            await writer.finish(last)

    async def write(self, piece: bytes, *, more: bool) -> None:
        """A piece of a stream."""
        try:
            if not self.record.status:
                await self._start(200, _STREAM_HEADERS)
            await self._send({"type": "http.response.body", "body": piece, "more_body": more})
        except Exception:  # noqa: BLE001 - Servers differ in what they raise for a closed connection.
            self.leave()

    def leave(self) -> None:
        if self._handler and not self.left:
            self.left = True
            self._handler.cancel()

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self.record.status = status
        await self._send({"type": "http.response.start", "status": status, "headers": headers + self._extra})

    def _begin_watch(self) -> None:
        async def watch() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            self.leave()

        self._watch = asyncio.create_task(watch())


def identifying_headers(record: RequestRecord) -> list[tuple[bytes, bytes]]:
    trace = record.trace
    return [(b"x-request-id", b"req_" + trace.span_id.encode()), (b"x-trace-id", trace.trace_id.encode())]


async def read_body(receive: Receive, declared_length: bytes, limits: LimitSettings) -> bytes:
    if declared_length.isdigit():
        check_amount(int(declared_length), "size", limits)
    pieces, size, more = [], 0, True
    while more:
        try:
            async with asyncio.timeout(limits.client_stall):
                message = await receive()
        except TimeoutError:
            text = f"The request's body stopped arriving for {limits.client_stall:g} s (limits.client_stall)."
            raise BadRequest(text, code="request_timeout", status=408) from None
        if message["type"] == "http.disconnect":
            raise ClientLeft
        pieces.append(message.get("body", b""))
        size += len(pieces[-1])
        check_amount(size, "size", limits)
        more = message.get("more_body", False)
    return b"".join(pieces)


def checked(value: Any, shape: type[T]) -> T:
    """`value` as that type, or a 400 that says where it differs."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        param = place.rstrip("`") or None
        raise BadRequest(
            f"{param or 'The body'}: {problem[:200]}.", code="invalid_value", param=param
        ) from None


def check_length(messages: object, limits: LimitSettings) -> None:
    if isinstance(messages, list):
        check_amount(len(messages), "messages", limits)


def check_amount(
    amount: int, of: Literal["size", "values", "objects", "messages"], limits: LimitSettings
) -> None:
    if amount > (limit := getattr(limits, f"request_{of}")):
        message = (
            f"The request has more than {limit} {'bytes' if of == 'size' else of} (limits.request_{of})."
        )
        raise TooLarge(message, code="request_too_large")


def _parse(body: bytes, limits: LimitSettings) -> JsonObject:
    # Millions of tiny values take seconds and gigabytes to decode, so they are counted first.
    if len(body) > limits.request_values:
        check_amount(sum(map(body.count, b",[{")), "values", limits)
    try:
        value = parse_json(body, limits.request_depth)
    except TooDeep:
        message = f"The request is nested more than {limits.request_depth} deep (limits.request_depth)."
        raise BadRequest(message, code="request_too_deep") from None
    except ValueError as error:
        raise BadRequest(f"The body is not valid JSON in UTF-8: {error}.", code="invalid_json") from None
    if not isinstance(value, dict):
        raise BadRequest("The body must be a JSON object.", code="invalid_json")
    # Each part, call and tool is then worked on in Python, while other requests wait.
    if len(body) > limits.request_objects:
        check_amount(count_objects(value), "objects", limits)
    return value
