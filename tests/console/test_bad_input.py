"""Whatever is in an address or a form, a page answers without a fault of its own."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.console.site import PAGES
from tests.support.console import POLICY, ask_for_refund, through_issuer
from tests.support.oidc import CLIENT_ID, CLIENT_SECRET, Issuer
from tests.support.running import USERS, key
from tests.support.spoiled import ODD_TEXTS
from tests.support.stores import SECRET_KEY

SOUND = {
    "/sign-in": {"key": "wrong", "next": "calls", "unsent": "other_user"},
    "/oidc": {"next": "connections?exchange=notes"},
    "/callback": {"state": "a", "code": "b"},
    "/inbox": {"view": "own", "search": "refund", "after": ""},
    "/waiting": {"list": "", "shown": "K7M2QX4D.1", "after": ""},
    "/approval": {"id": "K7M2QX4D", "answer": "reject", "reason": "No."},
    "/calls": {"search": "a", "from": "2020-01-01", "to": "2999-01-01", "user": "ada", "before": "1e10~a"},
    "/calls.csv": {"tool": "a", "rule": "b", "approver": "sam", "conversation": "c", "outcome": "ok"},
    "/call": {"id": "a"},
    "/policy": {"tool": "refund_order", "user": "ada", "args": '{"order_id": 1, "amount": 5}'}
    | dict.fromkeys(["roles", "claims", "lookup", "lookups", "failing", "recent", "client", "role"], "")
    | dict.fromkeys(["conversation", "labels", "typed", "search", "effect"], ""),
    "/connections": {"connect": "notes", "id": "K7M2QX4D", "source": "notes", "news": "connected"},
    "/connections/{source:path}": {"state": "a", "code": "b", "error": "", "iss": ""},
    "/chat": {"as": "a"},
    "/usage": {"user": "ada", "days": "7", "show": "cost"},
    "/keys": {"name": "laptop", "lifetime": "86400", "form": "a"},
}
ODD = [
    *ODD_TEXTS,
    "0001-01-01",
    "9999-12-31",
    "nan~a",
    "1e300~a",
    "{}",
    "[{}]",
    "null",
    '"\\ud800"',
    "[" * 2000,
]
REQUESTS = st.one_of(
    st.tuples(
        st.just((method, path)),
        st.dictionaries(
            st.sampled_from([*SOUND[path], "revoke", "disconnect"]),
            st.sampled_from(ODD),
            min_size=1,
            max_size=2,
        ),
    )
    for method, path in PAGES
    if path != "/sign-out"
)


@pytest.fixture
def gateway(start, clock, shop):
    with Issuer(clock) as issuer:
        issuer.people = {"sam": {"roles": USERS["sam"]}}
        oauth = {"per_user": True, "client_id": "gateway"}
        oauth |= {"authorize_url": f"{issuer.url}/authorize", "token_url": f"{issuer.url}/token"}
        auth = {
            "keys": [{"user": "ada", "roles": USERS["ada"], "key": key("ada")}],
            "jwt": issuer.settings(client_id=CLIENT_ID, client_secret=CLIENT_SECRET),
        }
        notes = {"http": {"read_notes": {"url": f"{issuer.url}/notes"}}, "oauth": oauth}
        yield start({"secret_key": SECRET_KEY, "auth": auth, "tools": {"notes": notes}}, POLICY, shop.tools)


def test_no_generated_address_or_form_gets_a_500(gateway, model, shop):
    ask_for_refund(gateway, model)
    sam = through_issuer(gateway, "sam")

    @settings(max_examples=500)
    @given(REQUESTS)
    def check(request):
        (method, path), changes = request
        fields, url = SOUND[path] | changes, path.replace("{source:path}", "notes")
        response = sam.request(method, url, params=fields, data=fields if method == "POST" else None)
        assert response.status_code < 500

    check()
    assert sam.get("/keys").status_code == 200
    assert shop.writes == []


@pytest.mark.parametrize("form", ["name=" + "x" * 2**20, "a=b&" * 21], ids=["size", "fields"])
def test_every_form_is_limited(gateway, form):
    sam = through_issuer(gateway, "sam")
    for path in (path for method, path in PAGES if method == "POST" and path != "/sign-out"):
        response = sam.post(path, content=form)
        assert (response.status_code, "larger than 1 MiB" in response.text) == (400, True), path
