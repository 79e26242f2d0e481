"""Where a stream goes. Each stage hands on to the next in one plain call, so a chunk wakes no task."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

Backlog = asyncio.Event | None
"""If the client has fallen behind, an event that is set when it has caught up."""

Sink = Callable[[T], Backlog]
"""It never refuses. A source that may have much more to give, such as a backend, waits for the backlog."""


def discard(_: object) -> None:
    """The sink of a reply that is not streamed."""
