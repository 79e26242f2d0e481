"""Blocking work that repeats in the background."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

log = logging.getLogger(__name__)


class Periodic(threading.Thread):
    """A daemon thread, so that a hanging collector cannot keep the process from ending.

    Without an interval it works only when it is woken. `close` follows the last run.
    """

    def __init__(
        self,
        name: str,
        interval: float | None,
        work: Callable[[], object],
        close: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(name=name, daemon=True)
        self._interval = interval
        self._work = work
        self._close = close
        self._woken: SimpleQueue[None] = SimpleQueue()
        """Unlike an event, it takes no lock that a finalizer which logs could find held."""
        self.finishing = False

    def wake(self) -> None:
        if self._woken.empty():
            self._woken.put(None)

    def finish(self) -> None:
        """Asks for one last run."""
        self.finishing = True
        self.wake()

    def run(self) -> None:
        last = False
        while not last:
            with suppress(Empty):
                self._woken.get(timeout=self._interval)
            last = self.finishing
            try:
                self._work()
            except Exception:
                log.exception("The %s failed, and will be tried again.", self.name)
        if self._close:
            self._close()
