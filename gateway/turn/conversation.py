"""Gives each conversation its own past: every turn is noted, and what its client never saw is stored."""

import asyncio
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.calls.question import Question
from gateway.calls.round import ERASED, Round, TurnPlace
from gateway.calls.round_store import RoundStore, StoredRound
from gateway.core.chat import AssistantMessage
from gateway.core.ids import random_hex
from gateway.core.json import JsonObject, digest, encode
from gateway.core.user import Caller
from gateway.store.base import MOST_MEMBERS, UPGRADED, Member
from gateway.store.write_behind import DELAY, WriteBehind
from gateway.turn import format1
from gateway.turn.notes import UNKNOWN, Note, agreed, match, substance
from gateway.turn.transcript import Exchange, Prompt, Step, Transcript, words_in

_ON_ITS_WAY = 5 * DELAY
"""Seconds after which a note that another worker made before this request is in the store."""

_LONGEST_ID = 128

_id_of = attrgetter("id")
_decode_note = msgspec.json.Decoder(Note).decode
_decode_step = msgspec.json.Decoder(Step).decode


def end_user_of(body: JsonObject) -> str:
    """A digest of the fields by which an application tells apart the people behind its one key."""
    metadata = body.get("metadata")
    in_metadata = metadata.get("user_id") if isinstance(metadata, dict) else None
    names = [body.get("user"), body.get("safety_identifier"), in_metadata]
    given = [str(name) for name in names if name not in (None, "")]
    return digest(list(dict.fromkeys(given)))[:16] if given else ""


def step_key(step_id: str) -> str:
    return f"step:{step_id}"


class Conversation(Struct):
    """What is known of the turns before this one. Positions are those of the client's messages."""

    id: str
    identified: bool
    """Whether a header or earlier turns gave the id. If not, it is a new one."""
    turn: int
    forked: bool
    plain: bool
    """Whether it is known that none of them hides anything."""
    parents: tuple[str, ...] = ()
    matched: dict[int, list[Note]] = {}
    """For each exchange that was found, every note that could be its own."""
    shortened: str = ""
    hidden: dict[int, list[Step]] = {}
    questions: dict[int, Note] = {}
    rounds: dict[str, StoredRound] = {}
    seen_waiting: dict[str, int] = {}
    """For a call, the last turn in which the model was told that it waits."""

    @classmethod
    def unknown(cls, caller: Caller, transcript: Transcript) -> "Conversation":
        header = caller.conversation
        named = header if len(header) <= _LONGEST_ID else digest(header)
        earlier = len(transcript.exchanges)
        plain = not (earlier or transcript.unanswered)
        return cls(named or random_hex(12), bool(header), earlier, forked=bool(earlier), plain=plain)

    def place(self, transcript: Transcript) -> TurnPlace:
        return TurnPlace(self.turn, self.parents, transcript.prompt)

    def replaces(self, round: Round, caller: Caller, transcript: Transcript) -> bool:
        """Whether the history shows that the turn of a round was edited or regenerated.

        That the round is missing shows nothing, since clients drop old messages.
        """
        asker, place = round.caller, round.place
        if round.id in self.rounds or (asker.end_user, asker.conversation) != (
            caller.end_user,
            caller.conversation,
        ):
            return False
        counted = bool(self.matched) or not transcript.has_replies
        if counted and round.conversation == self.id and place.number >= self.turn:
            return True
        # Or the turn before it is in the history, with another after it.
        prompts = [*(exchange.prompt for exchange in transcript.exchanges[1:]), None]
        return any(
            prompt != place.prompt
            and all(note.id in place.parents for note in self.matched[exchange.position])
            for exchange, prompt in zip(transcript.exchanges, prompts, strict=False)
            if exchange.position in self.matched
        )

    def take_results(self) -> None:
        """Bring the hidden rounds up to date with what has become of their calls."""
        for steps in self.hidden.values():
            for step in steps:
                if step.round in self.rounds:
                    step.take_results(self.rounds[step.round].round)


