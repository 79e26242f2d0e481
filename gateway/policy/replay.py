"""Decides recorded calls again, under another policy. Its memory does not grow with the ledger."""

import re
from collections import defaultdict, deque
from collections.abc import AsyncIterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gateway.config.settings import Settings
from gateway.config.values import Globs
from gateway.core.cel.references import ITEM, PAST_CALLS, Path, dotted
from gateway.core.decision import ConversationFacts, Decision, Effect, Facts, PastCall, RecentCall, ToolFacts
from gateway.core.json import as_text
from gateway.core.masking import MASK
from gateway.core.records import RAN, CallRecord, Outcome
from gateway.core.units import HOUR
from gateway.policy.conversation import conversation_value, past_calls
from gateway.policy.file import RECENT
from gateway.policy.policy import Policy, Verdict, strictest
from gateway.policy.rules import Rule, RuleLookup

EXAMPLES = 3
_JUDGED = {*RAN, Outcome.DENIED}
_LONGEST_ROUND = HOUR


class Result(NamedTuple):
    effect: Effect
    approvers: frozenset[str] = frozenset()
    quorum: int = 1
    watched: frozenset[str] = frozenset()

    def __str__(self) -> str:
        words = [f"ask {', '.join(sorted(self.approvers))}" if self.approvers else self.effect]
        words += [f"(quorum {self.quorum})"] if self.quorum > 1 else []
        return " ".join(words + ([f"(watched: {', '.join(sorted(self.watched))})"] if self.watched else []))


@dataclass
class Group:
    count: int = 0
    examples: list[CallRecord] = field(default_factory=list)

    def add(self, record: CallRecord) -> None:
        self.count += 1
        if len(self.examples) < EXAMPLES:
            self.examples.append(record)


