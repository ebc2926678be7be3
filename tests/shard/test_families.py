"""Every family, and its other layouts and formats, against transformers."""

import json
import random

import pytest
import torch

from shardline_shard.common.errors import LoadError
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.cache import KvGroups
from shardline_shard.models.loader import load
from shardline_shard.runner.host import HostRunner
from support import families, models, oracle, quantizers
from support.direct import Direct
from support.shards import TOLERANCE, Shards

PROMPT = random.Random(0).choices(range(400), k=150)


@pytest.fixture(scope="module", params=families.NAMES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    return folder, families.write(request.param, folder)


def check(folder, truth, kernels="reference", count=1, tolerance=0.003, **options):
    oracle.check(
        truth, PROMPT, Shards(folder, kernels, count, **options).generate(PROMPT, 30, 64), tolerance
    )


@pytest.mark.parametrize(("kernels", "count"), [("reference", 1), ("reference", 4), ("cpu", 2)])
@pytest.mark.quick(count=[2, 4])
def test_prefill_and_decode(family, kernels, count):
    check(*family, kernels, count, 0.003 if kernels == "reference" else 0.01)


def test_quantized_while_loading(family):
    check(*family, "cpu", 2, 0.05, quantize="int8")


def test_chunks_and_threads_change_no_bit(family):
    one, three = (Shards(family[0], quantize="int4", threads=threads) for threads in (1, 3))
    assert one.generate(PROMPT, 5) == three.generate(PROMPT, 5, 1) == three.generate(PROMPT, 5, 37)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("starcoder", "gptq"),
        ("starcoder", "awq"),
        ("starcoder, multi-head", "gptq"),
        ("phi3", "awq"),
        ("mixtral", "gptq"),
        ("qwen3_moe", "awq"),
        ("minimax_m2", "fp8"),
        ("gpt_oss", "mxfp4"),
        ("lfm2", "gptq"),
        ("qwen3_next", "fp8"),
        ("nemotron_h", "gptq"),
        ("deepseek_v3", "fp8"),
        ("glm4_moe_lite", "awq"),
    ],
)
@pytest.mark.quick(name=["starcoder", "phi3", "mixtral", "gpt_oss", "qwen3_next", "deepseek_v3"])
def test_quantized_checkpoints_under_a_split(tmp_path, name, method):
    families.write(name, tmp_path / "float")
    folder = quantizers.quantize(method, tmp_path / "float", tmp_path / "quantized")
    for kernels, count in [("reference", 3), ("cpu", 1), ("cpu", 2)]:
        check(folder, oracle.cached(tmp_path / "float"), kernels, count, TOLERANCE[kernels])


