"""Whatever a backend sends, the turn gets sound types, and the client an answer or a clear error."""

import json
import logging
from contextlib import suppress

import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gateway.backends.apis.base import APIS
from gateway.backends.assembler import Assembler, read_object
from gateway.backends.failure import Failure
from gateway.backends.fit.request import fit
from gateway.backends.fit.rules import direct_rules
from gateway.core.chat import Reply, RoundRequest
from gateway.core.errors import BadRequest
from gateway.testing import raw
from tests.support.providers import anthropic, openai
from tests.support.wire import DONE, HELLO, event

CALL = {
    "index": 0,
    "id": "a1",
    "type": "function",
    "function": {"name": "get_order_status", "arguments": "{}"},
}
MESSAGE = {
    "role": "assistant",
    "content": "Hi",
    "refusal": None,
    "reasoning_content": "Hm",
    "thinking_blocks": [{"type": "thinking", "thinking": "Hm", "signature": ""}],
}
USAGE = {"prompt_tokens": 9, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 1}}
WORDS = st.sampled_from(["", "text", "custom", "error", "length", "message", "code", "type", "index", "\0"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from([-1, 2**70, 1e308, 0.5]) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


def slots(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


@st.composite
def mangled(draw, field):
    """A sound reply or chunk, with a few values anywhere in it replaced or removed."""
    message = MESSAGE | ({"tool_calls": [CALL]} if draw(st.booleans()) else {})
    choice = {"index": 0, field: message, "logprobs": {"content": []}, "finish_reason": "stop"}
    return draw(spoilt({"id": "x", "choices": [choice], "usage": USAGE, "error": None}))


@st.composite
def spoilt(draw, sound):
    document = json.loads(json.dumps(sound))
    for _ in range(draw(st.integers(0, 3))):
        if not (places := list(slots(document))):
            break
        holder, key = places[draw(st.integers(0, 10_000)) % len(places)]
        if draw(st.integers(0, 4)):
            holder[key] = draw(JUNK)
        else:
            del holder[key]
    return document


@st.composite
def bodies(draw, stream):
    if stream:
        text = "".join(map(event, draw(st.lists(mangled("delta"), min_size=1, max_size=3)))) + DONE
    else:
        text = json.dumps(draw(mangled("message")))
    body = text.encode()
    if draw(st.integers(0, 4)) == 4:
        start = draw(st.integers(0, len(body)))
        body = body[:start] + draw(st.binary(max_size=3)) + body[start + draw(st.integers(0, 2000)) :]
    return body


@settings(max_examples=500)
@given(st.lists(mangled("delta"), min_size=1, max_size=3) | mangled("message"))
def test_a_reply_and_its_deltas_have_their_stated_types(sent):
    assembler, whole = Assembler("assistant"), isinstance(sent, dict)
    with suppress(Failure):
        for document in [sent] if whole else sent:
            if chunk := assembler.add(read_object(json.dumps(document)), whole=whole):
                assert not chunk.keys() & {"usage", "error"}
                for choice in chunk["choices"]:
                    assert (type(choice["index"]), choice["finish_reason"]) == (int, None)
                    assert isinstance(choice["delta"].get("content"), str | list | None)
                    assert "tool_calls" not in choice["delta"]
        reply = assembler.reply()
        assert not reply.extra.keys() & {"id", "choices", "usage", "error"}
        assert msgspec.json.decode(msgspec.json.encode(reply), type=Reply) == reply
        assert reply.choices
        assert all(isinstance(choice.message.content, str | list | None) for choice in reply.choices)
        if reply.usage is not None:
            assert {type(reply.usage[f"{kind}_tokens"]) for kind in ("prompt", "completion", "total")} == {
                int
            }


BLOCKS = [
    {"type": "thinking", "thinking": "Hm", "signature": "s"},
    {"type": "text", "text": "Hi", "citations": [{"type": "char_location"}]},
    {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}},
    {"type": "tool_use", "id": "a1", "name": "look", "input": {"a": 1}},
]
ITEMS = [
    {"type": "reasoning", "summary": [{"text": "Hm"}], "encrypted_content": "e"},
    {"type": "message", "content": [{"type": "output_text", "text": "Hi", "annotations": []}]},
    {"type": "function_call", "call_id": "a1", "name": "look", "arguments": "{}"},
]
OTHER_APIS = {
    "messages": (anthropic.message(BLOCKS), anthropic.events_of(anthropic.message(BLOCKS))),
    "responses": (openai.response(ITEMS), openai.response_events(ITEMS)),
}


@pytest.mark.parametrize("name", OTHER_APIS)
@settings(max_examples=300)
@given(data=st.data())
def test_a_reply_in_another_api_is_read_or_is_a_failure_and_can_be_sent_back(name, stream, data):
    whole, events = OTHER_APIS[name]
    sound = [json.loads(each.partition("data: ")[2]) for each in events] if stream else [whole]
    translate, assembler = APIS[name].stream() if stream else APIS[name].reply, Assembler("assistant")
    provider, api = ("anthropic", None) if name == "messages" else ("openai", name)
    with suppress(Failure, BadRequest):
        for document in data.draw(spoilt(sound)):
            assembler.add(translate(read_object(json.dumps(document))), whole=not stream)
        reply = assembler.reply()
        assert msgspec.json.decode(msgspec.json.encode(reply), type=Reply) == reply
        request = RoundRequest([*HELLO, reply.choices[0].message], {}, stream)
        assert fit(request, direct_rules(provider, provider, "any", api, tools=False), "assistant").body


def nested(depth, stream):
    deep = '{"x":' * depth + "1" + "}" * depth
    text = json.dumps({"choices": [{"delta" if stream else "message": "DEEP"}]}).replace('"DEEP"', deep)
    return (f"data: {text}\n\n" * 2 + DONE if stream else text).encode()


@pytest.mark.parametrize("route", ["chat/completions", "responses"])
def test_no_reply_gives_a_500_a_hang_or_a_traceback(start, model, shop, stream, route, caplog):
    http = start(tools=shop.tools).http()
    request = {"model": "assistant", "stream": stream, "input" if route == "responses" else "messages": HELLO}
    statuses = set()

    @settings(max_examples=120)
    @given(bodies(stream), st.sampled_from([200] * 8 + [204, 400, 500]))
    @example(nested(120, stream), 200)
    @example(nested(900, stream), 200)
    @example(nested(100_000, stream), 400)
    def check(body, status):
        step = raw([body] if stream else body, status) if status != 204 else raw("", status)
        # The same again in a second round, so that the turn has two odd replies to join.
        model.respond = lambda asked: step if len(asked["messages"]) <= 3 else "Hi"
        response = http.post(f"/v1/{route}", json=request)
        statuses.add(response.status_code)
        assert response.status_code != 500
        assert not [record for record in caplog.records if record.exc_info and record.levelno > logging.INFO]
        if stream and response.status_code == 200:
            last = response.text.rstrip().rpartition("\n")[2].removeprefix("data: ")
            assert last == "[DONE]" or json.loads(last).keys() & {"error", "response", "code"}

    check()
    assert statuses >= {200, 502}
