"""Tables for a terminal. Control characters are spelled out, since a model wrote some of the text."""

from collections.abc import Sequence
from datetime import UTC, datetime

from gateway.core.json import as_text
from gateway.core.text import printable

_WIDEST_PADDING = 64
_WIDEST_VALUE = 100


def print_table(rows: Sequence[Sequence[str]], *, numbers: int = 0) -> None:
    """The last `numbers` columns are set to the right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [min(_WIDEST_PADDING, max(map(len, column))) for column in zip(*cells, strict=True)]
    left = len(widths) - numbers
    for row in cells:
        padded = (cell.ljust(widths[n]) if n < left else cell.rjust(widths[n]) for n, cell in enumerate(row))
        print("  ".join(padded).rstrip())


def time_cell(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S}"


def value_cell(value: object) -> str:
    text = as_text(value)
    return text if len(text) <= _WIDEST_VALUE else f"{text[: _WIDEST_VALUE - 3]}..."
