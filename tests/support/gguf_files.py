"""Writes a transformers folder as GGUF, with the gguf package's writer, names and quantizers."""

import json
import re
from collections import defaultdict

import gguf
import torch
from safetensors.torch import load_file

TYPES = gguf.GGMLQuantizationType
_KEYS = {
    "context_length": ("max_position_embeddings", "n_positions"),
    "embedding_length": ("hidden_size", "n_embd"),
    "block_count": ("num_hidden_layers", "n_layer"),
    "feed_forward_length": ("intermediate_size",),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "expert_count": ("num_local_experts", "num_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.sliding_window": ("sliding_window",),
    "rope.dimension_count": ("rotary_dim",),
}


def write(folder, path, architecture, kind="F16", keys=None, extra=None, split=0, pre="gpt-2"):
    """`keys` and `extra` add metadata and tensors. `split` is the max tensors in one file."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    values = {key: config[n] for key, names in _KEYS.items() for n in names if config.get(n)}
    values["rope.freq_base"] = config.get("rope_parameters", {}).get("rope_theta", 1e4)
    for key, value in (values | (keys or {})).items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        add[type(value)](f"{architecture}.{key}", value)
    add_tokenizer(writer, folder, pre)
    for name, tensor in (_tensors(folder, config, architecture) | (extra or {})).items():
        tensor_type = TYPES[kind if tensor.ndim > 1 and "gate_inp" not in name else "F32"]
        writer.add_tensor(name, _stored(tensor, tensor_type), raw_dtype=tensor_type)
    return finish(writer)


def _stored(tensor, kind):
    if kind == TYPES.NVFP4:  # the package cannot write it, and it only serves to be refused
        return torch.zeros(gguf.quant_shape_to_byte_shape(tensor.shape, kind)).byte().numpy()
    return gguf.quantize(tensor.float().numpy(), kind)


def finish(writer):
    """Writes the files, and gives the path of the first."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(writer.path)[0]


def add_tokenizer(writer, folder, pre):
    source = json.loads((folder / "tokenizer.json").read_text())
    vocab, special = source["model"]["vocab"], {t["content"] for t in source["added_tokens"]}
    tokens = sorted(vocab, key=vocab.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in special else 1 for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _tensors(folder, config, architecture):
    """The folder's tensors, named and laid out as llama.cpp's converter would."""
    number = next(k for k, v in gguf.MODEL_ARCH_NAMES.items() if v == architecture)
    names, tensors, experts = gguf.get_tensor_name_map(number, 8), {}, defaultdict(dict)
    for name, tensor in load_file(folder / "model.safetensors").items():
        name = name.replace("correction_bias", "correction.bias")
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            experts[match[1] + match[3]][int(match[2])] = tensor
        elif architecture == "refact" and re.search("kv|gate_up", name):
            at = f"blk.{name.split('.')[2]}"
            halves = ("attn_k", "attn_v") if "kv" in name else ("ffn_gate", "ffn_up")
            tensors |= {f"{at}.{n}.weight": x for n, x in zip(halves, tensor.chunk(2), strict=True)}
        else:
            if architecture == "llama" and re.search("[qk]_proj", name):
                half = (config.get("head_dim") or 16) // 2
                tensor = tensor.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
            override = (
                "blk.{2}.attn_q.weight".format(*name.split(".")) if "attn.q." in name else None
            )
            tensors[override or names.get_name(name, (".weight", ".bias"))] = tensor
    for name, by_index in experts.items():
        name = name.removeprefix("model.") if "block_sparse" in name else name
        name = name.replace("block_sparse_moe", "feed_forward")
        tensors[names.get_name(name, (".weight",))] = torch.stack(
            [by_index[i] for i in sorted(by_index)]
        )
    return tensors
