"""A source's OAuth client, and its tokens from the client credentials grant."""

import asyncio
import time

import httpx2

from gateway.config.sources import OAuthSettings
from gateway.core.errors import ServiceFailed
from gateway.core.oauth import OAuthClient, renew_after

_USUAL_LIFETIME = 300.0


def configured_client(settings: OAuthSettings) -> OAuthClient:
    """As far as the settings give it. An MCP server's discovery fills in the rest."""
    return OAuthClient(
        id=settings.client_id or "",
        secret=settings.client_secret,
        secret_in_body=settings.send_secret == "body",
        token_url=settings.token_url or "",
        authorize_url=settings.authorize_url or "",
        revoke_url=settings.revoke_url or "",
        scopes=settings.scopes,
        resource=settings.params.get("resource"),
        params=settings.params,
    )


class ClientCredentials:
    def __init__(self, settings: OAuthSettings, transport: httpx2.AsyncBaseTransport) -> None:
        self._client = configured_client(settings)
        self._transport = transport
        self._token = ""
        self._renew_at = 0.0
        self._fetch: asyncio.Task[str] | None = None

    async def authorization(self) -> str:
        """Calls that wait at once share one request. Raises `ConnectError`: the call itself was not sent."""
        if time.monotonic() >= self._renew_at:
            if self._fetch is None or self._fetch.done():
                self._fetch = asyncio.create_task(self._renew())
            if fault := await asyncio.shield(self._fetch):
                raise httpx2.ConnectError(fault)
        return self._token

    def refused(self, authorization: str) -> None:
        if authorization == self._token:
            self._renew_at = 0.0

    def close(self) -> None:
        if self._fetch:
            self._fetch.cancel()

    async def _renew(self) -> str:
        """Returns what went wrong, if anything did."""
        asked = time.monotonic()
        try:
            token = await self._client.own_token(self._transport)
        except ServiceFailed as error:
            return str(error)
        self._token = f"Bearer {token.access_token}"
        lifetime = _USUAL_LIFETIME if token.expires_in is None else token.expires_in
        self._renew_at = asked + renew_after(lifetime)
        return ""