@pytest.mark.parametrize(
    "name",
    [
        "mixtral",
        "minimax_m2",
        "qwen3_moe",
        "qwen3_5_moe",
        "lfm2_moe",
        "nemotron_h",
        "granitemoehybrid",
        "kimi_k2",
    ],
)
def test_experts_saved_as_one_tensor(tmp_path, name):
    truth = families.write(name, tmp_path, {"save_original_format": False})
    assert b'.experts.down_proj"' in (tmp_path / "model.safetensors").read_bytes()
    check(tmp_path, truth, count=2)


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "phi2", "phi3", "qwen2", "qwen3", "gpt_oss"])
def test_configs_in_the_old_spelling(tmp_path, name):
    truth = families.write(name, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    rope, _ = config.pop("rope_parameters"), config.pop("layer_types", None)
    if name == "gemma3":
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        config["sliding_window_pattern"], rope = 3, rope["full_attention"]
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.pop("rope_type").replace("longrope", "su")
    config["rope_scaling"] = None if kind == "default" else rope | {"type": kind}
    (tmp_path / "config.json").write_text(json.dumps(config))
    check(tmp_path, truth)


@pytest.mark.parametrize(
    "changes",
    [
        {"conv_bias": True, "conv_L_cache": 4, "tie_word_embeddings": False},
        {"block_auto_adjust_ff_dim": False, "conv_L_cache": 2},
        {"block_ffn_dim_multiplier": 1.3},
    ],
    ids=str,
)
def test_lfm2_options(tmp_path, changes):
    check(tmp_path, families.write("lfm2", tmp_path, **changes), "cpu", 3, 0.01)


def test_lfm2_in_its_first_configs_spelling(tmp_path):
    truth = families.write("lfm2", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["layer_types"], config["rope_parameters"]
    config |= {"full_attn_idxs": [1], "block_ff_dim": config.pop("intermediate_size")}
    config["tie_embedding"] = config.pop("tie_word_embeddings")
    (tmp_path / "config.json").write_text(json.dumps(config))
    check(tmp_path, truth)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (
            "qwen3_5",
            {"linear_num_value_heads": 4, "attention_bias": True, "tie_word_embeddings": True},
        ),
        (
            "nemotron_h",
            {
                "n_groups": 1,
                "moe_latent_size": None,
                "use_bias": True,
                "time_step_limit": [0.3, 0.9],
            },
        ),
        (
            "granitemoehybrid",
            {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 3},
        ),
        (
            "deepseek_v3",
            {"rope_interleave": False, "attention_bias": True, "norm_topk_prob": False},
        ),
        ("gemma4_moe", {"use_bidirectional_attention": "vision", "attention_bias": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_options_of_recurrent_latent_and_gemma_4_layers(tmp_path, name, changes):
    check(tmp_path, families.write(name, tmp_path, **changes), "cpu", 3, 0.01)


@pytest.mark.parametrize("kernels", TOLERANCE)
@pytest.mark.parametrize("name", ["gemma4", "qwen3_5", "deepseek_v3"])
def test_an_int8_cache_of_shared_gated_and_latent_layers(tmp_path, name, kernels):
    check(tmp_path, families.write(name, tmp_path), kernels, 2, 0.02, kv_cache_dtype="int8")


def test_gemma_4_as_it_is_published(tmp_path):
    """Its config names the full layers' sizes, and it holds keys that shared layers do not use."""
    truth = families.write("gemma4", tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    del text["per_layer_config"]
    models.edit_json(tmp_path / "config.json", text_config=text | {"global_head_dim": 64})
    unused = {"model.language_model.layers.4.self_attn.k_proj.weight": torch.ones(2, 2)}
    families.rewrite(tmp_path, lambda name, tensor: {name: tensor} | unused)
    check(tmp_path, truth)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("qwen3_5", "mtp.layers.0.mlp.up_proj.weight"), ("glm4_moe", "model.layers.2.enorm.weight")],
)
def test_layers_that_predict_further_tokens_are_skipped(tmp_path, name, tensor):
    truth = families.write(name, tmp_path)
    models.edit_json(tmp_path / "config.json", num_nextn_predict_layers=1)
    families.rewrite(tmp_path, lambda key, x: {key: x, tensor: torch.ones(2)})
    check(tmp_path, truth)


def test_rows_that_need_no_logits_skip_the_layers_that_store_nothing(tmp_path, monkeypatch):
    families.write("gemma4", tmp_path)
    model, rows = load(tmp_path, kernels="reference"), []
    attend = model.decoder.ops.attend
    monkeypatch.setattr(
        model.decoder.ops, "attend", lambda x, *rest: rows.append(len(x)) or attend(x, *rest)
    )
    driver = Direct(model)
    runner = HostRunner(model, driver.config, TensorParallelGroup())

    def with_one_output(step):
        step.chunks[3] = 1
        return runner.step(step)

    driver.generate(with_one_output, PROMPT, 1)
    assert rows == [len(PROMPT)] * 3 + [1] * 2


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("qwen3_5", {"proportions": (1,) * 5}, "only 4 linear attention key heads"),
        ("nemotron_h", {"proportions": (1,) * 5}, "only 4 groups of Mamba heads"),
        ("deepseek_v3", {"kv_cache_dtype": "int4"}, "use int8"),
    ],
)
def test_flags_that_do_not_fit_the_model(tmp_path, name, options, named):
    families.write(name, tmp_path)
    with pytest.raises(LoadError, match=named):
        load(tmp_path, **options)


def test_the_text_model_of_a_gemma_3_that_sees_images(tmp_path):
    truth = families.write("gemma3", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "gemma3", "text_config": config})
    )
    eye = {"vision_tower.patch.weight": torch.ones(2, 2)}
    families.rewrite(tmp_path, lambda name, tensor: {f"language_model.{name}": tensor} | eye)
    check(tmp_path, truth)


def test_longrope_takes_its_short_factors_in_a_short_context(tmp_path):
    check(tmp_path, families.write("phi3", tmp_path, original_max_position_embeddings=1024))


