"""Idefics3 (SmolVLM) and Gemma 3, which put different projectors on SigLIP's encoder."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from shardline_shard.layers.loader import LayerLoader, NormSpec
from shardline_shard.layers.mlp import MlpSpec
from shardline_shard.models.vision import settings as read
from shardline_shard.models.vision.block import BlockSpec
from shardline_shard.models.vision.matrices import load_matrix
from shardline_shard.models.vision.patches import Patches
from shardline_shard.models.vision.projector import Projector
from shardline_shard.models.vision.settings import Settings
from shardline_shard.models.vision.tower import Tower
from shardline_shard.weights.config import Config


def idefics3(settings: Settings, loader: LayerLoader) -> Tower:
    vision = settings.vision.with_defaults(hidden_size=1152, num_attention_heads=16, patch_size=32)
    window = read.bounded(settings.model, "scale_factor", 2, read.MAX_WINDOW)
    if (side := _patches_per_side(vision)) % window:
        raise settings.model.error(f"`scale_factor` must divide a tile's side of {side} patches")
    module, inputs = "connector.modality_projection.proj", vision.size("hidden_size") * window**2
    projector = Projector([load_matrix(loader, module, settings.hidden_size, inputs, bias=False)])
    tower = _siglip(replace(settings, vision=vision), loader, "vision_model.", window, projector)
    limits, size = settings.processor.section("max_image_size"), tower.patches.size
    read.check_fit(limits, "longest_edge", 364, side * size, unit=size)
    return replace(tower, positions=partial(_whole, _bucketed(tower.positions(side, side))))


def gemma3(settings: Settings, loader: LayerLoader) -> Tower:
    vision = settings.vision.with_defaults(hidden_size=768, num_attention_heads=12, patch_size=16)
    side, tokens = (
        _patches_per_side(vision),
        settings.model.size("mm_tokens_per_image", default=256),
    )
    if math.isqrt(tokens) ** 2 != tokens or side % math.isqrt(tokens):
        raise settings.model.error(
            f"`mm_tokens_per_image` must be the square of a divisor of {side}, not {tokens}"
        )
    width, prefix = vision.size("hidden_size"), "multi_modal_projector.mm_"
    weight = loader.checkpoint.floats(
        f"{prefix}input_projection_weight", width, settings.hidden_size
    )
    norm_spec = NormSpec(vision.get("layer_norm_eps", 1e-6), weight_offset=1)
    norm = replace(loader, norm_spec=norm_spec).norm(f"{prefix}soft_emb_norm", width)
    projector = Projector([loader.ops.matrix([weight.T.contiguous()])], norm, pools=True)
    # transformers 5 saves the encoder without the second name.
    prefix = "vision_tower.vision_model."
    prefix = prefix if loader.checkpoint.has(f"{prefix}post_layernorm") else "vision_tower."
    window = side // math.isqrt(tokens)
    tower = _siglip(replace(settings, vision=vision), loader, prefix, window, projector)
    size = tower.patches.size
    for key in ("height", "width"):
        read.check_fit(settings.processor.section("size"), key, 224, side * size, unit=size)
    return replace(tower, sees_ahead=True)


def _patches_per_side(vision: Config) -> int:
    size = read.bounded(vision, "image_size", 224, read.MAX_TILE_SIDE)
    return size // read.bounded(vision, "patch_size", 16, min(size, read.MAX_PATCH_SIZE))


def _siglip(
    settings: Settings, loader: LayerLoader, prefix: str, window: int, projector: Projector
) -> Tower:
    vision = settings.vision
    width, size, side = (
        vision.size("hidden_size"),
        vision.size("patch_size"),
        _patches_per_side(vision),
    )
    heads = read.read_heads(vision, width, "num_attention_heads", 12)
    mlp = MlpSpec(
        size=vision.size("intermediate_size", default=3072),
        activation=read.read_activation(vision, "hidden_act"),
        up=("mlp.fc1",),
        down="mlp.fc2",
        bias=True,
    )
    spec = BlockSpec(
        hidden_size=width,
        heads=heads,
        scale=heads.size**-0.5,
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        out="self_attn.out_proj",
        mlp=mlp,
        norms=("layer_norm1", "layer_norm2"),
    )
    norm_spec = NormSpec(vision.get("layer_norm_eps", 1e-6), layer_norm=True, bias=True)
    loader, floats = replace(loader, norm_spec=norm_spec), loader.checkpoint.floats
    kernel = floats(f"{prefix}embeddings.patch_embedding.weight", width, 3, size, size)
    bias = floats(f"{prefix}embeddings.patch_embedding.bias", width).float().clone()
    table = floats(f"{prefix}embeddings.position_embedding.weight", side * side, width)
    return Tower(
        ops=loader.ops,
        hidden_size=settings.hidden_size,
        patches=Patches(size, window, *read.read_colours(settings.processor), side * side),
        patch_embedding=loader.ops.matrix([kernel.permute(0, 2, 3, 1).flatten(1)], bias),
        positions=partial(_whole, loader.to_device(table).view(side, side, width)),
        block_spec=spec,
        blocks=[
            spec.load(loader, f"{prefix}encoder.layers.{index}.")
            for index in range(vision.size("num_hidden_layers", default=12))
        ],
        final_norm=loader.norm(f"{prefix}post_layernorm", width),
        projector=projector,
        example_size=(side * size, side * size),
    )


def _whole(table: Tensor, rows: int, columns: int) -> Tensor:
    if (rows, columns) != table.shape[:2]:
        raise ValueError(f"a tile must be {len(table)} patches a side, not {columns} x {rows}")
    return table


def _bucketed(table: Tensor) -> Tensor:
    """Idefics3 finds a patch's entry by its fraction of the side. Rounding moves some patches to
    the entry before theirs, so the arithmetic here must stay the same as in transformers."""
    side = len(table)
    fractions = torch.arange(side) * (1 / torch.tensor(side))
    entries = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)
    return table[entries.to(table.device)][:, entries.to(table.device)]
