"""Reports each API call in a log line, the metrics and a root span."""

import contextlib
import copy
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
from shardline_router.core.tenants import DEFAULT_TENANT, Tenant
from shardline_router.runtime.budget import Allowance
from shardline_router.telemetry.exporter import Exporter
from shardline_router.telemetry.metrics import Metrics
from shardline_router.telemetry.timeline import Timeline
from shardline_router.telemetry.usage import KeyUsage, Usage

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
    num_replayed_tokens: int  # of its `completion_tokens`: those that a resumed call brought
    finish: Finish | None

    @property
    def prompt_length(self) -> int: ...
    @property
    def completion_tokens(self) -> int: ...
    @property
    def accepted_tokens(self) -> int: ...


class PoolingRecord(Protocol):
    """What telemetry reads of a call that embeds, reranks or classifies."""

    @property
    def operation(self) -> str: ...  # "embeddings", "rerank" or "classify"
    @property
    def lengths(self) -> Sequence[int]: ...  # the tokens of each input
    @property
    def timeline(self) -> Timeline: ...


class Call:
    """One HTTP or gRPC call. An API makes it, and handles it inside `Telemetry.reporting`. The
    engine sets `generations` or `pooling` once it has started them."""

    def __init__(
        self, telemetry: "Telemetry", route: str, headers: Mapping[str, str], allowance: Allowance
    ) -> None:
        self.allowance, self._headers = allowance, headers
        self.tenant = DEFAULT_TENANT  # until its key has been checked
        self.key_usage: KeyUsage | None = None  # only if the server has named keys
        self._usage = telemetry.usage
        self.request_bytes = 0  # once the request has been read
        given = headers.get("x-request-id", "")
        self.id = given if _ID.fullmatch(given) else secrets.token_hex(12)
        self.route, self.started = route, time.monotonic()
        self.metrics, self.tracer = telemetry.metrics, telemetry.tracer
        self.generations: Sequence[GenerationRecord] = []
        self.pooling: PoolingRecord | None = None
        self.span: trace.Span = trace.INVALID_SPAN
        self.model_id = ""  # once a model has been picked
        self.is_uncounted = False  # while it has yet to be added to a model's count of calls

    def identify(self, tenant: Tenant) -> None:
        self.tenant, self.key_usage = tenant, self._usage.by_name.get(tenant.name)
        self.allowance.assign(tenant)

    def assign(self, model: "Telemetry") -> None:
        """From now on, the call is reported as one to this model."""
        self.metrics, self.model_id = model.metrics, model.model_id
        self.count()

    def count(self) -> None:
        self.metrics.requests.inc(self.is_uncounted)
        self.is_uncounted = False

    def start_span(self) -> None:
        if self.tracer:
            parent = TraceContextTextMapPropagator().extract(self._headers)
            self.span = self.tracer.start_span(self.route, parent, trace.SpanKind.SERVER)

    def first_token_seconds(self) -> float | None:
        times = [t for generation in self.generations if (t := generation.timeline.first_token)]
        return min(times) - self.started if times else None

    def generated_tokens(self) -> int:
        return sum(g.completion_tokens - g.num_replayed_tokens for g in self.generations)

    def tokens_used(self) -> dict[str, int]:
        """Leaves out the prompts that never left the queue."""
        if self.pooling:
            return {
                "prompt_tokens": sum(self.pooling.lengths) * bool(self.pooling.timeline.started)
            }
        started = [g for g in self.generations if g.timeline.started and not g.sibling]
        return {
            "prompt_tokens": sum(g.prompt_length for g in started),
            "cached_tokens": sum(min(g.timeline.cached_tokens, g.prompt_length) for g in started),
            "generated_tokens": self.generated_tokens(),
        }

    def durations(self) -> dict[str, float]:
        """The seconds of each phase of an answered call, by the part of TGI's metric name."""
        timelines = [generation.timeline for generation in self.generations]
        timelines += [self.pooling.timeline] if self.pooling else []
        queued = max(timeline.queued for timeline in timelines)
        started = min(timeline.started for timeline in timelines)
        inference = max(timeline.last_token for timeline in timelines) - started
        tokens = max((generation.completion_tokens for generation in self.generations), default=0)
        return {
            "": time.monotonic() - self.started,
            "validation_": queued - self.started,
            "queue_": max(0.0, started - queued),
            "inference_": inference,
            "mean_time_per_token_": inference / max(tokens, 1),
        }


