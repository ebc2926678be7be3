"""Runs steps on the `cpu` and `reference` back ends, with the slots in the host's memory.

`cuda` also uses it if its sampling kernel has failed the self-check.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.packed import PackedAdapter
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loaded import Model
from shardline_shard.ops.sampling import SampleBatch, Samples
from shardline_shard.runner.base import AwaitMasks, AwaitResult, ModelRunner, Pass, PassInputs
from shardline_shard.runner.host_slots import HostSlots
from shardline_shard.runner.images import TEXT
from shardline_shard.runner.rows import Rows

_MAX_LOGIT_ROWS = 64  # the head runs on this many rows at a time, which bounds its memory


class HostRunner(ModelRunner[HostSlots]):
    """Records each pass once, over fixed buffers, and replays it for every step.

    A step has ended by the time that submit() returns.
    """

    def __init__(
        self,
        model: Model,
        config: pb.Allocate,
        group: TensorParallelGroup,
        adapters: Mapping[str, PackedAdapter] | None = None,
    ) -> None:
        num_groups = len(model.layout.groups())
        slots = HostSlots(config.slots, config.max_sequence_tokens, config.vocab_size, num_groups)
        super().__init__(model, config, group, adapters, slots)
        decoder, ops = self._decoder, self._ops

        def forward(kind: Pass, tokens: Tensor, *inputs: Tensor) -> Tensor:
            return self._hidden_states(kind, tokens, inputs)

        def head(kind: Pass, hidden: Tensor, tokens: Tensor, *inputs: Tensor) -> Tensor:
            return self._logits(kind, hidden, tokens, self._batch(kind, inputs))

        # The rows' tokens, then their PassInputs.
        self._inputs = np.zeros((1 + len(self._padding), config.max_step_tokens), np.int32)
        self._replay_forward = {
            kind: ops.record(partial(forward, kind), *torch.from_numpy(self._inputs))
            for kind in self._passes + self._image_passes
        }
        shape = _MAX_LOGIT_ROWS, decoder.spec.hidden_size
        self._head_input = torch.zeros(shape, device=ops.device)
        self._head_rows = np.zeros((3, _MAX_LOGIT_ROWS), np.int32)  # tokens, slots and positions
        self._replay_head: dict[Pass, Callable[[int], Tensor]] = {
            kind: ops.record(
                partial(head, kind), self._head_input, *torch.from_numpy(self._head_rows)
            )
            for kind in {kind & ~Pass.IMAGES for kind in self._replay_forward} - {Pass.SCALING}
        }
        for kind in self._image_passes:
            if Pass.SCALING not in kind:
                self._replay_head[kind] = self._replay_head[kind & ~Pass.IMAGES]
        # numpy copies rows in a fraction of torch's time.
        on_host = ops.device.type == "cpu" and ops.dtype == torch.float32
        self._head_input_array = self._head_input.numpy() if on_host else None
        # A recording returns the same tensor each time, and torch's code is cold after a pass.
        self._as_array = lru_cache(1)(Tensor.numpy)

    def _forward(self, kind: Pass, rows: Rows, inputs: PassInputs) -> Tensor:
        buffer = self._inputs[:, : len(rows.slots)]
        buffer[1 : 1 + len(inputs)] = inputs
        buffer[0] = self.slots.tokens[buffer[1], buffer[2]]
        if self._images and Pass.IMAGES in kind:
            buffer[0, buffer[-2] != TEXT] = self._decoder.spec.pad_id
        return self._replay_forward[kind](len(rows.slots))

    def _forward_and_sample(
        self, kind: Pass, rows: Rows, inputs: PassInputs, masks: AwaitMasks, scalings: list[Tensor]
    ) -> AwaitResult:
        result = pb.StepResult()
        for values in scalings:
            result.scalings.extend(values.tolist())
        hidden = self._forward(kind, rows, inputs)
        self.slots.set_masks(masks())
        for first in range(0, len(rows.output_rows), _MAX_LOGIT_ROWS):
            picked = rows.output_rows[first : first + _MAX_LOGIT_ROWS]
            if self._head_input_array is not None:
                self._head_input_array[: len(picked)] = self._as_array(hidden).take(picked, 0)
            else:
                self._head_input[: len(picked)] = hidden[picked].float()
            self._head_rows[:, : len(picked)] = self._inputs[:3].take(picked, 1)
            slots = [rows.slots[row] for row in picked]
            self._sample(kind, slots, [rows.positions[row] + 1 for row in picked], result)
        return lambda: result

    def _sample(
        self, kind: Pass, slots: list[int], positions: list[int], result: pb.StepResult
    ) -> None:
        """Runs the head on its input buffer, and chooses the tokens at these positions."""
        logits = self._replay_head[kind](len(slots))
        all_logits = self._group.gather(logits, self._decoder.head.widths)
        tokens = np.zeros(len(slots), np.int32)
        if all_logits is not None:
            batch = self.slots.sample_batch(slots, positions)
            samples = self._ops.sample(all_logits, batch)
            _append_to_result(batch, samples, result)
            # A row that failed gives -1, but the next step is already on its way, and needs an id.
            np.maximum(samples.tokens, 0, out=tokens)
        if self._group.size > 1:
            self._group.broadcast(torch.from_numpy(tokens))
        self.slots.tokens[slots, positions] = tokens


def _append_to_result(batch: SampleBatch, samples: Samples, result: pb.StepResult) -> None:
    result.tokens.extend(samples.tokens.tolist())
    result.logprobs.extend(samples.logprobs.tolist())
    if max_top := samples.top_ids.shape[1]:
        asked = np.arange(max_top) < batch.settings["top_logprobs"][batch.slots, None]
        result.top_ids.extend(samples.top_ids[asked].tolist())
        result.top_logprobs.extend(samples.top_logprobs[asked].tolist())
