"""The process's connections to backends. They outlive a reload of the config."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass

from aiohttp import (
    BytesPayload,
    ClientConnectorError,
    ClientOSError,
    ClientResponse,
    ClientSession,
    ClientTimeout,
    DummyCookieJar,
    ServerDisconnectedError,
    TCPConnector,
)
from yarl import URL

from gateway.core.units import KIB, MIB

_BUFFER = 64 * KIB
_SLICE = MIB
_LINGER = 1.0


@dataclass(frozen=True, slots=True)
class Route:
    """What every request to one URL shares, worked out once."""

    url: URL
    timeout: ClientTimeout
    proxy: URL | None


class Connections:
    def __init__(self) -> None:
        self._sessions: dict[bool, ClientSession] = {}
        self._lingering: dict[ClientResponse, asyncio.TimerHandle] = {}
        self.on_close: set[Callable[[], Awaitable[None]]] = set()
        """Closes the pools that a library keeps for itself."""

    async def post(self, route: Route, headers: Mapping[str, str], body: bytes) -> ClientResponse:
        try:
            return await self._post(route, headers, body, pooled=True)
        except (ServerDisconnectedError, ClientOSError) as error:
            if isinstance(error, ClientConnectorError):
                raise
        # The backend may have closed a pooled connection just as we took it, and the others with it.
        return await self._post(route, headers, body, pooled=False)

    def linger(self, response: ClientResponse) -> None:
        """Gives a stream that has said `[DONE]` a moment to end, which returns its connection to the pool."""
        if not response.closed:
            self._lingering[response] = asyncio.get_running_loop().call_later(_LINGER, self._end, response)
            response.content.on_eof(lambda: self._end(response))

    async def close(self) -> None:
        for response in list(self._lingering):
            self._end(response)
        while self._sessions:
            await self._sessions.popitem()[1].close()
        while self.on_close:
            await self.on_close.pop()()

    def _end(self, response: ClientResponse) -> None:
        if timer := self._lingering.pop(response, None):
            timer.cancel()
            response.close()

    async def _post(
        self, route: Route, headers: Mapping[str, str], body: bytes, pooled: bool
    ) -> ClientResponse:
        large, huge = len(body) > _BUFFER, len(body) > _SLICE
        sending = (self._sessions.get(pooled) or self._open(pooled)).post(
            route.url,
            data=_slices(body) if huge else BytesPayload(body),
            headers={**headers, "content-length": str(len(body))} if huge else headers,
            timeout=route.timeout,
            proxy=route.proxy,
            allow_redirects=False,
        )
        if not large:
            return await sending
        # aiohttp times a silence only once the body is out, and a backend that has hung takes no large one.
        async with asyncio.timeout(route.timeout.sock_read):
            return await sending

    def _open(self, pooled: bool) -> ClientSession:
        connector = TCPConnector(limit=0, force_close=not pooled)
        session = ClientSession(connector=connector, cookie_jar=DummyCookieJar(), read_bufsize=_BUFFER)
        self._sessions[pooled] = session
        return session


async def _slices(body: bytes) -> AsyncIterator[memoryview]:
    """So that a huge body is neither copied again nor written in one go."""
    for start in range(0, len(body), _SLICE):
        yield memoryview(body)[start : start + _SLICE]
