import asyncio
from contextlib import asynccontextmanager, suppress
from itertools import count

import asyncpg
import pytest

from gateway.core.errors import StoreUnavailable
from gateway.core.tasks import stop
from gateway.store.base import CACHED, Change, Increment, Member, Search, Spending, Usage
from gateway.store.postgres import store as postgres_store
from gateway.store.retention import forget
from gateway.store.seals import Sealer
from gateway.store.verify import verify
from gateway.testing import call
from tests.support.chat import Chat
from tests.support.postgres import USER, PostgresServer, shared_server, sql
from tests.support.programs import self_signed
from tests.support.redis import RedisServer
from tests.support.shop import POLICY
from tests.support.stores import SIGNER, entry, opened, refusal, short_deadline, until_back
from tests.support.waiting import until

CLAIM = [Change("claim", b"mine", 600, expect=None)]


@pytest.fixture
def url():
    return shared_server().new_database()


@pytest.fixture
def server():
    """One that a test may set up as it likes."""
    with PostgresServer() as server:
        yield server


async def test_an_unfit_database_is_refused_with_the_cure(url):
    assert "createdb" in await refusal(f"{url}-typo")
    assert 'an option in "url" is wrong' in await refusal(f"{url}?sslmode=always")
    assert 'an option in "url" is wrong' in await refusal(f"{url}?colour=blue")
    sql(url, "CREATE TABLE records (title text)")
    assert '"records" already exists; name a database of the gateway\'s own' in await refusal(url)


async def test_the_password_the_rights_and_the_disk_are_checked(server):
    sql(server.url, "CREATE ROLE own LOGIN PASSWORD 'p@ss/word'")
    sql(server.url, "CREATE DATABASE own OWNER own")
    sql(server.url, "REVOKE CREATE ON SCHEMA public FROM public")
    (server.data / "pg_hba.conf").write_text("host all gateway all trust\nhost all own all scram-sha-256\n")
    server.restart()
    address = f"127.0.0.1:{server.port}"

    assert "password" in await refusal(f"postgresql://own@{address}/own")
    assert "guess" not in await refusal(f"postgresql://own:guess@{address}/own")
    assert "owner of the database" in await refusal(f"postgresql://own:p%40ss%2Fword@{address}/postgres")
    async with opened({"url": f"postgres://own@{address}/own", "password": "p@ss/word"}) as store:
        assert await store.commit("ada", CLAIM)
        server.set("fsync", "off")
        for operation in store.ping(), store.commit("grace", CLAIM):
            with pytest.raises(StoreUnavailable, match="fsync = on"):
                await operation
    assert "fsync = on" in await refusal(server.url)


async def test_tls_checks_the_servers_certificate(server):
    public, _ = self_signed(server.data, USER)
    server.set("ssl", "on")
    checked = f"{server.url}?sslmode=verify-full&sslrootcert={public}"
    async with opened(checked) as store:
        assert await store.commit("ada", CLAIM)
    assert "not trusted" in await refusal(checked.replace("127.0.0.1", "localhost"))
    assert "missing.pem" in await refusal(checked.replace("server.crt", "missing.pem"))


async def test_a_crash_loses_no_record_that_the_ledger_has_taken():
    with PostgresServer(wal_writer_delay="10s") as server:
        async with opened(server.url) as store:
            for _ in range(3):
                await store.record([entry()])
        server.restart()
        async with opened(server.url) as store:
            assert len(await store.search(Search())) == 3


async def test_workers_that_start_together_share_one_new_database(url):
    async def claim():
        async with opened(url) as store:
            await until_back(store)
            return await store.commit("ada", CLAIM)

    assert len(list(filter(None, await asyncio.gather(*(claim() for _ in range(6)))))) == 1


