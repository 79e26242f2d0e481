"""What is noted of each turn, and which notes a history leads to. It is pure.

A note is found by the digest of its whole history. Where a client has dropped old messages, it is found by
its own exchange, and the exchanges before that must agree as far as they are still there.
"""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from gateway.core.json import digest
from gateway.store.base import MOST_MEMBERS
from gateway.turn.transcript import Exchange, Step


class Note(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str = ""
    path: str = ""
    depth: int = 0
    before: str = ""
    """These three say which history the client sent."""
    parents: tuple[str, ...] = ()
    """The note of the turn before, or all that could have been it."""
    conversation: str = ""
    by_header: bool = False
    """The request itself named the conversation."""
    forked: bool = False
    """Its conversation began with turns that were made under another header, or none."""
    turn: int = 0
    """How many turns the conversation had before, whether or not the client still sent them."""
    steps: tuple[Step | str, ...] = ()
    """The ids of its hidden rounds. Format 1 has the rounds themselves here."""
    substance: str = ""
    """The same for two turns that hide the same."""
    plain: bool = False
    """Nothing is hidden behind any message of its history, so a later turn need read no other note."""
    waiting: tuple[str, ...] = ()
    shortened: str = ""
    """Where the `Prompt` stood."""
    labels: tuple[str, ...] | None = None
    """All that the conversation had after this turn. None if the policy had none to follow."""
    question: str = ""
    asked: tuple[str, ...] = ()
    approvals: tuple[str, ...] = ()
    end_user: str | None = None
    """These four are for a turn that ended like a question. Format 1 did not know the last."""


UNKNOWN = Note(id="?", substance="?")
"""Stands for notes that may be missing. It agrees with no other."""


def match(
    exchanges: Sequence[Exchange], fitting: Mapping[int, list[Note]], header: str, follows: str
) -> dict[int, list[Note]]:
    """For each exchange that has notes, those that could be its own. `fitting` has all, by position.

    It goes from the newest to the oldest, since each turn knows which one it followed.
    """
    matched: dict[int, list[Note]] = {}
    parents, cut = {follows} if follows else set(), False
    for exchange in reversed(exchanges):
        if notes := fitting.get(exchange.position):
            notes = _linked(notes, parents) or _narrowed(notes, exchange.path, header, cut=cut)
            matched[exchange.position] = notes
            known = all(note.parents for note in notes)
            parents = {parent for note in notes for parent in note.parents} if known else set()
            cut = any(note.path != exchange.path for note in notes if note is not UNKNOWN)
    return dict(reversed(matched.items()))


def agreed(notes: Sequence[Note]) -> Note | None:
    """One of the notes, unless they hide different things."""
    return notes[0] if len({note.substance for note in notes}) == 1 and notes[0] is not UNKNOWN else None


def substance(steps: Sequence[Step]) -> str:
    """The same for two turns with the same words, calls and results, whatever the ids of their calls."""
    rounds = []
    for step in steps:
        calls = [(call.name, call.arguments, step.results.get(call.id)) for call in step.message.calls]
        rounds.append((step.message.content, step.message.extra, calls))
    return digest(rounds)[:16] if steps else ""


def _linked(notes: list[Note], parents: Collection[str]) -> list[Note]:
    found = [note for note in notes if note.id in parents and note is not UNKNOWN]
    return [*found, UNKNOWN] if 0 < len(found) < len(parents) else found


def _narrowed(notes: list[Note], path: str, header: str, *, cut: bool) -> list[Note]:
    """A match of the whole history beats one of its end, unless a later turn shows that its start is gone."""
    own = [note for note in notes if note.by_header and note.conversation == header]
    if own and not any(note.forked for note in own):
        notes = own
    whole = [] if cut else [note for note in notes if note.path == path]
    if len(whole) >= MOST_MEMBERS:
        return [*whole, UNKNOWN]
    if own and whole:  # A fork may have come back to words that its past has too.
        return [note for note in own if note.path == path] or [*whole, *own]
    return whole or notes
