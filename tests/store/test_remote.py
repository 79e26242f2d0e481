import pytest

from gateway.core.errors import StoreUnavailable
from gateway.store.base import Change
from tests.support.postgres import PostgresServer
from tests.support.redis import RedisServer
from tests.support.stores import opened, until_back

CLAIM = [Change("claim", b"mine", 600, expect=None)]


@pytest.fixture(params=[PostgresServer, RedisServer])
def server(request):
    with request.param() as server:
        yield server


async def test_a_server_that_is_down_at_the_start_is_used_once_it_is_up_and_a_crash_loses_no_claim(server):
    server.kill()
    async with opened(server.url) as store:
        with pytest.raises(StoreUnavailable, match="cannot be reached"):
            await store.commit("ada", CLAIM)
        server.start()
        await until_back(store)
        version = await store.commit("ada", CLAIM)
        server.restart()
        await until_back(store)
        assert (await store.read("ada", ["claim"]))[0].version == version
