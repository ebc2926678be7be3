"""From a pooling step to its texts' vectors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.pooling.encoder import Encoder
from shardline_shard.models.pooling.loaded import PoolingModel
from shardline_shard.runner.pooling.modes import SINGLE_ROW_MODES, pool
from shardline_shard.runner.pooling.passes import DecoderPass, EncoderPass
from shardline_shard.runner.pooling.texts import MAX_TEXTS_PER_PASS, Texts

# On a CPU, a step runs in passes of this many rows, whose activations stay in the cache.
CPU_PASS_ROWS = 1024
_GPU_STEP_TOKENS = 16384
# A step on a CPU is long enough to hide its messages, and short enough not to keep a query
# waiting. This bounds its tokens * layers * hidden size ** 2.
_CPU_STEP_WORK = 1 << 31
_MIN_CPU_STEP_TOKENS, _MAX_CPU_STEP_TOKENS = 512, 4096


def default_step_tokens(model: PoolingModel) -> int:
    if model.ops.device.type == "cuda":
        return _GPU_STEP_TOKENS
    tokens = _CPU_STEP_WORK // (model.layers * model.spec.hidden_size**2)
    tokens -= tokens % _MIN_CPU_STEP_TOKENS
    return min(max(tokens, _MIN_CPU_STEP_TOKENS), _MAX_CPU_STEP_TOKENS)


class PoolingRunner:
    """Runs one session's steps, from one thread. Every shard of a replica must get the same ones.

    The body runs on all tokens, and the pooling leaves one row for each text. The *tail* then runs
    on those rows. It is the head, and before that, if an encoder pools a single token, all of the
    last block that follows its attention.
    """

    def __init__(
        self, model: PoolingModel, config: pb.Allocate, group: TensorParallelGroup
    ) -> None:
        body, ops, modes = model.body, model.ops, model.pooling.modes
        self._model = model
        self._max_length = min(config.max_sequence_tokens, model.spec.context_length)
        self._pass_rows = config.max_step_tokens
        if ops.device.type == "cpu":
            self._pass_rows = min(self._pass_rows, CPU_PASS_ROWS)
        widths, unfinished = [len(modes) * model.spec.hidden_size], None
        self._pass: EncoderPass | DecoderPass
        if isinstance(body, Encoder):
            if len(modes) == 1 and modes[0] in SINGLE_ROW_MODES:
                widths, unfinished = [*widths, body.heads.query * body.heads.size], body
            max_rows = max(self._pass_rows, self._max_length)  # it cannot divide a text
            self._pass = EncoderPass(body, group, max_rows, finishes=not unfinished)
        else:
            self._pass = DecoderPass(body, group, self._pass_rows, self._max_length)

        def tail(x: Tensor, *attended: Tensor) -> Tensor:
            return model.head.forward(unfinished.finish(x, attended[0], group) if unfinished else x)

        self._tail_inputs = [torch.zeros(MAX_TEXTS_PER_PASS, n, device=ops.device) for n in widths]
        has_tail = unfinished or model.head.layers
        self._replay_tail = ops.record(tail, *self._tail_inputs) if has_tail else None

    def step(self, step: pb.PoolStep) -> pb.StepResult:
        """Runs a step to its end."""
        passes = Texts.of(step, self._max_length).passes(self._pass_rows)
        pooled = [_joined(parts, 0) for parts in zip(*map(self._pool, passes), strict=True)]
        chunks = zip(*(x.split(MAX_TEXTS_PER_PASS) for x in pooled), strict=True)
        return pb.StepResult(pooled=b"".join(map(self._finish, chunks)))

    def _pool(self, texts: Texts) -> list[Tensor]:
        """Gives the tail's inputs."""
        modes, padding_id = self._model.pooling.modes, self._model.padding_id
        return [
            _joined([pool(hidden, texts, mode, padding_id) for mode in modes], 1)
            for hidden in self._pass.run(texts)
        ]

    def _finish(self, pooled: Sequence[Tensor]) -> bytes:
        result = pooled[0]
        if self._replay_tail:
            for buffer, x in zip(self._tail_inputs, pooled, strict=True):
                buffer[: len(x)] = x
            result = self._replay_tail(len(result))
        return result.float().cpu().numpy().astype("<f4", copy=False).tobytes()


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    """A pass evicts torch's code from the processor's caches, so even a needless call is slow."""
    return torch.cat(list(parts), dim) if len(parts) > 1 else parts[0]
