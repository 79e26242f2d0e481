"""What only a gateway in a process of its own can show: signals, sockets and a cap on memory."""

import json
import os
import re
import resource
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from gateway.testing import call, hang, raw, say
from tests.support.processes import GatewayProcess
from tests.support.running import key, write_files
from tests.support.waiting import until
from tests.support.wire import DONE, delta

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")

TOOLS = '''
from gateway import tool

@tool
def refund(details: dict) -> str:
    """Refund."""
    return "Refunded."

@tool
def resend() -> str:
    """Resend."""
    return "Sent."
'''
WAIT = {"name": "wait", "tools": ["refund"], "then": "ask", "approvers": ["supervisor"], "wait": "4m"}
ALLOW = {"name": "allow", "tools": ["resend"], "then": "allow"}
HI = {"role": "user", "content": "Hi"}


@pytest.fixture
def process(tmp_path, model):
    (tmp_path / "tools.py").write_text(TOOLS)
    settings = {
        "tools": {"shop": {"python": "tools.py"}},
        "limits": {"client_stall": "2s", "shutdown_grace": "2s"},
    }
    with GatewayProcess(write_files(tmp_path, model.url, settings, {"rules": [WAIT, ALLOW]})) as process:
        yield process.ready()


def send(process, method, path, **body):
    content = json.dumps({"model": "assistant"} | body)
    headers = {"authorization": f"Bearer {key('ada')}"}
    return httpx.request(
        method, process.url + path, content=content, headers=headers, timeout=90, verify=False
    )


def test_a_request_that_waits_for_an_approver_gets_its_question_on_sigterm(process, model):
    model.script(call("refund", details={}))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(send, process, "POST", "/v1/chat/completions", messages=[HI])
        until(lambda: send(process, "GET", "/v1/approvals").json()["data"])
        assert process.stop() == 0
    assert "waits for approval by supervisor" in waiting.result().text
    assert "Traceback" not in process.log.read_text()


@pytest.mark.parametrize("route", ["chat/completions", "embeddings"])
def test_a_request_that_outlasts_the_grace_period_gets_a_503(process, model, route):
    model.script(hang())
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(send, process, "POST", f"/v1/{route}", messages=[HI], input="Hi")
        until(lambda: model.requests)
        assert process.stop() == 0
    assert (waiting.result().status_code, waiting.result().json()["error"]["code"]) == (
        503,
        "gateway_stopping",
    )
    assert "Traceback" not in process.log.read_text()


def test_a_turn_that_outlasts_the_grace_period_names_the_write_that_ran(process, model, stream):
    model.script(say("Sending.", call("resend")), hang())
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(send, process, "POST", "/v1/chat/completions", messages=[HI], stream=stream)
        until(lambda: len(model.requests) == 2)
        assert process.stop() == 0
    assert "already run: resend (ok)" in waiting.result().text
    assert stream or waiting.result().headers["x-should-retry"] == "false"
    assert "Traceback" not in process.log.read_text()


