import pytest
import yaml

from gateway.testing import call
from tests.support.chat import Chat
from tests.support.policies import command
from tests.support.running import POLICY
from tests.support.shop import CONFIRM, LARGE, SMALL

FEW = SMALL | {"when": "args.amount <= 20 && recent.filter(c, c.tool == 'refund_order').size() < 3"}
RULES = [CONFIRM, FEW, LARGE]


def refund(amount, **more):
    return call("refund_order", order_id=1042, amount=amount, **more)


@pytest.fixture
def replay(start, shop, model, clock, capsys, tmp_path):
    """After two days of calls: ten that the policy decided, and three lookups."""
    gateway = start(policy={"rules": RULES, "redact": "note"}, tools=shop.tools)

    def turn(step, user="ada"):
        model.respond = lambda body: step if body["messages"][-1]["role"] == "user" else "Done."
        chat = Chat(gateway.client(user))
        chat.say("Please.")
        return chat

    clock.advance(hours=-25)
    turn(refund(1, note="a secret"))
    clock.advance(hours=25)
    turn(refund(2))
    turn(refund(2))  # Asks, as a repeat.
    turn([refund(3), refund(4), refund(5)]).say("yes")  # The last is the fourth of the day.
    turn(refund(6), "grace")
    turn(refund(500))
    turn(call("cancel_order", order_id=1042)).say("yes")
    turn(call("cancel_order", order_id=1043))  # Denied, since its lookup fails.
    turn(call("cancel_order", order_id="many"))
    turn(call("no_such_tool"))
    gateway.ledger()

    def replay(*rules, **policy):
        (tmp_path / "new.yaml").write_text(yaml.dump(POLICY | {"rules": list(rules)} | policy))
        status, output = command(capsys, "replay", tmp_path / "new.yaml", gateway.path)
        assert status == 0, output
        return output

    return replay


def titles(output):
    return [line for line in output.splitlines()[:-1] if line and not line.startswith(" ")]


def test_the_same_policy_decides_everything_as_it_did(replay):
    assert replay(*RULES) == "Calls: 13. The same: 13. Different: 0. Cannot be judged: 0.\n"
    assert titles(replay(CONFIRM | {"name": "renamed", "when": "lookup.title != ''"}, FEW, LARGE)) == []


def test_a_write_that_asked_because_its_retry_was_in_doubt_is_no_difference(
    start, shop, model, clock, capsys
):
    gateway = start(policy={"rules": [SMALL]}, tools=shop.tools)
    clock.advance(minutes=-3)
    model.script(refund(1), "Done.", refund(2))
    Chat(gateway.client()).say("Please.")
    clock.advance(minutes=2)
    question = Chat(gateway.client()).say("Please.", extra_headers={"x-stainless-retry-count": "1"})
    assert question.content.startswith("This request may have been carried out already.")
    _, output = command(capsys, "replay", gateway.path.with_name("policy.yaml"), gateway.path)
    assert output == "Calls: 2. The same: 2. Different: 0. Cannot be judged: 0.\n"


def test_of_two_asks_the_one_that_changed_is_named(replay):
    always = {"name": "always", "tools": "refund_order", "when": "args.amount > 100", "then": "ask"}
    larger = LARGE | {"when": "args.amount > 1000"}
    assert titles(replay(CONFIRM, FEW, always, larger)) == ['rule "large": ask supervisor -> ask (1)']


def test_differences_are_grouped_by_rule_with_examples(replay):
    output = replay(
        CONFIRM, FEW | {"when": FEW["when"].replace("< 3", "< 1")}, LARGE | {"approvers": "customer"}
    )
    assert titles(output) == ["no rule: allow -> ask (2)", 'rule "large": ask supervisor -> ask customer (1)']
    assert 'ada  refund_order  {"order_id":1042,"amount":4.0' in output
    assert output.endswith("The same: 10. Different: 3. Cannot be judged: 0.\n")

    roles = {"customer": {"tools": ["get_*", "refund_*"]}, "supervisor": {}}
    assert titles(replay(FEW, LARGE, roles=roles)) == ["not in the user's roles: ask -> deny (1)"]


