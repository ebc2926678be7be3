"""Reports each API call in a log line, the metrics and a root span."""

import contextlib
import logging
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shardline_proto import tracing
from shardline_router.core.errors import ErrorKind, RequestError
from shardline_router.core.reply import Finish
from shardline_router.core.request import Chat, Request
from shardline_router.runtime.budget import Allowance
from shardline_router.telemetry.metrics import Metrics
from shardline_router.telemetry.timeline import Timeline

_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
_TGI_FAILURES = {
    ErrorKind.OVERLOADED: "overloaded",
    ErrorKind.FAILED: "generation",
    ErrorKind.UNAVAILABLE: "incomplete",
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TraceOptions:
    endpoint: str | None = None
    service: str = "shardline"


class GenerationRecord(Protocol):
    """What telemetry reads of a `Generation`."""

    request: Request
    timeline: Timeline
    seed: int
    max_new_tokens: int
    sibling: bool
    finish: Finish | None

    @property
    def prompt_length(self) -> int: ...
    @property
    def completion_tokens(self) -> int: ...
    @property
    def accepted_tokens(self) -> int: ...


class Call:
    """One HTTP or gRPC call. An API makes it, and handles it inside `Telemetry.reporting`. The
    engine sets `generations` once it has started them."""

    def __init__(
        self, telemetry: "Telemetry", route: str, headers: Mapping[str, str], allowance: Allowance
    ) -> None:
        self.allowance, self._headers = allowance, headers
        self.request_bytes = 0  # once the request has been read
        given = headers.get("x-request-id", "")
        self.id = given if _ID.fullmatch(given) else secrets.token_hex(12)
        self.route, self.started = route, time.monotonic()
        self.metrics, self.tracer = telemetry.metrics, telemetry.tracer
        self.generations: Sequence[GenerationRecord] = []
        self.span: trace.Span = trace.INVALID_SPAN

    def start_span(self) -> None:
        if self.tracer:
            parent = TraceContextTextMapPropagator().extract(self._headers)
            self.span = self.tracer.start_span(self.route, parent, trace.SpanKind.SERVER)

    def durations(self) -> dict[str, float]:
        """The seconds of each phase of an answered call, by the part of TGI's metric name."""
        timelines = [generation.timeline for generation in self.generations]
        queued = max(timeline.queued for timeline in timelines)
        started = min(timeline.started for timeline in timelines)
        inference = max(timeline.last_token for timeline in timelines) - started
        tokens = max(generation.completion_tokens for generation in self.generations)
        return {
            "": time.monotonic() - self.started,
            "validation_": queued - self.started,
            "queue_": max(0.0, started - queued),
            "inference_": inference,
            "mean_time_per_token_": inference / max(tokens, 1),
        }


class Telemetry:
    """Owns the router's metrics, and its tracer if traces are exported."""

    def __init__(self, model_id: str, options: TraceOptions) -> None:
        self.metrics, self.options, self._model_id = Metrics(), options, model_id
        self._provider = options.endpoint and tracing.provider(options.endpoint, options.service)
        self.tracer = self._provider.get_tracer("shardline") if self._provider else None

    def close(self) -> None:
        if self._provider:
            self._provider.shutdown()

    @contextlib.contextmanager
    def reporting(
        self, call: Call, generates: bool, status_of: Callable[[RequestError], int | str]
    ) -> Iterator[None]:
        """Logs, counts and traces a call. `status_of` gives the API's status for an error."""
        outcome, failure = "cancelled", "dropped"
        details: dict[str, int | str] = {}
        call.start_span()
        self.metrics.requests.inc(generates)
        try:
            yield
            outcome, failure = "ok", ""
        except RequestError as error:
            # The message is left out, as it may quote the request.
            outcome, details["status"] = error.kind.name.lower(), status_of(error)
            if error.field and _ID.fullmatch(error.field):
                details["field"] = error.field
            failure = (
                "template"
                if error.is_template_error
                else _TGI_FAILURES.get(error.kind, "validation")
            )
            raise
        finally:
            if generates and failure:
                self.metrics.failures.labels(failure).inc()
            elif call.generations:
                self._count(call)
            self._report(call, outcome, details)

    def _count(self, call: Call) -> None:
        metrics = self.metrics
        metrics.successes.inc()
        for part, seconds in call.durations().items():
            metrics.durations[part].observe(seconds)
        for generation in call.generations:
            metrics.lengths["input_length"].observe(generation.prompt_length)
            metrics.lengths["generated_tokens"].observe(generation.completion_tokens)
            metrics.lengths["max_new_tokens"].observe(generation.max_new_tokens)
            metrics.skipped.observe(generation.accepted_tokens)

    def _report(self, call: Call, outcome: str, details: dict[str, int | str]) -> None:
        fields: dict[str, Any] = {"request_id": call.id, "route": call.route, "outcome": outcome}
        fields |= details | {"seconds": round(time.monotonic() - call.started, 4)}
        if generations := call.generations:
            fields["prompt_tokens"] = sum(g.prompt_length for g in generations if not g.sibling)
            fields["generated_tokens"] = sum(g.completion_tokens for g in generations)
            if first := min((t for g in generations if (t := g.timeline.first_token)), default=0):
                fields["first_token_seconds"] = round(first - call.started, 4)
        if call.span.is_recording():
            fields["trace_id"] = trace.format_trace_id(call.span.get_span_context().trace_id)
            call.span.set_attributes(self._attributes(call, fields))
            if outcome != "ok":
                call.span.set_attribute("error.type", outcome)
            if outcome in ("failed", "unavailable"):
                call.span.set_status(trace.StatusCode.ERROR)
            call.span.end()
        log.info("request", extra={"fields": fields})

    def _attributes(self, call: Call, fields: dict[str, Any]) -> dict[str, Any]:
        """The span's attributes, by OpenTelemetry's conventions for generative AI."""
        attributes = {"gen_ai.provider.name": "shardline", "gen_ai.response.id": call.id}
        if not call.generations:
            return attributes
        first = call.generations[0]
        request = first.request
        settings = ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty")
        return attributes | {
            "gen_ai.operation.name": "chat"
            if isinstance(request.input, Chat)
            else "text_completion",
            "gen_ai.request.model": "+".join(use.name for use in request.adapters)
            or self._model_id,
            "gen_ai.response.model": self._model_id,
            "gen_ai.request.max_tokens": first.max_new_tokens,
            "gen_ai.request.seed": first.seed - (first.seed >> 63 << 64),  # as a signed int64
            "gen_ai.request.choice.count": len(call.generations),
            **{f"gen_ai.request.{name}": getattr(request, name) for name in settings},
            "gen_ai.response.finish_reasons": [
                g.finish.name.lower() if g.finish else "error" for g in call.generations
            ],
            "gen_ai.usage.input_tokens": fields["prompt_tokens"],
            "gen_ai.usage.output_tokens": fields["generated_tokens"],
        }
