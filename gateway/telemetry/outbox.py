"""Encoded spans on their way to the collector, in bounded memory."""

import threading
from collections import deque
from collections.abc import Callable

from gateway.core.units import KIB, MIB
from gateway.telemetry.names import DROPPED
from gateway.telemetry.periodic import Periodic
from gateway.telemetry.tally import Tally

CAPACITY = 16 * MIB
BATCH = 256 * KIB
"""Both in bytes, since one span can be a thousand times the size of another."""
ATTEMPTS = 10
"""Each has the exporter's own retries. With no end, a batch that is always refused would block the rest."""


class Outbox:
    """Tool spans are the first to be sent and the last to be dropped."""

    def __init__(self, send: Callable[[list[bytes]], bool], delay: float, tally: Tally) -> None:
        self.job = Periodic("span export", delay, self.flush)
        self._send = send
        self._lock = threading.Lock()
        self._calls: deque[bytes] = deque()
        self._others: deque[bytes] = deque()
        self._size = 0
        self._batch: list[bytes] = []
        self._failures = 0
        self._overflowed = tally.series(DROPPED, ("queue_full",))
        self._refused = tally.series(DROPPED, ("export_failed",))

    def put(self, span: bytes, *, call: bool = False) -> None:
        with self._lock:
            (self._calls if call else self._others).append(span)
            self._size += len(span)
            while self._size > CAPACITY:
                self._size -= len((self._others or self._calls).popleft())
                self._overflowed.total += 1
        if self._size >= BATCH and not self._failures:
            self.job.wake()

    def flush(self) -> None:
        """Sends what is waiting, up to the first failure. What arrives meanwhile waits to fill a batch."""
        if self._batch and not self._deliver():
            return
        waiting = len(self._calls) + len(self._others)
        while waiting > 0 and (batch := self._take()):
            self._batch = batch
            waiting -= len(batch)
            if not self._deliver():
                return

    def _take(self) -> list[bytes]:
        batch, size = [], 0
        with self._lock:
            while size < BATCH and (queue := self._calls or self._others):
                batch.append(queue.popleft())
                size += len(batch[-1])
            self._size -= size
        return batch

    def _deliver(self) -> bool:
        sent = self._send(self._batch)
        if not sent:
            self._failures += 1
            if self._failures < ATTEMPTS:
                return False
            self._refused.total += len(self._batch)
        self._batch, self._failures = [], 0
        return sent