def test_what_the_ledger_lacks_is_not_guessed(replay):
    deny = {"name": "new", "tools": "refund_order", "then": "deny"}
    assert titles(replay(*RULES, deny | {"when": "args.note == 'x'"})) == [
        'rule "new" cannot be judged: args.note was masked (8)'
    ]
    assert "recent[].args.note was masked" in replay(
        *RULES, deny | {"when": "recent.exists(c, c.args.note == '')"}
    )
    assert titles(replay(*RULES, deny | {"lookup": CONFIRM["lookup"], "when": "lookup.title == 'x'"})) == [
        'rule "new" cannot be judged: its lookup was not recorded (8)'
    ]
    assert titles(replay(*RULES, deny | {"when": "has(user.claims.suspended)"})) == [
        'rule "new" cannot be judged: it reads a claim that was not recorded (8)'
    ]


def test_an_earlier_call_has_its_recorded_outcome(start, shop, model, capsys, tmp_path):
    gateway = start(tools=shop.tools)
    for order in 1042, 1043, 1042:  # The second is not ada's.
        model.script(call("get_order_status", order_id=order))
        Chat(gateway.client()).say("Status?")
    assert gateway.outcomes() == ["ok", "tool_error", "ok"]
    rule = {"name": "new", "when": "recent.exists(c, c.outcome == 'tool_error')", "then": "deny"}
    (tmp_path / "new.yaml").write_text(yaml.dump(POLICY | {"rules": [rule]}))
    assert titles(command(capsys, "replay", tmp_path / "new.yaml", gateway.path)[1]) == [
        'rule "new": allow -> deny (1)'
    ]


def test_a_quorum_and_a_rule_that_watches_are_differences(replay):
    watching = {
        "name": "big",
        "tools": "refund_order",
        "when": "args.amount == 6",
        "then": "deny",
        "mode": "watch",
    }
    assert sorted(titles(replay(CONFIRM, FEW, LARGE | {"quorum": 2}, watching))) == [
        'rule "big": allow -> allow (watched: big) (1)',
        'rule "large": ask supervisor -> ask supervisor (quorum 2) (1)',
    ]


def test_a_lookup_that_moves_into_let_keeps_its_recorded_result(replay):
    moved = {"name": "moved", "tools": "cancel_order", "let": {"order": CONFIRM["lookup"]}, "then": "deny"}
    output = replay(moved | {"when": "order.title == 'Refactoring'"}, FEW, LARGE)
    assert titles(output) == ['rule "moved": ask -> deny (1)']


def test_a_draft_with_labels_and_a_clients_tool_is_judged_on_the_ledger(start, shop, model, capsys, tmp_path):
    gateway = start(policy={"rules": [SMALL]}, tools=shop.tools)
    shell = [{"type": "function", "function": {"name": "shell"}}]
    model.script(
        call("get_order_status", order_id=1042), refund(1), "Done.", refund(2), call("shell", line="ls")
    )
    for _ in range(2):
        Chat(gateway.client(), tools=shell).say("Please.")
    gateway.ledger()
    rules = [
        {"name": "misled", "tools": "refund_order", "when": "'web' in conversation.labels", "then": "ask"},
        {"name": "shell", "client_tools": "shell", "when": "args.line == 'ls'", "then": "deny"},
        {"name": "named", "tools": "get_*", "when": "!conversation.typed(args.order_id)", "then": "deny"},
    ]
    draft = POLICY | {"labels": {"web": {"tools": "get_*"}}, "rules": [SMALL, *rules]}
    (tmp_path / "new.yaml").write_text(yaml.dump(draft))
    assert sorted(titles(command(capsys, "replay", tmp_path / "new.yaml", gateway.path)[1])) == [
        'rule "misled": allow -> ask (1)',
        'rule "named" cannot be judged: it was not recorded whether the user typed that (1)',
        'rule "shell": allow -> deny (1)',
    ]
