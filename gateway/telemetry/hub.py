"""The one object that the rest of the gateway tells what happened."""

import asyncio
import os
import time
from collections.abc import Callable
from pathlib import Path

from opentelemetry.trace import TracerProvider

from gateway.config.settings import Settings
from gateway.core.masking import Mask
from gateway.core.records import CallRecord, RequestRecord, RoundRecord
from gateway.telemetry import context, encoding, environment, logs, metrics, names, spans
from gateway.telemetry.messages import message_attributes
from gateway.telemetry.outbox import Outbox
from gateway.telemetry.periodic import Periodic
from gateway.telemetry.tally import Tally, add_up
from gateway.telemetry.workers import DIRECTORY, Noticeboard

CLOSING = 3.0
"""Seconds that the last export may take."""


class Telemetry:
    """Turns each finished record into its span, metrics and log line. It never waits for the collector."""

    def __init__(self, settings: Settings) -> None:
        """Reads the `OTEL_*` variables, and raises `ConfigError` for one that cannot be used."""
        environment.check_what_libraries_read()
        self.settings = settings.telemetry
        self.mask = Mask()
        """For exported prompts. Set it to the policy's, so that its `redact` keys count."""
        self.begin = context.Tracer().begin
        self._tally = Tally()
        self._outbox: Outbox | None = None
        self._board: Noticeboard | None = None
        self._provider: TracerProvider | None = None
        self._jobs: list[Periodic] = []
        self._shutdowns: list[Callable[[], None]] = []
        for metric in names.EVENTS.values():
            self._tally.series(metric, ())
        if protocol := environment.protocol("TRACES"):
            self._export_spans(protocol)
        if protocol := environment.protocol("METRICS"):
            self._export_metrics(protocol)
        if directory := os.environ.get(DIRECTORY):
            self._board = Noticeboard(Path(directory), self._tally)
            self._jobs.append(Periodic("sharing of metrics", 1.0, self._board.post))

    def _export_spans(self, protocol: str) -> None:
        from gateway.telemetry.span_export import SpanExport

        delay = environment.seconds("OTEL_BSP_SCHEDULE_DELAY", 5000)
        export = SpanExport(protocol)
        self._outbox = Outbox(export.send, delay, self._tally)
        self._jobs.append(self._outbox.job)
        self._shutdowns.append(export.shutdown)

    def _export_metrics(self, protocol: str) -> None:
        from gateway.telemetry.metric_export import MetricExport

        interval = environment.seconds("OTEL_METRIC_EXPORT_INTERVAL", 60000)
        export = MetricExport(protocol, self._tally)
        self._jobs.append(Periodic("metric export", interval, export.send))
        self._shutdowns.append(export.shutdown)

    async def start(self) -> None:
        for job in self._jobs:
            job.start()

    async def close(self) -> None:
        """Sends what is left, for up to `CLOSING` seconds."""
        await asyncio.to_thread(self._finish)

    def _finish(self) -> None:
        deadline = time.monotonic() + CLOSING
        for job in self._jobs:
            job.finish()
        for job in filter(Periodic.is_alive, self._jobs):
            job.join(deadline - time.monotonic())
        while self._shutdowns:
            self._shutdowns.pop()()
        logs.flush_logs()

    def request(self, record: RequestRecord) -> None:
        metrics.count_request(self._tally, record)
        logs.log_request(record)
        if self._outbox and record.trace.sampled:
            self._outbox.put(spans.request_span(record))

    def round(self, record: RoundRecord) -> None:
        metrics.count_round(self._tally, record)
        logs.log_round(record)
        if self._outbox and record.trace.sampled:
            span = spans.round_span(record)
            if self.settings.prompts:
                span += encoding.unique(message_attributes(record, self.mask))
            self._outbox.put(span)

    def call(self, record: CallRecord) -> None:
        """Its span is kept whether or not the trace is sampled."""
        metrics.count_call(self._tally, record)
        logs.log_call(record)
        if self._outbox:
            self._outbox.put(spans.call_span(record, result=self.settings.results), call=True)

    def count(self, event: names.Event) -> None:
        self._tally.add(names.EVENTS[event], (), 1)

    def approvals(self, pending: int, oldest_age: float) -> None:
        """Both are for the whole store, so workers report the same values and are not added up."""
        self._tally.set(names.PENDING, pending)
        self._tally.set(names.OLDEST, oldest_age)

    def tracer_provider(self) -> TracerProvider:
        """For the instrumentation of HTTP clients."""
        from gateway.telemetry.http_spans import make_provider

        self._provider = self._provider or make_provider(self._outbox)
        return self._provider

    async def metrics(self, accept: str) -> tuple[bytes, str]:
        """The body of `/metrics` and its content type."""
        return await asyncio.to_thread(self._render, accept)

    def _render(self, accept: str) -> tuple[bytes, str]:
        from gateway.telemetry.prometheus import render

        return render(add_up(self._board.read() if self._board else [self._tally.snapshot()]), accept)
