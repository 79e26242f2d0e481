"""Warnings: what is allowed, and probably not meant."""

import re
from collections import defaultdict
from collections.abc import Collection
from difflib import get_close_matches

from gateway.config.load import Config
from gateway.core.cel.references import fields_read
from gateway.core.cel.syntax import Call, Constant, Name, Node, Select, walk
from gateway.core.masking import Mask
from gateway.core.nearest import suggestion
from gateway.core.tool import ToolLike
from gateway.policy.catalog import arguments, parameters, properties, schemas_at
from gateway.policy.findings import Findings, Subject
from gateway.policy.policy import Policy
from gateway.policy.rules import Rule

_IDENTITY = re.compile(
    r"(user|customer|tenant|owner|account|org|organi[sz]ation)[_-]?(id|uuid)", re.IGNORECASE
)
_PART_TESTS = {"startsWith": str.startswith, "endsWith": str.endswith, "contains": str.__contains__}
_STRICTER = {"allow": ("ask", "deny"), "ask": ("deny",), "deny": ()}


def warn_of_roles(findings: Findings) -> None:
    policy = findings.policy
    for name, role in policy.roles.items():
        inherited = (other for other in sorted(policy.grant(role.inherits).roles) if other in policy.roles)
        unlimited = next((other for other in inherited if "*" in policy.roles[other].own_models), None)
        if unlimited and role.models and "*" not in role.models:
            subject = Subject(findings, f'role "{name}"', ("roles", name, "models"))
            subject.warn(f'names some models, but inherits all of them from "{unlimited}"')


def warn_of_rules(findings: Findings) -> None:
    policy, catalog = findings.policy, findings.catalog
    unconditional = defaultdict(list)
    distinct = {
        (rule.then, rule.tools, rule.roles): rule
        for rule in policy.rules
        if rule.when is None and rule.enforced
    }
    for rule in distinct.values():
        for tool in catalog.matching(rule.tools):
            unconditional[tool.name].append(rule)
    for subject, rule in findings.rules():
        tools = catalog.matching(rule.tools)
        if tools and catalog.is_whole(rule.tools) and not rule.client_tools:
            if why := _why_idle(rule, tools, policy, unconditional):
                subject.warn(f"can never matter: {why}")
            _warn_of_arguments(subject.at("when"), rule, tools)
        for node in walk(rule.when.tree) if rule.when else ():
            _warn_of_operation(subject.at("when"), node)
        if rule.client_tools and not rule.tools and rule.then == "allow" and rule.enforced:
            subject.warn("can never matter: a client's call is handed over anyway; deny the opposite")
        if rule.wait > rule.expires:
            subject.at("wait").warn('waits longer than its question lasts; raise "expires"')


def warn_of_redact(findings: Findings) -> None:
    """A key that no argument has may be one of a result's, so only a near miss is suspect."""
    names = {name for tool in findings.catalog.tools.values() for name in arguments(tool)}
    unmasked = {name for name in names if not findings.policy.mask.covers(name)}
    own = {name for name in names - unmasked if not Mask().covers(name)}
    for index, key in enumerate(findings.policy.redact):
        if (meant := _nearly(key, unmasked)) and not any(map(Mask([key]).covers, own)):
            Subject(findings, "redact", ("redact", index)).warn(
                f'has "{key}", which masks no argument; did you mean "{meant}"?'
            )


def warn_of_settings(findings: Findings, config: Config) -> None:
    policy, keys = findings.policy, config.settings.auth.keys
    numbered = reversed(list(enumerate(keys)))
    first_named = {role: (index, "roles", at) for index, key in numbered for at, role in enumerate(key.roles)}
    for role in first_named.keys() - policy.roles.keys():
        message = f'the policy has no role "{role}", so it grants nothing{suggestion(role, policy.roles)}'
        findings.warnings.append(config.document.fault(("auth", "keys", *first_named[role]), message))
    claims = {name for key in keys for name in key.claims}
    for subject, rule in findings.rules():
        read = fields_read((found for _, found in rule.references()), ("user", "claims")) or frozenset()
        for name in read - claims:
            if meant := _nearly(name, claims):
                subject.warn(f'reads the claim "{name}", which no key has; did you mean "{meant}"?')
    offered = policy.grant(tuple(policy.roles))
    for tool in findings.catalog.tools.values():
        for name in filter(_IDENTITY.fullmatch, properties(parameters(tool))):
            if offered.allows_tool(tool.name) and not _is_guarded(tool, name, policy):
                message = (
                    f'the model chooses "{name}" of {tool.name}, so a user can name anyone; '
                    f"if it means the caller, add bind: {{{name}: user.id}}"
                )
                findings.warnings.append(config.document.fault(("tools", tool.source), message))


