"""Variants of the quantized formats, packed here bit by bit with Python's integers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from shardline_shard.common.errors import LoadError
from shardline_shard.weights.checkpoint import Slice
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.folder import Folder, quantized_format
from support.quantizers import NVFP4, packer, settings, stream

OUTPUTS, INPUTS = 64, 96


def random_quantized(bits, group, act_order=False):
    """Gives codes, zero points, scales, groups, and the float weight that they stand for."""
    torch.manual_seed(0)
    groups = torch.arange(INPUTS) // (group if group > 0 else INPUTS)
    num_groups = int(groups[-1]) + 1
    groups = groups[torch.randperm(INPUTS)] if act_order else groups
    codes, zeros = (
        torch.randint(2**bits, (INPUTS, OUTPUTS)),
        torch.randint(2**bits, (num_groups, OUTPUTS)),
    )
    zeros[:, ::5] = 0
    scales = torch.rand(num_groups, OUTPUTS).half()
    return codes, zeros, scales, groups, (scales.float()[groups] * (codes - zeros[groups])).T


def gptq_tensors(bits, group, act_order=False, writer="v2"):
    codes, zeros, scales, groups, expected = random_quantized(bits, group, act_order)
    if writer == "v2":
        qzeros = stream(zeros, bits)
    elif writer == "gptqmodel" and bits != 3:
        qzeros = stream(zeros, bits, subtract=0xFFFFFFFF // (2**bits - 1))
    else:
        qzeros = stream((zeros - 1) % 2**bits, bits)
    tensors = {"qweight": stream(codes.T, bits).T, "qzeros": qzeros, "scales": scales}
    return tensors | ({"g_idx": groups.int()} if act_order else {}), expected


def write_and_open(folder, tensors, config, extra=None, file="model.safetensors"):
    named = {f"model.proj.{name}": tensor.contiguous() for name, tensor in tensors.items()}
    save_file(named | {"model.norm.weight": torch.ones(4)} | (extra or {}), folder / file)
    return Folder(folder, Config({"quantization_config": config}, "config.json"), ["model."])


def check(checkpoint, expected):
    """Reads the whole weight, then a slice whose edges fall inside words and groups."""
    for rows, columns in [(range(OUTPUTS), range(INPUTS)), (range(11, 45), range(21, 70))]:
        weight = checkpoint.matrix(Slice("proj", (OUTPUTS, INPUTS), rows, columns))
        assert torch.equal(weight.dequantize(), expected[rows][:, columns])


@pytest.mark.parametrize("writer", ["v2", "gptqmodel", "other"])
@pytest.mark.parametrize(("group", "act_order"), [(32, True), (-1, False), (40, False), (16, True)])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq(tmp_path, bits, group, act_order, writer):
    tensors, expected = gptq_tensors(bits, group, act_order, writer)
    config = {"quant_method": "gptq", "bits": bits, "group_size": group}
    config |= (
        {"checkpoint_format": "gptq_v2"} if writer == "v2" else {"meta": {"quantizer": [writer]}}
    )
    check(write_and_open(tmp_path, tensors, config), expected)


def test_gptq_with_old_key_names_in_quantize_config_json(tmp_path):
    tensors, expected = gptq_tensors(8, 32, writer="other")
    (tmp_path / "quantize_config.json").write_text(json.dumps({"wbits": 8, "q_group_size": 32}))
    check(write_and_open(tmp_path, tensors, None, file="gptq_model-8bit-32g.safetensors"), expected)


def test_gptq_settings_as_tensors(tmp_path):
    tensors, expected = gptq_tensors(2, 32, writer="other")
    extra = {"gptq_bits": torch.tensor([2]), "gptq_groupsize": torch.tensor(32)}
    check(write_and_open(tmp_path, tensors, None, extra), expected)


def test_gptq_settings_by_module(tmp_path):
    tensors, expected = gptq_tensors(8, 16)
    dynamic = {"-:.*other": {}, "proj": {"bits": 2}, r"+:model\.pr": {"bits": 8, "group_size": 16}}
    config = {"bits": 4, "group_size": 128, "format": "gptq_v2", "dynamic": dynamic}
    check(write_and_open(tmp_path, tensors, config), expected)


def test_awq(tmp_path):
    codes, zeros, scales, _, expected = random_quantized(4, 32)
    order = [8 * word + i for word in range(OUTPUTS // 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)]
    tensors = {
        "qweight": stream(codes[:, order], 4),
        "qzeros": stream(zeros[:, order], 4),
        "scales": scales,
    }
    config = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
    check(write_and_open(tmp_path, tensors, config), expected)


def compressed(layout, **weights):
    groups = {
        "other": {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "channel"}},
        "matching": {"targets": ["re:.*proj$"], "weights": weights, "format": layout},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("group", "act_order"), [(32, True), (40, False), (-1, False)])
@pytest.mark.parametrize("bits", [4, 8])
def test_compressed_integers(tmp_path, bits, group, act_order, symmetric):
    codes, zeros, scales, groups, expected = random_quantized(bits, group, act_order)
    tensors = {"weight_packed": stream(codes.T, bits), "weight_scale": scales.T}
    tensors["weight_g_idx"] = groups.int() if act_order else torch.full((INPUTS,), -1).int()
    if symmetric:
        expected = (scales.float()[groups] * (codes - 2 ** (bits - 1))).T
    else:
        tensors["weight_zero_point"] = stream(zeros, bits).T
    strategy = "group" if group > 0 else "channel"
    config = compressed(
        "pack-quantized", num_bits=bits, symmetric=symmetric, strategy=strategy, group_size=group
    )
    check(write_and_open(tmp_path, tensors, config), expected)


@pytest.mark.parametrize(
    ("strategy", "shape", "block"),
    [("tensor", (1,), None), ("channel", (64, 1), None), ("block", (4, 3), [16, 32])],
)
def test_compressed_fp8(tmp_path, strategy, shape, block):
    weight, scales = torch.randn(OUTPUTS, INPUTS).to(torch.float8_e4m3fn), torch.rand(shape)
    config = compressed(
        "float-quantized", num_bits=8, type="float", strategy=strategy, block_structure=block
    )
    expected = weight.float() * (torch.kron(scales, torch.ones(block)) if block else scales)
    check(write_and_open(tmp_path, {"weight": weight, "weight_scale": scales}, config), expected)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("bits", "strategy", "shape"),
    [(8, "tensor", (1,)), (8, "channel", (64, 1)), (4, "group", (64, 3))],
)
def test_compressed_integers_in_whole_bytes(tmp_path, bits, strategy, shape, symmetric):
    middle, scales = 2 ** (bits - 1), torch.rand(shape)
    codes, zeros = (torch.randint(-middle, middle, s) for s in ((OUTPUTS, INPUTS), shape))
    tensors = {"weight": codes.char(), "weight_scale": scales}
    tensors |= {} if symmetric else {"weight_zero_point": zeros.char()}
    zeros, scales = (x.repeat_interleave(INPUTS // shape[-1], -1) for x in (zeros, scales))
    weights = {"num_bits": bits, "symmetric": symmetric, "strategy": strategy, "group_size": 32}
    checkpoint = write_and_open(tmp_path, tensors, compressed("int-quantized", **weights))
    check(checkpoint, (codes if symmetric else codes - zeros) * scales)


def test_integers_that_are_wider_than_the_config_says_are_refused(tmp_path):
    tensors, expected = packed("w8a8")
    config = compressed("int-quantized", num_bits=4, strategy="channel")
    with pytest.raises(LoadError, match=r"`num_bits` is 4, but proj\.weight has wider"):
        check(write_and_open(tmp_path, tensors, config), expected)


def packed(method, module="proj"):
    return packer(method, module)(torch.randn(OUTPUTS, INPUTS) * torch.logspace(-3, 0, INPUTS))


@pytest.mark.parametrize(
    ("method", "like", "config"),
    [
        ("nvfp4", "", settings("nvfp4")),
        ("mixed-precision", "", compressed("mixed-precision", **NVFP4)),
        (
            "mixed-precision",
            "k_proj",
            compressed("mxfp4-pack-quantized", **NVFP4 | {"strategy": "group", "group_size": 32}),
        ),
        ("modelopt", "", {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
        ("modelopt", "", {"quant_method": "modelopt_fp4", "quant_algo": "W4A16_NVFP4"}),
        ("modelopt", "", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
        ("modelopt", "q_proj", {"quant_algo": "FP8", "config_groups": {}}),
        ("modelopt", "o_proj", {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}),
        ("fbgemm_fp8", "", settings("fbgemm_fp8")),
    ],
)
def test_fp4_and_fp8_from_each_writer(tmp_path, method, like, config):
    tensors, expected = packed(method, like)
    check(write_and_open(tmp_path, tensors, config), expected)


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
@pytest.mark.parametrize("nested", [False, True])
def test_the_settings_are_found_under_either_key_at_either_level(tmp_path, key, nested):
    tensors, expected = packed("w8a8")
    write_and_open(tmp_path, tensors, None)
    values = {key: settings("w8a8")}
    config = Config({"text_config": values} if nested else values, "config.json")
    check(Folder(tmp_path, config, ["model."]), expected)


def test_the_settings_of_published_models_are_accepted():
    if not (files := sorted(Path(__file__).parents[3].glob("shared/configs/*/config.json"))):
        pytest.skip("needs ../shared/configs")
    for file in files:
        found = quantized_format(Config.read(file), TensorFiles(file.parent, []))
        if file.with_name("hf_quant_config.json").exists():
            assert found.name == "modelopt", file
        else:
            assert (found is not None) == ('"quant_method"' in file.read_text()), file


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"checkpoint_format": "marlin"}, "marlin"),
        ({"is_marlin_format": True}, "is_marlin_format"),
        ({"pack_dtype": "int16"}, "pack_dtype"),
        ({"rotation": "hadamard"}, "rotation"),
        ({"bits": 5}, "5-bit"),
        ({"bits": "4"}, "`bits`"),
        ({"group_size": 16}, r"proj.qzeros has shape \[3, 8\]"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (compressed("nvfp4-pack-quantized", **NVFP4 | {"group_size": 32}), "nvfp4.* of 32"),
        (compressed("mxfp8-quantized", num_bits=8, type="float", strategy="group"), "mxfp8"),
        (compressed("mixed-precision", num_bits=5, strategy="channel"), "5-bit int"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ .*choose an export"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "`group_size` 32"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a.b": {"quant_algo": "MXFP8"}}},
            "MXFP8 in a.b",
        ),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (None, "quantization_config"),
    ],
)
def test_refused_by_name(tmp_path, config, named):
    tensors, expected = gptq_tensors(4, 32)
    with pytest.raises(LoadError, match=named):
        check(
            write_and_open(tmp_path, tensors, config and {"bits": 4, "group_size": 32} | config),
            expected,
        )
