"""Serves an ASGI app from a thread, so that a plain test can talk to it over real sockets."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

_TICK = 0.01


class _Server(uvicorn.Server):
    """Stops at once when it is idle. Uvicorn's own pauses would take longer than most tests."""

    async def main_loop(self) -> None:
        while not await self.on_tick(0):  # noqa: ASYNC110 - It is told from another thread.
            await asyncio.sleep(_TICK)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        state = self.server_state
        for server in self.servers:
            server.close()
        await asyncio.sleep(_TICK)
        if not state.tasks:
            for connection in list(state.connections):
                connection.shutdown()
            await asyncio.sleep(_TICK)
        await (super().shutdown(sockets) if state.tasks or state.connections else self.lifespan.shutdown())


@contextmanager
def serve(app: ASGIApp, port: int = 0) -> Iterator[str]:
    """Run `app` on loopback, with its lifespan, and yield its base URL."""
    server = _Server(
        uvicorn.Config(
            app, log_config=None, access_log=False, ws="websockets-sansio", timeout_graceful_shutdown=5
        )
    )
    with socket.create_server(("127.0.0.1", port)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"

        def run() -> None:
            with suppress(SystemExit):  # How uvicorn reports a failed start-up.
                server.run([listener])

        thread = threading.Thread(target=run, name=url, daemon=True)
        thread.start()
        try:
            while not server.started:
                thread.join(0.002)
                if not thread.is_alive():
                    raise RuntimeError("The app failed to start. The log of uvicorn.error says why.")
            yield url
        finally:
            server.should_exit = True
            thread.join()
