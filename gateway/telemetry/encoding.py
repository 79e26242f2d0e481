"""Spans and log records as OTLP protobuf.

The SDK's pipeline takes longer over a request's two spans than the gateway takes over the request. A protobuf
message is its fields joined end to end, so here what spans share is encoded once, and then only copied.
The numbers are those of the fields in opentelemetry-proto, where they are stable.
"""

import struct
from collections.abc import Iterable
from functools import lru_cache

from gateway.core.trace import Trace
from gateway.telemetry.names import SCOPE
from gateway.telemetry.spans import TEMPLATES, Attributes, Event, Link, Span, Template, present

_VARINT, _FIXED64, _BYTES = 0, 1, 2
"""Protobuf's wire types."""
_SPAN_ATTRIBUTES = 9
_STATUS_ERROR = 2
_SEVERITY_INFO = 9
_INT64 = range(-(2**63), 2**63)


def export_request(resource: Attributes, items: Iterable[bytes]) -> bytes:
    """The requests for spans, metrics and log records all have this shape."""
    of_scope = _bytes(1, _text(1, SCOPE)) + b"".join([_header(2, len(item)) + item for item in items])
    return _bytes(1, _bytes(1, _attributes(1, resource)) + _bytes(2, of_scope))


def span(span: Span) -> bytes:
    trace = span.trace
    started, ended = int(span.started * 1e9), int(span.ended * 1e9)
    parts = [
        _HEAD.pack(
            _TRACE_ID,
            bytes.fromhex(trace.trace_id),
            _SPAN_ID,
            bytes.fromhex(trace.span_id),
            _STARTED,
            started,
            _ENDED,
            ended if ended > started else started,
        ),
        span.template.encoded or _encode_once(span.template),
    ]
    for key, value in span.attributes.items():
        if type(value) is int:
            parts.append(_count(key, value))
        elif value not in (None, "", ()):
            parts.append(_attribute(_SPAN_ATTRIBUTES, key, value))
    if trace.parent_id:
        parts += _PARENT_ID, bytes.fromhex(trace.parent_id)
    if trace.state:
        parts.append(_text(3, trace.state))
    if span.events or span.links:
        parts += *map(_event, span.events), *map(_link, span.links)
    if span.failed:
        parts.append(_bytes(15, _text(2, span.description) + _number(3, _STATUS_ERROR)))
    return b"".join(parts)


def log_record(name: str, at: float, now: float, body: str, trace: Trace | None) -> bytes:
    ids = (
        _bytes(9, bytes.fromhex(trace.trace_id)) + _bytes(10, bytes.fromhex(trace.span_id)) if trace else b""
    )
    times = _time(1, at) + _time(11, now)
    return times + _number(2, _SEVERITY_INFO) + _bytes(5, _value(body)) + ids + _text(12, name)


def _encode_once(template: Template) -> bytes:
    kind = template.kind.value + 1  # OTLP keeps 0 for "unspecified".
    attributes = _attributes(_SPAN_ATTRIBUTES, template.attributes)
    template.encoded = _text(5, template.name) + _number(6, kind) + attributes
    return template.encoded


@lru_cache(4 * TEMPLATES)
def _count(key: str, value: int) -> bytes:
    return _attribute(_SPAN_ATTRIBUTES, key, value)


def _event(event: Event) -> bytes:
    return _bytes(11, _time(1, event.at) + _text(2, event.name) + _attributes(3, event.attributes))


def _link(link: Link) -> bytes:
    ids = _bytes(1, bytes.fromhex(link.trace.trace_id)) + _bytes(2, bytes.fromhex(link.trace.span_id))
    return _bytes(13, ids + _attributes(4, link.attributes))


def _attributes(field: int, attributes: Attributes) -> bytes:
    return b"".join([_attribute(field, key, value) for key, value in present(attributes).items()])


def _attribute(field: int, key: str, value: object) -> bytes:
    if isinstance(value, str):
        text = value.encode(errors="replace")
        return _before_text(field, key, len(text)) + text
    return _bytes(field, _text(1, key) + _bytes(2, _value(value)))


@lru_cache(TEMPLATES)
def _before_text(field: int, key: str, size: int) -> bytes:
    """All of a text attribute but its text, which comes last."""
    of_value = _header(1, size)
    of_pair = _text(1, key) + _header(2, len(of_value) + size) + of_value
    return _header(field, len(of_pair) + size) + of_pair


def _value(value: object) -> bytes:
    if isinstance(value, bool):
        return _number(2, value)
    if isinstance(value, int) and int(value) in _INT64:
        return _number(3, value % 2**64)
    if isinstance(value, float):
        return _tag(4, _FIXED64) + struct.pack("<d", value)
    if isinstance(value, tuple | list):
        return _bytes(5, b"".join([_bytes(1, _value(item)) for item in value]))
    return _text(1, str(value))


def _text(field: int, text: str) -> bytes:
    return _bytes(field, text.encode(errors="replace"))


def _bytes(field: int, content: bytes) -> bytes:
    return _header(field, len(content)) + content


def _number(field: int, number: int) -> bytes:
    return _tag(field, _VARINT) + _varint(number)


def _time(field: int, seconds: float) -> bytes:
    return _tag(field, _FIXED64) + struct.pack("<Q", int(seconds * 1e9))


@lru_cache(TEMPLATES)
def _header(field: int, size: int) -> bytes:
    return _tag(field, _BYTES) + _varint(size)


def _tag(field: int, wire_type: int) -> bytes:
    return _varint(field << 3 | wire_type)


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


_TRACE_ID, _SPAN_ID, _PARENT_ID = _header(1, 16), _header(2, 8), _header(4, 8)
_STARTED, _ENDED = _tag(7, _FIXED64), _tag(8, _FIXED64)
_HEAD = struct.Struct("< 2s16s 2s8s sQ sQ")
"""The ids and the times of a span, each after its tag."""
