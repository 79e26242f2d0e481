"""The HTTP protocol of `gateway serve`: uvicorn's, with a few changes."""

from asyncio import Transport
from functools import partial
from typing import Any, cast
from weakref import proxy

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from gateway.api.routes import WEBSOCKET_PATH
from gateway.api.stream import WRITE_NOW


class HttpProtocol(HttpToolsProtocol):
    """Serves a request that offers another protocol, as Java's client does, in HTTP/1.1.

    The parser takes the body for the other protocol, so the request is read again without the offer.
    The one offer that is taken is that of a WebSocket, on the route that has one.
    """

    def connection_made(self, transport: Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._extensions: dict[str, Any] = {WRITE_NOW: partial(_write_now, transport, self.flow)}
        self._running: RequestResponseCycle | None = None

    def connection_lost(self, exc: Exception | None) -> None:
        """Uvicorn tells only the last request, and with pipelining another one is running."""
        self.cycle, self._running = self._running or self.cycle, None
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while data:
            try:
                data = self._parse(data)
            except httptools.HttpParserError:
                self.send_400_response("The request is not valid HTTP/1.1.")
                return

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            if self.scope["method"] != "HEAD":
                self.scope["extensions"] = self._extensions
                self.cycle.transport = cast(Transport, _HeadWithBody(self.cycle))

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def _parse(self, data: bytes) -> bytes:
        """Returns what must be parsed again."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            method, version = self.parser.get_method(), self.parser.get_http_version().encode()
            if method == b"CONNECT":
                self.send_400_response("The gateway is not a proxy.")
                return b""
            path = self.url.partition(b"?")[0]
            if (method, path, self._get_upgrade()) == (b"GET", WEBSOCKET_PATH.encode(), b"websocket"):
                self._open_websocket()
                return b""
            fields = b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
            self.parser = httptools.HttpRequestParser(self)
            rest = data[upgrade.args[0] :]
            return b"%b %b HTTP/%b\r\n%b\r\n%b" % (method, self.url, version, fields, rest)
        return b""

    def _open_websocket(self) -> None:
        from gateway.cli.websocket import GracefulWebSocket  # Many gateways never need its library.

        self.ws_protocol_class, self.scope["method"] = GracefulWebSocket, "GET"
        self.handle_websocket_upgrade()


def _write_now(transport: Transport, flow: FlowControl, piece: bytes) -> bool:
    """What uvicorn's `send` does with a piece of a stream, unless it would have to wait."""
    if flow.write_paused or transport.is_closing():
        return False
    transport.write(b"%x\r\n%b\r\n" % (len(piece), piece))
    return True


class _HeadWithBody:
    """Stands in for a response's transport until its head can go out with its first bytes, in one packet."""

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle: RequestResponseCycle = proxy(cycle)  # Or each would keep the other in memory.
        self._transport = cycle.transport
        self._head = b""

    def write(self, data: bytes) -> None:
        if not self._cycle.response_started:  # It is "100 Continue".
            self._transport.write(data)
        elif not self._head:
            self._head = data
        else:
            self._cycle.transport = self._transport
            self._transport.writelines((self._head, data))

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def close(self) -> None:
        self._transport.close()
