"""An application that has set OpenTelemetry up itself."""

import json
import subprocess
import sys

import httpx
import pytest
from opentelemetry import baggage, context
from opentelemetry import trace as api
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from gateway import Gateway, tool
from gateway.testing import call, serve
from tests.support.docs import blocks
from tests.support.programs import require
from tests.support.running import key, write_files

HELLO = {"model": "assistant", "messages": [{"role": "user", "content": "Hello"}]}
ADA = {"authorization": f"Bearer {key('ada')}"}


def ask_through(sampler, folder, model):
    """The response, the call's record, and the spans that the provider had exported at the gateway's stop."""
    provider, memory, heard = TracerProvider(sampler), InMemorySpanExporter(), []
    provider.add_span_processor(BatchSpanProcessor(memory, schedule_delay_millis=600_000))

    @tool(read_only=True)
    def stock() -> int:
        """With a span of its own."""
        with api.get_tracer("shop").start_as_current_span("query"):
            return 3

    gateway = Gateway.from_file(write_files(folder, model.url), tools=[stock], tracer_provider=provider)
    gateway.on_call(heard.append)
    model.script(call("stock"))
    with serve(gateway) as url:
        response = httpx.post(f"{url}/v1/chat/completions", json=HELLO, headers=ADA)
    spans = memory.get_finished_spans()
    ids = {provider.get_tracer("host").start_span("its own").get_span_context().span_id for _ in range(2)}
    provider.shutdown()
    assert len(ids) == 2
    return response, heard[0], spans


def test_a_given_provider_gets_every_span_under_the_ids_that_others_were_told(otlp, model, tmp_path):
    response, record, spans = ask_through(None, tmp_path, model)

    first, query, run, second, request = spans
    assert (query.name, run.name, request.name) == (
        "query",
        "execute_tool stock",
        "POST /v1/chat/completions",
    )
    assert {f"{span.context.trace_id:032x}" for span in spans} == {response.headers["x-trace-id"]}
    assert response.headers["x-request-id"] == f"req_{request.context.span_id:016x}"
    assert record.trace.span_id == f"{query.parent.span_id:016x}" == f"{run.context.span_id:016x}"
    assert {span.parent.span_id for span in (first, run, second)} == {request.context.span_id}
    assert f"-{first.context.span_id:016x}-" in model.headers[0]["traceparent"]
    assert not otlp.spans()
    assert otlp.metrics()


def test_its_sampler_decides_on_every_span_but_a_calls(model, tmp_path):
    *_, spans = ask_through(ALWAYS_OFF, tmp_path, model)

    assert [span.name for span in spans] == ["execute_tool stock"]


async def test_its_processors_run_in_the_context_of_each_request(running, records):
    provider, seen = TracerProvider(), []

    class Tenants(SpanProcessor):
        def on_start(self, span, parent_context=None):
            seen.append(baggage.get_baggage("tenant"))

    provider.add_span_processor(Tenants())
    async with running(provider) as telemetry:
        for tenant in "north", "south":
            token = context.attach(baggage.set_baggage("tenant", tenant))
            telemetry.request(records.request(records.trace()))
            context.detach(token)
    assert seen == ["north", "south"]


def test_a_provider_that_cannot_be_told_our_ids_is_refused(model, tmp_path):
    with pytest.raises(TypeError, match=r"opentelemetry\.sdk\.trace\.TracerProvider"):
        Gateway.from_file(write_files(tmp_path, model.url), tracer_provider=api.NoOpTracerProvider())


ASK = f"""
import httpx
from gateway.testing import serve
with serve(app) as url:
    httpx.post(url + "/v1/chat/completions", json={HELLO}, headers={ADA}).raise_for_status()
"""
PLAIN = "from gateway import Gateway\napp = Gateway.from_file('gateway.yaml')\n"
SET_AFTERWARDS = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(export.BatchSpanProcessor(export.ConsoleSpanExporter()))
"""


@pytest.mark.parametrize("way", ["given", "global", "instrumented"])
def test_each_way_to_set_a_provider_up_gets_one_tree_with_the_tools_own_part(way, model, tmp_path):
    tools, given = blocks("docs/telemetry.md", "python")
    (tmp_path / "tools.py").write_text(tools)
    write_files(tmp_path, model.url, {"tools": {"shop": {"python": "tools.py"}}})
    program = {"given": given, "global": PLAIN + SET_AFTERWARDS, "instrumented": PLAIN}[way]
    command = [sys.executable, "-c", program + ASK]
    if way == "instrumented":
        exporters = ["--traces_exporter", "console", "--metrics_exporter", "none", "--logs_exporter", "none"]
        command = [require("opentelemetry-instrument"), *exporters, *command]
    model.script(call("count_stock", isbn="0201633612"))

    printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=120)

    spans = {span["name"]: span for span in json.loads("[" + printed.replace("}\n{", "},{") + "]")}
    run = spans["execute_tool count_stock"]
    assert run["parent_id"] == spans["POST /v1/chat/completions"]["context"]["span_id"]
    assert run["context"]["span_id"] == spans["query"]["parent_id"]
    assert run["attributes"]["shop.branch"] == "north"
