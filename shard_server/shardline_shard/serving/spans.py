"""This shard's part in the traces of requests."""

import threading
from dataclasses import dataclass, field

from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shardline_proto import shard_pb2 as pb
from shardline_proto import tracing


@dataclass(slots=True)
class _Work:
    start: int = 0  # in nanoseconds, as the next two
    end: int = 0
    busy: int = 0
    steps: int = 0
    tokens: int = 0


@dataclass(slots=True)
class _Stay:
    known: int  # the tokens that it came with
    prefill: _Work = field(default_factory=_Work)
    decode: _Work = field(default_factory=_Work)


class Spans:
    """Adds steps up, so that a sequence costs two spans however long it runs."""

    def __init__(self, plan: pb.Allocate, rank: int) -> None:
        self._provider = tracing.provider(plan.otlp_endpoint, plan.otlp_service)
        self._tracer, self._rank = self._provider.get_tracer("shardline"), rank
        self._stays: dict[int, _Stay] = {}

    def count(self, step: pb.Step, start: int, end: int) -> None:
        for new_sequence in step.new_sequences:
            self._stays.pop(new_sequence.slot, None)
            if new_sequence.traced:
                self._stays[new_sequence.slot] = _Stay(len(new_sequence.tokens))
        for slot, first, length, _ in zip(*[iter(step.chunks)] * 4, strict=True):
            if stay := self._stays.get(slot):
                work = stay.prefill if first < stay.known else stay.decode
                work.start, work.end = work.start or start, end
                work.busy += end - start
                work.steps += 1
                work.tokens += length

    def report(self, trace_report: pb.TraceReport) -> None:
        stay = self._stays.pop(trace_report.slot, _Stay(0))
        for name, work, parent in (
            ("shard prefill", stay.prefill, trace_report.prefill),
            ("shard decode", stay.decode, trace_report.decode),
        ):
            if work.steps and parent:
                attributes = {
                    "shardline.shard.rank": self._rank,
                    "shardline.shard.steps": work.steps,
                    "shardline.shard.tokens": work.tokens,
                    "shardline.shard.busy_seconds": work.busy / 1e9,
                }
                context = TraceContextTextMapPropagator().extract({"traceparent": parent})
                span = self._tracer.start_span(
                    name, context, attributes=attributes, start_time=work.start
                )
                span.end(work.end)

    def close(self) -> None:
        threading.Thread(target=self._provider.shutdown, daemon=True).start()
