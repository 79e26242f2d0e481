"""Threads for sync tools. None comes from a shared pool, so one that hangs holds up nothing else."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

HUNG_PER_USER = 8
HUNG_PER_TOOL = 256


class Worker:
    """One thread that runs jobs in order. It does not keep the process from ending."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.job: asyncio.Future[Any] | None = None
        Thread(target=self._work, name="gateway-tool", daemon=True).start()

    @property
    def idle(self) -> bool:
        return self.job is None or self.job.done()

    def submit(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        """The future ends when the function really has. Shield it from cancellation."""
        self.job = asyncio.get_running_loop().create_future()
        self._jobs.put(partial(copy_context().run, _settle, self.job, function))
        return self.job

    def stop(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            job()


def _settle(future: asyncio.Future[Any], function: Callable[[], Any]) -> None:
    try:
        report = partial(future.set_result, function())
    except BaseException as error:  # noqa: BLE001
        if not isinstance(error, Exception) or isinstance(error, StopIteration):
            # These would stop the event loop, or cannot be put in a future.
            cause, error = error, RuntimeError(f"the tool raised {type(error).__name__}")
            error.__cause__ = cause
        report = partial(future.set_exception, error)
    with suppress(RuntimeError):  # The loop has closed meanwhile.
        future.get_loop().call_soon_threadsafe(report)


class Hung:
    """Counts one tool's threads that still run after their call was given up, since none can be killed."""

    def __init__(self) -> None:
        self._by_user: Counter[str] = Counter()

    def admit(self, user: str) -> None:
        if self._by_user[user] >= HUNG_PER_USER or self._by_user.total() >= HUNG_PER_TOOL:
            raise RuntimeError("too many earlier calls of this tool still hang; give its I/O a time-out")

    def add(self, user: str, ended: asyncio.Future[Any]) -> None:
        self._by_user[user] += 1
        ended.add_done_callback(lambda _: self._remove(user))

    def _remove(self, user: str) -> None:
        self._by_user -= Counter([user])
