"""Codex, set up as docs/clients.md says."""

import pytest

from gateway.api.routes import ROUTES
from gateway.testing import call, say
from tests.support.agents import PAGE, URL_IN_THE_DOCS, Terminal, cancel_when_asked, converse
from tests.support.chat import results
from tests.support.docs import blocks
from tests.support.installed import CODEX_OFFLINE
from tests.support.running import key
from tests.support.shop import POLICY
from tests.support.waiting import until

KNOWN_TO_CODEX = ["gpt-5.5", "gpt-6.3-astra"]
"""It chooses its tools, and the items that bring them, by the model's name."""


@pytest.fixture
def gateway(start, model, shop):
    models = {name: {"url": model.url, "model": "scripted"} for name in ["assistant", *KNOWN_TO_CODEX]}
    return start({"models": models}, POLICY, shop.tools)


@pytest.fixture(params=["http", "websocket"])
def codex(request, programs, gateway, monkeypatch):
    """`codex(*options)` gives a function that says something in one session, and returns the last message."""
    [settings] = blocks(PAGE, "toml")
    if request.param == "websocket":
        settings += "supports_websockets = true\n"
        monkeypatch.delitem(ROUTES["/v1/responses"], "POST")  # Codex would fall back to it without a word.
    (programs.home / ".codex").mkdir()
    (programs.home / ".codex/config.toml").write_text(settings.replace(URL_IN_THE_DOCS, gateway.url))

    def session(*options):
        command = ["exec", "--skip-git-repo-check", *CODEX_OFFLINE, *options]
        resume = []

        def ask(text):
            ran = programs.run("codex", *command, *resume, text, env={"GATEWAY_KEY": key("ada")})
            resume[:] = "resume", "--last"
            return ran.stdout.strip()

        return ask

    return session


def test_codex_holds_the_conversation(codex, gateway, model, shop):
    converse(codex(), gateway, model, shop, call("goals__get_goal"), '"goal":null')


def test_it_does_so_with_the_tools_that_it_gives_its_own_models(codex, gateway, model, shop):
    own = call("exec", input="text(6 * 7)")
    converse(codex("--model=gpt-6.3-astra"), gateway, model, shop, own, "42")


def test_the_model_finds_a_tool_with_codexs_search_and_calls_it(codex, model):
    model.script(call("tool_search", query="goal"), call("goals__get_goal"), "None.")
    assert codex("--model=gpt-5.5")("Which goal?") == "None."
    found, goal = results(model.requests[-1])
    assert "goals__get_goal" in found
    assert '"goal":null' in goal


@pytest.mark.usefixtures("codex")
def test_in_its_terminal_a_title_gets_none_of_our_tools(programs, model, shop):
    with (programs.home / ".codex/config.toml").open("a") as settings:
        settings.write(f'[projects."{programs.work}"]\ntrust_level = "trusted"\n')
    model.respond = cancel_when_asked
    command = ["codex", "--no-daemon", *CODEX_OFFLINE, "Please cancel order 1042"]
    terminal = Terminal(programs, *command, env={"GATEWAY_KEY": key("ada")})
    terminal.wait_for("Refactoring")
    terminal.type("yes")
    until(lambda: shop.writes)
    [title, *_] = until(lambda: [each for each in model.requests if "response_format" in each])
    assert "tools" not in title


def test_it_waits_for_a_model_that_is_slower_than_its_idle_time_out(codex, model, monkeypatch):
    monkeypatch.setattr("gateway.api.stream.LONGEST_SILENCE", 0.1)
    model.script(say("At last.", delay=4), "Asked again.")
    assert codex("--config=model_providers.gateway.stream_idle_timeout_ms=3000")("Hello") == "At last."


def test_a_subagent_works_through_the_gateway(codex, model):
    def respond(body):
        said = str(body["messages"][-1])
        if "Count the books" in said and not results(body):
            return "Seven books."
        steps = [
            call(
                "collaboration__spawn_agent", task_name="count", message="Count the books", fork_turns="none"
            ),
            call("collaboration__wait_agent", timeout_ms=30000),
        ]
        return "Seven." if "Seven books." in str(body["messages"]) else steps[min(len(results(body)), 1)]

    model.respond = respond
    assert codex("--model=gpt-6.3-astra")("Delegate") == "Seven."
