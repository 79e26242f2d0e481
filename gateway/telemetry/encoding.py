"""One span as OTLP protobuf.

Messages that are joined end to end merge, so an attribute that repeats is encoded once and then only copied.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from gateway.core.text import encodable
from gateway.core.trace import Trace

Attributes = Mapping[str, object]
"""Those that are None or empty are left out."""

SERVER = Span(kind=Span.SPAN_KIND_SERVER).SerializeToString()
CLIENT = Span(kind=Span.SPAN_KIND_CLIENT).SerializeToString()
INTERNAL = Span(kind=Span.SPAN_KIND_INTERNAL).SerializeToString()
FAILED = Span(status=Status(code=Status.STATUS_CODE_ERROR)).SerializeToString()

_INT64 = 2**63


def span(name: str, trace: Trace, started: float, ended: float, *parts: bytes) -> bytes:
    head = Span(
        name=name,
        trace_id=bytes.fromhex(trace.trace_id),
        span_id=bytes.fromhex(trace.span_id),
        parent_span_id=bytes.fromhex(trace.parent_id),
        trace_state=trace.state,
        start_time_unix_nano=int(started * 1e9),
        end_time_unix_nano=int(max(started, ended) * 1e9),
    )
    return b"".join((head.SerializeToString(), *parts))


def unique(attributes: Attributes) -> bytes:
    """For values that are long, or unlikely to come again."""
    return Span(attributes=key_values(attributes.items())).SerializeToString()


def repeated(attributes: Attributes) -> bytes:
    """For short, hashable values that come again and again."""
    return b"".join(map(_remembered, attributes, attributes.values()))


@lru_cache(maxsize=8192, typed=True)
def _remembered(key: str, value: object) -> bytes:
    return unique({key: value})


def key_values(items: Iterable[tuple[str, object]]) -> list[KeyValue]:
    return [KeyValue(key=key, value=_any(value)) for key, value in items if value not in (None, "", ())]


def _any(value: object) -> AnyValue:
    if isinstance(value, bool):
        return AnyValue(bool_value=value)
    if isinstance(value, int) and -_INT64 <= value < _INT64:
        return AnyValue(int_value=value)
    if isinstance(value, float):
        return AnyValue(double_value=value)
    if isinstance(value, tuple | list):
        return AnyValue(array_value=ArrayValue(values=map(_any, value)))
    return AnyValue(string_value=encodable(str(value)))
