"""Reports one replica's steps to the metrics and the traces."""

import time
from collections import deque

from shardline_proto import shard_pb2 as pb
from shardline_router.generation.generation import Generation
from shardline_router.replicas.pipeline import AppliedStep
from shardline_router.scheduling.step import ScheduledStep
from shardline_router.telemetry.metrics import Metrics


class StepMetrics:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        # For each step in flight: its `method` label, as in TGI, and when it was sent.
        self._in_flight: deque[tuple[str, float]] = deque()
        self._last_result_time = 0.0
        self._traced: dict[int, tuple[Generation, int]] = {}  # by slot, with the sequence's epoch

    def trace_reports(self) -> list[pb.Command]:
        """One for each traced sequence that has left its slot. Send them before the next step,
        which may reuse the slot."""
        commands = []
        for slot, (generation, epoch) in list(self._traced.items()):
            if generation.sequence.epoch != epoch:
                del self._traced[slot]
                prefill, decode = generation.timeline.traceparents()
                trace_report = pb.TraceReport(slot=slot, prefill=prefill, decode=decode)
                commands.append(pb.Command(trace_report=trace_report))
        return commands

    def sending(self, step: ScheduledStep, schedule_seconds: float, encode_seconds: float) -> None:
        metrics, durations = self._metrics, self._metrics.step_durations
        has_prefill = any(chunk.start < chunk.sequence.prompt_length for chunk in step.chunks)
        method = "prefill" if has_prefill else "decode"
        self._in_flight.append((method, time.monotonic()))
        metrics.steps.labels(method).inc()
        durations["filter"].labels(method).observe(schedule_seconds)
        for sequence in step.new_sequences:
            generation: Generation = sequence.owner
            generation.timeline.scheduled(sequence.prompt_length, generation.cached_tokens or 0)
            if generation.traced and sequence.slot is not None:
                self._traced[sequence.slot] = generation, sequence.epoch
        if step.new_tiles:
            metrics.encoded_tiles.inc(len(step.new_tiles))
        if step.new_sequences:
            metrics.admitted.observe(len(step.new_sequences))
            if len(step.chunks) > len(step.new_sequences):
                metrics.joins.labels("chunking").inc()
                durations["concat"].labels(method).observe(encode_seconds)

    def applied(
        self, applied: AppliedStep, shard_seconds: float, arrived: float, apply_seconds: float
    ) -> None:
        metrics, durations = self._metrics, self._metrics.step_durations
        method, sent = self._in_flight.popleft()
        metrics.finished_steps.labels(method).inc()
        metrics.generated_tokens.inc(applied.num_generated_tokens)
        if applied.step.num_draft_tokens:
            metrics.drafted_tokens.inc(applied.step.num_draft_tokens)
            metrics.accepted_tokens.inc(applied.num_accepted_tokens)
        seconds = max(0, arrived - max(sent, self._last_result_time))
        durations["inference"].labels(method).observe(seconds)
        durations["forward"].labels(method).observe(shard_seconds)
        durations["decode"].labels(method).observe(apply_seconds)
        self._last_result_time = arrived

    def replica_lost(self) -> None:
        for method, _ in self._in_flight:
            self._metrics.lost_steps.labels(method).inc()
