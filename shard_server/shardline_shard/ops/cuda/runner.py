"""Runs steps on a GPU. submit() only queues work; nothing in a step waits for the device."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.model.loaded import Model
from shardline_shard.ops.cuda.kernels import attention, sample
from shardline_shard.ops.cuda.seats import DeviceSeats, staged, upload
from shardline_shard.ops.interface import Batch
from shardline_shard.parallel.group import Group
from shardline_shard.runner import Rows

_HEAD_ROWS = 256  # rows of logits held at once
_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)


class CudaRunner:
    def __init__(self, model: Model, sizes: pb.Allocate, group: Group) -> None:
        decoder, spec, ops = model.decoder, model.decoder.spec, model.decoder.ops
        self._decoder, self._group, self._device = decoder, group, ops.device
        self._widths = [len(part) for part in decoder.vocab_parts]
        self._out_width = 2 + 2 * sizes.max_top_logprobs
        length, groups = sizes.max_sequence_tokens, len(model.layout.windows)
        self.seats = DeviceSeats(
            sizes.seats, length, sizes.vocab_size, spec.vocab_size, sizes.blocks, ops.device, groups
        )
        self.cache = model.cache(sizes.blocks + 1, length)

        self.buckets = [size for size in _BUCKETS if size < sizes.seats]
        self.buckets += [size for size in _BUCKETS if size >= sizes.seats][:1]
        # Seats, then positions. Each row starts aligned, which Triton compiles for.
        self._inputs = torch.zeros(2, _BUCKETS[-1], dtype=torch.int32, device=ops.device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        # The reference kernels among these read their batch on the host, which a graph cannot hold.
        if ops.device.type == "cuda" and not ops.fallbacks & {"graphs", "attention", "experts"}:
            self._capture()

    def _capture(self) -> None:
        self._inputs[0] = self.seats.spare
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(self.buckets):  # the smaller ones then fit in the largest's memory
            self.decode(size)  # loads kernels and makes cuBLAS's workspace, outside the capture
            graph = torch.cuda.CUDAGraph()
            # Other threads, NCCL's watchdog among them, may call CUDA meanwhile.
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                out = self.decode(size)
            self._graphs[size] = graph, out

    def decode(self, size: int) -> Tensor:
        """All of a step in which every sequence has one token: what a graph captures."""
        seats, positions = self._inputs[0, :size], self._inputs[1, :size]
        return self._sample(self._hidden(seats, positions, None), seats, positions)

    def submit(self, step: pb.Step) -> Callable[[], pb.StepResult]:
        for admission in step.admissions:
            self.seats.admit(admission)
        if step.blocks:
            self.seats.set_blocks(list(step.blocks))
        rows = Rows.of(step)
        count = len(rows.seats)
        if len(rows.wanted) == count == len(step.chunks) // 4 and count <= self.buckets[-1]:
            outs = [self._padded_decode(rows)[:count]]
        else:
            outs = self._mixed(rows, step)
        return self._collect(outs, [self.seats.top_logprobs[rows.seats[r]] for r in rows.wanted])

    def step(self, step: pb.Step) -> pb.StepResult:
        return self.submit(step)()

    def _padded_decode(self, rows: Rows) -> Tensor:
        inputs = np.zeros(self._inputs.shape, np.int32)
        inputs[0] = self.seats.spare
        inputs[:, : len(rows.seats)] = rows.seats, rows.positions
        self._inputs.copy_(staged(inputs, self._device), non_blocking=True)
        size = next(size for size in self.buckets if size >= len(rows.seats))
        if size not in self._graphs:
            return self.decode(size)
        graph, out = self._graphs[size]
        graph.replay()
        return out

    def _mixed(self, rows: Rows, step: pb.Step) -> list[Tensor]:
        most, first = attention.tile_tokens(self._decoder.heads), 0
        tiles = []
        for count in step.chunks[2::4]:
            tiles += [(first + at, min(most, count - at)) for at in range(0, count, most)]
            first += count
        seats, positions, tile_table = (
            upload(np.array(values, np.int32), self._device)
            for values in (rows.seats, rows.positions, tiles)
        )
        hidden = self._hidden(seats, positions, tile_table)
        outs = []
        for at in range(0, len(rows.wanted), _HEAD_ROWS):
            picked = upload(np.array(rows.wanted[at : at + _HEAD_ROWS]), self._device)
            outs.append(self._sample(hidden[picked], seats[picked], positions[picked]))
        return outs

    def _hidden(self, seats: Tensor, positions: Tensor, tiles: Tensor | None) -> Tensor:
        batch = Batch(positions, seats, self.seats.block_tables, tiles)
        tokens = self.seats.tokens[seats, positions]
        return self._decoder.hidden(tokens, batch, self.cache, self._group)

    def _sample(self, hidden: Tensor, seats: Tensor, positions: Tensor) -> Tensor:
        logits = self._group.gather(self._decoder.logits(hidden), self._widths)
        out = seats.new_zeros(len(seats), self._out_width)
        if logits is not None:
            sample.sample(logits, self.seats, seats, positions, out)
        self._group.broadcast(out)
        sample.commit(out, self.seats, seats, positions)
        return out

    def _collect(self, outs: list[Tensor], tops: list[int]) -> Callable[[], pb.StepResult]:
        """Starts the copy to the host. Only what this returns waits for it, on another thread."""
        done = None
        if self._device.type == "cuda":
            outs = [out.to("cpu", non_blocking=True) for out in outs]  # into pinned memory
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
            )

        return result
