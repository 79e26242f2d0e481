"""Suggests what a name that does not exist was meant to be."""

from collections.abc import Collection
from difflib import get_close_matches

_MOST_LISTED = 12


def nearest(name: str, known: Collection[str]) -> str | None:
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    matches = get_close_matches(name.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggestion(name: str, known: Collection[str]) -> str:
    """`; did you mean "…"?`, or else the choices if they are few."""
    if match := nearest(name, known):
        return f'; did you mean "{match}"?'
    return f"; the choices are {', '.join(sorted(known))}" if 0 < len(known) <= _MOST_LISTED else ""
