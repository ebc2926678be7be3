"""Tells the metrics and the traces what one replica's steps do."""

import time
from collections import deque

from shardline_proto import shard_pb2 as pb
from shardline_router.generation.generation import Generation
from shardline_router.scheduling.scheduler import ScheduledStep
from shardline_router.telemetry.metrics import Metrics


class StepMetrics:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._in_flight: deque[tuple[str, float]] = deque()  # TGI's method, and when it was sent
        self._last_result = 0.0
        self._traced: dict[int, tuple[Generation, int]] = {}  # by slot, with its epoch

    def departures(self) -> list[pb.Command]:
        """To send before the slots are used again."""
        commands = []
        for slot, (generation, epoch) in list(self._traced.items()):
            if generation.epoch != epoch:
                del self._traced[slot]
                prefill, decode = generation.timeline.parents()
                trace_report = pb.TraceReport(slot=slot, prefill=prefill, decode=decode)
                commands.append(pb.Command(trace_report=trace_report))
        return commands

    def sending(self, plan: ScheduledStep[Generation], planning: float, encoding: float) -> None:
        metrics, durations = self._metrics, self._metrics.step_durations
        reads = any(chunk.start < chunk.sequence.prompt_length for chunk in plan.chunks)
        method = "prefill" if reads else "decode"
        self._in_flight.append((method, time.monotonic()))
        metrics.steps.labels(method).inc()
        durations["filter"].labels(method).observe(planning)
        for generation in plan.admitted:
            generation.timeline.scheduled(generation.prompt_length, generation.cached_tokens or 0)
            if generation.timeline.traced and generation.slot is not None:
                self._traced[generation.slot] = generation, generation.epoch
        if plan.admitted:
            metrics.admitted.observe(len(plan.admitted))
            if len(plan.chunks) > len(plan.admitted):
                metrics.joins.labels("chunking").inc()
                durations["concat"].labels(method).observe(encoding)

    def applied(self, result: pb.StepResult, arrived: float, tokens: int) -> None:
        metrics, durations = self._metrics, self._metrics.step_durations
        method, sent = self._in_flight.popleft()
        metrics.finished_steps.labels(method).inc()
        metrics.generated_tokens.inc(tokens)
        durations["inference"].labels(method).observe(arrived - max(sent, self._last_result))
        durations["forward"].labels(method).observe(result.seconds)
        durations["decode"].labels(method).observe(time.monotonic() - arrived)
        self._last_result = arrived

    def verified(self, drafted: int, accepted: int) -> None:
        self._metrics.drafted_tokens.inc(drafted)
        self._metrics.accepted_tokens.inc(accepted)

    def lost(self) -> None:
        for method, _ in self._in_flight:
            self._metrics.lost_steps.labels(method).inc()
