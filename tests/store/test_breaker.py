import asyncio

import pytest

from gateway.core.errors import StoreUnavailable
from gateway.store.breaker import Breaker


async def test_a_straggler_from_an_outage_that_is_over_begins_no_new_one():
    late = asyncio.Event()

    async def straggle():
        await late.wait()
        raise TimeoutError

    breaker = Breaker(lambda: asyncio.sleep(0))
    straggler = asyncio.create_task(breaker.guard(straggle))
    await asyncio.sleep(0)
    breaker.trip(TimeoutError())
    await breaker._watch
    late.set()
    with pytest.raises(StoreUnavailable):
        await straggler
    assert await breaker.guard(lambda: asyncio.sleep(0, "answer")) == "answer"
