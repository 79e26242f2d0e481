"""A call whose user has not connected their account."""

import json
import re

import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from gateway.testing import call, serve
from tests.support import mcp_client
from tests.support.chat import Chat, approve, results
from tests.support.console import visitor
from tests.support.mcp_client import CURRENT, PREVIOUS, YES, McpClient
from tests.support.messages import Messages
from tests.support.oauth import begin_connecting, connect
from tests.support.policies import command
from tests.support.responses import GATEWAY, Thread
from tests.support.running import POLICY
from tests.support.waiting import until

SECRET = "whsec_" + "a" * 44
ALLOWED = {"rules": [{"name": "notes", "tools": ["add_note"], "then": "allow"}]}
SUPERVISED = {"rules": [{"name": "notes", "tools": ["add_note"], "then": "ask", "approvers": ["supervisor"]}]}


def link_in(text):
    return re.search(r"http://\S+/console/connections\?id=\w+", text)[0]


def chat_on(api, gateway, stream):
    """A function from the user's words to the reply's."""
    if api == "messages":
        return Messages(gateway, stream).say
    if api == "responses":
        thread = Thread(gateway.http(), stream, tools=[GATEWAY])
        return lambda words: thread.say(words).output_text
    chat = Chat(gateway.client(), stream)
    return lambda words: chat.say(words).content


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_a_call_waits_with_a_link_and_goes_on_once_the_user_has_connected(gateway, model, oauth, api, stream):
    say = chat_on(api, gateway, stream)
    model.script(call("read_notes"), "You have none.")
    link = link_in(say("What are my notes?"))
    assert link.startswith(gateway.url)
    assert gateway.outcomes() == ["pending"]

    console = visitor(gateway, "ada")
    assert "This call goes on when you connect" in console.get(link).text
    assert "Your notes account is connected." in connect(console, oauth, "notes", "ada-at-notes").text
    assert say("Done.") == "You have none."
    assert json.loads(*results(model.requests[-1])) == {"account": "ada-at-notes", "notes": []}
    assert gateway.outcomes() == ["ok"]


def test_replay_takes_a_wait_for_a_connection_for_no_question(gateway, model, oauth, capsys):
    def replayed():
        gateway.ledger()
        return command(capsys, "replay", "--offline", gateway.path.with_name("policy.yaml"), gateway.path)[1]

    model.script(call("read_notes"), "You have none.")
    Chat(gateway.client()).say("What are my notes?")
    assert replayed() == "Calls: 0. The same: 0. Different: 0. Cannot be judged: 0.\n"
    connect(visitor(gateway, "ada"), oauth, "notes", "ada-at-notes")
    assert replayed() == "Calls: 1. The same: 1. Different: 0. Cannot be judged: 0.\n"


@pytest.mark.parametrize("revision", [CURRENT, PREVIOUS])
def test_over_mcp_the_same_call_asks_its_question_after_connecting(gateway, oauth, notes, revision):
    with McpClient([gateway], revision, answer=lambda _: YES) as client:
        waiting = client.call("add_note", text="Tea")
        assert (mcp_client.outcome(waiting), client.questions) == ("pending", [])
        assert waiting.meta["tool-gateway/approval"]["connect"]["url"] == link_in(mcp_client.text(waiting))
        connect(visitor(gateway, "ada"), oauth, "notes", "ada")
        assert notes.writes_sent == []
        assert mcp_client.outcome(client.call("add_note", text="Tea")) == "ok"
        assert len(client.questions) == 1
    assert (notes.writes_sent, gateway.outcomes()) == (["Tea"], ["ok"])


@pytest.mark.parametrize("words", ["Done.", "yes"])
def test_connecting_is_no_consent_and_the_policy_asks_afterwards(gateway, model, oauth, notes, words):
    chat = Chat(gateway.client())
    model.script(call("add_note", text="Tea"), "Noted.")
    chat.say("Note tea.")
    assert "waits for approval" in connect(visitor(gateway, "ada"), oauth, "notes", "ada").text
    assert 'Reply "yes" or "no"' in chat.say(words).content
    assert notes.writes_sent == []
    assert chat.say("yes").content == "Noted."
    assert (notes.writes_sent, gateway.outcomes()) == (["Tea"], ["ok"])
    [entry] = gateway.ledger()
    story = ["made", "decided", "asked", "answered", "decided", "started", "ended"]
    assert ([event.kind for event in entry.events], entry.approval.answered_by) == (story, ("ada",))


