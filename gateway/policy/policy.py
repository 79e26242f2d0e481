"""Decides calls. It does no I/O: whatever a rule needs to know is in the `Facts`."""

import logging
from collections.abc import Container, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache, partial, reduce
from operator import or_

import msgspec
from msgspec.structs import replace

from gateway.core.cel import NULL_IS_ABSENT, TYPED_FUNCTION, Expression, ExpressionError, Template
from gateway.core.cel.references import ITEM, LABELS, PAST_CALLS, TYPED, fields_read
from gateway.core.decision import Ask, Decision, Effect, Facts, Lookup, RecentCall
from gateway.core.json import JsonObject
from gateway.core.masking import Mask
from gateway.core.records import RAN, Outcome
from gateway.core.user import User
from gateway.policy.conversation import Labels, conversation_value, typed
from gateway.policy.file import PolicyFile
from gateway.policy.hide import Hider
from gateway.policy.recent import RecentNeeds
from gateway.policy.roles import Grant
from gateway.policy.rules import WITH_APPROVER, Rule, RuleLookup

log = logging.getLogger(__name__)

DENIED = "The policy does not allow this call."
UNDECIDED = "The policy could not be applied to this call, so it is not allowed."
_STRICTEST_FIRST: tuple[Effect, ...] = ("deny", "ask", "allow")
_CACHED = 4096


class Verdict(msgspec.Struct, frozen=True):
    rule: Rule
    matched: bool
    error: str = ""
    """Why the condition has no value, masked."""


