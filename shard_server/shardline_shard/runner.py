"""Runs the router's steps."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.prepared import Prepared
from shardline_shard.adapters.resident import Resident
from shardline_shard.model.loaded import Model
from shardline_shard.ops.interface import Batch
from shardline_shard.parallel.group import Group
from shardline_shard.rows import Rows
from shardline_shard.sampling import AwaitMasks, SampleBatch, Samples
from shardline_shard.seats import Seats

_HEAD_ROWS = 64  # rows of logits held at once


class Runner:
    """Keeps the seats on the host, and finishes a step before it returns."""

    def __init__(
        self,
        model: Model,
        sizes: pb.Allocate,
        group: Group,
        store: Mapping[str, Prepared] | None = None,
    ) -> None:
        decoder, spec = model.decoder, model.decoder.spec
        self._ops = ops = decoder.ops
        self._group = group
        self._widths = [len(part) for part in decoder.vocab_parts]
        length, groups = sizes.max_sequence_tokens, len(model.layout.windows)
        self._seats = Seats(sizes.seats, length, sizes.vocab_size, groups)
        cache = model.cache(sizes.blocks, length)
        self._resident = Resident(model, sizes, store) if store is not None else None

        def batch(which: int, positions: Tensor, seats: Tensor) -> Batch:
            tables = torch.from_numpy(self._seats.block_tables[which]).to(ops.device)
            adapters = self._resident.passes[which] if self._resident else None
            return Batch(positions, seats, tables, adapters=adapters)

        def forward(which: int, tokens: Tensor, positions: Tensor, seats: Tensor) -> Tensor:
            return decoder.hidden(tokens, batch(which, positions, seats), cache, group)

        def head(hidden: Tensor, seats: Tensor) -> Tensor:
            return decoder.logits(hidden, batch(0, seats, seats))

        self._inputs = np.zeros((3, sizes.max_step_tokens), np.int32)
        # The real pass, then X-LoRA's scaling pass.
        self._passes = [
            ops.record(partial(forward, which), *torch.from_numpy(self._inputs))
            for which in range(2 if self._resident else 1)
        ]
        self._picked = torch.zeros(_HEAD_ROWS, spec.hidden_size, dtype=ops.dtype, device=ops.device)
        # numpy picks rows in a fraction of torch's time.
        on_host = ops.device.type == "cpu" and ops.dtype == torch.float32
        self._host_picked = self._picked.numpy() if on_host else None
        self._picked_seats = np.zeros(_HEAD_ROWS, np.int32)
        self._logits = ops.record(head, self._picked, torch.from_numpy(self._picked_seats))

    def submit(self, step: pb.Step, masks: AwaitMasks = pb.Masks) -> Callable[[], pb.StepResult]:
        result = self.step(step, masks)
        return lambda: result

    def step(self, step: pb.Step, masks: AwaitMasks = pb.Masks) -> pb.StepResult:
        table = self._seats
        for admission in step.admissions:
            table.admit(admission)
        for draft in step.drafts:
            table.tokens[draft.seat, draft.start : draft.start + len(draft.tokens)] = draft.tokens
        tables = table.block_tables.reshape(-1, table.block_tables.shape[-1])
        for number, index, block in zip(*[iter(step.blocks)] * 3, strict=True):
            tables[number, index] = block

        rows, result = Rows.of(step), pb.StepResult()
        if self._resident:
            self._resident.apply(step)
            for scalings in self._resident.gating.run(rows, partial(self._hidden, 1)):
                result.scalings.extend(scalings.tolist())
        hidden = self._hidden(0, rows)
        table.set_masks(masks())
        for first in range(0, len(rows.wanted), _HEAD_ROWS):
            own = rows.wanted[first : first + _HEAD_ROWS]
            if self._host_picked is not None:
                self._host_picked[: len(own)] = hidden.numpy()[own]
            else:
                self._picked[: len(own)] = hidden[own]
            self._sample([rows.seats[r] for r in own], [rows.positions[r] + 1 for r in own], result)
        return result

    def _hidden(self, which: int, rows: Rows) -> Tensor:
        inputs = self._inputs[:, : len(rows.seats)]
        inputs[1:] = rows.positions, rows.seats
        inputs[0] = self._seats.tokens[inputs[2], inputs[1]]
        return self._passes[which](len(rows.seats))

    def _sample(self, seats: list[int], positions: list[int], result: pb.StepResult) -> None:
        self._picked_seats[: len(seats)] = seats
        logits = self._group.gather(self._logits(len(seats)), self._widths)
        tokens = np.zeros(len(seats), np.int32)
        if logits is not None:
            batch = self._seats.sample_batch(seats, positions)
            samples = self._ops.sample(logits, batch)
            _report(batch, samples, result)
            # The step in flight reads a token even where this one failed.
            np.maximum(samples.tokens, 0, out=tokens)
        if self._group.size > 1:
            self._group.broadcast(torch.from_numpy(tokens))
        self._seats.tokens[seats, positions] = tokens


def _report(batch: SampleBatch, samples: Samples, result: pb.StepResult) -> None:
    result.tokens.extend(samples.tokens.tolist())
    result.logprobs.extend(samples.logprobs.tolist())
    if most := samples.top_ids.shape[1]:
        asked = np.arange(most) < batch.settings["top_logprobs"][batch.seats, None]
        result.top_ids.extend(samples.top_ids[asked].tolist())
        result.top_logprobs.extend(samples.top_logprobs[asked].tolist())