class Conversations:
    def __init__(self, rounds: RoundStore, write_behind: WriteBehind) -> None:
        self._rounds = rounds
        self._store = rounds.store
        self._write_behind = write_behind
        self._has_format_1 = True

    async def recall(self, caller: Caller, transcript: Transcript, follows: str) -> Conversation:
        """The past of a history that has an earlier turn."""
        conversation, exchanges = Conversation.unknown(caller, transcript), transcript.exchanges
        header = conversation.id if conversation.identified else ""
        matched = match(exchanges, await self._fitting(caller, transcript), header, follows)
        if matched and _rests_on_a_cut_match(exchanges[-1], matched, header, follows):
            await asyncio.sleep(_ON_ITS_WAY)
            matched = match(exchanges, await self._fitting(caller, transcript), header, follows)
        notes = {position: note for position, each in matched.items() if (note := agreed(each))}
        broken: dict[int, Note] = {}
        if matched:
            _continue(conversation, exchanges, matched)
        if transcript.unanswered or not (exchanges and _is_plain(matched.get(exchanges[-1].position))):
            broken = await self._broken_off(caller, transcript, matched)
        conversation.plain = not (broken or any(note.substance for each in matched.values() for note in each))
        if not conversation.plain:
            await self._restore(caller.user.id, conversation, dict(sorted((broken | notes).items())))
        return conversation

    async def keep(
        self,
        caller: Caller,
        conversation: Conversation,
        transcript: Transcript,
        prompt: Prompt,
        ending: AssistantMessage | Question,
        steps: Sequence[Step],
        stored: Collection[str],
        labels: tuple[str, ...] | None,
    ) -> str:
        """Note a turn, and store those of its steps that are not `stored`. Returns the note's id."""
        user, keep = caller.user.id, self._keep
        exchange = transcript.next_exchange(
            {"content": ending.text} if isinstance(ending, Question) else ending.wire()
        )
        note = Note(
            id=random_hex(6),
            path=exchange.path,
            depth=exchange.depth,
            before=transcript.before(exchange),
            parents=conversation.parents,
            conversation=conversation.id,
            by_header=bool(caller.conversation),
            forked=conversation.forked and bool(caller.conversation),
            turn=conversation.turn,
            steps=tuple(map(_id_of, steps)),
            substance=substance(steps),
            plain=conversation.plain and not steps and not exchange.question,
            waiting=tuple(prompt.waiting),
            shortened=prompt.shortened,
            labels=labels,
        )
        if isinstance(ending, Question):
            note = _with_question(note, ending)
            keep += max(approval["expires_at"] for approval in ending.approvals) - self._store.now()
        keys = [_whole_key(caller, exchange)]
        if exchange.question:  # Also a model's reply that only ends like one.
            note = replace(note, question=exchange.question, end_user=caller.end_user)
        elif exchange.depth:  # A first turn is the end of no longer history.
            keys.append(_end_key(caller, exchange))

        encoded = encode(note)
        notes = [Member(user, key, note.id, encoded, keep) for key in keys]
        if steps or labels is not None:  # With labels, a next turn that missed the note would get them all.
            members = [*_new_steps(user, steps, stored, keep), *notes]
            await (
                self._store.remember(*members)
                if isinstance(ending, Question)
                else self._write_behind.add_now(members)
            )
        else:
            for member in notes:
                self._write_behind.add(member)
        return note.id

    def keep_broken_off(
        self, caller: Caller, transcript: Transcript, steps: Sequence[Step], stored: Collection[str]
    ) -> None:
        """For a turn that ends without its reply, so that the model still learns what was done in it."""
        user, done = caller.user.id, [step for step in steps if step.results or step.round]
        note = Note(id=random_hex(6), steps=tuple(step.id for step in done), substance=substance(done))
        key = _opening_key(caller, transcript.opening)
        for member in (
            *_new_steps(user, done, stored, self._keep),
            Member(user, key, "", encode(note), self._keep),
        ):
            self._write_behind.add(member)

    async def load_steps(
        self, user: str, wanted: Iterable[Step | str]
    ) -> tuple[dict[str, Step], dict[str, StoredRound]]:
        """Those of the steps that are still there, with their results, and their stored rounds."""
        given = {each if isinstance(each, str) else each.id: each for each in wanted}
        steps = {step.id: step for step in given.values() if isinstance(step, Step)}
        if keys := [step_key(step_id) for step_id in given if step_id not in steps]:
            found = await self._write_behind.recall(user, keys)
            steps |= {step.id: step for step in (_decode_step(values[-1]) for values in found.values())}
        round_ids = list({step.round for step in steps.values() if step.round})
        rounds = await self._rounds.load(user, round_ids) if round_ids else []
        for stored in rounds:
            if not stored.round.settled:
                await stored.expire()
        by_id = {stored.round.id: stored for stored in rounds}
        for step in list(steps.values()):
            if step.round in by_id:
                step.take_results(by_id[step.round].round)
            elif step.round and not step.results:
                del steps[step.id]
        return steps, by_id

    async def questions(self, user: str, codes: list[str]) -> dict[str, str]:
        """The text of the latest question that ended with each code."""
        stored = await self._store.recall(user, codes)
        notes = ((code, _decode_note(value)) for code, values in stored.items() for value in values)
        return {code: note.question for code, note in notes if note.approvals}

    async def erase(self, user: str, step_ids: Sequence[str]) -> None:
        """Erase a turn's hidden rounds. Of a turn that waits for an answer, only the results go."""
        steps, rounds = await self.load_steps(user, step_ids)
        for stored in rounds.values():
            await stored.erase_results()
        members = [Member(user, step_key(step_id), "", b"", 0.0) for step_id in step_ids]
        if not all(stored.round.settled for stored in rounds.values()):
            blank = (
                replace(step, results=dict.fromkeys(step.results, ERASED), images={})
                for step in steps.values()
            )
            members = [Member(user, step_key(s.id), "", encode(s), self._keep) for s in blank if not s.round]
        await self._store.remember(*members)

    @property
    def _keep(self) -> float:
        return self._rounds.snapshots.current.settings.retention.hidden_rounds

    async def _fitting(self, caller: Caller, transcript: Transcript) -> dict[int, list[Note]]:
        """Every note that could be an exchange's, by position. It reads no more than it must."""
        if not (exchanges := transcript.exchanges):
            return {}
        *earlier, last = exchanges
        fitting = await self._whole(caller, [last])
        if _is_plain(fitting.get(last.position)):
            return fitting
        if known := bool(fitting):
            fitting |= await self._whole(caller, earlier)
            if all(exchange.question or exchange.position in fitting for exchange in earlier):
                return fitting

        ends = await self._ends(caller, transcript)
        if not known:  # Only a question and a first turn have a note by their history and none by their end.
            possible = [each for each in earlier if each.position in ends or each.question or not each.depth]
            fitting = await self._whole(caller, possible)
        self._has_format_1 = self._has_format_1 and await self._store.find(UPGRADED) is not None
        older = await format1.fitting_notes(self._store, caller, transcript) if self._has_format_1 else {}
        for position, notes in (*ends.items(), *older.items()):
            fitting.setdefault(position, []).extend(notes)
        return fitting

    async def _ends(self, caller: Caller, transcript: Transcript) -> dict[int, list[Note]]:
        keys = [_end_key(caller, exchange) for exchange in transcript.exchanges]
        found = await self._write_behind.recall(caller.user.id, list(set(keys)))
        return {
            each.position: _end_notes(each, found[key], transcript.before(each))
            for each, key in zip(transcript.exchanges, keys, strict=True)
            if key in found
        }

    async def _whole(self, caller: Caller, exchanges: Sequence[Exchange]) -> dict[int, list[Note]]:
        keys = [_whole_key(caller, exchange) for exchange in exchanges]
        found = await self._write_behind.recall(caller.user.id, keys)
        return {
            each.position: _whole_notes(each, found[key], caller)
            for each, key in zip(exchanges, keys, strict=True)
            if key in found
        }

    async def _broken_off(
        self, caller: Caller, transcript: Transcript, matched: Collection[int]
    ) -> dict[int, Note]:
        """The turns that have no reply in the history, or only a part of one, by their prompt's position."""
        openings = transcript.unanswered | {
            exchange.position - 1: transcript.opening_of(exchange)
            for exchange in transcript.exchanges[0 if matched else -1 :]
            if exchange.position not in matched
            and transcript.messages[exchange.position - 1]["role"] != "assistant"
        }
        keys = {position: _opening_key(caller, opening) for position, opening in openings.items()}
        found = await self._write_behind.recall(caller.user.id, list(keys.values()))
        return {position: _decode_note(found[key][-1]) for position, key in keys.items() if key in found}

    async def _restore(self, user: str, conversation: Conversation, notes: dict[int, Note]) -> None:
        wanted = [step for note in notes.values() for step in note.steps]
        steps, conversation.rounds = await self.load_steps(user, wanted)
        for position, note in notes.items():
            conversation.shortened = note.shortened or conversation.shortened
            conversation.seen_waiting |= dict.fromkeys(note.waiting, position)
            ids = [step if isinstance(step, str) else step.id for step in note.steps]
            found = [steps[step_id] for step_id in ids if step_id in steps]
            # A reply gives way only to all of its rounds. A turn that broke off has no reply to lose.
            if found and (len(found) == len(ids) or position not in conversation.matched):
                conversation.hidden[position] = found
                if note.approvals:
                    conversation.questions[position] = note


