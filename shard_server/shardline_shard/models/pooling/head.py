"""The layers after the pooling: a classifier, or sentence-transformers' Dense modules."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from shardline_proto.checkpoint_files import is_present
from shardline_shard.common.errors import LoadError
from shardline_shard.ops.interface import Activation, Ops
from shardline_shard.weights.checkpoint import Checkpoint, Slice
from shardline_shard.weights.config import Config
from shardline_shard.weights.folder import Folder
from shardline_shard.weights.scan import scan

HeadActivation: TypeAlias = Activation | Literal["tanh"] | None

_MAX_WIDTH = 1 << 16
# By the name of torch's class.
_ACTIVATIONS: dict[str, HeadActivation] = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}


@dataclass(frozen=True)
class Dense:
    """activation(weight @ x + bias) + shortcut @ x, in float32 on the host."""

    weight: Tensor
    bias: Tensor | None = None
    activation: HeadActivation = None
    shortcut: Tensor | None = None

    @classmethod
    def read(
        cls,
        checkpoint: Checkpoint,
        module: str,
        shape: tuple[int, int],
        bias: bool = True,
        activation: HeadActivation = None,
        shortcut: Tensor | None = None,
    ) -> "Dense":
        weight = _read_matrix(checkpoint, module, shape)
        biases = checkpoint.floats(f"{module}.bias", shape[0]).float().clone() if bias else None
        return cls(weight, biases, activation, shortcut)


class Head:
    """Every shard has all of it. It runs once for a text, so it is never quantized."""

    def __init__(self, ops: Ops[Any], layers: Sequence[Dense]) -> None:
        self._ops = ops
        self.layers = [
            (
                ops.matrix([layer.weight], layer.bias),
                layer.activation,
                None if layer.shortcut is None else ops.matrix([layer.shortcut]),
            )
            for layer in layers
        ]

    def forward(self, x: Tensor) -> Tensor:
        ops = self._ops
        for matrix, activation, shortcut in self.layers:
            inputs = ops.as_activations(x)
            x = ops.logits(inputs, matrix)
            if activation == "tanh":
                x = ops.soft_cap(x, 1)
            elif activation:
                x = ops.activate(x, activation, gated=False)
            if shortcut is not None:
                x = ops.add(x, ops.logits(inputs, shortcut))
        return x


@dataclass(frozen=True)
class DenseModule:
    """A subfolder that sentence-transformers wrote."""

    config: Config
    shape: tuple[int, int]
    activation: HeadActivation

    @classmethod
    def of(cls, folder: Path, inputs: int) -> "DenseModule":
        """Reads only its config. `inputs` is the width of the vectors that reach it."""
        config = Config.read(folder / "config.json")
        config.require(
            module_input_name="sentence_embedding", module_output_name="sentence_embedding"
        )
        if config.size("in_features") != inputs:
            raise config.error(f"`in_features` must be {inputs}, the width of the module before it")
        if (outputs := config.size("out_features")) > _MAX_WIDTH:
            raise config.error(f"`out_features` must be at most {_MAX_WIDTH:,}")
        name = config.get("activation_function", "torch.nn.Tanh")
        if not name.startswith("torch.") or (kind := name.rpartition(".")[2]) not in _ACTIVATIONS:
            raise config.error(
                f"`activation_function` {name[:100]!r} is not supported, only torch's "
                + ", ".join(_ACTIVATIONS)
            )
        return cls(config, (outputs, inputs), _ACTIVATIONS[kind])

    def read(self) -> tuple[Dense, bytes]:
        """Also gives a digest of its weights."""
        config, folder = self.config, Path(self.config.source).parent
        if not is_present(folder / "model.safetensors"):
            raise LoadError(
                f"{folder} has no model.safetensors, and pickled weights are never loaded. If you "
                "trust the model, convert it with SentenceTransformer(MODEL).save(FOLDER)"
            )
        checkpoint, (outputs, inputs), shortcut = Folder(folder, config, ()), self.shape, None
        if config.get("use_residual", False) and outputs == inputs:
            shortcut = torch.eye(inputs)
        elif config.get("use_residual", False):
            shortcut = _read_matrix(checkpoint, "residual", self.shape)
        bias = config.get("bias", True)
        layer = Dense.read(checkpoint, "linear", self.shape, bias, self.activation, shortcut)
        checkpoint.check_all_read()
        return layer, scan(checkpoint.files, threads=1)


def _read_matrix(checkpoint: Checkpoint, module: str, shape: tuple[int, int]) -> Tensor:
    weight = checkpoint.matrix(Slice(module, shape, range(shape[0]), range(shape[1])))
    floats = weight if isinstance(weight, Tensor) else weight.dequantize()
    return floats.to(torch.float32, copy=True)
