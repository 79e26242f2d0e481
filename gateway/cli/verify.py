"""`gateway verify`: check the ledger against its seals."""

import asyncio
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator

from gateway.cli.options import add_config, count
from gateway.cli.tables import time_cell
from gateway.config.load import Config, load_config
from gateway.store.open import existing_store
from gateway.store.signer import Signer
from gateway.store.verify import Tampered, Verified, verify


def configure(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--seal",
        type=_seal,
        action="append",
        default=[],
        metavar="NUMBER:HASH",
        help="a seal from the log or the collector, which the ledger must still have; may be repeated",
    )
    parser.add_argument(
        "--signed-from",
        type=count,
        default=1,
        metavar="NUMBER",
        help="the first seal that was made under the present secret_key; default: 1",
    )


def run(args: Namespace) -> int:
    config = load_config(args.config)
    try:
        found = asyncio.run(_verify(config, args))
    except Tampered as fault:
        print(fault, file=sys.stderr)
        return 1
    print(
        f"The ledger is whole. Events: {found.events:,}. Records: {found.records:,}. Seals: {found.seals:,}."
    )
    if found.newest:
        print(f"The newest seal, of {time_cell(found.newest.at)} UTC, is {found.newest}")
    for remark in _remarks(found, config, args):
        print(remark)
    return 0


async def _verify(config: Config, args: Namespace) -> Verified:
    async with existing_store(config) as store:
        return await verify(store, Signer(config.settings.secret_key), args.seal, args.signed_from)


def _remarks(found: Verified, config: Config, args: Namespace) -> Iterator[str]:
    """What is gone, and what this run could not tell."""
    if found.expired:
        yield f"Retention has erased the records up to {time_cell(found.expired.newest)} UTC."
    if found.erased:
        yield f"Records erased by `gateway forget`: {found.erased:,}."
    if found.unsealed:
        yield f"Records that are not sealed yet, and so were not checked: {found.unsealed:,}."
    if not config.settings.secret_key:
        yield "There is no secret_key, so whoever can write to the store can also make new seals."
    elif args.signed_from > 1:
        yield f"Signatures before seal {args.signed_from} were not checked."
    first = found.expired.number if found.expired else 1
    for number in (number for number, _ in args.seal if number < first):
        yield f"Seal {number} has expired, and so was not checked."
    if not any(number >= first for number, _ in args.seal):
        yield "To show that the end was not cut off, give --seal with the newest seal in the log."


def _seal(word: str) -> tuple[int, str]:
    if not (found := re.fullmatch("([1-9][0-9]{0,17}):([0-9a-f]{64})", word)):
        raise ArgumentTypeError('should be a number, a colon and 64 hex digits, as under "seal" in the log')
    return int(found[1]), found[2]
