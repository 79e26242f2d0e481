"""Sets the log up, and writes its entries for calls, rounds and requests."""

import logging
import os
import sys

from gateway.core.errors import ConfigError, Fault
from gateway.core.json import JsonObject
from gateway.core.records import CallRecord, RequestRecord, RoundRecord
from gateway.telemetry.log_formats import JsonFormatter, TerminalFormatter
from gateway.telemetry.log_writer import LogWriter
from gateway.telemetry.reading import FAILURES, request_failed, round_failed, tool_name

LEVEL = "GATEWAY_LOG_LEVEL"

_LEVELS = ("debug", "info", "warning", "error")

_calls = logging.getLogger("gateway.calls")
_rounds = logging.getLogger("gateway.rounds")
_requests = logging.getLogger("gateway.requests")


def configure_logging() -> None:
    """Sends every logger to standard error. Libraries stay at `warning`, or they would log URLs."""
    level = os.environ.get(LEVEL, "").strip().lower() or "info"
    if level not in _LEVELS:
        raise ConfigError([Fault(LEVEL, 0, 0, f"should be one of {', '.join(_LEVELS)}")])
    handler = LogWriter(sys.stderr, TerminalFormatter() if sys.stderr.isatty() else JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("gateway").setLevel(level.upper())
    logging.captureWarnings(True)
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False  # No entry shows them.


def flush_logs() -> None:
    """A worker ends by a signal, with no chance to do this at its exit."""
    for handler in logging.root.handlers:
        handler.flush()


def log_call(record: CallRecord) -> None:
    level = logging.WARNING if record.outcome in FAILURES else logging.INFO
    if _calls.isEnabledFor(level):
        fields = {
            "tool": tool_name(record),
            "outcome": record.outcome.value,
            "user": record.user.id,
            "rule": record.rule,
            "error": record.error_type,
            "approval": record.approval and record.approval.id,
            "call": record.id,
        }
        _calls.log(level, "call", extra=fields | _place(record))


def log_round(record: RoundRecord) -> None:
    if round_failed(record):
        fields = {"model": record.model, "served_by": record.served_by, "error": record.error_type}
        _rounds.warning("round failed", extra=fields | _place(record))


def log_request(record: RequestRecord) -> None:
    level = (
        logging.ERROR if request_failed(record) else logging.INFO if record.status >= 400 else logging.DEBUG
    )
    if _requests.isEnabledFor(level):
        fields = {
            "method": record.method,
            "route": record.route,
            "status": record.status,
            "user": record.user and record.user.id,
            "error": record.error_type,
        }
        _requests.log(level, "request", extra=fields | _place(record))


def _place(record: CallRecord | RoundRecord | RequestRecord) -> JsonObject:
    took = (record.ended or record.started) - record.started
    return {"ms": round(took * 1000, 1), "trace_id": record.trace.trace_id}
