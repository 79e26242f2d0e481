"""Finds an MCP server's OAuth server, and registers the gateway there, as MCP's specification says."""

from urllib.parse import urlsplit

import httpx2
from mcp.client.auth import OAuthRegistrationError, utils
from mcp.shared.auth import OAuthClientMetadata, OAuthMetadata, ProtectedResourceMetadata
from mcp.shared.auth_utils import check_resource_allowed, resource_url_from_server_url
from msgspec.structs import replace

from gateway.config.auth import is_private
from gateway.core.errors import ServiceFailed
from gateway.core.oauth import Bounded, OAuthClient
from gateway.core.transport import describe

_GRANTS = ["authorization_code", "refresh_token"]
_METHODS = ("client_secret_basic", "client_secret_post", "none")
_BY_HAND = "set oauth.authorize_url, oauth.token_url and oauth.client_id"
_PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}


class Discovery:
    """Raises `ServiceFailed`."""

    def __init__(self, url: str, headers: dict[bytes, bytes], transport: httpx2.AsyncBaseTransport) -> None:
        self._url = url
        self._headers = headers
        self._transport = Bounded(transport)

    async def complete(self, given: OAuthClient, redirect_uri: str) -> tuple[OAuthClient, OAuthMetadata]:
        """The client with all that the operator has left out filled in, and its server."""
        challenge = await self._challenge()
        resource = await self._resource(utils.extract_resource_metadata_from_www_auth(challenge))
        server = await self._server(str(resource.authorization_servers[0]) if resource else None)
        wanted = utils.extract_scope_from_www_auth(challenge)
        # Unasked, the SDK would fall back on every scope that the OAuth server has.
        wanted = wanted or " ".join((resource and resource.scopes_supported) or ())
        scopes = given.scopes or tuple(
            (utils.get_client_metadata_scopes(wanted, resource, server, _GRANTS) or "").split()
        )
        client = replace(
            given,
            authorize_url=self._checked(server.authorization_endpoint),
            token_url=self._checked(server.token_endpoint),
            revoke_url=given.revoke_url
            or (self._checked(url) if (url := server.revocation_endpoint) else ""),
            scopes=scopes,
            resource=given.resource
            or (str(resource.resource) if resource else resource_url_from_server_url(self._url)),
            # Without this, OpenID Connect gives no refresh token.
            params={"prompt": "consent", **given.params} if "offline_access" in scopes else given.params,
        )
        if not client.id:
            client = await self._register(client, server, redirect_uri)
        return client, server

    async def _challenge(self) -> httpx2.Response:
        headers = self._headers | {b"accept": b"application/json, text/event-stream"}
        return await self._send(httpx2.Request("POST", self._url, headers=headers, json=_PING))

    async def _resource(self, named: str | None) -> ProtectedResourceMetadata | None:
        for url in utils.build_protected_resource_metadata_discovery_urls(named, self._url):
            if found := await utils.handle_protected_resource_response(await self._get(url)):
                if not check_resource_allowed(self._url, str(found.resource)):
                    raise ServiceFailed("the MCP server's metadata is that of another server")
                return found
        return None

    async def _server(self, issuer: str | None) -> OAuthMetadata:
        for url in utils.build_oauth_authorization_server_metadata_discovery_urls(issuer, self._url):
            _, found = await utils.handle_auth_metadata_response(await self._get(url))
            if found is None:
                continue
            if issuer and not utils.issuers_match(str(found.issuer), issuer):
                raise ServiceFailed("the OAuth server's metadata is that of another issuer")
            if "S256" not in (found.code_challenge_methods_supported or ()):
                raise ServiceFailed("the OAuth server does not say that it supports PKCE; " + _BY_HAND)
            return found
        raise ServiceFailed("the MCP server names no OAuth server; " + _BY_HAND)

    async def _register(self, client: OAuthClient, server: OAuthMetadata, redirect_uri: str) -> OAuthClient:
        supported = server.token_endpoint_auth_methods_supported or _METHODS
        method = next((method for method in _METHODS if method in supported), None)
        if server.registration_endpoint is None or method is None:
            raise ServiceFailed("the OAuth server does not let the gateway register; set oauth.client_id")
        wanted = OAuthClientMetadata.model_validate(
            {
                "client_name": "Tool gateway",
                "redirect_uris": [redirect_uri],
                "token_endpoint_auth_method": method,
                "application_type": "web" if redirect_uri.startswith("https:") else "native",
            }
        )
        request = utils.create_client_registration_request(server, wanted, "")
        self._checked(request.url)
        response = await self._send(request)
        try:
            got = await utils.handle_registration_response(response)
        except OAuthRegistrationError:
            problem = f"the OAuth server answered {response.status_code} to the gateway's registration"
            raise ServiceFailed(f"{problem}; set oauth.client_id") from None
        method = got.token_endpoint_auth_method or method
        secret = None if method == "none" else got.client_secret
        return replace(client, id=got.client_id, secret=secret, secret_in_body=method == "client_secret_post")

    async def _get(self, url: str) -> httpx2.Response:
        return await self._send(utils.create_oauth_metadata_request(self._checked(url)))

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        try:
            return await self._transport.handle_async_request(request)
        except httpx2.RequestError as error:
            raise ServiceFailed(f"{request.url.host} cannot be reached: {describe(error)}") from None

    def _checked(self, address: object) -> str:
        """Plain HTTP is taken only for this machine, and only from an MCP server that uses it itself."""
        url = str(address)
        try:
            parts = urlsplit(str(httpx2.URL(url)))
        except (httpx2.InvalidURL, ValueError):
            raise ServiceFailed("the MCP server's OAuth metadata has an address that is no URL") from None
        if parts.scheme != "https" and not (is_private(url) and self._url.startswith("http:")):
            raise ServiceFailed("the MCP server's OAuth metadata has an address that is not https")
        return url
