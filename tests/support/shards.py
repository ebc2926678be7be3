"""A replica's shards as threads of this process, without a router."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from shardline_shard.distributed.shared import SharedMemoryGroup
from shardline_shard.models.loader import load
from shardline_shard.ops.cpu import _kernels
from shardline_shard.runner.host import HostRunner
from support.direct import Direct

INSTRUCTION_SETS = _kernels.instruction_sets()
TOLERANCE = {"reference": 0.003, "cpu": 0.05}


class Shards:
    def __init__(
        self, folder, kernels="cpu", count=1, adapters=(), scalings_frozen_at=None, **options
    ):
        if kernels == "reference":
            options.setdefault("dtype", "float32")
        options.setdefault("threads", 2 if (kernels, count) == ("cpu", 1) else 1)
        self.models = [
            load(folder, kernels=kernels, rank=rank, proportions=(1,) * count, **options)
            for rank in range(count)
        ]
        drivers = [Direct(model, 1024, adapters, scalings_frozen_at) for model in self.models]
        with tempfile.TemporaryDirectory() as shared:
            self._groups = [
                SharedMemoryGroup(Path(shared, "group"), r, count, torch.float32)
                for r in range(count)
            ]
        self._driver, self._runners = (
            drivers[0],
            [
                HostRunner(m, d.config, g, d.store)
                for m, d, g in zip(self.models, drivers, self._groups, strict=True)
            ],
        )

    def generate(self, prompt, count, chunk=256):
        def run(runner):
            try:
                return self._driver.generate(runner.step, prompt, count, chunk)
            except BaseException:
                for group in self._groups:
                    group.abort()
                raise

        with ThreadPoolExecutor(len(self._runners)) as threads:
            return list(threads.map(run, self._runners))[0]  # noqa: RUF015 - to see every error
