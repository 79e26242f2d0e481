"""The approval that a held call waits for, with its answers, as immutable data."""

import re
import secrets
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import force_setattr

from gateway.core.decision import Ask, Via
from gateway.core.user import Caller, User

Status = Literal["pending", "approved", "rejected", "expired", "withdrawn"]

# No I, O, 0 or 1, which people confuse. A letter, then a digit, so that no word or number looks like an id.
_LETTERS, _DIGITS = "ABCDEFGHJKLMNPQRSTUVWXYZ", "23456789"
APPROVAL_ID = re.compile(f"[{_LETTERS}][{_DIGITS}][{_LETTERS}{_DIGITS}]{{6}}")


def new_approval_id() -> str:
    return "".join(map(secrets.choice, [_LETTERS, _DIGITS, *[_LETTERS + _DIGITS] * 6]))


class StoredAnswer(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One person's yes or no to one ask."""

    by: Caller
    """With their credential, roles and claims, so that they can be judged again before the call runs."""
    ask: int | None
    """The position of the ask. None if the asker took back a call that asked them nothing."""
    rule: str = ""
    via: Via | None
    """None for an answer that format 1 stored."""
    approved: bool
    reason: str = ""
    always: bool = False
    """The yes also holds for the later calls that this rule asks about in the conversation."""
    at: float
    voided_at: float | None = None
    """When this yes stopped counting, because its sender could no longer have given it."""

    @property
    def counts(self) -> bool:
        """Whether it answers an ask, and has not been voided."""
        return self.ask is not None and self.voided_at is None


class Approval(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    summary: str
    asks: tuple[Ask, ...]
    """Empty once a wait for nothing but a connection is over. The policy may then ask under the same id."""
    asked_at: float
    policy_version: str = ""
    """Of the policy that asked. The call's own decision is that of the policy that judged it last."""
    answers: tuple[StoredAnswer, ...] = field(default=(), name="given")
    """Oldest first. They are only ever added, or marked as voided."""
    status: Status = "pending"
    closed_at: float | None = None
    repeats: str = ""
    """The earlier, identical write that the question warned of."""
    format1_answers: dict[int, str] | None = field(default=None, name="answers")
    """Who answered, by the position of the ask. Decoding turns these into `answers`."""

    def __post_init__(self) -> None:
        if self.format1_answers:
            force_setattr(self, "answers", _from_format1(self, self.format1_answers))
            force_setattr(self, "format1_answers", None)

    def approved_by(self, position: int) -> set[str]:
        """The people whose yes to an ask counts."""
        return {a.by.user.id for a in self.answers if a.ask == position and a.approved and a.counts}

    @property
    def open_asks(self) -> dict[int, Ask]:
        if self.status != "pending":
            return {}
        return {position: ask for position, ask in enumerate(self.asks) if self.missing(position)}

    def missing(self, position: int) -> int:
        """How many more people must say yes to an ask."""
        return max(self.asks[position].quorum - len(self.approved_by(position)), 0)

    @property
    def may_remember(self) -> bool:
        """Whether "always" is an answer to it."""
        return any(ask.remember for ask in self.asks)

    @property
    def remembered(self) -> set[str]:
        """The `remember` of each ask that got an "always"."""
        always = (
            answer.ask for answer in self.answers if answer.always and answer.approved and answer.counts
        )
        return {self.asks[position].remember for position in always if position is not None} - {""}

    @property
    def rules(self) -> tuple[str, ...]:
        """Every rule that asked."""
        return tuple(ask.rule for ask in self.asks if ask.rule)

    @property
    def answered_by(self) -> tuple[str, ...]:
        """The people who were asked and whose answer counts."""
        return tuple(dict.fromkeys(answer.by.user.id for answer in self.answers if answer.counts))

    @property
    def expires_at(self) -> float:
        return self.asked_at + min((ask.expires for ask in self.open_asks.values() or self.asks), default=0)

    @property
    def asks_people(self) -> bool:
        """Whether it is more than a wait for a connection."""
        return any(not ask.connect for ask in self.asks)

    @property
    def connecting(self) -> Ask | None:
        """The ask for a connection, while it waits for one."""
        return next((ask for ask in self.open_asks.values() if ask.connect), None)

    @property
    def approvers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(role for ask in self.asks for role in ask.approvers))


def _from_format1(approval: Approval, people: dict[int, str]) -> tuple[StoredAnswer, ...]:
    """A no ends the call, so only the last person can have given one."""
    refuser = list(people.values())[-1] if approval.status == "rejected" else None
    return tuple(
        StoredAnswer(
            by=Caller(User(person)),
            ask=position,
            rule=approval.asks[position].rule,
            via=None,
            approved=person != refuser,
            at=approval.closed_at or approval.asked_at,
        )
        for position, person in people.items()
    )
