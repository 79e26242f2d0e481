"""The process's connections to backends: direct or through a proxy, and kept for the next round."""

import asyncio
import re
import socket
import ssl
from base64 import b64encode
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence

from aiohappyeyeballs import AddrInfoType, start_connection
from cachetools import TTLCache
from yarl import URL

from gateway.backends.connection import Connection, Pool, Response
from gateway.backends.failure import Failure, cut_off, unreachable
from gateway.config.models import ModelSettings
from gateway.core.errors import SettingError
from gateway.core.proxy import proxy_for

_LOOKUP_LASTS = 10.0
_NEXT_ADDRESS_AFTER = 0.25
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class Route:
    """What every request to one URL shares, worked out once."""

    def __init__(
        self, url: URL, proxy: URL | None, headers: Mapping[str, str], place: ModelSettings, silence: float
    ) -> None:
        self.url = url
        self.proxy = proxy
        self.origin = f"{url.origin()} {self.proxy}"
        self.connect_timeout = place.connect_timeout
        self.limit = place.reply_size
        self.silence = silence
        usual = {
            "content-type": "application/json",
            "host": url.host_port_subcomponent or "",
            "accept": "*/*",
            "user-agent": "tool-gateway",
        }
        # A compressed stream arrives late.
        headers, target = {**usual, **headers, "accept-encoding": "identity"}, url.raw_path_qs
        if self.proxy and url.scheme == "http":
            headers, target = headers | _credentials(self.proxy), str(url)
        self.head = f"POST {target} HTTP/1.1\r\n".encode() + _lines(headers)


class Connections:
    """They outlive a reload of the config."""

    def __init__(self) -> None:
        self._pools: defaultdict[str, Pool] = defaultdict(dict)
        self._open: set[Connection] = set()
        self._lookups: TTLCache[object, asyncio.Future[Sequence[AddrInfoType]]] = TTLCache(
            1024, _LOOKUP_LASTS
        )
        self._trust: asyncio.Future[ssl.SSLContext] | None = None
        self.on_close: set[Callable[[], Awaitable[None]]] = set()
        """Closes the pools that a library keeps for itself."""

    async def post(self, route: Route, headers: Mapping[str, str], body: bytes) -> Response:
        """`headers` are those that the route lacks. Raises `Failure`."""
        head = b"%b%bcontent-length: %d\r\n\r\n" % (route.head, _lines(headers), len(body))
        response = None
        if pool := self._pools[route.origin]:
            response = await pool.popitem()[0].request(head, body, route.silence, route.limit)
        if response is None or _was_stale(response):
            connection = await self._connect(route)
            response = await connection.request(head, body, route.silence, route.limit)
        if response.failure and not response.status:
            raise response.failure
        return response

    async def close(self) -> None:
        while self._open:
            self._open.pop().drop(cut_off())
        await asyncio.sleep(0)  # In which the loop closes their sockets.
        while self.on_close:
            await self.on_close.pop()()

    async def _connect(self, route: Route) -> Connection:
        try:
            async with asyncio.timeout(route.connect_timeout):
                connection = await self._dial(route.proxy or route.url)
                if route.proxy and route.url.scheme == "https":
                    await self._tunnel(connection, route, route.proxy)
        except ssl.SSLError:
            raise Failure("failed the TLS handshake; check its certificate", "backend_unreachable") from None
        except socket.gaierror:
            raise unreachable("could not be reached: its name did not resolve") from None
        except TimeoutError:
            raise unreachable("could not be reached within connect_timeout") from None
        except OSError:
            raise unreachable() from None
        connection.pool = self._pools[route.origin]
        return connection

    async def _dial(self, url: URL) -> Connection:
        loop = asyncio.get_running_loop()
        trust = await self._trusted() if url.scheme == "https" else None
        connected = await start_connection(
            await self._addresses(url), happy_eyeballs_delay=_NEXT_ADDRESS_AFTER
        )
        _, connection = await loop.create_connection(
            lambda: Connection(self._open),
            sock=connected,
            ssl=trust,
            server_hostname=_server_name(url) if trust else None,
        )
        return connection

    async def _tunnel(self, connection: Connection, route: Route, proxy: URL) -> None:
        target = f"{route.url.host_subcomponent}:{route.url.port}"
        head = f"CONNECT {target} HTTP/1.1\r\n".encode() + _lines({"host": target} | _credentials(proxy))
        try:
            trust, name = await self._trusted(), _server_name(route.url)
            await connection.open_tunnel(head + b"\r\n", route.connect_timeout, trust, name)
        except BaseException:
            connection.drop()
            raise

    async def _addresses(self, url: URL) -> Sequence[AddrInfoType]:
        """A burst of new connections shares one lookup, since the system makes only a few at a time."""
        place = url.raw_host, url.port
        lookup = self._lookups.get(place)
        if lookup is None or (lookup.done() and (lookup.cancelled() or lookup.exception())):
            looking = asyncio.get_running_loop().getaddrinfo(*place, type=socket.SOCK_STREAM)
            lookup = self._lookups[place] = asyncio.ensure_future(looking)
        return await asyncio.shield(lookup)

    async def _trusted(self) -> ssl.SSLContext:
        """Reading the certificates takes a while, and many gateways never need them."""
        loop = asyncio.get_running_loop()
        self._trust = self._trust or loop.run_in_executor(None, ssl.create_default_context)
        return await asyncio.shield(self._trust)


def _was_stale(response: Response) -> bool:
    """A backend may close an idle connection just as we take it."""
    failure = response.failure
    return failure is not None and failure.passing and not (response.status or response.unread)


def proxy_of(url: URL) -> URL | None:
    """Raises `SettingError` if the environment names one that cannot be used."""
    try:
        proxy = URL(proxy_for(url.scheme, url.authority) or "")
        if not proxy or (proxy.scheme in ("http", "https") and proxy.host):
            return proxy or None
    except ValueError:  # Its text may quote a password.
        pass
    raise SettingError(f"is behind {url.scheme.upper()}_PROXY, which should be an http:// or https:// URL")


def _credentials(proxy: URL) -> dict[str, str]:
    if proxy.user is None:
        return {}
    pair = f"{proxy.user}:{proxy.password or ''}".encode()
    return {"proxy-authorization": f"Basic {b64encode(pair).decode()}"}


def _server_name(url: URL) -> str:
    return (url.raw_host or "").rstrip(".")


def _lines(headers: Mapping[str, str]) -> bytes:
    lines = ""
    for name, value in headers.items():
        if _CONTROL.search(value):
            raise ValueError(f"the header {name} holds a control character")
        lines += f"{name}: {value}\r\n"
    return lines.encode()
