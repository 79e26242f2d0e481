"""Tokens: whose they are, how they are renewed, and how they end."""

import asyncio
import json
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.cli.main import main
from gateway.config.load import load_config
from gateway.store.open import existing_store
from gateway.testing import call
from tests.support.chat import Chat, results
from tests.support.console import visitor
from tests.support.docs import ROOT
from tests.support.oauth import begin_connecting, connect
from tests.support.running import key, write_files
from tests.support.stores import SECRET_KEY, each_store  # noqa: F401
from tests.support.waiting import until

ALLOWED = {"rules": [{"name": "notes", "tools": ["add_note"], "then": "allow"}]}
KINDS = ["http", "openapi", "mcp"]


@pytest.fixture
def source_of(notes, oauth, tmp_path):
    (tmp_path / "notes.json").write_text(json.dumps(notes.openapi()))
    return {
        "http": notes.http_source(oauth.per_user()),
        "openapi": {"openapi": "notes.json", "oauth": oauth.per_user(send_secret="basic")},
        "mcp": notes.mcp_source(),
    }.get


@pytest.fixture(autouse=True)
def _obedient(model):
    """The model makes the call that the user spells out, and repeats its result."""

    def respond(body):
        last = body["messages"][-1]
        if last["role"] == "tool":
            return last["content"]
        name, _, text = last["content"].partition(" ")
        return call(name, {"text": text} if text else {}) if name != "Done." else results(body)[-1]

    model.respond = respond


def ask(gateway, words, user="ada", **options):
    return Chat(gateway.client(user, **options)).say(words).content


def connected(gateway, oauth, user="ada"):
    console = visitor(gateway, user)
    assert "account is connected" in connect(console, oauth, "notes", user).text
    until(lambda: "add_note" in gateway.app.services.snapshots.current.tools)
    return console


def events(gateway, count):
    async def read():
        async with existing_store(load_config(gateway.path)) as store:
            rows = await store.gateway_events(None, 100)
        found = [json.loads(row.body)["event"] for row in reversed(rows)]
        return [(e["kind"], e["user"], e["details"]) for e in found if "connected" in e["kind"]]

    return until(lambda: len(found := asyncio.run(read())) >= count and found)


@pytest.mark.parametrize("kind", ["http", "mcp"])
def test_fifty_users_at_once_each_reach_only_their_own_account(serving, source_of, oauth, notes, clock, kind):
    users = [f"user{number}" for number in range(50)]
    auth = {"keys": [{"user": user, "roles": ["customer"], "key": key(user)} for user in [*users, "ada"]]}
    replicas = [serving(source_of(kind), ALLOWED, auth=auth) for _ in range(2)]
    for replica in replicas:
        connected(replica, oauth)

    def first_call(number, user):
        here, there = replicas[number % 2], replicas[1 - number % 2]
        chat = Chat(here.client(user))
        assert "/console/connections" in chat.say(f"add_note of {user}").content
        connect(visitor(there, user), oauth, "notes", f"{user}-at-notes")
        return json.loads(chat.say("Done.").content)

    def read(number, user):
        return json.loads(ask(replicas[number % 2], "read_notes", user))

    own = [{"account": f"{user}-at-notes", "notes": [f"of {user}"]} for user in users]
    with ThreadPoolExecutor(50) as pool:
        assert list(pool.map(first_call, range(50), users)) == own
        clock.advance(hours=1)
        assert list(pool.map(read, range(50), users)) == own
    assert len(notes.writes_sent) == 50
    assert oauth.grants("refresh_token") == 50


def test_calls_on_two_replicas_share_one_refresh(where, serving, source_of, oauth, clock):
    replicas = [serving(source_of("http"), store=where[0]) for _ in range(2)]
    connected(replicas[0], oauth)
    oauth.state(delay=300)
    for refreshes in 1, 2:
        oauth.revoke("ada", ["AccessToken"])
        with ThreadPoolExecutor(10) as pool:
            replies = pool.map(lambda gateway: ask(gateway, "read_notes"), replicas * 5)
            assert [json.loads(reply)["account"] for reply in replies] == ["ada"] * 10
        assert oauth.grants("refresh_token") == refreshes


