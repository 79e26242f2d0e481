"""The log: its entries for calls, rounds and requests, its two formats, and the thread that writes it."""

import json
import logging
import os
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from itertools import filterfalse
from typing import TextIO

from gateway.core.errors import ConfigError, Fault
from gateway.core.json import JsonObject
from gateway.core.masking import Mask
from gateway.core.records import CallRecord, RequestRecord, RoundRecord
from gateway.core.text import printable
from gateway.telemetry.periodic import Periodic
from gateway.telemetry.spans import FAILURES, request_failed, round_failed, tool_name

LEVEL = "GATEWAY_LOG_LEVEL"
MOST_WAITING = 10_000

_LEVELS = ("debug", "info", "warning", "error")
_EVERY = 0.05
_PATIENCE = 1.0
_PLAIN = (str, int, float)
_NOT_FIELDS = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime", "color_message"}

_calls = logging.getLogger("gateway.calls")
_rounds = logging.getLogger("gateway.rounds")
_requests = logging.getLogger("gateway.requests")
_seals = logging.getLogger("gateway.seals")


def configure_logging() -> None:
    """Sends every logger to standard error. Libraries stay at `warning`, or they would log URLs."""
    level = os.environ.get(LEVEL, "").strip().lower() or "info"
    if level not in _LEVELS:
        raise ConfigError([Fault(LEVEL, 0, 0, f"should be one of {', '.join(_LEVELS)}")])
    handler = LogWriter(sys.stderr, TerminalFormatter() if sys.stderr.isatty() else JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("gateway").setLevel(level.upper())
    _seals.setLevel(logging.INFO)  # At any level, since this may be their only copy outside the store.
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
        _log(_calls, level, "call", fields | _place(record))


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
        _log(_requests, level, "request", fields | _place(record))


def log_seal(fields: JsonObject) -> None:
    _seals.info("seal", extra=fields)


def _log(logger: logging.Logger, level: int, message: str, fields: JsonObject) -> None:
    """`logger.log` would spend most of its time on finding its caller and on checking our own names."""
    record = logger.makeRecord(logger.name, level, "", 0, message, (), None)
    vars(record).update(fields)
    logger.handle(record)


def _place(record: CallRecord | RoundRecord | RequestRecord) -> JsonObject:
    took = (record.ended or record.started) - record.started
    return {"ms": round(took * 1000, 1), "trace_id": record.trace.trace_id}


class _MaskingFormatter(logging.Formatter):
    """Masks an entry whoever wrote it."""

    def __init__(self) -> None:
        super().__init__()
        self._mask = Mask()

    def fields(self, record: logging.LogRecord) -> JsonObject:
        """The message, the traceback and whatever was passed as `extra`."""
        fields: JsonObject = {"message": record.getMessage()}
        given = vars(record)
        for key in filterfalse(_NOT_FIELDS.__contains__, given):
            if (value := given[key]) is not None and value != "":
                fields[key] = value if isinstance(value, _PLAIN) else str(value)
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        masked: JsonObject = self._mask.value(fields, set())
        return masked


class JsonFormatter(_MaskingFormatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        head = {"time": when, "level": record.levelname.lower(), "logger": record.name}
        return json.dumps(head | self.fields(record))


class TerminalFormatter(_MaskingFormatter):
    """Later lines are indented and control characters shown, so that no text can forge an entry."""

    def format(self, record: logging.LogRecord) -> str:
        fields = self.fields(record)
        message, traceback = fields.pop("message"), fields.pop("traceback", "")
        first, _, rest = message.partition("\n")
        pairs = "".join(f" {key}={_word(str(value))}" for key, value in fields.items())
        head = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname.lower():<7} {first}{pairs}"
        text = "\n".join(filter(None, (head, rest, traceback))).rstrip()
        return "\n    ".join(map(printable, text.split("\n")))


def _word(text: str) -> str:
    return text if text.isprintable() and " " not in text else repr(text)


class LogWriter(logging.Handler):
    """Formats and writes entries in batches on a thread, so that their slow reader stalls no request."""

    def __init__(self, stream: TextIO, formatter: logging.Formatter) -> None:
        super().__init__()
        self.setFormatter(formatter)
        self._stream = stream
        self._waiting: deque[logging.LogRecord | threading.Event] = deque()
        self._dropped = 0
        self._reported = 0
        self._job = Periodic("log", None, self._write)
        self._job.start()

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._waiting) < MOST_WAITING:
            self._waiting.append(record)
        else:
            self._dropped += 1
        self._job.wake()

    def flush(self) -> None:
        """Waits for all that was logged so far, but not for a reader that has stopped."""
        if self._job.is_alive():
            self._waiting.append(written := threading.Event())
            self._job.wake()
            written.wait(_PATIENCE)

    def close(self) -> None:
        self._job.finish()
        self._job.join(_PATIENCE)
        super().close()

    def _write(self) -> None:
        batch = [self._waiting.popleft() for _ in range(len(self._waiting))]
        records = [item for item in batch if isinstance(item, logging.LogRecord)]
        if lost := self._dropped - self._reported:
            self._reported += lost
            message = "%d entries were dropped, because the log was not read fast enough."
            records.append(logging.LogRecord(__name__, logging.WARNING, "", 0, message, (lost,), None))
        if text := "".join(map(self._line, records)):
            with suppress(OSError, ValueError):  # The stream is closed, so there is nowhere to say so.
                self._stream.write(text)
                self._stream.flush()
        for item in batch:
            if isinstance(item, threading.Event):
                item.set()
        if not self._job.finishing:
            time.sleep(_EVERY)  # In which the next batch gathers.

    def _line(self, record: logging.LogRecord) -> str:
        try:
            return f"{self.format(record)}\n"
        except Exception:  # noqa: BLE001 - One bad entry must not cost the others.
            self.handleError(record)
            return ""