@pytest.mark.parametrize(
    "more", [{"mscale": 2.0, "mscale_all_dim": 0.5}, {"attention_factor": 0.7, "beta_slow": 0.1}]
)
def test_yarn_options(tmp_path, more):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512} | more
    check(tmp_path, families.write("mistral", tmp_path, rope_parameters=rope))


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("phi2", {"qk_layernorm": True}, "qk_layernorm"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("lfm2", {"layer_types": ["conv"] * 3}, "some layer full_attention"),
        ("lfm2", {"layer_types": ["conv", "mamba", "conv"]}, "layer_types"),
        ("lfm2", {"conv_L_cache": 9}, "conv_L_cache"),
        ("lfm2", {"conv_L_cache": 4}, r"conv.weight has shape \[96, 1, 3\]"),
        ("deepseek_v3", {"model_type": "deepseek_v32"}, "'deepseek_v32'.* sparse attention"),
        ("deepseek_v3", {"model_type": "deepseek_v4"}, "several residual streams"),
        ("deepseek_v3", {"model_type": "glm_moe_dsa"}, "sparse attention"),
        ("deepseek_v3", {"model_type": "qwen4_exp"}, "several residual streams"),
        ("deepseek_v3", {"n_group": 3}, "n_group"),
        ("deepseek_v3", {"kv_lora_rank": 40}, "kv_lora_rank"),
        ("qwen3_next", {"linear_num_value_heads": 6}, "linear_num_value_heads"),
        ("nemotron_h", {"time_step_limit": [2, 1]}, "time_step_limit"),
        ("nemotron_h", {"layers_block_type": ["linear_attention"]}, "some layer full_attention"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("minimax_m2", {"scoring_func": "softmax"}, "scoring_func"),
        ("gpt_oss", {"swiglu_limit": 3.0}, "swiglu_limit"),
        ("mixtral", {"num_experts_per_tok": 6}, "only 5 experts"),
        ("mixtral", {"num_local_experts": 6}, r"gate.weight has shape \[5, 96\]"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope", "long_factor": [1]}}, "_factor"),
    ],
)
def test_refused_by_name(tmp_path, name, changes, named):
    families.write(name, tmp_path)
    models.edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(LoadError, match=named):
        load(tmp_path)


def test_a_missing_tensor_is_found_before_any_layer_is_loaded(tmp_path):
    families.write("mixtral", tmp_path)
    families.rewrite(
        tmp_path, lambda k, v: {} if "1.block_sparse_moe.experts.4.w2" in k else {k: v}
    )
    with pytest.raises(LoadError, match=r"no tensor layers.1.block_sparse_moe.experts.4.w2"):
        load(tmp_path, progress=lambda _: pytest.fail("loading began"))


@pytest.mark.parametrize(
    ("windows", "num_groups", "layers_per_group"),
    [
        ([0] * 7, 1, 7),
        ([9, 0] * 12, 2, 12),
        (([9] * 5 + [0]) * 4 + [9] * 2, 7, 4),
        ([0, 9, 9], 3, 1),
    ],
)
def test_layers_form_cache_groups_of_equal_size(windows, num_groups, layers_per_group):
    groups = KvGroups.of(windows)
    assert (len(groups.windows), groups.layers_per_group) == (num_groups, layers_per_group)
    assert len(set(groups.places)) == len(windows)
    assert [groups.windows[g] for g, index in groups.places if index < layers_per_group] == windows


@pytest.mark.parametrize("kernels", TOLERANCE)
@pytest.mark.parametrize(
    ("kind", "size", "tolerance"),
    [("fp8_e4m3fn", 64, 0.06), ("fp8_e5m2", 64, 0.12), ("int8", 72, 0.02), ("int4", 40, 0.25)],
)
def test_quantized_kv_cache(tiny, kernels, kind, size, tolerance):
    check(tiny, oracle.cached(tiny), kernels, 2, tolerance, kv_cache_dtype=kind)
    assert load(tiny, kv_cache_dtype=kind).layout.kv_block_bytes == 2 * 16 * 2 * size


@pytest.mark.parametrize(
    "scales",
    [
        {"k_scale": 200.0, "v_scale": [[[100.0]], [[300.0]], [[200.0]]]},
        {"k_proj.k_scale": 200.0, "v_proj.v_scale": [100.0]},
        {"kv_scale": 150.0},
    ],
    ids=str,
)
def test_an_fp8_cache_uses_the_checkpoints_scales(tmp_path, scales):
    truth = families.write("mistral", tmp_path)
    # Keys and values far past FP8's 448, in a model that is otherwise the same.
    gains = {"q_proj": 2**-11, "k_proj": 2**11, "v_proj": 2**11, "o_proj": 2**-11}
    families.rewrite(tmp_path, lambda k, v: {k: v.float() * gains.get(k.split(".")[-2], 1)})
    with pytest.raises(AssertionError):
        check(tmp_path, truth, "cpu", 1, 0.1, kv_cache_dtype="fp8_e4m3fn")
    added = {
        f"model.layers.{i}.self_attn.{k}": torch.tensor(v)
        for i in (0, 1)
        for k, v in scales.items()
    }
    families.rewrite(tmp_path, lambda k, v: {k: v} | added)
    check(tmp_path, truth, "cpu", 2, 0.1, kv_cache_dtype="fp8_e4m3fn")
    check(tmp_path, truth, "cpu", 1)
