"""Server-sent events on their way to one client, who may be slow."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from gateway.core.errors import GatewayError
from gateway.core.json import JsonObject, encode
from gateway.core.sink import Backlog, Sink
from gateway.core.units import KIB

LONGEST_SILENCE = 10.0
"""Seconds after which a stream shows that it is alive. Proxies close a connection that seems idle."""

COMMENT = b": waiting\n\n"

WRITE_NOW = "gateway.write_now"
"""An ASGI extension of `gateway serve`: it adds bytes to a chunked body that has begun, or returns False."""

_MOST_UNSENT = 64 * KIB


@dataclass(frozen=True, slots=True)
class EventStream:
    """The status goes out with the first bytes, so an error before them keeps its own."""

    produce: Callable[[Sink[Any]], Awaitable[Any]]
    """Gives its events to the sink, except for the last one, which it returns."""
    render: Callable[[Any], bytes]
    failure: Callable[[GatewayError], bytes]
    """The last piece of a stream that breaks."""
    keep_alive: bytes = COMMENT


class Client(Protocol):
    async def write(self, piece: bytes, *, more: bool) -> None: ...

    def leave(self) -> None:
        """Gives the client up, and cancels the request."""


class StreamWriter:
    """Writes a piece at once where the server allows it. The others wait, in order, for a task."""

    def __init__(
        self, stream: EventStream, client: Client, write_now: Callable[[bytes], bool] | None, stall: float
    ) -> None:
        self.begun = False
        self._render = stream.render
        self._keep_alive = stream.keep_alive
        self._client = client
        self._write_now = write_now
        self._stall = stall
        self._unsent = bytearray()
        """With what is being sent, so that nothing overtakes it."""
        self._ended = False
        self._moved = time.monotonic()
        self._added = asyncio.Event()
        self._caught_up = asyncio.Event()
        self._sending = asyncio.create_task(self._send_all())
        self._watch()

    @property
    def behind(self) -> bool:
        return bool(self._unsent)

    def put(self, event: object) -> Backlog:
        if not (piece := self._render(event)):
            return None
        if self._write_now and self.begun and not self._unsent and self._write_now(piece):
            self._moved = time.monotonic()
            return None
        self._queue(piece)
        return self._caught_up if len(self._unsent) > _MOST_UNSENT else None

    async def finish(self, last: bytes) -> None:
        self._ended = True
        self._queue(last)
        await self._sending

    def close(self) -> None:
        self._timer.cancel()
        self._sending.cancel()
        del self._sending  # Its traceback leads back here.

    def _queue(self, piece: bytes) -> None:
        if not self._unsent:
            self._moved = time.monotonic()
        self.begun = True
        self._unsent += piece
        self._caught_up.clear()
        self._added.set()

    async def _send_all(self) -> None:
        more = True
        while more:
            await self._added.wait()
            self._added.clear()
            pieces, more = bytes(self._unsent), not self._ended
            await self._client.write(pieces, more=more)
            del self._unsent[: len(pieces)]
            self._moved = time.monotonic()
            if not self._unsent:
                self._caught_up.set()

    def _watch(self) -> None:
        """Fills each long silence, and leaves a client that stops reading. So no piece needs a timer."""
        waiting = self._unsent or self._ended
        left = self._moved + (self._stall if waiting else LONGEST_SILENCE) - time.monotonic()
        if left <= 0 and waiting:
            self._client.leave()
            return
        if left <= 0:
            self._queue(self._keep_alive)
        delay = min(left, self._stall, LONGEST_SILENCE)
        self._timer = asyncio.get_running_loop().call_later(delay, self._watch)


def named_event(fields: JsonObject) -> bytes:
    """A server-sent event that is named for its `type`."""
    return b"event: %b\ndata: %b\n\n" % (fields["type"].encode(), encode(fields))
