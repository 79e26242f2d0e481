"""A stream keeps its order whatever its client does, and is never silent for long."""

import asyncio
import threading
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.api.stream import EventStream, StreamWriter
from gateway.testing import call, raw
from tests.support.wire import DONE, HELLO, delta, fragment

APIS = {
    "/v1/chat/completions": ("messages", ": waiting", "data: [DONE]"),
    "/v1/responses": ("input", ": waiting", "event: response.completed"),
    "/v1/messages": ("messages", "event: ping", "event: message_stop"),
}


@pytest.mark.parametrize("path", APIS)
@pytest.mark.parametrize("slow", ["first word", "next word", "call of ours", "tool"])
def test_a_stream_shows_that_it_is_alive(gateway, model, shop, monkeypatch, path, slow):
    monkeypatch.setattr("gateway.api.stream.LONGEST_SILENCE", 0.02)
    shop.open = go_on = threading.Event()
    begun = fragment("get_order_status", '{"order_id": 1042}', index=0, id="a")
    before = {"next word": [delta(content="One")], "call of ours": [delta(tool_calls=[begun])]}.get(slow, [])
    model.script(
        call("get_order_status", order_id=1042)
        if slow == "tool"
        else raw([*before, go_on, delta("stop"), DONE])
    )
    field, sign_of_life, end = APIS[path]
    with gateway.http().stream(
        "POST", path, json={"model": "assistant", "stream": True, field: HELLO}
    ) as reply:
        lines, signs = reply.iter_lines(), 0
        while signs < 3:
            signs += next(lines) == sign_of_life and bool(shop.reads if slow == "tool" else model.requests)
        go_on.set()
        assert end in list(lines)


class Wire:
    """A server's two ways to write, to a client that reads only while `reading` is set."""

    def __init__(self):
        self.received, self.ended, self.reading = b"", False, asyncio.Event()

    async def write(self, piece, *, more):
        assert not self.ended
        await self.reading.wait()
        self.received += piece
        self.ended = not more

    def write_now(self, piece):
        assert self.received, "the head has not gone out"
        if self.reading.is_set():
            self.received += piece
        return self.reading.is_set()


@given(st.lists(st.sampled_from([0, 1, 40_000, "read", "stall", "pause"]), max_size=40), st.booleans())
def test_every_piece_arrives_once_and_in_order_and_only_a_backlog_makes_its_source_wait(steps, at_once):
    async def play():
        wire, given, backlogs = Wire(), b"", []
        stream = EventStream(produce=None, render=bytes, failure=None)
        with closing(StreamWriter(stream, wire, wire.write_now if at_once else None, 60)) as writer:
            for number, step in enumerate(steps):
                if step == "pause":
                    await asyncio.sleep(0)
                elif isinstance(step, str):
                    wire.reading.set() if step == "read" else wire.reading.clear()
                else:
                    given += (piece := bytes([number]) * step)
                    backlog = writer.put(piece)
                    assert bool(backlog) == (step > 0 and len(given) - len(wire.received) > 64 * 1024)
                    assert not (backlog and backlog.is_set())
                    backlogs += filter(None, [backlog])
            wire.reading.set()
            for backlog in backlogs:
                await backlog.wait()
            await writer.finish(b"end")
        assert (wire.received, wire.ended) == (given + b"end", True)

    asyncio.run(play())
