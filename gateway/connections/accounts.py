"""Users' accounts at one source: connecting them, keeping their tokens fresh, and disconnecting them."""

import asyncio
import hmac
import logging
import math
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gateway.config.settings import Settings
from gateway.config.sources import SourceSettings
from gateway.connections.vault import Vault
from gateway.core.errors import ServiceFailed, StoreUnavailable
from gateway.core.oauth import DEADLINE, ClientRefused, GrantRefused, OAuthClient, Token, renew_after
from gateway.core.tasks import Tasks
from gateway.core.transport import Pools
from gateway.core.units import DAY, MINUTE
from gateway.store.base import ANY, Change, Documents
from gateway.store.ledger import LedgerWriter
from gateway.tools.http.oauth import configured_client
from gateway.tools.http.service import Headers

log = logging.getLogger(__name__)

_KEPT = 365 * DAY
_ATTEMPT_LASTS = 10 * MINUTE
_DISCOVERY_LASTS = DAY
_LEASE = 3 * DEADLINE
"""For so long the others leave a refresh to the worker that has begun it."""
_EXCHANGED_TOKEN_LASTS = 5 * MINUTE
"""If the server does not say."""
_NO_USER = ""
"""The owner of the documents that all users share."""


class Provider(Struct, frozen=True):
    """An OAuth server, with the gateway's client there."""

    client: OAuthClient
    issuer: str = ""
    """Known only if it was discovered."""
    sends_iss: bool = False
    """Whether it promises the parameter `iss` when it sends a browser back (RFC 9207)."""


class _Attempt(Struct, frozen=True):
    state: str
    verifier: str
    redirect_uri: str
    provider: Provider


class _Connection(Struct, frozen=True, kw_only=True):
    access_token: str
    refresh_token: str | None
    renew_at: float
    expires_at: float
    since: float
    client: OAuthClient | None
    """The one that got the tokens, if it was discovered."""
    leased_until: float = 0.0


