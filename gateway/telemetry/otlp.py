"""Sends one request to the collector, over HTTP or gRPC, and reads the answer as OTLP says to.

OpenTelemetry's own exporters take only the SDK's objects, and do not tell a refusal from an outage.
"""

import gzip
import ssl
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import urlsplit

import httpx2
from google.protobuf.message import DecodeError
from opentelemetry.instrumentation.utils import suppress_instrumentation
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from gateway.core.errors import ConfigError, Fault
from gateway.core.retry_after import retry_after
from gateway.telemetry.environment import Endpoint

_PROTOBUF = "application/x-protobuf"
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {"gzip": gzip.compress, "deflate": zlib.compress}
_PASSING_STATUSES = (429, 502, 503, 504)
_PASSING_CODES = ("CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS")
_SERVICES = {
    "TRACES": "trace.v1.TraceService",
    "METRICS": "metrics.v1.MetricsService",
    "LOGS": "logs.v1.LogsService",
}
_LONGEST_MESSAGE = 300


@dataclass(frozen=True)
class Taken:
    """Nothing may be sent again, not even the items that were rejected."""

    rejected: int = 0
    problem: str = ""


@dataclass(frozen=True)
class Refused:
    """The same request would be refused again."""

    problem: str


@dataclass(frozen=True)
class Unavailable:
    problem: str
    retry_after: float = 0.0


Answer = Taken | Refused | Unavailable


class Client(Protocol):
    def send(self, request: bytes) -> Answer: ...

    def close(self) -> None: ...


def client_for(endpoint: Endpoint) -> Client:
    return GrpcClient(endpoint) if endpoint.grpc else HttpClient(endpoint)


class HttpClient:
    def __init__(self, endpoint: Endpoint) -> None:
        headers = endpoint.headers | {"content-type": _PROTOBUF}
        self._compress = _COMPRESSORS.get(endpoint.compression)
        if self._compress:
            headers["content-encoding"] = endpoint.compression
        try:
            self._url = httpx2.URL(endpoint.url)
            self._http = httpx2.Client(
                headers=headers, timeout=endpoint.timeout, verify=_trust(endpoint), follow_redirects=True
            )
        except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
            # The error's text may quote a password.
            problem = f"the endpoint, a certificate or the proxy cannot be used ({type(error).__name__})"
            raise ConfigError([Fault("OTEL_EXPORTER_OTLP_*", 0, 0, problem)]) from None

    def send(self, request: bytes) -> Answer:
        content = self._compress(request) if self._compress else request
        try:
            with suppress_instrumentation():
                response = self._http.post(self._url, content=content)
        except httpx2.HTTPError as error:
            return Unavailable(f"{type(error).__name__}: {error}")
        if response.is_success:
            return _taken(response.content)
        problem = f"it answered {response.status_code}"
        if response.status_code in _PASSING_STATUSES:
            return Unavailable(problem, retry_after(response.headers) or 0.0)
        return Refused(problem)

    def close(self) -> None:
        self._http.close()


def _trust(endpoint: Endpoint) -> ssl.SSLContext:
    certificate = endpoint.certificate
    trust = ssl.create_default_context(cafile=certificate) if certificate else httpx2.create_ssl_context()
    if endpoint.client_certificate:
        trust.load_cert_chain(endpoint.client_certificate, endpoint.client_key)
    return trust


class GrpcClient:
    def __init__(self, endpoint: Endpoint) -> None:
        import grpc  # type: ignore[import-untyped]

        target = urlsplit(endpoint.url).netloc or endpoint.url
        compression = getattr(grpc.Compression, endpoint.compression.title(), grpc.Compression.NoCompression)
        options = [("grpc.max_reconnect_backoff_ms", 5000)]  # Else it waits two minutes after an outage.
        if endpoint.secure:
            files = endpoint.certificate, endpoint.client_key, endpoint.client_certificate
            credentials = grpc.ssl_channel_credentials(*(file and file.read_bytes() for file in files))
            self._channel = grpc.secure_channel(target, credentials, options, compression)
        else:
            self._channel = grpc.insecure_channel(target, options, compression)
        method = f"/opentelemetry.proto.collector.{_SERVICES[endpoint.signal]}/Export"
        self._export = self._channel.unary_unary(method)
        self._endpoint = endpoint

    def send(self, request: bytes) -> Answer:
        import grpc

        metadata = tuple(self._endpoint.headers.items())
        try:
            with suppress_instrumentation():
                return _taken(self._export(request, timeout=self._endpoint.timeout, metadata=metadata))
        except grpc.RpcError as error:
            code, delay = error.code().name, _retry_delay(error)
            problem = f"{code}: {(error.details() or '')[:_LONGEST_MESSAGE]}"
        if code in _PASSING_CODES or (code == "RESOURCE_EXHAUSTED" and delay is not None):
            return Unavailable(problem, delay or 0.0)
        return Refused(problem)

    def close(self) -> None:
        self._channel.close()


def _retry_delay(error: Any) -> float | None:
    from google.rpc import error_details_pb2, status_pb2  # type: ignore[import-untyped]

    details, info = dict(error.trailing_metadata() or ()), error_details_pb2.RetryInfo()
    with suppress(DecodeError):
        status = status_pb2.Status.FromString(details.get("grpc-status-details-bin", b""))
        if any(detail.Unpack(info) for detail in status.details):
            return float(info.retry_delay.ToMilliseconds() / 1000)
    return None


def _taken(response: bytes) -> Taken:
    """The responses for spans, metrics and log records all have the same shape."""
    try:
        partial = ExportTraceServiceResponse.FromString(response).partial_success
    except DecodeError:  # Some services answer `{}`.
        return Taken()
    rejected = max(partial.rejected_spans, 0)
    problem = partial.error_message[:_LONGEST_MESSAGE] or ("it rejected a part" if rejected else "")
    return Taken(rejected, problem)
