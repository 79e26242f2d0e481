"""Runs an MCP server as a child process.

The SDK's own transport passes on part of our environment, and keeps a line in memory however long it grows.
"""

import logging
import re
import shutil
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import ByteReceiveStream, ObjectReceiveStream, ObjectSendStream, Process
from mcp.os.posix.utilities import terminate_posix_process_tree
from mcp.shared.message import SessionMessage
from mcp.types import PARSE_ERROR, ErrorData, JSONRPCError, jsonrpc_message_adapter

log = logging.getLogger(__name__)

_GRACE = 2.0
_EDGE = 256
_ID = re.compile(rb'\A\s*\{[^{\[]*?"id"\s*:\s*(\d{1,18})|"id"\s*:\s*(\d{1,18})[^{}]*\}\s*\Z')
_PIPE_CLOSED = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


@asynccontextmanager
async def child_process(
    command: Sequence[str], env: Mapping[str, str], directory: Path, limit: int, on_exit: Callable[[], None]
) -> AsyncIterator[Any]:
    """An MCP transport. The server's standard error is ours."""
    program = shutil.which(directory / command[0] if "/" in command[0] else command[0], path=env.get("PATH"))
    if program is None:
        raise FileNotFoundError(f"there is no program {command[0]!r}")
    process = await anyio.open_process(
        [program, *command[1:]], env=env, cwd=directory, stderr=None, start_new_session=True
    )
    received, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, to_send = anyio.create_memory_object_stream[SessionMessage]()
    try:
        async with received, incoming, outgoing, to_send, anyio.create_task_group() as tasks:
            tasks.start_soon(_read, process, received, limit, on_exit)
            tasks.start_soon(_write, process, to_send)
            yield incoming, outgoing
            tasks.cancel_scope.cancel()
    finally:
        with anyio.CancelScope(shield=True):
            await _stop(process)


async def _read(
    process: Process, received: ObjectSendStream[Any], limit: int, on_exit: Callable[[], None]
) -> None:
    assert process.stdout
    with suppress(*_PIPE_CLOSED):
        async with received:
            async for line, whole in _lines(process.stdout, limit):
                if message := _message(line, whole, limit):
                    await received.send(SessionMessage(message))
    on_exit()


async def _write(process: Process, to_send: ObjectReceiveStream[SessionMessage]) -> None:
    assert process.stdin
    with suppress(*_PIPE_CLOSED):
        async with to_send:
            async for sent in to_send:
                line = sent.message.model_dump_json(by_alias=True, exclude_unset=True)
                await process.stdin.send(f"{line}\n".encode())


async def _stop(process: Process) -> None:
    assert process.stdin
    with anyio.move_on_after(_GRACE), suppress(*_PIPE_CLOSED):
        await process.stdin.aclose()
        await process.wait()
    await terminate_posix_process_tree(process, _GRACE)
    with anyio.move_on_after(_GRACE):
        await process.aclose()


async def _lines(stream: ByteReceiveStream, limit: int) -> AsyncIterator[tuple[bytes, bool]]:
    """Each line, and whether it is whole. Of one over the limit, only the two ends are kept."""
    line, whole = bytearray(), True
    async for chunk in stream:
        for index, piece in enumerate(chunk.split(b"\n")):
            if index:
                yield bytes(line), whole
                line, whole = bytearray(), True
            line += piece
            if len(line) > limit:
                del line[_EDGE:-_EDGE]
                whole = False


def _message(line: bytes, whole: bool, limit: int) -> Any:
    """A reply that cannot be read fails its own call, if its id can be made out, and no other."""
    if whole:
        with suppress(ValueError):
            return jsonrpc_message_adapter.validate_json(line, by_name=False)
    found = _ID.search(line[:_EDGE]) or _ID.search(line[-_EDGE:])
    if found and b'"jsonrpc"' in line:
        why = "the reply is malformed" if whole else f"the reply is over {limit} bytes (limits.result_size)"
        return JSONRPCError(
            jsonrpc="2.0", id=int(found[1] or found[2]), error=ErrorData(code=PARSE_ERROR, message=why)
        )
    if line.strip():
        log.warning("An MCP server wrote a line that is no message; it should log to standard error")
    return None