def test_the_webhook_hears_of_the_approval_and_not_of_the_wait(serving, model, oauth, notes):
    heard = []

    async def receive(request):
        heard.append(await request.json())
        return Response()

    with serve(Starlette(routes=[Route("/", receive, methods=["POST"])])) as url:
        gateway = serving(
            notes.http_source(oauth.per_user()), SUPERVISED, webhook={"url": url, "secret": SECRET}
        )
        model.script([call("read_notes"), call("add_note", text="Tea")])
        Chat(gateway.client()).say("Note tea.")
        connect(visitor(gateway, "ada"), oauth, "notes", "ada")
        approve(gateway, "sam")
        until(lambda: len(heard) > 1)
    told = [(event["type"], event["data"]["tool"], event["data"]["approvers"]) for event in heard]
    assert told == [(f"approval.{what}", "add_note", ["supervisor"]) for what in ("held", "decided")]


def test_the_policy_can_deny_a_call_that_waited(serving, model, oauth, notes):
    rules = [{"name": "never", "tools": ["add_note"], "when": 'args.text == "Tea"', "then": "deny"}]
    gateway = serving(notes.http_source(oauth.per_user()), {"rules": rules})
    model.script(call("add_note", text="Tea"))
    Chat(gateway.client()).say("Note tea.")
    connect(visitor(gateway, "ada"), oauth, "notes", "ada")
    assert (notes.writes_sent, gateway.outcomes()) == ([], ["denied"])


@pytest.mark.parametrize(("words", "outcome"), [("Note tea.", "ok"), ("Note something.", "denied")])
def test_the_policy_still_knows_what_the_user_typed(serving, model, oauth, notes, words, outcome):
    rule = {"name": "typed", "tools": ["add_note"], "when": "!conversation.typed(args.text)", "then": "deny"}
    gateway = serving(notes.http_source(oauth.per_user()), {"rules": [rule, *ALLOWED["rules"]]})
    model.script(call("add_note", text="tea"))
    Chat(gateway.client()).say(words)
    connect(visitor(gateway, "ada"), oauth, "notes", "ada")
    assert gateway.outcomes() == [outcome]


def test_what_a_call_reads_after_connecting_labels_its_conversation(serving, model, oauth, notes):
    when = '"private" in conversation.labels'
    rules = [{"name": "kept", "tools": ["add_note"], "when": when, "then": "deny"}, *ALLOWED["rules"]]
    policy = {"labels": {"private": {"tools": ["read_notes"]}}, "rules": rules}
    gateway = serving(notes.http_source(oauth.per_user()), policy)
    chat = Chat(gateway.client())
    model.script(call("read_notes"), call("add_note", text="tea"))
    chat.say("Read my notes.")
    connect(visitor(gateway, "ada"), oauth, "notes", "ada")
    chat.say("Done.")
    assert gateway.outcomes() == ["ok", "denied"]


def test_no_answer_stands_in_for_a_connection_and_a_no_withdraws_the_call(serving, model, oauth, notes):
    gateway = serving(notes.http_source(oauth.per_user()), ALLOWED)
    chat, console = Chat(gateway.client()), visitor(gateway, "ada")
    model.script(call("add_note", text="Tea"))
    chat.say("Note tea.")
    approval = chat.approval
    assert link_in(chat.say("yes").content)
    assert link_in(chat.say(f"approve {approval}").content)
    assert gateway.http().post(f"/v1/approvals/{approval}", json={"approved": True}).status_code == 404
    assert console.post(f"/approval?id={approval}", data={"answer": "approve"}).status_code == 409
    chat.say("no")
    connect(console, oauth, "notes", "ada")
    assert (notes.writes_sent, gateway.outcomes()) == ([], ["withdrawn"])


