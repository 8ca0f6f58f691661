"""OpenTelemetry's spans as the store's."""

import base64
from typing import Any

from rlfuse.agents._records import CHAT_SPAN, REWARD_SPAN, Span

PROCESS_HEADER = "X-Rlfuse-Process"

_NANOSECONDS = 1e9
_STATUS_ERROR = 2  # in the SDK and on the wire


def span_from_sdk(span: Any, rollout_id: str, attempt_id: str) -> Span:
    """`span` is a `ReadableSpan`."""
    if span.end_time is None:
        raise ValueError(f"the span {span.name!r} hasn't ended")
    failed = span.status.status_code.value == _STATUS_ERROR
    return Span(
        rollout_id=rollout_id,
        attempt_id=attempt_id,
        name=_checked(span.name),
        attributes={name: _plain(value) for name, value in span.attributes.items()},
        start_time=span.start_time / _NANOSECONDS,
        end_time=span.end_time / _NANOSECONDS,
        trace_id=f"{span.context.trace_id:032x}",
        span_id=f"{span.context.span_id:016x}",
        parent_id=f"{span.parent.span_id:016x}" if span.parent else None,
        error=(span.status.description or "error") if failed else None,
        events=tuple(
            _event(e.name, e.timestamp, {k: _plain(v) for k, v in (e.attributes or {}).items()})
            for e in span.events
        ),
    )


def spans_from_otlp(body: bytes, rollout_id: str, attempt_id: str) -> list[Span]:
    """`body` is an export request in protobuf. Anything else raises `ValueError`."""
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    try:
        request = ExportTraceServiceRequest.FromString(body)
    except DecodeError as error:
        raise ValueError(f"the body isn't an OTLP export request in protobuf: {error}") from None
    return [
        Span(
            rollout_id=rollout_id,
            attempt_id=attempt_id,
            name=_checked(span.name),
            attributes=_table(span.attributes),
            start_time=span.start_time_unix_nano / _NANOSECONDS,
            end_time=span.end_time_unix_nano / _NANOSECONDS,
            trace_id=span.trace_id.hex(),
            span_id=span.span_id.hex(),
            parent_id=span.parent_span_id.hex() or None,
            error=(span.status.message or "error") if span.status.code == _STATUS_ERROR else None,
            events=tuple(
                _event(e.name, e.time_unix_nano, _table(e.attributes)) for e in span.events
            ),
        )
        for resource in request.resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


def _checked(name: str) -> str:
    if name in (CHAT_SPAN, REWARD_SPAN):  # adapters rely on these spans' attributes
        raise ValueError(f"the span name {name} is rlfuse's own")
    return name


def _event(name: str, nanoseconds: int, attributes: dict[str, Any]) -> dict[str, Any]:
    return {"name": name, "time": nanoseconds / _NANOSECONDS, "attributes": attributes}


def _table(pairs: Any) -> dict[str, Any]:
    return {pair.key: _value(pair.value) for pair in pairs}


def _value(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_value(item) for item in value.array_value.values]
    if kind == "kvlist_value":
        return _table(value.kvlist_value.values)
    return kind and _plain(getattr(value, kind))


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value
