"""Every way in has the same limits on a body, and takes any body without a fault of its own."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.sync.client import connect

from gateway.api.routes import ROUTES
from tests.support.console import visitor
from tests.support.mcp_client import PREVIOUS, bare, bare_yes
from tests.support.running import key
from tests.support.spoiled import spoiled
from tests.support.websocket import LAST

LIMITS = {"request_size": 4096, "request_depth": 8, "request_values": 200, "request_objects": 20}
TOO_MUCH = {
    "request_size": "x" * 5000,
    "request_depth": json.loads("[" * 9 + "]" * 9),
    "request_values": [0] * 201,
    "request_objects": [{}] * 21,
}
HELLO = {"role": "user", "content": "Hi"}
PARTS = [
    {"type": "input_text", "text": "Hi"},
    {"type": "input_image", "image_url": "data:image/png;base64,AA=="},
]
RESPONSE = {
    "model": "assistant",
    "instructions": "Be brief.",
    "store": False,
    "previous_response_id": None,
    "tools": [{"type": "function", "name": "own", "parameters": {"type": "object"}}],
    "input": [
        {"type": "message", "role": "user", "content": PARTS},
        {"type": "function_call", "call_id": "c1", "name": "own", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": "Done."},
    ],
}
ORDER = {"order_id": 1042}


def websocket(gateway):
    url = gateway.url.replace("http", "ws") + "/v1/responses"
    return connect(url, additional_headers={"authorization": f"Bearer {key('ada')}"}, proxy=None)


def last_event(connection, message):
    connection.send(json.dumps(message))
    while (event := json.loads(connection.recv(60)))["type"] not in LAST:
        pass
    return event


def test_every_route_that_reads_a_body_refuses_one_past_a_limit(start, model):
    gateway = start({"limits": LIMITS})
    paths = [path.format(id="K7M2QX4D") for path, methods in ROUTES.items() if "POST" in methods]
    http, browser = gateway.http(), visitor(gateway, "ada")
    for client, path in [*((http, path) for path in [*paths, "/mcp"]), (browser, "/completions")]:
        for limit, value in TOO_MUCH.items():
            response = client.post(path, json={"model": "assistant", "more": value})
            assert response.status_code in (400, 413), path
            assert f"limits.{limit}" in response.json()["error"]["message"], path
    assert model.requests == []


@pytest.mark.parametrize("limit", TOO_MUCH)
def test_a_websocket_refuses_a_message_past_a_limit(start, model, limit):
    message = {"type": "response.create", "model": "assistant", "input": "Hi", "more": TOO_MUCH[limit]}
    with websocket(start({"limits": LIMITS})) as connection:
        assert f"limits.{limit}" in last_event(connection, message)["error"]["message"]
    assert model.requests == []


def test_every_way_to_send_a_conversation_limits_its_messages(start, model):
    gateway, many = start({"limits": {"request_messages": 3}}), [HELLO] * 4
    for path, body in {
        "/v1/responses": {"input": many},
        "/v1/responses/compact": {"input": many},
        "/v1/messages": {"messages": many, "max_tokens": 10},
        "/v1/messages/count_tokens": {"messages": many},
    }.items():
        response = gateway.http().post(path, json={"model": "assistant"} | body)
        assert (response.status_code, "limits.request_messages" in response.text) == (413, True), path
    with websocket(gateway) as connection:
        event = last_event(connection, {"type": "response.create", "model": "assistant", "input": many})
    assert "limits.request_messages" in event["error"]["message"]
    assert model.requests == []


def test_no_generated_compaction_gets_a_500(gateway, model):
    http, model.respond = gateway.http(), lambda body: "A summary."
    output = http.post("/v1/responses/compact", json=RESPONSE).json()["output"]

    @settings(max_examples=150)
    @given(spoiled(RESPONSE | {"input": output + RESPONSE["input"]}))
    def check(body):
        assert http.post("/v1/responses/compact", content=json.dumps(body)).status_code < 500

    check()


def test_a_websocket_answers_every_generated_message_and_stays_open(gateway, model):
    model.respond = lambda body: "Hi"
    sound = RESPONSE | {"type": "response.create", "generate": True, "stream_id": "main"}
    with websocket(gateway) as connection:

        @settings(max_examples=150)
        @given(spoiled(sound))
        def check(message):
            event = last_event(connection, message)
            assert event["type"] == "response.completed" or event["status"] < 500

        check()
        assert last_event(connection, sound)["type"] == "response.completed"


def test_no_generated_mcp_message_gets_an_internal_error_or_runs_a_write(gateway, shop):
    def of_the_previous_revision(method, **params):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return {"json": body, "headers": {"mcp-protocol-version": PREVIOUS}}

    http, client = gateway.http(), {"name": "test", "version": "1"}
    sound = [
        bare("tools/list", cursor="1"),
        bare("tools/call", name="get_order_status", arguments=ORDER),
        bare_yes("K7M2QX4D", "cancel_order", ORDER),
        of_the_previous_revision("initialize", protocolVersion=PREVIOUS, capabilities={}, clientInfo=client),
        of_the_previous_revision("tools/call", name="get_order_status", arguments=ORDER),
        of_the_previous_revision("notifications/cancelled", requestId=1),
    ]

    @settings(max_examples=300)
    @given(st.one_of(st.tuples(spoiled(each["json"]), st.just(each["headers"])) for each in sound))
    def check(message):
        response = http.post("/mcp", content=json.dumps(message[0]), headers=message[1])
        assert response.status_code < 500
        assert '"code":-32603' not in response.text

    check()
    assert shop.writes == []