def test_a_client_that_leaves_during_a_refresh_does_not_cost_the_connection(gateway, oauth):
    connected(gateway, oauth)
    oauth.revoke("ada", ["AccessToken"])
    oauth.state(delay=1500)
    with pytest.raises(Exception, match="timed out"):
        ask(gateway, "read_notes", timeout=0.7)
    assert json.loads(ask(gateway, "read_notes"))["account"] == "ada"
    assert oauth.grants("refresh_token") == 1


def test_an_oauth_server_that_is_down_ends_no_connection(gateway, oauth, clock):
    connected(gateway, oauth)
    oauth.state(down=True)
    clock.advance(3600 - 50)
    assert json.loads(ask(gateway, "read_notes"))["account"] == "ada"
    clock.advance(60)
    assert ask(gateway, "read_notes").startswith(
        "Error: not run, because the OAuth token endpoint answered 503"
    )
    oauth.state(down=False)
    assert json.loads(ask(gateway, "read_notes"))["account"] == "ada"


def test_a_wrong_client_secret_ends_no_connection(gateway, serving, oauth, notes, clock):
    connected(gateway, oauth)
    mistyped = serving(notes.http_source(oauth.per_user(client_secret="mistyped")))
    clock.advance(hours=1)
    assert "check the client's id, secret and scopes" in ask(mistyped, "read_notes")
    assert "Connected" in visitor(mistyped, "ada").get("/connections").text


@pytest.mark.parametrize("kind", KINDS)
def test_a_revoked_token_asks_to_connect_again_and_no_write_is_sent_twice(
    serving, source_of, oauth, notes, kind
):
    gateway = serving(source_of(kind), ALLOWED)
    console = connected(gateway, oauth)
    oauth.revoke("ada")
    assert f"connect their account again, at {gateway.url}/console/connections" in ask(
        gateway, "add_note Tea"
    )
    sent = list(notes.writes_sent)
    assert sent == ([] if kind == "mcp" else ["Tea"])  # Over MCP, the handshake is refused first.

    assert "/console/connections?id=" in ask(gateway, "add_note Milk")
    connect(console, oauth, "notes", "ada")
    assert (notes.writes_sent, notes.notes) == ([*sent, "Milk"], {"ada": ["Milk"]})
    assert events(gateway, 3) == [
        ("connected", "ada", {"source": "notes"}),
        ("disconnected", "ada", {"source": "notes", "by": "service"}),
        ("connected", "ada", {"source": "notes"}),
    ]


@pytest.mark.parametrize("then", ["allow", "ask"])
def test_a_read_with_a_revoked_token_waits_and_runs_after_connecting_again(serving, source_of, oauth, then):
    gateway = serving(
        source_of("http"), {"rules": [{"name": "reads", "tools": ["read_notes"], "then": then}]}
    )
    console, chat = connected(gateway, oauth), Chat(gateway.client())
    oauth.revoke("ada")
    reply = chat.say("read_notes")
    assert "/console/connections?id=" in (chat.say("yes") if then == "ask" else reply).content
    assert gateway.outcomes() == ["pending"]
    connect(console, oauth, "notes", "ada")
    assert json.loads(chat.say("Done.").content)["account"] == "ada"
    assert gateway.outcomes() == ["ok"]


def test_a_write_is_not_sent_again_with_a_renewed_token(serving, source_of, oauth, notes):
    source = source_of("http") | {"writes": ["read_notes"]}
    gateway = serving(source, {"rules": [{"name": "all", "tools": ["*"], "then": "allow"}]})
    connected(gateway, oauth)
    for words in "add_note Tea", "read_notes":
        oauth.revoke("ada", ["AccessToken"])
        assert ask(gateway, words).endswith("had no effect. You can make the call again.")
    assert (notes.writes_sent, notes.notes) == (["Tea"], {})


def test_a_token_that_expires_and_cannot_be_renewed_makes_the_call_wait(gateway, oauth, clock):
    oauth.state(refreshTokens=False)
    console = connected(gateway, oauth)
    clock.advance(hours=1)
    assert "Not connected" in console.get("/connections").text
    assert "/console/connections?id=" in ask(gateway, "read_notes")


def test_disconnecting_revokes_the_tokens(gateway, oauth):
    console = connected(gateway, oauth)
    page = console.post("/connections", data={"disconnect": "notes"}, follow_redirects=True)
    assert "Your notes account is disconnected." in page.text
    assert [oauth.introspect(token)["active"] for token in oauth.state()["tokens"]] == [False, False]
    assert "/console/connections?id=" in ask(gateway, "read_notes")
    assert events(gateway, 2)[1] == ("disconnected", "ada", {"source": "notes", "by": "user"})


