"""The faults of a policy that its shape does not show: names that lead nowhere, and types that never meet."""

from collections.abc import Collection
from typing import Any

from gateway.config.values import Globs, is_glob
from gateway.core.cel.program import KINDS
from gateway.core.cel.references import (
    ITEM,
    LABELS,
    PAST_CALLS,
    TOOL_NAMES,
    Comparison,
    Path,
    Reference,
    dotted,
    fields_read,
)
from gateway.core.cel.syntax import Constant
from gateway.core.json import JsonObject, encode
from gateway.core.nearest import nearest, suggestion
from gateway.core.records import RAN, Outcome
from gateway.core.tool import ToolLike
from gateway.policy.catalog import Catalog, arguments, parameters, properties, schemas_at, types_of
from gateway.policy.findings import Findings, Subject
from gateway.policy.policy import Policy
from gateway.policy.roles import with_inherited
from gateway.policy.rules import Rule, RuleLookup
from gateway.policy.withhold import looks_like, touched_by_argument, touched_by_name

_ONLY_WITH = {
    "reason": "deny",
    "repeatable": "allow",
    **dict.fromkeys(("summary", "approvers", "approver_when", "via", "expires", "wait"), "ask"),
    **dict.fromkeys(("quorum", "remember"), "ask"),
}
_RECENT_ARGS = ("recent", ITEM, "args")
_PAST_ARGS = (*PAST_CALLS, ITEM, "args")
_ROLES = (("user", "roles", ITEM), ("approver", "roles", ITEM))
_TEXT, _LIST, _MAP, _FLAG = ({"type": name} for name in ("string", "array", "object", "boolean"))
_SCHEMAS: dict[Path, JsonObject] = {
    **dict.fromkeys((*TOOL_NAMES, *_ROLES, ("tool", "source"), ("user", "id"), ("approver", "id")), _TEXT),
    **dict.fromkeys((("user", "roles"), ("approver", "roles")), _LIST),
    **dict.fromkeys((("user", "claims"), ("approver", "claims")), _MAP),
    **dict.fromkeys((("tool", "read_only"), ("tool", "client")), _FLAG),
    **dict.fromkeys((("conversation", "id"), (*LABELS, ITEM)), _TEXT),
    **dict.fromkeys((LABELS, PAST_CALLS), _LIST),
    (*PAST_CALLS, ITEM, "outcome"): _TEXT | {"enum": sorted(map(str, Outcome))},
    ("recent", ITEM, "outcome"): _TEXT | {"enum": sorted(map(str, RAN))},
}
_KINDS = {
    "null": KINDS[type(None)],
    "boolean": KINDS[bool],
    "integer": KINDS[int],
    "number": KINDS[float],
    "string": KINDS[str],
    "array": KINDS[list],
    "object": KINDS[dict],
}


def check_roles(findings: Findings) -> None:
    policy, catalog = findings.policy, findings.catalog
    for name, role in policy.roles.items():
        subject = Subject(findings, f'role "{name}"', ("roles", name))
        for index, parent in enumerate(role.inherits):
            subject.at("inherits", index).require("role", parent, policy.roles)
            if name in with_inherited([parent], policy.roles):
                subject.at("inherits", index).fault(f'inherits from itself, by way of "{parent}"')
        for index, pattern in enumerate(role.tools):
            check_harmless_name(subject.at("tools", index), pattern)
        for index, pattern in enumerate(role.models):
            if catalog.settings and not any(model in Globs([pattern]) for model in catalog.settings.models):
                subject.at("models", index).require("model", pattern, catalog.settings.models)


def check_labels_and_hide(findings: Findings) -> None:
    """A slip in a tool's name here lets more through, as it does in a rule that denies."""
    policy = findings.policy
    for name, label in policy.labels.defined.items():
        subject = Subject(findings, f'label "{name}"', ("labels", name))
        for index, pattern in enumerate(label.tools):
            _check_guarded_name(subject.at("tools", index), pattern, label.globs)
        if not (subject.stated.keys() - {"attachments"} or label.attachments):
            subject.fault("comes from nothing; give it tools, client_tools or attachments: true")
    for number, entry in enumerate(policy.hide):
        subject = Subject(findings, f"hide entry {number + 1}", ("hide", number))
        for index, pattern in enumerate(entry.tools if "tools" in entry.model_fields_set else ()):
            _check_guarded_name(subject.at("tools", index), pattern, entry.globs)
        for index, role in enumerate(entry.roles):
            subject.at("roles", index).require("role", role, policy.roles)
        if not (entry.keys or entry.patterns):
            subject.fault("hides nothing; give it keys or patterns")