class Policy:
    def __init__(
        self, file: PolicyFile, version: str, services: Container[str], tool_names: Mapping[str, str]
    ) -> None:
        """`services` names the sources whose tools are not Python functions."""
        self._services = services
        self.version = version
        self.roles = file.roles
        self.rules = file.rules
        self.tests = file.tests
        self.words = file.words
        self.redact = file.redact
        self.mask = Mask(file.redact)
        self.hide = file.hide
        self.labels = Labels(file.labels)
        self.rules_clients = any(rule.client_tools for rule in file.rules)
        self.follows_conversations = bool(file.labels) or any(
            "conversation" in rule.uses or rule.remember for rule in file.rules
        )
        """If not, nothing is gathered or stored for the sake of `conversation`."""
        self.conversation_fields = frozenset().union(*(rule.conversation_fields for rule in file.rules))
        references = [reference for rule in file.rules for _, reference in rule.references()]
        self.past_arguments = fields_read(references, (*PAST_CALLS, ITEM, "args"))
        """The arguments of `conversation.calls` that any expression reads; None if that can be any."""
        self.claims = fields_read(references, ("user", "claims"))
        """The top-level claims of a user that any expression reads; None if that can be any."""
        self.grant = lru_cache(_CACHED)(lambda roles: Grant(roles, file.roles))
        self.rules_for = lru_cache(_CACHED)(self._rules_for)
        self.hider = lru_cache(_CACHED)(self._hider)
        self.bound_by = lru_cache(_CACHED)(self._bound_by)
        self._approver_when = lru_cache(_CACHED)(
            lambda source, let: Expression(source, (*WITH_APPROVER, *let), tool_names)
        )

    def recent_needs(self, user: User, tool_name: str, client: bool = False) -> RecentNeeds | None:
        """What `Facts.recent` must hold for this user's call of this tool; None if no rule reads it."""
        rules = [rule for rule in self.rules_for(user.roles, tool_name, client) if "recent" in rule.uses]
        return reduce(or_, (rule.recent_needs for rule in rules)) if rules else None

    def covering(self, facts: Facts) -> tuple[Rule, ...]:
        return self.rules_for(facts.user.roles, facts.tool.name, facts.tool.client)

    def looks_up(self, facts: Facts) -> bool:
        """Whether a rule for this call has a lookup."""
        return any(rule.lookups for rule in self.covering(facts))

    def counts(self, facts: Facts) -> bool:
        """Whether a rule for this call reads earlier calls."""
        return any(rule.counts for rule in self.covering(facts))

    def lookups(self, facts: Facts, failed: Container[str] = ()) -> list[Lookup]:
        """The reads that must run next, one for each rule. Once there is none, the call can be decided.

        A rule gets no further than a lookup whose key is in `failed`. Raises `ExpressionError`, masked.
        """
        found = []
        for rule in self.covering(facts):
            name = next((name for name, key in rule.lookup_keys.items() if key not in facts.lookups), None)
            if name is None or rule.lookup_keys[name] in failed:
                continue
            values, lookup = self._values(facts, rule), rule.lookups[name]
            try:
                args = {key: source.evaluate(**values) for key, source in lookup.args.items()}
            except ExpressionError as error:
                if rule.enforced:
                    raise ExpressionError(f'rule "{rule.name}": {self._masked(error, facts)}') from None
            else:
                found.append(Lookup(rule.name, lookup.tool, args, name, rule.enforced))
        return found

    def decide(self, facts: Facts) -> Decision:
        """For a tool that the user's roles have, or one of their client's."""
        verdicts = self.judge(facts)
        for verdict in verdicts:
            if verdict.error:
                log.warning("The condition of rule %r failed: %r", verdict.rule.name, verdict.error)
        return self.conclude(facts, verdicts)

    def judge(self, facts: Facts) -> list[Verdict]:
        """The verdict of each rule that covers this user and tool."""
        return [self.verdict(rule, facts) for rule in self.covering(facts)]

    def verdict(self, rule: Rule, facts: Facts) -> Verdict:
        if any(key not in facts.lookups for key in rule.lookup_keys.values()):
            return Verdict(rule, False, "its lookup has no result")
        try:
            return Verdict(rule, rule.when is None or rule.when.holds(self._values(facts, rule)))
        except ExpressionError as error:
            return Verdict(rule, False, self._masked(error, facts))

    def conclude(self, facts: Facts, verdicts: Sequence[Verdict]) -> Decision:
        effect, rules = strictest(verdicts, facts.tool.read_only or facts.tool.client)
        watched = tuple(v.rule.name for v in verdicts if not v.rule.enforced and (v.matched or v.error))
        decision = Decision(effect, rules[0].name if rules else "", watched=watched)
        if effect == "allow":
            return replace(decision, repeatable=any(rule.repeatable for rule in rules))
        if effect == "ask":
            return self._asking(decision, rules, facts)
        if any(verdict.error for verdict in verdicts if verdict.rule is rules[0]):
            return replace(decision, reason=UNDECIDED)
        return replace(decision, reason=self._text(rules[0].reason, rules[0], facts) or DENIED)

    def may_answer(self, ask: Ask, facts: Facts, approver: User) -> bool:
        """The ask holds all that it takes, so its rule need not exist any more."""
        if not ask.approvers or approver.id == facts.user.id:
            return not ask.approvers and approver.id == facts.user.id
        if self.grant(approver.roles).roles.isdisjoint(ask.approvers):
            return False
        if not ask.approver_when:
            return True
        frozen = ask.frozen or {}
        recent, let = msgspec.convert(frozen.get("recent", []), list[RecentCall]), frozen.get("let", {})
        try:
            condition = self._approver_when(ask.approver_when, tuple(let))
            values = {
                "approver": self._person(approver),
                "now": datetime.fromtimestamp(facts.now, UTC),
                "lookup": frozen.get("lookup"),
                "recent": RecentNeeds.of([condition]).values(recent),
            }
            return condition.holds(self._common_values(facts) | let | values)
        except ExpressionError:
            return False

    def render(self, template: Template, rule: Rule, facts: Facts) -> str:
        """From masked values only, and without what is hidden. Raises `ExpressionError`."""
        secrets = self._secrets(facts)
        shown = replace(
            facts,
            lookups={
                key: self.mask.value(value, secrets) for key, value in self.without_hidden(facts).items()
            },
        )
        values = self._given_values(shown, rule)
        for name in rule.uses & {"user", "tool", "args", "conversation"}:
            values[name] = self.mask.value(values[name], secrets)
        if "recent" in rule.uses:
            values["recent"] = [c | {"args": self.mask.value(c["args"], secrets)} for c in values["recent"]]
        return template.render(**_with_let(values, rule, shown.lookups))

    def brought_by(self, user: User, tool: str, outcome: Outcome, client: bool = False) -> frozenset[str]:
        """The labels that a call with this outcome brings in. A denial may quote a rule's lookups."""
        if outcome in RAN:
            return self.labels.of_tool(tool)
        rules = self.rules_for(user.roles, tool, client) if outcome is Outcome.DENIED else ()
        looked_up = {lookup.tool for rule in rules if rule.enforced for lookup in rule.lookups.values()}
        return frozenset().union(*map(self.labels.of_tool, looked_up))

    def hidden_in(self, facts: Facts) -> set[str]:
        """The values in the lookups' results that are hidden from this user."""
        return {
            each for key, hider in self._hiders(facts).items() for each in hider.found_in(facts.lookups[key])
        }

    def without_hidden(self, facts: Facts) -> JsonObject:
        """The lookups' results, as anything but a condition may see them."""
        if not (hiders := self._hiders(facts)):
            return facts.lookups
        found, other = self.hidden_in(facts), Hider(())
        return {key: hiders.get(key, other).hide(value, found) for key, value in facts.lookups.items()}

    def _hiders(self, facts: Facts) -> dict[str, Hider]:
        return {
            key: hider
            for rule in (self.covering(facts) if self.hide else ())
            for name, key in rule.lookup_keys.items()
            if key in facts.lookups and (hider := self.hider(facts.user.roles, rule.lookups[name].tool))
        }

    def _hider(self, roles: tuple[str, ...], tool_name: str) -> Hider | None:
        held = self.grant(roles).roles
        entries = [
            e for e in self.hide if tool_name in e.globs and (not e.roles or held.intersection(e.roles))
        ]
        return Hider(entries) if entries else None

    def _rules_for(self, roles: tuple[str, ...], tool_name: str, client: bool = False) -> tuple[Rule, ...]:
        held = self.grant(roles).roles
        return tuple(rule for rule in self.rules if rule.covers(tool_name, client) and rule.binds(held))

    def _bound_by(self, roles: tuple[str, ...]) -> tuple[str, ...]:
        """The roles that a rule for `roles` applies to."""
        return tuple(
            name for name in self.roles if not roles or self.grant((name,)).roles.intersection(roles)
        )

    def _asking(self, decision: Decision, rules: Sequence[Rule], facts: Facts) -> Decision:
        question, conversation = self.words.default_summary.format(tool=facts.tool.name), facts.conversation
        if not rules:
            return replace(decision, asks=(Ask("", question),))
        asking = [r for r in rules if not (r.remember and r.fingerprint in conversation.remembered)]
        if not asking:
            return replace(decision, effect="allow")
        on_conversation = [rule for rule in asking if not {LABELS, TYPED}.isdisjoint(rule.condition_paths)]
        return replace(
            decision,
            rule=asking[0].name,
            asks=tuple(self._ask(rule, facts, question) for rule in asking),
            labels=tuple(
                name for name in conversation.labels if any(_looks_for(r, name) for r in on_conversation)
            ),
            arguments=tuple(name for name in facts.args if any(_is_about(r, name) for r in on_conversation)),
        )

    def _ask(self, rule: Rule, facts: Facts, default_summary: str) -> Ask:
        frozen = {}
        if rule.approver_when and "lookup" in rule.approver_when.uses:
            frozen["lookup"] = facts.lookups[rule.name]
        if rule.approver_when and "recent" in rule.approver_when.uses:
            frozen["recent"] = msgspec.to_builtins(RecentNeeds.of([rule.approver_when]).narrow(facts.recent))
        if rule.approver_when and (names := rule.approver_when.uses & rule.let.keys()):
            values = self._values(facts, rule)
            frozen["let"] = {name: _as_stored(values[name]) for name in sorted(names)}
        return Ask(
            rule=rule.name,
            summary=self._text(rule.summary, rule, facts) or default_summary,
            approvers=rule.approvers,
            approver_when=rule.approver_when.source if rule.approver_when else "",
            frozen=frozen or None,
            via=rule.via,
            expires=rule.expires,
            wait=rule.wait,
            quorum=rule.quorum,
            remember=rule.fingerprint if rule.remember else "",
        )

    def _text(self, template: Template | None, rule: Rule, facts: Facts) -> str:
        """Empty if it fails: the decision stands, and a question shows the arguments anyway."""
        try:
            return self.render(template, rule, facts).strip() if template else ""
        except ExpressionError:
            return ""

    def _values(self, facts: Facts, rule: Rule) -> JsonObject:
        return _with_let(self._given_values(facts, rule), rule, facts.lookups)

    def _given_values(self, facts: Facts, rule: Rule) -> JsonObject:
        values = self._common_values(facts)
        values["lookup"] = facts.lookups.get(rule.name)
        if "now" in rule.uses:
            values["now"] = datetime.fromtimestamp(facts.now, UTC)
        if "recent" in rule.uses:
            values["recent"] = rule.recent_needs.values(facts.recent)
        if "conversation" in rule.uses:
            values["conversation"] = conversation_value(facts.conversation)
            values[TYPED_FUNCTION] = partial(typed, facts.conversation)
        return values

    def _common_values(self, facts: Facts) -> JsonObject:
        return {
            "user": self._person(facts.user),
            "tool": msgspec.structs.asdict(facts.tool),
            "args": facts.args,
            # A Python function gets None for what was left out. To a service, a null may mean "clear this".
            NULL_IS_ABSENT: not facts.tool.client and facts.tool.source not in self._services,
        }

    def _person(self, user: User) -> JsonObject:
        return {"id": user.id, "roles": sorted(self.grant(user.roles).roles), "claims": user.claims}

    def _masked(self, error: ExpressionError, facts: Facts) -> str:
        earlier = self.mask.secrets([call.args for call in facts.recent])
        return (
            self.mask.text(str(error), self._secrets(facts) | earlier | self.hidden_in(facts)) or "it failed"
        )

    def _secrets(self, facts: Facts) -> set[str]:
        return self.mask.secrets([facts.args, facts.lookups, facts.user.claims])


