"""The standard `OTEL_*` variables that choose whether and how to export. The exporters read the rest."""

import os
import re
from importlib import import_module
from typing import Any, Literal

from gateway.core.errors import ConfigError, Fault

Signal = Literal["TRACES", "METRICS"]

_LIMIT = re.compile(r"OTEL_\w+_(COUNT|LENGTH)_LIMIT")
_HEADER = re.compile(r"""[\w.-]+ *=(?:(?![";\\])[ -~])*""", re.ASCII)


def protocol(signal: Signal) -> str | None:
    """None if the signal is not exported. Unlike the SDK, we export nothing until a variable asks for it."""
    variable = _variable(signal, "ENDPOINT")
    endpoint = os.environ.get(variable)
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if disabled or not _wants_otlp(signal, "otlp" if endpoint else "none"):
        return None
    chosen = _choice(_variable(signal, "PROTOCOL"), "http/protobuf", "http/protobuf", "grpc")
    if chosen != "grpc" and endpoint and not endpoint.lower().startswith(("http://", "https://")):
        raise ConfigError([Fault(variable, 0, 0, "should start with http:// or https://")])
    _check_headers(_variable(signal, "HEADERS"))
    return chosen


def grpc_compression(signal: Signal) -> Any:
    """The gRPC exporters would themselves raise on the specification's `none`."""
    from grpc import Compression  # type: ignore[import-untyped]

    chosen = _choice(_variable(signal, "COMPRESSION"), "none", "gzip", "none")
    return Compression.Gzip if chosen == "gzip" else Compression.NoCompression


def check_what_libraries_read() -> None:
    """These would otherwise raise later, with a traceback. The tools' HTTP and MCP clients read both."""
    if os.environ.get(variable := "OTEL_PROPAGATORS"):
        try:
            import_module("opentelemetry.propagate")
        except ValueError as error:
            raise ConfigError([Fault(variable, 0, 0, f"{error} Install it, or leave it out.")]) from None
    for variable, value in os.environ.items():
        if _LIMIT.fullmatch(variable) and not re.fullmatch(r"\s*[0-9]*\s*", value):
            raise ConfigError([Fault(variable, 0, 0, "should be a whole number, 0 or more")])


def seconds(variable: str, default: int) -> float:
    """The variable and its default are in milliseconds."""
    text = os.environ.get(variable, "").strip() or str(default)
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise ConfigError([Fault(variable, 0, 0, f"should be a number of milliseconds, such as {default}")])
    return int(text) / 1000


def _check_headers(variable: str) -> None:
    """The SDK would skip a malformed entry, and log it with its secret."""
    for number, entry in enumerate(os.environ.get(variable, "").split(","), 1):
        if entry.strip() and not _HEADER.fullmatch(entry.strip()):
            raise ConfigError([Fault(variable, 0, 0, f"entry {number} should be name=value, URL-encoded")])


def _wants_otlp(signal: Signal, default: str) -> bool:
    """The variable is a list, which an app that mounts the gateway reads too. `/metrics` is always served."""
    variable = f"OTEL_{signal}_EXPORTER"
    listed = os.environ.get(variable, "").lower().replace(",", " ").split()
    if (signal, listed) == ("METRICS", ["prometheus"]):
        return False
    return "otlp" in listed or _choice(variable, default, "otlp", "none") == "otlp"


def _variable(signal: Signal, option: str) -> str:
    specific = f"OTEL_EXPORTER_OTLP_{signal}_{option}"
    return specific if os.environ.get(specific) else f"OTEL_EXPORTER_OTLP_{option}"


def _choice(variable: str, default: str, *allowed: str) -> str:
    value = os.environ.get(variable, "").strip().lower() or default
    if value not in allowed:
        raise ConfigError([Fault(variable, 0, 0, f'is "{value}"; the gateway takes {" or ".join(allowed)}')])
    return value