class Telemetry:
    """Owns the router's metrics, and its tracer if traces are exported.

    The router has one, and each model a copy from `for_model`, in which only `model_id` and
    `metrics` differ.
    """

    def __init__(self, model_id: str, options: TraceOptions) -> None:
        """`model_id` names the only model, or is empty if there are several."""
        self.model_id, self.options, self.exporter = model_id, options, Exporter()
        self.metrics, self.usage = Metrics(), Usage()
        if model_id:
            self.exporter.models[model_id] = self.metrics
        else:
            self._start_labelling()
        self._provider = options.endpoint and tracing.provider(options.endpoint, options.service)
        self.tracer = self._provider.get_tracer("shardline") if self._provider else None

    def for_model(self, model_id: str) -> "Telemetry":
        model = copy.copy(self)
        model.model_id, model.metrics = model_id, self.exporter.models.get(model_id) or Metrics()
        return model

    def publish(self, model: "Telemetry") -> None:
        """Adds a model's series to /metrics."""
        self.exporter.models[model.model_id] = model.metrics
        if model.model_id != self.model_id:
            self._start_labelling()

    def unpublish(self, model: "Telemetry") -> None:
        del self.exporter.models[model.model_id]
        self._start_labelling()

    def _start_labelling(self) -> None:
        self.exporter.labelled, self.model_id, self.metrics = True, "", self.exporter.unrouted

    def label(self) -> str:
        """The model's name for log lines, or "" while it is the only one."""
        is_alone = not self.exporter.labelled and self.model_id in self.exporter.models
        return "" if is_alone else self.model_id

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
        call.is_uncounted = generates
        if usage := call.key_usage if generates else None:
            usage.open_calls += 1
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
            call.count()
            if generates and failure:
                call.metrics.failures.labels(failure).inc()
            elif call.generations or call.pooling:
                self._count(call)
            if usage:
                usage.add(outcome, call.tokens_used(), call.first_token_seconds())
                usage.open_calls -= 1
            self._report(call, outcome, details)

    def _count(self, call: Call) -> None:
        metrics = call.metrics
        metrics.successes.inc()
        for part, seconds in call.durations().items():
            if call.generations or part != "mean_time_per_token_":
                metrics.durations[part].observe(seconds)
        for length in call.pooling.lengths if call.pooling else ():
            metrics.lengths["input_length"].observe(length)
        for generation in call.generations:
            metrics.lengths["input_length"].observe(generation.prompt_length)
            metrics.lengths["generated_tokens"].observe(generation.completion_tokens)
            metrics.lengths["max_new_tokens"].observe(generation.max_new_tokens)
            metrics.skipped.observe(generation.accepted_tokens)

    def _report(self, call: Call, outcome: str, details: dict[str, int | str]) -> None:
        fields: dict[str, Any] = {"request_id": call.id, "route": call.route, "outcome": outcome}
        if call.key_usage:
            fields["key"] = call.tenant.name
        if call.model_id and self.exporter.labelled:
            fields["model"] = call.model_id
        fields |= details | {"seconds": round(time.monotonic() - call.started, 4)}
        if generations := call.generations:
            fields["prompt_tokens"] = sum(g.prompt_length for g in generations if not g.sibling)
            fields["generated_tokens"] = call.generated_tokens()
            if (seconds := call.first_token_seconds()) is not None:
                fields["first_token_seconds"] = round(seconds, 4)
        if pooling := call.pooling:
            fields |= {"inputs": len(pooling.lengths), "prompt_tokens": sum(pooling.lengths)}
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
        if call.key_usage:
            attributes["shardline.key"] = call.tenant.name
        if call.pooling:
            return attributes | {
                "gen_ai.operation.name": call.pooling.operation,
                "gen_ai.request.model": call.model_id,
                "gen_ai.response.model": call.model_id,
                "gen_ai.usage.input_tokens": fields["prompt_tokens"],
            }
        if not call.generations:
            return attributes
        first = call.generations[0]
        request = first.request
        settings = ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty")
        return attributes | {
            "gen_ai.operation.name": "chat"
            if isinstance(request.input, Chat)
            else "text_completion",
            "gen_ai.request.model": "+".join(use.name for use in request.adapters) or call.model_id,
            "gen_ai.response.model": call.model_id,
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
