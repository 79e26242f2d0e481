import asyncio
import socket
import time

import pytest

from gateway.backends.connections import Connections
from gateway.backends.router import Router
from gateway.config.settings import Settings
from gateway.core.chat import RoundRequest
from gateway.core.records import RoundRecord
from gateway.core.tasks import stop
from gateway.core.trace import Trace
from gateway.core.user import User
from tests.support.wire import HELLO


class Rounds:
    """Asks a router for rounds of its model "assistant", and keeps the last one's record."""

    def __init__(self, router, connections):
        self.router, self.connections = router, connections

    def begin(self, stream, messages=HELLO, **fields):
        trace, user = Trace("a" * 32, "b" * 16), User("ada", ("customer",))
        self.record = RoundRecord(trace=trace, user=user, model="assistant", started=time.time())
        return RoundRequest(messages, fields, stream), self.record

    def stream(self, **fields):
        return self.events(*self.begin(True, **fields))

    async def events(self, request, record):
        """The deltas, and then the reply. The backend waits for each to be taken."""
        deltas, taken = asyncio.Queue(), asyncio.Event()

        def sink(delta):
            deltas.put_nowait(delta)
            taken.clear()
            return taken

        streaming = asyncio.create_task(self.router.stream(request, record, sink))
        streaming.add_done_callback(lambda _: deltas.put_nowait(None))
        try:
            while delta := await deltas.get():
                yield delta
                taken.set()
            yield streaming.result()
        finally:
            await stop(streaming)

    async def reply(self, stream=False, **fields):
        if stream:
            return [event async for event in self.stream(**fields)][-1]
        return await self.router.complete(*self.begin(False, **fields))

    async def text(self, stream=False, **fields):
        return (await self.reply(stream, **fields)).choices[0].message.content


@pytest.fixture
async def route():
    """`await route(settings of "assistant", other=settings of another model)`, for what no client can see."""
    connections = Connections()

    async def make(assistant, **others):
        auth = {"keys": [{"user": "ada", "roles": ["customer"], "key": "k" * 32}]}
        router = Router(Settings(auth=auth, models={"assistant": assistant, **others}), connections)
        await router.prepare()
        return Rounds(router, connections)

    yield make
    await connections.close()


@pytest.fixture
def dead_url():
    """A port of ours on which nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}/v1"


@pytest.fixture
async def listen():
    """`await listen(handler)` gives the URL of a bare TCP server, for faults below HTTP."""
    servers, tasks = [], []

    async def start(handler):
        async def guarded(reader, writer):
            try:
                await handler(reader, writer)
            except (ConnectionError, asyncio.IncompleteReadError):
                pass
            finally:
                writer.transport.abort()

        def accept(*streams):
            tasks.append(asyncio.create_task(guarded(*streams)))

        servers.append(await asyncio.start_server(accept, "127.0.0.1", 0, backlog=1024))
        return f"http://127.0.0.1:{servers[-1].sockets[0].getsockname()[1]}/v1"

    yield start
    for server in servers:
        server.close()
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
