"""`gateway usage`: tokens and cost by user and model."""

import asyncio
import json
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from datetime import UTC, datetime

from gateway.cli.options import add_config, moment, text
from gateway.cli.tables import print_table
from gateway.config.load import load_config
from gateway.core.units import DAY
from gateway.store.base import Usage
from gateway.store.ledger import past_retention
from gateway.store.open import existing_store

_AMOUNTS = ("rounds", "input_tokens", "output_tokens", "cached_tokens", "cost")


def configure(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--user", type=text, help="a user's id")
    parser.add_argument("--model", type=text, help="a model, by the name that clients ask for")
    parser.add_argument(
        "--since", type=moment, default="30d", help="the first day, as a date or an age; default: 30d"
    )
    parser.add_argument("--until", type=moment, default="0s", help="the last day; default: today")
    parser.add_argument("--daily", action="store_true", help="keep the days apart")
    parser.add_argument("--json", action="store_true", help="print one object a line")


def run(args: Namespace) -> int:
    names = ("day", "user", "model") if args.daily else ("user", "model")
    sums: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for used in asyncio.run(_read(args)):
        if args.model in (None, used.model):
            key = (_date(used.day * DAY), used.user, used.model)[-len(names) :]
            sums[key].update({amount: getattr(used, amount) for amount in _AMOUNTS})
    period = f"from {_date(args.since)} to {_date(args.until)} (UTC)"
    if not sums:
        print(f"Nothing was used {period}.", file=sys.stderr)
    elif args.json:
        for key, amounts in sorted(sums.items()):
            row = {**dict(zip(names, key, strict=True)), **amounts, "cost": round(amounts["cost"], 9)}
            print(json.dumps(row))
    else:
        total = ["total", *[""] * (len(names) - 1), *_cells(sum(sums.values(), Counter()))]
        rows = [[*key, *_cells(amounts)] for key, amounts in sorted(sums.items())]
        head = [*map(str.upper, names), "ROUNDS", "INPUT", "OUTPUT", "CACHED", "COST (USD)"]
        print(f"Usage {period}\n")
        print_table([head, *rows, total], numbers=len(_AMOUNTS))
    return 0


async def _read(args: Namespace) -> list[Usage]:
    config = load_config(args.config)
    async with existing_store(config) as store:
        oldest = (store.now() - config.settings.retention.ledger) // DAY * DAY
        if gone := past_retention(args.since, args.until, oldest):
            print(gone, file=sys.stderr)
        return await store.usage(int(args.since // DAY), int(args.until // DAY), args.user)


def _date(at: float) -> str:
    """An option can name a time that `datetime` cannot hold."""
    return datetime.fromtimestamp(min(max(at, 0), 2**37), UTC).date().isoformat()


def _cells(amounts: Counter[str]) -> list[str]:
    return [*(f"{amounts[name]:,}" for name in _AMOUNTS[:-1]), f"{amounts['cost']:,.4f}"]
