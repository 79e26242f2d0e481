"""Reads a policy and proves it. `gateway check`, the start and every reload go through here."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gateway.config.load import Config
from gateway.core.errors import ConfigError, Fault
from gateway.core.json import digest
from gateway.core.tool import ToolLike
from gateway.core.yaml import read_yaml
from gateway.policy.advice import advise_on_rules, advise_on_settings
from gateway.policy.cases import check_cases, run_cases
from gateway.policy.catalog import Catalog
from gateway.policy.checks import check_roles, check_rules
from gateway.policy.file import read_file
from gateway.policy.findings import Findings
from gateway.policy.policy import Policy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Review:
    policy: Policy
    faults: list[Fault]
    failures: list[Fault]
    """Of its tests."""
    warnings: list[Fault]
    untested: list[str]
    """The rules that match in no test."""

    def sound(self) -> Policy:
        """The policy, which may fail its tests: that is just when it needs explaining."""
        if self.faults:
            raise ConfigError(self.faults)
        return self.policy


def load_policy(
    config: Config, tools: Mapping[str, ToolLike] | None, complete: bool = True, *, warn: bool = True
) -> Policy:
    """`complete` is false when a source is down. Raises `ConfigError`, with every fault."""
    review = review_policy(config.settings.policy, config, tools, complete)
    if review.faults or review.failures:
        raise ConfigError(review.faults + review.failures)
    for warning in sorted(set(review.warnings)) if warn else ():
        log.warning("%s", warning)
    return review.policy


def review_policy(
    path: Path, config: Config | None, tools: Mapping[str, ToolLike] | None, complete: bool = True
) -> Review:
    """Raises `ConfigError` only if the file cannot be read as YAML, or has too many faults to list."""
    document = read_yaml(path, config.name_of(path) if config else "")
    file, faults = read_file(document)
    well_formed = not faults
    remote = {name for name, source in config.settings.tools.items() if not source.python} if config else ()
    policy = Policy(file, digest(document.value)[:12], document.stamp, remote)
    catalog = Catalog(config.settings if config else None, tools or {}, complete and tools is not None)
    findings = Findings(document, faults)
    check_roles(policy, catalog, findings)
    check_rules(policy, catalog, findings)
    untested = []
    if well_formed:  # Otherwise parts of it are stand-ins, and what followed from them would mislead.
        check_cases(policy, catalog, findings)
        untested = run_cases(policy, catalog, findings)
        advise_on_rules(policy, catalog, findings)
        findings.warnings += advise_on_settings(config, policy, catalog) if config else []
    return Review(policy, findings.faults, findings.failures, findings.warnings, untested)
