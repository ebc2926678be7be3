"""Qwen3-VL and Qwen3.5. A tile has any size, and only Qwen3-VL has deepstack."""

import math
from dataclasses import replace
from functools import partial

import torch.nn.functional as F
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

# The defaults of Qwen2-VL's image processor, which these models use.
_CLIP_COLOURS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_DEFAULT_MAX_PIXELS = 28 * 28 * 1280


def qwen3_vl(settings: Settings, loader: LayerLoader) -> Tower:
    key = "deepstack_visual_indexes"
    listed = settings.vision.get(key, [8, 16, 24])
    return _tower(settings, loader, [settings.vision.checked(int, key, index) for index in listed])


def qwen3_5(settings: Settings, loader: LayerLoader) -> Tower:
    return _tower(settings, loader, [])


def _tower(settings: Settings, loader: LayerLoader, deepstack: list[int]) -> Tower:
    vision, floats = settings.vision, loader.checkpoint.floats
    width, depth = vision.size("hidden_size", default=1152), read.bounded(vision, "depth", 27, 1024)
    if vision.size("out_hidden_size", default=3584) != settings.hidden_size:
        raise vision.error(f"`out_hidden_size` must be the text model's, {settings.hidden_size}")
    if len(set(deepstack)) < len(deepstack) or not all(0 <= index < depth for index in deepstack):
        raise vision.error(f"`deepstack_visual_indexes` must differ, and be from 0 to {depth - 1}")
    heads = read.read_heads(vision, width, "num_heads", 16)
    mlp = MlpSpec(
        size=vision.size("intermediate_size", default=4304),
        activation=read.read_activation(vision, "hidden_act"),
        up=("mlp.linear_fc1",),
        down="mlp.linear_fc2",
        bias=True,
    )
    spec = BlockSpec(
        hidden_size=width,
        heads=heads,
        scale=heads.size**-0.5,
        qkv=("attn.qkv", "attn.qkv", "attn.qkv"),
        out="attn.proj",
        mlp=mlp,
        norms=("norm1", "norm2"),
    )
    loader = replace(loader, norm_spec=NormSpec(1e-6, layer_norm=True, bias=True))
    patches = _read_patches(vision, settings.processor)
    size, merged = patches.size, width * patches.window**2

    # A still image is every frame of the convolution, so the frames' weights can be summed.
    frames = read.bounded(vision, "temporal_patch_size", 2, 16)
    kernel = floats("visual.patch_embed.proj.weight", width, 3, frames, size, size).float().sum(2)
    bias = floats("visual.patch_embed.proj.bias", width).float().clone()
    entries = read.bounded(vision, "num_position_embeddings", 2304, 1 << 20)
    side = math.isqrt(entries)
    table = loader.to_device(floats("visual.pos_embed.weight", entries, width)[: side * side])

    def merger(module: str, has_norm: bool) -> Projector:
        matrices = [
            load_matrix(loader, f"{module}.linear_fc1", merged, merged, bias=True),
            load_matrix(loader, f"{module}.linear_fc2", settings.hidden_size, merged, bias=True),
        ]
        return Projector(matrices, loader.norm(f"{module}.norm", merged) if has_norm else None)

    return Tower(
        ops=loader.ops,
        hidden_size=settings.hidden_size,
        patches=patches,
        patch_embedding=loader.ops.matrix([kernel.permute(0, 2, 3, 1).flatten(1)], bias),
        positions=partial(_interpolated, table.view(side, side, width)),
        rope_frequencies=read.read_frequencies(vision, heads.size, "hidden_size / num_heads", 1e4),
        block_spec=spec,
        blocks=[spec.load(loader, f"visual.blocks.{index}.") for index in range(depth)],
        final_norm=loader.norm("visual.merger.norm", width),
        projector=merger("visual.merger", has_norm=False),
        deepstack={
            index: merger(f"visual.deepstack_merger_list.{deepstack.index(index)}", has_norm=True)
            for index in sorted(deepstack)
        },
        example_size=patches.window_size,
    )


def _read_patches(vision: Config, processor: Config) -> Patches:
    size = read.bounded(vision, "patch_size", 16, read.MAX_PATCH_SIZE)
    window = read.bounded(vision, "spatial_merge_size", 2, read.MAX_WINDOW)
    read.check_fit(processor, "patch_size", 14, size)
    read.check_fit(processor, "merge_size", 2, window)
    longest_edge = processor.section("size").size("longest_edge", default=_DEFAULT_MAX_PIXELS)
    max_count = processor.size("max_pixels", default=longest_edge) // size**2
    colours = read.read_colours(processor.with_defaults(**_CLIP_COLOURS))
    return Patches(size, window, *colours, max_count)


def _interpolated(table: Tensor, rows: int, columns: int) -> Tensor:
    channels_first = table.permute(2, 0, 1)[None]
    resized = F.interpolate(channels_first, (rows, columns), mode="bilinear", align_corners=True)
    return resized[0].permute(1, 2, 0)
