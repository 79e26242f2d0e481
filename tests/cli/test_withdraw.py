import json

from gateway.testing import call
from tests.support.chat import Chat, results
from tests.support.policies import command
from tests.support.shop import POLICY
from tests.support.stores import each_store  # noqa: F401


def test_no_held_call_can_be_approved_afterwards_and_the_ledger_says_why(where, start, model, shop, capsys):
    gateway = start({"store": where[0]}, POLICY | {"redact": ["note"]}, shop.tools)
    large = call("refund_order", order_id=1042, amount=500, note="for nobody's eyes")
    model.script([large, call("refund_order", order_id=1042, amount=1)])
    model.script(call("cancel_order", order_id=1044), "It was withdrawn.")
    refund, cancellation = Chat(gateway.client()), Chat(gateway.client())
    refund.say("Refund 1042")
    cancellation.say("Cancel 1044")

    assert command(capsys, "withdraw", gateway.path) == (0, "Held calls withdrawn: 3.\n")

    assert (
        gateway.http("sam").post(f"/v1/approvals/{refund.approval}", json={"approved": True}).status_code
        == 404
    )
    cancellation.say("yes")
    assert "operator withdrew" in results(model.requests[-1])[0]
    assert shop.writes == []
    writes = [entry for entry in gateway.ledger() if not entry.read_only]
    assert [(entry.events[-1].kind, entry.outcome) for entry in writes] == [("ended", "withdrawn")] * 3
    assert "nobody's eyes" not in repr(writes)
    events = map(json.loads, command(capsys, "events", "--json", gateway.path)[1].splitlines())
    assert [event["details"] for event in events if event["kind"] == "withdrew"] == [{"calls": 3}]
    assert command(capsys, "withdraw", gateway.path) == (0, "Held calls withdrawn: 0.\n")
