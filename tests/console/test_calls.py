"""The list of calls, the story of one, and the export."""

import csv
import re
from datetime import UTC, datetime

import pytest

from gateway.console.calls import MOST_COUNTED
from gateway.core.records import CallEvent
from gateway.testing import call
from tests.console.test_pages import fill_ledger, words
from tests.support.chat import Chat
from tests.support.console import POLICY, visitor
from tests.support.running import write_files
from tests.support.shop import LARGE
from tests.support.stores import entry
from tests.support.waiting import until

OWN = {"name": "confirm", "tools": ["refund_order"], "then": "ask"}


@pytest.fixture
def gateway(start, shop):
    return start(policy=POLICY | {"rules": [OWN, LARGE]}, tools=shop.tools)


def ask(gateway, model):
    model.script(call("refund_order", order_id=1042, amount=120))
    chat = Chat(gateway.client())
    chat.say("Refund my order.")
    return chat


def test_a_rule_that_only_watched_is_named_once(start, shop, model):
    watching = {"name": "on-trial", "tools": ["refund_order"], "then": "deny", "mode": "watch"}
    gateway = start(policy=POLICY | {"rules": [OWN, watching]}, tools=shop.tools)
    ask(gateway, model)
    [held] = gateway.ledger()
    assert words(visitor(gateway, "ada").get("/call", params={"id": held.id})).count("on-trial") == 1


def test_a_calls_page_tells_who_answered_what_when_and_under_which_rules(gateway, model, tmp_path):
    chat, snapshots = ask(gateway, model), gateway.app.services.snapshots
    approval, first = chat.approval, snapshots.current.policy.version
    chat.say("yes")
    edited = [{"name": "edited", "tools": ["refund_order"], "then": "allow"}]
    write_files(tmp_path, model.url, policy=POLICY | {"rules": edited})
    second = until(lambda: (version := snapshots.current.policy.version) != first and version)
    sam = visitor(gateway, "sam")
    sam.post(f"/approval?id={approval}", data={"answer": "approve", "reason": "<i>Goodwill</i> token=abcd"})
    [recorded] = gateway.ledger()

    story = words(sam.get(f"/call?id={recorded.id}"))

    _, *events = re.split(
        r" \d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} UTC ", story.partition(" refund_order order_id")[0]
    )
    assert [event.replace(" .", ".") for event in events] == [
        "The call was made for ada.",
        f"The policy held it. Rule confirm in policy {first}",
        f"The question went to ada. Rule confirm in policy {first}",
        f"The question went to the role supervisor. Rule large in policy {first}",
        f"ada said yes in the chat. Rule confirm in policy {first}",
        f"sam said yes in the console. <i>Goodwill</i> token=[masked] Rule large in policy {first}",
        f"The policy allowed it. Rule edited in policy {second}",
        "The tool started.",
        "It ended: ok",
    ]
    assert "Result refund R-1" in story
    assert (recorded.rule, recorded.policy_version) == ("confirm", first)
    for query in "rule=confirm", "rule=large", "rule=edited", "approver=sam", f"search={approval}":
        assert recorded.id in sam.get(f"/calls?{query}").text


def test_the_list_says_who_said_no(gateway, model):
    chat, sam = ask(gateway, model), visitor(gateway, "sam")
    approval = chat.approval
    chat.say("yes")
    sam.post(f"/approval?id={approval}", data={"answer": "reject"})

    assert "Approved by ada Refused by sam" in words(sam.get("/calls"))


def test_without_audit_only_ones_own_calls_are_found_counted_and_exported(gateway, model):
    ask(gateway, model)
    [recorded], ada, grace = gateway.ledger(), visitor(gateway, "ada"), visitor(gateway, "grace")

    for address in "/call?id={}", "/calls?search={}", "/calls.csv?search={}&user=ada", "/calls?search=1042":
        assert "refund_order" in ada.get(address.format(recorded.id)).text
        assert "refund_order" not in grace.get(address.format(recorded.id)).text
    assert grace.get(f"/call?id={recorded.id}").status_code == grace.get("/call").status_code == 404


def test_dates_include_both_their_days_and_say_when_they_pass_the_retention(gateway, tmp_path):
    midnight = gateway.app.services.store.now() // 86400 * 86400 - 5 * 86400
    day = datetime.fromtimestamp(midnight, UTC).date()
    calls = [entry(at=midnight + seconds) for seconds in (-0.001, 0, 86399.999, 86400)]
    fill_ledger(tmp_path, calls)
    sam = visitor(gateway, "sam")

    page = sam.get(f"/calls?from={day}&to={day}").text

    assert [each.id in page for each in calls] == [False, True, True, False]
    assert "retention" not in page
    assert "reaches past the retention" in sam.get("/calls?from=2001-12-01&to=2001-12-31").text
    assert sam.get("/calls?from=December").status_code == 400


def test_all_that_a_filter_finds_is_counted_and_exported(gateway, tmp_path):
    answer = CallEvent("answered", 0, by="sam", approved=True)
    calls = [entry(arguments={"order_id": n % 5}, events=(answer,)) for n in range(MOST_COUNTED + 5)]
    fill_ledger(tmp_path, calls)
    sam = visitor(gateway, "sam")

    exported = sam.get("/calls.csv?search=3&approver=sam")

    assert "More than 10,000 calls" in words(sam.get("/calls"))
    assert "2,001 calls" in words(sam.get("/calls?search=3"))
    assert exported.headers["content-type"] == "text/csv; charset=utf-8"
    ids = [row["id"].lstrip("'") for row in csv.DictReader(exported.content.decode("utf-8-sig").splitlines())]
    assert ids == [each.id for each in sorted(calls[3::5], key=lambda e: (e.at, e.id), reverse=True)]
