"""A real OTLP receiver on loopback, over HTTP or gRPC.

with Receiver() as otlp:
    for name, value in otlp.environment.items():
        monkeypatch.setenv(name, value)
    ...  # start a gateway and use it
    (span,) = until(lambda: otlp.spans("execute_tool get_order_status"))
"""

import gzip
import ssl
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from google.rpc import status_pb2
from google.rpc.error_details_pb2 import RetryInfo
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.trace.v1 import trace_pb2

from tests.support.programs import self_signed

GRPC_METHODS = {
    "/opentelemetry.proto.collector.trace.v1.TraceService/Export": "/v1/traces",
    "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export": "/v1/metrics",
    "/opentelemetry.proto.collector.logs.v1.LogsService/Export": "/v1/logs",
}
GRPC_CODES = {200: "OK", 400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 404: "UNIMPLEMENTED"}
GRPC_CODES |= {429: "RESOURCE_EXHAUSTED", 500: "INTERNAL"} | dict.fromkeys((502, 503, 504), "UNAVAILABLE")
DECOMPRESSORS = {None: bytes, "gzip": gzip.decompress, "deflate": zlib.decompress}


@dataclass
class Span:
    name: str
    trace_id: str
    span_id: str
    parent_id: str
    attributes: dict
    error: bool
    kind: str
    started: float
    ended: float
    resource: dict
    events: dict


def plain(key_values):
    """OTLP attributes as a dict."""
    return {item.key: _value(item.value) for item in key_values}


def _value(value):
    if value.HasField("array_value"):
        return [_value(item) for item in value.array_value.values]
    return getattr(value, value.WhichOneof("value"))


def _span(span, resource):
    return Span(
        name=span.name,
        trace_id=span.trace_id.hex(),
        span_id=span.span_id.hex(),
        parent_id=span.parent_span_id.hex(),
        attributes=plain(span.attributes),
        error=span.status.code == trace_pb2.Status.STATUS_CODE_ERROR,
        kind=trace_pb2.Span.SpanKind.Name(span.kind).removeprefix("SPAN_KIND_").lower(),
        started=span.start_time_unix_nano / 1e9,
        ended=span.end_time_unix_nano / 1e9,
        resource=plain(resource.attributes),
        events={event.name: plain(event.attributes) for event in span.events},
    )


class Receiver:
    """Clear `answering` to make it hang. Set `status` to make it refuse, or `rejected` for a partial success.

    With a folder for `certificates` it speaks TLS, and wants a certificate from its clients.
    """

    def __init__(self, protocol="http/protobuf", certificates=None):
        self.protocol = protocol
        self.status = 200
        self.retry_after = 0
        self.rejected = 0
        self.answered = 0
        self.logs = []
        self._tls = certificates and self_signed(certificates)
        self.answering = threading.Event()
        self.answering.set()
        self.headers = []
        """Of every request, the refused and the hanging ones too."""
        self.bodies = []
        """Of every accepted request, to search for what must not be in any."""
        self._spans = []
        self._metrics = {}
        self._stack = ExitStack()

    @property
    def environment(self):
        """The variables that make a gateway export to this receiver, quickly."""
        files = {}
        if self._tls:
            certificate, key = map(str, self._tls)
            files = {"CERTIFICATE": certificate, "CLIENT_CERTIFICATE": certificate, "CLIENT_KEY": key}
        return {f"OTEL_EXPORTER_OTLP_{name}": file for name, file in files.items()} | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": self.protocol,
            "OTEL_BSP_SCHEDULE_DELAY": "20",
            "OTEL_BLRP_SCHEDULE_DELAY": "20",
        }

    def spans(self, name=None):
        return [span for span in self._spans if name in (None, span.name)]

    def metrics(self):
        """The latest of each metric, as protobuf, by name."""
        return dict(self._metrics)

    def __enter__(self):
        port = self._serve_grpc() if self.protocol == "grpc" else self._serve_http()
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{port}"
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._stack.close()

    def _receive(self, path, headers, body):
        """The status, and the body of the response."""
        self.headers.append({name.lower(): value for name, value in headers})
        self.answering.wait()
        status, response = self.status, ExportTraceServiceResponse()
        if status == 200:
            self._keep(path, body)
        if self.rejected:
            response.partial_success.rejected_spans = self.rejected
            response.partial_success.error_message = "too old"
        self.answered += 1
        return status, response.SerializeToString()

    def _keep(self, path, body):
        self.bodies.append(body)
        if path == "/v1/traces":
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                self._spans += [_span(s, group.resource) for scope in group.scope_spans for s in scope.spans]
        elif path == "/v1/logs":
            for group in ExportLogsServiceRequest.FromString(body).resource_logs:
                self.logs += [log for scope in group.scope_logs for log in scope.log_records]
        else:
            assert path == "/v1/metrics"
            for group in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                self._metrics |= {m.name: m for scope in group.scope_metrics for m in scope.metrics}

    def _serve_http(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.headers["content-type"] == "application/x-protobuf"
                decompress = DECOMPRESSORS[self.headers["content-encoding"]]
                body = decompress(self.rfile.read(int(self.headers["content-length"])))
                status, response = receiver._receive(self.path, self.headers.items(), body)
                self.send_response(status)
                self.send_header("content-length", str(len(response)))
                if receiver.retry_after:
                    self.send_header("retry-after", str(receiver.retry_after))
                self.end_headers()
                self.wfile.write(response)

            def log_message(self, *_):
                pass

        server = self._stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if self._tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self._tls[0])
            context.load_cert_chain(*self._tls)
            context.verify_mode = ssl.CERT_REQUIRED
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        self._stack.callback(server.shutdown)
        return server.server_port

    def _serve_grpc(self):
        import grpc

        receiver = self

        class Handler(grpc.GenericRpcHandler):
            def service(self, call):
                def export(body, context):
                    path = GRPC_METHODS[call.method]
                    status, response = receiver._receive(path, call.invocation_metadata, body)
                    if status == 429:
                        details = status_pb2.Status()
                        details.details.add().Pack(RetryInfo(retry_delay={"seconds": receiver.retry_after}))
                        context.set_trailing_metadata(
                            [("grpc-status-details-bin", details.SerializeToString())]
                        )
                    context.set_code(grpc.StatusCode[GRPC_CODES[status]])
                    return response

                return grpc.unary_unary_rpc_method_handler(export)

        server = grpc.server(self._stack.enter_context(ThreadPoolExecutor(2)), [Handler()])
        if self._tls:
            certificate, key = (file.read_bytes() for file in self._tls)
            credentials = grpc.ssl_server_credentials([(key, certificate)], certificate, True)
            port = server.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self._stack.callback(lambda: server.stop(None).wait())
        return port
