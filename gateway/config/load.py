"""Reads `gateway.yaml`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gateway.config.faults import dotted, faults_of
from gateway.config.settings import Settings
from gateway.core.errors import ConfigError, Fault, SettingError
from gateway.core.yaml import Document, KeyPath, read_yaml

_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_]\w*)(?::-([^}]*))?\})?")
_OPEN_SECTIONS = ("version", "loop", "limits", "retention")
_OPEN_KEYS = ("provider", "method", "answer", "cache", "timeout", "retries", "cooldown")


@dataclass(frozen=True)
class Config:
    path: Path
    settings: Settings
    document: Document

    def fault(self, error: SettingError) -> Fault:
        return self.document.fault(error.path, str(error))

    @contextmanager
    def located(self) -> Iterator[None]:
        """Turns a `SettingError` into a `ConfigError`, which has its line."""
        try:
            yield
        except SettingError as error:
            raise ConfigError([self.fault(error)]) from None

    def name_of(self, path: Path) -> str:
        """How messages name a file that the settings name: relative, if the config's own path is."""
        base = self.path.absolute().parent
        return str(self.path.parent / path.relative_to(base) if path.is_relative_to(base) else path)


class BrokenConfig(ConfigError):
    """A `gateway.yaml` that is YAML but has faults. It still says where the policy is."""

    def __init__(self, faults: list[Fault], policy: Path | None) -> None:
        super().__init__(faults)
        self.policy = policy


def load_config(path: Path | str, *, stand_ins: bool = False) -> Config:
    """Raises `ConfigError`, with every fault. With `stand_ins`, a variable need not be set."""
    path = Path(path)
    document = read_yaml(path)
    faults = list(document.faults)
    data = _expanded(document.value, (), stand_ins, document, faults)
    try:
        settings = Settings.model_validate(data, context={"base": path.absolute().parent})
    except ValidationError as error:
        taken = {(fault.line, fault.column) for fault in faults}
        found = faults_of(error, Settings, document, _never_secret)
        faults += [fault for fault in found if (fault.line, fault.column) not in taken]
    if faults:
        policy = document.value.get("policy", "policy.yaml") if isinstance(data, dict) else None
        usable = isinstance(policy, str) and policy.isprintable() and "${" not in policy
        raise BrokenConfig(faults, path.parent / str(policy) if usable else None)
    return Config(path, settings, document)


def _never_secret(path: KeyPath) -> bool:
    return bool(path) and (path[0] in _OPEN_SECTIONS or (len(path) > 2 and path[-1] in _OPEN_KEYS))


def _stand_in(name: str, path: KeyPath, document: Document) -> str:
    """A valid value for a secret or an address whose variable is not set."""
    key = str(path[-1]) if path else ""
    match path:
        case ("store", "url") if "redis" in document.value["store"]:
            return "postgresql://not-set.invalid"
        case ("store",) | ("store", "url") | ("store", "redis") | ("store", "redis", "url"):
            return "rediss://not-set.invalid"
        case ("store", *_) if "sentinels" in path:
            return "not-set.invalid"
        case ("telemetry", "trace_url"):
            return "https://not-set.invalid/{trace_id}"
    if key.endswith("url") or key in ("issuer", "mcp", "openapi"):
        return "https://not-set.invalid"
    return sha256(name.encode()).hexdigest()


def _expanded(value: Any, path: KeyPath, stand_ins: bool, document: Document, faults: list[Fault]) -> Any:
    """Variables are put into values that are already parsed, so their content is never read as YAML."""

    def replacement(match: re.Match[str]) -> str:
        name, default = match.groups()
        if match[0] == "$${":
            return "${"
        if name is None:
            complain('write a variable as ${NAME} or ${NAME:-default}, and a plain "${" as "$${"')
            return match[0]
        if default is not None:
            return os.getenv(name) or default
        if name in os.environ:
            return os.environ[name]
        if not stand_ins:
            complain(f"the environment variable {name} is not set; set it, or write ${{{name}:-default}}")
        # Also after a complaint, so that no second fault follows. Within a value, "1" fits a host or a port.
        return _stand_in(name, path, document) if match.start() == 0 else "1"

    def complain(problem: str) -> None:
        faults.append(document.fault(path, f"{dotted(path)}: {problem}"))

    if isinstance(value, dict):
        return {k: _expanded(item, (*path, k), stand_ins, document, faults) for k, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item, (*path, i), stand_ins, document, faults) for i, item in enumerate(value)]
    return _VARIABLE.sub(replacement, value) if isinstance(value, str) and "${" in value else value