def _nearly(name: str, known: Collection[str]) -> str | None:
    return next(iter(get_close_matches(name, known, n=1, cutoff=0.8)), None)


def _why_idle(
    rule: Rule, tools: tuple[ToolLike, ...], policy: Policy, unconditional: dict[str, list[Rule]]
) -> str:
    if rule.when and rule.when.source.strip() == "false":
        return "its condition is false"
    holders = policy.grant(policy.bound_by(rule.roles))
    if holders.roles and not any(holders.allows_tool(tool.name) for tool in tools):
        return f"{'none of its roles' if rule.roles else 'no role'} has its tools"
    overruling = (_overruled_by(rule, unconditional[tool.name], policy) for tool in tools)
    if rule.enforced and (first := next(overruling)) and all(overruling):
        return f'rule "{first}" always matches too, and is stricter'
    if rule.then == "allow" and all(tool.read_only for tool in tools):
        return "a read is allowed anyway; to restrict it, deny the opposite"
    return ""


def _overruled_by(rule: Rule, others: list[Rule], policy: Policy) -> str:
    holders = [policy.grant((role,)).roles for role in rule.roles] or [frozenset()]
    stricter = (other for other in others if other.then in _STRICTER[rule.then])
    return next((other.name for other in stricter if all(map(other.binds, holders))), "")


def _warn_of_arguments(subject: Subject, rule: Rule, tools: tuple[ToolLike, ...]) -> None:
    references = rule.when.references if rule.when else []
    read = [reference for reference in references if reference.path[0] == "args" and reference.path[1:]]
    tested = {found.path[1] for found in read if found.use == "presence" and len(found.path) == 2}
    for name in tested:
        schemas = [properties(parameters(tool)).get(name) for tool in tools]
        defaults = [schema.get("default") is not None for schema in schemas if isinstance(schema, dict)]
        if defaults and all(defaults):
            subject.warn(f"tests has(args.{name}), which is always true for a tool that gives it a default")
    if any(reference.path[0] == "tool" for reference in references):
        return
    for name in {found.path[1] for found in read} - tested:
        lacking = [tool.name for tool in tools if not schemas_at(tool, (name,))]
        if 0 < len(lacking) < len(tools):
            message = f"reads args.{name}, which {lacking[0]} does not have, so it denies that tool"
            subject.warn(f"{message}; add has(args.{name})")


def _warn_of_operation(subject: Subject, node: Node) -> None:
    match node:
        case Call("_/_", sides) if not any(map(_has_stated_type, sides)):
            message = "divides, which drops the remainder if both numbers are whole"
            subject.warn(f"{message}; write x / 2.0 or double(x) / y, or int(x) / y to mean that")
        case Call(function, (Select(Name("tool"), "name"), Constant(str(part)))) if function in _PART_TESTS:
            catalog = subject.catalog
            if not catalog.unlisted and not any(_PART_TESTS[function](name, part) for name in catalog.tools):
                subject.warn(f'tests tool.name.{function}("{part}"), which is true of no tool')


def _has_stated_type(number: Node) -> bool:
    match number:
        case Constant(float()) | Call("double" | "int"):
            return True
    return False


def _is_guarded(tool: ToolLike, name: str, policy: Policy) -> bool:
    """Whether a condition looks at both the argument and the user."""
    read = (rule.condition_paths for rule in policy.rules if rule.enforced and tool.name in rule.globs)
    return any(("args", name) in paths and any(path[0] == "user" for path in paths) for paths in read)
