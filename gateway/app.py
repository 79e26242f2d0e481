"""Wires the parts together, once, and starts and stops them in order."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

from opentelemetry.trace import TracerProvider
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import BaseRoute, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api.endpoint import OpenEndpoint
from gateway.api.lifespan import Lifespan
from gateway.api.routes import api_routes, no_such_route, websocket_routes
from gateway.backends.connections import Connections
from gateway.calls.approvals import Approvals
from gateway.calls.executor import Executor
from gateway.calls.history import History
from gateway.calls.middleware import Middleware
from gateway.calls.recent import RecentCalls
from gateway.calls.record import Listener, Recorder
from gateway.calls.round_store import RoundStore
from gateway.calls.run import Runner
from gateway.calls.sealed import publish_seal
from gateway.calls.sweeper import Sweeper
from gateway.calls.webhook import Webhook
from gateway.config.load import Config, load_config
from gateway.config.settings import Settings
from gateway.console.mount import console_routes
from gateway.core.clock import Clock
from gateway.core.errors import StoreUnavailable
from gateway.core.tasks import Tasks, stop
from gateway.reload import Watcher, make_snapshot
from gateway.runtime.quota import Quota
from gateway.runtime.seen_roles import SeenRoles
from gateway.runtime.snapshot import Snapshots
from gateway.store.base import Store
from gateway.store.keys import KeyCopy
from gateway.store.ledger import LedgerWriter
from gateway.store.open import make_store
from gateway.store.retention import Retention
from gateway.store.seals import Sealer
from gateway.store.signer import Signer
from gateway.store.write_behind import WriteBehind
from gateway.telemetry.telemetry import Telemetry
from gateway.tools.changes import ToolChange
from gateway.tools.per_user import Connector
from gateway.tools.toolbox import Toolbox
from gateway.turn.conversation import Conversations
from gateway.turn.offer import Offers
from gateway.turn.search import ToolSearch
from gateway.turn.services import Services

log = logging.getLogger(__name__)


class Gateway:
    """An ASGI app.

    It starts with its lifespan or, where a parent app passes none on, with its first request. Such a parent
    can enter `lifespan` in its own, to learn of a bad start at once and to have a clean stop.
    """

    def __init__(
        self,
        config: Config,
        tools: Sequence[Callable[..., Any]] = (),
        middleware: Sequence[Middleware] = (),
        clock: Clock | None = None,
        tracer_provider: TracerProvider | None = None,
    ) -> None:
        self._tools = tools
        self._middleware = middleware
        self._tracer_provider = tracer_provider
        self._listeners: list[Listener] = []
        self._life = Lifespan(self._run)
        self._wire(config, clock or Clock())

    def _wire(self, config: Config, clock: Clock) -> None:
        """Make the parts. They serve for one run, since they are then closed, and bound to its event loop."""
        settings = config.settings
        self._connections = Connections()
        self._tasks = Tasks()
        telemetry = Telemetry(settings, self._tracer_provider)
        with config.located():
            store = make_store(settings, clock)
            ledger, write_behind = LedgerWriter(store), WriteBehind(store)
            toolbox = Toolbox(settings, self._tools, partial(_connector, store, ledger))
            snapshots = Snapshots(make_snapshot(config, toolbox, self._connections, clock))
        telemetry.mask = snapshots.current.policy.mask
        self._webhook = Webhook(store, snapshots)
        signer = Signer(settings.secret_key)
        self._sealer = Sealer(store, signer, partial(publish_seal, telemetry))
        self._retention = Retention(store, signer, settings.retention.ledger)
        toolbox.on_change.append(partial(_note_change, ledger))
        self._recorder = Recorder(snapshots, ledger, [telemetry.call, *self._listeners])
        rounds = RoundStore(store, self._recorder, self._webhook, snapshots)
        recent = RecentCalls(rounds, store, ledger)
        history = History(store, ledger, write_behind)
        executor = Executor(
            toolbox, rounds, recent, history, Runner(self._middleware, telemetry), self._tasks
        )
        quota = Quota(store, telemetry)
        self._search = ToolSearch(toolbox, quota)
        self._keys = snapshots.current.auth.personal_keys = KeyCopy(store)
        seen_roles = SeenRoles(write_behind, self._keys, snapshots)
        self.services = Services(
            clock=clock,
            snapshots=snapshots,
            store=store,
            ledger=ledger,
            write_behind=write_behind,
            telemetry=telemetry,
            toolbox=toolbox,
            rounds=rounds,
            recent=recent,
            history=history,
            executor=executor,
            offers=Offers(toolbox, self._search, telemetry),
            approvals=Approvals(executor, rounds, seen_roles, self._tasks),
            seen_roles=seen_roles,
            conversations=Conversations(rounds, write_behind),
            quota=quota,
        )
        self._watcher = Watcher(self.services, self._connections)
        self._app = self._routes()
        self._websockets = Router(websocket_routes(self.services), redirect_slashes=False)
        self._used = False

    @classmethod
    def from_file(
        cls,
        path: Path | str,
        tools: Sequence[Callable[..., Any]] = (),
        middleware: Sequence[Middleware] = (),
        clock: Clock | None = None,
        tracer_provider: TracerProvider | None = None,
    ) -> Self:
        """Raises `ConfigError`, with the file and line of every fault."""
        return cls(load_config(path), tools, middleware, clock, tracer_provider)

    def on_call(self, listener: Listener) -> None:
        """Hear the masked record of every call, when it is held and when it ends. It must not block."""
        self._listeners.append(listener)
        self._recorder.listeners.append(listener)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._life.speak(receive, send)
            return
        if not self._life.running:
            await self._life.start_by_request()
        app = self._app if scope["type"] == "http" else self._websockets
        await app(scope, receive, send)

    def lifespan(self, app: object = None) -> AbstractAsyncContextManager[None]:
        return self._life.entered()

    @asynccontextmanager
    async def _run(self) -> AsyncIterator[None]:
        if self._used:
            self._wire(self.services.snapshots.current.config, self.services.clock)
        self._used, services = True, self.services
        async with AsyncExitStack() as stack:
            with services.snapshots.current.config.located():
                await self._open(stack)
            background = [
                services.ledger.run(),
                services.write_behind.run(),
                services.quota.run(),
                self._keys.run(lambda: services.snapshots.current.settings.auth.has_personal_keys),
                self._sealer.run(),
                self._retention.run(),
                self._webhook.run(),
                self._watcher.run(),
                Sweeper(services.rounds, services.telemetry).run(),
            ]
            stack.push_async_callback(stop, *map(asyncio.create_task, background))
            stack.push_async_callback(self._drain)
            yield

    async def _open(self, stack: AsyncExitStack) -> None:
        services, snapshots = self.services, self.services.snapshots
        await services.telemetry.start()
        stack.push_async_callback(services.telemetry.close)
        stack.push_async_callback(services.store.close)
        await services.store.open()
        stack.push_async_callback(self._connections.close)
        stack.push_async_callback(self._search.close)
        stack.push_async_callback(self._webhook.close)
        stack.push_async_callback(lambda: snapshots.current.auth.close())
        stack.push_async_callback(services.toolbox.close)
        await services.toolbox.start(services.telemetry.tracer_provider)
        await self._watcher.start()
        await snapshots.current.router.prepare()

    async def _drain(self) -> None:
        await self._tasks.finish(self.services.snapshots.current.settings.limits.shutdown_grace)
        try:
            await self.services.ledger.flush()
            await self.services.write_behind.flush()
            await self.services.quota.flush()
            await self._keys.flush()
            await self._sealer.seal()
        except StoreUnavailable as error:
            log.error("The last ledger entries, notes and usage could not be written. %s", error)

    def _routes(self) -> ASGIApp:
        services = self.services
        unknown = OpenEndpoint(services, no_such_route)
        routes = [*api_routes(services), *console_routes(services, disabled=unknown)]
        router = _PathRouter(routes, unknown)
        if origins := services.snapshots.current.settings.cors_origins:
            return CORSMiddleware(
                router, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
            )
        return router


class _PathRouter:
    """Finds a fixed path at once, and leaves it to Starlette to try the patterns one by one."""

    def __init__(self, routes: list[BaseRoute], default: ASGIApp) -> None:
        self._fixed = {r.path: r.app for r in routes if isinstance(r, Route) and not r.param_convertors}
        self._others = Router(routes, redirect_slashes=False, default=default)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        app = self._others if scope.get("root_path") else self._fixed.get(scope["path"], self._others)
        return app(scope, receive, send)


def _connector(
    store: Store, ledger: LedgerWriter, source: str, origins: set[str], settings: Settings
) -> Connector:
    from gateway.connections.accounts import Accounts  # Most gateways never need its libraries.

    return Accounts(source, origins, settings, store, ledger)


def _note_change(ledger: LedgerWriter, change: ToolChange) -> None:
    ledger.note("tool_changed", source=change.source, tool=change.tool, change=change.kind, diff=change.diff)