class Replay:
    """Give every entry to `add`, then the entries of each user in `postponed` to `add_history`."""

    def __init__(self, policy: Policy, running: Policy, settings: Settings) -> None:
        self.same = 0
        self.changed: defaultdict[tuple[str, Result, Result], Group] = defaultdict(Group)
        """By the rule that makes the difference, the old result and the new one."""
        self.unjudged: defaultdict[tuple[str, str], Group] = defaultdict(Group)
        """By the rule that cannot be judged, and why."""
        self.postponed: set[str] = set()
        """The users who made a call whose rules need their earlier ones."""
        self._policy, self._running = policy, running
        self._recorded_as = _same_lookups(policy, running)
        self._remembering = [rule for rule in running.rules if rule.remember]
        before = running.labels.defined
        self._new_labels = {
            n
            for n, label in policy.labels.defined.items()
            if n not in before or label.model_dump() != before[n].model_dump()
        }
        self._narrowed = {name: Globs(m.tools) for name, m in settings.models.items() if m.tools is not None}
        repeats = running.words.repeated, running.words.repeated_failed, running.words.repeated_unknown
        self._repeat = re.compile("|".join(".+".join(map(re.escape, t.split("{time}"))) for t in repeats))

    def add(self, record: CallRecord) -> None:
        if not self._was_judged(record):
            return
        if self._needs_history(record):
            self.postponed.add(record.user.id)
        else:
            self._judge(record, [], [])

    async def add_history(self, records: AsyncIterable[CallRecord]) -> None:
        """One user's entries, newest first. A call is judged once the day before it has been read."""
        waiting: deque[CallRecord] = deque()
        day: deque[CallRecord] = deque()

        def judge_next() -> None:
            record = waiting.popleft()
            while day and day[0].at > record.at + _LONGEST_ROUND:
                day.popleft()
            now = _decided_at(record)
            ran = (
                each for each in reversed(day) if each.outcome in RAN and now - RECENT <= each.started < now
            )
            recent = [RecentCall(each.tool, each.arguments, each.started, each.outcome) for each in ran]
            same = (
                each
                for each in reversed(day)
                if record.conversation and each.conversation == record.conversation
            )
            self._judge(
                record,
                recent,
                [each for each in same if each.at < record.at and each.id != record.lookup_for],
            )

        async for record in records:
            while waiting and record.at < waiting[0].at - RECENT:
                judge_next()
            if not record.lookup_for:
                day.append(record)
            if self._was_judged(record) and self._needs_history(record):
                waiting.append(record)
        while waiting:
            judge_next()

    def _rules(self, record: CallRecord) -> tuple[Rule, ...]:
        return self._policy.rules_for(record.user.roles, record.tool, not record.source)

    def _needs_history(self, record: CallRecord) -> bool:
        rules = self._rules(record)
        return any(
            rule.counts or (self._new_labels and "labels" in rule.conversation_fields) for rule in rules
        )

    def _was_judged(self, record: CallRecord) -> bool:
        """Whether a policy had a say: not in an unknown tool, bad arguments or one that the model hides."""
        if record.outcome is Outcome.CLIENT:
            return bool(record.rule or record.watched or self._rules(record))
        offered = self._narrowed.get(record.model)
        if record.outcome is Outcome.DENIED and record.source and offered and record.tool not in offered:
            return False
        return record.outcome in _JUDGED or _was_asked(record)

    def _judge(self, record: CallRecord, recent: list[RecentCall], earlier: list[CallRecord]) -> None:
        """`earlier` has the calls of its conversation."""
        policy, old = self._policy, self._recorded_result(record)
        if record.source and not policy.grant(record.user.roles).allows_tool(record.tool):
            return self._compare(record, "not in the user's roles", old, Result("deny"))
        rules = self._rules(record)
        lookups = {key: self._lookup(key, record) for rule in rules for key in rule.lookup_keys.values()}
        needed = (key for rule in rules if rule.enforced for key in rule.lookup_keys.values())
        failed_lookup = old.effect == "deny" and not record.lookups
        if failed_lookup and any(record.rule in self._recorded_as[key].values() for key in needed):
            return self._compare(record, "", old, old)
        tool = ToolFacts(record.tool, record.source, record.read_only, client=not record.source)
        facts = Facts(record.user, tool, record.arguments, _decided_at(record), recent, lookups)
        facts.conversation = self._conversation(record, earlier)
        gaps, verdicts = {}, []
        for rule in rules:
            facts.conversation.typed = dict(record.typed)  # A rule adds to it what it has asked about.
            verdict = policy.verdict(rule, facts)
            unread = any(lookups[key] is None for key in rule.lookup_keys.values())
            gap = _gap(rule, facts, record, self._running.claims)
            if (gap or unread) and not rule.enforced and rule.name in record.watched:
                verdicts.append(Verdict(rule, True))  # It is recorded also when its lookup has failed.
            elif gap:
                gaps[rule.name] = gap
            else:
                verdicts.append(verdict)
        decision = policy.conclude(facts, verdicts)
        if gaps and decision.effect != "deny":
            return self.unjudged[next(iter(gaps.items()))].add(record)
        summary = record.approval.summary if record.approval else ""
        repeated = self._repeat.match(summary) and not decision.repeatable
        if repeated or summary.startswith(self._running.words.maybe_served):
            decision = decision.for_repeat()
        if record.lookup_for and decision.asks:  # Nobody is asked about a lookup.
            decision = Decision("deny", decision.rule, watched=decision.watched)
        approvers = frozenset(role for ask in decision.asks for role in ask.approvers)
        quorum = max((ask.quorum for ask in decision.asks), default=1)
        new = Result(decision.effect, approvers, quorum, frozenset(decision.watched))
        if new != old and new._replace(watched=old.watched) == old:
            return self._compare(record, f'rule "{min(new.watched ^ old.watched)}"', old, new)
        deciding = strictest(verdicts, record.read_only)[1]
        return self._compare(record, "" if old == new else self._cause(deciding, facts), old, new)

    def _conversation(self, record: CallRecord, earlier: list[CallRecord]) -> ConversationFacts:
        """A label that the draft defines anew is taken from the conversation's recorded calls."""
        policy, brought = self._policy, set[str]()
        for each in earlier if self._new_labels else ():
            if each.outcome is Outcome.CLIENT:
                brought |= policy.labels.of_client_tool(each.tool)
            brought |= policy.brought_by(each.user, each.tool, each.outcome, not each.source)
        always = not _was_asked(record) and any(rule.name == record.rule for rule in self._remembering)
        return ConversationFacts(
            id=record.conversation,
            labels=policy.labels.known(
                (set(record.labels) - self._new_labels) | (brought & self._new_labels)
            ),
            calls=past_calls(PastCall(each.tool, each.arguments, each.outcome) for each in earlier),
            typed=dict(record.typed),
            remembered=frozenset(rule.fingerprint for rule in self._remembering if always),
        )

    def _recorded_result(self, record: CallRecord) -> Result:
        """The ledger does not have a quorum, so that is the running policy's."""
        watched = frozenset(record.watched)
        if record.approval and _was_asked(record):
            asked = {event.rule for event in record.events if event.kind == "asked"}
            quorums = (rule.quorum for rule in self._running.rules if rule.name in asked)
            return Result("ask", frozenset(record.approval.approvers), max(quorums, default=1), watched)
        return Result("deny" if record.outcome is Outcome.DENIED else "allow", watched=watched)

    def _cause(self, deciding: list[Rule], facts: Facts) -> str:
        """Of several asks, the one whose approvers have come or gone."""
        if not deciding:
            return "no rule"
        rule = deciding[0]
        if rule.then == "ask":
            asked = [
                v.rule
                for v in self._running.judge(facts)
                if v.matched and v.rule.enforced and v.rule.then == "ask"
            ]
            then, now = ({(r.name, r.approvers) for r in rules if r.approvers} for rules in (asked, deciding))
            rule = next((r for r in (*deciding, *asked) if (r.name, r.approvers) in then ^ now), rule)
        return f'rule "{rule.name}"'

    def _compare(self, record: CallRecord, cause: str, old: Result, new: Result) -> None:
        if old == new:
            self.same += 1
        else:
            self.changed[cause, old, new].add(record)

    def _lookup(self, key: str, record: CallRecord) -> Any:
        return next((value for name, value in record.lookups.items() if name in self._recorded_as[key]), None)


