"""The one interface behind which every kind of source is an adapter."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from gateway.core.json import JsonObject
from gateway.tools.base import Context
from gateway.tools.python.scope import Scope

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider


@dataclass(frozen=True, kw_only=True)
class Operation:
    """A tool as its source knows it, before the operator's prefix, `read_only` and `bind`."""

    name: str
    description: str
    parameters: JsonObject
    read_only: bool
    target: object
    """Where a call goes, as JSON. It is part of the tool's fingerprint."""
    run: Callable[[JsonObject, Context, Scope], Awaitable[object]]
    refine: Callable[[JsonObject], JsonObject] | None = None
    """What the source checks beyond the schema. Raises `InvalidArguments`."""
    reached: Callable[[], bool] | None = None
    """Whether it stays on offer although its source has a problem, which is then with another host."""


Publish = Callable[[Sequence[Operation]], Awaitable[None]]


class Source(Protocol):
    """An adapter raises `SettingError` when made, with a path that starts inside its own settings."""

    @property
    def operations(self) -> Sequence[Operation] | None:
        """What it offers, if that is known without a connection."""

    async def open(self, tracer_provider: Callable[[], "TracerProvider"]) -> None:
        """Get ready to run calls, without the network."""

    async def watch(self, publish: Publish) -> None:
        """Connect, publish the operations and each change to them, and raise on losing the service.

        It is then called again. It returns if there is nothing to watch.
        """

    async def close(self) -> None: ...
