"""`gateway check`: every fault of both files at once, and the policy's tests."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from dataclasses import replace

from pydantic import SecretStr

from gateway.auth.authenticator import Authenticator
from gateway.backends.connections import Connections
from gateway.backends.router import Router
from gateway.cli.options import add_config, add_policy_options
from gateway.cli.sources import survey
from gateway.config.load import BrokenConfig, Config, load_config
from gateway.config.settings import Settings
from gateway.core.clock import Clock
from gateway.core.errors import ConfigError, Fault, SettingError
from gateway.policy.catalog import Catalog
from gateway.policy.load import read_policy, review_policy
from gateway.policy.policy import Policy
from gateway.runtime.price_check import with_price_faults


def configure(parser: ArgumentParser) -> None:
    add_config(parser)
    add_policy_options(parser)
    parser.add_argument("--strict", action="store_true", help="fail on warnings and untested rules too")


def run(args: Namespace) -> int:
    faults: list[Fault] = []
    mismatches: list[Fault] = []
    warnings: list[Fault] = []
    config = found = review = None
    policy = args.policy
    try:
        config = load_config(args.config, stand_ins=args.offline)
        policy = policy or config.settings.policy
    except ConfigError as error:
        faults += error.faults
        policy = policy or (error.policy if isinstance(error, BrokenConfig) else None)
    if config:
        faults += _setting_faults(config, offline=args.offline)
        with _gathering(faults):
            found = survey(config, offline=args.offline)
            warnings += found.warnings
    if policy:
        with _gathering(faults):
            catalog = found.catalog if found else Catalog.unknown(config.settings if config else None)
            review = review_policy(read_policy(config, policy), config, catalog)
            review = with_price_faults(review, config, stand_ins=args.offline)
            faults += review.faults + review.failures
            mismatches = review.clearance.mismatches
            warnings += review.warnings
    marked = [
        replace(w, message=f"warning: {w.message}") for w in warnings + (found.missing if found else [])
    ]
    for line in sorted({*faults, *mismatches, *marked}):
        print(line)
    if faults or not review:
        print(f"{_count({*faults, *mismatches}, 'fault')}.")
        return 1
    if mismatches:
        print(
            f"{_count(mismatches, 'mismatch', 'mismatches')} with remote sources. "
            f"The policy would run, with {_count(review.clearance.withheld, 'tool')} withheld."
        )
        return 1
    if review.untested:
        print(f"No test reaches: {', '.join(review.untested)}")
    if args.strict and (warnings or review.untested):
        untested = _count(review.untested, "untested rule")
        print(f"--strict fails on {_count(set(warnings), 'warning')} and {untested}.")
        return 1
    _summarize(review.policy)
    return 0


def _setting_faults(config: Config, *, offline: bool) -> Iterator[Fault]:
    settings = _with_api_keys(config.settings) if offline else config.settings
    for make in (lambda: Authenticator(settings.auth, Clock()), lambda: Router(settings, Connections())):
        try:
            make()
        except SettingError as error:
            yield config.fault(error)


def _with_api_keys(settings: Settings) -> Settings:
    """So that a provider's usual variable need not be set either."""
    stand_in = {"api_key": SecretStr("not-set")}
    models = {name: model.model_copy(update=stand_in) for name, model in settings.models.items()}
    return settings.model_copy(update={"models": models})


@contextmanager
def _gathering(faults: list[Fault]) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        faults += error.faults


def _summarize(policy: Policy) -> None:
    roles, rules, tests = (
        _count(policy.roles, "role"),
        _count(policy.rules, "rule"),
        _count(policy.tests, "test"),
    )
    print(f"OK: policy {policy.version}, with {roles}, {rules} and {tests}.")


def _count(items: Sized, noun: str, plural: str = "") -> str:
    return f"{len(items)} {noun if len(items) == 1 else plural or f'{noun}s'}"