def _is_plain(notes: Sequence[Note] | None) -> bool:
    return bool(notes) and all(note.plain for note in notes or ())


def _new_steps(user: str, steps: Sequence[Step], stored: Collection[str], keep: float) -> list[Member]:
    return [
        Member(user, step_key(step.id), "", encode(step), keep) for step in steps if step.id not in stored
    ]


def _opening_key(caller: Caller, opening: str) -> str:
    return f"broken:{caller.end_user}:{opening}"


def _whole_key(caller: Caller, exchange: Exchange) -> str:
    return exchange.key if exchange.question else f"turn:{caller.end_user}:{exchange.path}"


def _end_key(caller: Caller, exchange: Exchange) -> str:
    return f"end:{caller.end_user}:{exchange.key}"


def _with_question(note: Note, question: Question) -> Note:
    """A question that is asked again in the same words keeps its one note."""
    return replace(
        note,
        id=digest(question.text)[:12],
        asked=question.asked,
        approvals=tuple(approval["id"] for approval in question.approvals),
    )


def _whole_notes(exchange: Exchange, values: Sequence[bytes], caller: Caller) -> list[Note]:
    notes = list(map(_decode_note, values))
    if not exchange.question:
        return notes
    text = words_in(exchange.question)
    own = (note for note in notes if note.end_user in (None, caller.end_user))
    fitting = [note for note in own if text.endswith(words_in(note.question))]
    return [note for note in fitting if note.approvals][:1] or fitting


