"""A small random model of each family, and an oracle for it."""

import json
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from support import models, oracle

WINDOW = 20
_SIZES = {
    "vocab_size": 400, "hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2,
    "num_attention_heads": 6, "num_key_value_heads": 3, "max_position_embeddings": 2048,
    "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None,
}  # fmt: skip
_BIGCODE = {"n_embd": 96, "n_head": 6, "n_layer": 2, "vocab_size": 400, "eos_token_id": 1}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
_GEMMA = {"head_dim": 32, "sliding_window": WINDOW, "query_pre_attn_scalar": 12}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
_MSCALES = {"mscale": 1.0, "mscale_all_dim": 1.0}
_LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + i / 9 for i in range(6)],
    "long_factor": [1 + i for i in range(6)],
    "partial_rotary_factor": 0.75,
}
_DELTA_NET = {
    "num_hidden_layers": 3, "layer_types": ["linear_attention"] * 2 + ["full_attention"],
    "head_dim": 32, "linear_num_key_heads": 4, "linear_num_value_heads": 8,
    "linear_key_head_dim": 16, "linear_value_head_dim": 40,
}  # fmt: skip
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_QWEN_EXPERTS |= {"shared_expert_intermediate_size": 96}
_GROUPED = {
    "n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2,
    "moe_intermediate_size": 64, "routed_scaling_factor": 1.5,
}  # fmt: skip
_LATENT = _GROUPED | {
    "num_key_value_heads": 6, "kv_lora_rank": 64, "q_lora_rank": 32, "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32, "v_head_dim": 48,
}  # fmt: skip
_GRANITE = {
    "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
}  # fmt: skip
_GEMMA4 = {
    "pad_token_id": 0,
    "head_dim": 32, "global_head_dim": 64, "sliding_window": WINDOW, "final_logit_softcapping": 5.0,
    "layer_types": ["sliding_attention", "full_attention"],
}  # fmt: skip
_NORMS_ADD_ONE = ("Gemma", "Qwen3_5", "Qwen3Next")
SETTINGS = {
    "mistral": ("Mistral", {"sliding_window": WINDOW}),
    "mixtral": ("Mixtral", _EXPERTS),
    "gemma": ("Gemma", {"head_dim": 32}),
    "gemma2": ("Gemma2", _GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
    "gemma3": (
        "Gemma3Text",
        _GEMMA
        | {"num_hidden_layers": 3, "sliding_window_pattern": 3}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 100.0},
    ),
    "phi2": ("Phi", {}),
    "phi3": (
        "Phi3",
        {"sliding_window": WINDOW, "rope_parameters": _LONGROPE}
        | {"original_max_position_embeddings": 16},
    ),
    "starcoder2": ("Starcoder2", {"sliding_window": WINDOW}),
    "qwen2": (
        "Qwen2",
        {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    ),
    "qwen3": ("Qwen3", {"head_dim": 32, "rope_parameters": _YARN}),
    "qwen3_moe": (
        "Qwen3Moe",
        _EXPERTS | {"moe_intermediate_size": 64, "mlp_only_layers": [0], "num_experts_per_tok": 3},
    ),
    "minimax_m2": ("MiniMaxM2", _EXPERTS | {"head_dim": 32, "rotary_dim": 16}),
    "gpt_oss": ("GptOss", _EXPERTS | {"head_dim": 32, "sliding_window": WINDOW}),
    "smollm3": (
        "SmolLM3",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW},
    ),
    "lfm2": (
        "Lfm2",
        {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
        | {"intermediate_size": 230, "block_multiple_of": 32},
    ),
    "lfm2_moe": (
        "Lfm2Moe",
        {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
        | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        | {"num_dense_layers": 1},
    ),
    "qwen3_5": ("Qwen3_5Text", _DELTA_NET),
    "qwen3_5_moe": ("Qwen3_5MoeText", _DELTA_NET | _QWEN_EXPERTS),
    "qwen3_next": ("Qwen3Next", _DELTA_NET | _QWEN_EXPERTS),
    "nemotron_h": (
        "NemotronH",
        _GROUPED
        | {"hybrid_override_pattern": "ME*M-", "num_hidden_layers": 5, "head_dim": 32}
        | {"mamba_num_heads": 8, "mamba_head_dim": 24, "n_groups": 4, "ssm_state_size": 20}
        | {"moe_shared_expert_intermediate_size": 96, "moe_latent_size": 64, "chunk_size": 32},
    ),
    "granitemoehybrid": (
        "GraniteMoeHybrid",
        _GRANITE
        | _EXPERTS
        | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
        | {"mamba_n_heads": 6, "mamba_d_state": 16, "mamba_chunk_size": 32}
        | {"intermediate_size": 64, "shared_intermediate_size": 96},
    ),
    "gemma4": (
        "Gemma4Text",
        _GEMMA4
        | {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"layer_types": ["sliding_attention", *_GEMMA4["layer_types"] * 2]}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 400},
    ),
    "gemma4_moe": (
        "Gemma4Text",
        _GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 64}
        | {"hidden_size_per_layer_input": 0},
    ),
    "gemma4_unified": ("Gemma4UnifiedText", _GEMMA4),
    "deepseek_v3": (
        "DeepseekV3",
        _LATENT
        | {"first_k_dense_replace": 1, "n_shared_experts": 2}
        | {"rope_parameters": _YARN | _MSCALES},
    ),
    "kimi_k2": (
        "DeepseekV3",
        _LATENT | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    ),
    "glm4_moe_lite": ("Glm4MoeLite", _LATENT | {"q_lora_rank": None}),
    "glm4_moe": (
        "Glm4Moe",
        _GROUPED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    ),
    "ministral3": (
        "Ministral3",
        {"head_dim": 32, "rope_parameters": _YARN | _MSCALES | {"llama_4_scaling_beta": 0.5}},
    ),
    "granite": ("Granite", _GRANITE),
    "starcoder": ("GPTBigCode", {}),
    "starcoder, multi-head": ("GPTBigCode", {"multi_query": False}),
}
NAMES = [*SETTINGS, "santacoder", "refact"]
RECURRENT = ["lfm2_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h", "granitemoehybrid"]
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
_QWEN_TOWER |= {"out_hidden_size": 96, "num_position_embeddings": 4}
_GEMMA_TOWER = _TOWER | {"position_embedding_size": 4}
# Families that are published inside a model that also sees images: its class, and its tower.
WRAPPERS = {
    "qwen3_5": ("Qwen3_5", _QWEN_TOWER),
    "qwen3_5_moe": ("Qwen3_5Moe", _QWEN_TOWER),
    "gemma4": ("Gemma4", _GEMMA_TOWER),
    "gemma4_moe": ("Gemma4", _GEMMA_TOWER),
    "gemma4_unified": ("Gemma4Unified", {"mm_embed_dim": 16, "mm_posemb_size": 4}),
    "kimi_k2": ("Kimi_K25", _TOWER),
    "ministral3": ("Mistral3", _TOWER | {"model_type": "pixtral"}),
}


