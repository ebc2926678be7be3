"""Runs steps on a GPU. submit() only queues work; nothing in a step waits for the device."""

import enum
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.prepared import Prepared
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loaded import Model
from shardline_shard.ops.cuda.kernels import attention, sample
from shardline_shard.ops.interface import Batch
from shardline_shard.ops.sampling import AwaitMasks
from shardline_shard.ops.transfer import staged, upload
from shardline_shard.runner.adapters import Resident
from shardline_shard.runner.cuda_slots import DeviceSlots
from shardline_shard.runner.rows import Chunk, Rows

_HEAD_ROWS = 256  # rows of logits held at once
_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)
# The reference kernels among these read their batch on the host, which a graph cannot hold.
_NEEDED_FOR_GRAPHS = {"graphs", "attention", "experts"}


class Pass(enum.Enum):
    """Each has graphs of its own, so that a step without adapters launches nothing for them."""

    PLAIN = enum.auto()
    ADAPTED = enum.auto()
    SCALING = enum.auto()  # X-LoRA's, which ends with the hidden states


class CudaRunner:
    def __init__(
        self,
        model: Model,
        sizes: pb.Allocate,
        group: TensorParallelGroup,
        store: Mapping[str, Prepared] | None = None,
    ) -> None:
        decoder, spec, ops = model.decoder, model.decoder.spec, model.decoder.ops
        self._decoder, self._group, self._device = decoder, group, ops.device
        self._widths = [len(part) for part in decoder.vocab_parts]
        self._out_width = 2 + 2 * sizes.max_top_logprobs
        length, groups = sizes.max_sequence_tokens, len(model.layout.windows)
        self.slots = DeviceSlots(
            sizes.slots, length, sizes.vocab_size, spec.vocab_size, sizes.blocks, ops.device, groups
        )
        self.cache = model.cache(sizes.blocks + 1, length)
        self._resident = Resident(model, sizes, store) if store is not None else None

        self.buckets = [size for size in _BUCKETS if size < sizes.slots]
        self.buckets += [size for size in _BUCKETS if size >= sizes.slots][:1]
        # Slots, then positions. Each row starts aligned, which Triton compiles for.
        self._inputs = torch.zeros(2, _BUCKETS[-1], dtype=torch.int32, device=ops.device)
        self._inputs[0] = self.slots.spare
        # The forward pass, then sampling: a step's masks arrive between the two.
        self._graphs: dict[tuple[Pass, int], list[tuple[torch.cuda.CUDAGraph, Tensor]]] = {}
        if self._resident and ops.device.type != "cpu":
            # Compiles the adapters' kernels, which the shard's warm-up did not know it would need.
            self.decode(1, Pass.ADAPTED)
            self._mixed(Rows([Chunk(self.slots.spare, 0, 1, 1)]), Pass.ADAPTED)
        if ops.device.type == "cuda" and not ops.fallbacks & _NEEDED_FOR_GRAPHS:
            self._capture(
                list(Pass) if self._resident and "adapters" not in ops.fallbacks else [Pass.PLAIN]
            )

    def _capture(self, passes: list[Pass]) -> None:
        pool = torch.cuda.graph_pool_handle()

        def captured(
            work: Callable[..., Tensor], *inputs: object
        ) -> tuple[torch.cuda.CUDAGraph, Tensor]:
            graph = torch.cuda.CUDAGraph()
            # Other threads, NCCL's watchdog among them, may call CUDA meanwhile.
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                return graph, work(*inputs)

        for size in reversed(self.buckets):  # the smaller ones then fit in the largest's memory
            for kind in passes:
                self.decode(size, kind)  # loads kernels and makes cuBLAS's workspace, uncaptured
                batch = self._batch(kind, self._inputs[0, :size], self._inputs[1, :size])
                self._graphs[kind, size] = parts = [captured(self._hidden, batch)]
                if kind is not Pass.SCALING:
                    parts.append(captured(self._sample, parts[0][1], batch))

    def decode(self, size: int, kind: Pass = Pass.PLAIN, masks: AwaitMasks = pb.Masks) -> Tensor:
        """All of a pass in which every sequence has one token: what the graphs capture."""
        batch = self._batch(kind, self._inputs[0, :size], self._inputs[1, :size])
        hidden = self._hidden(batch)
        if kind is Pass.SCALING:
            return hidden
        self.slots.set_masks(masks())
        return self._sample(hidden, batch)

    def submit(self, step: pb.Step, masks: AwaitMasks = pb.Masks) -> Callable[[], pb.StepResult]:
        for new_sequence in step.new_sequences:
            self.slots.admit(new_sequence)
        if step.drafts:
            self.slots.set_drafts(list(step.drafts))
        count = self.slots.block_tables.shape[2]
        for slot, group, index, block in zip(*[iter(step.block_updates)] * 4, strict=True):
            table = (group // count * self.slots.spare + slot) * count + group % count
            step.blocks.extend((table, index, block))
        if step.blocks:
            self.slots.set_blocks(list(step.blocks))
        rows, kind, scalings = Rows.of(step), Pass.PLAIN, []
        if resident := self._resident:
            resident.apply(step)
            scalings = resident.gating.run(rows, lambda own: self._run(own, Pass.SCALING)[0])
            kind = Pass.ADAPTED if resident.any_in(rows.slots) else kind
        tops = [self.slots.top_logprobs[rows.slots[r]] for r in rows.wanted]
        return self._collect(self._run(rows, kind, masks, bool(step.drafts)), tops, scalings)

    def step(self, step: pb.Step) -> pb.StepResult:
        return self.submit(step)()

    def _run(
        self, rows: Rows, kind: Pass, masks: AwaitMasks = pb.Masks, drafted: bool = False
    ) -> list[Tensor]:
        count = len(rows.slots)
        sampled = kind is Pass.SCALING or len(rows.wanted) == count
        # A draft's few rows go through the graphs too, each as if it were a sequence.
        if not (sampled and (drafted or count == len(rows.chunks)) and count <= self.buckets[-1]):
            return self._mixed(rows, kind, masks)
        inputs = np.zeros(self._inputs.shape, np.int32)
        inputs[0] = self.slots.spare
        inputs[:, :count] = rows.slots, rows.positions
        self._inputs.copy_(staged(inputs, self._device), non_blocking=True)
        size = next(size for size in self.buckets if size >= count)
        if (kind, size) not in self._graphs:
            return [self.decode(size, kind, masks)[:count]]
        parts = self._graphs[kind, size]
        parts[0][0].replay()
        if kind is not Pass.SCALING:
            self.slots.set_masks(masks())
            parts[1][0].replay()
        return [parts[-1][1][:count]]

    def _mixed(self, rows: Rows, kind: Pass, masks: AwaitMasks = pb.Masks) -> list[Tensor]:
        most = attention.tile_tokens(self._decoder.heads)
        tiles = [
            (first + at, min(most, chunk.length - at))
            for first, chunk in rows.placed()
            for at in range(0, chunk.length, most)
        ]
        slots, positions, tile_table = (
            upload(np.array(values, np.int32), self._device)
            for values in (rows.slots, rows.positions, tiles)
        )
        hidden = self._hidden(self._batch(kind, slots, positions, tile_table))
        if kind is Pass.SCALING:
            return [hidden]
        self.slots.set_masks(masks())
        outs = []
        for at in range(0, len(rows.wanted), _HEAD_ROWS):
            picked = upload(np.array(rows.wanted[at : at + _HEAD_ROWS]), self._device)
            outs.append(
                self._sample(hidden[picked], self._batch(kind, slots[picked], positions[picked]))
            )
        return outs

    def _batch(
        self, kind: Pass, slots: Tensor, positions: Tensor, tiles: Tensor | None = None
    ) -> Batch:
        which = int(kind is Pass.SCALING)
        adapters = (
            self._resident.passes[which] if self._resident and kind is not Pass.PLAIN else None
        )
        return Batch(positions, slots, self.slots.block_tables[which], tiles, adapters)

    def _hidden(self, batch: Batch) -> Tensor:
        tokens = self.slots.tokens[batch.slots, batch.positions]
        return self._decoder.hidden(tokens, batch, self.cache, self._group)

    def _sample(self, hidden: Tensor, batch: Batch) -> Tensor:
        logits = self._group.gather(self._decoder.logits(hidden, batch), self._widths)
        out = batch.slots.new_zeros(len(hidden), self._out_width)
        if logits is not None:
            sample.sample(logits, self.slots.sampler, batch.slots, batch.positions, out)
        self._group.broadcast(out)
        sample.commit(out, self.slots.sampler, batch.slots, batch.positions)
        return out

    def _collect(
        self, outs: list[Tensor], tops: list[int], scalings: list[Tensor]
    ) -> Callable[[], pb.StepResult]:
        """Starts the copy to the host. Only what this returns waits for it, on another thread."""
        done = None
        if self._device.type == "cuda":
            outs = [out.to("cpu", non_blocking=True) for out in outs]  # into pinned memory
            scalings = [own.to("cpu", non_blocking=True) for own in scalings]
            done = torch.cuda.Event(blocking=True)
            done.record()

        def result() -> pb.StepResult:
            if done:
                done.synchronize()
            if not outs:
                return pb.StepResult()
            words = np.concatenate([out.numpy() for out in outs])
            ids, logprobs = words[:, ::2], words.view(np.float32)[:, 1::2]
            asked = np.arange(ids.shape[1] - 1) < np.array(tops)[:, None]
            return pb.StepResult(
                tokens=ids[:, 0].tolist(),
                logprobs=logprobs[:, 0].tolist(),
                top_ids=ids[:, 1:][asked].tolist(),
                top_logprobs=logprobs[:, 1:][asked].tolist(),
                scalings=torch.cat(scalings).tolist() if scalings else [],
            )

        return result