def test_a_refusal_or_a_second_return_connects_nothing(gateway, oauth):
    console = visitor(gateway, "ada")
    assert "did not give its consent" in connect(console, oauth, "notes", "").text
    back = oauth.sign_in(begin_connecting(console, "notes"), "ada")
    assert "account is connected" in console.get(back, follow_redirects=True).text
    assert "too long ago" in console.get(back, follow_redirects=True).text
    assert oauth.grants("authorization_code") == 1


def test_no_token_is_in_the_store_the_log_or_a_prompt(
    otlp, serving, source_of, oauth, model, tmp_path, caplog
):
    caplog.set_level(logging.DEBUG, "gateway")
    gateway = serving(source_of("http"), telemetry={"results": True})
    connected(gateway, oauth)
    oauth.revoke("ada", ["AccessToken"])
    ask(gateway, "read_notes")
    assert "the header Bearer " in ask(gateway, "echo")
    assert gateway.outcomes() == ["ok", "ok"]
    gateway.close()
    files = b"".join(path.read_bytes() for path in tmp_path.glob("gateway.db*")).decode("latin-1")
    everything = files + caplog.text + repr([model.requests, gateway.heard, otlp.spans])
    tokens = oauth.state()["tokens"]
    assert "connection:notes" in files
    assert len(tokens) == 4
    assert [token for token in tokens if token in everything] == []


def test_forgetting_a_user_takes_their_tokens(gateway, oauth):
    for user in "ada", "grace":
        connected(gateway, oauth, user)
    assert main(["forget", "ada", str(gateway.path)]) == 0
    assert "/console/connections?id=" in ask(gateway, "read_notes")
    assert json.loads(ask(gateway, "read_notes", "grace"))["account"] == "grace"


@pytest.mark.parametrize("edit", ["host", "scopes", "secret_key"])
def test_tokens_do_not_open_after_an_edit_to_what_they_were_for(gateway, serving, oauth, notes, edit):
    connected(gateway, oauth)
    source = notes.http_source(oauth.per_user(scopes=["notes", "more"] if edit == "scopes" else ["notes"]))
    if edit == "host":
        source["http"]["read_notes"]["url"] = f"{notes.url.replace('127.0.0.1', 'localhost')}/notes"
    edited = serving(source, secret_key=SECRET_KEY[::-1] if edit == "secret_key" else SECRET_KEY)
    assert "/console/connections?id=" in ask(edited, "read_notes")


def test_tokens_do_not_follow_a_document_to_another_server(serving, oauth, notes, tmp_path):
    def serving_from(server):
        paths = {"/notes": {"get": {"operationId": "read_notes"}, "post": {"operationId": "add_note"}}}
        document = {"openapi": "3.1.0", "servers": [{"url": server}], "paths": paths}
        (tmp_path / "notes.json").write_text(json.dumps(document))
        return serving({"openapi": "notes.json", "oauth": oauth.per_user()})

    connected(serving_from(notes.url), oauth)
    assert json.loads(ask(serving_from(notes.url), "read_notes"))["account"] == "ada"
    moved = serving_from(notes.url.replace("127.0.0.1", "localhost"))
    assert "/console/connections?id=" in ask(moved, "read_notes")


def test_a_reload_adds_a_source_that_users_can_connect_to(start, model, oauth, notes, tmp_path):
    gateway = start({"secret_key": SECRET_KEY})
    source = notes.http_source(oauth.per_user())
    write_files(tmp_path, model.url, {"secret_key": SECRET_KEY, "tools": {"notes": source}})
    until(lambda: gateway.app.services.toolbox.connectors)
    connected(gateway, oauth)
    assert json.loads(ask(gateway, "read_notes"))["account"] == "ada"


