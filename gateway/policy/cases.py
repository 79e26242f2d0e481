"""Runs the `tests` of a policy."""

from contextlib import suppress

from gateway.core.cel import ExpressionError
from gateway.core.decision import Facts, ToolFacts
from gateway.core.errors import CallError
from gateway.core.tool import facts_of
from gateway.core.user import User
from gateway.policy.catalog import Catalog
from gateway.policy.checks import check_argument, check_tool
from gateway.policy.explain import Explanation, explain
from gateway.policy.file import Case, as_recent
from gateway.policy.findings import Findings, Subject
from gateway.policy.policy import Policy


def check_cases(policy: Policy, catalog: Catalog, findings: Findings) -> None:
    rules = {rule.name for rule in policy.rules}
    for subject, case in _subjects(policy, findings):
        for index, role in enumerate(case.roles):
            subject.require("role", role, policy.roles, "roles", index)
        for name in case.lookups:
            subject.require("rule", name, rules, "lookups", name)
        if case.rule:
            subject.require("rule", case.rule, rules, "rule")
        for index, earlier in enumerate(case.recent):
            check_tool(subject, earlier.tool, catalog, "recent", index, "tool")
        # A test may show that a role lacks a tool which is yet to exist.
        if case.expect != "deny" or policy.grant(case.roles).allows_tool(case.call):
            check_tool(subject, case.call, catalog, "call")
        elif case.call not in catalog.tools and not catalog.may_be_unseen(case.call):
            subject.warn(f'calls "{case.call}", which does not exist, so it proves little', "call")
        for name in case.args:
            check_argument(subject, [name], catalog.matching((case.call,)), "args", name)


def run_cases(policy: Policy, catalog: Catalog, findings: Findings) -> list[str]:
    """Returns the rules that match in no test."""
    reached = set()
    for subject, case in _subjects(policy, findings):
        tool = catalog.tools.get(case.call)
        # Of a tool whose source did not answer, nobody knows whether it is a read.
        guesses = [facts_of(tool)] if tool else [ToolFacts(case.call, "", read) for read in (False, True)]
        results = [_run(policy, catalog, case, guess) for guess in guesses]
        explanation, complaint = min(results, key=lambda result: bool(result[1]))
        reached |= {found.rule for found in explanation.rules if found.status in ("decides", "overruled")}
        if not complaint:
            _warn_of_errors(subject, explanation)
        elif tool or not catalog.may_be_unseen(case.call) or not explanation.rules:
            subject.fail(complaint, "expect")
        else:
            subject.warn(f"cannot be judged without the source of {case.call}: it {complaint}", "expect")
    return [rule.name for rule in policy.rules if rule.name not in reached]


def _subjects(policy: Policy, findings: Findings) -> list[tuple[Subject, Case]]:
    return [
        (
            Subject(findings, f'test "{case.name}"' if case.name else f"test {index + 1}", ("tests", index)),
            case,
        )
        for index, case in enumerate(policy.tests)
    ]


def _run(policy: Policy, catalog: Catalog, case: Case, tool: ToolFacts) -> tuple[Explanation, str]:
    user, now, args = User(case.user, case.roles, case.claims), case.now.timestamp(), case.args
    if tool.name in catalog.tools:
        with suppress(CallError, ExpressionError):  # A test need give only the arguments that its rules read.
            args = catalog.tools[tool.name].check(args, user)
    lookups = {rule.name: case.lookup for rule in policy.rules_for(user.roles, tool.name) if rule.lookup}
    facts = Facts(user, tool, args, now, as_recent(case.recent, now), lookups | case.lookups)
    explanation = explain(policy, facts)
    return explanation, _complaint(case, explanation)


def _complaint(case: Case, explanation: Explanation) -> str:
    decision = explanation.decision
    if decision.effect != case.expect:
        errors = [f" ({found.why})" for found in explanation.rules if found.status == "failed"]
        return f"expects {case.expect} but gets {decision.effect}. {explanation.why}{''.join(errors[:1])}"
    if case.rule and case.rule not in [
        found.rule for found in explanation.rules if found.status == "decides"
    ]:
        return f'expects rule "{case.rule}" to decide. {explanation.why}'
    asked = sorted({role for ask in decision.asks for role in ask.approvers})
    if case.approvers is not None and set(case.approvers) != set(asked):
        return f"expects the approvers [{', '.join(case.approvers)}] but gets [{', '.join(asked)}]"
    return ""


def _warn_of_errors(subject: Subject, explanation: Explanation) -> None:
    for found in explanation.rules:
        if found.status == "failed" and found.rule == explanation.decision.rule:
            subject.warn(f'passes only because the condition of rule "{found.rule}" fails: {found.why}')
        if found.text_error:
            subject.warn(
                f'gets the default text, since that of rule "{found.rule}" fails: {found.text_error}'
            )
