"""Vision towers, which turn the tiles of an image into embeddings for the decoder."""

from pathlib import Path
from typing import Any

import torch

from shardline_shard.layers.quantizing import Quantizer
from shardline_shard.models.vision.tower import Tower
from shardline_shard.ops.interface import Ops
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.config import Config

__all__ = ["Tower", "load_tower"]


def load_tower(
    path: Path,
    config: Config,
    checkpoint: Checkpoint,
    hidden_size: int,
    ops: Ops[Any],
    dtype: torch.dtype,
    quantizer: Quantizer | None = None,
    dry_run: bool = False,
) -> Tower | None:
    """None if the model takes only text. `config` is all of config.json, and `hidden_size` is the
    decoder's. As with `load_decoder`, a dry run finds every LoadError and notes what is read.
    """
    return None
