"""LoRA, X-LoRA and control vectors, against peft."""

import json
import random
import shutil

import peft
import pytest
import torch

from shardline_shard.common.errors import LoadError
from support import adapters, families, gguf_files, models, oracle, quantizers
from support.shards import INSTRUCTION_SETS, Shards

PROMPT = random.Random(0).choices(range(400), k=60)
SETUPS = [("reference", 1), ("cpu", 2)]


def check(base, truth, uses, setups=SETUPS, tolerance=0.003, scalings_frozen_at=None, **options):
    for kernels, count in setups:
        result = Shards(
            base, kernels, count, adapters=uses, scalings_frozen_at=scalings_frozen_at, **options
        ).generate(PROMPT, 16, 25)
        oracle.check(truth, PROMPT, result, tolerance)


def test_the_adapters_here_matter(tiny, tmp_path):
    with pytest.raises(AssertionError):
        check(tiny, adapters.lora(tiny, tmp_path, target_modules=["k_proj"]), [], tolerance=0.03)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"r": 40, "use_rslora": True},
        {
            "rank_pattern": {"v_proj": 3, r"1\.mlp\.up_proj": 17},
            "alpha_pattern": {"^model.layers.0.*": 30},
        },
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "lm_head", "o_proj"]},
        {"target_modules": ["lm_head"], "use_dora": True},
    ],
    ids=str,
)
def test_lora_options(tiny, tmp_path, options):
    check(tiny, adapters.lora(tiny, tmp_path, **options), [tmp_path], [*SETUPS, ("cpu", 5)])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("phi2", {"use_dora": True}),
        ("phi3", {}),
        ("lfm2", {"use_dora": True}),
        ("gemma2", {"target_modules": ["embed_tokens", "q_proj", "down_proj"]}),
        ("starcoder, multi-head", {"use_dora": True}),
    ],
)
def test_lora_on_biases_fused_modules_and_scaled_embeddings(tmp_path, family, options):
    families.write(family, tmp_path)
    check(tmp_path, adapters.lora(tmp_path, tmp_path / "a", **options), [tmp_path / "a"])


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_5", r".*language_model.*_proj\w*"),
        ("qwen3_5_moe", r".*language_model.*(shared_expert\.\w+_proj|shared_expert_gate)"),
        ("qwen3_next", r".*attn\.\w*proj\w*"),
        ("nemotron_h", r".*(in|[qkvo]|latent|(mixer|shared_experts)\.(up|down))_proj"),
        ("granitemoehybrid", r".*(in_proj|[qkvo]_proj|shared_mlp\.\w+_linear)"),
        ("lfm2_moe", r".*(in_proj|out_proj|[qkv]_proj)"),
        ("gemma4", r".*language_model.*(_proj|input_gate|projection)"),
        ("gemma4_moe", r".*language_model.*(attn|mlp)\.\w+_proj"),
        ("deepseek_v3", r".*(q_[ab]_proj|with_mqa|o_proj)"),
        ("granite", "all-linear"),
    ],
)
def test_lora_on_recurrent_and_latent_layers_and_shared_experts(tmp_path, family, targets):
    families.write(family, tmp_path)
    truth = adapters.lora(
        tmp_path, tmp_path / "a", target_modules=targets, use_dora="expert" not in targets
    )
    check(tmp_path, truth, [tmp_path / "a"])


def test_a_lora_on_the_latents_expansion_is_refused(tmp_path):
    families.write("deepseek_v3", tmp_path)
    adapters.lora(tmp_path, tmp_path / "a", target_modules=["kv_b_proj"])
    with pytest.raises(LoadError, match=r"kv_b_proj.* is for no module"):
        Shards(tmp_path, adapters=[tmp_path / "a"])


def test_dora_on_transposed_matrices(tmp_path):
    models.gpt2(tmp_path)
    check(
        tmp_path,
        adapters.lora(tmp_path, tmp_path / "a", use_dora=True, fan_in_fan_out=True),
        [tmp_path / "a"],
    )


