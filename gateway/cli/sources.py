"""The tools, for a command that looks at them and runs none."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from opentelemetry.trace import NoOpTracerProvider

from gateway.config.load import Config
from gateway.core.errors import Fault
from gateway.policy.catalog import Catalog
from gateway.tools.toolbox import Toolbox


@dataclass(frozen=True)
class Survey:
    catalog: Catalog
    missing: list[Fault]
    """A warning for each source whose tools are not in the catalog."""
    warnings: list[Fault]
    """About the settings of the other sources."""


def survey(config: Config, *, offline: bool) -> Survey:
    """Offline, no source is connected to and no MCP command is started. Raises `ConfigError`."""
    with config.located(), _quiet(logging.getLogger(Toolbox.__module__)):
        toolbox = Toolbox(config.settings)
        if not offline:
            asyncio.run(_ask(toolbox))
    problems = toolbox.unlisted()
    missing = [
        config.document.fault(
            ("tools", name), f'the tools of "{name}" are not checked: {"--offline" if offline else why}'
        )
        for name, why in problems.items()
    ]
    return Survey(
        Catalog(config.settings, toolbox.tools, problems),
        missing,
        list(map(config.fault, toolbox.warnings())),
    )


@contextmanager
def _quiet(log: logging.Logger) -> Iterator[None]:
    """Hides its warnings, which the survey gives with their lines in the file."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


async def _ask(toolbox: Toolbox) -> None:
    """Closing a toolbox leaves its lists as they were."""
    await toolbox.start(NoOpTracerProvider)
    await toolbox.close()
