"""Finds the hidden rounds that format 1 stored. Their keys are digests of texts that only clients have."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from gateway.core.chat import INSTRUCTIONS
from gateway.core.json import encode
from gateway.core.user import Caller
from gateway.store.base import MOST_MEMBERS, Documents
from gateway.turn.notes import UNKNOWN, Note, substance
from gateway.turn.transcript import (
    BLANKS,
    Exchange,
    Step,
    Transcript,
    call_ids,
    last_line_of,
    visible_text,
    without_reasoning,
)

_decode = msgspec.json.Decoder(Note).decode


async def fitting_notes(store: Documents, caller: Caller, transcript: Transcript) -> dict[int, list[Note]]:
    """By position. In format 1, `before` has the key of every earlier exchange."""
    keys = list(_keys(transcript, caller))
    stored = await store.recall(caller.user.id, list({key for _, key in keys}))
    fitting: dict[int, list[Note]] = {}
    before = ""
    for exchange, key in keys:
        if values := stored.get(key):
            notes = (note for note in map(_decode, values) if note.before.endswith(before))
            found = [_upgraded(note, exchange.path if note.before == before else "") for note in notes]
            fitting[exchange.position] = [UNKNOWN] if len(values) >= MOST_MEMBERS else found
        before += key
    return fitting


def _keys(transcript: Transcript, caller: Caller) -> Iterator[tuple[Exchange, str]]:
    exchanges = {exchange.position: exchange for exchange in transcript.exchanges if not exchange.question}
    header, seed = xxh3_64_intdigest(caller.conversation.encode()), 0
    for position, message in enumerate(transcript.messages):
        if position in exchanges:
            reply = encode(without_reasoning(visible_text(message)).strip(BLANKS)) + call_ids(message)
            yield exchanges[position], xxh3_64_hexdigest(reply, seed)
        elif message["role"] not in ("assistant", *INSTRUCTIONS):
            prompt = (last_line_of if caller.answers_on_last_line else visible_text)(message).strip(BLANKS)
            seed = xxh3_64_intdigest(encode(prompt), header)


def _upgraded(note: Note, path: str) -> Note:
    steps = [step for step in note.steps if isinstance(step, Step)]
    return replace(note, id=steps[-1].id, path=path, substance=substance(steps))
