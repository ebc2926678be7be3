"""Vision towers, which turn the tiles of an image into embeddings for the decoder."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardline_shard.common.errors import LoadError
from shardline_shard.layers.loader import LayerLoader, NormSpec
from shardline_shard.layers.lora_targets import LoraTargets
from shardline_shard.layers.partition import Partition
from shardline_shard.layers.quantizing import Quantizer
from shardline_shard.models.vision.gemma4 import gemma4
from shardline_shard.models.vision.qwen import qwen3_5, qwen3_vl
from shardline_shard.models.vision.settings import Settings, UnsupportedTowerError, read_processor
from shardline_shard.models.vision.siglip import gemma3, idefics3
from shardline_shard.models.vision.tower import Tower
from shardline_shard.ops.interface import Ops
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.config import Config

__all__ = ["Tower", "load_tower"]

# By the wrapper's `model_type`: what builds its tower, and how the encoder's tensors' names start.
_TOWERS: dict[str, tuple[Callable[[Settings, LayerLoader], Tower], str]] = {
    "gemma3": (gemma3, "vision_tower."),
    "gemma4": (gemma4, "vision_tower."),
    "idefics3": (idefics3, "vision_model."),
    "qwen3_5": (qwen3_5, "visual."),
    "qwen3_5_moe": (qwen3_5, "visual."),
    "qwen3_vl": (qwen3_vl, "visual."),
    "qwen3_vl_moe": (qwen3_vl, "visual."),
    "smolvlm": (idefics3, "vision_model."),
}

log = logging.getLogger(__name__)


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
    if config.values.get("vision_config") is None:
        return None
    loader = LayerLoader(
        ops, checkpoint, dtype, quantizer, Partition(), NormSpec(0), LoraTargets(), dry_run
    )
    try:
        return _load(path, config, hidden_size, loader)
    except UnsupportedTowerError as reason:
        if not dry_run:
            log.warning("the model is served without its vision tower, for text only: %s", reason)
        return None
    except LoadError as error:
        raise LoadError(f"{error} (--text-only serves the model without images)") from None


def _load(path: Path, config: Config, hidden_size: int, loader: LayerLoader) -> Tower:
    if (kind := config.get("model_type", "")) not in _TOWERS:
        raise UnsupportedTowerError(f"images are supported only for {', '.join(_TOWERS)}")
    build, prefix = _TOWERS[kind]
    if not any(name.startswith(prefix) for name in loader.checkpoint.files.entries):
        raise UnsupportedTowerError("the checkpoint does not have its weights")
    processor = read_processor(path)
    vision = Config(config.section("vision_config").values, f"{config.source}, in `vision_config`")
    if vision.size("num_channels", "in_channels", default=3) != 3:
        raise UnsupportedTowerError("it does not take red, green and blue")
    return build(Settings(config, vision, processor, hidden_size), loader)
