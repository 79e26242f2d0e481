"""More tools than a model can be shown."""

import json
from itertools import product

import pytest
import yaml

from gateway import ConfigError, tool
from gateway.testing import ScriptedModel, call, raw
from tests.support.chat import Chat, results
from tests.support.waiting import until

VERBS = ("archive", "export", "rename", "count", "translate")
THINGS = [f"{size}_{thing}" for size, thing in product(("small", "large"), ("invoice", "parcel", "meeting"))]
NAMES = [f"{verb}_{thing}" for verb, thing in product(VERBS, THINGS)]
FEW = {"loop": {"tools_shown": 25}}


def named(name):
    async def run() -> str:
        return f"ran {name}"

    run.__name__, run.__doc__ = name, f"{name.replace('_', ' ').capitalize()}."
    return tool(read_only=True)(run)


@pytest.fixture
def many(start):
    return lambda settings=FEW, policy=None: start(settings, policy, list(map(named, NAMES)))


def shown(request):
    return [each["function"]["name"] for each in request["tools"]]


def found(request):
    return [each["name"] for each in json.loads(results(request)[-1])["tools"]]


def theirs(*names):
    return [{"type": "function", "function": {"name": name}} for name in names]


def test_up_to_the_limit_all_are_shown_and_there_is_no_search(many, model):
    Chat(many({"loop": {"tools_shown": 30}}).client()).say("Hi")
    assert shown(model.requests[0]) == NAMES


def test_the_first_round_shows_the_best_matches_for_the_users_words(many, model):
    Chat(many().client()).say("Please export my large invoices")
    assert shown(model.requests[0])[:2] == ["search_tools", "export_large_invoice"]
    assert len(shown(model.requests[0])) == 11


def test_a_number_in_a_name_counts(start, model):
    forms = [named(f"get_form_{number}") for number in range(1080, 1110)]
    Chat(start(FEW, tools=forms).client()).say("Get me form 1099")
    assert shown(model.requests[0])[1] == "get_form_1099"


def test_what_a_search_finds_joins_the_end_of_the_list_for_good(many, model):
    gateway = many()
    chat = Chat(gateway.client())
    model.script(call("search_tools", query="translate a small meeting"), call("translate_small_meeting"))
    assert chat.say("Count the parcels").content == "ran translate_small_meeting"
    chat.say("Now archive the invoices")
    first, searched, _, later = map(shown, model.requests)
    assert found(model.requests[1])[0] == "translate_small_meeting"
    assert "translate_small_meeting" in searched[len(first) :]
    assert searched[: len(first)] == first
    assert later == searched
    assert next((entry.tool, entry.outcome) for entry in gateway.ledger()) == ("search_tools", "ok")


def test_a_search_finds_only_permitted_tools_and_those_run_unshown(many, model):
    roles = {"customer": {"tools": ["*_small_*"]}, "supervisor": {"tools": ["*"]}}
    gateway = many({"loop": {"tools_shown": 5}}, {"roles": roles})
    model.script(
        call("search_tools", query="large invoice"), [call("count_small_parcel"), call("count_large_parcel")]
    )
    Chat(gateway.client()).say("Hi")
    assert sorted(found(model.requests[1])) == sorted(f"{verb}_small_invoice" for verb in VERBS)
    assert len(shown(model.requests[1])) == 5
    assert sorted(gateway.outcomes()) == ["denied", "ok", "ok"]


def test_the_clients_tools_count_towards_the_limit_and_may_take_the_name(many, model):
    own = theirs("search_tools", *(f"own_{number}" for number in range(19)))
    model.script(call("search_gateway_tools", query="rename"))
    Chat(many().client(), tools=own).say("Export the invoices")
    assert [len(shown(request)) for request in model.requests] == [25, 25]
    assert shown(model.requests[1])[-1].startswith("rename_")


def test_a_tool_that_the_client_demands_is_shown(many, model):
    Chat(many().client(), tool_choice=theirs("count_small_parcel")[0]).say("Export the invoices")
    assert "count_small_parcel" in shown(model.requests[0])


def test_a_clash_with_a_clients_tool_is_logged_once_and_counted(many, caplog):
    gateway = many()
    for _ in range(2):
        Chat(gateway.client(), tools=theirs("count_small_parcel")).say("Hi")
    assert caplog.text.count("'count_small_parcel' takes the place of ours") == 1
    assert "gateway_tool_clashes_total 2" in gateway.http().get("/metrics").text


def by_meaning(body):
    """An embedding model for which a bill is an invoice."""
    vectors = [[float("invoice" in text or "bill" in text), 0.1] for text in body["input"]]
    data = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    return raw({"data": data, "usage": {"prompt_tokens": 1, "total_tokens": 1}})


def with_embedder(model, embedder):
    models = {"assistant": {"url": model.url, "model": "m"}, "small": {"url": embedder.url, "retries": 0}}
    return FEW | {"models": models, "tool_search": {"embeddings": "small"}}


def test_embeddings_find_what_words_do_not(many, model):
    with ScriptedModel() as embedder:
        embedder.respond = by_meaning
        client = many(with_embedder(model, embedder)).client()

        def matches():
            Chat(client).say(f"bills {len(model.requests)}")
            return shown(model.requests[-1])[1:]

        assert sorted(until(matches)) == sorted(name for name in NAMES if "invoice" in name)
        assert sum(len(request["input"]) > 1 for request in embedder.requests) == 1


@pytest.mark.parametrize("name", ["small", "other"])
def test_after_a_reload_a_query_is_never_compared_with_the_last_models_vectors(many, model, name):
    def mirrored(body):
        """Its axes are swapped, and it is too busy for more than one text."""
        if len(body["input"]) > 1:
            return raw({"error": {"message": "Busy."}}, 503)
        return raw({"data": [{"index": 0, "embedding": [0.1, 1.0]}]})

    with ScriptedModel() as first, ScriptedModel() as second:
        first.respond, second.respond = by_meaning, mirrored
        gateway = many(with_embedder(model, first))

        def matches():
            Chat(gateway.client()).say(f"bills {len(model.requests)}")
            return shown(model.requests[-1])[1:]

        until(matches)
        settings = yaml.safe_load(gateway.path.read_text())
        settings["models"][name] = {"url": second.url, "retries": 0}
        gateway.path.write_text(yaml.dump(settings | {"tool_search": {"embeddings": name}}))
        until(lambda: matches() is not None and second.requests)
        assert matches() == []


def test_without_its_embeddings_the_search_goes_by_words(many, model, caplog):
    with ScriptedModel() as embedder:
        embedder.respond = lambda body: raw({"error": {"message": "Down."}}, 503)
        client = many(with_embedder(model, embedder)).client()
        Chat(client).say("Count")
        until(lambda: "searched by words alone" in caplog.text)
        Chat(client).say("Export the large invoice")
    assert shown(model.requests[-1])[1] == "export_large_invoice"


def test_the_embedding_model_must_be_one_of_the_models(many):
    with pytest.raises(ConfigError, match='"assistent", which is not in "models"; did you mean "assistant"'):
        many({"tool_search": {"embeddings": "assistent"}})
