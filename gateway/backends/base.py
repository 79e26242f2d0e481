"""What the router needs of a backend."""

from typing import Protocol

from gateway.backends.assembler import Assembler
from gateway.backends.fit.request import Fitted
from gateway.backends.fit.rules import Rules
from gateway.core.chat import Delta
from gateway.core.json import JsonObject
from gateway.core.sink import Sink
from gateway.core.trace import Trace


class Backend(Protocol):
    """One try at one place. Whatever its API, a reply has OpenAI's shape. Every error is a `Failure`."""

    secrets: list[str]
    """Keys and addresses that no error may repeat."""

    def rules(self, *, tools: bool) -> Rules:
        """What it takes in a request with tools, or in one without."""

    async def prepare(self) -> None:
        """Called once, before any request. Raises `SettingError`."""

    async def complete(self, request: Fitted, trace: Trace) -> JsonObject: ...

    async def stream(self, request: Fitted, trace: Trace, assembler: Assembler, sink: Sink[Delta]) -> None:
        """Feeds the assembler, and gives the sink what it lets through."""

    async def count_tokens(self, request: Fitted, trace: Trace) -> int | None:
        """Of the request's input. None if the backend has no way to tell."""

    async def embed(self, body: JsonObject, trace: Trace) -> JsonObject: ...
