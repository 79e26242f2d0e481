"""What the Python tools of one turn share: dependencies, and the threads that they run in."""

import asyncio
import inspect
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from gateway.core.user import User
from gateway.tools.python.signature import Dependency, Signature
from gateway.tools.python.threads import Worker

log = logging.getLogger(__name__)


class Scope:
    __slots__ = ("_held", "_made", "_running", "_workers", "used", "user")

    def __init__(self, user: User) -> None:
        self.user = user
        self.used = False
        """Whether `close` has anything to do."""
        self._running: set[asyncio.Future[Any]] = set()
        self._workers: list[Worker] = []
        self._held: dict[Callable[..., Any], _Held] = {}
        self._made: list[_Held] = []

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Nothing is torn down while a tool is in here."""
        ended = self._track(asyncio.get_running_loop().create_future())
        try:
            yield
        finally:
            ended.set_result(None)

    def in_thread(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        """Jobs that do not overlap share a thread, so an object that is tied to its thread keeps working."""
        worker = next((worker for worker in self._workers if worker.idle), None)
        if worker is None:
            self._workers.append(worker := Worker())
        return self._track(worker.submit(function))

    def busy_thread(self) -> asyncio.Future[Any] | None:
        """The job in the newest thread that has one."""
        return next((worker.job for worker in reversed(self._workers) if not worker.idle), None)

    async def fill(self, signature: Signature) -> dict[str, Any]:
        """The values of the parameters that take the user or a dependency."""
        values: dict[str, Any] = dict.fromkeys(signature.users, self.user)
        for name, dependency in signature.dependencies.items():
            if dependency.factory not in self._held:
                self.used = True
                self._held[dependency.factory] = _Held(dependency, self._hold)
            values[name] = await asyncio.shield(self._held[dependency.factory].value)
        return values

    async def close(self) -> None:
        """Wait until every tool has really ended, then tear dependencies down, the last made first."""
        while self._running:
            await asyncio.wait(self._running)
        while unmade := [held for held in self._held.values() if not held.value.done()]:
            for held in unmade:
                if held.dependency.is_async:
                    held.task.cancel()
            await asyncio.wait([held.value for held in unmade])
        while self._made:
            held = self._made.pop()
            held.released.set()
            await asyncio.wait([held.task])
        while self._workers:
            self._workers.pop().stop()

    def _track(self, future: asyncio.Future[Any]) -> asyncio.Future[Any]:
        self.used = True
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        return future

    async def _hold(self, held: "_Held") -> None:
        dependency = held.dependency
        try:
            async with self._entered(dependency, await self.fill(dependency.signature)) as value:
                held.value.set_result(value)
                self._made.append(held)
                await held.released.wait()
        except Exception as error:
            if held.value.done():
                log.exception("Tearing down the dependency %s failed", dependency.name)
            else:
                del self._held[dependency.factory]  # The next call tries again.
                held.value.set_exception(error)

    @asynccontextmanager
    async def _entered(self, dependency: Dependency, values: dict[str, Any]) -> AsyncIterator[Any]:
        make = partial(dependency.make, **values)
        if not dependency.yields:
            value = make() if dependency.is_async else await asyncio.shield(self.in_thread(make))
            yield await value if inspect.iscoroutine(value) else value
        elif dependency.is_async:
            async with make() as value:
                yield value
        else:
            manager = make()
            value = await asyncio.shield(self.in_thread(manager.__enter__))
            try:
                yield value
            finally:
                await asyncio.shield(self.in_thread(partial(manager.__exit__, None, None, None)))


class _Held:
    """A dependency in a task of its own: task groups and context variables must end where they began."""

    def __init__(self, dependency: Dependency, hold: Callable[["_Held"], Any]) -> None:
        self.dependency = dependency
        self.value: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.released = asyncio.Event()
        self.task: asyncio.Task[None] = asyncio.create_task(hold(self))
        self.task.add_done_callback(lambda _: self.value.cancel())
