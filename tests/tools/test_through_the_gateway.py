import json
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from fastapi import FastAPI, Request
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.propagate import extract, inject
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from gateway.testing import call, hang, say, serve
from tests.support.chat import Chat, results
from tests.support.processes import GatewayProcess
from tests.support.programs import require
from tests.support.running import key, write_files
from tests.support.services import Echo, reserved_port
from tests.support.waiting import until
from tests.support.wiki import over_http, wiki

ALLOW = {"rules": [{"name": "all", "tools": ["*"], "then": "allow"}]}


@pytest.fixture
def echo():
    with serve(app := Echo()) as app.url:
        yield app


@pytest.fixture
def wiki_url():
    with serve(over_http(wiki())) as url:
        yield f"{url}/mcp"


@pytest.fixture
def tracer(otlp):
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
    yield provider.get_tracer(__name__)
    provider.shutdown()


@pytest.fixture
def stock_url(tracer):
    app = FastAPI()

    @app.get("/stock/{isbn}", operation_id="get_stock")
    def get_stock(isbn: str, token: str, request: Request):
        with tracer.start_as_current_span("stock service", extract(request.headers)):
            return 3

    with serve(app) as url:
        yield url


def replies(url):
    parameters = {"properties": {"kind": {"type": "string"}}}
    tool = {"url": url + "/reply/{kind}", "parameters": parameters}
    return {"http": {"read": tool, "write": tool | {"method": "POST"}}}


def obey(body):
    """A model that makes the call that the user spells out, and then repeats its result."""
    last = body["messages"][-1]
    return last["content"] if last["role"] == "tool" else call(*last["content"].split(" ", 1))


def ancestors(span, spans):
    while span := next((other for other in spans if other.span_id == span.parent_id), None):
        yield span.name


def test_one_trace_runs_from_the_client_to_the_tools_service(otlp, tracer, stock_url, model, start):
    gateway = start({"tools": {"stock": {"openapi": f"{stock_url}/openapi.json"}}})
    model.respond, headers = obey, {}
    with tracer.start_as_current_span("client"):
        inject(headers)
        Chat(gateway.client()).say('get_stock {"isbn": "1", "token": "hunter2"}', extra_headers=headers)
    (service,) = otlp.spans("stock service")
    until(lambda: "client" in ancestors(service, otlp.spans()))
    line = ["GET", "execute_tool get_stock", "POST /v1/chat/completions", "client"]
    assert list(ancestors(service, otlp.spans())) == line
    assert {span.trace_id for name in line for span in otlp.spans(name)} == {service.trace_id}
    assert not any(b"hunter2" in body for body in otlp.bodies)


def test_an_mcp_server_is_told_the_calls_span(otlp, wiki_url, model, start):
    gateway = start({"tools": {"wiki": {"mcp": wiki_url}}}, ALLOW)
    model.respond = obey
    seen = json.loads(Chat(gateway.client()).say("whoami").content)
    (span,) = until(lambda: otlp.spans("execute_tool whoami"))
    assert seen["meta"]["traceparent"] == f"00-{span.trace_id}-{span.span_id}-01"
    assert seen["headers"]["traceparent"] == seen["meta"]["traceparent"]


def test_the_trace_reaches_a_service_when_the_gateway_exports_nothing(echo, model, start):
    gateway = start({"tools": {"stock": {"http": {"read": {"url": echo.url}}}}})
    model.respond = obey
    Chat(gateway.client()).say("read", extra_headers={"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"})
    assert echo.requests[0]["headers"]["traceparent"].startswith(f"00-{'a' * 32}-")


def test_with_fifty_users_at_once_each_request_carries_its_own_user_and_no_cookie(
    echo, wiki_url, model, start
):
    users = [f"user-{n}" for n in range(50)]
    terms = {"headers": {"X-User": "{{ user.id }}"}, "bind": {"author": "user.id"}}
    read = {"url": echo.url + "/{author}", "parameters": {"properties": {"author": {"type": "string"}}}}
    settings = {
        "auth": {"keys": [{"user": user, "roles": ["customer"], "key": key(user)} for user in users]},
        "tools": {
            "stock": {"http": {"read": read}} | terms,
            "wiki": {"mcp": wiki_url, "read_only": "*"} | terms,
        },
    }
    client, model.respond = start(settings).client(users[0]), obey

    def ask(user):
        own = client.with_options(api_key=key(user))
        http, mcp = (json.loads(Chat(own).say(name).content) for name in ("read", "whoami"))
        assert "cookie" not in http["headers"] | mcp["headers"]
        return {http["path"][1:], http["headers"]["x-user"], mcp["author"], mcp["headers"]["x-user"]}

    with ThreadPoolExecutor(len(users)) as pool:
        assert list(pool.map(ask, users)) == [{user} for user in users]


def test_a_bad_reply_ends_as_a_clear_outcome_within_the_limits(echo, model, start):
    gateway = start({"tools": {"stock": replies(echo.url)}}, ALLOW)
    model.respond, client = obey, gateway.client()
    expected = {
        ("read", "endless"): ("ok", "xxx"),
        ("read", "bomb"): ("ok", "xxx"),
        ("read", "binary"): ("ok", "image/png"),
        ("read", "malformed"): ("failed", "Error: the tool failed."),
        ("read", "deep"): ("failed", "Error: the tool failed."),
        ("read", "broken"): ("failed", "Error: the tool failed."),
        ("write", "broken"): ("unknown", "Error:"),
    }
    for (name, kind), (outcome, words) in expected.items():
        Chat(client).say(f'{name} {{"kind": "{kind}"}}')
        (result,) = results(model.requests[-1])
        assert (kind, gateway.heard[-1].outcome) == (kind, outcome)
        assert words in result
        assert len(result) < 129 * 1024
    assert len(echo.requests) == len(expected)


