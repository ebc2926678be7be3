"""Tensors that checkpoints often hold, and that do not change what the model generates."""

import re

from shardline_shard.weights.config import Config
from shardline_shard.weights.files import FLOATS, TensorFiles

_EXTRAS = re.compile(
    "|".join(
        [
            # Buffers that follow from the config: RoPE's tables and GPT-2's causal masks.
            r"(.*\.)?rotary_emb\w*\.\w+",
            r"(.*\.)?position_ids",
            r"(h\.\d+\.attn\.)?(masked_)?bias",
            # The copy of a tied embedding. A head that is not tied is always read.
            r"lm_head\.weight",
            # The parts that read images and sound.
            r"(vision_tower|vision_model|visual|audio_tower|multi_modal_projector|mm_projector)\..*",
            r"(connector|embed_vision|embed_audio|vision_embedder)\..*",
            # Heads for multi-token prediction, and for training.
            r"(mtp\w*|medusa_head|v_head|value_head|score|multiple_choice_head)\..*",
            # Scales for quantized activations and KV, which run at a higher precision here.
            r".*\.(input|input_global|output|act|activation|[qkv]|kv|prob)_(scale|scale_ub|zero_point)",
            r".*\._extra_state",
        ]
    )
)
# Quantizers save these even where their config or the module's other tensors make them redundant.
_QUANTIZER_EXTRAS = re.compile(r"gptq_\w+|.*\.(g_idx|weight_(shape|scale|zero_point|g_idx))")
_LAYER = re.compile(r"layers\.(\d{1,9})\..*")


def is_known_extra(name: str, files: TensorFiles, config: Config, quantized: bool) -> bool:
    """Whether the model can leave this tensor unread without changing its output."""
    if _EXTRAS.fullmatch(name) or (quantized and _QUANTIZER_EXTRAS.fullmatch(name)):
        return True
    if (layer := _LAYER.fullmatch(name)) and int(layer[1]) in _mtp_layers(config):
        return True
    # AutoGPTQ saves a bias of zeros for a module that has none.
    entry = files.entries[name]
    if name.endswith(".bias") and entry.dtype in FLOATS:
        return not entry.size or not files.read(name, entry.shape).any()
    return False


def _mtp_layers(config: Config) -> range:
    """Some checkpoints number their multi-token prediction layers after the decoder's layers."""
    config = config.section("text_config") if "text_config" in config.values else config
    first = config.find(int, "num_hidden_layers") or 0
    count = config.find(int, "num_nextn_predict_layers", "num_mtp_modules") or 0
    return range(first, first + count)
