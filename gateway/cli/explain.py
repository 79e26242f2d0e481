"""`gateway explain`: why one call is decided as it is, or what each role may do."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Mapping
from typing import Any

from gateway.calls.dry_run import DryRun, Mistake, check_roles, read_json
from gateway.cli.options import add_config, add_policy_options, moment, names, text
from gateway.cli.sources import survey
from gateway.cli.tables import print_table
from gateway.config.load import Config, load_config
from gateway.core.clock import Clock
from gateway.core.decision import Ask, Facts
from gateway.core.json import JsonObject
from gateway.core.nearest import suggestion
from gateway.core.user import User
from gateway.policy.explain import Explanation, access
from gateway.policy.file import LATEST, EarlierCall, GivenConversation
from gateway.policy.load import Review, read_policy, review_policy
from gateway.policy.policy import Policy


def configure(parser: ArgumentParser) -> None:
    add_config(parser)
    add_policy_options(parser)
    add = parser.add_argument
    add("--user", type=text, help="the caller; their key in the config gives the roles and claims")
    add("--roles", type=names, help="the caller's roles, with commas between")
    add("--claims", type=_json(JsonObject), metavar="JSON", help="the caller's claims")
    add("--tool", type=text, help="the tool that is called; without it, the table of roles against tools")
    add("--client", action="store_true", help="the tool is one of a client's own")
    add("--args", type=text, default="{}", metavar="JSON", help="the call's arguments")
    add("--lookup", type=_json(Any), metavar="JSON", help="what the rules' lookups return; none is run")
    each = 'what single lookups return, by their rule or their name in let, such as {"order": {"total": 40}}'
    add("--lookups", type=_json(JsonObject), default={}, metavar="JSON", help=each)
    add("--failing", type=names, default=(), help="the lookups that fail, with commas between")
    so_far = 'such as {"labels": ["untrusted"], "typed": "Mail bob@example.com"}; also id, calls and always'
    add("--conversation", type=_json(GivenConversation), default="{}", metavar="JSON", help=so_far)
    earlier = 'earlier calls, such as [{"tool": "refund_order", "args": {"amount": 5}, "ago": "1h"}]'
    add("--recent", type=_json(list[EarlierCall]), default=[], metavar="JSON", help=earlier)
    add("--now", type=moment, help="the time of the call, such as 2030-01-31T09:00:00Z")


def run(args: Namespace) -> int:
    try:
        _explain(args)
    except Mistake as error:
        print(f"gateway explain: {error}", file=sys.stderr)
        return 1
    return 0


def _explain(args: Namespace) -> None:
    config = load_config(args.config, stand_ins=args.offline)
    found = survey(config, offline=args.offline)
    review = review_policy(read_policy(config, args.policy or config.settings.policy), config, found.catalog)
    policy, tools = review.sound(), found.catalog.tools
    for warning in (*found.missing, *review.clearance.mismatches, *review.clearance.pending):
        print(warning)
    if args.tool is None and args.user is None and args.roles is None:
        _print_access(review, {role: (role,) for role in policy.roles})
        return
    user = _user(args, config, policy)
    if args.tool is None:
        _print_access(review, {", ".join(user.roles) or user.id: user.roles})
        return
    tool = args.tool if args.client else tools.get(found.catalog.tool_names.get(args.tool, args.tool))
    if not tool:
        raise Mistake(f'there is no tool "{args.tool}"{suggestion(args.tool, tools)}')
    now = Clock().now() if args.now is None else args.now
    if not 0 <= now < LATEST.timestamp():
        raise Mistake(f"--now should lie between 1970 and {LATEST.year}")
    dry_run = DryRun(
        user=user,
        tool=tool,
        arguments=args.args,
        now=now,
        lookup=args.lookup,
        lookups=args.lookups,
        failing=args.failing,
        recent=args.recent,
        conversation=args.conversation,
    )
    facts = dry_run.facts(review, config.settings.limits)
    _print_explanation(dry_run.explained(review, facts), policy, facts)


def _user(args: Namespace, config: Config, policy: Policy) -> User:
    keys = {key.user: key for key in reversed(config.settings.auth.keys)}
    key = keys.get(args.user)
    if args.roles is None and args.user is None:
        raise Mistake("say who calls, with --user or --roles")
    if args.roles is None and key is None:
        raise Mistake(f'give --roles too, since no key belongs to "{args.user}"{suggestion(args.user, keys)}')
    check_roles(args.roles or (), policy)
    roles = key.roles if key and args.roles is None else args.roles
    return User(args.user or "someone", roles, (key.claims if key else {}) | (args.claims or {}))


def _print_access(review: Review, columns: Mapping[str, tuple[str, ...]]) -> None:
    rows, cleared = [["tool", "kind", *columns]], review.clearance.tools
    for name, tool in sorted(review.catalog.tools.items()):
        cells = [
            "/".join(access(review.policy, roles, tool, cleared).effects) or "-" for roles in columns.values()
        ]
        rows.append([name, "read" if tool.read_only else "write", *cells])
    print_table(rows)


def _print_explanation(explanation: Explanation, policy: Policy, facts: Facts) -> None:
    decision = explanation.decision
    print(f"{decision.effect}: {explanation.why}")
    if decision.reason:
        print(f"  The model reads: {decision.reason}")
    for ask in decision.asks:
        summary = ask.summary or policy.words.default_summary.format(tool=facts.tool.name)
        print(f"  {_who(ask)} asked, for up to {policy.words.duration(ask.expires)}: {summary}")
    if decision.labels:
        print(f"  {policy.words.labelled.format(labels=', '.join(decision.labels))}")
    if explanation.rules:
        print()
        rows = [[found.rule, found.then, found.status, found.why] for found in explanation.rules]
        print_table([["rule", "then", "verdict", "why"], *rows])
    for found in explanation.rules:
        if found.text_error:
            print(f'\nRule "{found.rule}" uses the default text, since its own fails: {found.text_error}')
    if any(found.status == "needs lookup" for found in explanation.rules):
        print("\nGive a lookup's result with --lookup JSON.")
    if explanation.assumed:
        print("\nAssumed:", *explanation.assumed, sep="\n  ")


def _who(ask: Ask) -> str:
    roles = " or ".join(ask.approvers)
    if ask.quorum > 1:
        return f"{ask.quorum} other people with the role {roles} are"
    return f"Another person with the role {roles} is" if roles else "The user is"


def _json(kind: Any) -> Callable[[str], Any]:
    def read(source: str) -> Any:
        try:
            return read_json(source, kind)
        except Mistake as error:
            raise ArgumentTypeError(str(error)) from None

    return read
