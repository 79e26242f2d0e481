"""What the two kinds of HTTP source share: sending a call, and noticing that the service is down."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

import httpx2
from opentelemetry.trace import TracerProvider

from gateway.config.settings import Settings
from gateway.config.sources import SourceSettings
from gateway.core.errors import NoAnswer, ServiceFailed
from gateway.core.json import JsonObject
from gateway.tools.base import Context
from gateway.tools.http.body import read_body
from gateway.tools.http.endpoint import SAFE_METHODS, Endpoint
from gateway.tools.http.reply import result_of
from gateway.tools.http.service import NOT_SENT, Service, describe, origin
from gateway.tools.python.scope import Scope
from gateway.tools.source import Operation, Publish

_USUAL = {b"accept": b"application/json, */*;q=0.8", b"user-agent": b"tool-gateway"}
_MOST_REDIRECTS = 5
_PROBE_DEADLINE = 6.0
"""A little more than connecting may take."""


class HttpSource:
    def __init__(self, source: SourceSettings, settings: Settings) -> None:
        self.operations: Sequence[Operation] | None = None
        self.service = Service(source)
        self._result_size = settings.limits.result_size
        self._doubted: set[str] = set()
        """The origins that have not been reached since the start, or since a call missed them."""
        self._missed = asyncio.Event()

    def operation(self, name: str, description: str, parameters: JsonObject, endpoint: Endpoint) -> Operation:
        self._doubted.add(address := origin(httpx2.URL(endpoint.url)))
        return Operation(
            name=name,
            description=description,
            parameters=parameters,
            read_only=endpoint.method in SAFE_METHODS,
            target=endpoint,
            run=partial(self._call, endpoint),
            refine=endpoint.refine,
            reached=lambda: address not in self._doubted,
        )

    async def open(self, tracer_provider: Callable[[], TracerProvider]) -> None:
        await self.service.open(tracer_provider)

    async def watch(self, publish: Publish) -> None:
        while True:
            self._missed.clear()
            for failure in filter(None, await asyncio.gather(*map(self._probe, tuple(self._doubted)))):
                raise failure
            await publish(self.operations or ())
            await self._missed.wait()

    async def close(self) -> None:
        await self.service.aclose()

    async def _probe(self, address: str) -> ServiceFailed | None:
        """A sound service may make anything of this request, so only a failure to connect counts."""
        try:
            async with asyncio.timeout(_PROBE_DEADLINE):
                response = await self.service.handle_async_request(httpx2.Request("HEAD", address))
                await response.aclose()
        except NOT_SENT as error:
            return _unreachable(address, error)
        except (httpx2.RequestError, TimeoutError):
            pass
        self._doubted.discard(address)
        return None

    async def _call(
        self, endpoint: Endpoint, arguments: JsonObject, context: Context, scope: Scope
    ) -> object:
        is_write = endpoint.method not in SAFE_METHODS
        headers = _USUAL | self.service.headers.of(context.user)
        if is_write:
            headers[b"idempotency-key"] = context.idempotency_key.encode()
        request = endpoint.request(arguments, headers)
        try:
            response = await send(self.service, request)
            body = await read_body(response, self._result_size)
        except NOT_SENT as error:
            self._doubted.add(origin(request.url))
            self._missed.set()
            raise _unreachable(origin(request.url), error) from None
        except httpx2.RequestError as error:
            raise NoAnswer(f"{origin(request.url)} gave no whole answer: {describe(error)}") from None
        return result_of(response, body, self._result_size, is_write=is_write)


def _unreachable(address: str, error: Exception) -> ServiceFailed:
    return ServiceFailed(f"{address} cannot be reached: {describe(error)}")


async def send(transport: httpx2.AsyncBaseTransport, request: httpx2.Request) -> httpx2.Response:
    """Follows redirects on the same host. For a write, only those that say that nothing was done yet."""
    followed = (301, 302, 303, 307, 308) if request.method in SAFE_METHODS else (307, 308)
    for _ in range(_MOST_REDIRECTS):
        response = await transport.handle_async_request(request)
        if response.status_code not in followed or (url := _location(request, response)) is None:
            return response
        await response.aclose()
        request = httpx2.Request(request.method, url, headers=request.headers, stream=request.stream)
    return await transport.handle_async_request(request)


def _location(request: httpx2.Request, response: httpx2.Response) -> httpx2.URL | None:
    try:
        url = request.url.join(response.headers["location"])
    except (KeyError, ValueError, httpx2.InvalidURL):
        return None
    return url if origin(url) == origin(request.url) else None
