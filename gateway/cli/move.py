"""`gateway move`: copy the whole store into an empty one."""

import asyncio
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter

from pydantic import ValidationError

from gateway.cli.options import add_config
from gateway.config.faults import complaint
from gateway.config.load import Config, load_config
from gateway.config.store import StoreSettings
from gateway.core.clock import Clock
from gateway.core.errors import SettingError
from gateway.store.move import NotMoved, move
from gateway.store.open import existing_store, make_store


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "url", type=_store, metavar="URL", help="the new store, which must be empty; stop all gateways first"
    )
    add_config(parser)


def run(args: Namespace) -> int:
    copied = asyncio.run(_move(load_config(args.config), args.url))
    print("Copied:", ", ".join(f"{name} {count:,}" for name, count in copied.items() if count) or "nothing")
    print(
        f'The old store is as it was. Set "store" in {args.config} to the new one, then run `gateway verify`.'
    )
    return 0


async def _move(config: Config, new: StoreSettings) -> Counter[str]:
    target = make_store(config.settings.model_copy(update={"store": new}), Clock())
    async with existing_store(config) as source:
        try:
            await target.open()
            return await move(source, target)
        except SettingError as error:
            raise NotMoved(f"The new store cannot be used: {error}.") from None
        finally:
            await target.close()


def _store(url: str) -> StoreSettings:
    try:
        return StoreSettings.model_validate(url)
    except ValidationError as error:  # Argparse would repeat the URL, and a password with it.
        raise ArgumentTypeError(complaint(error.errors()[0])) from None
