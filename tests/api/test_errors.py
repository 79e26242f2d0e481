"""Bad input gets an error that names the cause, in OpenAI's shape."""

import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.api.routes import ROUTES
from gateway.testing import call
from tests.support.chat import Chat

HELLO = {"model": "assistant", "messages": [{"role": "user", "content": "Hi"}]}


def test_a_bad_key(gateway):
    with pytest.raises(openai.AuthenticationError):
        Chat(gateway.client(api_key="wrong")).say("Hi")


def test_an_unknown_model_gets_the_nearest_name(gateway):
    with pytest.raises(openai.NotFoundError, match='did you mean "assistant"'):
        Chat(gateway.client(), model="asistant").say("Hi")


def test_a_model_outside_the_roles_is_neither_listed_nor_served(start, model):
    models = {name: {"url": model.url, "model": "m"} for name in ("assistant", "team/large")}
    roles = {"customer": {"models": ["assistant"]}, "supervisor": {}}
    gateway = start({"models": models}, {"roles": roles})
    assert [each.id for each in gateway.client().models.list()] == ["assistant"]
    assert gateway.client("sam").models.retrieve("team/large").id == "team/large"
    with pytest.raises(openai.PermissionDeniedError):
        Chat(gateway.client(), model="team/large").say("Hi")


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"model": "\xff"}', 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        ({"messages": HELLO["messages"]}, 400, "`model`"),
        (HELLO | {"messages": []}, 400, "messages: "),
        (HELLO | {"messages": [{"content": "Hi"}]}, 400, "messages[0]: Object missing required field `role`"),
        (HELLO | {"stream": "yes"}, 400, "stream: Expected `bool"),
        (HELLO | {"tools": [{"type": "function"}]}, 400, "tools[0].function.name"),
        (b'{"a":' + b"[" * 128 + b"]" * 128 + b"}", 400, "limits.request_depth"),
        (b"[" * 500_000, 400, "limits.request_depth"),
        (b"[" + b"[]," * 1_000_000, 413, "limits.request_values"),
        (HELLO | {"tools": [{}] * 50_000}, 413, "limits.request_objects"),
        (HELLO | {"messages": [1] * 400_000}, 413, "limits.request_messages"),
        (b" " * (32 * 1024 * 1024 + 1), 413, "limits.request_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body(gateway, body, status, named):
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = gateway.http().post("/v1/chat/completions", content=content)
    assert response.status_code == status
    assert named in response.json()["error"]["message"]
    assert {"x-request-id", "x-trace-id"} <= set(response.headers)


def test_a_body_at_the_depth_limit_is_served(gateway):
    assert (
        Chat(gateway.client(), extra_body={"a": json.loads("[" * 127 + "]" * 127)}).say("Hi").content == "Hi"
    )


def test_a_chunked_body_is_limited_too(start):
    http = start({"limits": {"request_size": 1000}}).http()
    assert http.post("/v1/chat/completions", content=iter([b" " * 600] * 2)).status_code == 413


def test_a_wrong_route_or_method(gateway):
    assert "/v1/chat/completions" in gateway.http().post("/chat/completions").json()["error"]["message"]
    response = gateway.http().get("/v1/chat/completions")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


WORDS = ["role", "content", "type", "text", "function", "name", "id", "refusal", "mode", "allowed_tools"]
texts = st.sampled_from(
    ["user", "assistant", "tool", "yes", "none", "x (K7M2QX4D)", "approve K7M2QX4D", *WORDS]
) | st.text(max_size=4)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=8,
)
messages = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "tool", "system"])},
    optional=dict.fromkeys(["content", "tool_calls", "tool_call_id", "refusal"], values),
)
FIELDS = ["tools", "tool_choice", "n", "stream", "stream_options", "response_format", "approved", "reason"]
bodies = st.builds(
    lambda history, more: {"model": "assistant", "messages": history} | more,
    st.lists(messages, min_size=1, max_size=4),
    st.dictionaries(st.sampled_from(FIELDS), values, max_size=2),
)


def test_no_generated_request_gets_a_500(gateway, model):
    http = gateway.http()
    model.respond = lambda body: (
        "Hi" if "Refactoring" in str(body) else call("get_order_status", order_id=1042)
    )
    routes = [(method, path.partition("{")[0], "{" in path) for path in ROUTES for method in ROUTES[path]]
    chat = ("POST", "/v1/chat/completions", False)

    @settings(max_examples=400)
    @given(st.just(chat) | st.sampled_from(routes), st.sampled_from(["K7M2QX4D", "%00", "%ff", "é"]), bodies)
    def check(route, name, body):
        method, path, named = route
        response = http.request(method, path + name * named, content=json.dumps(body))
        assert response.status_code != 500
        assert "internal_error" not in response.text

    check()
