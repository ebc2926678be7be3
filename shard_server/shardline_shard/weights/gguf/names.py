"""Where a GGUF file keeps the tensors that the model families ask for by transformers' names."""

import re
from collections import defaultdict
from collections.abc import Container
from typing import Literal, NamedTuple

# GGUF's name for a module, and the names that the families use for it. If a name is here twice, the
# first that a file has counts. After a slash comes the half of a fused tensor.
_OUTSIDE_BLOCKS = {
    "token_embd": "embed_tokens embeddings wte",
    "output_norm": "norm norm_f ln_f embedding_norm",
    "token_embd_norm": "embedding_norm",
    "output": "lm_head",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
_IN_BLOCKS = {
    # Norms
    "attn_norm": "input_layernorm ln_1 operator_norm norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm pre_feedforward_layernorm ln_2",
    "post_ffw_norm": "post_feedforward_layernorm",
    # Attention
    "attn_qkv": "self_attn.qkv_proj linear_attn.in_proj_qkv",
    "attn_q": "self_attn.q_proj attn.q mixer.q_proj",
    "attn_k": "self_attn.k_proj attn.k mixer.k_proj",
    "attn_v": "self_attn.v_proj attn.v mixer.v_proj",
    "attn_q_norm": "self_attn.q_norm self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_norm self_attn.k_layernorm",
    "attn_output": "self_attn.o_proj self_attn.out_proj attn.c_proj mixer.o_proj",
    "attn_sinks.weight": "self_attn.sinks",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    # Recurrent layers
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.conv": "conv.conv",
    "shortconv.out_proj": "conv.out_proj",
    "ssm_in": "mixer.in_proj mamba.in_proj linear_attn.in_proj_qkvz",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate/first": "linear_attn.in_proj_qkv",
    "attn_qkv_gate/last": "linear_attn.in_proj_z",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta_alpha/first": "linear_attn.in_proj_b",
    "ssm_beta_alpha/last": "linear_attn.in_proj_a",
    "ssm_conv1d": "mixer.conv1d mamba.conv1d linear_attn.conv1d",
    "ssm_a": "mixer.A_log mamba.A_log linear_attn.A_log",
    "ssm_d": "mixer.D mamba.D",
    "ssm_dt.bias": "mixer.dt_bias mamba.dt_bias linear_attn.dt_bias",
    "ssm_norm": "mixer.norm mamba.norm linear_attn.norm",
    "ssm_out": "mixer.out_proj mamba.out_proj linear_attn.out_proj",
    # Shared experts and MLPs
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj mlp.shared_experts.gate_proj "
    "shared_mlp.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj mlp.shared_experts.up_proj shared_mlp.up_proj "
    "mixer.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj mlp.shared_experts.down_proj "
    "shared_mlp.output_linear mixer.shared_experts.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate": "mlp.gate_proj mlp.linear_1 feed_forward.w1 shared_mlp.gate_proj",
    "ffn_up": "mlp.up_proj mlp.linear_3 mlp.gate_up_proj feed_forward.w3 shared_mlp.up_proj "
    "mixer.up_proj",
    "ffn_down": "mlp.down_proj mlp.c_proj feed_forward.w2 shared_mlp.output_linear mixer.down_proj",
    # Routed experts, by the name after an expert's number
    "ffn_gate_inp": "block_sparse_moe.gate mlp.gate mlp.router mixer.gate feed_forward.gate "
    "router.proj",
    "exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias feed_forward.expert_bias "
    "mlp.gate.e_score_correction_bias mixer.gate.e_score_correction_bias",
    "ffn_gate_exps": "w1 gate_proj",
    "ffn_up_exps": "w3 up_proj",
    "ffn_gate_up_exps/first": "w1 gate_proj",
    "ffn_gate_up_exps/last": "w3 up_proj",
    "ffn_down_exps": "w2 down_proj",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
    # Gemma 4
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
_PATH = re.compile(
    r"(?:(?:layers|h)\.(\d+)\.)?(?:(?:\w+\.)?experts\.(\d+)\.)?(.*?)(\.weight|\.bias)?"
)


class Place(NamedTuple):
    name: str  # in the file
    expert: int | None
    half: Literal["", "first", "last"]  # the rows, if the tensor has another module's too


def _by_family_name(table: dict[str, str]) -> dict[str, list[str]]:
    inverse = defaultdict(list)
    for gguf_name, names in table.items():
        for name in names.split():
            inverse[name].append(gguf_name)
    return dict(inverse)


_TABLES = _by_family_name(_OUTSIDE_BLOCKS), _by_family_name(_IN_BLOCKS)


def locate(name: str, stored: Container[str]) -> Place:
    """For a tensor or a module. If the file lacks it, this gives the usual place."""
    match = _PATH.fullmatch(name)
    assert match
    block, expert, module, suffix = match.groups("")
    places = []
    for candidate in _TABLES[bool(block)].get(module, [module]):
        stem, _, half = candidate.partition("/")
        prefix = f"blk.{block}." if block else ""
        places.append(Place(prefix + stem + suffix, int(expert) if expert else None, half))  # type: ignore[arg-type]
    found = (p for p in places if p.name in stored or f"{p.name}.weight" in stored)
    return next(found, places[0])