def _was_asked(record: CallRecord) -> bool:
    """Not every call with an approval was: it may only have waited for its user to connect an account."""
    return any(event.kind == "asked" for event in record.events)


def _decided_at(record: CallRecord) -> float:
    """For a call that asked, when it was first decided."""
    if record.approval and record.approval.wait and _was_asked(record):
        return record.started - record.approval.wait
    return record.started if record.outcome in RAN else record.ended or record.started


def _same_lookups(policy: Policy, running: Policy) -> dict[str, dict[str, str]]:
    """For each lookup, the keys under which the ledger may have its result, each with its rule."""

    def question(rule: Rule, name: str) -> object:
        """One that uses other names of its rule means the same only where those do."""
        bound = rule.lookups.get(name) or rule.let[name]
        parts = bound.args if isinstance(bound, RuleLookup) else {"": bound}
        used = {each for part in parts.values() for each in part.uses} & {*rule.lookups, *rule.let}
        sources = sorted((key, part.source) for key, part in parts.items())
        return getattr(bound, "tool", ""), *sources, *(question(rule, each) for each in sorted(used))

    keys: defaultdict[object, dict[str, str]] = defaultdict(dict)
    for rule in {rule.name: rule for rule in (*policy.rules, *running.rules)}.values():
        for name, key in rule.lookup_keys.items():
            keys[question(rule, name)][key] = rule.name
    return {
        key: keys[question(rule, name)] for rule in policy.rules for name, key in rule.lookup_keys.items()
    }


def _gap(rule: Rule, facts: Facts, record: CallRecord, recorded_claims: frozenset[str] | None) -> str:
    """What a rule's condition needs that the ledger does not have. Call it once the rule has been judged."""
    if rule.when is None:
        return ""
    if not isinstance(facts.args, dict):
        return "the arguments could not be read"
    if any(facts.lookups.get(key) is None for key in rule.needed_keys()):
        return "its lookup was not recorded"
    claims = rule.condition_claims
    if recorded_claims is not None and (
        claims is None or claims - recorded_claims - facts.user.claims.keys()
    ):
        return "it reads a claim that was not recorded"
    if facts.conversation.typed.keys() - record.typed.keys():
        return "it was not recorded whether the user typed that"
    values = {name: facts.lookups.get(key) for name, key in rule.lookup_keys.items()} | {
        "args": facts.args,
        "user": {"claims": facts.user.claims},
        "recent": rule.recent_needs.values(facts.recent),
        "conversation": conversation_value(facts.conversation),
    }
    read = (path for path in rule.condition_paths if path not in (("recent",), PAST_CALLS))
    return next((f"{dotted(path)} was masked" for path in read if _is_masked(values, path)), "")


def _is_masked(value: Any, path: Path) -> bool:
    if path and isinstance(value, dict):
        return path[0] != ITEM and _is_masked(value.get(path[0]), path[1:])
    if path and isinstance(value, list):
        return any(_is_masked(item, path[1:]) for item in value)
    return MASK in as_text(value)
