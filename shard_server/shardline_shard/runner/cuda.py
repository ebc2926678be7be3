"""Runs steps on the `cuda` back end. Nothing in a step waits for the device, but a vision tower."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.packed import PackedAdapter
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loaded import Model
from shardline_shard.ops.cuda import CudaOps
from shardline_shard.ops.cuda.kernels import attention, sample
from shardline_shard.runner import cuda_graphs
from shardline_shard.runner.base import AwaitMasks, AwaitResult, ModelRunner, Pass, PassInputs
from shardline_shard.runner.cuda_inputs import Buckets, InputBuffer, Shape
from shardline_shard.runner.cuda_slots import DeviceSlots
from shardline_shard.runner.images import TEXT
from shardline_shard.runner.rows import Rows

# The plain torch versions of these kernels read the batch on the host, which a graph cannot do.
_NEEDED_FOR_GRAPHS = {"graphs", "attention", "experts", "short_conv", "scan"}
_MAX_SHORT_ROWS = 512  # a pass of this size is over too soon to be taken for a hang

# What one graph does: the layers for a Shape, or the head and the sampler for a number of rows.
# They are separate because a step's masks arrive while its layers run.
_Work: TypeAlias = tuple[Pass, Shape | int]


class CudaRunner(ModelRunner[DeviceSlots]):
    """Pads a step to a bucket and replays its CUDA graphs. Without one, it runs the same code."""

    def __init__(
        self,
        model: Model,
        config: pb.Allocate,
        group: TensorParallelGroup,
        adapters: Mapping[str, PackedAdapter] | None = None,
    ) -> None:
        ops, spec = model.decoder.ops, model.decoder.spec
        assert isinstance(ops, CudaOps)
        slots = DeviceSlots(
            config.slots, config.max_sequence_tokens, config.vocab_size,
            spec.vocab_size, config.blocks, ops.device, len(model.layout.groups()),
        )  # fmt: skip
        super().__init__(model, config, group, adapters, slots, spare_blocks=1)
        self._progress = ops.device_progress
        self._output_width = 2 + 2 * config.max_top_logprobs
        self._buckets = Buckets(config, min(map(attention.tile_tokens, model.layout.heads)))
        self.buckets = self._buckets.decode
        padding_row = list((self._padding | {"slots": slots.spare}).values())
        self._inputs = InputBuffer(self._buckets, padding_row, ops.device)
        # Every pass leaves its result here, so the same sampling graphs serve all of them.
        dtype = torch.float32 if model.decoder.tail else ops.dtype  # a tail takes the residual
        self._hidden = torch.zeros(
            self._buckets.largest.rows, spec.hidden_size, dtype=dtype, device=ops.device
        )
        self._graphs: dict[_Work, cuda_graphs.Graph] = {}
        if ops.device.type != "cpu":  # the interpreter has nothing to compile or to capture
            self._prepare()

    def _prepare(self) -> None:
        """Runs every bucket on padding, so that no request compiles a kernel, and captures it."""
        buckets, ops = self._buckets, self._ops
        shapes = sorted([*map(buckets.tiled, buckets.tokens), *map(Shape, buckets.decode)])
        sizes: list[Shape | int] = [*reversed(shapes), *reversed(buckets.head)]
        can_capture = ops.device.type == "cuda" and not ops.fallbacks & _NEEDED_FOR_GRAPHS
        to_capture: dict[_Work, Callable[[], Tensor]] = {}
        for size in sizes:
            for kind in self._passes:
                if kind is Pass.SCALING and (isinstance(size, int) or size.tiles):
                    continue  # it samples nothing, and X-LoRA's prompts are not worth the graphs
                if can_capture and (kind is Pass.PLAIN or "adapters" not in ops.fallbacks):
                    to_capture[kind, size] = partial(self._run_eagerly, kind, size)
                else:
                    self._run_eagerly(kind, size)
                    self._progress.advance()
        # A pass with images follows a tower, beside which graphs would save it little.
        for kind, shape in product(self._image_passes, shapes):
            if shape.tiles and not kind & (Pass.WITH_ADAPTERS | Pass.SCALING):
                self._run_eagerly(kind, shape)
                self._progress.advance()
        if to_capture:
            self._graphs = cuda_graphs.capture(to_capture, ops.device, self._progress.advance)

    def _forward(self, kind: Pass, rows: Rows, inputs: PassInputs) -> Tensor:
        buckets, has_images = self._buckets, Pass.IMAGES in kind
        shape = buckets.prompt_shape(len(rows.slots)) if has_images else buckets.shape_of(rows)
        self._inputs.set_rows(inputs, rows.lengths if shape.tiles else None)
        self._inputs.set_outputs(rows.output_rows[: self._buckets.head[-1]])
        self._inputs.upload()
        return self._run(kind, shape)[: len(rows.slots)]

    def _forward_and_sample(
        self,
        kind: Pass,
        rows: Rows,
        inputs: PassInputs,
        masks: AwaitMasks,
        scalings: list[Tensor],
    ) -> AwaitResult:
        self._forward(kind, rows, inputs)
        self.slots.set_masks(masks())
        kind &= ~Pass.IMAGES
        # The head takes a bounded number of rows at a time, which bounds the logits' memory.
        outputs, limit = [], self._buckets.head[-1]
        for first in range(0, len(rows.output_rows), limit):
            part = rows.output_rows[first : first + limit]
            if first:
                self._inputs.set_outputs(part)
                self._inputs.upload()
            sampled = self._run(kind, self._buckets.head_size(len(part)))
            outputs.append(self._start_download(sampled[: len(part)]))
        top_logprobs, slots = self.slots.top_logprobs, rows.slots
        num_top = [top_logprobs[slots[row]] for row in rows.output_rows]
        return self._result(outputs, num_top, [self._start_download(x) for x in scalings])

    def _run(self, kind: Pass, size: Shape | int) -> Tensor:
        graph = self._graphs.get((kind, size))
        return graph.replay() if graph else self._run_eagerly(kind, size)

    def _run_eagerly(self, kind: Pass, size: Shape | int) -> Tensor:
        if isinstance(size, int):
            with self._progress.short_work():
                return self._run_head(kind, size)
        with self._progress.short_work(size.rows <= _MAX_SHORT_ROWS):
            return self._run_layers(kind, size)

    def _run_layers(self, kind: Pass, shape: Shape) -> Tensor:
        inputs, tiles = self._inputs.of_shape(shape)
        tokens = self.slots.tokens[inputs[0], inputs[1]]
        if Pass.IMAGES in kind:
            tokens = tokens.masked_fill(inputs[-2] != TEXT, self._decoder.spec.pad_id)
        return self._hidden[: shape.rows].copy_(self._hidden_states(kind, tokens, inputs, tiles))

    def _run_head(self, kind: Pass, size: int) -> Tensor:
        """int32 [rows, pairs of id and logprob]: the sampled token, then the likeliest ones."""
        picked, *inputs = self._inputs.outputs[:, :size].unbind()
        batch = self._batch(kind, inputs)
        tokens = self.slots.tokens[batch.slots, batch.positions] if self._skips_tail(kind) else None
        logits = self._logits(kind, self._hidden.index_select(0, picked), tokens, batch)
        all_logits = self._group.gather(logits, self._decoder.head.widths)
        out = batch.slots.new_zeros(size, self._output_width)
        if all_logits is not None:
            sample.sample(all_logits, self.slots.sampler, batch.slots, batch.positions, out)
        self._group.broadcast(out)
        sample.commit(out, self.slots.sampler, batch.slots, batch.positions)
        return out

    def _start_download(self, x: Tensor) -> Tensor:
        """Queues a copy to pinned memory."""
        return x.to("cpu", non_blocking=True) if self._ops.device.type == "cuda" else x

    def _result(
        self, outputs: list[Tensor], num_top: list[int], scalings: list[Tensor]
    ) -> AwaitResult:
        """Gives the function that waits for these downloads, and reads them."""
        device, done = self._hidden.device, None
        if device.type == "cuda":
            done = torch.cuda.Event(blocking=True)
            done.record()

        def result() -> pb.StepResult:
            if done:
                # A thread starts on GPU 0, where any call would open a context and take memory.
                torch.cuda.set_device(device)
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
