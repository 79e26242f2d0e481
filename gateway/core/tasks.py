"""Work that outlives the request that began it."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from gateway.core.errors import GatewayError

T = TypeVar("T")
log = logging.getLogger(__name__)


async def stop(*tasks: asyncio.Task[object] | None) -> None:
    started = [task for task in tasks if task]
    for task in started:
        task.cancel()
    await asyncio.gather(*started, return_exceptions=True)


def being_cancelled() -> bool:
    """Whether this task was told to stop. Other code may leak a `CancelledError`, or swallow one."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


class Tasks:
    """Holds on to tasks, so that none is collected early and a shutdown can wait for all."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    async def finish(self, grace: float) -> None:
        """Wait for every task, also those spawned meanwhile, and cancel the rest after `grace` seconds."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + grace
        while self._running and (left := deadline - loop.time()) > 0:
            await asyncio.wait(self._running, timeout=left)
        for task in self._running:
            task.cancel()
        if self._running:  # Only briefly, since a tool may swallow its cancellation.
            await asyncio.wait(self._running, timeout=1)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, GatewayError):
            log.error("A background task failed.", exc_info=error)
