"""Runs the router's steps."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.prepared import Prepared
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loaded import Model
from shardline_shard.ops.interface import Batch
from shardline_shard.ops.sampling import AwaitMasks, SampleBatch, Samples
from shardline_shard.runner.adapters import Resident
from shardline_shard.runner.host_slots import HostSlots
from shardline_shard.runner.rows import Rows

_HEAD_ROWS = 64  # rows of logits held at once


class HostRunner:
    """Keeps the slots on the host, and finishes a step before it returns."""

    def __init__(
        self,
        model: Model,
        sizes: pb.Allocate,
        group: TensorParallelGroup,
        store: Mapping[str, Prepared] | None = None,
    ) -> None:
        decoder, spec = model.decoder, model.decoder.spec
        self._ops = ops = decoder.ops
        self._group = group
        self._widths = [len(part) for part in decoder.vocab_parts]
        length, groups = sizes.max_sequence_tokens, len(model.layout.windows)
        self._slots = HostSlots(sizes.slots, length, sizes.vocab_size, groups)
        cache = model.cache(sizes.blocks, length)
        self._resident = Resident(model, sizes, store) if store is not None else None

        def batch(which: int, positions: Tensor, slots: Tensor) -> Batch:
            tables = torch.from_numpy(self._slots.block_tables[which]).to(ops.device)
            adapters = self._resident.passes[which] if self._resident else None
            return Batch(positions, slots, tables, adapters=adapters)

        def forward(which: int, tokens: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
            return decoder.hidden(tokens, batch(which, positions, slots), cache, group)

        def head(hidden: Tensor, slots: Tensor) -> Tensor:
            return decoder.logits(hidden, batch(0, slots, slots))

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
        self._picked_slots = np.zeros(_HEAD_ROWS, np.int32)
        self._logits = ops.record(head, self._picked, torch.from_numpy(self._picked_slots))

    def submit(self, step: pb.Step, masks: AwaitMasks = pb.Masks) -> Callable[[], pb.StepResult]:
        result = self.step(step, masks)
        return lambda: result

    def step(self, step: pb.Step, masks: AwaitMasks = pb.Masks) -> pb.StepResult:
        table = self._slots
        for new_sequence in step.new_sequences:
            table.admit(new_sequence)
        for draft in step.drafts:
            table.tokens[draft.slot, draft.start : draft.start + len(draft.tokens)] = draft.tokens
        tables = table.block_tables.reshape(-1, table.block_tables.shape[-1])
        for number, index, block in zip(*[iter(step.blocks)] * 3, strict=True):
            tables[number, index] = block
        groups = table.block_tables.shape[2]
        for slot, group, index, block in zip(*[iter(step.block_updates)] * 4, strict=True):
            table.block_tables[group // groups, slot, group % groups, index] = block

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
            self._sample([rows.slots[r] for r in own], [rows.positions[r] + 1 for r in own], result)
        return result

    def _hidden(self, which: int, rows: Rows) -> Tensor:
        inputs = self._inputs[:, : len(rows.slots)]
        inputs[1:] = rows.positions, rows.slots
        inputs[0] = self._slots.tokens[inputs[2], inputs[1]]
        return self._passes[which](len(rows.slots))

    def _sample(self, slots: list[int], positions: list[int], result: pb.StepResult) -> None:
        self._picked_slots[: len(slots)] = slots
        logits = self._group.gather(self._logits(len(slots)), self._widths)
        tokens = np.zeros(len(slots), np.int32)
        if logits is not None:
            batch = self._slots.sample_batch(slots, positions)
            samples = self._ops.sample(logits, batch)
            _report(batch, samples, result)
            # The step in flight reads a token even where this one failed.
            np.maximum(samples.tokens, 0, out=tokens)
        if self._group.size > 1:
            self._group.broadcast(torch.from_numpy(tokens))
        self._slots.tokens[slots, positions] = tokens


def _report(batch: SampleBatch, samples: Samples, result: pb.StepResult) -> None:
    result.tokens.extend(samples.tokens.tolist())
    result.logprobs.extend(samples.logprobs.tolist())
    if most := samples.top_ids.shape[1]:
        asked = np.arange(most) < batch.settings["top_logprobs"][batch.slots, None]
        result.top_ids.extend(samples.top_ids[asked].tolist())
        result.top_logprobs.extend(samples.top_logprobs[asked].tolist())
