"""GPTQ and AWQ variants, packed here bit by bit with Python's integers."""

import json

import pytest
import torch
from safetensors.torch import save_file

from shardline_shard.errors import LoadError
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.config import Config

OUTPUTS, INPUTS = 64, 96


def stream(rows, bits, subtract=0):
    words = []
    for row in rows.tolist():
        number = sum(value << i * bits for i, value in enumerate(row))
        words.append(
            [(number >> at) - subtract & 0xFFFFFFFF for at in range(0, len(row) * bits, 32)]
        )
    return torch.tensor(words).to(torch.int32)


def random_parts(bits, group, act_order=False):
    torch.manual_seed(0)
    groups = torch.arange(INPUTS) // (group if group > 0 else INPUTS)
    count = int(groups[-1]) + 1
    groups = groups[torch.randperm(INPUTS)] if act_order else groups
    codes, zeros = (
        torch.randint(2**bits, (INPUTS, OUTPUTS)),
        torch.randint(2**bits, (count, OUTPUTS)),
    )
    zeros[:, ::5] = 0
    scales = torch.rand(count, OUTPUTS).half()
    return codes, zeros, scales, groups, (scales.float()[groups] * (codes - zeros[groups])).T


def gptq_tensors(bits, group, act_order=False, writer="v2"):
    codes, zeros, scales, groups, truth = random_parts(bits, group, act_order)
    if writer == "v2":
        qzeros = stream(zeros, bits)
    elif writer == "gptqmodel" and bits != 3:
        qzeros = stream(zeros, bits, subtract=0xFFFFFFFF // (2**bits - 1))
    else:
        qzeros = stream((zeros - 1) % 2**bits, bits)
    tensors = {"qweight": stream(codes.T, bits).T, "qzeros": qzeros, "scales": scales}
    return tensors | ({"g_idx": groups.int()} if act_order else {}), truth


def opened(folder, tensors, config, extra=None, file="model.safetensors"):
    named = {f"model.proj.{name}": tensor.contiguous() for name, tensor in tensors.items()}
    save_file(named | {"model.norm.weight": torch.ones(4)} | (extra or {}), folder / file)
    return Checkpoint(folder, Config({"quantization_config": config}, "config.json"), "model.")


def check(checkpoint, truth):
    for rows, columns in [(range(OUTPUTS), range(INPUTS)), (range(11, 45), range(21, 70))]:
        weight = checkpoint.matrix("proj", (OUTPUTS, INPUTS), rows, columns, False)
        assert torch.equal(weight.dequantize(), truth[rows][:, columns])


@pytest.mark.parametrize("writer", ["v2", "gptqmodel", "other"])
@pytest.mark.parametrize(("group", "act_order"), [(32, True), (-1, False), (40, False), (16, True)])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq(tmp_path, bits, group, act_order, writer):
    tensors, truth = gptq_tensors(bits, group, act_order, writer)
    config = {"quant_method": "gptq", "bits": bits, "group_size": group}
    config |= (
        {"checkpoint_format": "gptq_v2"} if writer == "v2" else {"meta": {"quantizer": [writer]}}
    )
    check(opened(tmp_path, tensors, config), truth)


def test_gptq_with_old_names_in_a_file_of_its_own(tmp_path):
    tensors, truth = gptq_tensors(8, 32, writer="other")
    (tmp_path / "quantize_config.json").write_text(json.dumps({"wbits": 8, "q_group_size": 32}))
    check(opened(tmp_path, tensors, None, file="gptq_model-8bit-32g.safetensors"), truth)


def test_gptq_settings_as_tensors(tmp_path):
    tensors, truth = gptq_tensors(2, 32, writer="other")
    extra = {"gptq_bits": torch.tensor([2]), "gptq_groupsize": torch.tensor(32)}
    check(opened(tmp_path, tensors, None, extra), truth)


def test_gptq_settings_by_module(tmp_path):
    tensors, truth = gptq_tensors(8, 16)
    dynamic = {"-:.*other": {}, "proj": {"bits": 2}, r"+:model\.pr": {"bits": 8, "group_size": 16}}
    config = {"bits": 4, "group_size": 128, "format": "gptq_v2", "dynamic": dynamic}
    check(opened(tmp_path, tensors, config), truth)


def test_awq(tmp_path):
    codes, zeros, scales, _, truth = random_parts(4, 32)
    order = [8 * word + i for word in range(OUTPUTS // 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)]
    tensors = {
        "qweight": stream(codes[:, order], 4),
        "qzeros": stream(zeros[:, order], 4),
        "scales": scales,
    }
    config = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
    check(opened(tmp_path, tensors, config), truth)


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
        (None, "quantization_config"),
    ],
)
def test_refused_by_name(tmp_path, config, named):
    tensors, truth = gptq_tensors(4, 32)
    with pytest.raises(LoadError, match=named):
        check(opened(tmp_path, tensors, config and {"bits": 4, "group_size": 32} | config), truth)
