"""A pooling model's shards as threads of this process, without a router."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from shardline_proto import pooling_files
from shardline_proto import shard_pb2 as pb
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.distributed.shared import SharedMemoryGroup
from shardline_shard.runner.load import load_pooling
from shardline_shard.runner.pooling.runner import PoolingRunner


def pool_step(texts, **fields):
    tokens = np.concatenate(texts).astype("<i4").tobytes()
    return pb.PoolStep(tokens=tokens, lengths=map(len, texts), **fields)


class PoolingShards:
    def __init__(self, folder, kernels="cpu", count=1, task="auto", step_tokens=512, **options):
        pooling, options = pooling_files.read(folder, task), options | {"kernels": kernels}
        self.models = [
            load_pooling(folder, pooling, rank=rank, proportions=(1,) * count, **options)
            for rank in range(count)
        ]
        with tempfile.TemporaryDirectory() as shared:
            self._groups = [
                SharedMemoryGroup(Path(shared, "group"), rank, count, torch.float32)
                if count > 1
                else TensorParallelGroup()
                for rank in range(count)
            ]
        config = pb.Allocate(max_step_tokens=step_tokens, max_sequence_tokens=2048)
        self._runners = [
            PoolingRunner(model, config, group)
            for model, group in zip(self.models, self._groups, strict=True)
        ]

    def pool(self, texts, **fields):
        """From lists of ids to [texts, pooled size]."""

        def run(runner):
            try:
                return runner.step(pool_step(texts, **fields))
            except BaseException:
                for group in self._groups:
                    group.abort()
                raise

        if len(self._runners) == 1:
            result = run(self._runners[0])
        else:
            with ThreadPoolExecutor(len(self._runners)) as threads:
                result, *_ = threads.map(run, self._runners)
        values = torch.frombuffer(bytearray(result.pooled), dtype=torch.float32)
        return values.view(len(texts), self.models[0].pooled_size)
