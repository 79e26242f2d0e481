import asyncio
from unittest.mock import patch

import pytest

from gateway.core.errors import StoreUnavailable
from gateway.core.tasks import stop
from gateway.store.base import Search
from gateway.store.ledger import MOST_WAITING, LedgerWriter, entries
from tests.support.stores import entry, hanging, short_deadline, until_back


async def test_entries_reach_the_store_without_being_asked_for_and_an_idle_writer_sleeps(store):
    ledger, records = LedgerWriter(store), [entry(), entry()]
    with patch.object(ledger, "flush", wraps=ledger.flush) as flush:
        running = asyncio.create_task(ledger.run())
        for count, record in enumerate(records, 1):
            await asyncio.sleep(0.25)
            ledger.add(record)
            async with asyncio.timeout(30):
                while len(found := await store.search(Search())) < count:  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
        await stop(running)
    assert {each.id for each in found} == {each.id for each in records}
    assert flush.call_count == 2


async def test_entries_of_one_instant_are_each_read_once_across_pages(store):
    ledger, now = LedgerWriter(store), store.now()
    written = [entry(at=now) for _ in range(2100)]
    for record in written:
        ledger.add(record)
    await asyncio.gather(ledger.flush(), ledger.flush())
    newest_first = sorted((record.id for record in written), reverse=True)
    assert [found.id async for found in entries(store, Search(limit=10**9))] == newest_first
    assert [found.id async for found in entries(store, Search(limit=1001))] == newest_first[:1001]


async def test_a_short_page_is_the_last_that_is_asked_for(store):
    await store.record([entry(), entry()])
    with patch.object(store, "search", wraps=store.search) as search:
        assert len([found async for found in entries(store, Search(limit=10**9))]) == 2
    assert search.call_count == 1


async def test_an_outage_fills_the_buffer_and_loses_nothing(store, where):
    ledger, added = LedgerWriter(store), 0
    with hanging(*where), short_deadline():
        ledger.add(entry())
        with pytest.raises(StoreUnavailable):
            await ledger.flush()
        while not ledger.full:
            ledger.add(entry(result="x" * (MOST_WAITING // 100)))
            added += 1
    await until_back(store)
    await ledger.flush()
    assert (added, ledger.full) == (100, False)
    assert len(await store.search(Search(limit=200))) == 101


async def test_the_buffer_is_bounded_and_says_what_it_loses(store, caplog):
    ledger, records = LedgerWriter(store), [entry(result="x" * (MOST_WAITING // 100)) for _ in range(201)]
    for record in records:
        ledger.add(record)
    assert caplog.messages == [f"The ledger has lost the call {records[200].id}, because the store is down."]


async def test_a_call_with_broken_text_is_still_recorded(store):
    ledger = LedgerWriter(store)
    ledger.add(entry(tool="a\ud800", result="é\udfff"))
    await ledger.flush()
    assert [(found.tool, found.result) for found in await store.search(Search())] == [("a?", "é?")]