class Accounts:
    """A `Connector`. Everything is in the store, so any replica can go on with what another began."""

    def __init__(
        self, name: str, origins: set[str], settings: Settings, store: Documents, ledger: LedgerWriter
    ) -> None:
        source = self._source = settings.tools[name]
        assert source.oauth
        assert settings.secret_key
        self.name = name
        self.exchanges = source.oauth.exchange
        self.scopes = source.oauth.scopes
        self._oauth = source.oauth
        self._client = configured_client(source.oauth)
        self._has_sign_in = bool(
            settings.console.enabled and settings.auth.jwt and settings.auth.jwt.client_id
        )
        self._store = store
        self._ledger = ledger
        self._vault = Vault(store, settings.secret_key, _purpose(source, origins, self._client))
        self._key, self._attempt_key = f"connection:{name}", f"connecting:{name}"
        self._lister_key, self._tools_key = f"lister:{name}", f"tools:{name}"
        self._provider_key = f"oauth-server:{name}"
        self._pools = Pools()
        self._tasks = Tasks()
        self._discovering = asyncio.Lock()

    async def close(self) -> None:
        await self._tasks.finish(DEADLINE)
        await self._pools.aclose()

    # Connecting and disconnecting.

    async def connected_since(self, user: str) -> float | None:
        connection, _ = await self._vault.read(user, self._key, _Connection)
        lives = connection and (connection.refresh_token or self._store.now() < connection.expires_at)
        return connection.since if connection and lives else None

    async def begin(self, user: str, redirect_uri: str) -> str:
        """Where to send the user's browser."""
        provider = await self._provider(redirect_uri)
        attempt = _Attempt(secrets.token_urlsafe(32), secrets.token_urlsafe(48), redirect_uri, provider)
        await self._vault.write(user, self._attempt_key, attempt, _ATTEMPT_LASTS)
        return provider.client.authorization_url(redirect_uri, attempt.state, attempt.verifier)

    async def finish(self, user: str, query: Mapping[str, str]) -> Literal["connected", "declined", "stale"]:
        """An attempt is its user's own document, so nobody else can finish it, and it counts once."""
        attempt, version = await self._vault.read(user, self._attempt_key, _Attempt)
        if not attempt or not hmac.compare_digest(query.get("state", "").encode(), attempt.state.encode()):
            return "stale"
        provider = attempt.provider
        named = query.get("iss", "" if provider.sends_iss else provider.issuer)
        from_another_server = provider.issuer and named != provider.issuer
        if not await self._vault.delete(user, self._attempt_key, version) or from_another_server:
            return "stale"
        if not (code := query.get("code")):
            return "declined"
        try:
            token = await provider.client.redeem(self._pools, code, attempt.redirect_uri, attempt.verifier)
        except ClientRefused:
            await self._vault.delete(_NO_USER, self._provider_key)
            raise
        await self._connect(user, token, provider.client if provider.issuer else None)
        self._ledger.note("connected", user, source=self.name)
        return "connected"

    async def connect_by_exchange(self, user: str, own_token: str) -> Literal["connected"]:
        await self._exchange(user, own_token)
        self._ledger.note("connected", user, source=self.name)
        return "connected"

    async def disconnect(self, user: str) -> bool:
        """Returns whether the OAuth server has confirmed that the tokens are revoked."""
        connection, version = await self._vault.read(user, self._key, _Connection)
        if version is None or not await self._end(user, ANY, by="user") or connection is None:
            return False
        client = self._client_of(connection)
        try:
            if client.revoke_url:
                await client.revoke(self._pools, connection.refresh_token or connection.access_token)
        except ServiceFailed as error:
            log.warning("A token for the source %r was deleted, but not revoked: %s.", self.name, error)
            return False
        return bool(client.revoke_url)

    async def _exchange(self, user: str, own_token: str) -> None:
        await self._connect(user, await self._client.exchange(self._pools, own_token), None)

    async def _connect(self, user: str, token: Token, client: OAuthClient | None) -> None:
        await self._vault.write(user, self._key, self._connection(token, self._store.now(), client), _KEPT)
        if self._source.mcp:
            await self.lister(user)

    async def _end(self, user: str, version: str | None, by: str) -> bool:
        if not await self._vault.delete(user, self._key, version):
            return False
        if by == "user" or not self.exchanges:  # An exchanged token comes and goes unnoticed.
            self._ledger.note("disconnected", user, source=self.name, by=by)
        if self._source.mcp and await self.lister() == user:
            await self._store.commit(user, [Change(self._lister_key, None, public=True)])
        return True

    async def _provider(self, redirect_uri: str) -> Provider:
        """All users and replicas share one registration, which is made anew if the server has lost it."""
        if self._client.token_url:
            return Provider(self._client)
        from gateway.connections.discovery import Discovery

        async with self._discovering:
            known, _ = await self._vault.read(_NO_USER, self._provider_key, tuple[str, Provider])
            if known and known[0] == redirect_uri:
                return replace(known[1], client=self._with_secret(known[1].client))
            discovery = Discovery(str(self._source.mcp), Headers(self._source.headers).fixed, self._pools)
            client, server = await discovery.complete(self._client, redirect_uri)
            sends_iss = bool(server.authorization_response_iss_parameter_supported)
            provider = Provider(client, str(server.issuer), sends_iss)
            await self._vault.write(_NO_USER, self._provider_key, (redirect_uri, provider), _DISCOVERY_LASTS)
            return provider

    # Tokens for calls.

    async def is_connected(self, user: str, own_token: str) -> bool:
        if await self.token(user, early=True):
            return True
        if self.exchanges and own_token:
            await self._exchange(user, own_token)
            return True
        if self.exchanges and not self._has_sign_in:
            raise ServiceFailed(
                f'"{self.name}" needs the token of the user\'s own sign-in, which is not at hand'
            )
        return False

    async def token(self, user: str, refused: str = "", *, early: bool = False) -> str | None:
        """A token is renewed `early` when its call is decided, so that it lasts through the run."""
        while True:
            connection, version = await self._vault.read(user, self._key, _Connection)
            if connection is None or version is None:
                return None
            now = self._store.now()
            works = connection.access_token != refused and now < connection.expires_at
            is_leased = now < connection.leased_until
            if works and (not early or now < connection.renew_at or is_leased):
                return connection.access_token
            if is_leased:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._store.wait(user, self._key, version), 1)
            elif not connection.refresh_token:
                if await self._end(user, version, by="service"):
                    return None
            # A client that leaves must not cut a refresh short: the old refresh token may be spent.
            elif token := await asyncio.shield(self._tasks.spawn(self._refresh(user, connection, version))):
                if isinstance(token, str):
                    return token
                if works:
                    return connection.access_token
                raise token

    async def _refresh(self, user: str, old: _Connection, version: str) -> str | ServiceFailed | None:
        """The new token, or why there is none for now. None if the connection has changed or ended."""
        began = self._store.now()
        lease = await self._vault.write(
            user, self._key, replace(old, leased_until=began + _LEASE), _KEPT, version
        )
        if lease is None:
            return None
        try:
            token = await self._client_of(old).refresh(self._pools, old.refresh_token or "")
        except ServiceFailed as error:
            is_forgotten = isinstance(error, ClientRefused) and not self._client.id
            if is_forgotten:
                await self._vault.delete(_NO_USER, self._provider_key)
            if is_forgotten or isinstance(error, GrantRefused):
                await self._end(user, lease, by="service")
                return None
            log.warning("A token for the source %r could not be renewed: %s.", self.name, error)
            await self._vault.write(user, self._key, old, _KEPT, lease)
            return error
        new = self._connection(token, began, old.client)
        new = replace(new, since=old.since, refresh_token=new.refresh_token or old.refresh_token)
        while True:  # The old refresh token may be spent, so the new one must not be lost.
            try:
                written = await self._vault.write(user, self._key, new, _KEPT, lease)
                return new.access_token if written else None
            except StoreUnavailable:
                if self._store.now() > began + _LEASE:
                    raise
                await asyncio.sleep(1)

    def _connection(self, token: Token, now: float, client: OAuthClient | None) -> _Connection:
        lifetime = token.expires_in or (_EXCHANGED_TOKEN_LASTS if self.exchanges else math.inf)
        return _Connection(
            access_token=token.access_token,
            refresh_token=token.refresh_token,
            renew_at=now + renew_after(lifetime),
            expires_at=now + lifetime,
            since=now,
            client=client,
        )

    def _client_of(self, connection: _Connection) -> OAuthClient:
        return self._with_secret(connection.client) if connection.client else self._client

    def _with_secret(self, discovered: OAuthClient) -> OAuthClient:
        """The operator may have changed the secret of their own client since."""
        if not self._client.id:
            return discovered
        return replace(discovered, secret=self._client.secret, secret_in_body=self._client.secret_in_body)

    # The tools of an MCP server that lists them only to a signed-in user.

    async def lister(self, volunteer: str | None = None) -> str | None:
        if volunteer:  # This fails if someone else has the document.
            claim = Change(self._lister_key, b"", _KEPT, public=True)
            await self._store.commit(volunteer, [claim], wait=False)
        document = await self._store.find(self._lister_key)
        return document.owner if document else None

    async def keep_tools(self, listed: bytes) -> None:
        await self._vault.write(_NO_USER, self._tools_key, (self._oauth.list_as, listed), _KEPT)

    async def kept_tools(self) -> bytes | None:
        kept, _ = await self._vault.read(_NO_USER, self._tools_key, tuple[str | None, bytes])
        return kept[1] if kept and kept[0] == self._oauth.list_as else None


def _purpose(source: SourceSettings, origins: set[str], client: OAuthClient) -> object:
    """What users agreed to. After an edit to it, their tokens no longer open, and so reach no other host."""
    service = [source.mcp or source.url or source.openapi, sorted(origins)]
    return [service, client.token_url, client.id, sorted(client.scopes), sorted(client.params.items())]
