"""Keeps a store that hangs from making every request wait."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from gateway.core.errors import StoreUnavailable
from gateway.core.tasks import stop
from gateway.store.base import DEADLINE, SEARCH_DEADLINE
from gateway.store.upkeep import log

T = TypeVar("T")

_PAUSE = 0.1
_TICKS = 20


class Breaker:
    """After one operation fails, the others fail at once until `probe` succeeds."""

    def __init__(self, probe: Callable[[], Awaitable[object]], *errors: type[Exception]) -> None:
        self._probe = probe
        self._errors: tuple[type[Exception], ...] = (TimeoutError, *errors)
        self._cause = ""
        self._outages = 0
        self._watch: asyncio.Task[None] | None = None

    def check(self) -> None:
        if self._cause:
            raise StoreUnavailable(self._cause)

    async def guard(self, operation: Callable[[], Awaitable[T]], *, slow: bool = False) -> T:
        """Run it under the deadline. One that may be `slow` gets longer, and its failure is no outage."""
        self.check()
        seconds, outages = SEARCH_DEADLINE if slow else DEADLINE, self._outages
        try:
            return await _in_time(operation, seconds)
        except self._errors as error:
            if not slow and outages == self._outages:  # Or it met an outage that may be over by now.
                self.trip(error)
            raise StoreUnavailable(_describe(error, seconds)) from error

    def trip(self, error: Exception) -> None:
        if not self._cause:
            self._cause, self._outages = _describe(error), self._outages + 1
            log.error("The store is unavailable: %s.", self._cause)
            self._watch = asyncio.create_task(self._wait_for_return())

    async def close(self) -> None:
        self._cause = "it is closed"
        await stop(self._watch)

    async def _wait_for_return(self) -> None:
        while self._cause:
            try:
                await _in_time(self._probe)
            except Exception as error:  # noqa: BLE001 - If this task ended, the store would never be back.
                self._cause = _describe(error)
                await asyncio.sleep(_PAUSE)
            else:
                self._cause = ""
        log.warning("The store is back.")


async def _in_time(operation: Callable[[], Awaitable[T]], seconds: float = DEADLINE) -> T:
    async with asyncio.timeout(None) as timeout:
        countdown = _Countdown(timeout, seconds)
        try:
            return await operation()
        finally:
            countdown.timer.cancel()


class _Countdown:
    """The deadline is counted in ticks of the event loop, so that our own stall is not the store's fault."""

    def __init__(self, timeout: asyncio.Timeout, seconds: float) -> None:
        self._step = seconds / _TICKS
        self._tick(timeout, _TICKS)

    def _tick(self, timeout: asyncio.Timeout, left: int) -> None:
        if left:
            self.timer = asyncio.get_running_loop().call_later(self._step, self._tick, timeout, left - 1)
        else:
            timeout.reschedule(0)


def _describe(error: Exception, seconds: float = DEADLINE) -> str:
    if isinstance(error, TimeoutError):
        return f"it gave no answer in {seconds:g} seconds"
    return str(error).rstrip(".") or type(error).__name__
