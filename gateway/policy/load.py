"""Reads a policy, checks it and runs its tests. `check`, the start and every reload come here."""

from dataclasses import dataclass
from pathlib import Path

from gateway.config.load import Config
from gateway.core.errors import ConfigError, Fault
from gateway.core.json import digest
from gateway.core.yaml import Document, read_yaml
from gateway.policy.catalog import Catalog
from gateway.policy.checks import check_labels_and_hide, check_roles, check_rules
from gateway.policy.file import read_file
from gateway.policy.findings import Findings
from gateway.policy.policy import Policy
from gateway.policy.tests import run_tests
from gateway.policy.warnings import warn_of_redact, warn_of_roles, warn_of_rules, warn_of_settings
from gateway.policy.withhold import Clearance, clear


@dataclass(frozen=True)
class Review:
    """A policy file, checked against the tools of one moment."""

    document: Document
    catalog: Catalog
    policy: Policy
    clearance: Clearance
    faults: list[Fault]
    failures: list[Fault]
    """Its tests that failed."""
    warnings: list[Fault]
    untested: list[str]
    """The rules that match in no test."""

    def sound(self) -> Policy:
        """The policy, which may fail its tests: that is just when it needs explaining."""
        if self.faults:
            raise ConfigError(self.faults)
        return self.policy

    def passed(self) -> "Review":
        """Itself, if the policy may run. Raises `ConfigError`, with every fault."""
        if self.faults or self.failures:
            raise ConfigError(self.faults + self.failures + self.clearance.mismatches)
        return self


def read_policy(config: Config | None, path: Path) -> Document:
    """Raises `ConfigError` if the file cannot be read as YAML."""
    return read_yaml(path, config.name_of(path) if config else "")


def review_policy(
    document: Document, config: Config | None, catalog: Catalog, running: Review | None = None
) -> Review:
    """Raises `ConfigError` only if the file has too many faults to list."""
    file, faults = read_file(document, catalog.tool_names)
    well_formed = not faults
    services = {name for name, source in config.settings.tools.items() if not source.python} if config else ()
    policy = Policy(file, digest(document.value)[:12], services, catalog.tool_names)
    findings = Findings(document, policy, catalog, faults)
    check_roles(findings)
    check_labels_and_hide(findings)
    check_rules(findings)
    untested = []
    if well_formed:  # Otherwise parts of it are stand-ins, and what followed from them would mislead.
        untested = run_tests(findings)
        warn_of_roles(findings)
        warn_of_rules(findings)
        warn_of_redact(findings)
        if config:
            warn_of_settings(findings, config)
    clearance = clear(findings, (running.policy, running.clearance) if running else None)
    warnings = sorted({*findings.warnings, *clearance.pending})
    return Review(
        document, catalog, policy, clearance, sorted(set(faults)), findings.failures, warnings, untested
    )
