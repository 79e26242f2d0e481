"""The time, behind an object so that tests can move it."""

import time


class Clock:
    """Seconds since the epoch.

    `offset` is zero outside tests. A store with a clock of its own adds it, so both move together.
    """

    def __init__(self) -> None:
        self.offset = 0.0

    def now(self) -> float:
        return time.time() + self.offset
