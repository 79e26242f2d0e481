"""Text that somebody else wrote: how it is read, kept and shown."""

import json


def encodable(text: str) -> str:
    """`text` with a question mark for each lone surrogate, which UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


def printable(text: str) -> str:
    """`text` with line breaks, direction marks and other invisible characters spelled out as JSON does."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)


def comma_separated(text: str) -> tuple[str, ...]:
    """Only commas divide the names, since a provider's group may have a space in its own."""
    return tuple(filter(None, map(str.strip, text.split(","))))


def cut(text: str, limit: int) -> str:
    """`text`, or its first `limit` bytes with a line that says so."""
    if len(text) * 4 <= limit or len(head := text[: limit + 1].encode()) <= limit:
        return text
    return f"{head[:limit].decode(errors='ignore')}\n[cut: longer than {limit} bytes]"
