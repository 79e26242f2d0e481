"""The options that several commands share, and how their values are read."""

import sys
import time
from argparse import ArgumentParser, ArgumentTypeError
from datetime import UTC, date, datetime
from pathlib import Path

from gateway.config.values import parse_duration
from gateway.core.text import comma_separated


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config",
        nargs="?",
        type=Path,
        default="gateway.yaml",
        metavar="gateway.yaml",
        help="the config; default: the one in this folder",
    )


def add_limit(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--limit",
        type=lambda word: sys.maxsize if word == "all" else count(word),
        default=50,
        help='how many of the newest, or "all"; default: 50',
    )


def add_policy_options(parser: ArgumentParser) -> None:
    parser.add_argument("--policy", type=Path, help="a policy in place of the one that the config names")
    parser.add_argument(
        "--offline", action="store_true", help="reach no source of tools, and need no secrets"
    )


def text(word: str) -> str:
    try:
        word.encode()
    except UnicodeError:
        raise ArgumentTypeError("should be UTF-8 text") from None
    return word


def names(words: str) -> tuple[str, ...]:
    return comma_separated(text(words))


def count(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise ArgumentTypeError("should be a whole number, 1 or more")
    return int(word)


def port(word: str) -> int:
    if not word.isdecimal() or int(word) > 65535:
        raise ArgumentTypeError("should be a whole number up to 65535")
    return int(word)


def moment(word: str) -> float:
    """A time from `2h`, which is that long ago, or from a date or time in ISO 8601."""
    try:
        at = datetime.fromisoformat(word)
    except ValueError:
        try:
            return time.time() - parse_duration(word)
        except ValueError:
            raise ArgumentTypeError(
                "should be an age such as 2h or 7d, or a time such as 2027-01-31 or 2027-01-31T09:00"
            ) from None
    return at.replace(tzinfo=at.tzinfo or UTC).timestamp()


def last_moment(word: str) -> float:
    """Like `moment`, but a date includes its whole day."""
    try:
        return moment(f"{date.fromisoformat(word)}T23:59:59.999")
    except ValueError:
        return moment(word)
