"""Compares each kernel, and a graph replay, with its reference on the model's own shapes."""

import contextlib
import logging
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.common.errors import LoadError
from shardline_shard.models.decoder import Mlp
from shardline_shard.models.loaded import Model
from shardline_shard.models.rope import Rope
from shardline_shard.ops.adapters import (
    MAX_ADAPTERS_PER_SEQUENCE,
    MAX_XLORA_EXPERTS,
    AdapterTables,
    LoraTarget,
)
from shardline_shard.ops.cuda import CudaOps
from shardline_shard.ops.cuda.kernels import quantized, sample
from shardline_shard.ops.cuda.kernels.attention import tile_tokens
from shardline_shard.ops.cuda.packing import Packed
from shardline_shard.ops.interface import BLOCK_SIZE, AttentionParams, Batch
from shardline_shard.ops.sampling import GREEDY
from shardline_shard.runner import warm_up
from shardline_shard.runner.cuda import CudaRunner
from shardline_shard.runner.cuda_slots import DeviceSlots
from shardline_shard.runner.device import works
from shardline_shard.runner.host_slots import HostSlots

_TOLERANCE = 0.02  # of a row's norm; bfloat16's rounding gives about 0.004

log = logging.getLogger(__name__)


def self_check(model: Model, strict: bool) -> None:
    """Puts what fails in the back end's `fallbacks`, or if strict raises."""
    checks, ops = _Checks(model), model.decoder.ops
    coarse = not model.kv.dtype.is_floating_point  # then a last bit can change a key's code
    for name in (
        "norm",
        "activation",
        "linear",
        "experts",
        "adapters",
        "attention",
        "sampling",
        "graphs",
    ):
        try:
            ours = _run(getattr(checks, name))
            with _falling_back(ops.fallbacks, name):
                theirs = _run(getattr(checks, name))
            for a, b in zip(ours, theirs, strict=True):
                error = float(((a - b).norm(dim=-1) / b.norm(dim=-1).clamp(min=1e-6)).max())
                if not error < _TOLERANCE * (15 if coarse and name == "attention" else 1):
                    raise ArithmeticError(f"its result is off by {error:.2g} of its size")
        except Exception as error:  # a compiler or a driver can fail in any way
            problem = (
                f"the CUDA back end's {name} failed its self-check ({str(error).strip()[-300:]})"
            )
            if strict or not works(ops.device):
                raise LoadError(f"{problem}; pass --kernels reference") from None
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
    """Each yields results that must be the same with its kernel and without."""

    def __init__(self, model: Model) -> None:
        assert isinstance(model.decoder.ops, CudaOps)
        self._model, self._decoder, self._ops = model, model.decoder, model.decoder.ops
        self._real = self._ops.device.type == "cuda"  # the interpreter gets small cases
        self._spec, self._layer = model.decoder.spec, model.decoder.layers[0]

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(self._ops.device, self._ops.dtype)

    def _ints(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._ops.device)

    def norm(self) -> Iterator[Tensor]:
        residual, delta = (self._random(3, self._spec.hidden_size) for _ in range(2))
        residual = residual.float()
        yield self._ops.add_norm(residual, delta, self._layer.attention_norm)
        yield residual
        if norm := self._layer.qk_norm:
            ops, heads = self._ops, self._decoder.heads
            qkv = self._random(3, (heads.query + 2 * heads.kv) * heads.size)
            ops.qk_norm(qkv, heads, norm, norm.widths and ops.mean_squares(qkv, heads, norm.widths))
            yield qkv

    def activation(self) -> Iterator[Tensor]:
        gated = len(self._spec.names.mlp_in) == 2
        yield self._ops.activate(self._random(3, 2 * 1031), self._spec.activation, gated)

    def linear(self) -> Iterator[Tensor]:
        matrices = [self._decoder.head]
        for layer in self._decoder.layers:
            matrices += [layer.qkv, layer.attention_out]
            matrices += [layer.mlp.up, layer.mlp.down] if isinstance(layer.mlp, Mlp) else []
        kinds = {
            (
                weight.shape,
                weight.depth,
                weight.bits,
                weight.group,
                weight.zero_step,
                part.bias is None,
            ): part
            for matrix in matrices
            for part in matrix
            if isinstance(weight := part.weight, Packed)
        }
        for part in kinds.values():
            for rows in (1, 19, 33, quantized.FUSED_ROWS + 1) if self._real else (2,):
                yield self._ops.linear(self._random(rows, part.weight.shape[1]), [part])

    def experts(self) -> Iterator[Tensor]:
        mixtures = [x.mlp for x in self._decoder.layers if not isinstance(x.mlp, Mlp)]
        for moe in mixtures[:1]:
            for rows in (1, 33, 600) if self._real else (1,):
                yield moe(self._random(rows, self._spec.hidden_size))

    def adapters(self) -> Iterator[Tensor]:
        """One of every kind of change, over a random pool."""
        own = self._decoder.sites.layers[0].attention_out
        site = LoraTarget(0, 0, own.widths, own.inputs)
        pool = self._random(33 * (max(site.inputs, *site.widths) + 32)) / 8
        terms = self._ints([[[0, 0, 0]] + [[-1, 0, 0]] * (MAX_ADAPTERS_PER_SEQUENCE - 1)])
        weights, scalings = (
            self._random(1, MAX_ADAPTERS_PER_SEQUENCE).float(),
            self._random(3, 1, MAX_XLORA_EXPERTS).float(),
        )
        adapters = AdapterTables(
            pool, self._ints([[[0, 1, 2, 3, 32, 8]]]), terms, weights, scalings
        )
        slots = self._ints([0] * 3)
        for tiles in (None, self._ints([[0, 3]]))[not self._real :]:
            y, x = self._random(3, *site.widths), self._random(3, site.inputs)
            self._ops.adapt(y, x, site, Batch(slots, slots, slots, tiles), adapters)
            yield y

    def attention(self) -> Iterator[Tensor]:
        pairs = zip(self._spec.layers, self._decoder.layers, strict=True)
        for spec, layer in {spec.window: (spec, layer) for spec, layer in pairs}.values():
            yield from self._attend(layer.attention, spec.rope)

    def _attend(self, attention: AttentionParams, rotation: Rope | None) -> Iterator[Tensor]:
        """Two ragged prompts, then their next tokens, few and many at a time."""
        ops, heads, most = self._ops, self._decoder.heads, tile_tokens(self._decoder.heads)
        long, many = (2100, 300) if self._real else (18, 2)
        blocks = -(-(long + many + 1) // BLOCK_SIZE)
        pages = ops.allocate_kv_cache(2 * blocks, heads, self._model.kv)
        pages.data.view(torch.uint8).fill_(255)  # NaN
        tables = self._ints(torch.randperm(2 * blocks).view(2, -1).tolist())
        rope = rotation.table(long + many + 1).to(ops.device) if rotation else None
        for runs, tiled in [
            ([(0, 0, long)], True),
            ([(1, 0, 3)], True),
            ([(0, long, 1), (1, 3, 1)], False),
            ([(0, long + 1, many)], False),
        ]:
            places = [(slot, start + i) for slot, start, count in runs for i in range(count)]
            slots, positions = (self._ints(column) for column in zip(*places, strict=True))
            tiles = [(at, min(most, len(places) - at)) for at in range(0, len(places), most)]
            batch = Batch(positions, slots, tables, self._ints(tiles) if tiled else None)
            qkv = self._random(len(places), (heads.query + 2 * heads.kv) * heads.size)
            yield ops.attention(qkv, attention, pages, batch, rope)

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
        for slot, own in enumerate(settings):
            sampling = pb.Sampling()
            sampling.CopyFrom(GREEDY)
            sampling.MergeFrom(pb.Sampling(seed=2**63 + slot, top_logprobs=2, **own))  # type: ignore[arg-type]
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
        if not self._real or "sampling" in self._ops.fallbacks:
            return
        tables = 3 * len(self._model.layout.windows)
        sizes = warm_up.sizes(self._model, slots=4, step_tokens=16, blocks=tables)
        runner = CudaRunner(self._model, sizes, warm_up.DryRunGroup(self._model))
        new_sequences = [
            pb.NewSequence(
                slot=slot, tokens=range(slot, slot + 4), prompt_length=4, sampling=GREEDY
            )
            for slot in range(3)
        ]
        blocks = [n for table in range(tables) for n in (table, 0, table)]
        chunks = [n for slot in range(3) for n in (slot, 0, 4, 1)]
        runner.step(pb.Step(new_sequences=new_sequences, blocks=blocks, chunks=chunks))
        for position in (4, 5):
            result = runner.step(
                pb.Step(chunks=[n for slot in range(3) for n in (slot, position, 1, 1)])
            )
            yield torch.tensor(list(result.logprobs)) - 1  # away from 0, as errors are relative