def test_a_call_does_not_wait_for_ever(serving, model, oauth, notes, clock):
    gateway = serving(notes.http_source(oauth.per_user()), ALLOWED)
    model.script(call("add_note", text="Tea"))
    chat = Chat(gateway.client())
    assert "within 15 minutes" in chat.say("Note tea.").content
    clock.advance(16 * 60)
    connect(visitor(gateway, "ada"), oauth, "notes", "ada")
    chat.say("Done.")
    assert results(model.requests[-1]) == ["Error: not run, because the user did not connect their account."]
    assert notes.writes_sent == []


def test_a_link_opened_by_someone_else_connects_nothing(serving, model, oauth, notes):
    gateway = serving(notes.http_source(oauth.per_user()), ALLOWED)
    ada, grace, nobody = visitor(gateway, "ada"), visitor(gateway, "grace"), visitor(gateway)
    model.script(call("add_note", text="Tea"))
    link = link_in(Chat(gateway.client()).say("Note tea.").content)
    assert "sign-in" in nobody.get(link).headers["location"]
    page = grace.get(link)
    assert (page.status_code, "Tea" in page.text, 'name="connect"' in page.text) == (403, False, False)

    # Nor does the address at the OAuth server, even for someone who is connecting an account of their own.
    begin_connecting(grace, "notes")
    back = oauth.sign_in(begin_connecting(ada, "notes"), "grace")
    assert "begun by someone else" in grace.get(back, follow_redirects=True).text
    assert "Sign in" in nobody.get(back, follow_redirects=True).text
    assert oauth.grants("authorization_code") == 0

    connect(grace, oauth, "notes", "grace")
    assert "Not connected" in ada.get("/connections").text
    assert (notes.writes_sent, gateway.outcomes()) == ([], ["pending"])


def test_a_lookup_that_needs_an_account_makes_its_call_wait(serving, model, oauth, notes):
    rule = {"name": "few", "tools": ["add_note"], "lookup": {"tool": "read_notes"}}
    tools = {"add_note": {"method": "POST", "url": f"{notes.url}/elsewhere"}}
    source = notes.http_source(oauth.per_user())
    del source["http"]["add_note"]
    gateway = serving(
        source,
        {"rules": [rule | {"when": 'lookup.account == "ada"', "then": "deny"}]},
        tools={"notes": source, "other": {"http": tools}},
    )
    model.script(call("add_note"))
    assert "add_note needs your own notes account" in Chat(gateway.client()).say("Go.").content.replace(
        "\\", ""
    )
    connect(visitor(gateway, "ada"), oauth, "notes", "ada")
    assert (gateway.outcomes("read_notes"), gateway.outcomes("add_note")) == (["skipped", "ok"], ["denied"])


def test_a_call_that_lost_its_connection_while_it_waited_keeps_its_approval(serving, model, oauth, notes):
    gateway = serving(notes.http_source(oauth.per_user()), SUPERVISED)
    console, chat = visitor(gateway, "ada"), Chat(gateway.client())
    connect(console, oauth, "notes", "ada")
    model.script(call("add_note", text="Tea"))
    chat.say("Note tea.")
    console.post("/connections", data={"disconnect": "notes"})
    answered = approve(gateway, "sam")
    assert (answered["status"], answered["connect"]["source"], notes.writes_sent) == ("pending", "notes", [])

    connect(console, oauth, "notes", "ada")
    [entry] = gateway.ledger()
    assert (entry.outcome, entry.approval.answered_by, notes.notes) == ("ok", ("sam",), {"ada": ["Tea"]})


def test_a_user_who_has_none_of_its_tools_cannot_connect_to_a_source(serving, oauth, notes):
    roles = POLICY["roles"] | {"supervisor": {"tools": []}}
    console = visitor(serving(notes.http_source(oauth.per_user()), {"roles": roles}), "sam")
    assert "There is nothing to connect" in console.get("/connections").text
    assert console.post("/connections", data={"connect": "notes"}).status_code == 404
