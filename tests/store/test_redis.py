import asyncio
import math
import time
from contextlib import asynccontextmanager

import pytest

from gateway.core.errors import StoreUnavailable
from gateway.store.base import DEADLINE, Change, Increment, Member, Spending, Usage
from gateway.store.redis.client import CONNECTIONS
from gateway.testing import call
from tests.support.chat import Chat
from tests.support.programs import self_signed
from tests.support.redis import RedisServer, reserve_port
from tests.support.shop import POLICY
from tests.support.stores import entry, opened, refusal, until_back
from tests.support.waiting import until

CLAIM = [Change("claim", b"mine", 600, expect=None)]


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.mark.parametrize(
    ("directives", "cure"),
    [
        ({"appendonly": "no"}, "appendonly yes"),
        ({"maxmemory": "100mb", "maxmemory_policy": "volatile-lru"}, "maxmemory-policy noeviction"),
        ({"cluster_enabled": "yes", "cluster_port": "{spare}"}, "Cluster"),
        ({"replicaof": "127.0.0.1 {spare}"}, "name the master"),
    ],
)
async def test_an_unfit_server_is_refused_with_the_cure(directives, cure):
    with reserve_port() as spare:
        directives = {name: value.format(spare=spare.getsockname()[1]) for name, value in directives.items()}
        with RedisServer(**directives) as server:
            assert cure in await refusal(server.url)


async def test_a_cluster_node_is_refused_even_if_it_owns_every_slot():
    with (
        reserve_port() as spare,
        RedisServer(cluster_enabled="yes", cluster_port=spare.getsockname()[1]) as node,
    ):
        node.client.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        until(lambda: node.client.cluster("INFO")["cluster_state"] == "ok")
        assert "Cluster is not supported" in await refusal(node.url)


async def test_a_server_that_becomes_unsafe_takes_no_claim_until_it_is_mended(server):
    async with opened(server.url) as store:
        server.client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
        for operation in (store.ping(), store.commit("ada", CLAIM)):
            with pytest.raises(StoreUnavailable, match="evicts"):
                await operation
        server.client.config_set("maxmemory-policy", "noeviction")
        await until_back(store)
        assert await store.commit("ada", CLAIM)


async def test_a_full_server_takes_no_part_of_a_commit(server):
    async with opened(server.url) as store:
        server.client.config_set("maxmemory", 1)
        with pytest.raises(StoreUnavailable, match="maxmemory"):
            await store.commit("ada", CLAIM, [entry()])
        server.client.config_set("maxmemory", 0)
        await until_back(store)
        assert server.client.keys() == [b"gateway:format"]


async def test_a_server_that_has_lost_the_script_is_given_it_again(server):
    async with opened(server.url) as store:
        server.client.script_flush()
        assert await store.commit("ada", CLAIM)


async def test_the_password_is_taken_from_the_url_or_from_its_own_setting():
    with RedisServer(requirepass="p@ss/word", user="gateway on >other ~gateway:* +@all -config") as server:
        host = server.url.removeprefix("redis://")
        assert "password" in await refusal(server.url)
        assert "guess" not in await refusal(f"redis://:guess@{host}")
        for settings in (
            f"redis://:p%40ss%2Fword@{host}/1",
            {"url": f"{server.url}/2", "password": "p@ss/word"},
            f"redis://gateway:other@{host}/3",
        ):
            async with opened(settings) as store:
                assert await store.commit("ada", CLAIM)


async def test_tls_checks_the_certificates_of_both_sides(tmp_path):
    public, key = self_signed(tmp_path)
    both = tmp_path / "both.pem"
    both.write_text(key.read_text() + public.read_text())
    with reserve_port() as spare:
        port = spare.getsockname()[1]
        with RedisServer(tls_port=port, tls_cert_file=public, tls_key_file=key, tls_ca_cert_file=public):
            settings = {"url": f"rediss://127.0.0.1:{port}", "ca_file": public, "cert_file": both}
            async with opened(settings) as store:
                assert await store.commit("ada", CLAIM)
            assert "not trusted" in await refusal(settings | {"ca_file": None})
            assert "not trusted" in await refusal(settings | {"url": f"rediss://localhost:{port}"})
            assert "and its unencrypted key" in await refusal(settings | {"cert_file": public})
            assert "No such file" in await refusal(settings | {"ca_file": tmp_path / "missing.pem"})