class TestExchange:
    @pytest.fixture
    def source(self, oauth, notes):
        return notes.http_source(oauth.settings(exchange=True, params={"audience": "urn:notes"}))

    def test_each_users_own_token_is_exchanged_once(self, serving, source, oauth):
        gateway = serving(source, auth={"jwt": oauth.jwt()})
        for user in ["ada", "grace"] * 2:
            assert json.loads(ask(gateway, "read_notes", api_key=oauth.token(user)))["account"] == user
        assert oauth.grants("token-exchange") == 2
        assert "refused to give a token" in ask(gateway, "read_notes", api_key=oauth.token("barred"))

    def test_a_key_is_never_sent_to_be_exchanged(self, serving, source, oauth):
        keys = [{"user": "ada", "roles": ["customer"], "key": key("ada")}]
        gateway = serving(source, auth={"jwt": {"issuer": oauth.url, "audience": "gateway"}, "keys": keys})
        assert "needs the token of the user's own sign-in" in ask(gateway, "read_notes")

    def test_an_approved_call_runs_as_its_asker_who_signs_in_if_their_token_is_gone(
        self, serving, source, oauth, notes
    ):
        rule = {"name": "two", "tools": ["add_note"], "then": "ask", "approvers": ["customer"]}
        gateway = serving(source, {"rules": [rule]}, auth={"jwt": oauth.jwt()})
        console = visitor(gateway)

        def sign_in(address):
            return console.get(oauth.sign_in(address, "ada"), follow_redirects=True)

        def approved(text, meanwhile):
            chat = Chat(gateway.client(api_key=oauth.token("ada")))
            chat.say(f"add_note {text}")
            meanwhile()
            as_grace = {"authorization": f"Bearer {oauth.token('grace')}"}
            answer = gateway.http().post(
                f"/v1/approvals/{chat.approval}", json={"approved": True}, headers=as_grace
            )
            return answer.json()["outcome"]

        sign_in(console.get("/oidc").headers["location"])
        assert approved("Tea", lambda: None) == "ok"
        assert (
            approved("Milk", lambda: console.post("/connections", data={"disconnect": "notes"})) == "pending"
        )
        assert "account is connected" in sign_in(begin_connecting(console, "notes")).text
        assert notes.notes == {"ada": ["Tea", "Milk"]}


def test_client_credentials_work_against_a_real_server(serving, oauth, notes):
    gateway = serving(notes.http_source(oauth.settings()))
    assert json.loads(ask(gateway, "read_notes"))["account"] == "gateway"


BY_HAND = {"authorize_url": "https://a.test/a", "token_url": "https://a.test/t", "client_id": "c"}


@pytest.mark.parametrize(
    ("oauth_settings", "settings", "fault"),
    [
        ({"per_user": True} | BY_HAND, {"secret_key": None}, "so this needs `secret_key`"),
        ({"per_user": True} | BY_HAND, {"console": {"enabled": False}}, "set `console.enabled`"),
        ({"per_user": True}, {}, "should give oauth an authorize_url, a token_url and a client_id"),
        ({"per_user": True, "token_url": "https://a.test"}, {}, "should have authorize_url and client_id"),
        ({"per_user": True} | BY_HAND | {"token_url": "http://a.test"}, {}, "it must be https"),
        ({"per_user": True, "params": {"state": "x"}} | BY_HAND, {}, "cannot have state under params"),
        ({"per_user": True, "list_as": "ada"} | BY_HAND, {}, "only for an MCP URL"),
        ({"per_user": True, "exchange": True}, {}, "either per_user or exchange"),
        (BY_HAND | {"client_secret": "s"}, {}, "cannot have authorize_url without `per_user: true`"),
        (BY_HAND | {"authorize_url": None, "client_secret": "s", "exchange": True}, {}, "`auth.jwt`"),
    ],
)
def test_check_says_what_is_missing(tmp_path, model, capsys, oauth_settings, settings, fault):
    source = {"http": {"read": {"url": "https://a.test/notes"}}, "oauth": oauth_settings}
    path = write_files(tmp_path, model.url, {"secret_key": SECRET_KEY, "tools": {"notes": source}} | settings)
    assert main(["check", str(path), "--offline"]) == 1
    said = "".join(capsys.readouterr())
    assert fault in said
    assert "gateway.yaml:" in said


def test_a_gateway_without_such_sources_loads_none_of_it(tmp_path, model):
    source = {"http": {"read": {"url": model.url}}}
    path = write_files(tmp_path, model.url, {"tools": {"plain": source}})
    program = """
import sys, gateway, gateway.console.site, gateway.testing
with gateway.testing.serve(gateway.Gateway.from_file(sys.argv[1])):
    print([name for name in sys.modules if name.startswith(("authlib", "gateway.connections"))])
"""
    done = subprocess.run([sys.executable, "-c", program, path], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
