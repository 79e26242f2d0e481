"""Each route, page and command that no other section times, on a small site and on a large one."""

import re
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import httpx
from msgspec.json import decode, encode
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from websockets.sync.client import connect

from benchmarks import config, ledger, workloads
from benchmarks.checks import expect
from benchmarks.load import MODEL
from benchmarks.process import free_port
from benchmarks.report import table
from benchmarks.rig import GATEWAY
from benchmarks.sections.admin import command
from benchmarks.servers.model import prose
from gateway.config.load import load_config
from gateway.core.clock import Clock
from gateway.core.records import GatewayEvent
from gateway.core.units import DAY
from gateway.store.base import Spending, Usage
from gateway.store.open import existing_store
from gateway.testing import serve
from tests.support.mcp_client import bare
from tests.support.oidc import CLIENT_ID, CLIENT_SECRET, Issuer

USER = "user-0"
SECRET_KEY = "the-benchmark-signs-its-ledger-too"


@dataclass(frozen=True)
class Size:
    name: str
    users: int
    """Each has a key in the config, and has used a model on each of the last `days`."""
    days: int
    models: int
    tools: int
    rules: int
    calls: int
    """In the ledger, with as many events that belong to no call."""
    waiting: int
    """Approvals, all of one user."""
    messages: int
    """Of 1 KB each, in a request."""
    accounts: int
    """The sources that the user can connect, and the keys that they have made."""


SMALL = Size(
    "small", users=3, days=1, models=1, tools=1, rules=3, calls=50, waiting=1, messages=1, accounts=1
)
LARGE = Size(
    "large",
    users=1000,
    days=30,
    models=100,
    tools=500,
    rules=500,
    calls=10_000,
    waiting=500,
    messages=200,
    accounts=50,
)
SMOKE = Size(
    "large", users=5, days=2, models=2, tools=130, rules=5, calls=60, waiting=2, messages=3, accounts=2
)


async def run(rig):
    issuer = rig.enter_context(Issuer(Clock()))
    issuer.people = {USER: {"roles": ["customer"]}}
    services = rig.enter_context(serve(Starlette(routes=[Route("/{name:path}", _service, methods=["POST"])])))
    sizes, requests, commands = (SMALL, rig.size(LARGE, SMOKE)), [], []
    for size in sizes:
        name = f"routes-{size.name}"
        settings = _settings(rig, name, size, issuer, services)
        await _fill(rig, name, size, settings)
        roles = {"customer": config.CUSTOMER | {"audit": True}}
        ours = await rig.gateway(name, settings, {"roles": roles, "rules": config.many_rules(size.rules)}, 1)
        with Visitor(ours, size, rig.size(rig.options.repeats, 1)) as visitor:
            visitor.time_everything()
        ours.process.stop()
        requests.append(visitor.times)
        commands.append(_time_commands(rig, name, size, visitor.key_id))

    amounts = [name for name in vars(SMALL) if name != "name"]
    rows = [[size.name, *(f"{getattr(size, name):,}" for name in amounts)] for size in sizes]
    table("The two sites", ["site", *amounts], rows)
    small, large = requests
    rows = [[f"`{label}`", *small[label], *large[label]] for label in small]
    table("Routes and pages, ms", ["request", "small: wait", "CPU", "large: wait", "CPU"], rows)
    small, large = commands
    rows = [[f"`gateway {label}`", small[label], large[label]] for label in small]
    table("Commands, s", ["command", "small", "large"], [*rows, *await _time_commands_without_input(rig)])


