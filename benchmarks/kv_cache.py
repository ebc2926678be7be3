"""Perplexity with each type of KV cache: python benchmarks/kv_cache.py [MODEL]"""

import dataclasses
import math
import statistics
import sys
from itertools import product

from shardline import _hub
from shardline._bench.workloads import Prompts
from shardline._cli.flags import DEFAULT_MODEL
from shardline_proto import shard_pb2 as pb
from shardline_router.text.tokenizer import Tokenizer
from shardline_shard.common import machine
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loaded import Model
from shardline_shard.models.loader import load
from shardline_shard.ops.interface import BLOCK_SIZE, KvFormat
from shardline_shard.ops.sampling import GREEDY
from shardline_shard.runner.host import HostRunner

PASSAGES, LENGTH = 4, 1024


def perplexity(model: Model, passages: list[list[int]]) -> float:
    tables = list(product(range(len(model.layout.windows)), range(LENGTH // BLOCK_SIZE)))
    config = pb.Allocate(
        blocks=len(tables),
        slots=1,
        max_sequence_tokens=LENGTH,
        max_step_tokens=LENGTH,
        vocab_size=model.decoder.spec.vocab_size,
    )
    runner, logprobs = HostRunner(model, config, TensorParallelGroup()), []
    for passage in passages:
        step = pb.Step(
            new_sequences=[pb.NewSequence(tokens=passage, prompt_length=LENGTH, sampling=GREEDY)],
            block_updates=[n for block, entry in enumerate(tables) for n in (0, *entry, block)],
            chunks=[0, 0, LENGTH - 1, LENGTH - 1],
        )
        logprobs += runner.step(step).logprobs
    return math.exp(-statistics.fmean(logprobs))


def main(model_id: str = DEFAULT_MODEL) -> None:
    path = _hub.resolve(model_id, None, weights=True)
    model = load(path, kernels="cpu", threads=machine.host_partition(0, 1)[1])
    prompts, size = Prompts(Tokenizer(path), seed=0), model.layout.heads[0].size
    passages = [prompts.take(LENGTH) for _ in range(PASSAGES)]
    base = perplexity(model, passages)
    print(f"{model.kv_format.name}: {base:.3f}")
    for name in ("fp8_e4m3fn", "fp8_e5m2", "int8", "int4"):
        for rotation in (0, KvFormat.of("int8", size).rotation):
            found = perplexity(
                dataclasses.replace(model, kv_format=KvFormat(name, rotation)), passages
            )
            print(f"{name}{', rotated' * bool(rotation)}: {found:.3f} ({found / base - 1:+.2%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
