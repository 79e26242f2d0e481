"""One HTTP/1.1 connection to a backend, and the response that it is reading.

A general client takes a fifth of a small request, for cookies, redirects, hooks and a timer for each chunk.
A round needs none of those, so llhttp's parser is used directly.
"""

import asyncio
import math
import ssl
import time
import zlib
from collections.abc import Callable
from typing import cast

import httptools

from gateway.backends.failure import Failure, cut_off, silent, too_large, unreachable, unreadable
from gateway.core.units import KIB, MIB

_MOST_UNREAD = 256 * KIB
"""Past this, the backend waits for our reader. It is also the most that a response's headers may take."""
_SLICE = MIB
_IDLE = 15.0
_LINGER = 1.0

Pool = dict["Connection", None]
"""The idle connections to one origin, the most recently used last."""


class Response:
    """Its connection fills it, and lets go of it when it has ended or failed."""

    __slots__ = (
        "_raised",
        "_reader",
        "_size",
        "_unpack",
        "connection",
        "failure",
        "headers",
        "limit",
        "pieces",
        "silence",
        "status",
        "unread",
    )

    def __init__(self, connection: "Connection", silence: float, limit: int) -> None:
        self.connection: Connection | None = connection
        self.silence = silence
        self.limit = limit
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.pieces: list[bytes] = []
        self.unread = 0
        self.failure: Failure | None = None
        self._reader: Callable[[bytes], bool] | None = None
        self._raised: Exception | None = None
        self._size = 0
        self._unpack: zlib._Decompress | None = None

    async def pass_to(self, reader: Callable[[bytes], bool]) -> None:
        """Gives the reader the body as it arrives, until it ends or the reader returns False.

        Raises `Failure`, or what the reader raised.
        """
        self._reader = reader
        try:
            while (wanted := self.pass_on()) and self.connection:
                await self.connection.progress(self.silence)
            if error := self.failure if wanted else self._raised:
                raise error
        finally:
            self._reader = self._raised = error = None  # Each leads back here.

    def pass_on(self) -> bool:
        """Whether a reader waits for more. The connection calls this itself, so a chunk wakes no task."""
        try:
            if self._reader and self.pieces and (received := self._take()) and not self._reader(received):
                self._reader = None
        except Exception as error:  # noqa: BLE001 - `pass_to` raises it.
            self._reader, self._raised = None, error
        return self._reader is not None

    async def read_all(self) -> bytes:
        try:
            pieces = [self._take()]
            while self.connection:
                await self.connection.progress(self.silence)
                pieces.append(self._take())
        finally:
            self.close()
        if self.failure:
            raise self.failure
        return b"".join(pieces)

    def close(self) -> None:
        """Unless the response has ended, this drops its connection, by which the backend knows to stop."""
        if self.connection:
            self.connection.drop()

    def linger(self) -> None:
        """Gives a stream that has said its last word a moment to end, so that its connection can be kept."""
        if self.connection:
            self.connection.abandon()

    def _take(self) -> bytes:
        received = b"".join(self.pieces)
        self.pieces.clear()
        if self.unread > _MOST_UNREAD and self.connection:
            self.connection.transport.resume_reading()
        self.unread = 0
        if b"content-encoding" in self.headers:
            received = self._unpacked(received)
        self._size += len(received)
        if self._size > self.limit:
            raise too_large(self.limit)
        return received

    def _unpacked(self, received: bytes) -> bytes:
        """Some proxies compress what they were asked not to."""
        if self.headers[b"content-encoding"].strip().lower() not in (b"gzip", b"deflate"):
            return received
        self._unpack = self._unpack or zlib.decompressobj(zlib.MAX_WBITS | 32)
        try:
            return self._unpack.decompress(received, self.limit - self._size + 1)
        except zlib.error:
            raise unreadable("its compression is broken") from None