def strictest(verdicts: Sequence[Verdict], allowed: bool) -> tuple[Effect, list[Rule]]:
    """The effect, and the rules that give it: none if a default does. A condition that failed denies.

    `allowed` is the default, as for a read or a client's own tool.
    """
    verdicts = [each for each in verdicts if (each.matched or each.error) and each.rule.enforced]
    for effect in _STRICTEST_FIRST if verdicts else ():
        rules = [verdict.rule for verdict in verdicts if verdict.matched and verdict.rule.then == effect]
        if effect == "deny":
            rules += [verdict.rule for verdict in verdicts if verdict.error]
        if rules:
            return effect, rules
    return "allow" if allowed else "ask", []


def _with_let(values: JsonObject, rule: Rule, lookups: JsonObject) -> JsonObject:
    """A name without a value stands for its error, which fails only what reads it."""
    for name, bound in rule.let.items():
        if isinstance(bound, RuleLookup):
            values[name] = lookups.get(rule.lookup_keys[name], ExpressionError(f"{name} has no result"))
            continue
        try:
            values[name] = bound.value(values)
        except ExpressionError as error:
            values[name] = ExpressionError(f"{name}: {error}")
    return values


def _as_stored(value: object) -> object:
    try:
        return msgspec.to_builtins(value)
    except TypeError:
        return None


def _looks_for(rule: Rule, label: str) -> bool:
    """A condition that names no label may look for any."""
    named = [c.text for each in rule.condition for c in each.comparisons if c.path == (*LABELS, ITEM)]
    return LABELS in rule.condition_paths and (label in named or not any(named))


def _is_about(rule: Rule, argument: str) -> bool:
    named = [path[1] for path in rule.condition_paths if path[0] == "args" and path[1:]]
    return argument in named or not named