@asynccontextmanager
async def losing_a_reply(server, to, meanwhile):
    """A relay that closes the connection in place of the reply to the first request that has `to` in it."""
    lost, relays = [], []

    async def relay(client, to_client):
        relays.append(asyncio.current_task())
        redis, to_redis = await asyncio.open_connection("127.0.0.1", server.port)
        doomed = False

        async def forward():
            nonlocal doomed
            while request := await client.read(65536):
                if to in request and not lost:
                    doomed = True
                    lost.append(request)
                to_redis.write(request)
            to_redis.close()

        forwarding = asyncio.create_task(forward())
        while (reply := await redis.read(65536)) and not doomed:
            to_client.write(reply)
        if doomed:
            await meanwhile()
        to_client.close()
        await forwarding

    async with await asyncio.start_server(relay, "127.0.0.1") as listener:
        yield f"redis://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    await asyncio.gather(*relays)
    assert lost


async def test_a_commit_whose_reply_was_lost_knows_its_own_work(server):
    async with opened(server.url) as other:
        seen = []

        async def take_over():
            seen.extend(await other.read("ada", ["claim"]))
            await other.commit("ada", [Change("claim", b"later", 600)])

        async with losing_a_reply(server, b"mine", take_over) as url, opened(url) as store:
            assert await store.commit("ada", CLAIM) == seen[0].version
        assert (await other.read("ada", ["claim"]))[0].value == b"later"


async def test_a_claim_waits_for_the_replica():
    with RedisServer(appendonly="no") as master, master.replica() as replica:
        until(master.replicas)
        async with opened(master.url) as store:
            until(lambda: replica.client.exists("gateway:format"))
            assert await store.commit("ada", CLAIM)
            assert replica.client.exists("gateway:{ada}:doc:claim")
            with replica.frozen():
                with pytest.raises(StoreUnavailable):
                    await store.commit("grace", CLAIM)
                until(lambda: master.client.info()["slave0"]["lag"] >= 5)
                with pytest.raises(StoreUnavailable, match="nor a replica"):
                    await store.ping()


async def test_a_claim_waits_for_the_disk_where_the_server_can():
    with RedisServer(appendfsync="everysec") as server:
        async with opened(server.url) as store:
            assert await store.commit("ada", CLAIM)
        can = "waitaof" in server.client.command()
        assert ("cmdstat_waitaof" in server.client.info("commandstats")) == can


def test_only_a_claim_and_a_refusal_wait_for_the_disk(server, start, model, shop):
    def waits():
        return server.client.info("commandstats").get("cmdstat_waitaof", {"calls": 0})["calls"]

    can = "waitaof" in server.client.command()
    chat = Chat(start({"store": server.url}, POLICY, shop.tools).client())
    model.script(call("cancel_order", order_id=1042), "Done.", call("cancel_order", order_id=1044), "Kept.")
    seen = [chat.say(text) and waits() for text in ("Cancel 1042", "yes", "Cancel 1044", "no")]

    assert shop.writes == [("ada", "cancel", 1042)]
    assert seen == ([0, 1, 1, 2] if can else [0] * 4)


async def test_claims_that_wait_leave_connections_for_other_work():
    with RedisServer() as master, master.replica() as replica:
        until(master.replicas)
        async with opened(master.url) as store:
            with replica.frozen():
                claims = asyncio.gather(*(store.commit(f"user-{n}", CLAIM) for n in range(CONNECTIONS + 1)))
                await asyncio.to_thread(until, lambda: master.client.info()["blocked_clients"] > CONNECTIONS)
                assert await store.read("ada", ["claim"]) == [None]
            assert all(await claims)


async def test_a_stall_of_the_gateway_itself_is_no_outage(server):
    async with opened(server.url) as store:
        claim = asyncio.create_task(store.commit("ada", CLAIM))
        await asyncio.sleep(0)
        time.sleep(DEADLINE + 0.1)  # noqa: ASYNC251
        assert await claim


async def test_a_users_data_is_under_their_own_hash_tag_and_expires(server):
    async with opened(server.url) as store:
        await store.commit("ada", [Change("a", b"1", 60, due=0, public=True)], [entry(id="1")])
        await store.remember(Member("ada", "b", "id", b"2", 60))
        await store.spend(Spending("w", 1, [Increment("ada", "n", 60, 1)], [Usage(7, "ada", "m")]))
        assert await store.due(math.inf)
    lasting = {key.decode(): server.client.ttl(key) < 0 for key in server.client.scan_iter()}
    assert {key for key in lasting if not key.startswith("gateway:{ada}:")} == {
        f"gateway:{name}"
        for name in (
            "format",
            "due",
            "records",
            "number",
            "index",
            "entry:1",
            "public:a",
            "usage:7",
            "writer:w",
        )
    }
    assert {key.removeprefix("gateway:") for key in lasting if lasting[key]} == {
        *("format", "due", "{ada}:due"),
        *("records", "number", "index", "entry:1"),
    }
