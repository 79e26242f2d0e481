"""What the policy is asked, and what it answers."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from gateway.core.json import JsonObject
from gateway.core.records import Outcome
from gateway.core.units import MINUTE
from gateway.core.user import User

Effect = Literal["allow", "ask", "deny"]
Via = Literal["chat", "api", "console"]
EVERY_WAY: tuple[Via, ...] = ("chat", "api", "console")
DEFAULT_EXPIRY = 300.0
REPEAT_WINDOW = 10 * MINUTE


class ToolFacts(Struct, frozen=True):
    name: str
    source: str
    read_only: bool
    client: bool = False
    """It is one of the client's own, which the gateway only hands over."""


class RecentCall(Struct, frozen=True):
    tool: str
    args: JsonObject
    at: float
    outcome: Outcome = Outcome.OK
    """One of `RAN`. A question that format 1 stored has none, and no expression of it reads one."""


class PastCall(Struct, frozen=True):
    """An earlier call of the same conversation."""

    tool: str
    args: JsonObject
    outcome: Outcome
    call_id: str = ""


class ConversationFacts(Struct, kw_only=True):
    id: str = ""
    labels: tuple[str, ...] = ()
    calls: Sequence[PastCall] = ()
    words: str = ""
    """What the user typed, if the messages are at hand."""
    typed: dict[str, bool] = {}
    """The texts that rules have asked about. These answers stand, whatever `words` has."""
    remembered: frozenset[str] = frozenset()
    """The `Ask.remember` of each question that the user has answered with "always"."""


class Facts(Struct):
    """Everything that an expression can see."""

    user: User
    tool: ToolFacts
    args: JsonObject
    now: float
    recent: list[RecentCall] = []
    lookups: JsonObject = {}
    """The result of each lookup, by its key."""
    conversation: ConversationFacts = field(default_factory=ConversationFacts)


class Lookup(Struct, frozen=True):
    """A read that must run before `rule` can be judged."""

    rule: str
    tool: str
    args: JsonObject
    name: str = "lookup"
    """The variable that gets its result."""
    enforced: bool = True
    """False if its rule only watches, so that its failure denies nothing."""

    @property
    def key(self) -> str:
        return lookup_key(self.rule, self.name)


class Ask(Struct, frozen=True, omit_defaults=True):
    """One answer that a call needs. It is stored with the call, and holds all that checking one takes."""

    rule: str
    """Empty for the question that a write gets when no rule matches."""
    summary: str = ""
    approvers: tuple[str, ...] = ()
    """If empty, the user answers. Otherwise someone else does, who has one of these roles."""
    approver_when: str = ""
    frozen: Any = None
    """What `approver_when` needs of the lookup, `let` and `recent`, as they were at the question."""
    via: tuple[Via, ...] = EVERY_WAY
    expires: float = DEFAULT_EXPIRY
    wait: float = 0.0
    connect: str = ""
    """A source at which the user must connect their account. Doing so takes the ask away; no answer does."""
    link: str = ""
    """The page on which they can connect it."""
    quorum: int = 1
    """How many different people must say yes."""
    remember: str = ""
    """If the user may answer "always", what that answer is kept under. It changes with the rule."""


class Decision(Struct, frozen=True):
    effect: Effect
    rule: str = ""
    """The rule that decided; empty when a default did."""
    reason: str = ""
    """For a denial, what the model reads."""
    asks: tuple[Ask, ...] = ()
    repeatable: bool = False
    watched: tuple[str, ...] = ()
    """The rules in watch mode that matched, or whose condition failed."""
    labels: tuple[str, ...] = ()
    """Those of the conversation that the asking rules look for."""
    arguments: tuple[str, ...] = ()
    """The arguments that those rules are about, if they read the conversation's labels or its words."""

    def for_repeat(self) -> "Decision":
        """A write that may have been made before is put to its user too."""
        if self.effect == "deny" or any(not ask.approvers for ask in self.asks):
            return self
        return replace(self, effect="ask", asks=(*self.asks, Ask(rule="")))


def lookup_key(rule: str, name: str) -> str:
    """A rule's `lookup` goes by the rule's name, and one in its `let` by both names."""
    return rule if name == "lookup" else f"{rule}.{name}"