class Connection(asyncio.Protocol):
    """It carries one request at a time, and joins its pool whenever a response has ended cleanly."""

    transport: asyncio.Transport

    def __init__(self, open_ones: set["Connection"]) -> None:
        self.pool: Pool | None = None
        """Given once the connection leads all the way to its origin."""
        self._open_ones = open_ones
        self._loop = asyncio.get_running_loop()
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._response: Response | None = None
        self._reusable = False
        self._abandoned = False
        self._sending = False
        self._writable = True
        self._waiter: asyncio.Future[None] | None = None
        self._deadline = self._timer_due = math.inf
        self._timer: asyncio.TimerHandle | None = None

    async def request(self, head: bytes, body: bytes, silence: float, limit: int) -> Response:
        """Returns once the response has a status, or has failed without one."""
        response = self._response = Response(self, silence, limit)
        self._abandoned = False
        try:
            if self.transport.is_closing():
                self.connection_lost(None)
            elif len(body) > _SLICE:
                await self._send_in_slices(head, body, response)
            else:
                self.transport.writelines((head, body))
            while response.connection and not response.status:
                await self.progress(silence)
        except BaseException:
            response.close()
            raise
        return response

    async def open_tunnel(self, head: bytes, seconds: float, trust: ssl.SSLContext, host: str) -> None:
        """Asks the proxy at the other end to pass the connection on, and secures it. Raises `Failure`."""
        response = await self.request(head, b"", seconds, 0)
        if not 200 <= response.status < 300 or self.transport.is_closing():
            raise unreachable(f"could not be reached: the proxy answered {response.status or 'nothing'}")
        self._response, self._parser = None, httptools.HttpResponseParser(self)
        secured = await self._loop.start_tls(self.transport, self, trust, server_hostname=host)
        self.transport = cast(asyncio.Transport, secured)

    def progress(self, seconds: float) -> asyncio.Future[None]:
        """Is done when anything happens. If nothing does in that time, the response fails."""
        self._expire_in(seconds)
        self._waiter = self._loop.create_future()
        return self._waiter

    def abandon(self) -> None:
        """Nobody reads the rest of the response."""
        self._abandoned = True
        self._expire_in(_LINGER)

    def drop(self, failure: Failure | None = None) -> None:
        self._end(failure)
        if self.pool:
            self.pool.pop(self, None)
        self._open_ones.discard(self)
        self._parser = None  # It leads back here.
        if self._timer:
            self._timer.cancel()
        self.transport.abort()

    async def _send_in_slices(self, head: bytes, body: bytes, response: Response) -> None:
        """So that a huge body is neither copied again nor encrypted in one go. A refusal ends it early."""
        self._sending = True
        self.transport.write(head)
        for start in range(0, len(body), _SLICE):
            await asyncio.sleep(0)
            while response.connection and not (self._writable or response.status):
                await self.progress(response.silence)
            if response.status or not response.connection:
                return
            self.transport.write(memoryview(body)[start : start + _SLICE])
        self._sending = False

    def _end(self, failure: Failure | None) -> None:
        if response := self._response:
            response.failure, response.connection, self._response = failure, None, None
        self._wake()

    def _rest(self) -> None:
        if self.pool is None:
            return
        transport = self.transport
        if (
            self._reusable
            and transport.is_reading()
            and not (self._sending or transport.get_write_buffer_size())
        ):
            self.pool[self] = None
            self._expire_in(_IDLE)
        else:
            self.drop()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _expire_in(self, seconds: float) -> None:
        """A later deadline leaves the timer as it is, so a stream needs none for each chunk."""
        self._deadline = time.monotonic() + seconds
        if self._deadline < self._timer_due:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_due = self._loop.call_later(seconds, self._expire), self._deadline

    def _expire(self) -> None:
        self._timer_due = math.inf
        if (left := self._deadline - time.monotonic()) > 0:
            self._expire_in(left)
        elif self._response is None or self._abandoned:
            self.drop()
        elif self._waiter and not self._waiter.done():  # Otherwise it is our reader who is slow.
            self.drop(silent(self._response.silence))

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._open_ones.add(self)

    def data_received(self, data: bytes) -> None:
        response = self._response
        if response is None or self._parser is None:
            return self.drop()
        response.unread += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self.drop(cut_off() if response.status else unreachable("did not answer in HTTP"))
        if response.connection is None:
            return self._rest()
        if response.unread > _MOST_UNREAD:
            if not response.status:
                return self.drop(unreadable("its headers are too long"))
            self.transport.pause_reading()
        return self._expire_in(response.silence) if response.pass_on() else self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        response = self._response
        if response is None or not response.status:
            self.drop(unreachable("closed the connection without an answer"))
        elif error or b"content-length" in response.headers or b"transfer-encoding" in response.headers:
            self.drop(cut_off())
        else:  # With neither header, this is how a body ends.
            self.drop()

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        self._wake()

    # What the parser calls.

    def on_message_begin(self) -> None:
        if self._response is None:
            raise ValueError("a second response")
        self._response.headers.clear()

    def on_header(self, name: bytes, value: bytes) -> None:
        assert self._response
        self._response.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        assert self._response
        assert self._parser
        if (status := self._parser.get_status_code()) >= 200:  # A lower one is only a sign of life.
            self._response.status, self._reusable = status, self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        assert self._response
        self._response.pieces.append(body)

    def on_message_complete(self) -> None:
        if self._response and self._response.status:
            self._end(None)
