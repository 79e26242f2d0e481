"""Reads what a request says to the gateway's questions, and acts on it."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

from msgspec import Struct

from gateway.calls.approval import APPROVAL_ID
from gateway.calls.approvals import Answer, Approvals, Held, held_in
from gateway.calls.question import inert
from gateway.calls.round import Round
from gateway.calls.round_store import RoundStore, StoredRound
from gateway.core.chat import INSTRUCTIONS, text_of
from gateway.core.errors import NotFound
from gateway.core.json import JsonObject
from gateway.core.units import KIB
from gateway.core.user import Caller
from gateway.policy.words import Words
from gateway.runtime.context import RequestContext
from gateway.turn.conversation import Conversation
from gateway.turn.events import PARAGRAPH
from gateway.turn.request import TurnRequest
from gateway.turn.transcript import Transcript

_LONGEST = 16 * KIB
_STOPS = ".!。！ \t\r\n"  # noqa: RUF001
_SEPARATOR = re.compile(r"\s*[-–—]\s+|[\s,.:;!。，、！]+|$")  # noqa: RUF001
_ID = re.compile(rf"\(?({APPROVAL_ID.pattern})\)?(?!\w)", re.IGNORECASE | re.ASCII)

_WRAPPING_ENDS = ("</context>", "</attached_files>")
_DOCUMENTS_OPEN = "Attached document(s):\n```"
"""Open WebUI ends its wrapping with a tag, and LibreChat with the fence that this opens."""

_NOTE_OPENS = re.compile(r"\s*<([a-z]{1,32}[_-][\w-]{1,64})[ >]")
"""Agents tell the model of their surroundings in blocks such as <environment_context>."""


class UserReply(Struct, frozen=True):
    approved: bool
    reason: str = ""
    approval_id: str | None = None
    """None for a bare yes or no, which answers the question before it."""
    always: bool = False


def read_reply(message: JsonObject, words: Words, *, last_line: bool) -> UserReply | None:
    """`yes`, `always`, `no [reason]`, `approve ID` or `deny ID [reason]`. Anything else is not an answer."""
    text = _own_words(message, wrapped=last_line).strip()
    if len(text) > _LONGEST or not text.casefold().startswith(words.openings):
        return None
    for approved, verbs in (True, words.approve), (False, words.deny):
        if (rest := _after(text, verbs)) and (named := _ID.match(rest)):
            reason = _after(rest, (named[0],))
            if not approved or reason == "":
                return UserReply(approved, reason or "", named[1].upper())
    if (reason := _after(text, words.no)) is not None:
        return UserReply(False, reason)
    for always, spellings in (False, words.yes), (True, words.always):
        rest = _after(text.rstrip(_STOPS), spellings)
        if rest == "" or (rest and _after(rest, words.polite) == ""):
            return UserReply(True, always=always)
    return None


def user_words(message: JsonObject) -> str:
    """What the user typed in a message, without what any front end put around it."""
    return "" if _is_aside(message) else _own_words(message, wrapped=True).strip()


def is_wrapped(text: str) -> bool:
    """Whether a front end has put documents into it."""
    return _DOCUMENTS_OPEN in text or any(end in text for end in _WRAPPING_ENDS)


def _own_words(message: JsonObject, *, wrapped: bool) -> str:
    """What the user typed, without what their front end put around it. Empty if that is not all text."""
    content = message.get("content")
    if message["role"] != "user":
        return ""
    if isinstance(content, list):
        if not (wrapped or all(isinstance(part, dict) and "text" in part for part in content)):
            return ""
        content = [part for part in content if not _is_note(text_of([part]))]
    text = text_of(content)
    if wrapped:
        for end in ("\n```",) if text.startswith(_DOCUMENTS_OPEN) else _WRAPPING_ENDS:
            text = text.rpartition(end)[2]
    return text


def _is_note(text: str) -> bool:
    opening = _NOTE_OPENS.match(text)
    return opening is not None and text.rstrip().endswith(f"</{opening[1]}>")


def _after(text: str, words: tuple[str, ...]) -> str | None:
    """The rest of `text`, if it opens with one of the words."""
    for word in words:
        if text[: len(word)].casefold() == word.casefold() and (gap := _SEPARATOR.match(text, len(word))):
            return text[gap.end() :]
    return None


class Answers:
    """The answers in one request."""

    def __init__(
        self,
        approvals: Approvals,
        context: RequestContext,
        request: TurnRequest,
        transcript: Transcript,
        conversation: Conversation,
    ) -> None:
        self.withdrawn: list[Held] = []
        """The user's calls that this request withdrew. They must be told."""
        self._changed_mind = False
        """The answer is the opposite of one that was given before, so it was edited."""
        self._approvals = approvals
        self._context = context
        self._words = context.snapshot.policy.words
        self._request = request
        self._messages = request.messages
        self._transcript = transcript
        self._conversation = conversation
        # A last message of the assistant's that the gateway never gave is the start of the reply to come.
        last = len(self._messages) - 1
        prefilled = (
            last >= 0 and self._messages[last]["role"] == "assistant" and last not in conversation.matched
        )
        self._end = last if prefilled else last + 1

    async def handle_answer(self, *, may_withdraw: bool) -> StoredRound | str | None:
        """The round to go on from; or the gateway's own reply; or None, if the user gave no answer."""
        if self._request.answers:
            return await self._by_id(self._request.answers)
        reply = self._reply_at(self._last_before(self._end))
        if reply and reply.approval_id:
            return await self._by_id([Answer((reply.approval_id,), reply.approved, reply.reason)])
        if not self._conversation.hidden:  # So nothing was asked.
            return None

        position = next(
            (each.position for each in reversed(self._transcript.exchanges) if each.position < self._end), -1
        )
        if not (question := self._conversation.questions.get(position)):
            return await self._not_yet_asked(position, may_withdraw=may_withdraw)
        stored = self._conversation.rounds.get(self._conversation.hidden[position][-1].round)
        since = list(self._spoken(range(position + 1, self._end)))
        if stored is None or not since:
            return stored
        if (reply := self._reply_to(position)) and self._repeats_of(position, reply) == since:
            ids = question.asked if reply.approved else question.asked or question.approvals
            opposite = "rejected" if reply.approved else "approved"
            self._changed_mind = any(held_in(stored.round)[id].approval.status == opposite for id in ids)
            await self._answer(stored, Answer(ids, reply.approved, reply.reason, reply.always))
            return stored
        if may_withdraw and not question.asked and self._asks_now(stored):
            return stored
        if may_withdraw:
            self.withdrawn += await self._approvals.withdraw_unanswered(stored, question.asked)
        return None

    async def withdraw_replaced(self, rounds: RoundStore, answered: StoredRound | None) -> None:
        """After an edit or "regenerate", the calls that wait in the turns that are gone must not run.

        An answer that is only sent again leads to the same later rounds as it did before, so those stay.
        """
        caller = self._context.caller
        kept = answered.round.turn_id if answered and not self._changed_mind else None
        async for stored in rounds.unsettled(owner=caller.user.id):
            if stored.round.turn_id != kept and self._conversation.replaces(
                stored.round, caller, self._transcript
            ):
                self.withdrawn += await self._approvals.withdraw_replaced(stored)

    def positions(self, *, resumed: bool) -> set[int]:
        """Those of the messages that were answers, now or in earlier turns. The model sees none of them."""
        if not (resumed or self._conversation.hidden):
            return set()
        found: set[int | None] = set()
        for position in [*self._conversation.hidden, *([self._end] if resumed else [])]:
            before = self._last_before(position)
            if (reply := self._reply_at(before)) and reply.approval_id:
                found.add(before)
        for position in self._conversation.questions.keys() - self._request.answered:
            if reply := self._reply_to(position):
                found.update(self._repeats_of(position, reply))
        return {position for position in found if position is not None}

    async def _not_yet_asked(self, position: int, *, may_withdraw: bool) -> StoredRound | None:
        """A round that has streamed a call of the client's asks its question when the result comes back."""
        steps = self._conversation.hidden.get(position)
        stored = self._conversation.rounds.get(steps[-1].round) if steps else None
        if stored is None or stored.round.settled:
            return None
        since = self._spoken(range(position + 1, len(self._messages)))
        if {self._messages[later]["role"] for later in since} == {"tool"}:
            return stored
        if may_withdraw:
            self.withdrawn += await self._approvals.withdraw_unanswered(stored, held_in(stored.round))
        return None

    async def _by_id(self, answers: Sequence[Answer]) -> StoredRound | str:
        """The asker goes on with the conversation. An approver learns the outcome, and nothing more."""
        caller, own, lines = self._context.caller, None, []
        for answer in answers:
            [approval_id] = answer.ids
            try:
                stored = await self._approvals.open(caller.user, approval_id)
            except NotFound:
                stored = None
            if stored is None or _is_anothers(stored.round, caller):
                lines.append(self._words.not_found.format(id=inert(approval_id[:64])))
                continue
            await self._answer(stored, answer)
            held = held_in(stored.round)[approval_id]
            own = stored if stored.round.caller.user.id == caller.user.id else own
            lines.append(
                self._words.answered.format(summary=inert(held.approval.summary), outcome=held.outcome)
            )
        return own or PARAGRAPH.join(lines)

    async def _answer(self, stored: StoredRound, answer: Answer) -> None:
        with self._context.waiting():
            withdrawn = await self._approvals.answer(self._context, stored, answer, "chat")
        if stored.round.caller.user.id == self._context.caller.user.id:
            self.withdrawn += withdrawn or ()

    def _repeats_of(self, question: int, reply: UserReply) -> list[int]:
        """The reply to a question, and the same again: a front end keeps a message that met an error."""
        later = self._spoken(range(question + 1, self._end))
        return list(takewhile(lambda position: self._reply_at(position) == reply, later))

    def _asks_now(self, stored: StoredRound) -> bool:
        """A call that waited for a connection meets the policy afterwards, and that may ask the user."""
        user = self._context.caller.user
        return any(self._approvals.asks_for(held, user, "chat") for held in held_in(stored.round).values())

    def _reply_to(self, question: int) -> UserReply | None:
        """Where the user was asked nothing, "No rush" is small talk, and only a bare no takes a call back."""
        reply = self._reply_at(self._first_after(question))
        if reply and reply.reason and not (reply.approval_id or self._conversation.questions[question].asked):
            return None
        return None if reply and reply.always and not self._may_remember(question) else reply

    def _may_remember(self, question: int) -> bool:
        stored = self._conversation.rounds.get(self._conversation.hidden[question][-1].round)
        return stored is not None and any(
            held.approval.may_remember for held in held_in(stored.round).values()
        )

    def _reply_at(self, position: int | None) -> UserReply | None:
        if position is None:
            return None
        last_line = self._context.caller.answers_on_last_line
        return read_reply(self._messages[position], self._words, last_line=last_line)

    def _last_before(self, position: int) -> int | None:
        return next(self._spoken(range(position - 1, -1, -1)), None)

    def _first_after(self, position: int) -> int | None:
        return next(self._spoken(range(position + 1, len(self._messages))), None)

    def _spoken(self, positions: range) -> Iterator[int]:
        """Those of the messages that are neither instructions nor a front end's notes."""
        return (position for position in positions if not _is_aside(self._messages[position]))


def _is_anothers(round: Round, caller: Caller) -> bool:
    """Of another person behind the same key. A round of format 1 has no conversation, and names nobody."""
    asker = round.caller
    return asker.user.id == caller.user.id and asker.end_user != caller.end_user and bool(round.conversation)


def _is_aside(message: JsonObject) -> bool:
    if message["role"] != "user":
        return message["role"] in INSTRUCTIONS
    if isinstance(content := message.get("content"), list):
        return bool(content) and all(_is_note(text_of([part])) for part in content)
    return _is_note(text_of(content))