def test_lora_on_quantized_and_gguf_bases(tmp_path):
    families.write("mistral", base := tmp_path / "float", sliding_window=None)
    packed = quantizers.quantize("gptq", base, tmp_path / "gptq")
    truth, uses = adapters.lora(base, tmp_path / "a", use_dora=True), [tmp_path / "a"]
    check(packed, truth, uses, [("reference", 2)])
    check(packed, truth, uses, [("cpu", 2)], 0.05)
    check(gguf_files.write(base, tmp_path / "a.gguf", "llama", "F32"), truth, uses)
    check(base, truth, uses, [("cpu", 1)], 0.05, quantize="int8")


def test_a_blend_and_a_control_vector(tmp_path):
    base = models.llama(tmp_path / "base", num_hidden_layers=4)
    adapters.lora(base, tmp_path / "a", 1)
    adapters.lora(base, tmp_path / "b", 2, r=20, target_modules=["q_proj", "up_proj"])
    model = peft.PeftModel.from_pretrained(oracle.load(base), tmp_path / "a", "a")
    model.load_adapter(tmp_path / "b", "b")
    model.add_weighted_adapter(["a", "b"], [0.7, -0.4], "both", combination_type="cat")
    model.set_adapter("both")
    directions = dict(zip((1, 2, 3), torch.randn(3, 192), strict=True))
    adapters.control_vector(tmp_path / "v.gguf", directions)
    layers = model.base_model.model.model.layers
    truth = adapters.steered(model.eval(), layers, {2: -1.5 * directions[2]})
    check(
        base,
        truth,
        [(tmp_path / "a", 0.7), (tmp_path / "b", -0.4), (tmp_path / "v.gguf", -1.5, 2, 2)],
    )


ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@pytest.mark.parametrize(
    "family", ["mistral", "mixtral", "gemma", "gemma2", "phi2", "phi3", "starcoder2"]
)
def test_xlora_families(tmp_path, family):
    families.write(family, tmp_path)
    targets = [ATTENTION if family == "mixtral" else "all-linear"] * 2
    check(
        tmp_path,
        adapters.xlora(tmp_path, tmp_path / "x", targets)[0],
        [tmp_path / "x"],
        tolerance=0.005,
    )


@pytest.mark.parametrize(("family", "architecture"), [("mistral", "llama"), ("phi3", "phi3")])
def test_xlora_on_gguf(tmp_path, family, architecture):
    families.write(family, tmp_path, rope_parameters=None)
    truth, _ = adapters.xlora(tmp_path, tmp_path / "x")
    check(gguf_files.write(tmp_path, tmp_path / "a.gguf", architecture), truth, [tmp_path / "x"])
    path = gguf_files.write(tmp_path, tmp_path / "b.gguf", architecture, "Q8_0")
    check(path, truth, [tmp_path / "x"], [("cpu", 1)], 0.05)


@pytest.mark.parametrize(
    "options",
    [
        {"layerwise_scalings": False, "global_scaling_weight": 1.7},
        {"xlora_depth": 3, "softmax_temperature": 0.3, "xlora_dropout_p": 0.0},
        {"top_k_lora": 2},
        {"top_k_lora": 2, "enable_softmax_topk": True, "enable_softmax": False},
        {"scaling_pass_value": 0.4, "global_scaling_weight": 0.8},
    ],
    ids=str,
)
def test_xlora_options(tiny, tmp_path, options):
    targets = ["all-linear", ATTENTION, ["v_proj", "down_proj"]]
    truth, _ = adapters.xlora(tiny, tmp_path / "x", targets, **options)
    check(tiny, truth, [tmp_path / "x"], tolerance=0.003 if "top_k_lora" not in options else 0.02)


