"""Compares each kernel, and a graph replay, with its reference on the model's own shapes."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.common.errors import LoadError
from shardline_shard.layers.attention import Attention
from shardline_shard.layers.context import Linear
from shardline_shard.layers.delta_net import DeltaNet
from shardline_shard.layers.latent_attention import LatentAttention
from shardline_shard.layers.mamba2 import Mamba2
from shardline_shard.layers.mlp import MlpSpec
from shardline_shard.layers.moe import Moe, MoeSpec
from shardline_shard.layers.rope import Rope
from shardline_shard.layers.short_conv import ShortConv
from shardline_shard.models.loaded import Model
from shardline_shard.ops.adapters import (
    MAX_ADAPTERS_PER_SEQUENCE,
    MAX_XLORA_EXPERTS,
    AdapterTables,
    LoraTarget,
)
from shardline_shard.ops.cuda import CudaOps
from shardline_shard.ops.cuda.kernels import sample
from shardline_shard.ops.cuda.kernels.attention import tile_tokens
from shardline_shard.ops.cuda.packing import Packed
from shardline_shard.ops.cuda.trial import TOLERANCE, row_error
from shardline_shard.ops.interface import (
    BLOCK_SIZE,
    CONTINUE_STATE,
    NO_BLOCK,
    ZERO_STATE,
    AttentionParams,
    Batch,
    Ops,
)
from shardline_shard.ops.sampling import GREEDY
from shardline_shard.runner import cuda_graphs, warm_up
from shardline_shard.runner.cuda import CudaRunner
from shardline_shard.runner.cuda_slots import DeviceSlots
from shardline_shard.runner.device import is_usable
from shardline_shard.runner.host_slots import HostSlots

log = logging.getLogger(__name__)

_KERNELS = (
    "norm",
    "activation",
    "linear",
    "head_linear",
    "experts",
    "adapters",
    "attention",
    "full_attention",
    "put_rows",
    "short_conv",
    "scan",
    "sampling",
    "graphs",
)


def self_check(model: Model, strict: bool) -> None:
    """Adds each kernel that fails to the back end's `fallbacks`. If `strict`, it raises instead."""
    checks, quantized_kv = _Checks(model), not model.kv_format.dtype.is_floating_point
    by_name = {name: getattr(checks, name) for name in _KERNELS}
    run_checks(model.decoder.ops, by_name, strict, quantized_kv)


def run_checks(
    ops: Ops[Any],
    checks: Mapping[str, Callable[[], Iterator[Tensor]]],
    strict: bool,
    quantized_kv: bool = False,
) -> None:
    """Runs each check twice: with the kernel of that name, and with plain torch in its place."""
    for name, check in checks.items():
        if name in ops.fallbacks:
            continue
        try:
            ours = _run(check)
            with _falling_back(ops.fallbacks, name):
                theirs = _run(check)
            for a, b in zip(ours, theirs, strict=True):
                error = row_error(a, b)
                # In a quantized cache, the last bit can round a key to another level.
                if not error < TOLERANCE * (15 if quantized_kv and name == "attention" else 1):
                    raise ArithmeticError(f"its result is off by {error:.2g} of its size")
        except torch.OutOfMemoryError:
            raise LoadError(
                "the GPU has too little memory left after loading the model; "
                "use --quantize int4 or more shards"
            ) from None
        except Exception as error:  # a compiler or a driver can fail in any way
            if ops.device in cuda_graphs.broken_devices:
                raise  # a rejected capture, whose message says what to do
            problem = (
                f"the CUDA back end's {name} failed its self-check ({str(error).strip()[-300:]})"
            )
            if strict or not is_usable(ops.device):
                flag = "--cuda-graphs 0" if name == "graphs" else "--kernels reference"
                raise LoadError(f"{problem}; pass {flag}") from None
            log.warning("SLOW: %s; using plain torch in its place", problem)
            ops.fallbacks.add(name)


def _run(check: Callable[[], Iterator[Tensor]]) -> list[Tensor]:
    torch.manual_seed(0)
    return [result.float().cpu() for result in check()]


