"""The `cpu` back end: it implements `Ops` by recording calls to the C++ kernels in csrc/."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from shardline_shard.common import machine
from shardline_shard.common.errors import LoadError
from shardline_shard.ops.adapters import (
    MAX_ADAPTERS_PER_SEQUENCE,
    MAX_RANK,
    MAX_SLICES,
    MAX_XLORA_EXPERTS,
    AdapterTables,
    LoraTarget,
)
from shardline_shard.ops.cpu import _kernels
from shardline_shard.ops.cpu.dense import pack_dense
from shardline_shard.ops.cpu.limits import Cost, Limits
from shardline_shard.ops.cpu.memory import Arena, mapped
from shardline_shard.ops.cpu.packing import PackedMatrix, pack, pack_rotated
from shardline_shard.ops.cpu.recording import Recording
from shardline_shard.ops.cpu.torch_guard import TorchGuard
from shardline_shard.ops.interface import (
    BLOCK_SIZE,
    Activation,
    AttentionParams,
    Batch,
    Collectives,
    ConvParams,
    Experts,
    Heads,
    KvCache,
    KvFormat,
    Norm,
    Ops,
    QkNorm,
    Router,
    ScanParams,
)
from shardline_shard.ops.sampling import SAMPLING, SampleBatch, Samples
from shardline_shard.weights.rotated import ROTATION, SUB_BLOCK, RotatedWeight
from shardline_shard.weights.types import Weight, fuse, with_biases

ISA_VARIABLE = "SHARDLINE_CPU_ISA"

assert (BLOCK_SIZE, SAMPLING.itemsize) == (_kernels.BLOCK_SIZE, _kernels.SAMPLING_BYTES)
assert (
    MAX_ADAPTERS_PER_SEQUENCE,
    MAX_RANK,
    MAX_XLORA_EXPERTS,
    MAX_SLICES,
) == _kernels.ADAPTER_LIMITS


class CpuOps(Ops[list[PackedMatrix]]):
    """A forward operation computes nothing when it is called. It appends a native call to the
    current recording, and gives the buffer that this call will fill on each replay.

    Activations are contiguous float32. A matrix is a list of packed matrices whose outputs are
    concatenated, since the weights of a fused projection may differ in format. A row's result has
    the same bits whatever the batch and the thread count. Only one thread may record, replay or
    sample at a time.
    """

    _recording: Recording  # exists only during record()
    adapter_dtype = torch.float16

    def __init__(
        self, threads: int, isa: str | None = None, nodes: list[set[int]] | None = None
    ) -> None:
        """`nodes` has the CPUs of each NUMA node that the threads are divided among."""
        supported = _kernels.instruction_sets()
        isa = isa or os.environ.get(ISA_VARIABLE, "").lower() or supported[0]
        if isa not in supported:
            raise LoadError(
                f"{ISA_VARIABLE} is {isa!r}, but this processor runs {', '.join(supported)}"
            )
        self.name = f"cpu/{isa}"
        nodes = machine.numa_nodes(threads) if nodes is None else nodes
        self._device = _kernels.Device(isa, threads, [sorted(cpus) for cpus in nodes])
        self._arena = Arena(nodes)
        if self._device.has_int16_dot:
            self.compact_kv_type = "int16"
        self.fallbacks, self.kernel_choices = set(), {}

    @property
    def progress(self) -> int:
        return self._device.progress

    def limits(self) -> Limits:
        return Limits.of(self._device)

    @contextlib.contextmanager
    def profile(self) -> Iterator[dict[str, Cost]]:
        """Gives a dict that gets each operation's cost when the `with` block ends."""
        costs: dict[str, Cost] = {}
        self._device.start_profile()
        try:
            yield costs
        finally:
            costs.update({name: Cost(*cost) for name, cost in self._device.end_profile().items()})

    def quantize_rows(self, weights: Tensor, smoothing: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, depth = len(weights), len(smoothing) + -len(smoothing) % ROTATION
        codes, scales = torch.empty(rows, depth // 2, dtype=torch.uint8), torch.empty(rows)
        sub_scales = torch.empty(rows, depth // SUB_BLOCK, dtype=torch.int8)
        self._device.quantize(weights, smoothing, codes, sub_scales, scales)
        return codes, sub_scales, scales

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None = None) -> list[PackedMatrix]:
        return [
            pack(weight, weight_bias, self._device, self._arena)
            for weight, weight_bias in with_biases(fuse(parts), bias)
        ]

    def rotated_matrix(self, weight: RotatedWeight, bias: Tensor | None) -> list[PackedMatrix]:
        return [pack_rotated(weight, bias, self._device, self._arena)]

    def encoder_matrix(
        self, weight: Tensor, bias: Tensor | None, int8: bool = False
    ) -> list[PackedMatrix]:
        if not (int8 or self._device.has_int16_dot):
            return self.matrix([weight], bias)
        return [pack_dense(weight, bias, int8, self._device, self._arena)]

    def table(self, weight: Weight) -> list[PackedMatrix]:
        return [pack(weight, None, self._device, self._arena, "table")]

    def head_matrices(self, weights: Tensor) -> list[PackedMatrix]:
        return [pack(weight, None, self._device, self._arena) for weight in weights]

    def moe(
        self,
        router: Router,
        experts: Sequence[tuple[list[PackedMatrix], list[PackedMatrix]]],
        activation: Activation,
        gated: bool = True,
    ) -> Experts:
        # The router multiplies in floats, since a quantized input could select other experts.
        matrix = [pack(router.weight, router.bias, self._device, self._arena, "float matmul")]
        routing, correction, scales = router.routing, router.score_correction_bias, router.scales
        up, down = ([[packed.native for packed in expert[i]] for expert in experts] for i in (0, 1))
        intermediate_size = experts[0][1][0].inputs

        def forward(x: Tensor, router_input: Tensor) -> Tensor:
            logits, out = self.linear(router_input, matrix), self._recording.buffer(x.shape[1])
            # The workspace of Moe in csrc/kernels.h.
            widths = (1, 1, x.shape[1], 2 * intermediate_size, intermediate_size)
            workspace = [self._recording.buffer(routing.top_k * width) for width in widths]
            self._recording.keep(experts, correction, scales)
            self._recording.program.moe(
                up, down, x, logits, out, _kernels.Activation[activation],
                routing.sigmoid, routing.renormalize, correction, scales,
                routing.groups, routing.top_groups, gated, *workspace,
            )  # fmt: skip
            return out

        return forward

    def allocate_kv_memory(self, blocks: int, block_bytes: int) -> Tensor:
        return mapped((blocks, block_bytes), torch.uint8)

    def kv_cache_in(self, memory: Tensor, heads: Heads, format: KvFormat) -> KvCache:
        return KvCache(format, memory)

    def scan_state_shape(self, params: ScanParams) -> tuple[int, ...]:
        strips = -(-params.value_size // _kernels.SCAN_STRIP)
        return params.heads, strips, params.key_size, _kernels.SCAN_STRIP

    def allocate_state(self, blocks: int, shape: tuple[int, ...]) -> Tensor:
        return mapped((blocks, *shape), torch.float32)

    def record(self, forward: Callable[..., Tensor], *inputs: Tensor) -> Callable[[int], Tensor]:
        self._recording = recording = Recording(self._device, len(inputs[0]))
        try:
            recording.keep(inputs)
            with TorchGuard():  # type: ignore[no-untyped-call]
                out = forward(*inputs)
        finally:
            del self._recording

        # A step evicts torch's code from the processor's caches. Even a slice then takes tens of
        # microseconds, so each one is made only once.
        first_rows = cache(lambda rows: out[:rows])

        def replay(rows: int) -> Tensor:
            recording.replay(rows)
            return first_rows(rows)

        return replay

    def embed(
        self, table: list[PackedMatrix], ids: Tensor, first: int = 0, scale: float = 1
    ) -> Tensor:
        (packed,) = table
        assert packed.is_table
        out = self._recording.buffer(packed.inputs)
        self._recording.keep(packed)
        self._recording.program.embed(packed.native, ids, first, scale, out)
        return out

    def linear(self, x: Tensor, weight: list[PackedMatrix]) -> Tensor:
        assert x.shape[1] == weight[0].inputs and x.is_contiguous()
        out = self._recording.buffer(sum(packed.outputs for packed in weight))
        self._recording.keep(weight)
        self._recording.program.linear([packed.native for packed in weight], x, out)
        return out

    def head_linear(
        self,
        x: Tensor,
        weights: list[PackedMatrix],
        kept: int = 0,
        appended: Tensor | None = None,
    ) -> Tensor:
        heads, extra = len(weights), 0 if appended is None else appended.shape[1]
        out = self._recording.buffer(heads * (kept + weights[0].outputs) + extra)
        by_head = self._recording.buffer(heads * weights[0].inputs)
        self._recording.keep(weights)
        natives = [[packed.native] for packed in weights]
        self._recording.program.head_linear(natives, x, appended, out, by_head, kept)
        return out

    def apply_adapters(
        self, y: Tensor, x: Tensor | None, target: LoraTarget, batch: Batch, adapters: AdapterTables
    ) -> None:
        is_ids = x is not None and not x.is_floating_point()
        self._recording.keep(batch)
        self._recording.program.lora(
            y, None if is_ids else x, x if is_ids else None, target.inputs, target.first_id,
            target.layer, target.first_module, target.edges,
            adapters.pool, adapters.table, adapters.slot_adapters,
            batch.slots, adapters.weights, adapters.scalings,
        )  # fmt: skip

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        out = self._recording.buffer(residual.shape[1])
        self._recording.keep(norm)
        self._recording.program.add_norm(
            residual, delta, norm.weight, norm.bias, out, norm.eps, norm.layer_norm
        )
        return out

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        self._recording.program.add(x, y)
        return x

    def put_rows(self, x: Tensor, source: Tensor, index: Tensor, add: bool = False) -> Tensor:
        assert _are_contiguous(torch.float32, x, source[0]) and _are_contiguous(torch.int32, index)
        assert source.shape[1] == x.shape[1]
        self._recording.keep(source, index)
        self._recording.program.put_rows(x, source, index, add)
        return x

    def clamp(self, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        assert _are_contiguous(torch.float32, x, low, high)
        assert low.shape == high.shape == x.shape[1:]
        self._recording.keep(low, high)
        self._recording.program.clamp(x, low, high)
        return x

    def scale(self, x: Tensor, factor: float) -> Tensor:
        self._recording.program.scale(x, factor)
        return x

    def gate(self, x: Tensor, gate: Tensor, kind: Activation) -> Tensor:
        out = self._recording.buffer(x.shape[1])
        self._recording.program.activate(gate, x, out, _kernels.Activation[kind], None)
        return out

    def activate(
        self, x: Tensor, kind: Activation, gated: bool, gain: Tensor | None = None
    ) -> Tensor:
        x, up = x.chunk(2, 1) if gated else (x, None)
        out = self._recording.buffer(x.shape[1])
        self._recording.keep(gain)
        self._recording.program.activate(x, up, out, _kernels.Activation[kind], gain)
        return out

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        self._recording.program.soft_cap(x, cap)
        return x

    def mean_squares(self, qkv: Tensor, heads: Heads, widths: tuple[int, int]) -> Tensor:
        # If the first KV head is shared with the shard before, that shard counts it.
        out, size, shared = self._recording.buffer(2), heads.size, bool(heads.skipped)
        self._recording.program.mean_squares(
            qkv, out, heads.query * size, (heads.query + shared) * size, (heads.kv - shared) * size,
            1 / widths[0], 1 / widths[1],
        )  # fmt: skip
        return out

    def qk_norm(self, qkv: Tensor, heads: Heads, norm: QkNorm, means: Tensor | None) -> None:
        self._recording.keep(norm)
        self._recording.program.qk_norm(qkv, norm.weight, means, heads.query, heads.size, norm.eps)

    def rope(self, qkv: Tensor, heads: Heads, positions: Tensor, table: Tensor) -> None:
        self._recording.keep(table)
        count = min(heads.query + heads.kv, qkv.shape[1] // heads.size)  # there may be no keys
        self._recording.program.rope(qkv, count, heads.size, positions, table)

    def store_kv(
        self,
        qkv: Tensor,
        params: AttentionParams,
        cache: KvCache,
        batch: Batch,
        rope: Tensor | None = None,
    ) -> Tensor:
        """Only records RoPE, and the Hadamard transform of an integer cache.

        The kernel that `attend` records writes the cache, and takes the whole of `qkv` for that. If
        the RoPE comes directly before it, `Program::add` fuses the two.
        """
        if rope is not None:
            self.rope(qkv, params.heads, batch.rope_indices, rope)
        if cache.format.rotation:
            self._recording.program.hadamard(qkv, cache.format.rotation)
        return qkv

    def attend(
        self, queries: Tensor, params: AttentionParams, cache: KvCache, batch: Batch
    ) -> Tensor:
        heads, program = params.heads, self._recording.program
        out = self._recording.buffer(heads.query * heads.value_size)
        self._recording.keep(params, cache, batch)
        program.attention(
            queries, out, cache.data, _kernels.KvType[cache.format.name],
            batch.positions, batch.slots, batch.block_tables,
            heads.query, heads.kv, heads.size, heads.queries_per_kv, heads.skipped,
            params.scale, params.cap, params.window,
            params.sinks, params.slopes, params.kv_scales,
            heads.latent, params.stores_kv, params.boost, params.boost_period,
            batch.last_keys(params),
        )  # fmt: skip
        if cache.format.rotation:  # The values were stored rotated. A second rotation undoes it.
            program.hadamard(out, cache.format.rotation)
        return out

    def full_attention(
        self,
        qkv: Tensor,
        heads: Heads,
        scale: float,
        segments: Tensor,
        rope: Tensor | None = None,
        bias: Tensor | None = None,
        exact: bool = True,
    ) -> Tensor:
        assert qkv.shape[1] == heads.qkv_width and not heads.latent
        assert _are_contiguous(torch.float32, *(x for x in (qkv, rope, bias) if x is not None))
        assert _are_contiguous(torch.int32, segments)
        out = self._recording.buffer(heads.query * heads.size)
        self._recording.keep(segments, bias)
        if rope is not None:
            own_rows = torch.from_numpy(np.arange(len(qkv), dtype=np.int32))
            self._recording.keep(own_rows)
            self.rope(qkv, heads, own_rows, rope)
        self._recording.program.full_attention(
            qkv, out, segments, heads.query, heads.kv, heads.size, heads.queries_per_kv,
            heads.skipped, scale, bias, exact or not self._device.has_int16_dot,
        )  # fmt: skip
        return out

    def short_conv(self, x: Tensor, params: ConvParams, states: Tensor, batch: Batch) -> Tensor:
        kernel_size, channels = params.weight.shape
        assert batch.state_in is not None and batch.state_out is not None
        assert x.shape[1] >= (3 if params.gated else 1) * channels
        assert states.shape[1:] == (kernel_size - 1, channels)
        floats = [x, params.weight, states] + ([] if params.bias is None else [params.bias])
        assert _are_contiguous(torch.float32, *floats)
        assert _are_contiguous(torch.int32, batch.state_in, batch.state_out)
        out = self._recording.buffer(channels)
        self._recording.keep(params, states, batch)
        self._recording.program.short_conv(
            x,
            out,
            params.weight,
            params.bias,
            states,
            batch.state_in,
            batch.state_out,
            params.gated,
        )
        return out

    def scan(
        self, qkv: Tensor, gates: Tensor, params: ScanParams, states: Tensor, batch: Batch
    ) -> Tensor:
        assert batch.state_in is not None and batch.state_out is not None
        assert states.shape[1:] == self.scan_state_shape(params)
        assert _are_contiguous(torch.float32, qkv, states, params.decay_rates, params.step_bias)
        out = self._recording.buffer(params.heads * params.value_size)
        self._recording.keep(params, states, batch)
        self._recording.program.scan(
            qkv, gates, out, states, batch.state_in, batch.state_out,
            params.key_heads, params.key_size, params.value_size,
            params.decay_rates, params.step_bias, params.skip, *params.step_limits,
        )  # fmt: skip
        return out

    def all_reduce(self, x: Tensor, group: Collectives, exact: bool = False) -> Tensor:
        self._recording.keep(group)
        if group.native is not None:
            self._recording.program.all_reduce(group.native, x, exact)
        elif group.size > 1:
            memory = self._recording.memory_of(x)
            self._recording.call_python(lambda rows: group.all_reduce(memory[:rows], exact))
        return x

    def sample(self, logits: Tensor, batch: SampleBatch) -> Samples:
        out = Samples.zeros(batch)
        self._device.sample(
            logits.numpy(), batch.vocab,
            batch.slots, batch.positions, batch.settings.view(np.uint8), batch.history,
            batch.bias_starts, batch.bias_ids, batch.bias_values, batch.mask_of, batch.masks,
            out.tokens, out.logprobs, out.top_ids, out.top_logprobs,
        )  # fmt: skip
        return out


def _are_contiguous(dtype: torch.dtype, *tensors: Tensor) -> bool:
    return all(tensor.dtype == dtype and tensor.is_contiguous() for tensor in tensors)
