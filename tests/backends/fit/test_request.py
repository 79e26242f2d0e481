"""Fitting is pure, so these tests need no server. `test_hosted.py` has the providers' verdict on it."""

import copy
import json
import re
from contextlib import suppress
from itertools import chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gateway.backends.fit.request import fit
from gateway.backends.fit.rules import direct_rules, litellm_rules
from gateway.core.chat import AssistantMessage, Native, RoundRequest, ToolCall
from gateway.core.errors import BadRequest
from gateway.core.json import decode, encode
from tests.backends.test_mangled import slots
from tests.support.wire import HELLO


def rules_of(provider, model="any"):
    return direct_rules(provider or "openai", provider, model, None, tools=True)


UNKNOWN = rules_of("")
RULES = [
    UNKNOWN,
    *map(rules_of, ("openai", "deepseek", "groq", "mistral", "ollama")),
    rules_of("openai", "gpt-5.6"),
    rules_of("anthropic", "claude-opus-5-5"),
    rules_of("anthropic", "claude-sonnet-4-5"),
    rules_of("openrouter", "anthropic/claude-opus-5.5"),
    litellm_rules("bedrock", "anthropic.claude-opus-5-5"),
    litellm_rules("gemini", "gemini-3-pro-preview"),
]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
LOOK = {"type": "function", "function": {"name": "look", "parameters": {"properties": {"$top": {}}}}}


def body(rules=UNKNOWN, messages=HELLO, **fields):
    return decode(encode(fit(RoundRequest(messages, fields, False), rules, "assistant").body))


def called(name="look", arguments="{}", id="c1"):
    return {"role": "assistant", "content": None, "tool_calls": [ToolCall(id, name, arguments).wire()]}


def result(content="Seen", id="c1"):
    return {"role": "tool", "tool_call_id": id, "content": content}


def test_a_broken_call_is_well_formed_and_its_error_quotes_it():
    _, made, error = body(messages=[*HELLO, called("look up!", '{"order_id": 4'), result("Error: no.")])[
        "messages"
    ]
    assert made["tool_calls"][0]["function"] == {"name": "look_up", "arguments": "{}"}
    assert error["content"] == 'Error: no.\n\nThe arguments that you wrote were: {"order_id": 4'


def test_the_history_has_the_names_that_the_model_was_offered():
    sent = body(messages=[*HELLO, called(arguments='{"$top": 1.10}'), result()], tools=[LOOK])
    assert list(sent["tools"][0]["function"]["parameters"]["properties"]) == ["top"]
    assert sent["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"top":1.10}'


def test_an_unknown_server_gets_the_form_that_most_take():
    instructions = [{"role": "developer", "content": "One."}, {"role": "system", "content": "Two."}]
    later = {"role": "system", "content": "Three."}
    messages = [*instructions, *HELLO, called(), later, result([IMAGE])]
    sent = body(messages=messages, tools=[], tool_choice="auto", client_metadata={}, newer=1)
    assert (sent.keys(), sent["messages"][0]["content"]) == ({"messages", "newer"}, "One.\n\nTwo.")
    assert [each["role"] for each in sent["messages"]] == [
        "system",
        "user",
        "assistant",
        "tool",
        "user",
        "user",
    ]
    assert sent["messages"][4]["content"] == "<system>\nThree.\n</system>"
    assert sent["messages"][5]["content"][1:] == [IMAGE]


@pytest.mark.parametrize(
    ("provider", "model", "given", "sent"),
    [
        ("mistral", "any", {"user": "a", "seed": 1, "newer": 2}, {"random_seed": 1, "newer": 2}),
        ("openai", "gpt-4o", {"top_k": 1, "reasoning_effort": "low", "max_tokens": 5}, {"max_tokens": 5}),
        ("openai", "o3", {"max_tokens": 5, "temperature": 0}, {"max_completion_tokens": 5}),
        ("openai", "gpt-5.2", {"temperature": 0}, {"temperature": 0}),
        ("openai", "gpt-5.2", {"temperature": 0, "reasoning_effort": "max"}, {"reasoning_effort": "xhigh"}),
        ("openai", "gpt-5-mini", {"reasoning_effort": "none"}, {"reasoning_effort": "minimal"}),
        (
            "anthropic",
            "claude-opus-4-7",
            {"thinking": {"type": "enabled", "budget_tokens": 2000}, "top_k": 1},
            {"thinking": {"type": "adaptive"}, "max_tokens": 128000},
        ),
        (
            "anthropic",
            "claude-sonnet-4-6",
            {"reasoning_effort": "xhigh"},
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}, "max_tokens": 128000},
        ),
        (
            "anthropic",
            "claude-haiku-4-5-20251001",
            {"reasoning_effort": "high", "max_tokens": 3000},
            {"thinking": {"type": "enabled", "budget_tokens": 1500}, "max_tokens": 3000},
        ),
        ("anthropic", "claude-3-haiku-20240307", {"reasoning_effort": "high"}, {"max_tokens": 4096}),
    ],
)
def test_a_model_gets_the_fields_that_it_takes(provider, model, given, sent):
    fitted = body(rules_of(provider, model), **given)
    assert {name: value for name, value in fitted.items() if name != "messages"} == sent


