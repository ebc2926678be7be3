"""Compiles and tunes a pooling model's GPU kernels before the first request."""

import torch

from shardline_proto import shard_pb2 as pb
from shardline_shard.common.errors import LoadError
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.pooling.loaded import PoolingModel
from shardline_shard.runner import device
from shardline_shard.runner.pooling.runner import PoolingRunner


def warm_up(model: PoolingModel, step_tokens: int) -> None:
    """Runs a step of every power of two of tokens, as few texts and as many."""
    max_length = min(model.spec.context_length, step_tokens)
    config = pb.Allocate(max_step_tokens=step_tokens, max_sequence_tokens=max_length)
    sizes = {min(2**power, step_tokens) for power in range(step_tokens.bit_length() + 1)}
    try:
        # Without its peers, a shard skips the all-reduces and runs all else.
        runner = PoolingRunner(model, config, TensorParallelGroup())
        for size in sorted(sizes):
            for length in {1, min(size, max_length)}:
                lengths = [length] * min(size // length, 1024)
                runner.step(pb.PoolStep(tokens=bytes(4 * sum(lengths)), lengths=lengths))
    except torch.OutOfMemoryError:
        raise LoadError(
            f"the GPU has too little memory for a step of {step_tokens} tokens; "
            "lower --max-batch-prefill-tokens"
        ) from None
    model.ops.end_warm_up()
    del runner
    device.release_memory()