async def _service(request):
    """A model that summarises and embeds, and the token endpoint of the sources."""
    match request.path_params["name"]:
        case "v1/embeddings":
            inputs = decode(await request.body())["input"]
            data = [{"index": n, "embedding": [0.125] * 1536} for n in range(len(inputs))]
            reply = {"object": "list", "data": data, "usage": {"prompt_tokens": 100, "total_tokens": 100}}
        case "v1/chat/completions":
            message = {"role": "assistant", "content": "A summary."}
            reply = {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
        case _:
            reply = {"access_token": "a-token", "token_type": "Bearer", "expires_in": 3600}
    return Response(encode(reply), media_type="application/json")


def _settings(rig, name, size, issuer, services):
    def tools(prefix, count):
        declared = {
            "description": prose(0, 150),
            "url": f"{rig.backend}/orders/{{id}}",
            "parameters": {"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"]},
        }
        return {f"{prefix}_{n}": declared for n in range(count)}

    oauth = {"per_user": True, "client_id": "gateway"}
    oauth |= {"authorize_url": f"{services}/authorize", "token_url": f"{services}/token"}
    accounts = {f"app{n}": {"http": tools(f"app{n}", 1), "oauth": oauth} for n in range(size.accounts)}
    others = {f"other-{n}": {"url": f"{services}/v1"} for n in range(size.models)}
    return {
        "secret_key": SECRET_KEY,
        "models": config.settings(f"{rig.backend}/{name}")["models"] | others,
        "auth": {
            "keys": config.keys(size.users),
            "jwt": issuer.settings(client_id=CLIENT_ID, client_secret=CLIENT_SECRET),
            "personal_keys": {"per_person": 100},
        },
        "tools": config.TOOLS | {"warehouse": {"http": tools("get_record", size.tools)}} | accounts,
        "limits": {"pending_approvals": 10_000},
    }


