"""A long request's texts go on unread, and nobody can tell."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gateway.api.unread import decode_chat
from gateway.core.chat import Unread
from gateway.core.json import decode, encode
from gateway.core.user import Caller, User
from gateway.testing import call
from gateway.turn.exchanges import Conversation
from tests.support.chat import Chat, results

LONG = {"role": "system", "content": 'Café "€"\n' * 1000 + "."}
PIECES = [
    *' \t\r\n\\"/<)nu\0\x7fé€😀\u2028\xa0\u3000',
    "word",
    "<think>",
    "</think>",
    "<details",
    "(K7M2QX4D)",
]
SPELLINGS = {
    "plain": lambda body: json.dumps(body, ensure_ascii=False, separators=(",", ":")),
    "ascii": json.dumps,
    "indented": lambda body: json.dumps(body, ensure_ascii=False, indent=2, sort_keys=True),
    "slashes": lambda body: json.dumps(body, ensure_ascii=False).replace("/", "\\/"),
    "html": lambda body: json.dumps(body, ensure_ascii=False).replace("<", "\\u003c"),
}

texts = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
contents = texts | texts | st.none() | texts.map(lambda text: [{"type": "text", "text": text}])
messages = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "assistant", "system", "tool"]), "content": contents}
)
more = st.dictionaries(
    st.sampled_from(["name", "refusal", "annotations", "tool_calls", "other"]),
    texts | st.sampled_from([None, [], [{"id": "a"}]]),
    max_size=2,
)
with_more = st.builds(dict.__or__, messages, more)


def exchange(prompt, answer):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


UNTRIMMED = [
    *(message for blank in " \t\r\n\xa0\u3000" for message in exchange(f"a{blank}", f"{blank}b")),
    *exchange("a", "Ok? (K7M2QX4D)"),
]


@pytest.mark.parametrize("other", [["a"], [{"n": 2**70}], [LONG]], ids=["words", "objects", "messages"])
@given(
    conversation=st.lists(messages | with_more, max_size=8),
    spelling=st.sampled_from(list(SPELLINGS)),
    last_line=st.booleans(),
)
@example(conversation=UNTRIMMED, spelling="plain", last_line=False)
@example(conversation=exchange("é/", "<think>a</think>b"), spelling="plain", last_line=False)
def test_the_body_and_its_exchanges_are_the_same_as_if_all_was_read(other, conversation, spelling, last_line):
    whole = {"messages": [LONG, *conversation], "other": other, "seed": 1.5}
    fields = decode_chat(SPELLINGS[spelling](whole).encode())
    assert fields | {"messages": decode(encode(fields["messages"]))} == whole
    caller = Caller(User("ada"), answers_on_last_line=last_line)
    read, unread = Conversation(whole["messages"], caller), Conversation(fields["messages"], caller)
    assert (unread.keys, unread.questions) == (read.keys, read.questions)


def test_only_the_messages_that_need_it_are_read():
    conversation = [
        LONG,
        *exchange("é", "a\n"),
        *exchange("\0", "<think>"),
        LONG | {"a": 1},
        LONG | {"refusal": None},
    ]
    decoded = decode_chat(encode({"messages": conversation}))["messages"]
    assert [position for position, each in enumerate(decoded) if isinstance(each, Unread)] == [0, 1, 3, 6]


def test_they_arrive_whole_beside_hidden_rounds_and_after_an_approval(gateway, model):
    model.script(call("get_order_status", order_id=1042), "Processing.", call("cancel_order", order_id=1042))
    chat = Chat(gateway.client())
    chat.messages = [LONG]
    chat.say("Status?")
    chat.say("Cancel it")
    gateway.http().post(f"/v1/approvals/{chat.approval}", json={"approved": True})
    assert [request["messages"][0] for request in model.requests] == [LONG] * 4
    assert len(results(model.requests[-1])) == 2


def test_a_yes_is_heard(gateway, model):
    model.script(call("cancel_order", order_id=1042), "Cancelled.")
    chat = Chat(gateway.client())
    chat.messages = [LONG]
    chat.say("Cancel it")
    assert chat.say("yes").content == "Cancelled."
    assert gateway.outcomes("cancel_order") == ["ok"]


@pytest.mark.parametrize("first", ["1", '[{"role": "user", "content": "first"}]'])
def test_of_two_lists_of_messages_the_last_counts(gateway, model, first):
    body = f'{{"model": "assistant", "messages": {first}, "messages": {json.dumps([LONG])}}}'
    assert gateway.http().post("/v1/chat/completions", content=body).status_code == 200
    assert model.requests[0]["messages"] == [LONG]


@pytest.mark.parametrize(
    ("message", "code"),
    [
        *(
            (b'{"role": "user", "content": "a%bb"}' % text, "invalid_json")
            for text in (b"\xff", b"\xc3", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\n", b"\\x")
        ),
        (b'{"role": "user", "content": "a\\ud800b"}', "invalid_json"),
        (b'{"role": "user", "content": %b}' % (b"[" * 200 + b"]" * 200), "request_too_deep"),
        (b'{"role": "user", "content": %b}' % (b"[" * 9000 + b"]" * 9000), "request_too_deep"),
        (b'{"content": "a"}', "invalid_value"),
        (b'"role"', "invalid_value"),
    ],
    ids=range(12),
)
def test_a_bad_message_among_them_is_refused(gateway, model, message, code):
    body = b'{"model": "assistant", "messages": [%b, %b, %b]}' % (encode(LONG), message, encode(LONG))
    response = gateway.http().post("/v1/chat/completions", content=body)
    assert (response.status_code, response.json()["error"]["code"], model.requests) == (400, code, [])
