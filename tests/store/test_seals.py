import asyncio

from gateway.store.base import PAGE_BYTES, Change
from gateway.store.seals import Sealer, each_seal
from gateway.store.verify import verify
from tests.support.stores import SIGNER, entry, opened


async def test_workers_that_write_and_seal_at_once_make_one_chain_and_announce_each_record_once(store, url):
    announced = []

    async def keep_sealing(sealer):
        while len(announced) < 1200:
            await sealer.seal()
            await asyncio.sleep(0.001)

    async def write(worker, user):
        for n in range(20):
            await worker.commit(user, [Change(str(n), b"", 60)], [entry(user)])
            await worker.record([entry(user) for _ in range(5)])

    async with opened(url) as other:
        sealers = [Sealer(each, SIGNER, lambda _, rows: announced.extend(rows)) for each in (store, other)]
        writing = [write(worker, user) for worker in (store, other) for user in "abcde"]
        async with asyncio.timeout(120):
            await asyncio.gather(*map(keep_sealing, sealers), *writing)

    found = await verify(store, SIGNER)
    assert (found.records, found.unsealed) == (1200, 0)
    assert len({row.number for row in announced}) == len(announced) == 1200


async def test_a_seal_covers_a_bounded_number_of_bytes(store):
    await store.record([entry(result="x" * (PAGE_BYTES // 16)) for _ in range(50)])
    await Sealer(store, SIGNER).seal()
    assert max([len(list(seal.digests())) async for seal in each_seal(store)]) <= 20
    assert (await verify(store, SIGNER)).records == 50
