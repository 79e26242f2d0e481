"""Who is asking, under which snapshot, and what the calls of their request share."""

import asyncio
import time
from collections.abc import MutableMapping
from typing import Any, TypeVar

from msgspec import Struct
from starlette.datastructures import URL

from gateway.config.models import ModelSettings
from gateway.config.settings import Settings
from gateway.config.values import Globs
from gateway.core.errors import Forbidden, NotFound
from gateway.core.nearest import suggestion
from gateway.core.records import Outcome, RequestRecord
from gateway.core.user import Caller
from gateway.runtime.snapshot import Snapshot
from gateway.tools.base import Tool
from gateway.tools.python.scope import Scope

T = TypeVar("T")

_MOST_SECRETS = 100


def base_url(settings: Settings, request: MutableMapping[str, Any]) -> str:
    """Where people reach the gateway: as the config says, or else as the request of this ASGI scope did."""
    root = request["root_path"].removesuffix("/console")
    return settings.public_url or str(URL(scope=request).replace(path=root, query=""))


class RequestContext:
    """One authenticated request. It keeps the snapshot that it began under."""

    def __init__(self, caller: Caller, snapshot: Snapshot, record: RequestRecord) -> None:
        self.caller = caller
        self.snapshot = snapshot
        self.settings = snapshot.settings
        self.record = record
        self.grant = snapshot.policy.grant(caller.user.roles)
        self.left = False
        """The request is over, so no further call starts."""
        self.reads: set[asyncio.Timeout] = set()
        """The time-outs of the reads under way."""
        self.writes: dict[str, tuple[str, Outcome]] = {}
        """The tool and outcome of each write that has started, by the call's id."""
        self.secrets: list[str] = []
        """The latest that tools have returned."""
        self.own_tools: dict[str, Tool] = {}
        """Those that the gateway itself provides for this request, whatever the user's roles."""
        self.request: MutableMapping[str, Any] | None = None
        """The ASGI scope, if the caller made this request to an API."""
        self._model_tools: Globs | None = None
        self._shielded: set[asyncio.Task[Any]] = set()
        self._scope: Scope | None = None

    @property
    def models(self) -> list[str]:
        return list(filter(self.grant.allows_model, self.settings.models))

    def choose_model(self, name: str) -> ModelSettings:
        model = self.settings.models.get(name)
        if model is None:
            hint = suggestion(name[:100], self.models) or "; GET /v1/models lists yours"
            raise NotFound(f'There is no model "{name[:100]}"{hint}', code="model_not_found", param="model")
        if not self.grant.allows_model(name):
            raise Forbidden(
                f'Your roles do not have the model "{name}".', code="model_not_allowed", param="model"
            )
        self.record.model = name
        self._model_tools = None if model.tools is None else Globs(model.tools)
        return model

    def may_use(self, tool: str) -> bool:
        """Whether the user's roles have the tool, and the chosen model too, if there is one."""
        if tool in self.own_tools:
            return True
        return self.grant.allows_tool(tool) and (self._model_tools is None or tool in self._model_tools)

    @property
    def base_url(self) -> str:
        return base_url(self.settings, self.request) if self.request else self.settings.public_url or ""

    @property
    def own_token(self) -> str:
        """The JWT by which the caller is known in this request, if they are."""
        return self.snapshot.auth.token_of(self.caller.user, self.request["headers"] if self.request else ())

    def waiting(self) -> "_Waiting":
        """Around time that goes to tools or people, and so is not the gateway's overhead."""
        return _Waiting(self.record, time.time())

    @property
    def scope(self) -> Scope:
        """Holds the dependencies of Python tools."""
        if self._scope is None:
            self._scope = Scope(self.caller.user)
        return self._scope

    def add_secrets(self, secrets: set[str]) -> None:
        self.secrets += secrets.difference(self.secrets)
        del self.secrets[:-_MOST_SECRETS]

    def for_held_call(self, current: Snapshot) -> "RequestContext":
        """A call that was held meets the current snapshot, and runs even if the client then leaves."""
        context = RequestContext(self.caller, current, self.record)
        context._scope, context.secrets, context.writes = self.scope, self.secrets, self.writes
        context.own_tools, context.request = self.own_tools, self.request
        return context

    async def shield(self, work: asyncio.Task[T]) -> T:
        """Wait for work that must go on, and be recorded, even if the client leaves."""
        self._shielded.add(work)
        work.add_done_callback(self._shielded.discard)
        return await asyncio.shield(work)

    def leave(self) -> bool:
        """End the request's reads, and start nothing new. Returns whether `close` is needed."""
        self.left = True
        self.own_tools = {}  # They lead back here, and a request must not wait for the collector.
        for timeout in self.reads:
            if not timeout.expired():
                timeout.reschedule(0)
        return bool(self._shielded) or (self._scope is not None and self._scope.used)

    async def close(self) -> None:
        """Tear the dependencies down, once the writes under way have ended."""
        if self._shielded:
            await asyncio.wait(self._shielded)
        await self.scope.close()


class _Waiting(Struct):
    record: RequestRecord
    began: float

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None:
        self.record.waited += time.time() - self.began
