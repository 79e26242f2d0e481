import time
from contextlib import suppress
from email.utils import formatdate

import pytest

from gateway.core.chat import AssistantMessage, ToolCall
from gateway.core.errors import GatewayError, SettingError
from gateway.testing import ScriptedModel, hang, raw
from tests.support.wire import HELLO, delta, event, fragment


def error(status, message="No.", **headers):
    return raw({"error": {"message": message}}, status, {k.replace("_", "-"): v for k, v in headers.items()})


def asked(model):
    return [body["model"] for body in model.requests]


def failing(*names, status=500):
    return lambda body: error(status) if body["model"] in names else body["model"]


@pytest.mark.parametrize("status", [429, 500, 503])
async def test_a_failure_that_may_pass_is_retried(route, model, stream, status):
    model.script(error(status), "Hi")
    assert await (await route({"url": model.url})).text(stream) == "Hi"


async def test_retries_have_an_end(route, model):
    model.respond = failing("assistant", status=503)
    with pytest.raises(GatewayError) as caught:
        await (await route({"url": model.url})).text()
    assert (caught.value.status, len(model.requests)) == (503, 3)


async def test_a_retry_waits_as_long_as_the_backend_asks(route, model):
    times = []

    def noting(step):
        return lambda body: times.append(time.monotonic()) or step

    model.script(noting(error(429, retry_after_ms="600")), noting("Hi"))
    assert await (await route({"url": model.url})).text() == "Hi"
    assert times[1] - times[0] >= 0.59


@pytest.mark.parametrize("when", [lambda: "3600", lambda: formatdate(time.time() + 3600, usegmt=True)])
async def test_a_long_wait_is_left_to_the_client(route, model, when):
    model.script(error(429, retry_after=when()))
    with pytest.raises(GatewayError) as caught:
        await (await route({"url": model.url})).text()
    assert int(caught.value.headers["retry-after"]) == pytest.approx(3600, abs=200)
    assert len(model.requests) == 1


@pytest.mark.parametrize("nonsense", ["soon", "nan", "inf", "12:00", "-5"])
async def test_a_retry_after_that_makes_no_sense_is_ignored(route, model, nonsense):
    model.script(error(429, retry_after=nonsense), "Hi")
    assert await (await route({"url": model.url})).text() == "Hi"


async def test_a_bad_request_is_tried_nowhere_else_and_cools_nothing_down(route, model):
    rounds = await route({"url": model.url, "fallbacks": "spare"}, spare={"url": model.url})
    model.script(error(400))
    with pytest.raises(GatewayError):
        await rounds.text()
    await rounds.text()
    assert asked(model) == ["assistant", "assistant"]


@pytest.mark.parametrize("field", ["content", "reasoning_content"])
async def test_nothing_is_retried_once_text_has_gone_out(route, model, field):
    rounds = await route({"url": model.url, "fallbacks": "spare"}, spare={"url": model.url})
    model.script(raw([delta(**{field: "Hel"}), event({"error": {"message": "Overloaded", "code": 503}})]))
    with pytest.raises(GatewayError, match="Overloaded"):
        await rounds.text(stream=True)
    assert len(model.requests) == 1


async def test_a_stream_that_fails_before_its_first_word_is_retried(route, model):
    model.script(raw([delta(role="assistant", content=""), event({"error": "Overloaded"})]), "Hi")
    assert await (await route({"url": model.url})).text(stream=True) == "Hi"


async def test_deployments_take_turns_and_inherit_what_they_leave_out(route, model):
    places = [{"model": "a"}, {"model": "b", "api_key": "key-of-b"}]
    rounds = await route({"url": model.url, "api_key": "shared-key", "deployments": places})
    for _ in range(4):
        await rounds.text()
    assert asked(model) == ["a", "b", "a", "b"]
    assert [h["authorization"] for h in model.headers[:2]] == ["Bearer shared-key", "Bearer key-of-b"]