def write(name, folder, saving=None, **changes):
    """Gives the oracle."""
    if name == "refact":
        return _refact(folder)
    if name == "santacoder":
        truth = write("starcoder", folder)
        _as_santacoder(folder)
        return truth
    family, settings = SETTINGS[name]
    sizes = _BIGCODE | {"bos_token_id": 0} if family == "GPTBigCode" else _SIZES
    values = json.loads(json.dumps(sizes | settings | changes))  # transformers edits what it gets
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**values)
    if name in WRAPPERS:
        wrapper, tower = WRAPPERS[name]
        config = getattr(transformers, f"{wrapper}Config")(
            text_config=config,
            vision_config=dict(tower),
            tie_word_embeddings=config.tie_word_embeddings,
        )
    model = oracle.auto_class(config).from_config(config)
    for key, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if key.endswith("A_log"):  # from heads that remember the whole prompt to forgetful ones
            tensor.uniform_(-5, 0.5)
        elif key.endswith(("sinks", "correction_bias", "expert_bias")):
            tensor.normal_(0, 2 if key.endswith("sinks") else 0.2)
        elif tensor.ndim == 1 or key.endswith("bias"):
            adds_one = family.startswith(_NORMS_ADD_ONE) and "linear_attn" not in key
            centre = 0 if key.endswith("bias") or (adds_one and "Gemma4" not in family) else 1
            # Gemma 4 does not scale its scores, and so learns small norms.
            size = 0.15 if "Gemma4" in family and "q_norm" in key else 1
            tensor.normal_(centre * size, 0.2 * size)
        elif key.endswith(
            ("conv.conv.weight", "conv1d.weight")
        ):  # large, so that a wrong state shows
            tensor.normal_(0, 0.5)
        else:  # gpt-oss's gates must reach their clamp
            tensor.normal_(0, 0.3 if family == "GptOss" and "gate_up" in key else 0.07)
    if family == "GptOss":
        for layer in model.model.layers:
            layer.mlp.experts.down_proj.data *= 0.1
    model.half().save_pretrained(folder, **saving or {})
    models.byte_level_tokenizer(folder)
    return oracle.load(folder)


