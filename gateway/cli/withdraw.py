"""`gateway withdraw`: end every held call, as is needed after a backup is restored."""

import asyncio
from argparse import ArgumentParser, Namespace

from gateway.auth.authenticator import Authenticator
from gateway.backends.connections import Connections
from gateway.backends.router import Router
from gateway.calls.approvals import withdraw_all
from gateway.calls.record import Recorder
from gateway.calls.round_store import RoundStore
from gateway.calls.webhook import Webhook
from gateway.cli.options import add_config
from gateway.config.load import Config, load_config
from gateway.core.clock import Clock
from gateway.policy.catalog import Catalog
from gateway.policy.load import read_policy, review_policy
from gateway.runtime.snapshot import Snapshot, Snapshots
from gateway.store.ledger import LedgerWriter
from gateway.store.open import existing_store


def configure(parser: ArgumentParser) -> None:
    add_config(parser)


def run(args: Namespace) -> int:
    withdrawn = asyncio.run(_withdraw(load_config(args.config)))
    print(f"Held calls withdrawn: {withdrawn:,}.")
    return 0


async def _withdraw(config: Config) -> int:
    snapshots = Snapshots(_without_tools(config))
    async with existing_store(config) as store:
        ledger = LedgerWriter(store)
        rounds = RoundStore(store, Recorder(snapshots, ledger, []), Webhook(store, snapshots), snapshots)
        withdrawn = await withdraw_all(rounds)
        ledger.note("withdrew", calls=withdrawn)
        await ledger.flush()
    return withdrawn


def _without_tools(config: Config) -> Snapshot:
    """No source is asked. The policy must still be sound, since it says what the records mask."""
    settings = config.settings
    review = review_policy(read_policy(config, settings.policy), config, Catalog.unknown(settings))
    review.sound()
    return Snapshot(config, review, Authenticator(settings.auth, Clock()), Router(settings, Connections()))
