import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway import tool
from gateway.backends.fit.rules import Rules
from gateway.backends.fit.tools import toolset_of
from gateway.backends.mend import has_call_as_text, mend
from gateway.core.chat import AssistantMessage, ToolCall
from gateway.testing import call
from tests.support.chat import Chat
from tests.support.metrics import total

PARAMETERS = {
    "type": "object",
    "properties": {
        "title": {"type": "string"},
        "year": {"type": "integer"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "anything": {},
        "page[size]": {"type": "number"},
        "authors": {"type": "array", "items": {"$ref": "#/$defs/Author"}},
    },
    "required": ["title"],
    "$defs": {"Author": {"type": "object", "properties": {"born": {"type": "integer"}}}},
}
TOOLS = toolset_of(
    [
        {"type": "function", "function": {"name": "find", "parameters": PARAMETERS}},
        {"type": "custom", "custom": {"name": "shell"}},
    ],
    Rules(),
)


def mended(arguments, name="find"):
    made = ToolCall("c1", name, arguments)
    mend(made, TOOLS)
    return made


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{"title": "Emma", "year": null}', '{"title":"Emma"}'),
        ('{"authors": [{"born": null}, {"born": 1775}]}', '{"authors":[{},{"born": 1775}]}'),
        ('{"authors": "[{\\"born\\": 1775}]"}', '{"authors":[{"born": 1775}]}'),
        ('{"page_size": 1405894322.002760, "year": null}', '{"page[size]":1405894322.002760}'),
        ('{"title": "a, ]", "authors": [{},],}', '{"title": "a, ]", "authors": [{}]}'),
        ('{"title": "a\nb"}', '{"title": "a\\nb"}'),
        ('```json\n{"title": "Emma"}\n```', '{"title": "Emma"}'),
        ('"{\\"title\\": \\"Emma\\"}"', '{"title": "Emma"}'),
    ],
)
def test_a_slip_with_one_meaning_is_mended(written, meant):
    assert mended(written).arguments == meant


@pytest.mark.parametrize(
    "written",
    [
        '{"title": null}',
        '{"note": null, "anything": null, "unknown": null}',
        '{"title": "[1]", "anything": "{}", "authors": "{}"}',
        '{"title": "a", "title": "b", "year": null}',
        '{"page_size": 1, "page_size": 2}',
        '{"page_size": 1, "page[size]": 2}',
        '{"title": "a"}{"title": "b"}',
        "{'title': 'Emma'}",
        '{"authors": [,]}',
    ],
)
def test_anything_else_is_left_for_the_check_of_the_arguments(written):
    assert mended(written).arguments == written


@given(st.dictionaries(st.sampled_from(["title", "other"]), st.text('a,"}]\\\n') | st.integers()), st.data())
def test_sound_arguments_stay_as_they_are_and_half_of_them_stays_half(arguments, data):
    text = json.dumps(arguments)
    half = text[: data.draw(st.integers(1, len(text)))]
    assert mended(half).arguments == half


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("find<|channel|>commentary", "find"),
        ("functions.find", "find"),
        ("not_shown<|channel|>json", "not_shown"),
        ("Find", "Find"),
    ],
)
def test_a_name_loses_what_the_models_template_added(written, meant):
    assert mended("{}", written).name == meant


def test_the_call_of_a_custom_tool_that_was_offered_as_a_function_is_custom_again():
    assert mended('{"input": "ls"}', "shell") == ToolCall("c1", "shell", "ls", custom=True)


def test_the_policy_judges_the_mended_call(start, model, stream):
    paid = []

    @tool
    def pay(amount: int, note: str = "") -> None:
        """Pay."""
        paid.append(amount)

    rules = [{"name": "cap", "tools": ["pay"], "when": "args.amount > 5", "then": "deny"}]
    rules.append({"name": "small", "tools": ["pay"], "when": "args.amount <= 5", "then": "allow"})
    gateway = start(policy={"rules": rules}, tools=[pay])
    model.script([call("pay<|channel|>commentary", amount=amount, note=None) for amount in (1, 9)])
    Chat(gateway.client(), stream).say("Pay")
    assert (paid, sorted(gateway.outcomes("pay"))) == ([1], ["denied", "ok"])


@pytest.mark.parametrize(("name", "streamed"), [("plain", '{"year": null}'), ("find", "")])
async def test_the_pieces_of_a_call_are_its_arguments_or_there_are_none(route, model, name, streamed):
    plain = {"name": "plain", "parameters": {"properties": {"year": {"type": "integer"}}}}
    tools = [
        {"type": "function", "function": each} for each in (plain, {"name": "find", "parameters": PARAMETERS})
    ]
    rounds = await route({"url": model.url})
    model.script(call(name, year=None))
    request, record = rounds.begin(True, tools=tools)
    request.streamed_tools = frozenset({name})
    *deltas, reply = [event async for event in rounds.events(request, record)]
    assert "".join(piece.arguments for delta in deltas for piece in delta.calls) == streamed
    assert reply.choices[0].message.calls[0].arguments == (streamed or "{}")


@pytest.mark.parametrize(
    ("text", "is_a_call"),
    [
        ('<tool_call>\n{"name": "find", "arguments": {}}\n</tool_call>', True),
        ('[TOOL_CALLS]find{"title": "Emma"}', True),
        ("<function=find><parameter=title>Emma", True),
        ('{"name": "find", "parameters": {"title": "Emma"}}', True),
        ('{"name": "Emma", "genre": "find"}', False),
        ("Qwen wraps a call in <tool_call> tags.", False),
        ("I will use find.", False),
    ],
)
def test_a_call_as_text_is_known_by_its_markup_and_an_offered_name(text, is_a_call):
    assert has_call_as_text(AssistantMessage(text), TOOLS) == is_a_call


def test_a_call_as_text_does_not_run_and_the_operator_is_told(gateway, model, shop, stream, caplog):
    model.script('<tool_call>\n{"name": "get_order_status", "arguments": {"order_id": 41}}\n</tool_call>')
    Chat(gateway.client(), stream).say("Where is 41?")
    assert shop.reads == []
    assert "--tool-call-parser" in caplog.text
    metrics = gateway.http().get("/metrics").text
    assert total(metrics, "gateway_unparsed_calls_total", gateway_model_served_by="assistant") == 1
