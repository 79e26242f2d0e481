"""Sources of HTTP requests: sending a call, what the reply means, and noticing that the service is down."""

import asyncio
import re
from collections.abc import Callable
from functools import partial

import httpx2
from opentelemetry.trace import TracerProvider

from gateway.config.settings import Settings
from gateway.config.sources import PLACEHOLDER, HttpToolSettings, SourceSettings
from gateway.core.errors import NoAnswer, ServiceFailed, SettingError, ToolError
from gateway.core.json import JsonObject, parse_json
from gateway.core.nearest import suggestion
from gateway.core.transport import NOT_SENT, SAFE_METHODS, describe, origin, read_body, send
from gateway.tools.base import Context, ToolResult, not_shown
from gateway.tools.http.endpoint import Endpoint, Place, Slot, other_routes
from gateway.tools.http.paging import next_page
from gateway.tools.http.service import Service
from gateway.tools.per_user import ContextWithToken, TokenRefused
from gateway.tools.python.scope import Scope
from gateway.tools.schema import BadSchema
from gateway.tools.source import Listener, Operation, Source
from gateway.tools.validator import Validator

_TEXT = re.compile(r"text/.*|.*[/+-](?:json|ndjson|xml|yaml|urlencoded|javascript)")
_JSON = re.compile(r".*[/+]json")
_ABOUT_CREDENTIALS = (401, 403, 407)
_PROBE_DEADLINE = 6.0
"""A little more than connecting may take."""


class HttpSource(Source):
    def __init__(self, source: SourceSettings, settings: Settings) -> None:
        super().__init__()
        self.service = Service(source)
        self._result_size = settings.limits.result_size
        self._unreached: set[str] = set()
        """The origins that have not been reached since the start, or since a call missed them."""
        self._missed = asyncio.Event()

    def operation(self, name: str, description: str, parameters: JsonObject, endpoint: Endpoint) -> Operation:
        self.origins.add(address := origin(endpoint.url))
        self._unreached.add(address)
        return Operation(
            name=name,
            description=description,
            parameters=parameters,
            read_only=endpoint.method in SAFE_METHODS,
            target=endpoint.target,
            run=partial(self._call, endpoint),
            refine=endpoint.refine,
            sent_as_text=endpoint.sent_as_text,
            reached=lambda: address not in self._unreached,
        )

    async def open(self, tracer_provider: Callable[[], TracerProvider]) -> None:
        await self.service.open(tracer_provider)

    async def watch(self, listener: Listener) -> None:
        while True:
            self._missed.clear()
            failures = await asyncio.gather(*map(self._probe, self._unreached))
            if failure := next(filter(None, failures), None):
                raise failure
            await listener.publish(self.operations or ())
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
        self._unreached.discard(address)
        return None

    async def _call(
        self, endpoint: Endpoint, arguments: JsonObject, context: Context, scope: Scope
    ) -> object:
        is_write = endpoint.method not in SAFE_METHODS
        headers = self.service.headers.for_call(context)
        if is_write:
            headers[b"idempotency-key"] = context.idempotency_key.encode()
        request = endpoint.request(arguments, headers)
        try:
            with self._calling():
                response = await send(self.service, request)
                body = await read_body(response, self._result_size)
        except NOT_SENT as error:
            self._unreached.add(origin(request.url))
            self._missed.set()
            raise _unreachable(origin(request.url), error) from None
        except httpx2.RequestError as error:
            raise NoAnswer(f"{origin(request.url)} gave no whole answer: {describe(error)}") from None
        if response.status_code == 401 and isinstance(context, ContextWithToken):
            raise TokenRefused
        value = _result(response, body, self._result_size, is_write=is_write)
        hint = "" if is_write else next_page(endpoint, arguments, response, value)
        return ToolResult(value, hint) if hint else value


class DeclaredSource(HttpSource):
    """Its tools are the requests that `gateway.yaml` declares."""

    def __init__(self, source: SourceSettings, settings: Settings) -> None:
        super().__init__(source, settings)
        self.operations = [
            self.operation(name, tool.description, tool.parameters, _declared(name, tool, source))
            for name, tool in (source.http or {}).items()
        ]


def _declared(name: str, tool: HttpToolSettings, source: SourceSettings) -> Endpoint:
    """What is not in the URL goes in the query, or as JSON in the body if the method has one."""
    try:
        names = Validator(tool.parameters).names
    except BadSchema as error:
        raise SettingError(str(error), "http", name, "parameters") from None
    if not names and any(
        part is True or (isinstance(part, dict) and part) for part in tool.parameters.values()
    ):
        message = "should name each parameter under `properties`, as in {properties: {isbn: {type: string}}}"
        raise SettingError(f"parameters {message}", "http", name, "parameters")
    in_url = PLACEHOLDER.findall(tool.url)
    for hole in in_url:
        if hole not in names:
            message = f"the URL has {{{hole}}}, which is not among the parameters{suggestion(hole, names)}"
            raise SettingError(message, "http", name, "url")
    has_body = tool.method in ("POST", "PUT", "PATCH")
    rest: Place = "field" if has_body else "query"
    in_path = PLACEHOLDER.findall(tool.url.partition("?")[0])
    several = set(in_path).intersection(source.multi_segment)
    slots = tuple(
        Slot(name, "path" if name in in_url else rest, multi_segment=name in several) for name in names
    )
    routes = (other.url for other in (source.http or {}).values() if other.method == tool.method)
    return Endpoint(
        tool.method,
        tool.url,
        slots,
        needs_body=any(slot.place == "field" for slot in slots),
        other_routes=other_routes(tool.url, slots, routes),
    )


def _unreachable(address: str, error: Exception) -> ServiceFailed:
    return ServiceFailed(f"{address} cannot be reached: {describe(error)}")


def _result(response: httpx2.Response, body: bytes, limit: int, *, is_write: bool) -> object:
    status = f"{response.status_code} {httpx2.codes.get_reason_phrase(response.status_code)}".strip()
    kind = response.headers.get("content-type", "text/plain").partition(";")[0].strip().lower()
    if response.is_client_error and response.status_code not in _ABOUT_CREDENTIALS:
        raise ToolError(f"The service answered {status}. {_text(response, kind, body, limit)}".strip())
    if is_write and response.status_code in (301, 302):
        raise NoAnswer(f"the service answered {status}, which does not say whether it acted")
    if not (response.is_success or (is_write and response.status_code == 303)):
        cure = "; only a few redirects, on the same host, are followed" if response.is_redirect else ""
        raise ServiceFailed(f"the service answered {status}{cure}")
    if not body or not response.is_success:
        return f"The service answered {status}."
    if len(body) > limit or not _JSON.fullmatch(kind):
        return _text(response, kind, body, limit)
    try:
        return parse_json(body)
    except ValueError:
        if is_write:  # It went through, and a failure would invite the model to try again.
            return f"The service answered {status}, with a body that is not valid JSON."
        raise ServiceFailed("the service's reply is not valid JSON") from None


def _text(response: httpx2.Response, kind: str, body: bytes, limit: int) -> str:
    if not _TEXT.fullmatch(kind):
        return not_shown(kind)
    text = body[:limit].decode(response.encoding or "utf-8", errors="replace")
    return f"{text}\n[Cut at {limit} bytes (limits.result_size).]" if len(body) > limit else text
