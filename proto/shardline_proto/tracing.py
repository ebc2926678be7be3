"""Exports the spans of router and shards. The SDK is imported only if tracing is on."""

from typing import TYPE_CHECKING
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

_EXPORT_SECONDS = 3  # also the longest that a dead collector delays stopping


def provider(url: str, service: str) -> "TracerProvider":
    """Returns a provider that sends OTLP over gRPC, or over HTTP if the URL has a path."""
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

    exporter: SpanExporter
    if urlsplit(url).path.strip("/"):
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        exporter = over_http.OTLPSpanExporter(url, timeout=_EXPORT_SECONDS)
    else:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        exporter = over_grpc.OTLPSpanExporter(url, timeout=_EXPORT_SECONDS)
    tracers = TracerProvider(
        resource=Resource.create({"service.name": service}), shutdown_on_exit=False
    )
    tracers.add_span_processor(BatchSpanProcessor(exporter, 16384, schedule_delay_millis=1000))
    return tracers
