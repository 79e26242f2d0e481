"""Services for tools to call."""

import asyncio
import gzip
import socket
from contextlib import contextmanager

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"]


class Echo(Starlette):
    """Describes each request, sets a cookie, and misbehaves in the ways that its routes name."""

    def __init__(self):
        self.requests = []
        super().__init__(routes=[Route("/{path:path}", self.answer, methods=METHODS)])

    async def answer(self, request):
        if (request.method, request.url.path) == ("HEAD", "/"):  # The gateway only asks whether it is up.
            return Response()
        seen = {
            "method": request.method,
            "path": request.scope["raw_path"].decode(),
            "query": request.url.query,
            "headers": dict(request.headers),
            "body": (await request.body()).decode(),
        }
        self.requests.append(seen)
        match request.path_params["path"].split("/"):
            case ["status", status]:
                headers = {"location": request.query_params["to"]} if "to" in request.query_params else {}
                return Response(
                    "" if status == "204" else "No such book.", int(status), headers, "text/plain"
                )
            case ["reply", "hanging"]:
                await request.receive()
                return Response()
            case ["reply", kind]:
                return _reply(kind)
        return JSONResponse(seen, headers={"set-cookie": "session=private"})


def _reply(kind):
    async def endless():
        while True:
            yield b"x" * 65536
            await asyncio.sleep(0)

    async def broken():
        yield b'{"total": 4'
        raise ConnectionAbortedError

    replies = {
        "endless": lambda: StreamingResponse(endless(), media_type="text/plain"),
        "broken": lambda: StreamingResponse(broken(), media_type="application/json"),
        "bomb": lambda: Response(
            gzip.compress(b"x" * 2**20) * 1000, 200, {"content-encoding": "gzip"}, "text/plain"
        ),
        "binary": lambda: Response(b"\x89PNG\0\xff", media_type="image/png"),
        "malformed": lambda: Response(b'{"total": 4', media_type="application/json"),
        "deep": lambda: Response(b"[" * 5000 + b"]" * 5000, media_type="application/json"),
        "latin": lambda: Response(b"caf\xe9", media_type="text/plain; charset=latin-1"),
    }
    return replies[kind]()


@contextmanager
def reserved_port():
    """A port that refuses connections whenever no server of ours is on it, and that nobody else is given."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