@pytest.fixture(scope="module")
def mixed(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("xlora") / "x"
    return folder, *adapters.xlora(tiny, folder, [["q_proj", "up_proj"]] * 3, xlora_depth=2)


MODULES = [
    f"model.layers.{i}.{name}" for i in (0, 1) for name in ("self_attn.q_proj", "mlp.up_proj")
]


def test_xlora_in_the_layout_of_mistral_rs(tiny, mixed, tmp_path):
    check(tiny, mixed[1], [adapters.as_mistralrs(mixed[0], tmp_path, MODULES)])


@pytest.mark.parametrize("position", [30, 59, 63])
def test_frozen_scalings(tiny, mixed, position):
    check(tiny, adapters.frozen(mixed[2], position), [mixed[0]], scalings_frozen_at=position)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_chunks_and_threads_change_no_bit(tiny, mixed, tmp_path, monkeypatch, isa):
    monkeypatch.setenv("SHARDLINE_CPU_ISA", isa)
    adapters.lora(tiny, tmp_path, r=20, use_dora=True)
    one, three = (Shards(tiny, threads=n, adapters=[mixed[0], tmp_path]) for n in (1, 3))
    assert one.generate(PROMPT, 5) == three.generate(PROMPT, 5, 1) == three.generate(PROMPT, 5, 37)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"bias": "all"}, "`bias`"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"r": 9}, r"lora_A.weight has shape \[8, 192\]"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"rank_pattern": {"(": 1}}, "rank_pattern"),
    ],
)
def test_lora_options_that_we_lack_are_refused(tiny, tmp_path, changes, named):
    adapters.lora(tiny, tmp_path, target_modules=["q_proj"])
    models.edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(LoadError, match=named):
        Shards(tiny, adapters=[tmp_path])


def test_adapters_of_another_model_are_refused(tiny, tmp_path):
    for name, changes, targets, named in [
        ("deeper", {"num_hidden_layers": 3}, ["q_proj"], "layers.2.self_attn.q_proj"),
        ("wider", {"intermediate_size": 64}, ["up_proj"], r"has shape \[64, 8\]"),
        ("retrained", {"attention_bias": True}, ["lm_head"], "differs from the base's"),
    ]:
        adapters.lora(
            models.llama(tmp_path / name, **changes), tmp_path / name / "a", target_modules=targets
        )
        with pytest.raises(LoadError, match=named):
            Shards(tiny, adapters=[tmp_path / name / "a"])
    for directions, named in [
        ({0: torch.ones(192)}, "direction.0"),
        ({1: torch.ones(9)}, r"shape \[9\]"),
    ]:
        with pytest.raises(LoadError, match=named):
            Shards(tiny, adapters=[adapters.control_vector(tmp_path / "v.gguf", directions)])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda o: o["layers"].pop(MODULES[1]), "lacks layers.0.mlp.up_proj"),
        (lambda o: o["layers"].update({"model.layers.5.mlp.up_proj": 4}), "layers.5"),
        (lambda o: o["layers"].update({MODULES[0]: 0}), "each once"),
        (
            lambda o: o["layers"].update({"model.layers.0.mlp.down_proj": 4}),
            r"last.weight has shape",
        ),
        (lambda o: o["order"].pop(), "`order`"),
    ],
)
def test_an_ordering_is_checked_against_the_model(tiny, mixed, tmp_path, change, named):
    path = adapters.as_mistralrs(mixed[0], tmp_path, MODULES) / "ordering.json"
    change(ordering := json.loads(path.read_text()))
    path.write_text(json.dumps(ordering))
    with pytest.raises(LoadError, match=named):
        Shards(tiny, adapters=[tmp_path])


def test_a_missing_expert_is_named(tiny, mixed, tmp_path):
    shutil.copytree(mixed[0], tmp_path / "x", ignore=shutil.ignore_patterns("1"))
    with pytest.raises(LoadError, match="expert '1'"):
        Shards(tiny, adapters=[tmp_path / "x"])
