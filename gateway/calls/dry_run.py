"""A call that an admin makes up, to see how the policy would decide it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import UNSET
from pydantic import TypeAdapter, ValidationError

from gateway.config.settings import LimitSettings
from gateway.core.decision import Facts, RecentCall, ToolFacts
from gateway.core.errors import InvalidArguments
from gateway.core.json import JsonObject
from gateway.core.nearest import suggestion
from gateway.core.tool import ToolLike, facts_of
from gateway.core.user import User
from gateway.policy.explain import Explanation
from gateway.policy.file import EarlierCall, GivenConversation, as_recent
from gateway.policy.load import Review
from gateway.policy.policy import Policy
from gateway.policy.scenario import Scenario, conversation_facts, lookup_names
from gateway.tools.arguments import read_arguments


class Mistake(ValueError):
    """Something is wrong with what the admin typed."""


@dataclass(frozen=True, kw_only=True)
class DryRun:
    user: User
    tool: ToolLike | str
    """A client's own has only a name."""
    arguments: str
    now: float
    lookup: Any = None
    """What every lookup returns, since none is run."""
    lookups: JsonObject = field(default_factory=dict)
    failing: Sequence[str] = ()
    recent: Sequence[EarlierCall] = ()
    conversation: GivenConversation = field(default_factory=GivenConversation)

    def facts(self, review: Review, limits: LimitSettings) -> Facts:
        policy, catalog, user, tool = review.policy, review.catalog, self.user, self.tool
        _require("lookup", [*self.lookups, *self.failing], lookup_names(policy))
        _require("label", self.conversation.labels, policy.labels.every)
        _require("rule", self.conversation.always, [rule.name for rule in policy.rules])
        described = (
            ToolFacts(tool, "", read_only=False, client=True) if isinstance(tool, str) else facts_of(tool)
        )
        arguments = {}
        try:
            if isinstance(tool, str):
                arguments = read_arguments(self.arguments, limits)
            elif (
                policy.grant(user.roles).allows_tool(tool.name) and tool.name not in review.clearance.withheld
            ):
                arguments = tool.check(read_arguments(self.arguments, limits), user)
        except InvalidArguments as error:
            raise Mistake(f"the arguments would be refused before any rule is judged: {error}") from None
        recent = as_recent(self.recent, self.now, catalog.tool_names)
        conversation = conversation_facts(self.conversation, policy, catalog, user)
        return Facts(user, described, arguments, self.now, recent, conversation=conversation)

    def explained(
        self,
        review: Review,
        facts: Facts,
        recorded: Mapping[str, Sequence[RecentCall]] | None = None,
        repeated: bool = False,
    ) -> Explanation:
        """`recorded` and `repeated` are what the store knows of the user, as in `Scenario`."""
        scenario = Scenario(
            review.policy,
            review.catalog.tools,
            lookup=UNSET if self.lookup is None else self.lookup,
            lookups=self.lookups,
            failing=self.failing,
            withheld=review.clearance.withheld,
            recent=recorded or {},
            repeated=repeated,
        )
        return scenario.explain(facts)


def check_roles(roles: Sequence[str], policy: Policy) -> None:
    _require("role", roles, policy.roles)


def _require(kind: str, names: Sequence[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise Mistake(f'the policy has no {kind} "{name[:100]}"{suggestion(name[:100], known)}')


def read_json(text: str, shape: Any) -> Any:
    try:
        return TypeAdapter(shape).validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise Mistake(f"{place}: {first['msg']}" if place else first["msg"]) from None
