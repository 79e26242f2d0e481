"""What stands between a client and a server: TLS, and a proxy's tunnel."""

import asyncio
from contextlib import asynccontextmanager, suppress


@asynccontextmanager
async def relay(to, tls=None, greet=None):
    """Yields an address of its own, whose connections it passes on to the port of `to`."""
    tasks = []

    async def pump(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.transport.abort()

    async def pass_on(reader, writer):
        if greet:
            await greet(reader, writer)
        from_service, to_service = await asyncio.open_connection("127.0.0.1", int(to.rpartition(":")[2]))
        await asyncio.gather(pump(reader, to_service), pump(from_service, writer))

    def accept(*streams):
        tasks.append(asyncio.create_task(pass_on(*streams)))

    async with await asyncio.start_server(accept, "127.0.0.1", 0, ssl=tls) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    await asyncio.gather(*tasks)


def tunnel(status, asked):
    async def greet(reader, writer):
        asked.append((await reader.readuntil(b"\r\n\r\n")).decode().split()[:2])
        writer.write(f"HTTP/1.1 {status} -\r\ncontent-length: 0\r\n\r\n".encode())

    return greet
