"""One rule, as the policy file states it, with its expressions compiled."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter, ValidationInfo, WithJsonSchema

from gateway.config.values import Duration, DurationOrZero, Globs, Name, Names, Section, as_list
from gateway.core.cel import Expression, ExpressionError, Template
from gateway.core.cel.references import Path, Reference, fields_read
from gateway.core.decision import DEFAULT_EXPIRY, EVERY_WAY, Effect, Via, lookup_key
from gateway.core.json import as_text, digest
from gateway.policy.names import ToolName, ToolPatterns, tool_names
from gateway.policy.recent import RecentNeeds

BEFORE_LOOKUP = ("user", "tool", "args", "now", "recent", "conversation")
VARIABLES = (*BEFORE_LOOKUP, "lookup")
WITH_APPROVER = ("user", "tool", "args", "now", "recent", "lookup", "approver")
WITH_EXPRESSIONS = ("let", "when", "reason", "summary", "approver_when")

_LET_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_CEL_WORDS = """as bool break bytes const continue double dyn else false for function if import in int let
    list loop map namespace null null_type null_is_absent package return string true type uint
    var void while"""
_TAKEN = frozenset((*VARIABLES, *WITH_APPROVER, *_CEL_WORDS.split()))


def _compile(
    kind: type[Expression | Template], variables: tuple[str, ...], source: object, info: ValidationInfo
) -> Expression | Template:
    if isinstance(source, dict | list | None) or not str(source).strip():
        raise ValueError("should be text" if kind is Template else "should be a CEL expression")
    try:
        return kind(as_text(source), (*variables, *(info.context or {}).get("let", ())), tool_names(info))
    except ExpressionError as error:
        raise ValueError(str(error)) from None


def _compiled(kind: type[Expression | Template], variables: tuple[str, ...]) -> PlainValidator:
    """For a field of a rule, which sees all of its `let`. While that has a fault, the names are not known."""

    def build(source: object, info: ValidationInfo) -> Expression | Template | None:
        return _compile(kind, (*variables, *info.data["let"]), source, info) if "let" in info.data else None

    return PlainValidator(build)


def _lower_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


_CEL = WithJsonSchema({"type": ["string", "number", "boolean"]})
AnyCase = BeforeValidator(_lower_case)
SomeNames = Annotated[Names, Field(min_length=1)]
Text = Annotated[Template | None, _compiled(Template, VARIABLES), WithJsonSchema({"type": "string"})]
Ways = Annotated[
    tuple[Annotated[Via, AnyCase], ...],
    Field(min_length=1),
    BeforeValidator(as_list, json_schema_input_type=Via | list[Via]),
]


_Argument = PlainValidator(lambda source, info: _compile(Expression, BEFORE_LOOKUP, source, info))


class RuleLookup(Section):
    tool: ToolName = Field(description="A read-only tool, run as the user before the rule is judged.")
    args: dict[str, Annotated[Expression, _Argument, _CEL]] = Field(
        default_factory=dict, description="A CEL expression for each of its arguments."
    )


def _binding(value: object, info: ValidationInfo) -> object:
    if isinstance(value, dict):
        return RuleLookup.model_validate(value, context=info.context)
    return _compile(Expression, BEFORE_LOOKUP, value, info)


_BINDING = TypeAdapter(dict[str, Annotated[Any, PlainValidator(_binding)]])


def _let(entries: object, info: ValidationInfo) -> dict[str, RuleLookup | Expression]:
    """Each entry sees those before it, and the rule's `lookup`."""
    if not isinstance(entries, dict):
        raise ValueError("should be a mapping of names to lookups and expressions")
    bound: dict[str, RuleLookup | Expression] = {}
    for name, value in entries.items():
        if name in _TAKEN or not _LET_NAME.fullmatch(str(name)):
            raise ValueError(f'"{name}" cannot be a name here; take a word that expressions do not have yet')
        context = {**(info.context or {}), "let": ("lookup", *bound)}
        bound |= _BINDING.validate_python({name: value}, context=context)
    return bound


Let = Annotated[
    dict[str, RuleLookup | Expression],
    PlainValidator(_let, json_schema_input_type=dict[str, RuleLookup | str | float | bool]),
]