async def _fill(rig, name, size, settings):
    await ledger.fill(rig, name, settings, size.calls)
    async with existing_store(load_config(rig.folder(name) / "gateway.yaml")) as store:
        now = store.now()
        await store.record([GatewayEvent("loaded", now, f"{n:016x}") for n in range(size.calls)])
        usage = [
            Usage(int(now // DAY) - day, f"user-{n}", f"other-{n % size.models}", 10, 1000, 100, 0, 0.01)
            for day in range(size.days)
            for n in range(size.users)
        ]
        await store.spend(Spending("benchmark", 1, [], usage))


class Visitor(ExitStack):
    """One user, with a client of the API and a browser, who sends one request at a time."""

    def __init__(self, ours, size, repeats):
        super().__init__()
        self.times = {}
        """For each request, the median wait and the gateway's mean CPU time."""
        self.key_id = None
        """Of a key that is left for a command to revoke."""
        self._ours, self._size, self._repeats = ours, size, repeats
        client = partial(httpx.Client, timeout=60, trust_env=False)
        self._api = self.enter_context(client(base_url=ours.url, headers=ours.credentials[0]))
        self._browser = self.enter_context(client(base_url=ours.url, headers={"origin": ours.url}))
        self._earlier = [
            {"role": ("user", "assistant")[n % 2], "content": prose(n, 1000)}
            for n in range(size.messages - 1)
        ]

    def time_everything(self):
        self._lists()
        self._conversations()
        self._signing_in()
        self._approvals()
        self._reports()
        self._keys()
        self._connections()
        for path, wanted in (
            ("/healthz", "ok"),
            ("/readyz", "policy_version"),
            ("/metrics", "gateway_tool_calls_total"),
        ):
            self._time(f"GET {path}", wanted)

    def _lists(self):
        last_tool = f"get_record_{self._size.tools - 1}"
        self._time("GET /v1/models", f"other-{self._size.models - 1}")
        self._time("GET /v1/models/{name}", MODEL, lambda: {"url": f"/v1/models/{MODEL}"})
        self._time("GET /v1/tools", last_tool)
        self._time("POST /mcp tools/list", "inputSchema", lambda: bare("tools/list"))
        self._time("GET /.well-known/oauth-protected-resource/mcp", "authorization_servers")

    def _conversations(self):
        def stored():
            reply = self._api.post("/v1/responses", json={"model": MODEL, "input": self._messages()})
            return {"url": f"/v1/responses/{reply.raise_for_status().json()['id']}"}

        def sending(field, value, model=MODEL):
            return lambda: {"json": {"model": model, field: value()}}

        self._time("GET /v1/responses/{id}", '"status":"completed"', stored)
        self._time("DELETE /v1/responses/{id}", '"deleted":true', stored)
        self._time("POST /v1/responses/compact", '"compaction"', sending("input", self._messages, "other-0"))
        self._time("POST /v1/messages/count_tokens", "input_tokens", sending("messages", self._messages))
        texts = [message["content"] for message in self._messages()]
        self._time(
            "POST /v1/embeddings", f'"index":{len(texts) - 1}', sending("input", lambda: texts, "other-0")
        )

        def respond(message):
            socket.send(message)
            while (event := decode(socket.recv(60)))["type"] not in ("response.completed", "error"):
                pass
            return event

        url, headers = self._ours.url.replace("http", "ws") + "/v1/responses", self._ours.credentials[0]
        with connect(url, additional_headers=headers, proxy=None, max_size=None) as socket:
            self._measure(
                "WebSocket response.create",
                lambda: encode(
                    {"type": "response.create", "model": MODEL, "input": self._messages()}
                ).decode(),
                respond,
                lambda event: expect(event["type"] == "response.completed", f"the WebSocket sent {event}"),
            )

    def _signing_in(self):
        def with_key():
            return {"data": {"key": config.key(0), "next": "calls"}}

        def signed_in():
            self._browser.post("/console/sign-in", **with_key())
            return {}

        def from_issuer():
            address = self._browser.get("/console/oidc?next=keys").headers["location"]
            return {"url": httpx.post(address, data={"who": USER}, trust_env=False).headers["location"]}

        self._time("GET /console/sign-in", "Use single sign-on")
        self._time("GET /console/static/console.css", "font")
        self._time("POST /console/sign-in", "calls", with_key, status=303)
        self._time("POST /console/sign-out", "sign-in", signed_in, status=303)
        self._time("GET /console/oidc", "code_challenge", status=303)
        self._time("GET /console/callback", "keys", from_issuer, status=303)

    def _approvals(self):
        def held():
            messages = workloads.opening(f"call cancel_order {next(self._ours.refs)}")
            reply = self._api.post("/v1/chat/completions", json={"model": MODEL, "messages": messages})
            return reply.raise_for_status().json()["choices"][0]["message"]["approvals"][0]["id"]

        def through_api():
            return {"url": f"/v1/approvals/{held()}", "json": {"approved": True}}

        def in_console():
            headers = {"accept": "application/json"}
            return {"params": {"id": held()}, "data": {"answer": "approve"}, "headers": headers}

        first, *_ = [held() for _ in range(self._size.waiting)]
        self._time("GET /v1/approvals", first)
        self._time("GET /v1/approvals/{id}", '"status":"pending"', lambda: {"url": f"/v1/approvals/{first}"})
        self._time("POST /v1/approvals/{id}", '"outcome":"ok"', through_api)
        self._time("GET /console/inbox", first)
        self._time("GET /console/inbox?search=absent", "No such call is waiting")
        self._time("GET /console/waiting?list", first)
        self._time("GET /console/approval", "Approve", lambda: {"params": {"id": first}})
        self._time("POST /console/approval", "The call ran.", in_console)

    def _reports(self):
        call = re.search(r'href="call\?id=(\w+)"', self._browser.get("/console/calls").text)[1]
        trial = {"tool": "cancel_order", "user": USER, "args": '{"order_id": 1000000}'}
        self._time("GET /console/call", "What happened", lambda: {"params": {"id": call}})
        self._time("GET /console/calls.csv", "get_order_status")
        self._time("GET /console/policy", "get_record_0")
        self._time("POST /console/policy", "Cancel 1000000?", lambda: {"data": trial})
        self._time("GET /console/usage", "other-0")
        self._time("GET /console/chat", "Your tools")
        self._time(
            "POST /console/completions",
            '"finish_reason":"stop"',
            lambda: {"json": {"model": MODEL, "messages": self._messages()}},
        )

    def _keys(self):
        def made():
            page = self._browser.post("/console/keys", data={"name": "laptop"}).raise_for_status()
            return re.search(r'id="secret">gw-(\w+)-', page.text)[1]

        self.key_id, *_ = [made() for _ in range(self._size.accounts)]
        self._time("GET /console/keys", self.key_id)
        self._time("POST /console/keys revoke", "revoked", lambda: {"data": {"revoke": made()}}, status=303)
        self._time("POST /console/keys make", "Copy it now", lambda: {"data": {"name": "laptop"}})

    def _connections(self):
        def agreed():
            refresh = self._browser.post("/console/connections", data={"connect": "app0"}).headers["refresh"]
            state = httpx.URL(refresh.partition("url=")[2]).params["state"]
            return {"url": "/console/connections/app0", "params": {"state": state, "code": "a-code"}}

        self._time("GET /console/connections", f"app{self._size.accounts - 1}")
        self._time("POST /console/connections", "code_challenge", lambda: {"data": {"connect": "app0"}})
        self._time("GET /console/connections/{source}", "news=connected", agreed, status=303)

    def _messages(self):
        return [*self._earlier, workloads.opening(f"say 20 {next(self._ours.refs)}")[-1]]

    def _time(self, label, wanted, options=dict, status=200):
        """`label` begins with the method and the path. `wanted` is in the answer, or in where it leads."""
        method, path, *_ = label.split()
        client = self._browser if path.startswith("/console") else self._api

        def check(response):
            said = response.headers.get("location") or response.text
            right = response.status_code == status and wanted in said
            expect(right, f"{label} answered {response.status_code}, without {wanted!r}: {said}")

        self._measure(
            label, lambda: client.build_request(method, **{"url": path} | options()), client.send, check
        )

    def _measure(self, label, prepare, send, check):
        """Only `send` counts, and not the first time, when the gateway loads what it needs."""
        waits, cpu = [], []
        for _ in range(1 + self._repeats):
            request = prepare()
            started, used = time.perf_counter(), self._ours.process.cpu()
            answer = send(request)
            waits.append(time.perf_counter() - started)
            cpu.append(self._ours.process.cpu() - used)
            check(answer)
        self.times[label] = statistics.median(waits[1:]) * 1000, statistics.mean(cpu[1:]) * 1000


def _time_commands(rig, name, size, key_id):
    """Each runs once, since some change the store. What they should print comes last."""
    call = ["--user", USER, "--tool", "cancel_order", "--args", '{"order_id": 1000000}']
    commands = {
        "check": ([], "OK: policy"),
        "explain": ([], f"get_record_{size.tools - 1}"),
        "explain --tool": (call, "Cancel 1000000?"),
        "replay": (["policy.yaml"], "Cannot be judged: 0."),
        "calls": ([], "cancel_order"),
        "calls --csv": (["--csv", "--limit", "all"], "get_order_status"),
        "events": (["--limit", "all"], "key_made"),
        "usage": ([], f"user-{size.users - 1}"),
        "verify": ([], "The ledger is whole."),
        "keys list": (["list"], key_id),
        "keys revoke": (["revoke", key_id], "Revoked"),
        "move": (["sqlite:///moved.db"], "Copied"),
        "withdraw": ([], f"Held calls withdrawn: {size.waiting:,}."),
        "forget": ([USER], "Erased"),
    }
    return {
        label: _seconds(rig, name, [label.split()[0], *words], wanted)
        for label, (words, wanted) in commands.items()
    }


async def _time_commands_without_input(rig):
    port = free_port()
    demo = rig.spawn("demo", [*GATEWAY, "demo", "--port", port], measured=True)
    return [
        ["`gateway demo`, until it is ready", await rig.ready(demo, f"http://127.0.0.1:{port}/readyz"), ""],
        ["`gateway init`", _seconds(rig, "init", ["init"], "Your key"), ""],
        ["`gateway keys new`", _seconds(rig, "init", ["keys", "new"], "sha256"), ""],
    ]


def _seconds(rig, folder, words, wanted):
    seconds, _, output = command(rig, folder, *words)
    expect(wanted in output, f"gateway {words[0]} did not say {wanted!r}: {output}")
    return seconds
