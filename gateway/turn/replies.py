"""Reads a user's message as an answer to a question."""

import re

from msgspec import Struct

from gateway.calls.call import APPROVAL_ID
from gateway.core.chat import text_of
from gateway.core.json import JsonObject
from gateway.core.units import KIB
from gateway.policy.words import Words

_LONGEST = 16 * KIB
_STOPS = ".!。！ \t\r\n"  # noqa: RUF001
_SEPARATOR = re.compile(r"\s*[-–—]\s+|[\s,.:;!。，、！]+|$")  # noqa: RUF001
_ID = re.compile(rf"\(?({APPROVAL_ID.pattern})\)?(?!\w)", re.IGNORECASE | re.ASCII)


class UserReply(Struct, frozen=True):
    approved: bool
    reason: str = ""
    approval_id: str | None = None
    """None for a bare yes or no, which answers the question before it."""


def read_reply(message: JsonObject, words: Words, *, last_line: bool) -> UserReply | None:
    """`yes`, `no [reason]`, `approve ID` or `deny ID [reason]`. Anything else is not an answer."""
    content = message.get("content")
    if message["role"] != "user":
        return None
    if last_line:
        text = last_line_of(content)
    elif isinstance(content, list) and not all(isinstance(p, dict) and "text" in p for p in content):
        return None
    else:
        text = text_of(content)
    text = text.strip()
    if len(text) > _LONGEST:
        return None

    for approved, verbs in (True, words.approve), (False, words.deny):
        if (rest := _after(text, verbs)) and (named := _ID.match(rest)):
            reason = _after(rest, (named[0],))
            if not approved or reason == "":
                return UserReply(approved, reason or "", named[1].upper())
    if (reason := _after(text, words.no)) is not None:
        return UserReply(False, reason)
    if any(
        len(text) < len(word) + 8 and text.rstrip(_STOPS).casefold() == word.casefold() for word in words.yes
    ):
        return UserReply(True)
    return None


def last_line_of(content: object) -> str:
    return text_of(content[-1:] if isinstance(content, list) else content).rstrip().rpartition("\n")[2]


def _after(text: str, words: tuple[str, ...]) -> str | None:
    """The rest of `text`, if it opens with one of the words."""
    for word in words:
        if text[: len(word)].casefold() == word.casefold() and (gap := _SEPARATOR.match(text, len(word))):
            return text[gap.end() :]
    return None
