"""Gemma 4, whose blocks are like its text model's. A tile has any shape."""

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
from shardline_shard.ops.interface import Heads, Norm
from shardline_shard.weights.config import Config


def gemma4(settings: Settings, loader: LayerLoader) -> Tower:
    vision = settings.vision
    loader = replace(loader, norm_spec=NormSpec(vision.get("rms_norm_eps", 1e-6)))
    spec, patches = _read_block(vision), _read_patches(vision, settings.processor)
    frequencies = read.read_frequencies(vision, spec.heads.size, "head_dim", 100.0)
    # In a head, the column's two halves come before the row's. The kernels pair the head's halves.
    spec = replace(
        spec, head_order=torch.arange(spec.heads.size).view(4, -1)[[2, 0, 3, 1]].flatten()
    )
    width, prefix = spec.hidden_size, "vision_tower.patch_embedder."
    entries = read.bounded(vision, "position_embedding_size", 10240, 1 << 20)
    tables = loader.checkpoint.floats(f"{prefix}position_embedding_table", 2, entries, width)
    text = settings.model.section("text_config")
    return Tower(
        ops=loader.ops,
        hidden_size=settings.hidden_size,
        sees_ahead=text.values.get("use_bidirectional_attention") == "vision",
        patches=patches,
        patch_embedding=load_matrix(
            loader, f"{prefix}input_proj", width, patches.width, bias=False
        ),
        positions=partial(_positions, tables.to(loader.ops.device, copy=True)),
        rope_frequencies=frequencies,
        block_spec=spec,
        blocks=[
            spec.load(loader, f"vision_tower.encoder.layers.{index}.")
            for index in range(vision.size("num_hidden_layers", default=16))
        ],
        final_norm=None,
        projector=_load_projector(settings, loader, width),
        example_size=patches.window_size,
    )


def _read_block(vision: Config) -> BlockSpec:
    heads = vision.size("num_attention_heads", default=12)
    kv_heads = vision.size("num_key_value_heads", default=12)
    if heads % kv_heads:
        raise vision.error("`num_key_value_heads` must divide `num_attention_heads`")
    mlp = MlpSpec(
        size=vision.size("intermediate_size", default=3072),
        activation=read.read_activation(vision, "hidden_activation"),
        up=("mlp.gate_proj.linear", "mlp.up_proj.linear"),
        down="mlp.down_proj.linear",
    )
    return BlockSpec(
        hidden_size=vision.size("hidden_size", default=768),
        heads=Heads(heads, kv_heads, vision.size("head_dim", default=64), heads // kv_heads),
        scale=1,
        qkv=("self_attn.q_proj.linear", "self_attn.k_proj.linear", "self_attn.v_proj.linear"),
        out="self_attn.o_proj.linear",
        mlp=mlp,
        norms=("input_layernorm", "pre_feedforward_layernorm"),
        output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        qk_norms=("self_attn.q_norm", "self_attn.k_norm"),
        clamped=vision.get("use_clipped_linears", False),
    )


def _read_patches(vision: Config, processor: Config) -> Patches:
    size = read.bounded(vision, "patch_size", 16, read.MAX_PATCH_SIZE)
    window = read.bounded(vision, "pooling_kernel_size", 3, read.MAX_WINDOW)
    read.check_fit(processor, "patch_size", 16, size)
    read.check_fit(processor, "pooling_kernel_size", 3, window)
    defaults = {"do_normalize": False, "image_mean": 0, "image_std": 1}
    gain, offset = read.read_colours(processor.with_defaults(**defaults))
    max_count = read.bounded(processor, "max_soft_tokens", 280, 1 << 16) * window**2
    return Patches(size, window, 2 * gain, 2 * offset - 1, max_count)  # the model's own scaling


def _load_projector(settings: Settings, loader: LayerLoader, width: int) -> Projector:
    # The average is multiplied by the root of the width before it is standardized.
    ones, root = torch.ones(width, device=loader.ops.device), width**0.5
    bias, scale = 0 * ones, ones
    if settings.vision.get("standardize", False):
        bias, scale = (loader.vector(f"vision_tower.std_{x}", width) for x in ("bias", "scale"))
    module = "embed_vision.embedding_projection"
    return Projector(
        [load_matrix(loader, module, settings.hidden_size, width, bias=False)],
        Norm(ones, None, loader.norm_spec.eps, layer_norm=False),
        pools=True,
        standardize=(bias / root, scale * root),
    )


def _positions(tables: Tensor, rows: int, columns: int) -> Tensor:
    if max(rows, columns) > tables.shape[1]:
        raise ValueError(
            f"a tile can have {tables.shape[1]} patches a side, not {columns} x {rows}"
        )
    return tables[0, :columns].float() + tables[1, :rows, None].float()
