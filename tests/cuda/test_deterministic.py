"""With --deterministic, a row's result has the same bits in any batch."""

import random

import pytest
import torch

from shardline_proto import shard_pb2 as pb
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.ops.cuda import CudaOps
from shardline_shard.ops.cuda.kernels import attention
from shardline_shard.ops.cuda.kernels.attention_plan import KV_PARTITION
from shardline_shard.ops.interface import Batch, CudaSettings, Heads, KvFormat
from shardline_shard.ops.sampling import GREEDY
from shardline_shard.runner import device
from shardline_shard.runner.load import load
from support import families, tensor_cores
from support.cases import LONG, attention_variants, moe

SETTINGS = CudaSettings(deterministic=True)


@pytest.fixture(autouse=True)
def dots_in_order(monkeypatch):
    tensor_cores.install(monkeypatch)


@pytest.fixture
def ops(ops):
    return CudaOps(ops.device, ops.dtype, SETTINGS)


@pytest.mark.parametrize(
    ("kind", "variant"),
    [
        (None, "plain"),
        pytest.param(None, "cap, slopes", marks=LONG),
        pytest.param("int8", "window, sinks", marks=LONG),
    ],
)
def test_attention_split_or_whole_in_prefill_or_decode(ops, kind, variant):
    heads, length = Heads(4, 1, 32, 4), 2 * KV_PARTITION + 40
    params = attention_variants(heads, ops.device)[variant]
    format = KvFormat.of(kind or str(ops.dtype).removeprefix("torch."), heads.size)
    cache = ops.allocate_kv_cache(length // 16 + 1, heads, format)
    cache.data.copy_(torch.randn(cache.data.shape) * (50 if kind else 1))
    if kind:
        cache.scales.fill_(0.01)
    qkv = torch.randn(length, 6 * heads.size).to(ops.device, ops.dtype)

    def last_row(count, tiles, num_sms):
        def ints(values):
            return torch.tensor(values, dtype=torch.int32, device=ops.device)

        positions, table = ints(range(length - count, length)), ints([range(length // 16 + 1)])
        batch = Batch(positions, positions * 0, table, tiles and ints(tiles))
        ops._num_sms = num_sms
        result = ops.attend(qkv[-count:], params, cache, batch)[-1]
        (plan,) = batch.attention_plans.values()
        return result, int(plan[len(tiles or positions) - 1, 6])

    size = attention.tile_tokens(heads)
    runs = [
        last_row(1, None, 8),
        last_row(3, None, 1),
        last_row(size + 5, [[0, size], [size, 5]], 1),
        last_row(size, [[0, size]], 8),
    ]
    assert {splits for _, splits in runs} == ({1} if "window" in variant else {1, 3})
    for result, _ in runs:
        torch.testing.assert_close(result, runs[0][0], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["float", pytest.param("fp4", marks=LONG)])
def test_experts(ops, name):
    forward, x = moe(ops, name), torch.randn(90, 96).to(ops.device, ops.dtype)
    assert torch.equal(forward(x[-1:])[0], forward(x)[-1])


@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        ("qwen3", "int4"),
        *(pytest.param(n, None, marks=LONG) for n in ("qwen3", "gpt_oss", "minimax_m2", "gemma2")),
    ],
)
def test_a_sequence_alone_and_in_other_chunks_among_others(tmp_path, dtype, family, quantize):
    families.write(family, tmp_path, **({"num_hidden_layers": 1} if quantize else {}))
    model = load(tmp_path, dtype, quantize, "cuda", cuda_settings=SETTINGS)
    groups, rng = len(model.layout.windows), random.Random(0)
    prompts = [rng.choices(range(400), k=length) for length in (11, 30, 3)]
    config = pb.Allocate(
        blocks=6 * groups, slots=4, max_sequence_tokens=32, max_step_tokens=64, vocab_size=400
    )

    def outputs_of_the_first(*steps):
        """Each step lists its chunks as (slot, start, length)."""
        runner = device.runner(model, config, TensorParallelGroup())
        step, found = pb.Step(), []
        for slot, prompt in enumerate(prompts):
            step.new_sequences.add(
                slot=slot, tokens=prompt, prompt_length=len(prompt), sampling=GREEDY
            )
            for table in range(2 * groups):
                step.block_updates.extend((slot, *divmod(table, 2), 2 * groups * slot + table))
        for chunks in steps:
            step.chunks.extend(n for chunk in chunks for n in (*chunk, chunk[2]))
            result, step = runner.step(step), pb.Step()
            slots = [slot for slot, _, length in chunks for _ in range(length)]
            rows = zip(slots, result.tokens, result.logprobs, strict=True)
            found += [output for slot, *output in rows if slot == 0]
        return found

    alone = outputs_of_the_first([(0, 0, 11)], [(0, 11, 1)], [(0, 12, 1)])
    assert alone == outputs_of_the_first(
        [(2, 0, 3), (0, 0, 1)],
        [(0, 1, 10), (2, 3, 1)],
        [(1, 0, 30), (0, 11, 1)],
        [(2, 4, 1), (1, 30, 1), (0, 12, 1)],
    )
