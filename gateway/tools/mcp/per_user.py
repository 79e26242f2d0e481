"""An MCP server at which each user has an account. A call has a session of its own, so users share none."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import httpx2
from mcp import ClientSession, types
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import x_mcp_header_map
from pydantic import TypeAdapter

from gateway.config.settings import Settings
from gateway.config.sources import SourceSettings
from gateway.core.errors import ServiceFailed, StoreUnavailable
from gateway.core.json import JsonObject
from gateway.tools.base import Context
from gateway.tools.mcp.listing import Lister
from gateway.tools.mcp.remote import Remote
from gateway.tools.mcp.source import McpSource, call_tool, new_client, unusable
from gateway.tools.per_user import Connector, ContextWithToken, TokenRefused, authorization
from gateway.tools.python.scope import Scope
from gateway.tools.source import Listener, Operation

T = TypeVar("T")

RELIST_EVERY = 300.0
_LOOK_EVERY = 0.5
"""How often the store is asked for a user to list the tools for, while none are known."""
_UNLISTED = "it lists its tools only to a signed-in user, so someone must connect at /console/connections"
_TOOLS = TypeAdapter(list[types.Tool])


class PerUserMcpSource(McpSource):
    """Without a connector, as in `gateway check`, it can list only what the server shows to anyone."""

    def __init__(self, source: SourceSettings, settings: Settings) -> None:
        super().__init__(source, settings)
        self._list_as = source.oauth.list_as if source.oauth else None
        self._needs_lister = False

    async def watch(self, listener: Listener) -> None:
        listed: list[types.Tool] | None = None
        operations: list[Operation] = []
        while True:
            self._stale.clear()
            if (tools := await self._tools(listener)) != listed:
                listed, operations = tools, list(map(self._operation, tools))
            await listener.publish(operations)
            await asyncio.sleep(_LOOK_EVERY)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stale.wait(), RELIST_EVERY)

    async def _tools(self, listener: Listener) -> list[types.Tool]:
        """What the server shows to anyone; or, after a refusal, an error or an empty list, to a user."""
        failure = None
        try:
            if not self._list_as and (tools := await self._list_with("")):
                return tools
        except TokenRefused:
            pass
        except ServiceFailed as error:
            failure = error
        while self.connector:
            if (theirs := await self._list_for_user(self.connector, may_be_down=bool(failure))) is not None:
                return theirs
            if failure:
                break
            listener.suspend(_UNLISTED)
            await asyncio.sleep(_LOOK_EVERY)
        raise failure or ServiceFailed(_UNLISTED)

    async def _list_for_user(self, connector: Connector, *, may_be_down: bool) -> list[types.Tool] | None:
        """One user's trouble must not take the tools from the others, so the last list then stands."""
        self._needs_lister, failure = True, None
        try:
            user = self._list_as or await connector.lister()
            if user and (token := await connector.token(user)):
                try:
                    tools = await self._list_with(token)
                except TokenRefused:
                    tools = await self._list_with(await connector.token(user, token) or "")
                await connector.keep_tools(_TOOLS.dump_json(tools, by_alias=True, exclude_none=True))
                self._needs_lister = False
                return tools
        except (TokenRefused, ServiceFailed) as error:
            failure = ServiceFailed(str(error) or "the MCP server refuses the token of a connected user")
        if not may_be_down and (kept := await connector.kept_tools()):
            return _TOOLS.validate_json(kept)
        if failure:
            raise failure
        return None

    async def _list_with(self, token: str) -> list[types.Tool]:
        lister = Lister()
        headers = self._service.headers.fixed | (authorization(token) if token else {})
        try:
            async with asyncio.timeout(self._patience):
                tools = await self._in_session(headers, lister, lambda _, session: lister.tools(session))
        except TimeoutError:
            raise ServiceFailed("the MCP server does not answer") from None
        self.left_out = lister.left_out
        return tools

    async def _call(self, tool: types.Tool, arguments: JsonObject, context: Context, scope: Scope) -> object:
        assert isinstance(context, ContextWithToken)
        lister, sent = Lister(), False

        async def call(remote: Remote, session: ClientSession) -> object:
            nonlocal sent
            if x_mcp_header_map(tool.input_schema):  # The SDK learns of such headers from a listing.
                await lister.tools(session)
            sent = True
            return await call_tool(session, remote, tool.name, arguments, context, self._stale)

        try:
            with self._calling():
                result = await self._in_session(self._service.headers.for_call(context), lister, call)
        except TokenRefused:
            raise TokenRefused(call_sent=sent) from None
        await self._volunteer(context.user.id)
        return result

    async def _volunteer(self, user: str) -> None:
        if self._needs_lister and self.connector:
            self._needs_lister = False
            with suppress(StoreUnavailable):
                if (self._list_as or await self.connector.lister(user)) == user:
                    self._stale.set()

    async def _in_session(
        self,
        headers: dict[bytes, bytes],
        lister: Lister,
        work: Callable[[Remote, ClientSession], Awaitable[T]],
    ) -> T:
        """The work is begun at most once, and how it ended counts whatever then happens to the session."""
        remote = Remote(str(self._source.mcp), self._service, self._limit, headers)
        ended: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        problem = ServiceFailed("the MCP server cannot be used")
        for connect, mode in (remote.connect, "auto"), (remote.connect_by_sse, "legacy"):
            try:
                async with new_client(connect(), mode, lister) as client:
                    await _settle(ended, partial(work, remote, client.session))
            except* MCPError as errors:
                problem = unusable(errors)
            except* httpx2.HTTPError:  # Its text has the URL, which may hold a key.
                pass
            if ended.done() or not remote.refused_handshake:
                break
        try:
            if not ended.done():
                raise problem
            return ended.result()
        except ServiceFailed:
            if remote.unauthorized:
                raise TokenRefused from None
            raise


async def _settle(ended: asyncio.Future[T], work: Callable[[], Awaitable[T]]) -> None:
    try:
        ended.set_result(await work())
    except MCPError as error:
        ended.set_exception(unusable(error))
    except Exception as error:  # noqa: BLE001
        ended.set_exception(error)
