"""Runs the router's steps."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.model.loaded import Model
from shardline_shard.ops.interface import Batch
from shardline_shard.parallel.group import Group
from shardline_shard.sampling import SampleBatch, Samples
from shardline_shard.seats import Seats

_HEAD_ROWS = 64  # rows of logits held at once


class Rows(NamedTuple):
    """A step's tokens, one a row."""

    seats: list[int]
    positions: list[int]
    wanted: list[int]  # the rows that need an output

    @classmethod
    def of(cls, step: pb.Step) -> "Rows":
        seats: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for seat, start, count, outputs in zip(*[iter(step.chunks)] * 4, strict=True):
            seats += [seat] * count
            positions += range(start, start + count)
            wanted += range(len(seats) - outputs, len(seats))
        return cls(seats, positions, wanted)


class Runner:
    """Keeps the seats on the host, and finishes a step before it returns."""

    def __init__(self, model: Model, sizes: pb.Allocate, group: Group) -> None:
        decoder, spec = model.decoder, model.decoder.spec
        self._ops = ops = decoder.ops
        self._group = group
        self._widths = [len(part) for part in decoder.vocab_parts]
        length, groups = sizes.max_sequence_tokens, len(model.layout.windows)
        self._seats = Seats(sizes.seats, length, sizes.vocab_size, groups)
        cache = model.cache(sizes.blocks, length)
        block_tables = torch.from_numpy(self._seats.block_tables)

        def forward(tokens: Tensor, positions: Tensor, seats: Tensor) -> Tensor:
            batch = Batch(positions, seats, block_tables.to(ops.device))
            return decoder.hidden(tokens, batch, cache, group)

        self._inputs = np.zeros((3, sizes.max_step_tokens), np.int32)
        self._hidden = ops.record(forward, *torch.from_numpy(self._inputs))
        self._picked = torch.zeros(_HEAD_ROWS, spec.hidden_size, dtype=ops.dtype, device=ops.device)
        self._logits = ops.record(decoder.logits, self._picked)

    def submit(self, step: pb.Step) -> Callable[[], pb.StepResult]:
        result = self.step(step)
        return lambda: result

    def step(self, step: pb.Step) -> pb.StepResult:
        table = self._seats
        for admission in step.admissions:
            table.admit(admission)
        tables = table.block_tables.reshape(-1, table.block_tables.shape[2])
        for number, index, block in zip(*[iter(step.blocks)] * 3, strict=True):
            tables[number, index] = block

        seats, positions, wanted = Rows.of(step)
        inputs = self._inputs[:, : len(seats)]
        inputs[1:] = positions, seats
        inputs[0] = table.tokens[inputs[2], inputs[1]]
        hidden = self._hidden(len(seats))

        result = pb.StepResult()
        for first in range(0, len(wanted), _HEAD_ROWS):
            rows = wanted[first : first + _HEAD_ROWS]
            self._picked[: len(rows)] = hidden[rows]
            self._sample([seats[r] for r in rows], [positions[r] + 1 for r in rows], result)
        return result

    def _sample(self, seats: list[int], positions: list[int], result: pb.StepResult) -> None:
        logits = self._group.gather(self._logits(len(seats)), self._widths)
        tokens = np.zeros(len(seats), np.int32)
        if logits is not None:
            batch = self._seats.sample_batch(seats, positions)
            samples = self._ops.sample(logits, batch)
            _report(batch, samples, result)
            # The step in flight reads a token even where this one failed.
            np.maximum(samples.tokens, 0, out=tokens)
        self._group.broadcast(torch.from_numpy(tokens))
        self._seats.tokens[seats, positions] = tokens


def _report(batch: SampleBatch, samples: Samples, result: pb.StepResult) -> None:
    result.tokens.extend(samples.tokens.tolist())
    result.logprobs.extend(samples.logprobs.tolist())
    if most := samples.top_ids.shape[1]:
        asked = np.arange(most) < batch.settings["top_logprobs"][batch.seats, None]
        result.top_ids.extend(samples.top_ids[asked].tolist())
        result.top_logprobs.extend(samples.top_logprobs[asked].tolist())