def test_a_hanging_service_times_a_read_out_and_leaves_a_write_unknown(echo, model, start):
    gateway = start({"tools": {"stock": replies(echo.url)}, "loop": {"tool_timeout": "200ms"}}, ALLOW)
    model.respond = obey
    for name in ("read", "write"):
        Chat(gateway.client()).say(name + ' {"kind": "hanging"}')
    assert [entry.outcome for entry in gateway.ledger()] == ["timeout", "unknown"]


def test_more_hanging_calls_than_a_usual_pool_holds_keep_no_other_user_waiting(echo, model, start):
    settings = {"tools": {"stock": replies(echo.url)}, "loop": {"tool_timeout": "5m", "parallel": True}}
    gateway = start(settings | {"limits": {"calls_per_round": 120}})
    model.script(say("Looking.", *[call("read", kind="hanging")] * 120))
    model.respond = obey
    with gateway.client().chat.completions.create(
        model="assistant", messages=[{"role": "user", "content": "Hello"}], stream=True
    ):
        until(lambda: len(echo.requests) == 120)
        assert Chat(gateway.client("grace")).say('read {"kind": "latin"}').content == "café"


def test_a_source_that_is_down_shows_in_readyz_and_its_tools_come_back(echo, start):
    with reserved_port() as port:
        crm = {"openapi": f"http://127.0.0.1:{port}/openapi.json", "prefix": "crm_"}
        http = start({"tools": {"stock": replies(echo.url), "crm": crm}}).http()
        assert "cannot be reached" in http.get("/readyz").text
        assert '"read"' in (offered := http.get("/v1/tools").text)
        assert "crm_" not in offered
        app = FastAPI()
        app.get("/hours", operation_id="hours")(lambda: "9 to 5")
        with serve(app, port):
            until(lambda: "crm_hours" in http.get("/v1/tools").text)
            assert "crm" not in http.get("/readyz").text


def test_a_command_serves_calls_and_ends_with_the_gateway(model, start, tmp_path):
    command = ["sh", "-c", 'echo $$ > pid; exec "$0"', require("mcp-server-everything")]
    source = {"mcp": command, "env": {"PATH": os.environ["PATH"]}, "read_only": "echo"}
    with start({"tools": {"everything": source}}) as gateway:
        model.respond, http = obey, gateway.http()
        until(lambda: "echo" in http.get("/v1/tools").text)
        assert Chat(gateway.client()).say('echo {"message": "hello"}').content == "Echo: hello"
    with pytest.raises(ProcessLookupError):
        os.getpgid(int((tmp_path / "pid").read_text()))


def test_an_http_write_waits_for_its_approval_and_sends_the_calls_key(echo, model, start):
    gateway = start({"tools": {"stock": replies(echo.url)}})
    model.respond, chat = obey, Chat(gateway.client())
    chat.say('write {"kind": "latin"}')
    assert echo.requests == []
    assert chat.say("yes").content == "café"
    assert [seen["headers"]["idempotency-key"] for seen in echo.requests] == [gateway.ledger()[0].id]


def test_a_held_write_outlasts_an_outage_of_its_service(model, start):
    with reserved_port() as port:
        with serve(Echo(), port):
            gateway = start({"tools": {"stock": replies(f"http://127.0.0.1:{port}")}})
            model.respond, chat, http = obey, Chat(gateway.client()), gateway.http()
            chat.say('write {"kind": "latin"}')
        Chat(gateway.client("grace")).say('read {"kind": "latin"}')
        until(lambda: "cannot be reached" in http.get("/readyz").text)
        assert http.get("/v1/tools").json()["data"] == []
        assert "no tool named" in Chat(gateway.client("grace")).say('read {"kind": "latin"}').content
        assert gateway.outcomes("read") == ["failed", "unknown_tool"]
        with serve(Echo(), port):
            assert chat.say("yes").content == "café"


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="Only Linux can cap another process.")
def test_a_process_with_capped_memory_and_time_keeps_the_limits_on_tools_and_backends(tmp_path, echo, model):
    settings = {"tools": {"stock": replies(echo.url)}, "limits": {"backend_silence": "3s"}}
    expected = {
        '{"kind": "endless"}': "xxx",
        '{"kind": "bomb"}': "xxx",
        json.dumps({"kind": "x" * 300_000}): "limits.arguments_size",
        '{"kind": ' + "[" * 100_000: "limits.arguments_depth",
    }
    with GatewayProcess(write_files(tmp_path, model.url, settings)) as process:
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (1 << 29, 1 << 29))
        resource.prlimit(process.pid, resource.RLIMIT_CPU, (30, 30))
        with openai.OpenAI(base_url=f"{process.ready().url}/v1", api_key=key("ada"), max_retries=0) as client:
            model.respond = obey
            for arguments, words in expected.items():
                assert words in Chat(client).say(f"read {arguments}").content
            model.script(hang())
            with pytest.raises(openai.InternalServerError, match="sent nothing for 3 s"):
                Chat(client).say("Hello")