def check_rules(findings: Findings) -> None:
    names: set[str] = set()
    for subject, rule in findings.rules():
        if rule.name in names and subject.stated.get("name") == rule.name:
            subject.at("name").fault("has the name of an earlier rule; give each its own")
        elif shared := names.intersection(rule.lookup_keys.values()) - {rule.name}:
            subject.at("name").fault(
                f'has the lookup "{min(shared)}", as an earlier rule is named; rename one'
            )
        names |= {rule.name, *rule.lookup_keys.values()}
        for index, pattern in enumerate(rule.tools if "tools" in rule.model_fields_set else ()):
            _check_covered_name(subject.at("tools", index), rule, pattern)
        for key, roles in (("roles", rule.roles), ("approvers", rule.approvers)):
            for index, role in enumerate(roles):
                subject.at(key, index).require("role", role, findings.policy.roles)
        _check_keys(subject, rule)
        _check_expressions(subject, rule)
        for name, lookup in rule.lookups.items():
            _check_lookup(subject.at(*rule.place_of(name)), rule, lookup)


def check_harmless_name(subject: Subject, pattern: str) -> None:
    """A tool's name where a slip lets nothing more run: in a role, in a rule that allows, or in a test."""
    catalog = subject.catalog
    if catalog.matching((pattern,)):
        return
    sources, similar = touched_by_name(pattern, catalog)
    if not sources and not is_glob(pattern):
        subject.fault(_no_such_tool(pattern, catalog, sources))
    elif sources.isdisjoint(catalog.unlisted) or (similar and not is_glob(pattern)):
        subject.warn(_no_such_tool(pattern, catalog, sources))


def check_argument(subject: Subject, path: Path, patterns: tuple[str, ...], *, restricts: bool) -> None:
    """One of the tools must be able to have the argument, and the fields inside it."""
    catalog = subject.catalog
    tools, sources = catalog.matching(patterns), catalog.sources_behind(patterns)
    starts = (path[:length] for length in range(1, len(path) + 1))
    unknown = next((start for start in starts if not any(schemas_at(tool, start) for tool in tools)), None)
    if not tools or not unknown or (unknown[1:] and any(catalog.binds(tool, unknown[-1]) for tool in tools)):
        return
    known = {
        name for tool in tools for schema in schemas_at(tool, unknown[:-1]) for name in properties(schema)
    }
    owner = f"{tools[0].name} does not have" if len(tools) == 1 else "none of its tools has"
    message = f'names the argument "{dotted(unknown)}", which {owner}{suggestion(unknown[-1], known)}'
    subject.mismatch(
        message, sources, touched_by_argument(unknown, tools, sources, catalog) if restricts else ()
    )


def _check_covered_name(subject: Subject, rule: Rule, pattern: str) -> None:
    if not rule.restricts:
        check_harmless_name(subject, pattern)
    else:
        reads = fields_read((reference for _, reference in rule.references()), ("args",))
        _check_guarded_name(subject, pattern, rule.globs, reads or ())


def _check_guarded_name(subject: Subject, pattern: str, covered: Globs, reads: Collection[str] = ()) -> None:
    if not subject.catalog.matching((pattern,)):
        sources, meant = touched_by_name(pattern, subject.catalog, reads)
        uncovered = (name for name in meant if name not in covered)
        subject.mismatch(_no_such_tool(pattern, subject.catalog, sources), sources, uncovered)


def _no_such_tool(pattern: str, catalog: Catalog, sources: Collection[str]) -> str:
    if is_glob(pattern):
        return f'has the pattern "{pattern}", which matches no tool'
    absent = "does not exist" if catalog.unlisted.isdisjoint(sources) else "no source that answered has"
    known = [tool.original_name for tool in catalog.tools.values()]
    return f'names the tool "{pattern}", which {absent}{suggestion(pattern, known)}'


