"""Times one generation's queue, prefill and decode phases, for the metrics and its spans."""

import time
from typing import Protocol

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shardline_router.core.tenants import Tenant
from shardline_router.telemetry.metrics import Metrics


class CallContext(Protocol):
    """What a timeline needs of its `Call`."""

    metrics: Metrics
    tenant: Tenant
    tracer: trace.Tracer | None
    span: trace.Span
    started: float


class Timeline:
    """Call `scheduled` each time the sequence gets a slot, `token` for each generated token, and
    `end` once. The times are monotonic, and 0 until they are known."""

    def __init__(self, call: CallContext) -> None:
        self._call, self._metrics = call, call.metrics
        self.tenant = call.tenant
        self.queued = time.monotonic()
        self.started = self.first_token = self.last_token = 0.0
        self.cached_tokens = 0
        self.traced = call.span.is_recording()
        self._span: trace.Span = trace.INVALID_SPAN
        self._traceparent_when_scheduled = ""
        self._enter("queue")

    def scheduled(self, prompt_tokens: int, cached_tokens: int) -> None:
        if self.started:
            self._span.add_event("resumed")  # after a preemption or a recovery
        else:
            self.started, self.cached_tokens = time.monotonic(), cached_tokens
            self._metrics.prompt_tokens.inc(prompt_tokens)
            self._metrics.prefix_hits.inc(cached_tokens)
            self._enter("prefill")
            self._span.set_attribute("shardline.cached_tokens", cached_tokens)
        self._traceparent_when_scheduled = self._traceparent()

    def token(self, last: bool) -> None:
        now = time.monotonic()
        if self.first_token:
            self._metrics.between_tokens.observe(now - self.last_token)
        else:
            self.first_token = now
            self._metrics.first_token.observe(now - self._call.started)
            if not last:
                self._enter("decode")
        self.last_token = now

    def traceparents(self) -> tuple[str, str]:
        """The parents for a shard's prefill and decode spans, since it last got a slot."""
        return self._traceparent_when_scheduled, self._traceparent()

    def end(self) -> None:
        if self._span.is_recording():
            self._span.end()

    def _enter(self, phase: str) -> None:
        if self.traced and self._call.tracer:
            self.end()
            parent = trace.set_span_in_context(self._call.span)
            self._span = self._call.tracer.start_span(phase, parent)

    def _traceparent(self) -> str:
        carrier: dict[str, str] = {}
        if self.traced:
            TraceContextTextMapPropagator().inject(carrier, trace.set_span_in_context(self._span))
        return carrier.get("traceparent", "")