@pytest.mark.parametrize(("cooldown", "tries"), [("1h", 1), (0, 2)])
async def test_a_failed_deployment_is_passed_over_while_it_cools_down(route, model, stream, cooldown, tries):
    model.respond = failing("a")
    places = [{"model": "a"}, {"model": "b"}]
    rounds = await route({"url": model.url, "cooldown": cooldown, "deployments": places})
    assert [await rounds.text(stream) for _ in range(4)] == ["b"] * 4
    assert asked(model).count("a") == tries


async def test_a_deployment_that_is_cooling_down_is_still_a_last_resort(route, model):
    rounds = await route({"url": model.url, "retries": 0, "deployments": [{"model": "a"}, {"model": "b"}]})
    model.respond = failing("a")
    assert await rounds.text() == "b"
    model.respond = failing("b")
    assert await rounds.text() == "a"


async def test_fallbacks_follow_the_retries_in_order(route, model, dead_url, stream):
    model.respond = failing("assistant")
    rounds = await route(
        {"url": model.url, "retries": 1, "fallbacks": ["dead", "spare"]},
        dead={"url": dead_url, "retries": 0},
        spare={"provider": "vllm", "url": model.url, "model": "qwen"},
    )
    assert await rounds.text(stream) == "qwen"
    record = rounds.record
    assert (record.served_by, record.provider, record.backend_model) == ("spare", "vllm", "qwen")
    await rounds.text(stream)
    assert asked(model) == ["assistant", "assistant", "qwen", "qwen"]


async def test_a_silent_backend_is_given_up_without_a_retry(route, model, stream):
    model.script(hang())
    rounds = await route({"url": model.url, "timeout": "200ms"})
    with pytest.raises(GatewayError, match=r"sent nothing for 0\.2 s") as caught:
        await rounds.text(stream)
    assert caught.value.status == 504


async def test_what_one_backend_attached_goes_to_no_other(route, model):
    call = ToolCall("call_1__thought__c2ln", "look", "{}", extra={"signature": "s"})
    parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "One moment."}]
    said = AssistantMessage(parts, [call], {"reasoning_content": "Hm."}, origin="assistant")
    messages = [*HELLO, said, {"role": "tool", "tool_call_id": call.id, "content": "Shipped"}]
    model.script(error(401))
    with ScriptedModel() as spare:
        rounds = await route({"url": model.url, "fallbacks": "spare"}, spare={"url": spare.url})
        await rounds.text(messages=messages)

    own = model.requests[0]["messages"][1]
    assert (own["content"], own["reasoning_content"], own["tool_calls"][0]["signature"]) == (
        parts,
        "Hm.",
        "s",
    )
    bare = {"id": "call_1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    assert spare.requests[0]["messages"][1:] == [
        {"role": "assistant", "content": "One moment.", "tool_calls": [bare]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Shipped"},
    ]


async def test_a_mistyped_fallback_is_a_fault_that_names_the_nearest_model(route, dead_url):
    with pytest.raises(SettingError, match='did you mean "spare"') as caught:
        await route({"url": dead_url, "fallbacks": ["spar"]}, spare={"url": dead_url})
    assert caught.value.path == ("models", "assistant", "fallbacks", 0)


@pytest.mark.parametrize(("name", "pieces", "tries"), [("mine", ['{"a":'], 1), ("ours", [], 2)])
async def test_only_a_call_that_is_streamed_ends_the_tries(route, model, name, pieces, tries):
    rounds = await route({"url": model.url, "fallbacks": "spare"}, spare={"url": model.url})
    model.script(raw([delta(tool_calls=[fragment(name, '{"a":', index=0, id="a1")])]))
    tools = [{"type": "function", "function": {"name": each}} for each in ("mine", "ours")]
    request, record = rounds.begin(True, tools=tools)
    request.streamed_tools = frozenset({"mine"})
    seen = []
    with suppress(GatewayError):
        async for each in rounds.events(request, record):
            seen += [piece.arguments for piece in getattr(each, "calls", ())]
    assert (seen, len(model.requests)) == (pieces, tries)
