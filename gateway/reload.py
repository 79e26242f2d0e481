"""Makes a snapshot of both files, and replaces it when they change."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import msgspec

from gateway.auth.authenticator import Authenticator
from gateway.backends.connections import Connections
from gateway.backends.router import Router
from gateway.config.load import Config, load_config
from gateway.core.clock import Clock
from gateway.core.errors import ConfigError, SettingError, StoreUnavailable
from gateway.core.json import encode
from gateway.core.units import DAY
from gateway.core.yaml import Document, Stamp, stamp_of
from gateway.policy.catalog import Catalog, History
from gateway.policy.load import Review, read_policy, review_policy
from gateway.runtime.price_check import with_price_faults
from gateway.runtime.snapshot import Snapshot
from gateway.store.base import Change
from gateway.tools.toolbox import Toolbox
from gateway.turn.services import Services

log = logging.getLogger(__name__)

FIXED = ("store", "retention", "cors_origins", "secret_key")
"""The sections of `gateway.yaml` that are read once, at the start."""
POLL = 0.25
_NO_USER = ""
_HISTORY = "tool-lists"
_HISTORY_KEPT = 365 * DAY


def make_snapshot(config: Config, toolbox: Toolbox, connections: Connections, clock: Clock) -> Snapshot:
    """Before any remote source has been asked. Raises `ConfigError` or `SettingError`."""
    catalog = Catalog(config.settings, toolbox.tools, toolbox.unlisted())
    review = review_policy(read_policy(config, config.settings.policy), config, catalog)
    review = with_price_faults(review, config).passed()
    return Snapshot(
        config, review, Authenticator(config.settings.auth, clock), Router(config.settings, connections)
    )


class Watcher:
    """Each worker polls. Unlike notifications, that works through links and on every file system."""

    def __init__(self, services: Services, connections: Connections) -> None:
        self._services = services
        self._snapshots = services.snapshots
        self._connections = connections
        self._config = services.snapshots.current.config
        """The latest that could be read, which says where the policy is even if that policy was refused."""
        self._seen = self._tried = _stamps_of(services.snapshots.current)
        self._sources: object = None
        self._catalog = services.snapshots.current.review.catalog
        self._has_read_history = False
        """The stored history of tools is overwritten only once it has been read."""

    async def start(self) -> None:
        """Once the sources have been asked, check the policy against their tools. Raises `ConfigError`."""
        snapshot, toolbox = self._snapshots.current, self._services.toolbox
        if self._catalog.remote:
            history = await self._read_history()
            self._catalog = Catalog(snapshot.settings, toolbox.tools, toolbox.unlisted(), history)
            snapshot = self._snapshots.current = self._with_policy(snapshot, snapshot.review.document)
            await self._write_history()
        self._services.ledger.note("loaded", policy_version=snapshot.policy.version)
        self._report(snapshot.review, None)

    async def run(self) -> None:
        """Ends by cancellation."""
        while True:
            await asyncio.sleep(POLL)
            await self.look()

    async def look(self) -> None:
        """Apply what has changed in the sources, and in the files once they have stopped changing."""
        toolbox = self._services.toolbox
        before, self._seen = self._seen, await asyncio.to_thread(self._stamps)
        if self._sources != (sources := (toolbox.tools, toolbox.unlisted().keys())):
            self._sources = sources
            await self._take_tools()
        settled = self._seen == before  # A file that is half written can be valid, and lack its last rules.
        if settled and self._seen != self._tried:
            self._tried = self._seen
            await self._reload(self._seen)

    def _stamps(self) -> tuple[Stamp, Stamp]:
        return stamp_of(self._config.path), stamp_of(self._config.settings.policy)

    async def _take_tools(self) -> None:
        """Check the running policy against the tools as they are now, whatever state the files are in."""
        snapshot, toolbox = self._snapshots.current, self._services.toolbox
        catalog = self._catalog.with_tools(toolbox.tools, toolbox.unlisted())
        if (catalog.tools, catalog.unlisted) == (self._catalog.tools, self._catalog.unlisted):
            return
        self._catalog = catalog
        with self._refusing():
            self._apply(await asyncio.to_thread(self._with_policy, snapshot, snapshot.review.document))
        await self._write_history()

    async def _reload(self, settled: tuple[Stamp, Stamp]) -> None:
        toolbox = self._services.toolbox
        with self._refusing():
            try:
                config = self._config = await asyncio.to_thread(_next_config, self._config)
                edited = config is not self._snapshots.current.config
                candidate = await toolbox.prepare(config.settings) if edited else None
                catalog = self._catalog_of(candidate, config) if candidate else self._catalog
                snapshot = await asyncio.to_thread(self._load, config, catalog)
                await snapshot.router.prepare()
            except (ConfigError, SettingError):
                sound = await asyncio.to_thread(self._sound_parts, settled)
                if sound is not self._snapshots.current:
                    self._apply(sound)
                raise
            if _stamps_of(snapshot) == settled:
                self._snapshots.refused = ""
                if candidate:
                    toolbox.adopt(candidate)
                    self._catalog = catalog
                self._apply(snapshot)

    def _catalog_of(self, candidate: Toolbox, config: Config) -> Catalog:
        """A source that is down keeps its last tools, unless its settings were edited."""
        known, before, after = self._catalog, self._snapshots.current.settings.tools, config.settings.tools
        unlisted = candidate.unlisted().keys()
        down = {name for name in unlisted - known.unlisted if before.get(name) == after.get(name)}
        tools = {tool.name: tool for tool in known.of_sources(down)} | dict(candidate.tools)
        return Catalog(config.settings, tools, unlisted - down, known.history)

    def _load(self, config: Config, catalog: Catalog) -> Snapshot:
        running = self._snapshots.current
        snapshot = self._with_policy(
            replace(running, config=config), read_policy(config, config.settings.policy), catalog
        )
        if config is running.config:
            return snapshot
        auth = Authenticator(config.settings.auth, self._services.clock, running.auth)
        return replace(snapshot, auth=auth, router=Router(config.settings, self._connections))

    def _with_policy(
        self, snapshot: Snapshot, document: Document, catalog: Catalog | None = None
    ) -> Snapshot:
        catalog = (catalog or self._catalog).with_settings(snapshot.settings)
        review = review_policy(document, snapshot.config, catalog, snapshot.review)
        return replace(snapshot, review=with_price_faults(review, snapshot.config).passed())

    def _sound_parts(self, settled: tuple[Stamp, Stamp]) -> Snapshot:
        """What can be applied of a refused edit: `auth`, and the policy, where each is sound by itself.

        The files have different owners. A slip in one must not keep a revoked key or an old rule in force.
        """
        snapshot, auth = self._snapshots.current, self._config.settings.auth
        if self._config.document.stamp == settled[0] and auth != snapshot.settings.auth:
            config = replace(snapshot.config, settings=snapshot.settings.model_copy(update={"auth": auth}))
            with suppress(SettingError):
                authenticator = Authenticator(auth, self._services.clock, snapshot.auth)
                snapshot = replace(snapshot, config=config, auth=authenticator)
        if snapshot.review.document.stamp != settled[1]:
            with suppress(ConfigError):
                document = read_policy(snapshot.config, snapshot.settings.policy)
                snapshot = self._with_policy(snapshot, document) if document.stamp == settled[1] else snapshot
        return snapshot

    def _apply(self, snapshot: Snapshot) -> None:
        previous, self._snapshots.current = self._snapshots.current, snapshot
        self._services.telemetry.mask = snapshot.policy.mask
        self._services.telemetry.settings = snapshot.settings.telemetry
        log.info("Reloaded. The policy's version is %s.", snapshot.policy.version)
        self._record(previous, snapshot)
        self._report(snapshot.review, previous.review)

    def _record(self, previous: Snapshot, snapshot: Snapshot) -> None:
        note, before, after = self._services.ledger.note, previous.settings, snapshot.settings
        sections = [name for name, value in after if value != getattr(before, name)]
        versions = {"policy_version": snapshot.policy.version, "previous": previous.policy.version}
        note("reloaded", **versions, sections=sections)
        old, new = ({(key.hash, key.user, key.roles) for key in each.auth.keys} for each in (before, after))
        for kind, keys in ("key_revoked", old - new), ("key_made", new - old):
            for _, user, roles in keys:
                note(kind, user, roles=roles, via="gateway.yaml")

    def _report(self, review: Review, previous: Review | None) -> None:
        """Log what a review has found and the one before it had not. The alert lasts until all is mended."""
        self._services.telemetry.files_refused(bool(self._snapshots.refused or review.clearance.mismatches))
        known = {*previous.warnings, *previous.clearance.mismatches} if previous else set()
        for warning in (warning for warning in review.warnings if warning not in known):
            log.warning("%s", warning)
        if mismatches := [str(fault) for fault in review.clearance.mismatches if fault not in known]:
            self._services.telemetry.count("reload_failure")
            log.error(
                "The policy runs, but does not fit the tools of its sources:\n%s", "\n".join(mismatches)
            )

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self._refuse(str(error))
        except SettingError as error:
            self._refuse(str(self._config.fault(error)))
        except Exception:
            log.exception("A reload failed.")
            self._refuse("The files could not be loaded; the log has the traceback.")

    def _refuse(self, why: str) -> None:
        self._snapshots.refused = why
        self._services.telemetry.files_refused(True)
        self._services.telemetry.count("reload_failure")
        version = self._snapshots.current.policy.version
        log.error("The files were refused for these faults, and policy %s is running:\n%s", version, why)

    async def _read_history(self) -> History:
        """The tools that the sources had, so that a tool which is down or renamed is not taken for a typo."""
        with suppress(StoreUnavailable):
            [document] = await self._services.store.read(_NO_USER, [_HISTORY])
            self._has_read_history = True
            if document:
                return msgspec.json.decode(document.value, type=dict[str, tuple[dict[str, str], ...]])
        return {}

    async def _write_history(self) -> None:
        if self._has_read_history and any(self._catalog.history.values()):
            with suppress(StoreUnavailable):
                change = Change(_HISTORY, encode(self._catalog.history), _HISTORY_KEPT)
                await self._services.store.commit(_NO_USER, [change], wait=False)


def _stamps_of(snapshot: Snapshot) -> tuple[Stamp, Stamp]:
    return snapshot.config.document.stamp, snapshot.review.document.stamp


def _next_config(running: Config) -> Config:
    if stamp_of(running.path) == running.document.stamp:
        return running
    config = load_config(running.path)
    fixed = {name: getattr(running.settings, name) for name in FIXED}
    if changed := [name for name, value in fixed.items() if getattr(config.settings, name) != value]:
        log.warning("The change to %s in %s takes effect at the next start.", ", ".join(changed), config.path)
    return replace(config, settings=config.settings.model_copy(update=fixed))
