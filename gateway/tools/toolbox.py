"""Every source's tools under one set of names, kept current as sources go down, come back and are edited."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from gateway.config.auth import is_private
from gateway.config.settings import Settings
from gateway.config.sources import OAuthSettings, SourceSettings, is_url
from gateway.core.errors import SettingError
from gateway.core.tasks import being_cancelled, stop
from gateway.core.text import cut
from gateway.core.units import KIB
from gateway.core.yaml import Stamp, stamp_of
from gateway.tools.base import Tool
from gateway.tools.changes import ToolChange, changes
from gateway.tools.configured import ConfiguredTool, SourceOptions
from gateway.tools.per_user import Connector
from gateway.tools.source import Listener, Operation, Source, first_error

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

log = logging.getLogger(__name__)

IN_CODE = "code"
"""The source of the tools that are passed to `Gateway.from_file`."""
START_WAIT = 10.0
FIRST_RETRY = 0.25
LONGEST_RETRY = 10.0
_CHANGES_KEPT = 200


@dataclass(eq=False)
class _Entry:
    """One source, and what is known of it."""

    name: str
    settings: SourceSettings | None
    options: SourceOptions
    source: Source
    stamp: Stamp = None
    operations: Sequence[Operation] | None = None
    tools: Sequence[ConfiguredTool] = ()
    admitted: Sequence[ConfiguredTool] | None = None
    """The last tools that were in use, against which new ones are compared."""
    listed: bool = False
    """Whether its tools are known and have their names."""
    problem: str = "not connected yet"
    """Why it is down. Empty while it is up."""
    fault: SettingError | None = None
    """The problem, if it lies in the settings."""
    retry: float = FIRST_RETRY
    tried: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None

    @property
    def path(self) -> tuple[str, ...]:
        return ("tools", self.name) if self.settings else ()

    @property
    def is_python(self) -> bool:
        return self.settings is None or self.settings.kind == "python"

    async def close(self) -> None:
        await self.source.close()
        if self.source.connector:
            await self.source.connector.close()


class Toolbox:
    """Making one loads the sources that need no network. It raises `SettingError` if one is unusable."""

    _tracer_provider: Callable[[], "TracerProvider"]

    def __init__(
        self,
        settings: Settings,
        extra: Sequence[Callable[..., Any]] = (),
        make_connector: Callable[[str, set[str], Settings], Connector] | None = None,
    ) -> None:
        """`make_connector` gets a source's name and origins. A toolbox that runs no calls needs none."""
        self.tools: Mapping[str, Tool] = {}
        """All that a call could be sent to. Replaced on every change, and never mutated."""
        self.offered: Mapping[str, Tool] = {}
        """Those of them whose source is up."""
        self.connectors: Mapping[str, Connector] = {}
        """Of the sources at which each user has an account of their own."""
        self.changes: deque[ToolChange] = deque(maxlen=_CHANGES_KEPT)
        """The latest since the start, oldest first."""
        self.on_change: list[Callable[[ToolChange], None]] = []
        """Each hears of every change, and must not block."""
        self._settings = settings
        self._make_connector = make_connector
        self._entries: list[_Entry] = []
        self._retiring: dict[asyncio.Task[None], _Entry] = {}
        if extra:
            options = SourceOptions(IN_CODE, None)
            self._add(_Entry(IN_CODE, None, options, self._functions(extra, options)))
        for name, source in settings.tools.items():
            self._add_source(name, source)
        self._collect()

    async def start(self, tracer_provider: Callable[[], "TracerProvider"]) -> None:
        """Connect to the sources. One that is down or slow is waited for in the background.

        Raises `SettingError` if one answers with tools that do not fit the settings, as in a clash of names.
        """
        self._tracer_provider = tracer_provider
        await self._open_new()
        self._watch_new()
        try:
            async with asyncio.timeout(START_WAIT):
                for entry in self._entries:
                    await entry.tried.wait()
        except TimeoutError:
            slow = (entry.name for entry in self._entries if not entry.tried.is_set())
            log.warning("Starting before these sources of tools have answered: %s", ", ".join(slow))
        for entry in self._entries:
            if entry.fault:
                await self.close()
                raise SettingError(str(entry.fault), *entry.path, *entry.fault.path)
        for warning in self.warnings():
            log.warning("%s", warning)

    async def prepare(self, settings: Settings) -> "Toolbox":
        """The toolbox as new settings would make it, to check a policy against and then to `adopt` or drop.

        It connects to nothing, and shares the sources that are unchanged. Raises `SettingError`.
        """
        candidate = copy(self)
        await asyncio.to_thread(candidate._reconfigure, settings)
        await candidate._open_new()
        return candidate

    def adopt(self, candidate: "Toolbox") -> None:
        """Put a prepared toolbox in force. A source that goes is closed once its calls have ended."""
        gone = {entry.name: entry for entry in self._entries if entry not in candidate._entries}
        self._settings, self._entries = candidate._settings, candidate._entries
        for entry in gone.values():
            task = asyncio.create_task(self._retire(entry))
            self._retiring[task] = entry
            task.add_done_callback(self._retiring.pop)
        new = [entry for entry in self._entries if entry.task is None]
        for entry in new:
            entry.admitted = (gone.pop(entry.name).admitted if entry.name in gone else None) or ()
            if entry.listed:
                try:
                    self._admit(entry, changes(entry.admitted, entry.tools))
                except SettingError as error:  # A server has taken one of its names since it was prepared.
                    self._went_down(entry, error)
        for entry in gone.values():
            self._announce(changes(entry.admitted or (), ()))
        self._collect()
        self._watch_new()

    async def close(self) -> None:
        entries = [*self._entries, *self._retiring.values()]
        await stop(*self._retiring, *(entry.task for entry in entries))
        for entry in entries:
            await entry.close()

    def problems(self) -> dict[str, str]:
        """Why each source that is down is so."""
        return {entry.name: entry.problem for entry in self._entries if entry.problem}

    def unlisted(self) -> dict[str, str]:
        """The `problems` of the sources whose tools are not known."""
        return {entry.name: entry.problem for entry in self._entries if not entry.listed}

    def warnings(self) -> list[SettingError]:
        """What is probably a mistake in the settings of the sources whose tools are known."""
        return [
            SettingError(str(warning), *entry.path, *warning.path)
            for entry in self._listed()
            if entry.settings
            for warning in (*entry.options.unmatched(entry.tools), *entry.options.doubtful_reads(entry.tools))
        ]

    def _reconfigure(self, settings: Settings) -> None:
        """Python is loaded once, so a source of that kind stays as it was at the start."""
        running = {entry.name: entry for entry in self._entries if entry.settings}
        self._settings = settings
        self._entries = [
            entry
            for entry in self._entries
            if entry.is_python
            or (entry.settings == settings.tools.get(entry.name) and entry.stamp == _stamp(entry.settings))
        ]
        kept = {entry.name for entry in self._entries if entry.settings}
        for name in {**running, **settings.tools}:
            source, entry = settings.tools.get(name), running.get(name)
            if (source and source.python) or (entry and entry.is_python):
                if entry is None or entry.settings != source:
                    log.warning("The change to the Python source %r takes effect at the next start.", name)
            elif source and name not in kept:
                self._add_source(name, source)
        self._collect()

    def _add_source(self, name: str, source: SourceSettings) -> None:
        with _under("tools", name):
            if source.oauth and source.is_personal:
                _check_per_user_settings(source.oauth, self._settings)
            options, stamp = SourceOptions(name, source), _stamp(source)
            adapter = self._adapter(source, options)
            if source.is_personal and self._make_connector:
                adapter.connector = self._make_connector(name, adapter.origins, self._settings)
            self._add(_Entry(name, source, options, adapter, stamp))

    def _add(self, entry: _Entry) -> None:
        self._entries.append(entry)
        if (operations := entry.source.operations) is not None:
            entry.operations, entry.tools = operations, entry.options.tools(operations, entry.source)
            # A misspelt entry of `writes` would let a write run unasked. A server's list may change, so
            # there it is only a warning.
            for fault in entry.options.unmatched(entry.tools):
                if fault.path == ("writes",):
                    raise fault
            self._admit(entry)

    def _adapter(self, source: SourceSettings, options: SourceOptions) -> Source:
        """Each is imported here, so that a gateway pays only for the kinds that it uses."""
        if source.python:
            from gateway.tools.python.modules import functions_in

            return self._functions(functions_in(source.python, source.directory), options)
        if source.mcp and source.is_personal:
            from gateway.tools.mcp.per_user import PerUserMcpSource

            return PerUserMcpSource(source, self._settings)
        if source.mcp:
            from gateway.tools.mcp.source import McpSource

            return McpSource(source, self._settings)
        if source.openapi:
            from gateway.tools.openapi.source import OpenApiSource

            return OpenApiSource(source, self._settings)
        from gateway.tools.http.source import DeclaredSource

        return DeclaredSource(source, self._settings)

    def _functions(self, functions: Sequence[Callable[..., Any]], options: SourceOptions) -> Source:
        from gateway.tools.python.source import FunctionSource

        return FunctionSource(
            functions, lambda name: options.timeout(name) or self._settings.loop.tool_timeout
        )

    async def _open_new(self) -> None:
        for entry in self._entries:
            if entry.task is None:
                with _under(*entry.path):
                    await entry.source.open(self._tracer_provider)

    def _watch_new(self) -> None:
        for entry in self._entries:
            entry.task = entry.task or asyncio.create_task(self._watch(entry))

    async def _watch(self, entry: _Entry) -> None:
        """One task opens and closes all of a source's connections."""
        listener = Listener(partial(self._publish, entry), partial(self._went_down, entry))
        while True:
            try:
                return await entry.source.watch(listener)
            except Exception as error:  # noqa: BLE001
                self._went_down(entry, first_error(error))
            if being_cancelled():
                return None  # An error while closing took the place of the cancellation.
            await asyncio.sleep(entry.retry)
            entry.retry = min(entry.retry * 2, LONGEST_RETRY)

    async def _retire(self, entry: _Entry) -> None:
        await entry.source.drain()
        await stop(entry.task)
        await entry.close()

    async def _publish(self, entry: _Entry, operations: Sequence[Operation]) -> None:
        is_new = operations is not entry.operations
        if is_new:
            entry.tools = await asyncio.to_thread(entry.options.tools, operations, entry.source)
            entry.operations = operations
        if is_new or entry.problem:
            before = entry.admitted
            changed = [] if before is None else await asyncio.to_thread(changes, before, entry.tools)
            if entry not in self._entries:
                return  # A reload has taken it out, and it only finishes its calls.
            was_down = entry.problem and entry.tried.is_set()
            self._admit(entry, changed)
            if was_down:
                log.info("The source of tools %r is back", entry.name)
            entry.fault, entry.retry = None, FIRST_RETRY
        entry.tried.set()

    def _admit(self, entry: _Entry, changed: Sequence[ToolChange] = ()) -> None:
        """Put its tools in use. Raises `SettingError` for a name that is taken."""
        owners = {tool.name: other for other in self._listed() if other is not entry for tool in other.tools}
        for tool in entry.tools:
            if (owner := owners.get(tool.name)) is entry:
                raise SettingError(f'the source "{entry.name}" has two tools named "{tool.name}"; rename one')
            if owner:
                raise SettingError(
                    f'the sources "{owner.name}" and "{entry.name}" both have a tool named "{tool.name}"; '
                    f"give one of them a prefix, such as `prefix: {entry.name}_`"
                )
            owners[tool.name] = entry
        entry.listed, entry.problem, entry.admitted = True, "", entry.tools
        self._collect()
        self._announce(changed)

    def _announce(self, changed: Sequence[ToolChange]) -> None:
        for kind in ("added", "removed"):
            if names := [change.tool for change in changed if change.kind == kind]:
                log.info("Tools of %r were %s: %s", changed[0].source, kind, cut(", ".join(names), KIB))
        for change in changed:
            if change.kind == "changed":
                log.warning("The tool %r has changed:\n%s", change.tool, cut(change.diff, 4 * KIB))
            self.changes.append(change)
            for hear in self.on_change:
                hear(change)

    def _went_down(self, entry: _Entry, cause: BaseException | str) -> None:
        problem = str(cause).partition("\n")[0][:300] or type(cause).__name__
        if problem != entry.problem:
            log.warning("The source of tools %r is down: %r", entry.name, problem)
        entry.problem = problem
        entry.fault = cause if isinstance(cause, SettingError) else None
        entry.tried.set()
        # A call that was already held may still try a tool that needs no standing connection.
        if entry.fault or entry.source.operations is None:
            entry.listed = False
        self._collect()

    def _listed(self) -> list[_Entry]:
        return [entry for entry in self._entries if entry.listed]

    def _collect(self) -> None:
        tools = {tool.name: tool for entry in self._listed() for tool in entry.tools}
        offered = {
            tool.name: tool
            for entry in self._listed()
            for tool in entry.tools
            if not entry.problem or tool.reached
        }
        self.connectors = {e.name: e.source.connector for e in self._entries if e.source.connector}
        # Others tell a change by the mapping's identity.
        self.tools = self.tools if tools == self.tools else tools
        self.offered = self.offered if offered == self.offered else offered


def _check_per_user_settings(oauth: OAuthSettings, settings: Settings) -> None:
    path = "oauth", "per_user" if oauth.per_user else "exchange"
    if settings.secret_key is None:
        raise SettingError(
            "users' tokens are stored encrypted, so this needs `secret_key`: set it to at least 32 random "
            "characters, the same on every replica, and restart",
            *path,
        )
    for key in "authorize_url", "token_url", "revoke_url":
        if (url := getattr(oauth, key)) and not is_private(url):
            raise SettingError("users' secrets go to this address, so it must be https", "oauth", key)
    if oauth.per_user and not settings.console.enabled:
        raise SettingError("users connect their accounts in the console, so set `console.enabled`", *path)
    if oauth.exchange and settings.auth.jwt is None:
        raise SettingError("only a token of `auth.jwt` can be exchanged, so set that", *path)


def _stamp(source: SourceSettings | None) -> Stamp:
    """Of the source's document, if that is a file."""
    if source is None or source.openapi is None or is_url(source.openapi):
        return None
    return stamp_of(source.directory / source.openapi)


@contextmanager
def _under(*path: str) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise SettingError(str(error), *path, *error.path) from error
