"""`gateway replay`: the recorded calls that another policy would decide differently."""

import asyncio
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from gateway.cli.options import add_config
from gateway.cli.sources import survey
from gateway.cli.tables import print_table, time_cell, value_cell
from gateway.config.load import Config, load_config
from gateway.core.records import CallRecord
from gateway.policy.catalog import Catalog
from gateway.policy.load import read_policy, review_policy
from gateway.policy.replay import Group, Replay
from gateway.store.base import Search, Store
from gateway.store.ledger import entries
from gateway.store.open import existing_store


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("policy", type=Path, metavar="POLICY", help="the policy to try")
    add_config(parser)
    parser.add_argument("--offline", action="store_true", help="connect to no source of tools")


def run(args: Namespace) -> int:
    config = load_config(args.config)
    catalog = survey(config, offline=args.offline).catalog
    running = review_policy(read_policy(config, config.settings.policy), config, catalog)
    if running.faults:  # The running policy names unknown tools, so the application passes them in code.
        catalog = Catalog.unknown(config.settings, catalog.tools)
    policy = review_policy(read_policy(config, args.policy), config, catalog).sound()
    replay = Replay(policy, running.policy, config.settings)
    asyncio.run(_feed(replay, config))

    changed = {f"{cause}: {old} -> {new}": group for (cause, old, new), group in replay.changed.items()}
    unjudged = {
        f'rule "{rule}" cannot be judged: {why}': group for (rule, why), group in replay.unjudged.items()
    }
    differ, unknown = _print_groups(changed), _print_groups(unjudged)
    total = replay.same + differ + unknown
    print(
        f"Calls: {total:,}. The same: {replay.same:,}. Different: {differ:,}. Cannot be judged: {unknown:,}."
    )
    return 0


async def _feed(replay: Replay, config: Config) -> None:
    console = Console(stderr=True)
    async with existing_store(config) as store:
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            now = store.now()
            bar = progress.add_task("Reading the ledger", total=await _age(store, now))
            async for record in entries(store, Search(until=now, limit=sys.maxsize)):
                replay.add(record)
                if record.id.endswith("00"):  # Ids are random, so this is one entry in 256.
                    progress.update(bar, completed=now - record.at)
            for user in progress.track(sorted(replay.postponed), description="Judging with recent calls"):
                await replay.add_history(entries(store, Search(user=user, until=now, limit=sys.maxsize)))


async def _age(store: Store, now: float) -> float:
    """Of the oldest entry, to the second. No store counts its entries, so progress is measured in time."""
    young, old = 0.0, now
    while old - young > 1:
        middle = (young + old) / 2
        if await store.search(Search(until=now - middle, limit=1)):
            young = middle
        else:
            old = middle
    return old


def _print_groups(groups: dict[str, Group]) -> int:
    for title, group in sorted(groups.items(), key=lambda item: -item[1].count):
        print(f"{title} ({group.count:,})")
        print_table([_example(record) for record in group.examples])
        print()
    return sum(group.count for group in groups.values())


def _example(record: CallRecord) -> list[str]:
    return [f"  {time_cell(record.at)}Z", record.user.id, record.tool, value_cell(record.arguments)]
