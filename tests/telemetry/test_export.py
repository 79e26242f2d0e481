import asyncio
import json
import logging
import time

import pytest

from gateway.telemetry.export import BATCH, CAPACITY, ExportQueue
from gateway.telemetry.logs import JsonFormatter
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.names import SPANS_DROPPED
from gateway.telemetry.otlp import Taken, Unavailable
from tests.support.metrics import total
from tests.support.otlp import Receiver
from tests.support.waiting import until

BOTH = pytest.mark.parametrize("otlp", ["http/protobuf", "grpc"], indirect=True)


class Collector:
    name = "export"

    def __init__(self):
        self.up = True
        self.batches = []

    def send(self, batch):
        if not self.up:
            return Unavailable("down")
        self.batches.append(batch)
        return Taken()


def make():
    collector, metrics = Collector(), Metrics()
    queue = ExportQueue(collector, 1, metrics, SPANS_DROPPED)
    return queue, collector, lambda why: metrics.series(SPANS_DROPPED, (why,)).total


def test_tool_spans_are_the_last_to_be_dropped():
    queue, collector, dropped = make()
    calls = [bytes([n]) * (CAPACITY // 4) for n in range(5)]
    queue.put(calls[0], important=True)
    queue.put(b"earlier")
    for call in calls[1:]:
        queue.put(call, important=True)
    queue.put(b"later")
    queue.flush()

    assert collector.batches == [[call] for call in calls[1:]]
    assert dropped("queue_full") == 3


def test_batches_stay_small_enough_for_any_collector():
    queue, collector, _ = make()
    for _ in range(40):
        queue.put(b"x" * (BATCH // 16))
    queue.flush()

    assert [len(batch) for batch in collector.batches] == [16, 16, 8]


def test_an_outage_loses_nothing_that_fits():
    queue, collector, dropped = make()
    collector.up = False
    for n in range(100):
        queue.put(bytes([n]))
        queue.flush()
    collector.up = True
    queue.flush()

    assert b"".join(map(b"".join, collector.batches)) == bytes(range(100))
    assert dropped("export_failed") == 0


async def dropped(telemetry):
    body, _ = await telemetry.metrics("")
    return total(body.decode(), "gateway_spans_dropped_total", reason="export_failed")


async def one_then_another(otlp, running, records, **first_answer):
    """The tools whose spans arrived, and how many spans were counted as lost."""
    async with running() as telemetry:
        usual = {name: getattr(otlp, name) for name in first_answer}
        vars(otlp).update(first_answer)
        telemetry.call(records.call(records.trace(), tool="first"))
        await asyncio.to_thread(until, lambda: otlp.answered)
        vars(otlp).update(usual)
        telemetry.call(records.call(records.trace(), tool="second"))
        await asyncio.to_thread(until, lambda: otlp.spans("execute_tool second"))
    return [span.attributes["gen_ai.tool.name"] for span in otlp.spans()], await dropped(telemetry)


@BOTH
@pytest.mark.parametrize("status", [400, 401, 404, 500])
async def test_a_refused_batch_is_counted_and_never_sent_again(otlp, running, records, status):
    assert await one_then_another(otlp, running, records, status=status) == (["second"], 1)


@BOTH
@pytest.mark.parametrize("status", [429, 502, 503, 504])
async def test_a_batch_that_met_an_outage_is_sent_again(otlp, running, records, status):
    assert await one_then_another(otlp, running, records, status=status) == (["first", "second"], 0)


@BOTH
async def test_a_partial_success_is_counted_and_explained_and_not_sent_again(otlp, running, records, caplog):
    assert await one_then_another(otlp, running, records, rejected=1) == (["first", "second"], 1)
    assert "too old" in caplog.text


@BOTH
async def test_a_collector_that_asks_for_time_gets_it(otlp, running, records):
    otlp.status, otlp.retry_after = 429, 1
    async with running() as telemetry:
        began = time.monotonic()
        telemetry.call(records.call(records.trace()))
        await asyncio.to_thread(until, lambda: otlp.answered)
        otlp.status = 200
        await asyncio.to_thread(until, otlp.spans)

        assert time.monotonic() - began >= otlp.retry_after


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
async def test_a_collector_is_reached_with_certificates_on_both_sides(
    protocol, running, records, tmp_path, monkeypatch
):
    with Receiver(protocol, certificates=tmp_path) as otlp:
        for name, value in otlp.environment.items():
            monkeypatch.setenv(name, value)
        async with running() as telemetry:
            telemetry.call(records.call(records.trace(), tool="trusted"))
        monkeypatch.delenv("OTEL_EXPORTER_OTLP_CERTIFICATE")
        async with running() as telemetry:
            telemetry.call(records.call(records.trace(), tool="doubted"))

    assert [span.name for span in otlp.spans()] == ["execute_tool trusted"]


EVENT = {"kind": "ended", "arguments": {"result": 1}, "result": "R-7", "call": {"lookups": {"a": 2}}}


@BOTH
@pytest.mark.parametrize(
    ("options", "bodies"),
    [
        ({}, []),
        ({"ledger": True}, [{"kind": "ended", "arguments": {"result": 1}, "call": {}}]),
        ({"ledger": True, "results": True}, [EVENT]),
    ],
)
async def test_ledger_events_go_out_as_far_as_they_were_asked_for(otlp, running, records, options, bodies):
    trace = records.trace()
    async with running(**options) as telemetry:
        telemetry.ledger_event("ended", 12.5, EVENT, trace)

    assert [json.loads(log.body.string_value) for log in otlp.logs] == bodies
    for log in otlp.logs:
        assert (log.event_name, log.time_unix_nano) == ("gateway.ledger.ended", 12_500_000_000)
        assert (log.trace_id.hex(), log.span_id.hex()) == (trace.trace_id, trace.span_id)


async def test_a_seal_goes_to_the_log_and_the_collector_unasked(otlp, running, caplog):
    caplog.set_level(logging.INFO, "gateway")
    seal = {"number": 7, "hash": "ab12", "signature": "cd34"}
    async with running() as telemetry:
        telemetry.seal(seal)
        body, _ = await telemetry.metrics("")

    (log,), (line,) = otlp.logs, caplog.records
    assert (log.event_name, json.loads(log.body.string_value)) == ("gateway.ledger.seal", seal)
    assert seal.items() <= json.loads(JsonFormatter().format(line)).items()
    assert total(body.decode(), "gateway_ledger_seals_total") == 1


async def test_records_are_counted_and_exported_without_waiting_for_a_later_one(otlp, running, records):
    async with running() as telemetry:
        trace = records.trace()
        telemetry.round(records.round(trace))
        body, _ = await telemetry.metrics("")
        assert total(body.decode(), "gen_ai_client_operation_duration_seconds_count") == 1
        telemetry.request(records.request(trace))
        await asyncio.to_thread(until, lambda: len(otlp.spans()) == 2)
        telemetry.request(records.request(records.trace()))
    assert len(otlp.spans()) == 3


async def test_a_hanging_collector_holds_up_neither_recording_nor_closing(
    otlp, running, records, monkeypatch
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")
    otlp.answering.clear()
    async with running() as telemetry:
        trace = records.trace()
        telemetry.request(records.request(trace))
        await asyncio.to_thread(until, lambda: otlp.headers)
        for _ in range(200):
            telemetry.call(records.call(trace, arguments="x" * (CAPACITY // 64)))
        body, _ = await telemetry.metrics("")

    assert total(body.decode(), "gateway_tool_calls_total") == 200
    assert total(body.decode(), "gateway_spans_dropped_total", reason="queue_full") == 200 - 63
    assert not otlp.spans()
