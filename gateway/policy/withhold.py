"""Withholds the tools that a mistake in the policy could leave unguarded.

A *fault* shows in the files alone. It refuses them: a start fails, and a reload keeps the last good policy.
What a remote source has, lacks or changes is never such a fault, so `check`, the start and a reload agree on
whether a policy loads, whatever is up or down.

A *mismatch* lies between the policy and a remote source, and nobody can tell a slip from a renamed tool. The
policy loads, and these tools are withheld, neither offered nor run:

- Those that the mismatch touches: the ones that the name looks like. If there are none, a source that is down
  explains the name best; if all have answered, any of their tools may be the one that was renamed.
- If an edit brought the mismatch, also those for which it lets more run than the policy before it did.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from gateway.config.values import Globs, is_glob
from gateway.core.cel.references import Path
from gateway.core.errors import Fault
from gateway.core.tool import ToolLike
from gateway.policy.catalog import Catalog, arguments, properties, schemas_at
from gateway.policy.findings import Findings
from gateway.policy.policy import Policy

_MOST_NAMED = 5


@dataclass(frozen=True)
class Baseline:
    """A policy that ran, and the tools that could run under it."""

    policy: Policy
    tools: frozenset[str]


@dataclass(frozen=True)
class Clearance:
    """Which tools may run under a policy, and why the others may not."""

    tools: frozenset[str]
    withheld: frozenset[str]
    mismatches: list[Fault]
    pending: list[Fault]
    """The mismatches that cost a tool until a source answers."""
    baselines: Mapping[str, Baseline | None]
    """For each mismatch, what ran before the edit that brought it; None if no edit did."""


def clear(findings: Findings, previous: tuple[Policy, Clearance] | None) -> Clearance:
    """`previous` is what is running, if anything is."""
    policy, tools = findings.policy, findings.catalog.tools
    earlier = previous[1].baselines if previous else {}
    edited = previous and previous[0].version != policy.version
    before = Baseline(previous[0], previous[1].tools) if previous and edited else None
    baselines = {found.about: earlier.get(found.about, before) for found in findings.mismatches}
    loosened = {each: _loosened(each, policy, tools) for each in set(baselines.values()) if each}
    withheld: set[str] = set()
    mismatches, pending = set(), set()
    for found in findings.mismatches:
        baseline = baselines[found.about]
        costs = found.tools | loosened[baseline] if baseline else found.tools
        withheld |= costs
        if not found.pending:
            mismatches.add(_with_cost(found.fault, costs))
        elif costs:
            pending.add(_with_cost(found.fault, costs))
    return Clearance(
        frozenset(tools.keys() - withheld),
        frozenset(withheld),
        sorted(mismatches),
        sorted(pending),
        baselines,
    )


def touched_by_name(
    pattern: str, catalog: Catalog, reads: Collection[str] = ()
) -> tuple[frozenset[str], set[str]]:
    """For a name that no tool has: the remote sources that it may be from, and the tools that it may mean.

    `reads` has the arguments that its rule reads, which are a clue where the name is none.
    """
    globs = Globs([pattern])
    for source, lists in catalog.history.items():
        for listed in lists:
            if any(name in globs for pair in listed.items() for name in pair):
                tools = catalog.of_sources([source])
                newer = {tool.name for tool in tools if tool.original_name not in listed}
                return frozenset([source]), newer | _similar(pattern, tools)
    sources, every = catalog.may_have(pattern), catalog.tools.values()
    if (similar := _similar(pattern, every)) or sources & catalog.unlisted:
        return sources, similar
    fitting = {tool.name for tool in every if reads and arguments(tool).keys() >= set(reads)}
    return sources, fitting | {tool.name for tool in catalog.of_sources(sources)}


def touched_by_argument(
    path: Path, tools: Sequence[ToolLike], sources: frozenset[str], catalog: Catalog
) -> set[str]:
    """For a path whose last field none of these tools has: those whose argument it may mean."""
    *parent, name = path
    similar = {
        tool.name
        for tool in tools
        for schema in schemas_at(tool, tuple(parent))
        if any(looks_like(name, known) for known in properties(schema))
    }
    if similar or sources & catalog.unlisted:
        return similar
    return {tool.name for tool in tools if tool.source in sources}


def looks_like(written: str, name: str) -> bool:
    """Whether a name or a glob may be a slip for `name`: by a few letters, by their order, or by a part."""
    one, other = (re.sub(r"[\W_]", "", text.casefold()) for text in (written, name))
    if sorted(one) == sorted(other) or one in other or (other in one and 2 * len(other) >= len(one)):
        return True
    if not is_glob(written):
        return _is_within(max(1 if len(one) < 5 else 2, len(one) // 4), one, other)
    allowed = max(1, len(one) // 4)
    # With so few differences, one of this many pieces is intact. Only the places that have it are compared.
    size = max(len(one) // (allowed + 1), 1)
    pieces = {offset: one[offset : offset + size] for offset in range(0, len(one) - size + 1, size)}
    places = {found.start() - at for at, piece in pieces.items() for found in re.finditer(piece, other)}
    starts = {max(place + shift, 0) for place in places for shift in (-1, 0, 1)}
    return any(_is_within(allowed, one, other[at : at + len(one) + more]) for at in starts for more in (0, 1))


def _is_within(differences: int, one: str, other: str) -> bool:
    needed = max(len(one), len(other)) - differences
    if sum(map(other.__contains__, one)) < needed:
        return False
    return sum(block.size for block in SequenceMatcher(None, one, other).get_matching_blocks()) >= needed


def _similar(pattern: str, tools: Iterable[ToolLike]) -> set[str]:
    return {
        tool.name for tool in tools if any(looks_like(pattern, n) for n in {tool.name, tool.original_name})
    }


def _loosened(baseline: Baseline, policy: Policy, tools: Iterable[str]) -> set[str]:
    """The tools of which some role may now run a call that it could not before."""

    def may_run_more(role: tuple[str], tool: str) -> bool:
        if tool not in baseline.tools or not baseline.policy.grant(role).allows_tool(tool):
            return True
        if _guards(baseline.policy, tool) - _guards(policy, tool):
            return True
        old, new = baseline.policy.rules_for(role, tool), policy.rules_for(role, tool)
        old_terms, new_terms = [rule.terms for rule in old], [rule.terms for rule in new]
        return any(rule.restricts and rule.terms not in new_terms for rule in old) or any(
            rule.then == "allow" and rule.terms not in old_terms for rule in new
        )

    held = (
        (role, tool) for role in policy.roles for tool in tools if policy.grant((role,)).allows_tool(tool)
    )
    return {tool for role, tool in held if may_run_more((role,), tool)}


def _guards(policy: Policy, tool: str) -> set[object]:
    """The labels that a tool's results bring, and what is hidden in them."""
    hidden = ((entry.roles, entry.keys, entry.patterns) for entry in policy.hide if tool in entry.globs)
    return {*policy.labels.of_tool(tool), *hidden}


def _with_cost(fault: Fault, tools: frozenset[str]) -> Fault:
    if not tools:
        return fault
    more = f" and {len(tools) - _MOST_NAMED} more" if len(tools) > _MOST_NAMED else ""
    return replace(
        fault, message=f"{fault.message} (withheld: {', '.join(sorted(tools)[:_MOST_NAMED])}{more})"
    )
