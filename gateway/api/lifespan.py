"""Starts an ASGI app once and stops it cleanly, whether or not its server tells it when."""

import asyncio
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from starlette.types import Receive, Send

from gateway.core.errors import ConfigError


class Lifespan:
    def __init__(self, run: Callable[[], AbstractAsyncContextManager[None]]) -> None:
        self.running = False
        self._run = run
        self._by_request: tuple[asyncio.Task[None], asyncio.Future[None]] | None = None

    @asynccontextmanager
    async def entered(self) -> AsyncIterator[None]:
        if self.running:
            yield
            return
        async with self._run():
            self.running = True
            try:
                yield
            finally:
                self.running = False

    async def speak(self, receive: Receive, send: Send) -> None:
        """Not left to Starlette, which would report a fault in the config as a traceback."""
        await receive()
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self.entered())
            except Exception as error:  # noqa: BLE001  A server would take it for an app without a lifespan.
                message = str(error) if isinstance(error, ConfigError) else traceback.format_exc()
                await send({"type": "lifespan.startup.failed", "message": message})
                return
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})

    async def start_by_request(self) -> None:
        async def live(started: asyncio.Future[None]) -> None:
            try:
                async with self.entered():
                    started.set_result(None)
                    await asyncio.Event().wait()  # Until the loop closes, and cancels this task.
            except Exception as error:
                if started.done():
                    raise
                started.set_exception(error)

        if self._by_request is None or self._by_request[0].done():
            started = asyncio.get_running_loop().create_future()
            self._by_request = asyncio.create_task(live(started)), started
        await asyncio.shield(self._by_request[1])
