"""Keeps secrets out of records."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus

from gateway.core.json import as_text, encode, leaves

MASK = "[masked]"
BUILT_IN = (
    "password",
    "passwd",
    "passphrase",
    "secret",
    "token",
    "api_key",
    "access_key",
    "secret_key",
    "private_key",
    "authorization",
    "cookie",
    "credential",
    "credentials",
)
_CONTAINERS = dict, list
_SHORT = 4
_MOST_SECRETS = 200
_BETWEEN, _GAP = "\ud800", "\ud801"
"""Halves of surrogate pairs, which no valid text has."""
_PAIR = re.compile(r"""(?<![\w-])([\w-]{1,64})(?:\\*["']\s*[=:]\s*| *[=:] *)""")
_VALUE = re.compile(
    r"""
    "(?:[^"\\]|\\.)*+"? | '(?:[^'\\]|\\.)*+'?   # a quoted string
    | [\[{\\].*                                 # a structure, or JSON inside JSON: all the rest goes
    | (?:(?:Bearer|Basic)\ )?[^\s&,;]+
    """,
    re.DOTALL | re.VERBOSE,
)
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,256}:)[^\s/@]{1,256}@")


def _plain(key: str) -> str:
    return "".join(filter(str.isalnum, key.casefold()))


class Mask:
    """Knows which keys are secret. A key matches by its ending, whatever its case and separators."""

    def __init__(
        self, keys: Iterable[str] = (), built_in: Iterable[str] = BUILT_IN, most_secrets: int = _MOST_SECRETS
    ) -> None:
        """With more secrets than `most_secrets` to take out of a text, all of it is masked."""
        self._most = most_secrets
        endings = tuple(filter(None, map(_plain, (*built_in, *keys))))
        self.covers = lru_cache(maxsize=4096)(lambda key: _plain(key).endswith(endings))

    def secrets(self, value: object) -> set[str]:
        """The values under secret keys, at any depth."""
        found: set[str] = set()
        pending = [value]
        while pending:
            item = pending.pop()
            if isinstance(item, list):
                pending += item
            elif isinstance(item, dict):
                for key, child in item.items():
                    if self.covers(key):
                        found.update(as_text(leaf) for leaf in leaves(child) if _may_be_secret(leaf))
                    elif isinstance(child, _CONTAINERS):
                        pending.append(child)
        return found

    def quoted(self, text: str) -> set[str]:
        """The strings and numbers under secret keys in text that is, or was meant to be, JSON."""
        if not _may_have_pairs(text):
            return set()
        values = (text[start:end] for start, end in self._paired(text))
        found = (value.strip("\"'}]") for value in values if value[0] in "\"'0123456789")
        return {secret for secret in found if len(secret) >= _SHORT}

    def value(self, value: Any, secrets: set[str]) -> Any:
        """A copy with secret keys masked, and with `secrets` taken out of everything else."""
        if not secrets:
            return self._copy(value, secrets, {})
        texts = [leaf for leaf in leaves(value) if isinstance(leaf, str)]
        return self._copy(value, secrets, _without(texts, secrets, self._most))

    def text(self, text: str, secrets: set[str]) -> str:
        """Free text without `secrets`, however they are escaped, and without anything like `token=…`."""
        return str(self.value(text, secrets))

    def _copy(self, value: Any, secrets: set[str], cleaned: dict[str, str]) -> Any:
        if isinstance(value, str):
            text = cleaned.get(value, value)
            return self._without_pairs(text) if _may_have_pairs(text) else text
        if isinstance(value, dict):
            return {k: MASK if self.covers(k) else self._copy(v, secrets, cleaned) for k, v in value.items()}
        if isinstance(value, list):
            return [self._copy(item, secrets, cleaned) for item in value]
        return MASK if secrets and len(text := as_text(value)) >= _SHORT and text in secrets else value

    def _without_pairs(self, text: str) -> str:
        if "@" in text:
            text = _URL_PASSWORD.sub(rf"\1{MASK}@", text)
        pieces, done = [], 0
        for start, end in self._paired(text):
            pieces.append(text[done:start])
            done = end
        return MASK.join([*pieces, text[done:]])

    def _paired(self, text: str) -> Iterator[tuple[int, int]]:
        """Where the values that follow secret keys start and end."""
        done = 0
        for pair in _PAIR.finditer(text):
            if pair.start() < done or not self.covers(pair[1]) or text.startswith(MASK, pair.end()):
                continue
            if value := _VALUE.match(text, pair.end()):
                yield value.span()
                done = value.end()


def _may_have_pairs(text: str) -> bool:
    return ":" in text or "=" in text


def _may_be_secret(leaf: object) -> bool:
    return leaf not in (None, "") and not isinstance(leaf, bool)


def _without(texts: list[str], secrets: set[str], most: int) -> dict[str, str]:
    """Each text without the secrets. They are searched as one, so that many small texts cost no more."""
    if len(secrets) > most or not texts:  # The time would grow with the square of the input.
        return dict.fromkeys(texts, MASK)
    joined = _BETWEEN.join(text.replace(_BETWEEN, "?") for text in texts)
    words = []
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) < _SHORT:
            words.append(re.escape(secret))
        elif len(secret) <= len(joined):
            for spelling in _spellings(secret):
                joined = joined.replace(spelling, _GAP)
    if words:  # Only as words: "1" must not eat every digit.
        joined = re.sub(rf"(?<!\w)(?:{'|'.join(words)})(?!\w)", _GAP, joined)
    return dict(zip(texts, joined.replace(_GAP, MASK).split(_BETWEEN), strict=True))


def _spellings(secret: str) -> set[str]:
    escaped = (spelled[1:-1] for spelled in (encode(secret).decode(), json.dumps(secret), repr(secret)))
    return {secret, quote(secret), quote(secret, safe=""), quote_plus(secret), *escaped}
