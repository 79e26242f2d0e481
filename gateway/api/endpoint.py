"""What every route does around its handler: authenticate, answer errors, and record."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from itertools import islice
from urllib.parse import quote

from starlette.types import Receive, Scope, Send

from gateway.api.http import ClientLeft, ErrorBody, Http, usual_body
from gateway.api.stream import EventStream
from gateway.config.values import Globs
from gateway.core.errors import (
    BadRequest,
    GatewayError,
    Stopping,
    StoreUnavailable,
    drop_tracebacks,
)
from gateway.core.json import JsonObject, encode
from gateway.core.user import Caller
from gateway.runtime.context import RequestContext
from gateway.turn.idempotency import Idempotency
from gateway.turn.request import TurnRequest, is_provider_tool
from gateway.turn.services import Services
from gateway.turn.turn import Turn

log = logging.getLogger(__name__)

Handler = Callable[[Services, RequestContext, Http], Awaitable[JsonObject | EventStream | None]]
"""Returns None if it has responded itself."""
OpenHandler = Callable[[Services, Http], Awaitable[None]]

CLIENT_LEFT = 499


class Endpoint:
    """A route that needs a credential. `authenticate` replaces the check of the Authorization header."""

    def __init__(
        self,
        services: Services,
        route: str,
        handlers: Mapping[str, Handler],
        authenticate: Callable[[Scope], Awaitable[Caller]] | None = None,
        error_body: ErrorBody = usual_body,
    ) -> None:
        self._services = services
        self._route = route
        self._handlers = handlers
        self._authenticate = authenticate
        self._error_body = error_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = begin(self._services, self._route, scope, receive, send)
        record = http.record
        try:
            try:
                await self._handle(http)
            except ClientLeft:
                raise
            except asyncio.CancelledError:
                if http.left or record.status or not self._services.stopping.is_set():
                    raise
                await http.refuse(Stopping(), self._error_body)
            except Exception as error:  # noqa: BLE001
                await http.refuse(self._as_error(error), self._error_body)
        except (ClientLeft, asyncio.CancelledError) as end:
            record.status, record.error_type = CLIENT_LEFT, "client_left"
            if isinstance(end, asyncio.CancelledError) and not (http.left and _uncancel()):
                raise
        finally:
            http.stop_watching()
            record.ended = time.time()
            self._services.telemetry.request(record)

    async def _handle(self, http: Http) -> None:
        snapshot = self._services.snapshots.current
        if self._authenticate:
            caller = await self._authenticate(http.scope)
        else:
            caller = await snapshot.auth.authenticate(_with_bearer(http.headers))
        if caller.roles_as_of is not None:
            self._services.seen_roles.note(caller)
        context = RequestContext(caller, snapshot, http.record)
        context.request, http.record.user = http.scope, caller.user
        handler = self._handlers.get(http.record.method)
        if handler is None:
            allowed = ", ".join(self._handlers)
            message = f"{self._route} takes {allowed}."
            raise BadRequest(message, code="method_not_allowed", status=405, headers={"allow": allowed})
        try:
            answer = await handler(self._services, context, http)
            if isinstance(answer, EventStream):
                await http.stream(answer, self._as_error)
            elif answer is not None:
                await http.respond(encode(answer))
        finally:
            self._services.executor.release(context)

    def _as_error(self, error: Exception) -> GatewayError:
        if isinstance(error, StoreUnavailable):
            self._services.telemetry.count("store_error")
        if isinstance(error, GatewayError):
            drop_tracebacks(error)
            return error
        log.error("A request to %s failed.", self._route, exc_info=error)
        headers = {"x-should-retry": "false"}
        return GatewayError("The gateway failed. Its log says why.", code="internal_error", headers=headers)


class OpenEndpoint:
    """A route for probes and scrapers. It needs no credential, and leaves no span."""

    def __init__(self, services: Services, handler: OpenHandler) -> None:
        self._services = services
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._handler(self._services, begin(self._services, "", scope, receive, send))


async def begin_turn(services: Services, context: RequestContext, http: Http) -> Idempotency:
    """What every route that runs a turn does first."""
    idempotency = Idempotency(services, context, await http.retry())
    http.add_headers(await services.quota.admit(context))
    return idempotency


def make_turn(
    services: Services, context: RequestContext, http: Http, request: TurnRequest, idempotency: Idempotency
) -> Turn:
    """Without the provider's tools that are only offered and not allowed. One that is demanded is refused."""
    tools, choice = request.fields.get("tools") or (), request.fields.get("tool_choice")
    if hosted := list(filter(is_provider_tool, tools)):
        allowed = Globs(context.choose_model(request.model).provider_tools)
        barred = [tool for tool in hosted if str(tool["type"]) not in allowed]
        if barred and not _demands(choice, barred, only=len(barred) == len(tools)):
            kinds = dict.fromkeys(str(tool["type"]) for tool in barred)
            request.fields["tools"] = [tool for tool in tools if str(tool.get("type")) not in kinds]
            listed = (quote(kind[:64], safe="") for kind in islice(kinds, 16))
            http.add_headers({"x-gateway-tools-left-out": ", ".join(listed)})
    return Turn(services, context, request, idempotency)


def _demands(choice: object, tools: list[JsonObject], *, only: bool) -> bool:
    match choice:
        case {"type": "function", "function": {"name": name}}:
            return any(tool.get("name") == name for tool in tools)
        case {"type": kind}:
            return any(tool["type"] == kind for tool in tools)
    return only and choice == "required"


def begin(services: Services, route: str, scope: Scope, receive: Receive, send: Send) -> Http:
    headers = dict(scope["headers"])
    record = services.telemetry.begin(scope, route)
    return Http(scope, receive, send, headers, record, services.snapshots.current.settings.limits)


def _with_bearer(headers: Mapping[bytes, bytes]) -> Mapping[bytes, bytes]:
    """Anthropic's clients send their key in a header of its own."""
    key = headers.get(b"x-api-key")
    return {b"authorization": b"Bearer " + key, **headers} if key else headers


def _uncancel() -> bool:
    """Take back the cancellation that the client's leaving caused. False if another one stands."""
    task = asyncio.current_task()
    return task is not None and task.uncancel() == 0
