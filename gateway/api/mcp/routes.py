"""Who may reach `/mcp`, and how a client learns where to sign in. Nothing here loads the SDK."""

import asyncio
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from starlette.routing import BaseRoute, Route
from starlette.types import Scope

from gateway.api.endpoint import Endpoint, OpenEndpoint
from gateway.api.http import Http
from gateway.api.stream import EventStream
from gateway.config.auth import is_private
from gateway.config.settings import Settings
from gateway.core.errors import Forbidden, GatewayError, NotFound, Unauthorized
from gateway.core.json import JsonObject, encode
from gateway.core.user import Caller
from gateway.runtime.context import RequestContext, base_url
from gateway.turn.services import Services

MCP_PATH = "/mcp"
_METADATA = "/.well-known/oauth-protected-resource"

_PARSE_ERROR, _INVALID_REQUEST, _INTERNAL_ERROR = -32700, -32600, -32603


def mcp_routes(services: Services) -> list[BaseRoute]:
    mcp = _Mcp(services)
    metadata = OpenEndpoint(services, _describe_resource)
    return [
        Route(
            MCP_PATH,
            Endpoint(services, MCP_PATH, {"POST": mcp.post}, mcp.authenticate, error_body=error_body),
        ),
        Route(_METADATA + MCP_PATH, metadata),
        Route(_METADATA, metadata),
    ]


def error_body(error: GatewayError, request_id: str | int | None = None) -> JsonObject:
    """As a JSON-RPC error."""
    ours = error.status >= 500
    code = _PARSE_ERROR if error.code == "invalid_json" else _INTERNAL_ERROR if ours else _INVALID_REQUEST
    return {
        "jsonrpc": "2.0",
        "id": request_id,
        "error": {"code": code, "message": error.message, "data": {"code": error.code}},
    }


class _Mcp:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._post: Callable[[RequestContext, Http], Awaitable[EventStream | None]] | None = None

    async def authenticate(self, scope: Scope) -> Caller:
        snapshot, headers = self._services.snapshots.current, dict(scope["headers"])
        if b"origin" in headers:
            _check_origin(headers[b"origin"].decode("latin-1"), snapshot.settings, scope)
        try:
            return await snapshot.auth.authenticate(headers)
        except Unauthorized as error:
            error.headers["www-authenticate"] = _challenge(snapshot.settings, scope)
            raise

    async def post(self, services: Services, context: RequestContext, http: Http) -> EventStream | None:
        if self._post is None:
            self._post = await asyncio.to_thread(self._load)
        return await self._post(context, http)

    def _load(self) -> Callable[[RequestContext, Http], Awaitable[EventStream | None]]:
        """The SDK takes a second to import, and many gateways never need it."""
        from gateway.api.mcp.transport import Transport

        return Transport(self._services).post


def _check_origin(origin: str, settings: Settings, scope: Scope) -> None:
    """A page whose name was made to point at the gateway sends that name as its Host too."""
    own = urlsplit(base_url(settings, scope))
    known = [*settings.cors_origins]
    if settings.public_url or is_private(f"http://{own.netloc}"):
        known.append(f"{own.scheme}://{own.netloc}")
    if origin not in known and "*" not in known:
        message = (
            f"Pages at {origin[:200]!a} may not call {MCP_PATH}. An operator can list them in cors_origins."
        )
        raise Forbidden(message, code="other_origin")


def _challenge(settings: Settings, scope: Scope) -> str:
    if settings.auth.jwt is None:
        return "Bearer"
    return f'Bearer resource_metadata="{base_url(settings, scope)}{_METADATA}{MCP_PATH}"'


async def _describe_resource(services: Services, http: Http) -> None:
    """The metadata of RFC 9728."""
    settings = services.snapshots.current.settings
    if settings.auth.jwt is None:
        message = 'The gateway has no issuer to sign in at. Send a key in "Authorization: Bearer …".'
        await http.refuse(NotFound(message, code="no_issuer"))
        return
    metadata = {
        "resource": base_url(settings, http.scope) + MCP_PATH,
        "authorization_servers": [settings.auth.jwt.issuer],
        "bearer_methods_supported": ["header"],
    }
    await http.respond(encode(metadata))
