"""A replica's shards as threads of this process, without a router."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from shardline_proto import shard_pb2 as pb
from shardline_shard.load import load
from shardline_shard.ops.cpu import _kernels
from shardline_shard.parallel.shared import SharedMemoryGroup
from shardline_shard.runner import Runner
from shardline_shard.sampling import GREEDY

INSTRUCTION_SETS = _kernels.instruction_sets()
TOLERANCE = {"reference": 0.003, "cpu": 0.05}


class Shards:
    def __init__(self, folder, kernels="cpu", count=1, **options):
        if kernels == "reference":
            options.setdefault("dtype", "float32")
        options.setdefault("threads", 2 if count == 1 else 1)
        self.models = [
            load(folder, kernels=kernels, rank=rank, proportions=(1,) * count, **options)
            for rank in range(count)
        ]
        self._tables = len(self.models[0].layout.windows)
        vocab = self.models[0].decoder.spec.vocab_size
        sizes = pb.Allocate(
            blocks=64 * self._tables,
            seats=1,
            max_sequence_tokens=1024,
            max_step_tokens=256,
            vocab_size=vocab,
        )
        with tempfile.TemporaryDirectory() as shared:
            self._groups = [
                SharedMemoryGroup(Path(shared, "group"), r, count, torch.float32)
                for r in range(count)
            ]
        self._runners = [
            Runner(m, sizes, g) for m, g in zip(self.models, self._groups, strict=True)
        ]

    def _step(self, **fields):
        def step(runner):
            try:
                return runner.step(pb.Step(**fields))
            except BaseException:
                for group in self._groups:
                    group.abort()
                raise

        with ThreadPoolExecutor(len(self._runners)) as threads:
            return list(threads.map(step, self._runners))[0]  # noqa: RUF015 - to see every error

    def generate(self, prompt, count, chunk=256):
        """The prompt's scores, then `count` greedy tokens and their logprobs."""
        opening = {
            "admissions": [pb.Admission(tokens=prompt, prompt_length=len(prompt), sampling=GREEDY)],
            "blocks": [
                n for t in range(self._tables) for i in range(64) for n in (t, i, 64 * t + 63 - i)
            ],
        }
        size = len(prompt)
        chunks = [(start, min(chunk, size - start)) for start in range(0, size, chunk)]
        tokens, logprobs = [], []
        for start, length in chunks + [(size + i, 1) for i in range(count - 1)]:
            result = self._step(chunks=[0, start, length, length], **({} if start else opening))
            tokens += result.tokens
            logprobs += result.logprobs
        return logprobs[: size - 1], tokens[size - 1 :], logprobs[size - 1 :]
