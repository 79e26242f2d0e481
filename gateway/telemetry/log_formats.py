"""How the log reads: for people on a terminal, JSON elsewhere, and masked whoever wrote the entry."""

import json
import logging
from datetime import UTC, datetime

from gateway.core.json import JsonObject
from gateway.core.masking import Mask
from gateway.core.text import printable

_NOT_FIELDS = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime", "color_message"}


class _MaskingFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__()
        self._mask = Mask()

    def fields(self, record: logging.LogRecord) -> JsonObject:
        """The message, the traceback and whatever was passed as `extra`."""
        fields = {"message": record.getMessage()} | {
            key: value if isinstance(value, int | float) else str(value)
            for key, value in vars(record).items()
            if key not in _NOT_FIELDS and value is not None and value != ""
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        masked: JsonObject = self._mask.value(fields, set())
        return masked


class JsonFormatter(_MaskingFormatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        head = {"time": time, "level": record.levelname.lower(), "logger": record.name}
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
