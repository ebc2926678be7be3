"""Runs steps on the `cuda` back end. Nothing in a step waits for the device."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.packed import PackedAdapter
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loaded import Model
from shardline_shard.ops.cuda.kernels import attention, sample
from shardline_shard.ops.interface import NO_BLOCK, ZERO_STATE, Batch
from shardline_shard.ops.transfer import staged, upload
from shardline_shard.runner.base import (
    AwaitMasks,
    AwaitResult,
    ModelRunner,
    Pass,
    PassInputs,
    no_masks,
)
from shardline_shard.runner.cuda_slots import DeviceSlots
from shardline_shard.runner.rows import Chunk, Rows

_MAX_LOGIT_ROWS = 256  # the head runs on this many rows at a time, which bounds its memory
_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)  # the graphs' batch sizes
# The plain torch versions of these kernels read the batch on the host, which a graph cannot do.
_NEEDED_FOR_GRAPHS = {"graphs", "attention", "experts", "short_conv"}


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    output: Tensor

    def replay(self) -> Tensor:
        self.graph.replay()
        return self.output


class CudaRunner(ModelRunner[DeviceSlots]):
    """Pads a decode step to a bucket and replays its CUDA graphs. Other steps run eagerly."""

    def __init__(
        self,
        model: Model,
        config: pb.Allocate,
        group: TensorParallelGroup,
        adapters: Mapping[str, PackedAdapter] | None = None,
    ) -> None:
        ops = model.decoder.ops
        slots = DeviceSlots(
            config.slots, config.max_sequence_tokens, config.vocab_size,
            model.decoder.spec.vocab_size, config.blocks, ops.device, len(model.layout.groups()),
        )  # fmt: skip
        super().__init__(model, config, group, adapters, slots, spare_blocks=1)
        self._output_width = 2 + 2 * config.max_top_logprobs
        self.buckets = [size for size in _BUCKETS if size < config.slots]
        self.buckets += [size for size in _BUCKETS if size >= config.slots][:1]

        # The graphs' PassInputs. Each of them starts aligned, which Triton compiles for.
        padding_row = [slots.spare, 0, ZERO_STATE, NO_BLOCK][: self._num_inputs]
        self._padding = np.array([[value] * _BUCKETS[-1] for value in padding_row], np.int32)
        self._inputs = torch.from_numpy(self._padding).to(ops.device, copy=True)
        # Sampling has graphs of its own, as a step's masks arrive during its forward pass.
        self._forward_graphs: dict[tuple[Pass, int], _Graph] = {}
        self._sample_graphs: dict[tuple[Pass, int], _Graph] = {}

        if self._adapters and ops.device.type != "cpu":
            # Compiles the adapters' kernels: at warm-up, the shard did not know it would need them.
            self.decode_eagerly(1, Pass.WITH_ADAPTERS)
            rows = Rows([Chunk(slots.spare, 0, 1, 1)])
            self._run_mixed(Pass.WITH_ADAPTERS, rows, [[value] for value in padding_row], no_masks)
        if ops.device.type == "cuda" and not ops.fallbacks & _NEEDED_FOR_GRAPHS:
            self._capture([Pass.PLAIN] if "adapters" in ops.fallbacks else self._passes)

    def decode_eagerly(self, size: int, kind: Pass = Pass.PLAIN) -> Tensor:
        """Runs what a bucket's graphs capture, on whatever inputs they last had."""
        batch = self._bucket_batch(kind, size)
        hidden = self._hidden(batch)
        return hidden if kind is Pass.SCALING else self._sample(hidden, batch)

    def _capture(self, passes: list[Pass]) -> None:
        pool = torch.cuda.graph_pool_handle()

        def capture(work: Callable[..., Tensor], *inputs: object) -> _Graph:
            graph = torch.cuda.CUDAGraph()
            # Other threads, NCCL's watchdog among them, may call CUDA meanwhile.
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                return _Graph(graph, work(*inputs))

        for size in reversed(self.buckets):  # the smaller ones then fit in the largest's memory
            for kind in passes:
                self.decode_eagerly(size, kind)  # loads kernels and allocates cuBLAS's workspace
                batch = self._bucket_batch(kind, size)
                self._forward_graphs[kind, size] = forward = capture(self._hidden, batch)
                if kind is not Pass.SCALING:
                    self._sample_graphs[kind, size] = capture(self._sample, forward.output, batch)

    def _forward(self, kind: Pass, rows: Rows, inputs: PassInputs) -> Tensor:
        count = len(rows.slots)
        if count == len(rows.chunks) <= self.buckets[-1]:
            return self._forward_padded(kind, inputs)[:count]
        return self._hidden(self._mixed_batch(kind, rows, inputs))

    def _forward_and_sample(
        self,
        kind: Pass,
        rows: Rows,
        inputs: PassInputs,
        masks: AwaitMasks,
        scalings: list[Tensor],
    ) -> AwaitResult:
        # A draft's few rows go through the graphs too, each as if it were a sequence.
        decodes = rows.has_drafts or len(rows.slots) == len(rows.chunks)
        if decodes and len(rows.output_rows) == len(rows.slots) <= self.buckets[-1]:
            outputs = [self._run_decode(kind, inputs, masks)]
        else:
            outputs = self._run_mixed(kind, rows, inputs, masks)
        num_top = [self.slots.top_logprobs[rows.slots[row]] for row in rows.output_rows]
        return self._start_download(outputs, num_top, scalings)

    def _run_decode(self, kind: Pass, inputs: PassInputs, masks: AwaitMasks) -> Tensor:
        hidden, count = self._forward_padded(kind, inputs), len(inputs[0])
        self.slots.set_masks(masks())
        if graph := self._sample_graphs.get((kind, len(hidden))):
            return graph.replay()[:count]
        return self._sample(hidden, self._bucket_batch(kind, len(hidden)))[:count]

    def _run_mixed(
        self, kind: Pass, rows: Rows, inputs: PassInputs, masks: AwaitMasks
    ) -> list[Tensor]:
        batch = self._mixed_batch(kind, rows, inputs)
        hidden, outputs = self._hidden(batch), []
        self.slots.set_masks(masks())
        for at in range(0, len(rows.output_rows), _MAX_LOGIT_ROWS):
            picked = upload(np.array(rows.output_rows[at : at + _MAX_LOGIT_ROWS]), self._ops.device)
            head_batch = self._batch(kind, (batch.slots[picked], batch.positions[picked]))
            outputs.append(self._sample(hidden[picked], head_batch))
        return outputs

    def _forward_padded(self, kind: Pass, inputs: PassInputs) -> Tensor:
        """The hidden states of the smallest bucket that holds these rows."""
        padded, count = self._padding.copy(), len(inputs[0])
        padded[:, :count] = inputs
        self._inputs.copy_(staged(padded, self._ops.device), non_blocking=True)
        size = next(size for size in self.buckets if size >= count)
        if graph := self._forward_graphs.get((kind, size)):
            return graph.replay()
        return self._hidden(self._bucket_batch(kind, size))

    def _bucket_batch(self, kind: Pass, size: int) -> Batch:
        return self._batch(kind, self._inputs[:, :size].unbind())

    def _mixed_batch(self, kind: Pass, rows: Rows, inputs: PassInputs) -> Batch:
        """Cuts the chunks into tiles, each of which one attention program takes."""
        tile_size = attention.tile_tokens(self._layout.heads)
        tiles = [
            (first_row + at, min(tile_size, chunk.length - at))
            for first_row, chunk in rows.with_first_rows()
            for at in range(0, chunk.length, tile_size)
        ]
        *on_device, tile_table = (
            upload(np.array(values, np.int32), self._ops.device) for values in (*inputs, tiles)
        )
        return self._batch(kind, on_device, tile_table)

    def _hidden(self, batch: Batch) -> Tensor:
        tokens = self.slots.tokens[batch.slots, batch.positions]
        return self._decoder.hidden(tokens, batch, self.caches.by_layer, self._group)

    def _sample(self, hidden: Tensor, batch: Batch) -> Tensor:
        """int32 [rows, pairs of id and logprob]: the sampled token, then the likeliest ones."""
        logits = self._decoder.logits(hidden, batch, self._group)
        all_logits = self._group.gather(logits, self._decoder.head.widths)
        out = batch.slots.new_zeros(len(hidden), self._output_width)
        if all_logits is not None:
            sample.sample(all_logits, self.slots.sampler, batch.slots, batch.positions, out)
        self._group.broadcast(out)
        sample.commit(out, self.slots.sampler, batch.slots, batch.positions)
        return out

    def _start_download(
        self, outputs: list[Tensor], num_top: list[int], scalings: list[Tensor]
    ) -> AwaitResult:
        """Queues the copy to the host. Only the function that this returns waits for it."""
        done = None
        if self._ops.device.type == "cuda":
            outputs = [x.to("cpu", non_blocking=True) for x in outputs]  # into pinned memory
            scalings = [x.to("cpu", non_blocking=True) for x in scalings]
            done = torch.cuda.Event(blocking=True)
            done.record()

        def result() -> pb.StepResult:
            if done:
                done.synchronize()
            if not outputs:
                return pb.StepResult()
            words = np.concatenate([x.numpy() for x in outputs])
            ids, logprobs = words[:, ::2], words.view(np.float32)[:, 1::2]
            asked = np.arange(ids.shape[1] - 1) < np.array(num_top)[:, None]
            return pb.StepResult(
                tokens=ids[:, 0].tolist(),
                logprobs=logprobs[:, 0].tolist(),
                top_ids=ids[:, 1:][asked].tolist(),
                top_logprobs=logprobs[:, 1:][asked].tolist(),
                scalings=torch.cat(scalings).tolist() if scalings else [],
            )

        return result
