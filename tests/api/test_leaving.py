"""A client that leaves, or stalls."""

import json
import socket
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest

from gateway import Gateway
from gateway.testing import call, hang, raw, serve
from tests.support.processes import GatewayProcess
from tests.support.running import key, write_files
from tests.support.waiting import until

TOKEN = b'data: {"choices":[{"index":0,"delta":{"content":"%s"}}]}\n\n'
PIPELINED = "GET /healthz HTTP/1.1\r\nhost: g\r\n\r\n"


@contextmanager
def request(gateway, stream, withheld=0, then=""):
    body = json.dumps(
        {"model": "assistant", "stream": stream, "messages": [{"role": "user", "content": "Hi"}]}
    )
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: g\r\nauthorization: Bearer {key('ada')}"
    with socket.create_connection(("127.0.0.1", httpx.URL(gateway.url).port), timeout=60) as connection:
        connection.sendall(f"{head}\r\ncontent-length: {len(body) + withheld}\r\n\r\n{body}{then}".encode())
        yield connection


def test_the_backend_is_left_before_the_first_token(gateway, model, stream):
    model.script(hang())
    with request(gateway, stream):
        until(lambda: model.requests)
    until(lambda: model.disconnects == 1)


def test_the_backend_is_left_mid_stream(gateway, model, caplog):
    model.script(hang(TOKEN % b"Hello"))
    with request(gateway, stream=True) as connection:
        connection.recv(1)
    until(lambda: model.disconnects == 1)
    gateway.close()
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


def test_a_request_with_another_behind_it_also_learns_that_its_client_has_left(tmp_path, model, stream):
    model.script(hang())
    with GatewayProcess(write_files(tmp_path, model.url)) as process:
        with request(process.ready(), stream, then=PIPELINED):
            until(lambda: model.requests)
        until(lambda: model.disconnects == 1)
        assert process.stop() == 0
    assert '"status": 499' in process.log.read_text()
    assert "Traceback" not in process.log.read_text()


@pytest.mark.parametrize("error", [OSError, RuntimeError])
def test_a_send_that_fails_ends_the_turn(tmp_path, model, error):
    gateway = Gateway.from_file(write_files(tmp_path, model.url))

    async def app(scope, receive, send):
        async def failing(message):
            if message["type"] == "http.response.body":
                raise error("closed")
            await send(message)

        await gateway(scope, receive, failing)

    model.script(hang(TOKEN % b"Hello"))
    with serve(app) as url, request(SimpleNamespace(url=url), stream=True):
        until(lambda: model.disconnects == 1, 20)


@pytest.mark.parametrize("limits", [{"shutdown_grace": "1s"}, {"client_stall": "2s"}], ids=["grace", "stall"])
def test_a_client_that_has_stalled_at_a_stop_is_recorded_as_gone(tmp_path, model, otlp, limits):
    model.script(hang(*[TOKEN % (b"x" * 100_000)] * 300))
    config = write_files(tmp_path, model.url, {"limits": limits})
    with GatewayProcess(config) as process, request(process.ready(), stream=True) as connection:
        connection.recv(1)
        assert process.stop() == 0
    [span] = [span for span in otlp.spans() if span.name.startswith("POST")]
    assert span.attributes["error.type"] == "client_left"


def test_a_read_is_cancelled_and_no_further_call_starts(gateway, model, shop, stream):
    shop.open.clear()
    model.script([call("get_order_status", order_id=1042), call("refund_order", order_id=1042, amount=5)])
    with request(gateway, stream):
        until(lambda: shop.reads)
    until(lambda: gateway.outcomes() == ["skipped", "skipped"])
    assert (shop.ended, shop.writes) == ([], [])


def test_a_write_under_way_finishes_and_is_recorded(gateway, model, shop, stream):
    shop.open.clear()
    model.script([call("refund_order", order_id=1042, amount=amount) for amount in (5, 6)])
    with request(gateway, stream):
        until(lambda: shop.writes)
    until(lambda: '"499"' in gateway.http().get("/metrics").text)
    shop.open.set()
    until(lambda: gateway.outcomes() == ["ok", "skipped"])
    assert len(model.requests) == 1


def test_a_client_that_stops_reading_is_dropped(start, model):
    gateway = start({"limits": {"client_stall": "200ms"}})
    model.script(raw([TOKEN % (b"x" * 100_000)] * 300 + [60.0]))
    with request(gateway, stream=True):
        until(lambda: model.disconnects == 1)


def test_a_body_that_stops_arriving_is_refused(start):
    with request(start({"limits": {"client_stall": "200ms"}}), stream=False, withheld=1) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")
