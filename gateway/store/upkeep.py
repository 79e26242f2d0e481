"""The loop that runs background work, and the days of usage that retention keeps."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

from gateway.core.errors import StoreUnavailable
from gateway.core.units import DAY

log = logging.getLogger("gateway.store")


async def repeat(
    work: Callable[[], Awaitable[object]], seconds: float, needed: asyncio.Event | None = None
) -> NoReturn:
    """Do the work after each pause, whatever became of the last try, until cancelled.

    With `needed`, a pause begins only once that is set, so that an idle worker sleeps.
    """
    while True:
        if needed:
            await needed.wait()
        await asyncio.sleep(seconds)
        try:
            await work()
        except StoreUnavailable:
            pass  # The breaker reports an outage once.
        except Exception:
            log.exception("The store's upkeep failed, and will be tried again.")


def kept_days(first: int, last: int, now: float, retention: float) -> range:
    """Those of the days whose usage is still kept."""
    return range(max(first, int((now - retention) // DAY)), min(last, int(now // DAY)) + 1)