class Rule(Section):
    name: Name = Field(description="Appears in the ledger, on spans and in metrics.")
    tools: ToolPatterns = Field(("*",), min_length=1, description="Names or globs.")
    client_tools: SomeNames = Field(
        (), description="Names or globs of a client's own tools. None, if left out."
    )
    roles: SomeNames = Field((), description="With those that inherit them. Everyone, if left out.")
    lookup: RuleLookup | None = None
    let: Let = Field(default_factory=dict, description="Names for lookups and expressions, in order.")
    when: Annotated[Expression | None, _compiled(Expression, VARIABLES), _CEL] = Field(
        None, description="A CEL condition. If it fails, the call is denied."
    )
    then: Annotated[Effect, AnyCase] = Field(description="Of the rules that match, the strictest wins.")
    mode: Annotated[Literal["enforce", "watch"], AnyCase] = Field(
        "enforce", description="With watch, a match is recorded and changes nothing."
    )
    reason: Text = Field(None, description="deny: what the model reads. It may hold {{ expressions }}.")
    repeatable: bool = Field(False, description="allow: an identical write may run again without a question.")
    summary: Text = Field(None, description="ask: the question. It may hold {{ expressions }}.")
    approvers: SomeNames = Field((), description="ask: someone else answers, who has one of these roles.")
    approver_when: Annotated[Expression | None, _compiled(Expression, WITH_APPROVER), _CEL] = Field(
        None, description="ask: a CEL condition that the `approver` must meet too."
    )
    quorum: int = Field(1, ge=1, le=100, description="ask: how many different approvers must say yes.")
    remember: Annotated[Literal["conversation"] | None, AnyCase] = Field(
        None, description='ask: the user may answer "always", for this rule in this conversation.'
    )
    via: Ways = Field(EVERY_WAY, description="ask: where the answer may come from.")
    expires: Duration = Field(DEFAULT_EXPIRY, description="ask: how long the question stays open.")
    wait: DurationOrZero = Field(0.0, description="ask: how long the request is held open for the answer.")

    def model_post_init(self, _: object) -> None:
        """A rule that names only a client's tools covers none of ours."""
        if self.client_tools and "tools" not in self.model_fields_set:
            object.__setattr__(self, "tools", ())

    @cached_property
    def client_globs(self) -> Globs:
        return Globs(self.client_tools)

    @cached_property
    def lookups(self) -> dict[str, RuleLookup]:
        """By the names of their variables, in the order in which they run."""
        named = {"lookup": self.lookup, **self.let}
        return {name: each for name, each in named.items() if isinstance(each, RuleLookup)}

    @cached_property
    def lookup_keys(self) -> dict[str, str]:
        """Under which `Facts.lookups` has the result for each of those names."""
        return {name: lookup_key(self.name, name) for name in self.lookups}

    @cached_property
    def conversation_fields(self) -> frozenset[str]:
        """Those that any of its expressions reads."""
        read = fields_read((reference for _, reference in self.references()), ("conversation",))
        return frozenset(("id", "labels", "calls")) if read is None else read

    @cached_property
    def counts(self) -> bool:
        """Whether it reads earlier calls, so that two calls must not be decided side by side."""
        return "recent" in self.uses or "calls" in self.conversation_fields

    @cached_property
    def fingerprint(self) -> str:
        """Of which calls it matches. An "always" does not outlast a change of that."""
        matching = [each.source for keys, each in self.expressions() if keys[0] in ("when", "let", "lookup")]
        return digest([self.name, self.tools, self.client_tools, matching])[:16]

    @cached_property
    def globs(self) -> Globs:
        return Globs(self.tools)

    @cached_property
    def uses(self) -> frozenset[str]:
        """The variables that any of its expressions reads."""
        return frozenset(reference.path[0] for _, reference in self.references())

    @cached_property
    def recent_needs(self) -> RecentNeeds:
        return RecentNeeds.of(expression for _, expression in self.expressions())

    @cached_property
    def terms(self) -> list[object]:
        """All that it says of a tool that it covers. Two rules with equal terms treat that tool alike."""
        return [getattr(self, key) for key in Rule.model_fields if key not in ("name", "tools")]

    @property
    def enforced(self) -> bool:
        return self.mode == "enforce"

    @property
    def restricts(self) -> bool:
        return self.then != "allow" and self.enforced

    @cached_property
    def condition(self) -> list[Expression]:
        """`when`, and the expressions of `let` that it rests on."""
        found = [self.when] if self.when else []
        for name, bound in reversed(self.let.items()):
            if isinstance(bound, Expression) and any(name in expression.uses for expression in found):
                found.append(bound)
        return found

    @cached_property
    def condition_paths(self) -> list[Path]:
        return [reference.path for expression in self.condition for reference in expression.references]

    @cached_property
    def condition_claims(self) -> frozenset[str] | None:
        """The user's claims that its condition reads; None if that can be any."""
        return fields_read(
            (found for each in self.condition for found in each.references), ("user", "claims")
        )

    def needed_keys(self) -> list[str]:
        """Of the lookups that its condition reads. One may be there only for the summary."""
        read = {path[0] for path in self.condition_paths}
        return [key for name, key in self.lookup_keys.items() if name in read]

    def covers(self, tool: str, client: bool) -> bool:
        return tool in (self.client_globs if client else self.globs)

    def place_of(self, name: str) -> tuple[str, ...]:
        """The keys that lead to a lookup."""
        return ("lookup",) if name == "lookup" else ("let", name)

    def binds(self, roles: frozenset[str]) -> bool:
        return not self.roles or not roles.isdisjoint(self.roles)

    def expressions(self) -> Iterator[tuple[tuple[str, ...], Expression]]:
        """Each one, with the keys that lead to it."""
        for key, condition in (("when", self.when), ("approver_when", self.approver_when)):
            if condition:
                yield (key,), condition
        for key, text in (("summary", self.summary), ("reason", self.reason)):
            yield from (((key,), expression) for expression in (text.expressions if text else ()))
        yield from ((("let", name), each) for name, each in self.let.items() if isinstance(each, Expression))
        for name, lookup in self.lookups.items():
            yield from (((*self.place_of(name), "args", key), each) for key, each in lookup.args.items())

    def references(self) -> Iterator[tuple[tuple[str, ...], Reference]]:
        return ((keys, found) for keys, expression in self.expressions() for found in expression.references)
