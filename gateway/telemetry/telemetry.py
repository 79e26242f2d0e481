"""The one object that the rest of the gateway tells what happened."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachetools import FIFOCache
from msgspec import to_builtins
from msgspec.structs import replace
from opentelemetry import trace as api

from gateway.config.settings import Settings
from gateway.core.json import as_text
from gateway.core.masking import Mask
from gateway.core.records import CallRecord, RequestRecord, RoundRecord
from gateway.core.trace import Trace
from gateway.telemetry import encoding, environment, logs, names, spans
from gateway.telemetry.context import TraceStarter
from gateway.telemetry.metrics import DIRECTORY, Metrics, WorkerFiles, add_up
from gateway.telemetry.periodic import Periodic
from gateway.telemetry.tool_spans import CallSpan, record_global_spans, tools_provider

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

    from gateway.telemetry.export import ExportQueue

CLOSING = 3.0
"""Seconds that the last export may take."""

_TALLY_AFTER = 0.02
_MOST_UNRECORDED = 1024
_RESULTS = ("result", "lookups")


class Telemetry:
    """Turns each finished record into its span, metrics and log line. It never waits for the collector.

    What only an export needs is imported once a variable asks for one.
    """

    tracer_provider = staticmethod(tools_provider)
    """For the instrumentation of the tools' HTTP clients."""

    def __init__(self, settings: Settings, provider: api.TracerProvider | None = None) -> None:
        """Reads the `OTEL_*` variables, and raises `ConfigError` for one that cannot be used."""
        environment.check_what_libraries_read()
        self.settings = settings.telemetry
        self.mask = Mask()
        """For prompts and the tools' own spans. Set it to the policy's, so that its `redact` keys count."""
        self._provider = _of_the_sdk(provider) if provider else None
        if provider and not self._provider:
            raise TypeError("tracer_provider should be an opentelemetry.sdk.trace.TracerProvider.")
        self._starter = TraceStarter()
        self._metrics = Metrics()
        self._requests: deque[RequestRecord] = deque()
        self._rounds: deque[tuple[RoundRecord, spans.Attributes | None]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._jobs: list[Periodic] = []
        self._to_provider: Callable[[spans.Span], None] | None = None
        self._unrecorded: FIFOCache[str, CallSpan] = FIFOCache(_MOST_UNRECORDED)
        """What tools have added to the spans of calls whose records are still to come, by the span's id."""
        traces = environment.endpoint("TRACES")
        ledger = environment.endpoint("LOGS")
        self._spans = traces and self._queue(traces, "OTEL_BSP_SCHEDULE_DELAY", 5000, names.SPANS_DROPPED)
        self._logs = ledger and self._queue(ledger, "OTEL_BLRP_SCHEDULE_DELAY", 1000, names.LOGS_DROPPED)
        if metrics := environment.endpoint("METRICS"):
            self._export_metrics(metrics)
        self._exports_spans = bool(self._spans)
        self._workers: WorkerFiles | None = None
        if directory := os.environ.get(DIRECTORY):
            self._workers = WorkerFiles(Path(directory), self._metrics)
            self._jobs.append(Periodic("sharing of metrics", 1.0, self._workers.write))

    def _queue(
        self, endpoint: environment.Endpoint, variable: str, default: int, dropped: names.Metric
    ) -> "ExportQueue":
        from gateway.telemetry.export import Exporter, ExportQueue

        delay = environment.seconds(variable, default)
        queue = ExportQueue(Exporter(endpoint), delay, self._metrics, dropped)
        self._jobs.append(queue.job)
        return queue

    def _export_metrics(self, endpoint: environment.Endpoint) -> None:
        from gateway.telemetry.export import Exporter, MetricExport

        interval = environment.seconds("OTEL_METRIC_EXPORT_INTERVAL", 60000)
        self._jobs.append(MetricExport(Exporter(endpoint), interval, self._metrics).job)

    async def start(self) -> None:
        """By now the application, or a tools' file, has set the global provider if it is going to."""
        if provider := self._provider or _of_the_sdk(api.get_tracer_provider()):
            from gateway.telemetry.provider import ProviderExport

            self._starter, self._to_provider = TraceStarter(provider), ProviderExport(provider)
            self._exports_spans = True
            self._jobs.append(Periodic("flush of the tracer provider", None, provider.force_flush))
        elif isinstance(api.get_tracer_provider(), api.ProxyTracerProvider):
            environment.check_exporters()
        if self._exports_spans:
            record_global_spans()
        for job in self._jobs:
            job.start()

    async def close(self) -> None:
        """Sends what is left, for up to `CLOSING` seconds."""
        self._tally()
        await asyncio.to_thread(self._finish)

    def _finish(self) -> None:
        deadline = time.monotonic() + CLOSING
        for job in self._jobs:
            job.finish()
        for job in filter(Periodic.is_alive, self._jobs):
            job.join(deadline - time.monotonic())
        logs.flush_logs()

    def begin(self, scope: Mapping[str, Any], route: str) -> RequestRecord:
        """The record of the request in an ASGI scope, placed in its caller's trace."""
        return RequestRecord(
            trace=self._starter.begin(scope["headers"]),
            method=scope["method"],
            route=route,
            path=scope["path"],
            scheme=scope.get("scheme", "http"),
            started=time.time(),
        )

    def request(self, record: RequestRecord) -> None:
        logs.log_request(record)
        self._requests.append(record)
        self._tally_soon()

    def round(self, record: RoundRecord) -> None:
        logs.log_round(record)
        wanted = self.settings.prompts and self._exports_spans and record.trace.sampled
        messages = spans.message_attributes(record, self.mask) if wanted else None
        self._rounds.append((replace(record, prompt=None, completion=None), messages))  # They may be large.
        self._tally_soon()

    def _tally_soon(self) -> None:
        if self._to_provider:  # Its processors may read the context of the request.
            self._tally()
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_TALLY_AFTER, self._tally)

    def _tally(self) -> None:
        """Counts the waiting records and makes their spans. A batch is cheaper, and delays no reply."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        while self._rounds:
            round, messages = self._rounds.popleft()
            self._metrics.count_round(round)
            if self._exports_spans and round.trace.sampled:
                self._export(spans.round_span(round, messages))
        while self._requests:
            request = self._requests.popleft()
            self._metrics.count_request(request)
            if self._exports_spans and request.trace.sampled:
                self._export(spans.request_span(request))

    def call(self, record: CallRecord) -> None:
        """Its span is kept whether or not the trace is sampled."""
        self._metrics.count_call(record)
        logs.log_call(record)
        if self._exports_spans:
            span = spans.call_span(record, result=self.settings.results)
            if record.trace.span_id in self._unrecorded:
                self._unrecorded.pop(record.trace.span_id).add_to(span)
            self._export(span, important=True)

    def tool_span(self, trace: Trace, secrets: Callable[[], set[str]]) -> CallSpan:
        """A context manager that makes a call the current span. What the tool adds will lose `secrets`."""
        return CallSpan(trace, self.mask, secrets, self._export if self._exports_spans else None, self._keep)

    def _keep(self, span: CallSpan) -> None:
        self._unrecorded[span.trace.span_id] = span

    def _export(self, span: spans.Span, *, important: bool = False) -> None:
        if self._to_provider:
            self._to_provider(span)
        elif self._spans:
            self._spans.put(encoding.span(span), important=important)

    def ledger_event(self, kind: str, at: float, event: object, trace: Trace | None = None) -> None:
        """Sends a masked event, which is a struct or a dict, if the operator has asked for them."""
        if self._logs and self.settings.ledger:
            fields = to_builtins(event)
            body = as_text(fields if self.settings.results else _without_results(fields))
            self._logs.put(encoding.log_record(f"{names.LEDGER}.{kind}", at, time.time(), body, trace))

    def seal(self, seal: object) -> None:
        """Makes the copies of a seal, which is a struct or a dict, that live outside the store."""
        fields, now = to_builtins(seal), time.time()
        self._metrics.add(names.SEALS, (), 1)
        logs.log_seal(fields)
        if self._logs:
            record = encoding.log_record(f"{names.LEDGER}.seal", now, now, as_text(fields), None)
            self._logs.put(record, important=True)

    def count(self, event: names.Event) -> None:
        self._metrics.add(names.EVENTS[event], (), 1)

    def files_refused(self, refused: bool) -> None:
        """Whether the files on disk have faults, or the policy does not fit the tools of its sources."""
        self._metrics.set(names.REFUSED, float(refused))

    def approvals(self, pending: int, oldest_age: float) -> None:
        """Both are for the whole store, so workers report the same values and are not added up."""
        self._metrics.set(names.PENDING, pending)
        self._metrics.set(names.OLDEST, oldest_age)

    async def metrics(self, accept: str) -> tuple[bytes, str]:
        """The body of `/metrics` and its content type."""
        self._tally()
        return await asyncio.to_thread(self._render, accept)

    def _render(self, accept: str) -> tuple[bytes, str]:
        from gateway.telemetry.metric_formats import for_prometheus

        snapshots = self._workers.read() if self._workers else [self._metrics.snapshot()]
        return for_prometheus(add_up(snapshots), accept)


def _of_the_sdk(provider: api.TracerProvider) -> "TracerProvider | None":
    """No other kind of provider can be told the ids that our spans already have."""
    if isinstance(provider, api.ProxyTracerProvider):
        return None
    from opentelemetry.sdk.trace import TracerProvider

    return provider if isinstance(provider, TracerProvider) else None


def _without_results(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_results(value) if isinstance(value, dict) and key != "arguments" else value
        for key, value in fields.items()
        if key not in _RESULTS
    }
