"""The source whose tools are those of an MCP server."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, cast

import anyio
import httpx2
from mcp import Client, ClientSession, types
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import MCPError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from opentelemetry.trace import TracerProvider
from pydantic import ValidationError

from gateway.config.settings import Settings
from gateway.config.sources import SourceSettings
from gateway.core.errors import NoAnswer, ServiceFailed
from gateway.core.json import JsonObject
from gateway.core.tasks import stop
from gateway.core.units import MIB
from gateway.tools.base import Context
from gateway.tools.http.service import Service
from gateway.tools.mcp.listing import Lister
from gateway.tools.mcp.remote import Remote
from gateway.tools.mcp.results import failure, reason, result_of
from gateway.tools.mcp.stdio import child_process
from gateway.tools.python.scope import Scope
from gateway.tools.source import Listener, Operation, Source, first_error

RELIST_EVERY = 10.0
"""Listing is also how a silent loss is found, and it keeps an idle session alive."""
LEAST_PATIENCE = 30.0
"""How long a server may take to connect or to list its tools, unless a call may take longer."""
_LEAST_MESSAGE = MIB


class McpSource(Source):
    def __init__(self, source: SourceSettings, settings: Settings) -> None:
        super().__init__()
        self._source = source
        self._limit = max(settings.limits.result_size, _LEAST_MESSAGE)
        self._patience = max(settings.loop.tool_timeout, *source.timeouts.values(), LEAST_PATIENCE)
        self._service = Service(source)
        self._remote: Remote | None = None
        if isinstance(source.mcp, str):
            self._remote = Remote(source.mcp, self._service, self._limit, self._service.headers.fixed)
        self._session: ClientSession | None = None
        self._lister = Lister()
        self._abandoned: set[asyncio.Future[None]] = set()
        """Calls that we gave up on. A command may be running them until it has answered a later request."""
        self._stale = asyncio.Event()

    async def open(self, tracer_provider: Callable[[], TracerProvider]) -> None:
        if self._remote:
            await self._service.open(None)  # A call is one request, so a span for that would add nothing.

    async def watch(self, listener: Listener) -> None:
        if self._remote is None:
            source = self._source
            command = child_process(
                source.mcp or (), source.env, source.directory, self._limit, self._stale.set
            )
            return await self._connect(command, "auto", listener)
        try:
            await self._connect(self._remote.connect(), "auto", listener)
        except ServiceFailed as refusal:
            if not self._remote.refused_handshake:
                raise
            try:
                await self._connect(self._remote.connect_by_sse(), "legacy", listener)
            except* httpx2.HTTPError:  # Its text has the URL, which may hold a key.
                raise ServiceFailed(f"{refusal}; nor does it answer on the older SSE transport") from None

    async def drain(self) -> None:
        while self._calls or self._abandoned:
            await asyncio.wait(self._calls | self._abandoned)

    async def close(self) -> None:
        if self._remote:
            await self._service.aclose()

    async def _connect(self, transport: Any, mode: str, listener: Listener) -> None:
        client = new_client(transport, mode, self._lister, self._on_message)
        try:
            with anyio.fail_after(self._patience) as connecting:
                async with client, anyio.create_task_group() as tasks:
                    connecting.deadline = float("inf")
                    tasks.start_soon(self._listen, client)
                    await self._serve(client.session, listener)
        except* TimeoutError:
            raise ServiceFailed("the MCP server does not answer") from None
        except* MCPError as errors:
            raise unusable(errors) from None

    async def _serve(self, session: ClientSession, listener: Listener) -> None:
        listed: tuple[list[types.Tool], dict[str, str]] | None = None
        operations: list[Operation] = []
        try:
            while True:
                self._stale.clear()
                tools = await self._list(session, listener)
                self._session = session
                if (tools, self._lister.left_out) != listed:
                    self.left_out = self._lister.left_out
                    listed = tools, self.left_out
                    operations = [self._operation(tool) for tool in tools]
                await listener.publish(operations)
                await asyncio.sleep(0.1)  # A server that never stops announcing changes cannot keep us busy.
                with anyio.move_on_after(RELIST_EVERY):
                    await self._stale.wait()
        except Exception:
            self._session = None
            await super().drain()  # Closing now would lose the answers to writes that are still under way.
            raise
        finally:
            self._session = None
            self._settle(set(self._abandoned))

    async def _list(self, session: ClientSession, listener: Listener) -> list[types.Tool]:
        """A command that may be busy with a call is waited for, since giving up on it means killing it."""
        earlier = set(self._abandoned)
        listing = asyncio.create_task(self._lister.tools(session))
        try:
            while not (await asyncio.wait([listing], timeout=self._patience))[0]:
                if self._remote or not (self._calls or self._abandoned):
                    raise TimeoutError
                listener.suspend("the MCP server is still busy with an earlier call")
        finally:
            await stop(listing)
        self._settle(earlier)
        return listing.result()

    def _settle(self, abandoned: set[asyncio.Future[None]]) -> None:
        self._abandoned -= abandoned
        for call in abandoned:
            call.set_result(None)

    async def _listen(self, client: Client) -> None:
        """Servers of the current revision announce changes only when asked to."""
        tools = client.server_capabilities.tools
        while client.protocol_version in MODERN_PROTOCOL_VERSIONS and tools and tools.list_changed:
            with suppress(MCPError, SubscriptionLost):
                async with client.listen(tools_list_changed=True) as changes:
                    self._stale.set()
                    async for _ in changes:
                        self._stale.set()
            self._stale.set()
            await asyncio.sleep(RELIST_EVERY)

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._stale.set()

    def _operation(self, tool: types.Tool) -> Operation:
        hinted = bool(tool.annotations and tool.annotations.read_only_hint)
        return Operation(
            name=tool.name,
            description=tool.description or tool.title or "",
            parameters=tool.input_schema,
            read_only=hinted and self._source.trust_annotations,
            target=[self._source.mcp, tool.name],
            run=partial(self._call, tool),
        )

    async def _call(self, tool: types.Tool, arguments: JsonObject, context: Context, scope: Scope) -> object:
        if self._session is None:
            raise ServiceFailed("the MCP server is not connected")
        try:
            with self._calling():
                return await call_tool(
                    self._session, self._remote, tool.name, arguments, context, self._stale
                )
        except asyncio.CancelledError:
            if self._remote is None:
                self._abandoned.add(asyncio.get_running_loop().create_future())
            raise


def new_client(transport: Any, mode: str, lister: Lister, on_message: Any = None) -> Client:
    return Client(
        transport,
        mode=mode,
        message_handler=on_message,
        middleware=[lister.middleware],
        cache=None,
        validate_tool_results=False,
    )


async def call_tool(
    session: ClientSession,
    remote: Remote | None,
    name: str,
    arguments: JsonObject,
    context: Context,
    stale: asyncio.Event,
) -> object:
    """`stale` is set after an error of the protocol, since the tools or the connection may have changed."""
    meta: Any = {"gateway/idempotency-key": context.idempotency_key}
    try:
        with remote.calling(context) if remote else nullcontext():
            result = await session.call_tool(name, arguments, meta=meta, allow_input_required=True)
    except MCPError as error:
        stale.set()
        raise failure(error) from None
    except ValidationError:
        raise NoAnswer("the MCP server's reply is malformed") from None
    return result_of(result)


def unusable(errors: MCPError | BaseExceptionGroup[MCPError]) -> ServiceFailed:
    return ServiceFailed(f"the MCP server cannot be used: {reason(cast(MCPError, first_error(errors)))}")