@pytest.mark.parametrize(
    ("provider", "own", "anothers"),
    [
        ("", {"reasoning": "a", "reasoning_content": "b"}, {}),
        ("groq", {"reasoning": "a"}, {}),
        ("mistral", {}, {}),
        ("deepseek", {"reasoning_content": "b"}, {"reasoning_content": ""}),
    ],
)
def test_only_what_a_provider_wants_back_goes_back(provider, own, anothers):
    attached = {"reasoning": "a", "reasoning_content": "b", "channel": "final", "annotations": []}
    messages = [AssistantMessage("Hi", [], attached, origin) for origin in ("assistant", "other")]
    plain = {"role": "assistant", "content": "Hi"}
    assert body(rules_of(provider), messages)["messages"] == [plain | own, plain | anothers]


def test_a_choice_among_allowed_tools_narrows_the_tools_where_it_is_unknown():
    other = {"type": "function", "function": {"name": "other"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [other]}}
    sent = body(tools=[LOOK, other], tool_choice=choice)
    assert (sent["tools"], sent["tool_choice"]) == ([other], "required")


@given(
    st.sets(st.text("ab_.[ é1", min_size=1, max_size=4) | st.text("a.", min_size=62, max_size=66), max_size=8)
)
def test_names_become_portable_and_stay_apart(names):
    parameters = {"properties": {name: {} for name in names}, "required": sorted(names)}
    tools = [{"type": "function", "function": {"name": name, "parameters": parameters}} for name in names]
    functions = [tool["function"] for tool in body(tools=tools).get("tools", ())]
    assert len({function["name"] for function in functions}) == len(names)
    for function in functions:
        assert re.fullmatch(r"[A-Za-z_][\w-]{0,63}", function["name"], re.ASCII)
        properties = function["parameters"]["properties"]
        assert (len(properties), set(properties)) == (len(names), set(function["parameters"]["required"]))
        assert all(re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII) for name in properties)


TURNS = st.lists(
    st.sampled_from(
        [
            [*HELLO],
            [{"role": "system", "content": "Later."}, *HELLO],
            [*HELLO, {"role": "system", "content": "Later."}, called(), result()],
            [{"role": "assistant", "content": "Hi"}, *HELLO],
            [called(), result([IMAGE])],
            [called(arguments="{", id="functions.look:0"), result(id="functions.look:0")],
            [called(), *HELLO],
            [result(id="lost")],
        ]
    ),
    max_size=5,
)


@given(st.sampled_from(RULES), TURNS, TURNS)
def test_a_conversation_that_grows_at_its_end_gives_a_prompt_that_does(rules, earlier, later):
    def prompt(turns):
        sent = body(replace(rules, cache_markers="drop"), [*HELLO, *chain(*turns)], tools=[LOOK])
        if rules.api == "messages":
            return [(each["role"], block) for each in sent["messages"] for block in each["content"]]
        return sent.get("messages") or sent["input"]

    assert prompt(earlier + later)[: len(prompt(earlier))] == prompt(earlier)


@pytest.mark.parametrize(("model", "role"), [("claude-opus-5-5", "system"), ("claude-sonnet-4-5", "user")])
@pytest.mark.parametrize("texts", [["One."], ["One.", "Two."]])
def test_a_marker_that_leaves_a_system_message_changes_nothing_else(model, role, texts):
    def prompt(content):
        messages = [{"role": "system", "content": content}, *HELLO, {"role": "system", "content": content}]
        sent = body(replace(rules_of("anthropic", model), cache_markers="keep"), messages)
        assert sent["messages"][-1]["role"] == role
        return json.dumps(sent).replace(', "cache_control": 1', "")

    parts = [{"type": "text", "text": text} for text in texts]
    marked = [*parts[:-1], parts[-1] | {"cache_control": 1}]
    assert prompt(marked) == prompt(parts if len(parts) > 1 else texts[0])


WORDS = st.sampled_from(["", "text", "tool", "assistant", "function", "custom", "type", "image", "enabled"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 5000) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)
SOUND = {
    "messages": [
        {
            "role": "system",
            "content": [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}],
        },
        {"role": "user", "content": [IMAGE, {"type": "document", "source": {"data": "A"}, "title": "B"}]},
        called()
        | {
            "thinking_blocks": [{"type": "thinking", "signature": "s"}],
            "content_blocks": [{"type": "text", "length": 1}, {"type": "tool_use"}],
            "reasoning_items": [{"type": "reasoning", "encrypted_content": "e"}],
        },
        result([IMAGE, {"type": "file", "file": {"file_data": "data:,"}}]),
    ],
    "fields": {
        "tools": [LOOK, {"type": "custom", "custom": {"name": "shell", "format": {"type": "text"}}}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [LOOK]}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
        "thinking": {"type": "enabled", "budget_tokens": 2000},
        "output_config": {"effort": "low"},
        "web_search_options": {},
        "reasoning_effort": "low",
        "stop": ["a"],
        "user": "a",
        "max_tokens": 9,
        "temperature": 1,
    },
}


@settings(max_examples=1500)
@given(st.sampled_from(RULES), st.booleans(), st.lists(st.tuples(st.integers(0, 10_000), JUNK), max_size=3))
def test_whatever_a_client_sends_is_fitted_or_refused_and_never_changed(rules, native, changes):
    sent = json.loads(json.dumps(SOUND))
    for number, junk in changes:
        places = [*(each for message in sent["messages"] for each in slots(message)), *slots(sent["fields"])]
        holder, key = places[number * 7919 % len(places)]
        # The front ends have checked that roles are text, and that tools are objects.
        if key not in ("role", "tools") and holder is not sent["fields"]["tools"]:
            holder[key] = junk
    before = copy.deepcopy(sent)
    request = RoundRequest(
        **sent, stream=False, native=Native("messages", sent["fields"]) if native else None
    )
    with suppress(BadRequest):
        assert encode(fit(request, rules, "assistant").body)
    assert sent == before
