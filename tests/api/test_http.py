"""A stream is never silent for long, whatever it waits for."""

import threading

import pytest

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
