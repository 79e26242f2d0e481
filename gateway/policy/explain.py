"""Why a call is decided as it is, and what each role may do, as data for the command line and the console."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from gateway.core.cel import ExpressionError
from gateway.core.decision import Decision, Effect, Facts
from gateway.core.tool import ToolLike
from gateway.policy.policy import Policy, Verdict, strictest
from gateway.policy.rules import Rule

Status = Literal["decides", "overruled", "watched", "no match", "failed", "needs lookup", "other roles"]
EFFECTS: tuple[Effect, ...] = ("allow", "ask", "deny")


@dataclass(frozen=True)
class RuleVerdict:
    rule: str
    then: Effect
    status: Status
    why: str
    text_error: str = ""
    """Why its summary or reason could not be written, so that the default stands in."""


@dataclass(frozen=True)
class Explanation:
    decision: Decision
    why: str
    rules: tuple[RuleVerdict, ...]
    """Those that name the tool, in the order of the file."""
    assumed: tuple[str, ...] = ()
    """What was taken for granted, since nothing ran."""


@dataclass(frozen=True)
class Access:
    """What can become of one role's calls to one tool."""

    effects: tuple[Effect | Literal["withheld"], ...]
    """Empty when the role does not have the tool."""
    rules: tuple[str, ...] = ()


def explain(policy: Policy, facts: Facts, looked_up: Container[str] = ()) -> Explanation:
    """The rules' part of a decision. One whose condition reads a lookup that `facts` lacks is left open.

    `looked_up` names the rules whose lookups were all tried, so that one without a result has failed.
    """
    tool = facts.tool
    if not (tool.client or policy.grant(facts.user.roles).allows_tool(tool.name)):
        return Explanation(Decision("deny"), f"None of the user's roles has {tool.name}.", ())
    covering = policy.covering(facts)
    untried = [rule for rule in covering if rule.name not in looked_up]
    unjudged = [rule.name for rule in untried if not facts.lookups.keys() >= set(rule.needed_keys())]
    unread = {key: None for rule in untried for key in rule.lookup_keys.values()}
    facts = replace(facts, lookups=unread | facts.lookups)
    verdicts = [verdict for verdict in policy.judge(facts) if verdict.rule.name not in unjudged]
    decision = policy.conclude(facts, verdicts)
    names = [rule.name for rule in strictest(verdicts, tool.read_only)[1]]
    judged = {verdict.rule.name: verdict for verdict in verdicts}
    rules = tuple(
        _rule_verdict(policy, facts, rule, judged.get(rule.name), rule.name in names)
        for rule in policy.rules
        if rule.covers(tool.name, tool.client)
    )
    why = _why(facts, decision, [judged[name] for name in names])
    open_rules = [rule.name for rule in covering if rule.enforced and rule.name in unjudged]
    if open_rules and decision.effect != "deny":
        why += f" That may change once the lookup of {', '.join(open_rules)} has a result."
    return Explanation(decision, why, rules)


def _why(facts: Facts, decision: Decision, deciding: Sequence[Verdict]) -> str:
    if not deciding and facts.tool.client:
        return "No rule matches, and a client's call is handed over."
    if not deciding:
        default = "a read is allowed" if decision.effect == "allow" else "a write asks its user"
        return f"No rule matches, and {default}."
    if deciding[0].error:
        return f'Rule "{deciding[0].rule.name}" could not be judged, and that denies.'
    quoted = ", ".join(f'"{verdict.rule.name}"' for verdict in deciding)
    if decision.effect != deciding[0].rule.then:
        return f'The user has answered {quoted} with "always".'
    return f"Rule {quoted} decides." if len(deciding) == 1 else f"Rules {quoted} decide."


def access(policy: Policy, roles: tuple[str, ...], tool: ToolLike, cleared: Container[str]) -> Access:
    """Conditions are not solved: each is taken to be true for some calls and false for others."""
    if not policy.grant(roles).allows_tool(tool.name):
        return Access(())
    if tool.name not in cleared:
        return Access(("withheld",))
    rules = [rule for rule in policy.rules_for(roles, tool.name) if rule.enforced]
    certain = [Verdict(rule, True) for rule in rules if rule.when is None]
    possible = [[], *([Verdict(rule, True)] for rule in {rule.then: rule for rule in rules}.values())]
    effects = {strictest(certain + also, tool.read_only)[0] for also in possible}
    return Access(
        tuple(effect for effect in EFFECTS if effect in effects), tuple(rule.name for rule in rules)
    )


def _rule_verdict(
    policy: Policy, facts: Facts, rule: Rule, verdict: Verdict | None, decides: bool
) -> RuleVerdict:
    if verdict is None and rule.binds(policy.grant(facts.user.roles).roles):
        tools = ", ".join(lookup.tool for lookup in rule.lookups.values())
        return RuleVerdict(rule.name, rule.then, "needs lookup", f"it reads the result of {tools}")
    if verdict is None:
        return RuleVerdict(rule.name, rule.then, "other roles", f"it is only for {', '.join(rule.roles)}")
    if verdict.error:
        return RuleVerdict(rule.name, rule.then, "failed", verdict.error)
    why = "it has no condition"
    if rule.when:
        why = f"{' '.join(rule.when.source.split())} is {'true' if verdict.matched else 'false'}"
    if not verdict.matched:
        return RuleVerdict(rule.name, rule.then, "no match", why)
    if not rule.enforced:
        return RuleVerdict(rule.name, rule.then, "watched", f"{why}, but it only watches")
    if not decides:
        return RuleVerdict(rule.name, rule.then, "overruled", f"{why}, but a stricter rule wins")
    try:
        if text := rule.summary or rule.reason:
            policy.render(text, rule, facts)
    except ExpressionError as error:
        return RuleVerdict(rule.name, rule.then, "decides", why, str(error))
    return RuleVerdict(rule.name, rule.then, "decides", why)
