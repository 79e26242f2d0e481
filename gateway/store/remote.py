"""What the stores on a server have in common."""

import time
from typing import Protocol

from gateway.core.clock import Clock
from gateway.store.waiters import Waiters


class ServerClock:
    """The time on the server's clock, which all replicas share."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._epoch = time.time() - time.monotonic()

    def now(self) -> float:
        return self._epoch + time.monotonic() + self._clock.offset

    def set(self, reading: float, asked: float) -> None:
        """Take the time that the server has just told, having been asked at that `time.monotonic()`."""
        # A slow reply bounds the server's time only loosely, so the clock moves no more than it must.
        self._epoch = min(max(self._epoch, reading - time.monotonic()), reading - asked)


class Server(Protocol):
    clock: ServerClock

    async def close(self) -> None: ...

    async def ping(self) -> None: ...


class RemoteStore:
    _server: Server
    _waiters: Waiters

    async def close(self) -> None:
        await self._waiters.close()
        await self._server.close()

    async def ping(self) -> None:
        await self._server.ping()

    def now(self) -> float:
        return self._server.clock.now()
