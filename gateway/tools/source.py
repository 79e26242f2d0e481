"""The one interface behind which every kind of source is an adapter."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from gateway.core.json import JsonObject
from gateway.tools.base import Context
from gateway.tools.per_user import Connector
from gateway.tools.python.scope import Scope

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider


@dataclass(frozen=True, kw_only=True)
class Operation:
    """A tool as its source knows it, before the operator's settings are applied."""

    name: str
    description: str
    parameters: JsonObject
    read_only: bool
    target: object
    """Where a call goes, as JSON. It is part of the tool's fingerprint."""
    run: Callable[[JsonObject, Context, Scope], Awaitable[object]]
    refine: Callable[[JsonObject], JsonObject] | None = None
    """What the source checks beyond the schema. Raises `InvalidArguments`."""
    sent_as_text: frozenset[str] = frozenset()
    """The arguments that reach the service as text, whatever their type."""
    reached: Callable[[], bool] | None = None
    """Whether it stays on offer although its source has a problem, which is then with another host."""


class Listener(NamedTuple):
    """How a source that is being watched reports."""

    publish: Callable[[Sequence[Operation]], Awaitable[None]]
    """It is up, with these operations."""
    suspend: Callable[[str], None]
    """It can take no calls for this reason, until it publishes again."""


class Source:
    """An adapter raises `SettingError` when made, with a path that starts inside its own settings."""

    def __init__(self) -> None:
        self.operations: Sequence[Operation] | None = None
        """What it offers, if that is known without a standing connection."""
        self.left_out: Mapping[str, str] = {}
        """What it has and cannot offer, and why."""
        self.origins: set[str] = set()
        """Where the HTTP requests of its operations go."""
        self.connector: Connector | None = None
        """Set before it is opened, if each user has an account of their own."""
        self._calls: set[asyncio.Future[None]] = set()

    async def open(self, tracer_provider: Callable[[], "TracerProvider"]) -> None:
        """Get ready to run calls, without the network."""

    async def watch(self, listener: Listener) -> None:
        """Connect, publish the operations and each change to them, and raise on losing the service.

        It is then called again. It returns if there is nothing to watch.
        """
        await listener.publish(self.operations or ())

    async def drain(self) -> None:
        """Wait until closing would cut no call short."""
        while self._calls:
            await asyncio.wait(self._calls)

    async def close(self) -> None:
        """Called after `watch` has been cancelled."""

    @contextmanager
    def _calling(self) -> Iterator[None]:
        self._calls.add(ended := asyncio.get_running_loop().create_future())
        try:
            yield
        finally:
            self._calls.remove(ended)
            ended.set_result(None)


def first_error(error: BaseException) -> BaseException:
    """The error itself, or the first in the groups that task groups have put around it."""
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
