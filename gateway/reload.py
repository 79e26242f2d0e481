"""Makes an edition of both files, and replaces it when they change."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace

from gateway.auth.authenticator import Authenticator
from gateway.backends.connections import Connections
from gateway.backends.router import Router
from gateway.calls.edition import Edition
from gateway.config.load import Config, load_config
from gateway.core.clock import Clock
from gateway.core.errors import ConfigError, SettingError
from gateway.core.yaml import Stamp, stamp_of
from gateway.policy.load import load_policy
from gateway.tools.toolbox import Toolbox
from gateway.turn.services import Services

log = logging.getLogger(__name__)

FIXED = ("store", "tools", "retention", "cors_origins")
"""The sections of `gateway.yaml` that are read once, at the start."""
POLL = 0.25


def make_edition(
    config: Config, toolbox: Toolbox, connections: Connections, clock: Clock, previous: Edition | None = None
) -> Edition:
    """Raises `ConfigError` or `SettingError`. It reads files, so a running gateway calls it in a thread."""
    tools, complete = toolbox.tools, not toolbox.unlisted()
    # The first is made before any source has been asked. If one matters, another follows.
    policy = load_policy(config, tools, complete, warn=complete or previous is not None)
    checked = frozenset(tools)
    if previous and previous.policy.version == policy.version:
        checked |= previous.tools
    if previous and previous.config is config:
        return replace(previous, policy=policy, tools=checked)
    auth = Authenticator(config.settings.auth, clock, previous.auth if previous else None)
    return Edition(config, policy, checked, auth, Router(config.settings, connections))


class Watcher:
    """Each worker polls. Unlike notifications, that works through links and on every file system."""

    def __init__(self, services: Services, connections: Connections) -> None:
        self._services = services
        self._editions = services.editions
        self._connections = connections
        self._config = services.editions.current.config
        """The latest that could be read, which says where the policy is even if that policy was refused."""

    async def run(self) -> None:
        """Ends by cancellation."""
        toolbox = self._services.toolbox
        tried = seen = _stamps_of(self._editions.current)
        tools, down = None if self._services.withheld_tools() else toolbox.tools, set(toolbox.unlisted())
        while True:
            await asyncio.sleep(POLL)
            before, seen = seen, await asyncio.to_thread(self._stamps)
            # New tools can mend a policy or show a fault in it. A source that goes down only hides faults.
            other_tools = tools is not toolbox.tools and (
                self._services.withheld_tools() or down.issuperset(toolbox.unlisted())
            )
            settled = seen == before  # Half of a file can be valid, and lack its last rules.
            if settled and (seen != tried or other_tools):
                tried, tools, down = seen, toolbox.tools, set(toolbox.unlisted())
                await self._reload(seen)

    def _stamps(self) -> tuple[Stamp, Stamp]:
        return stamp_of(self._config.path), stamp_of(self._config.settings.policy)

    async def _reload(self, settled: tuple[Stamp, Stamp]) -> None:
        try:
            edition = await asyncio.to_thread(self._load)
            await edition.router.prepare()
        except ConfigError as error:
            why = str(error)
        except SettingError as error:
            why = str(self._config.fault(error))
        except Exception:
            log.exception("A reload failed.")
            self._refuse("The files could not be loaded; the log has the traceback.")
            return
        else:
            if _stamps_of(edition) == settled:
                self._editions.refused = ""
                running = self._editions.current
                edited = edition.config is not running.config or edition.policy.stamp != running.policy.stamp
                if edited or edition.tools != running.tools:
                    self._apply(edition)
            return
        sound = await asyncio.to_thread(self._sound_parts, settled)
        if sound is not self._editions.current:
            self._apply(sound)
        self._refuse(why)

    def _load(self) -> Edition:
        self._config = _next_config(self._config)
        services = self._services
        return make_edition(
            self._config, services.toolbox, self._connections, services.clock, self._editions.current
        )

    def _sound_parts(self, settled: tuple[Stamp, Stamp]) -> Edition:
        """Other people own the other file. Their slip must not keep a revoked key or an old rule in force."""
        edition, services, auth = self._editions.current, self._services, self._config.settings.auth
        if self._config.document.stamp == settled[0] and auth != edition.settings.auth:
            config = replace(edition.config, settings=edition.settings.model_copy(update={"auth": auth}))
            with suppress(SettingError):
                edition = replace(
                    edition, config=config, auth=Authenticator(auth, services.clock, edition.auth)
                )
        if edition.policy.stamp != settled[1] or services.withheld_tools():
            with suppress(ConfigError):
                latest = make_edition(
                    edition.config, services.toolbox, self._connections, services.clock, edition
                )
                edition = latest if latest.policy.stamp == settled[1] else edition
        return edition

    def _apply(self, edition: Edition) -> None:
        self._editions.current = edition
        self._services.telemetry.mask = edition.policy.mask
        self._services.telemetry.settings = edition.settings.telemetry
        log.info("Reloaded. The policy's version is %s.", edition.policy.version)

    def _refuse(self, why: str) -> None:
        self._editions.refused = why
        self._services.telemetry.count("reload_failure")
        version = self._editions.current.policy.version
        log.error("The files were refused for these faults, and policy %s is running:\n%s", version, why)


def _stamps_of(edition: Edition) -> tuple[Stamp, Stamp]:
    return edition.config.document.stamp, edition.policy.stamp


def _next_config(running: Config) -> Config:
    if stamp_of(running.path) == running.document.stamp:
        return running
    config = load_config(running.path)
    fixed = {name: getattr(running.settings, name) for name in FIXED}
    if changed := [name for name, value in fixed.items() if getattr(config.settings, name) != value]:
        log.warning("The change to %s in %s takes effect at the next start.", ", ".join(changed), config.path)
    return replace(config, settings=config.settings.model_copy(update=fixed))