def rewrite(folder, change):
    """`change` takes a name and a tensor, and gives the tensors to keep in its place."""
    path = folder / "model.safetensors"
    changed = [change(name, tensor) for name, tensor in load_file(path).items()]
    save_file({k: v.contiguous().clone() for tensors in changed for k, v in tensors.items()}, path)


def _as_santacoder(folder):
    def change(name, tensor):
        parts = {name: tensor}
        if "c_attn" in name:
            parts = {name.replace("c_attn", "q_attn"): tensor[:96]}
            parts[name.replace("c_attn", "kv_attn")] = tensor[96:]
        return {k: v.t() if ".h." in k else v for k, v in parts.items()}

    rewrite(folder, change)
    models.edit_json(
        folder / "config.json",
        model_type="gpt2",
        architectures=["GPT2LMHeadCustomModel"],
        attention_head_type="multiquery",
    )


def _refact(folder):
    """The oracle is a plain forward pass, from the model's equations."""
    torch.manual_seed(0)
    shapes = {"transformer.wte": (400, 96), "ln_f": (96,), "lm_head": (400, 96)}
    for i in range(2):
        layer = {
            "ln_1": (96,), "ln_2": (96,), "attn.q": (96, 96), "attn.kv": (32, 96),
            "attn.c_proj": (96, 96), "mlp.gate_up_proj": (512, 96), "mlp.c_proj": (96, 256),
        }  # fmt: skip
        shapes |= {f"transformer.h.{i}.{name}": shape for name, shape in layer.items()}
    w = {name: (torch.randn(s) / 10 + (len(s) == 1)).half().float() for name, s in shapes.items()}
    w["transformer.wte"] = (w["transformer.wte"] + 0.1).half().float()  # so that the mean matters
    save_file({f"{k}.weight": v.half() for k, v in w.items()}, folder / "model.safetensors")
    config = {"architectures": ["GPTRefactForCausalLM"], "n_embd": 96, "n_head": 6, "n_layer": 2}
    (folder / "config.json").write_text(
        json.dumps(config | {"n_positions": 2048, "vocab_size": 400})
    )
    models.byte_level_tokenizer(folder)
    slopes = 2 ** -torch.tensor([2.0, 4, 6, 8, 1, 3])

    def forward(ids):
        x, at = w["transformer.wte"][ids[0]], torch.arange(ids.shape[1])
        bias = (-slopes[:, None, None] * (at[:, None] - at)).masked_fill(
            at > at[:, None], -torch.inf
        )
        for i in range(2):
            tensors = {k.removeprefix(f"transformer.h.{i}."): v for k, v in w.items()}
            a = F.layer_norm(x, (96,), tensors["ln_1"])
            q, (k, v) = (
                (a @ tensors["attn.q"].T).view(-1, 6, 16),
                (a @ tensors["attn.kv"].T).chunk(2, 1),
            )
            attended = (q.transpose(0, 1) @ k.T / 4 + bias).softmax(-1) @ v
            x = x + attended.transpose(0, 1).flatten(1) @ tensors["attn.c_proj"].T
            gate, up = (
                F.layer_norm(x, (96,), tensors["ln_2"]) @ tensors["mlp.gate_up_proj"].T
            ).chunk(2, 1)
            x = x + (F.silu(gate) * up) @ tensors["mlp.c_proj"].T
        return SimpleNamespace(logits=(F.layer_norm(x, (96,), w["ln_f"]) @ w["lm_head"].T)[None])

    return forward
