import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.backends.assembler import Assembler, read_object
from gateway.backends.failure import Failure
from gateway.backends.sse import EventParser
from gateway.core.chat import ToolCall
from tests.support.wire import chunk, event, fragment


def assemble(*chunks):
    assembler = Assembler("assistant")
    for each in chunks:
        assembler.add(read_object(json.dumps(each)))
    return assembler.reply()


def said(*deltas):
    return assemble(*(chunk(**delta) for delta in deltas), chunk("stop")).choices[0].message


def calls(*fragments):
    return [(c.id, c.name, c.arguments) for c in said(*({"tool_calls": [f]} for f in fragments)).calls]


def split(draw, whole):
    cuts = sorted(draw(st.lists(st.integers(0, len(whole)), max_size=6)))
    return [whole[start:end] for start, end in pairwise([0, *cuts, len(whole)])]


# How a backend marks the first fragment of the call with this number, and the later ones.
DIALECTS = [
    lambda n, name: ({"index": n, "id": f"c{n}", "name": name}, {"index": n}),
    lambda n, name: ({"id": f"c{n}", "name": name}, {"id": "", "type": ""}),
    lambda n, name: ({"index": 0, "id": f"c{n}", "name": name}, {"index": 0}),
    lambda n, name: ({"index": n + 1, "id": f"c{n}", "name": name},) * 2,
    lambda n, name: ({"index": n, "id": "same", "name": name}, {"index": n, "id": None, "name": ""}),
    lambda n, name: ({"index": 0, "id": "", "name": name}, {"index": 0}),
    lambda n, name: ({"name": name}, {}),
]
ARGUMENTS = st.dictionaries(st.text(max_size=3), st.integers() | st.text('{}"\\é📚', max_size=5), max_size=3)


@given(
    st.text(),
    st.lists(st.tuples(st.sampled_from(["look", "cancel"]), ARGUMENTS.map(json.dumps)), max_size=4),
    st.sampled_from(DIALECTS),
    st.data(),
)
def test_any_split_into_fragments_and_into_bytes_gives_the_same_reply(text, made, dialect, data):
    chunks = [chunk(content=piece) for piece in split(data.draw, text)]
    expected = []
    for number, (name, arguments) in enumerate(made):
        first, later = dialect(number, name)
        expected.append(ToolCall(first.get("id", ""), name, arguments))
        for position, piece in enumerate(split(data.draw, arguments)):
            chunks.append(chunk(tool_calls=[fragment(arguments=piece, **(later if position else first))]))
    stream = "".join(map(event, [*chunks, chunk("stop")])).encode()

    parser, assembler = EventParser(), Assembler("assistant", {"look": "books.look"})
    events = [each for piece in split(data.draw, stream) if piece for each in parser.feed(piece)]
    visible = list(filter(None, (assembler.add(read_object(each)) for each in events)))

    [choice] = assembler.reply().choices
    assert (choice.message.content, choice.message.calls) == (text, expected)
    assert choice.finish_reason == ("tool_calls" if made else "stop")
    assert "".join(each["choices"][0]["delta"]["content"] for each in visible) == text
    delta, streamed = assembler.delta([]), {}
    for piece in delta.calls if delta else ():
        streamed.setdefault(piece.position, ToolCall(piece.id, piece.name, "")).arguments += piece.arguments
    assert streamed == {
        position: ToolCall(call.id, "books.look", call.arguments)
        for position, call in enumerate(expected)
        if call.id and call.name == "look"
    }


def test_calls_may_be_interleaved():
    assert calls(
        fragment("look", '{"a":', index=0, id="x"),
        fragment("cancel", '{"b":', index=1, id="y"),
        fragment(arguments="1}", index=0),
        fragment(arguments="2}", index=1),
    ) == [("x", "look", '{"a":1}'), ("y", "cancel", '{"b":2}')]


def test_a_name_may_come_in_pieces_and_an_id_late():
    pieces = [fragment("lo", index=0), fragment("ok", index=0, id="x"), fragment(arguments="{}", index=0)]
    assert calls(*pieces) == [("x", "look", "{}")]