def _end_notes(exchange: Exchange, values: Sequence[bytes], before: str) -> list[Note]:
    notes = map(_decode_note, values)
    fitting = [note for note in notes if note.depth > exchange.depth and note.before.endswith(before)]
    return [*fitting, UNKNOWN] if len(values) >= MOST_MEMBERS else fitting


def _rests_on_a_cut_match(last: Exchange, matched: dict[int, list[Note]], header: str, follows: str) -> bool:
    """Whether the history may be a new chat's, whose own note another worker has yet to write."""
    newest = matched.get(last.position, ())
    own = last.question or any(
        note.path == last.path or note.id == follows or (note.by_header and note.conversation == header)
        for note in newest
    )
    return bool(newest) and not own and any(note.steps for notes in matched.values() for note in notes)


def _continue(
    conversation: Conversation, exchanges: Sequence[Exchange], matched: dict[int, list[Note]]
) -> None:
    """Take the id and the count of turns from the newest turn that was found."""
    position, notes = next(reversed(matched.items()))
    conversation.matched = matched
    since = sum(exchange.position > position for exchange in exchanges)
    conversation.turn = max(conversation.turn, *(note.turn + 1 + since for note in notes))
    conversation.parents = () if since else tuple(note.id for note in notes)
    if not conversation.identified and len(ids := {note.conversation for note in notes}) == 1 and all(ids):
        conversation.id, conversation.identified = ids.pop(), True
    conversation.forked = any(
        note.forked or not note.by_header or note.conversation != conversation.id for note in notes
    )