def _check_keys(subject: Subject, rule: Rule) -> None:
    stated = subject.stated
    if str(stated.get("then")).strip().lower() == rule.then:
        for key in [key for key in stated if _ONLY_WITH.get(key, rule.then) != rule.then]:
            subject.at(key).fault(f'has "{key}", which goes only with "then: {_ONLY_WITH[key]}"')
    for key, given in (("approver_when", rule.approver_when), ("quorum", rule.quorum > 1)):
        if given and "approvers" not in stated:
            subject.at(key).fault(f'has "{key}" but no "approvers"; name the roles')
    if rule.remember and rule.approvers:
        subject.at("remember").fault('has "remember" and "approvers"; only the user can answer "always"')
    for key, condition in (("when", rule.when), ("approver_when", rule.approver_when)):
        if condition and not condition.may_be_boolean:
            subject.at(key).fault(f'has a "{key}" that is neither true nor false; compare it with something')
    for keys, reference in rule.references():
        if reference.path[0] == "lookup" and stated.get("lookup") is None:
            subject.at(*keys).fault('reads "lookup" but has none; add lookup: {tool: …, args: {…}}')


def _check_expressions(subject: Subject, rule: Rule) -> None:
    for keys, expression in rule.expressions():
        for reference in expression.references:
            _check_reference(subject.at(*keys), rule, reference)
        for comparison in expression.comparisons:
            _check_comparison(subject.at(*keys), rule, comparison)


def _argument_at(rule: Rule, path: Path) -> tuple[Path, tuple[str, ...]]:
    """For a path into a call's arguments, the rest of it and the tools of that call. Otherwise nothing."""
    if path[0] == "args":
        return path[1:], () if rule.client_tools else rule.tools  # Nobody knows a client's schemas.
    if path[:3] == _RECENT_ARGS:
        return path[3:], tuple(sorted(rule.recent_needs.tools or "*"))
    return (), ()


def _check_reference(subject: Subject, rule: Rule, reference: Reference) -> None:
    argument, patterns = _argument_at(rule, reference.path)
    if argument:
        check_argument(subject, argument, patterns, restricts=rule.enforced)
    if (name := reference.field_of(_PAST_ARGS)) and subject.policy.mask.covers(name):
        subject.fault(f'needs "{name}" of earlier calls, which is masked in conversation.calls')
    if reference.path[:3] != _RECENT_ARGS or not (argument or reference.use == "value"):
        return
    for tool in (tool for tool in subject.catalog.matching(patterns) if tool.read_only):
        if argument:
            read = argument if argument[0] in arguments(tool) else ()
        else:  # As in `c.args == args`, which only a call of one of the rule's own tools can meet.
            read = tuple(arguments(tool)) if tool.name in rule.globs else ()
        for name in (name for name in read if subject.policy.mask.covers(name) or name in tool.secret_keys):
            message = f'needs "{name}" of earlier calls to {tool.name}, which is masked in recent for a read'
            subject.mismatch(message, subject.catalog.sources_behind((tool.name,)), [tool.name])


def _check_comparison(subject: Subject, rule: Rule, comparison: Comparison) -> None:
    catalog, path, text = subject.catalog, comparison.path, comparison.text
    if text is not None and path in TOOL_NAMES:
        _check_compared_name(subject, rule, path, text)
    elif text is not None and path == (*LABELS, ITEM):
        subject.require("label", text, subject.policy.labels.every)
    elif text is not None and path in _ROLES:
        subject.require("role", text, subject.policy.roles)
    elif text is not None and path == ("tool", "source") and catalog.settings and not rule.client_tools:
        subject.require(
            "source", text, {*catalog.settings.tools, *(t.source for t in catalog.tools.values())}
        )
    elif why := _why_never(rule, comparison, catalog):
        sides = [side for side in (path, comparison.other) if isinstance(side, tuple)]
        read = [_argument_at(rule, side) for side in sides]
        tools = [t.name for rest, patterns in read for t in catalog.matching(patterns) if schemas_at(t, rest)]
        sources = {source for _, patterns in read for source in catalog.sources_behind(patterns)}
        subject.mismatch(why, sources, tools)


def _check_compared_name(subject: Subject, rule: Rule, path: Path, name: str) -> None:
    catalog = subject.catalog
    if is_glob(name):
        subject.fault(f'compares a tool\'s name with the glob "{name}"; use startsWith()')
    elif name not in catalog.tools and not _may_be_a_clients(subject, rule, path, name):
        sources, meant = touched_by_name(name, catalog)
        if path[0] == "tool":
            meant = {tool for tool in meant if tool in rule.globs}
        elif meant:
            # Their calls would go uncounted, and so the rule would let more of its own tools through.
            meant |= {tool.name for tool in catalog.matching(rule.tools)}
        subject.mismatch(_no_such_tool(name, catalog, sources), sources, meant)