def test_two_calls_without_arguments_or_marks_stay_two():
    assert calls(fragment("look", ""), fragment("cancel", "")) == [("", "look", "{}"), ("", "cancel", "{}")]


def test_a_custom_call_keeps_its_free_text():
    first = {"index": 0, "id": "x", "type": "custom", "custom": {"name": "shell", "input": "l"}}
    message = said({"tool_calls": [first]}, {"tool_calls": [{"index": 0, "custom": {"input": "s"}}]})
    assert message.calls == [ToolCall("x", "shell", "ls", custom=True)]


def test_unknown_fields_are_joined_as_their_kind_asks():
    message = said(
        {
            "reasoning": "ha",
            "channel": "analysis",
            "mood": "calm",
            "notes": "a",
            "audio": {"id": "1", "data": "A"},
        },
        {"reasoning": "ha", "channel": "final", "mood": "calm", "notes": "b", "audio": {"data": "A"}},
        {"reasoning": None, "annotations": [{"type": "url_citation"}]},
        {"annotations": [{"type": "url_citation"}]},
    )
    assert message.extra == {
        "reasoning": "haha",
        "channel": "final",
        "mood": "calm",
        "notes": "ab",
        "audio": {"id": "1", "data": "AA"},
        "annotations": [{"type": "url_citation"}] * 2,
    }


def test_a_signature_ends_its_block():
    def block(thinking, signature=""):
        return {"type": "thinking", "thinking": thinking, "signature": signature}

    pieces = [block("a"), block("b"), block("", "one"), block("c"), block("", "two")]
    message = said(*({"thinking_blocks": [piece]} for piece in pieces))
    assert message.extra["thinking_blocks"] == [block("ab", "one"), block("c", "two")]


def test_parts_and_text_in_one_stream_become_parts():
    def thought(text):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}

    message = said(*({"content": each} for each in ("", [thought("a")], [thought("b")], "c", "d")))
    assert message.content == [thought("ab"), {"type": "text", "text": "cd"}]


def test_several_choices_are_kept_apart_with_their_logprobs():
    def piece(index, text, reason=None):
        logprobs = {"content": [{"token": text}], "refusal": None}
        choice = {"index": index, "delta": {"content": text}, "logprobs": logprobs, "finish_reason": reason}
        return {"choices": [choice]}

    first, second = assemble(piece(1, "x", "length"), piece(0, "a"), piece(0, "b", "stop")).choices
    assert (first.message.content, second.message.content, second.finish_reason) == ("ab", "x", "length")
    assert first.extra["logprobs"] == {"content": [{"token": "a"}, {"token": "b"}], "refusal": None}
    with pytest.raises(Failure, match="broke off"):
        assemble(piece(1, "x", "length"), piece(0, "a"))


@pytest.mark.parametrize(
    ("theirs", "plain", "with_calls"),
    [
        ("stop", "stop", "tool_calls"),
        ("tool_calls", "stop", "tool_calls"),
        ("eos", "stop", "tool_calls"),
        ("MAX_TOKENS", "length", "length"),
        ("content_filter", "content_filter", "content_filter"),
    ],
)
def test_a_finish_reason_is_one_of_openais(theirs, plain, with_calls):
    assert assemble(chunk(theirs, content="a")).choices[0].finish_reason == plain
    assert assemble(chunk(theirs, tool_calls=[fragment("look", "{}")])).choices[0].finish_reason == with_calls


def test_a_finish_reason_that_means_failure_is_one():
    with pytest.raises(Failure):
        assemble(chunk(content="a"), chunk("error"))


def test_a_client_sees_neither_calls_nor_usage_and_a_reply_has_no_ids_of_the_backend():
    assembler = Assembler("assistant")
    full = chunk("stop", role="assistant", content="a", tool_calls=[fragment("look", "{}")])
    full |= {"id": "x", "model": "m", "usage": {"prompt_tokens": 1}, "provider": "p"}
    visible = assembler.add(full)
    assert visible["choices"] == [{"index": 0, "delta": {"content": "a"}, "finish_reason": None}]
    assert (visible["provider"], visible.get("usage")) == ("p", None)
    assert assembler.reply().extra == {"provider": "p"}
    assert assembler.add(chunk(role="assistant", content="") | {"provider": "p"}) is None