@contextlib.contextmanager
def _falling_back(fallbacks: set[str], name: str) -> Iterator[None]:
    fallbacks.add(name)
    try:
        yield
    finally:
        fallbacks.remove(name)


class _Checks:
    """Each method yields results that must be the same with its kernel and with plain torch."""

    def __init__(self, model: Model) -> None:
        assert isinstance(model.decoder.ops, CudaOps)
        self._model, self._decoder, self._ops = model, model.decoder, model.decoder.ops
        self._compiled = not triton.knobs.runtime.interpret  # the interpreter gets small cases
        self._spec, find = model.decoder.spec, model.decoder.find
        self._attentions: list[Attention | LatentAttention]
        self._attentions = [*find(Attention), *find(LatentAttention)]
        self._scans: list[DeltaNet | Mamba2] = [*find(DeltaNet)[:1], *find(Mamba2)[:1]]

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(self._ops.device, self._ops.dtype)

    def _ints(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._ops.device)

    def norm(self) -> Iterator[Tensor]:
        residual, delta = (self._random(3, self._spec.hidden_size) for _ in range(2))
        residual = residual.float()
        yield self._ops.add_norm(residual, delta, self._decoder.final_norm)
        yield residual
        if isinstance(first := self._attentions[0], Attention) and (norm := first.qk_norm):
            ops, heads = self._ops, first.params.heads
            qkv = self._random(3, heads.qkv_width)
            ops.qk_norm(qkv, heads, norm, norm.widths and ops.mean_squares(qkv, heads, norm.widths))
            yield qkv
        if tower := self._model.tower:
            residual = self._random(3, tower.block_spec.hidden_size).float()
            yield self._ops.add_norm(residual, None, tower.blocks[0].attention_norm)

    def activation(self) -> Iterator[Tensor]:
        kinds = {(mlp.activation, len(mlp.up) == 2) for mlp in self._spec.layers(MlpSpec)}
        kinds |= {(moe.activation, len(moe.up) == 2) for moe in self._spec.layers(MoeSpec)}
        if tower := self._model.tower:
            kinds.add((tower.blocks[0].activation, tower.blocks[0].gated))
        for kind, gated in sorted(kinds):
            yield self._ops.activate(self._random(3, 2 * 1031), kind, gated)
        yield self._ops.gate(self._random(3, 1040)[:, 9:], self._random(3, 1), "sigmoid")

    def linear(self) -> Iterator[Tensor]:
        """One quantized matrix of each shape and format."""
        matrices = [linear.weight for linear in self._decoder.find(Linear)]
        for block in self._model.tower.blocks[:1] if self._model.tower else ():
            matrices += [linear.matrix for linear in (block.qkv, block.out, block.up, block.down)]
        kinds = {
            (weight.shape, weight.bits, weight.group, part.bias is None): part
            for matrix in matrices
            for part in matrix
            if isinstance(weight := part.weight, Packed)
        }
        for part in kinds.values():
            for rows in (1, 19, 33, 65, 300) if self._compiled else (2,):
                yield self._ops.linear(self._random(rows, part.weight.shape[1]), [part])

    def head_linear(self) -> Iterator[Tensor]:
        for layer in self._decoder.find(LatentAttention)[:1]:
            heads, _, inputs = layer.key_matrices.shape
            x, key = self._random(35, heads * (16 + inputs)), self._random(35, 80)
            yield self._ops.head_linear(x, layer.key_matrices, 16, key)

    def experts(self) -> Iterator[Tensor]:
        for moe in self._decoder.find(Moe)[:1]:
            for rows in (1, 33, 600) if self._compiled else (1,):
                yield moe.run(
                    self._random(rows, moe.width), self._random(rows, self._spec.hidden_size)
                )

    def adapters(self) -> Iterator[Tensor]:
        """An X-LoRA with a gain and a shift, which takes every path of the kernels."""
        out = self._attentions[0].out.target
        target = LoraTarget(0, 0, out.widths, out.inputs)
        pool = self._random(33 * (max(target.inputs, *target.widths) + 32)) / 8
        slot_adapters = self._ints([[[0, 0, 0]] + [[-1, 0, 0]] * (MAX_ADAPTERS_PER_SEQUENCE - 1)])
        weights, scalings = (
            self._random(1, MAX_ADAPTERS_PER_SEQUENCE).float(),
            self._random(3, 1, MAX_XLORA_EXPERTS).float(),
        )
        adapters = AdapterTables(
            pool, self._ints([[[0, 1, 2, 3, 32, 8]]]), slot_adapters, weights, scalings
        )
        slots = self._ints([0] * 3)
        for tiles in (None, self._ints([[0, 3]]))[not self._compiled :]:
            y, x = self._random(3, *target.widths), self._random(3, target.inputs)
            self._ops.apply_adapters(y, x, target, Batch(slots, slots, slots, tiles), adapters)
            yield y

    def attention(self) -> Iterator[Tensor]:
        kinds = {
            (
                layer.params.heads,
                layer.params.window,
                layer.params.sees_ahead,
                not layer.rope,
            ): layer
            for layer in self._attentions
            if layer.params.stores_kv  # the others differ only in what they leave out
        }
        for layer in kinds.values():
            yield from self._attend(layer.params, layer.rope)

    def _attend(self, params: AttentionParams, rope_spec: Rope | None) -> Iterator[Tensor]:
        """Prefills a long and a short prompt, decodes both, then runs a long draft."""
        ops, heads, tile_size = self._ops, params.heads, tile_tokens(params.heads)
        long, many = (2100, 300) if self._compiled else (18, 2)
        blocks = -(-(long + many + 1) // BLOCK_SIZE)
        cache = ops.allocate_kv_cache(2 * blocks, heads, self._model.kv_format)
        cache.data.view(torch.uint8).fill_(255)  # NaN
        tables = self._ints(torch.randperm(2 * blocks).view(2, -1).tolist())
        rope = rope_spec.table(long + many + 1).to(ops.device) if rope_spec else None
        for runs, tiled in [
            ([(0, 0, long)], True),
            ([(1, 0, 3)], True),
            ([(0, long, 1), (1, 3, 1)], False),
            ([(0, long + 1, many)], False),
        ]:
            places = [(slot, start + i) for slot, start, count in runs for i in range(count)]
            slots, positions = (self._ints(column) for column in zip(*places, strict=True))
            tiles = [
                (at, min(tile_size, len(places) - at)) for at in range(0, len(places), tile_size)
            ]
            batch = Batch(positions, slots, tables, self._ints(tiles) if tiled else None)
            if self._model.tower and tiled:  # as if the whole chunk were one image
                last = positions[-1:].repeat(len(places))
                batch = replace(batch, rope_rows=positions // 2, last_visible=last)
            qkv = self._random(len(places), heads.qkv_width)
            yield ops.attend(ops.store_kv(qkv, params, cache, batch, rope), params, cache, batch)

    def full_attention(self) -> Iterator[Tensor]:
        if tower := self._model.tower:
            block, rows = tower.blocks[0], 300 if self._compiled else 9
            segments = self._ints([[0, 2]] * 2 + [[2, rows]] * (rows - 2))
            qkv, rope = self._random(rows, block.heads.qkv_width), None
            if tower.rope_frequencies is not None:
                rope = self._random(rows, block.heads.size).float() / 2
            yield self._ops.full_attention(qkv, block.heads, block.heads.size**-0.5, segments, rope)

    def put_rows(self) -> Iterator[Tensor]:
        if tower := self._model.tower:
            width = tower.hidden_size
            source = self._random(4, tower.token_bytes // 4).float()[:, -width:]
            for add in False, True:
                x = self._random(3, width).float()
                yield self._ops.put_rows(x, source, self._ints([3, -1, 0]), add)

    def _two_sequences(self) -> Batch:
        """A new sequence of two rows, and one of three that overwrites the state it starts from."""
        state_in = self._ints([ZERO_STATE, CONTINUE_STATE, 1, CONTINUE_STATE, CONTINUE_STATE])
        state_out = self._ints([NO_BLOCK, 0, NO_BLOCK, NO_BLOCK, 1])
        unused = torch.zeros_like(state_in)
        return Batch(unused, unused, unused, state_in=state_in, state_out=state_out)

    def short_conv(self) -> Iterator[Tensor]:
        gated = [layer.params for layer in self._decoder.find(ShortConv)[:1]]
        for params in gated + [layer.conv for layer in self._scans]:
            taps, channels = params.weight.shape
            states, x = self._random(2, taps - 1, channels).float(), self._random(5, 3 * channels)
            yield self._ops.short_conv(x, params, states, self._two_sequences())
            yield states.flatten(1)

    def scan(self) -> Iterator[Tensor]:
        for layer in self._scans:
            params, states = layer.scan, self._random(2, *layer.cache_spec.shapes[1]).float()
            qkv = self._random(5, layer.conv.weight.shape[1])
            gates = self._random(5, params.heads * (2 if params.skip is None else 1))
            yield self._ops.scan(qkv, gates, params, states, self._two_sequences())
            yield states.flatten(1)

    def sampling(self) -> Iterator[Tensor]:
        ops, vocab = self._ops, self._spec.vocab_size
        # A few likely tokens, so that rounding cannot move a draw from one to another.
        logits = self._random(3, vocab) - 30
        logits[:, torch.randperm(vocab)[:12].tolist()] += 30
        wanted = int(logits[2].argmax())
        settings = [
            {"temperature": 0},
            {"temperature": 1.3, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.9},
            {"temperature": 1, "frequency_penalty": 2, "logit_bias": {0: 1}, "min_tokens": 9},
        ]
        host, device = HostSlots(3, 8, vocab), DeviceSlots(3, 8, vocab, vocab, 0, ops.device)
        for slot, fields in enumerate(settings):
            sampling = pb.Sampling()
            sampling.CopyFrom(GREEDY)
            sampling.MergeFrom(pb.Sampling(seed=2**63 + slot, top_logprobs=2, **fields))  # type: ignore[arg-type]
            for table in (host, device):
                table.admit(
                    pb.NewSequence(
                        slot=slot, tokens=[0, wanted], prompt_length=1, sampling=sampling
                    )
                )
        if "sampling" in ops.fallbacks:
            samples = ops.sample(logits, host.sample_batch([0, 1, 2], [2] * 3))
            ids = torch.from_numpy(np.column_stack([samples.tokens, samples.top_ids]))
            logprobs = torch.from_numpy(np.column_stack([samples.logprobs, samples.top_logprobs]))
        else:
            out = self._ints([[0] * 6] * 3)
            sample.sample(logits, device.sampler, self._ints([0, 1, 2]), self._ints([1] * 3), out)
            ids, logprobs = out[:, ::2], out.view(torch.float32)[:, 1::2]
        yield from (torch.nn.functional.one_hot(ids.long(), vocab), logprobs)

    def graphs(self) -> Iterator[Tensor]:
        if self._ops.device.type != "cuda" or "sampling" in self._ops.fallbacks:
            return
        tables = list(product(range(3), range(len(self._model.layout.windows))))
        config = warm_up.config(self._model, slots=4, step_tokens=16, blocks=len(tables))
        config.state_blocks = 3
        runner = CudaRunner(self._model, config, warm_up.DryRunGroup(self._model))
        new_sequences = [
            pb.NewSequence(
                slot=slot, tokens=range(slot, slot + 4), prompt_length=4, sampling=GREEDY
            )
            for slot in range(3)
        ]
        blocks = [n for block, table in enumerate(tables) for n in (*table, 0, block)]
        step = pb.Step(new_sequences=new_sequences, block_updates=blocks)
        for start, end in (0, 4), (4, 5), (5, 6):
            for slot in range(3):
                step.chunks.extend((slot, start, end - start, 1))
                if (group := self._model.layout.state_group) is not None:
                    step.state_reads.extend((slot, group, slot) if start else ())
                    step.state_writes.extend((slot, group, end, slot))
            result, step = runner.step(step), pb.Step()
            yield torch.tensor(list(result.logprobs)) - 1  # away from 0, as errors are relative
