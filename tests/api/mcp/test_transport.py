"""Bad messages, limits, slow calls and the request's record."""

import json

import pytest

from tests.support.mcp_client import bare, text
from tests.support.waiting import until

READ = {"name": "get_order_status", "arguments": {"order_id": 1042}}


@pytest.fixture(autouse=True)
def _short_silences(monkeypatch):
    monkeypatch.setattr("gateway.api.stream.LONGEST_SILENCE", 0.01)


@pytest.mark.parametrize(
    ("sent", "status", "code"),
    [
        ({"url": "/mcp", "content": b"{"}, 400, -32700),
        ({"url": "/mcp", "json": {"id": 1}}, 400, -32600),
        ({"url": "/mcp", "json": {"jsonrpc": "2.0", "id": [], "method": "ping"}}, 400, -32600),
        ({"url": "/mcp", "json": {"jsonrpc": "2.0", "id": 1, "result": {}}}, 400, -32600),
        ({"url": "/mcp", "json": {"jsonrpc": "2.0", "id": 1, "method": "prompts/list"}}, 200, -32601),
        ({"url": "/mcp", "content": b" " * 5000}, 413, -32600),
        (bare("prompts/list"), 404, -32601),
        (bare("tools/call"), 400, -32602),
        (bare("tools/call", name="get_order_status", arguments=[1042]), 400, -32602),
        (bare("tools/call", headers={"mcp-name": "another"}, **READ), 400, -32020),
    ],
)
def test_a_bad_message_gets_a_json_rpc_error(start, shop, sent, status, code):
    response = start({"limits": {"request_size": 4096}}, tools=shop.tools).http().post(**sent)
    assert (response.status_code, response.json()["error"]["code"], shop.reads) == (status, code, [])


def test_calls_count_against_the_limit_on_requests_and_listing_does_not(start, shop):
    roles = {"customer": {"tools": ["*"], "limits": {"requests": "1/hour"}}, "supervisor": {}}
    http = start(policy={"roles": roles}, tools=shop.tools).http()
    requests = bare("tools/list"), bare("tools/call", **READ), bare("tools/call", **READ)
    *served, refused = (http.post(**each) for each in requests)
    assert [response.status_code for response in served] == [200, 200]
    assert (refused.status_code, "retry-after" in refused.headers, len(shop.reads)) == (429, True, 1)


def test_a_slow_call_becomes_a_stream_that_is_kept_alive(gateway, shop, connect):
    shop.open.clear()
    slow = connect(gateway).begin(READ["name"], **READ["arguments"])
    until(lambda: shop.reads)
    with gateway.http().stream("POST", **bare("tools/call", **READ)) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines), next(lines)] == [": waiting"] * 2
        shop.open.set()
        *_, last = lines
    assert json.loads(last.removeprefix("data: "))["result"]["isError"] is False
    assert "Refactoring" in text(slow.result())


def test_a_client_that_leaves_ends_its_read(gateway, shop):
    shop.open.clear()
    with gateway.http().stream("POST", **bare("tools/call", **READ)):
        until(lambda: shop.reads)
    until(lambda: gateway.outcomes() == ["skipped"])


def test_a_call_has_the_requests_span_as_its_parent(otlp, gateway):
    gateway.http().post(**bare("tools/call", **READ))
    gateway.close()
    request, call = otlp.spans("POST /mcp")[0], otlp.spans("execute_tool get_order_status")[0]
    assert (len(otlp.spans()), call.parent_id) == (2, request.span_id)