def _may_be_a_clients(subject: Subject, rule: Rule, path: Path, name: str) -> bool:
    """Among a conversation's calls, a name that is nothing like one of ours is taken for a client's."""
    if path[0] == "conversation":
        return not any(looks_like(name, known) for known in subject.catalog.tools)
    return path[0] == "tool" and name in rule.client_globs


def _why_never(rule: Rule, comparison: Comparison, catalog: Catalog) -> str:
    """Why the two sides can never be alike, if what is known of them shows that."""
    left, right = (_schemas(rule, side, catalog) for side in (comparison.path, comparison.other))
    kinds, others = _kinds(left), _kinds(right)
    other = comparison.other
    shown = dotted(other) if isinstance(other, tuple) else encode(other.value).decode()
    start = f"compares {dotted(comparison.path)} with {shown}, which it never is"
    if kinds and others and kinds.isdisjoint(others):
        return f"{start}: it is {' or '.join(sorted(kinds))}, not {' or '.join(sorted(others))}"
    texts = [schema for schema in left if "string" in types_of(schema) or not types_of(schema)]
    if comparison.text is not None and texts and all(map(_choices, texts)):
        choices = [choice for schema in texts for choice in _choices(schema) if isinstance(choice, str)]
        return "" if comparison.text in choices else f"{start}{suggestion(comparison.text, choices)}"
    return ""


def _schemas(rule: Rule, side: Path | Constant, catalog: Catalog) -> list[JsonObject]:
    if isinstance(side, Constant):
        return [{"const": side.value}]
    argument, patterns = _argument_at(rule, side)
    if not argument:
        return [_SCHEMAS.get(side, {})]
    return [schema for tool in catalog.matching(patterns) for schema in schemas_at(tool, argument)]


def _choices(schema: JsonObject) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def _kinds(schemas: list[JsonObject]) -> set[str]:
    """The kinds of value, other than null, that fit one of the schemas. Empty if that is not known."""
    each = [{_KINDS[name] for name in types_of(s)} or {KINDS[type(c)] for c in _choices(s)} for s in schemas]
    return set().union(*each) - {_KINDS["null"]} if all(each) else set()


def _check_lookup(subject: Subject, rule: Rule, lookup: RuleLookup) -> None:
    """A lookup that cannot run denies, so these mismatches need withhold nothing."""
    policy, catalog, name = subject.policy, subject.catalog, lookup.tool
    if not (tool := catalog.tools.get(name)):
        sources = catalog.may_have(name)
        return subject.at("tool").mismatch(_no_such_tool(name, catalog, sources), sources)
    sources = catalog.sources_behind((name,))
    if not tool.read_only:
        subject.at("tool").mismatch(f"looks up {name}, which is a write; a lookup must be read-only", sources)
    elif any(looked_up in rule.globs for looked_up in lookups_from(name, policy)):
        message = f"looks up {name}, which leads back to this rule; take it out of its tools"
        subject.at("tool").mismatch(message, sources)
    for role in policy.bound_by(rule.roles):
        grant = policy.grant((role,))
        if not grant.allows_tool(name):
            message = f'looks up {name}, which role "{role}" does not have; add it to the role'
            for covered in (other for other in catalog.matching(rule.tools) if grant.allows_tool(other.name)):
                subject.at("tool").mismatch(message, sources | catalog.sources_behind((covered.name,)))
            if rule.client_tools:
                subject.at("tool").mismatch(message, sources)
    return _check_lookup_arguments(subject, lookup, tool, sources)


def _check_lookup_arguments(
    subject: Subject, lookup: RuleLookup, tool: ToolLike, sources: frozenset[str]
) -> None:
    for name in lookup.args:
        check_argument(subject.at("args", name), (name,), (tool.name,), restricts=False)
        if name in tool.bound:
            message = f'gives {tool.name} "{name}", which its source binds; leave it out'
            subject.at("args", name).mismatch(message, sources)
    for name in parameters(tool).get("required", ()):
        if name not in lookup.args and not nearest(name, lookup.args.keys() - arguments(tool).keys()):
            subject.mismatch(f'looks up {tool.name} without its argument "{name}"', sources)


def lookups_from(tool: str, policy: Policy) -> set[str]:
    """The tool, and all that a call to it can look up."""
    found: set[str] = set()
    pending = {tool}
    while pending:
        found |= pending
        rules = (rule for name in pending for rule in policy.rules_for(tuple(policy.roles), name))
        pending = {lookup.tool for rule in rules for lookup in rule.lookups.values()} - found
    return found
