"""How long another service asks us to wait."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime


def retry_after(headers: Mapping[str, str]) -> float | None:
    """In seconds, by `Retry-After` as a number or a date, or by OpenAI's `retry-after-ms`."""
    seconds = math.nan
    with suppress(ValueError, OverflowError):
        if milliseconds := headers.get("retry-after-ms"):
            seconds = float(milliseconds) / 1000
        elif text := headers.get("retry-after"):
            seconds = parsedate_to_datetime(text).timestamp() - time.time() if ":" in text else float(text)
    return max(seconds, 0.0) if math.isfinite(seconds) else None
