"""The tasks of this process that wait for a document to change."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from gateway.core.errors import StoreUnavailable
from gateway.core.tasks import stop

_PAUSE = 0.25
"""While changes cannot be heard, those who wait look for themselves this often."""


class Waiters:
    """`listen` hears of changes by any process, and calls `wake`. It runs from the first wait on."""

    def __init__(self, listen: Callable[[], Awaitable[None]]) -> None:
        self._listen = listen
        self._listening: asyncio.Task[None] | None = None
        self._events: dict[str, set[asyncio.Event]] = {}
        """By the version that is waited on. It is random, so it stands for its documents."""

    def __bool__(self) -> bool:
        return bool(self._events)

    @contextmanager
    def on(self, version: str) -> Iterator[asyncio.Event]:
        """An event that is set when a document of that version is replaced, or when that may be missed."""
        event = asyncio.Event()
        self._events.setdefault(version, set()).add(event)
        self._listening = self._listening or asyncio.create_task(self._run())
        try:
            yield event
        finally:
            self._events[version].remove(event)
            if not self._events[version]:
                del self._events[version]

    def wake(self, version: str) -> None:
        for event in self._events.get(version, ()):
            event.set()

    def wake_all(self) -> None:
        for version in self._events:
            self.wake(version)

    async def close(self) -> None:
        await stop(self._listening)

    async def _run(self) -> None:
        try:
            with suppress(StoreUnavailable):
                await self._listen()
                return
            await asyncio.sleep(_PAUSE)
        finally:
            self._listening = None
            self.wake_all()