async def test_a_seal_waits_for_a_record_that_is_numbered_and_not_yet_committed(url):
    async with opened(url) as store:
        await store.commit("ada", [Change("a", b"", 60)], [slow := entry()])
        blocker = await asyncpg.connect(url)
        await blocker.execute("BEGIN; SELECT FROM calls FOR UPDATE")
        committing = asyncio.create_task(store.commit("ada", [], [entry(id=slow.id)]))
        await asyncio.to_thread(until, lambda: sql(url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        await store.record([entry()])
        await Sealer(store, SIGNER).seal()
        await blocker.close()
        await committing
        await Sealer(store, SIGNER).seal()
        assert (await verify(store, SIGNER)).records == 3


async def test_words_are_found_alike_among_the_newest_calls_and_through_their_index(url, monkeypatch):
    monkeypatch.setattr(postgres_store, "_NEWEST", 20)
    async with opened(url) as store:
        calls = [entry(at=store.now() - n, arguments=[f"n{n}", f"third{n % 3}"], rule="r") for n in range(90)]
        await store.record(calls)
        for text, found in ("third0", calls[::3]), ("n80", [calls[80]]), ("n80 third0", []):
            for search in (
                Search(text=text, limit=5),
                Search(text=text, rule="r"),
                Search(text=text, user="ada"),
            ):
                assert await store.search(search) == found[: search.limit]
                assert await store.count_entries(search) == len(found[: search.limit])


async def test_no_confirmed_claim_is_lost_when_a_synchronous_standby_is_promoted_under_load(server):
    confirmed = {}

    async def claim(store, user):
        for n in count():
            with suppress(StoreUnavailable):
                confirmed[user, str(n)] = await store.commit(
                    user, [Change(str(n), b"", 600, None)], [entry(user)]
                )
                continue
            await asyncio.sleep(0.02)

    async def more(claims):
        enough = len(confirmed) + claims
        await asyncio.to_thread(until, lambda: len(confirmed) >= enough, 90)

    with PostgresServer(primary=server) as standby:
        server.set("synchronous_standby_names", "*")
        hosts = f"127.0.0.1:{standby.port},127.0.0.1:{server.port}"
        async with opened(f"postgresql://gateway@{hosts}/postgres") as store:
            await until_back(store)
            load = [asyncio.create_task(claim(store, f"user-{n}")) for n in range(16)]
            await more(200)
            # The standby hears no more, so a claim that did not wait for it would be lost with the primary.
            await asyncio.to_thread(standby.kill)
            await asyncio.sleep(0.5)
            await asyncio.to_thread(server.kill)
            await asyncio.to_thread(standby.start)
            sql(standby.url, "SELECT pg_promote()")
            await more(200)
            await stop(*load)
            held = {(user, key): (await store.read(user, [key]))[0] for user, key in confirmed}
            assert {place: document and document.version for place, document in held.items()} == confirmed
            await Sealer(store, SIGNER).seal()
            assert (await verify(store, SIGNER)).records >= len(confirmed)

            standby.set("synchronous_standby_names", "*")
            with pytest.raises(StoreUnavailable, match="has no standby"):
                await store.ping()


@asynccontextmanager
async def counting_round_trips(url):
    """A relay. It yields its URL and what clients have sent, one item for each round trip."""
    sent, port = [], shared_server().port

    async def copy(reader, writer, seen):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                seen.append(data)
                writer.write(data)
        writer.close()

    async def relay(client, to_client):
        server, to_server = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(client, to_server, sent), copy(server, to_client, []))

    async with await asyncio.start_server(relay, "127.0.0.1") as listener:
        yield url.replace(str(port), str(listener.sockets[0].getsockname()[1])), sent


async def test_a_write_takes_three_round_trips(url, start, model, shop):
    def refund(gateway, amount):
        model.script(call("refund_order", order_id=1042, amount=amount), "Done.")
        Chat(gateway.client()).say(f"Refund {amount}")

    async with counting_round_trips(url) as (relayed, sent):
        gateway = await asyncio.to_thread(start, {"store": relayed}, POLICY, shop.tools)
        for amount in range(1, 6):
            await asyncio.to_thread(refund, gateway, amount)
        await asyncio.to_thread(gateway.close)

    assert len(shop.writes) == 5
    assert sum(b"round:" in data or b"write:" in data for data in sent) == 3 * 5


async def test_redis_beside_it_keeps_counters_and_cached_replies_and_may_be_lost(url):
    with RedisServer(appendonly="no", maxmemory="100mb", maxmemory_policy="allkeys-lru") as redis:
        async with opened({"url": url, "redis": redis.url}) as store:
            day, keys = int(store.now() // 86400), [f"{CACHED}a", "step:b"]
            batch = Spending("w", 1, [Increment("ada", "n", 60, 5)], [Usage(day, "ada", "m", 1)])
            await store.remember(*(Member("ada", key, "", b"1", 60) for key in keys))
            await store.spend(batch)
            await store.spend(batch)
            assert (await store.count([Increment("ada", "n", 60, 1)]))[0].total == 6
            assert await store.recall("ada", keys) == {key: [b"1"] for key in keys}
            assert sql(url, "SELECT key FROM members UNION SELECT name FROM counters") == [("step:b",)]

            with redis.frozen():
                with pytest.raises(StoreUnavailable), short_deadline():
                    await store.count([Increment("ada", "n", 60, 1)])
                assert await store.commit("ada", CLAIM)
                assert await store.usage(day, day) == batch.usage
        async with opened({"url": url, "redis": redis.url}) as store:
            await forget(store, SIGNER, "ada")
        assert redis.client.keys("*ada*") == []
