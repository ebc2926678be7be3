"""Exports this shard's OpenTelemetry spans for traced requests."""

import threading
from dataclasses import dataclass, field

from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shardline_proto import shard_pb2 as pb
from shardline_proto import tracing
from shardline_shard.runner.rows import tuples


@dataclass(slots=True)
class _Phase:
    start: int = 0  # this and the next two are in nanoseconds
    end: int = 0
    busy: int = 0
    steps: int = 0
    tokens: int = 0


@dataclass(slots=True)
class _TracedSequence:
    initial_tokens: int  # how many it had when it got its slot; computing those is its prefill
    prefill: _Phase = field(default_factory=_Phase)
    decode: _Phase = field(default_factory=_Phase)


class Spans:
    """Adds steps up, so that a sequence costs two spans however long it runs."""

    def __init__(self, config: pb.Allocate, rank: int) -> None:
        self._provider = tracing.provider(config.otlp_endpoint, config.otlp_service)
        self._tracer, self._rank = self._provider.get_tracer("shardline"), rank
        self._sequences: dict[int, _TracedSequence] = {}

    def count(self, step: pb.Step, start: int, end: int) -> None:
        for new_sequence in step.new_sequences:
            self._sequences.pop(new_sequence.slot, None)
            if new_sequence.traced:
                self._sequences[new_sequence.slot] = _TracedSequence(len(new_sequence.tokens))
        for slot, first, length, _ in tuples(step.chunks, 4):
            if sequence := self._sequences.get(slot):
                phase = sequence.prefill if first < sequence.initial_tokens else sequence.decode
                phase.start, phase.end = phase.start or start, end
                phase.busy += end - start
                phase.steps += 1
                phase.tokens += length

    def report(self, trace_report: pb.TraceReport) -> None:
        sequence = self._sequences.pop(trace_report.slot, _TracedSequence(0))
        for name, phase, parent in (
            ("shard prefill", sequence.prefill, trace_report.prefill),
            ("shard decode", sequence.decode, trace_report.decode),
        ):
            if phase.steps and parent:
                attributes = {
                    "shardline.shard.rank": self._rank,
                    "shardline.shard.steps": phase.steps,
                    "shardline.shard.tokens": phase.tokens,
                    "shardline.shard.busy_seconds": phase.busy / 1e9,
                }
                context = TraceContextTextMapPropagator().extract({"traceparent": parent})
                span = self._tracer.start_span(
                    name, context, attributes=attributes, start_time=phase.start
                )
                span.end(phase.end)

    def close(self) -> None:
        threading.Thread(target=self._provider.shutdown, daemon=True).start()