def test_the_connection_of_a_client_that_stops_reading_is_freed(process, model, stream):
    def sockets():
        return {os.path.realpath(path) for path in Path(f"/proc/{process.pid}/fd").iterdir()}

    token = b'data: {"choices":[{"index":0,"delta":{"content":"%s"}}]}\n\n' % (b"x" * 100_000)
    model.script(raw([token] * 150 + [60.0]) if stream else "x" * 15_000_000)
    body = json.dumps({"model": "assistant", "stream": stream, "messages": [HI]})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: g\r\nauthorization: Bearer {key('ada')}"
    before = sockets()
    with socket.create_connection(("127.0.0.1", process.port)) as connection:
        accepted = until(lambda: {name for name in sockets() - before if "socket:" in name})
        connection.sendall(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        until(lambda: accepted.isdisjoint(sockets()))


@pytest.mark.parametrize(
    ("path", "field"), [("chat/completions", "messages"), ("messages", "messages"), ("responses", "input")]
)
def test_a_client_that_falls_behind_and_catches_up_gets_every_word_in_order(process, model, path, field):
    words = [f"<{n}>" + "x" * (100_000 if 5 <= n < 105 else 0) for n in range(110)]
    pieces = [piece for word in words for piece in (delta(content=word), 0.001)]
    body = {"model": "assistant", "stream": True, field: [HI]}
    with httpx.Client(headers={"authorization": f"Bearer {key('ada')}"}, timeout=90, verify=False) as client:
        for pause in 0.7, 0:  # The second stream is on the same connection.
            model.script(raw([*pieces, delta("stop"), DONE]))
            with client.stream("POST", f"{process.url}/v1/{path}", json=body) as reply:
                time.sleep(pause)
                events = [line for line in reply.iter_lines() if line.startswith("data:") and "delta" in line]
            assert re.findall(r"<\d+>x*", "".join(events)) == words


def test_huge_requests_are_served_or_refused_under_a_cap_on_memory_and_time(process, model):
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    resource.prlimit(process.pid, resource.RLIMIT_CPU, (30, 30))
    model.respond = lambda body: "x" * 1_000_000

    many = [{"role": "user", "content": "a"}] * 40_000
    assert "limits.request_messages" in send(process, "POST", "/v1/chat/completions", messages=many).text
    assert "limits.request_messages" in send(process, "POST", "/v1/responses", input=many).text

    parts = [{"role": "user", "content": [{"type": "input_text", "text": "a"}] * 30_000}]
    assert "limits.request_objects" in send(process, "POST", "/v1/responses", input=parts * 10).text
    first = send(process, "POST", "/v1/responses", input=parts).json()["id"]
    second = send(process, "POST", "/v1/responses", input=parts, previous_response_id=first)
    assert "limits.request_objects" in second.text

    long = [{"role": "user", "content": f"no{' ' * 30_000_000}."}]
    assert send(process, "POST", "/v1/chat/completions", messages=long).status_code == 200

    long += [{"role": "assistant", "content": "a"}] * 9000
    assert send(process, "POST", "/v1/chat/completions", messages=long).status_code == 200

    [item] = send(process, "POST", "/v1/responses", input="Hi").json()["output"]
    assert (
        "limits.request_size"
        in send(process, "POST", "/v1/responses", input=[{"id": item["id"]}] * 5000).text
    )

    details = {"token": [f"a /{n}" for n in range(200)], "words": [f"{n:x}" for n in range(25_000)]}
    model.script(call("unknown", details=details))
    assert send(process, "POST", "/v1/chat/completions", messages=[HI]).status_code == 200


H2C = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABk"}


def test_a_request_that_offers_http_2_is_served_in_http_1(process):
    body = json.dumps({"model": "assistant", "messages": [HI]}).encode()
    headers = H2C | {"authorization": f"Bearer {key('ada')}"}
    with httpx.Client(base_url=process.url, headers=headers, verify=False) as http:
        for content in body, iter([body[:9], body[9:]]), body + b" " * 300_000:
            reply = http.post("/v1/chat/completions", content=content)
            assert reply.json()["choices"][0]["message"]["content"] == "Hi"
        assert http.get("/v1/models").status_code == 200
    for refused in b"CONNECT gateway:1 HTTP/1.1\r\n\r\n", b"not HTTP\r\n\r\n":
        with socket.create_connection(("127.0.0.1", process.port), timeout=60) as connection:
            connection.sendall(refused)
            assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_a_head_that_waits_for_its_body_holds_up_no_kind_of_response(process):
    body = json.dumps({"model": "assistant", "messages": [HI]}).encode()
    post = f"POST /v1/chat/completions HTTP/1.1\r\nhost: gateway\r\nauthorization: Bearer {key('ada')}\r\n"
    with socket.create_connection(("127.0.0.1", process.port), timeout=60) as connection:
        connection.sendall(b"HEAD /healthz HTTP/1.1\r\nhost: gateway\r\n\r\n")
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")
        connection.sendall(f"{post}content-length: {len(body)}\r\nexpect: 100-continue\r\n\r\n".encode())
        assert connection.recv(1000) == b"HTTP/1.1 100 Continue\r\n\r\n"
        empty = b"GET /console HTTP/1.1\r\nhost: gateway\r\n\r\n"
        connection.sendall(
            body + empty + b"GET /healthz HTTP/1.1\r\nhost: gateway\r\nconnection: close\r\n\r\n"
        )
        with connection.makefile("rb") as answers:
            assert re.findall(rb"HTTP/1.1 (\d+)", answers.read()) == [b"200", b"303", b"200"]


def test_under_a_server_that_drops_such_a_body_the_error_names_the_header(gateway):
    reply = gateway.http().post("/v1/chat/completions", json={"messages": [HI]}, headers=H2C)
    assert reply.json()["error"]["code"] == "unsupported_upgrade"
