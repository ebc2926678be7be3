"""Every candidate matmul against the `reference` back end, and the choice among them."""

import json
from dataclasses import replace

import pytest
import torch
import triton

from shardline_shard.ops.cuda import CudaOps, matmuls, torch_int4, trial, tuner
from shardline_shard.ops.cuda.packing import Fp8Matrix, Packed
from shardline_shard.ops.interface import CudaSettings
from support.cases import LONG, minifloats, nvfp4, quantized

GPU = torch.cuda.is_available()
FP8 = pytest.mark.skipif(
    GPU and torch.cuda.get_device_capability() < (8, 9), reason="this GPU has no FP8"
)


def with_settings(ops, **settings):
    return CudaOps(ops.device, ops.dtype, CudaSettings(**settings))


def error(actual, expected):
    return float(((actual.float().cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max())


def results(ops, weight, rows):
    """Gives each candidate's result by name, and the right one."""
    outputs, inputs = weight.shape
    x, bias = torch.randn(rows, inputs).to(ops.dtype), torch.randn(outputs).to(ops.dtype)
    dense = weight.float() if isinstance(weight, torch.Tensor) else weight.dequantize()
    (part,) = ops.matrix([weight], bias)
    offered = matmuls.candidates(part.weight, rows, ops.dtype, 1 + rows // 64, False)
    found = {}
    for name, matmul in offered.items():
        try:
            found[name] = matmul(x.to(ops.device), part.weight, part.bias, ops.dtype)
        except triton.OutOfResources:
            assert found, "the first candidate must fit every card"
    return found, x.float() @ dense.T + bias


@pytest.mark.parametrize("rows", [3, *(pytest.param(n, marks=LONG) for n in (50, 200))])
@pytest.mark.parametrize("bits", [4, 16])
def test_every_candidate(ops, bits, rows):
    weight = quantized(48, 512, 4, 64) if bits == 4 else torch.randn(48, 512).to(ops.dtype)
    found, expected = results(ops, weight, rows)
    assert rows > 16 or any(name.endswith("splits=2") for name in found)
    for name, actual in found.items():
        assert error(actual, expected) < (0.002 if ops.dtype == torch.float16 else 0.016), name


@FP8
@pytest.mark.parametrize("rows", [3, pytest.param(200, marks=LONG)])
@pytest.mark.parametrize("group", [128, 384])
def test_fp8_activations_stay_within_their_tolerance(ops, group, rows):
    ops, weight = with_settings(ops, fp8_activations=True), minifloats(48, 384, 8, group)
    assert isinstance(ops.matrix([weight])[0].weight, Fp8Matrix)
    found, expected = results(ops, weight, rows)
    assert ("scaled_mm" in found) == (group == 384 and ops.dtype == torch.bfloat16)
    for name, actual in found.items():
        assert 0.01 < error(actual, expected) < 0.05, name


def test_fp8_weights_that_tensor_cores_cannot_take_keep_16_bit_activations(ops):
    ops = with_settings(ops, fp8_activations=True)
    for weight in minifloats(16, 256, 8, 64), minifloats(16, 256, 8, 128, skipped=64):
        assert isinstance(ops.matrix([weight])[0].weight, Packed)


def test_nvfp4_is_not_rounded_to_bfloat16():
    weight = nvfp4(32, 64)[:16]
    rows = Packed.of(weight, torch.device("cpu"), torch.bfloat16).rows(torch.arange(16))
    torch.testing.assert_close(rows, weight.dequantize(), atol=0, rtol=1e-6)


def test_torchs_int4_matmul_takes_no_table_codes():
    weight = replace(minifloats(16, 128, 4, 32), floats=False)
    for nonlinear in (False, True):
        packed = Packed.of(
            replace(weight, nonlinear=nonlinear), torch.device("cpu"), torch.bfloat16
        )
        assert torch_int4.fits(packed) != nonlinear


def test_logits_keep_float32(ops):
    x, weight = torch.randn(2, 64).to(ops.dtype), torch.randn(50, 64).to(ops.dtype)
    logits = ops.logits(x.to(ops.device), ops.matrix([weight]))
    assert error(logits, x.float() @ weight.float().T) < 1e-5


@pytest.fixture
def race(ops, monkeypatch, tmp_path):
    """Gives run(**settings), which tunes one matrix among made-up candidates of known speeds."""

    def honest(x, weight, bias, dtype):
        return (x.double() @ weight.double().T).to(dtype)

    def crashing(*_):
        raise triton.OutOfResources(2, 1, "shared memory")

    offered = {
        "slow": honest,
        "fast": lambda *args: honest(*args) * 1.005,
        "wrong": lambda *args: honest(*args) * 1.1,
        "crashing": crashing,
    }
    speeds, timed = dict(zip(offered.values(), (3, 2, 1, 0), strict=True)), []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")
    monkeypatch.setattr(tuner, "candidates", lambda *_: offered)
    monkeypatch.setattr(trial.Trial, "seconds", lambda _, run, __: timed.append(run) or speeds[run])

    def run(**settings):
        timed.clear()
        fresh = with_settings(ops, **settings)
        fresh.tuner.min_weights = 0
        matrix, x = fresh.matrix([torch.eye(16)]), torch.ones(3, 16, dtype=ops.dtype)
        return fresh, lambda: float(fresh.linear(x.to(ops.device), matrix)[0, 0]), timed

    return run


def test_the_fastest_right_candidate_wins_unless_another_shard_chose(race):
    ops, multiply, _ = race()
    assert 1.001 < multiply() < 1.01
    assert list(ops.kernel_choices.values()) == ["fast"] * len(tuner.ROW_LIMITS)
    ops.kernel_choices.update(dict.fromkeys(ops.kernel_choices, "slow"))
    assert multiply() == 1
    ops.kernel_choices.update(dict.fromkeys(ops.kernel_choices, "one of another card"))
    assert 1.001 < multiply() < 1.01  # this shard's own winner


def test_a_matrix_that_comes_after_the_warm_up_is_not_timed(race):
    ops, multiply, timed = race()
    ops.end_warm_up()
    assert multiply() == 1 and not timed


def test_deterministic_takes_only_candidates_with_the_same_bits(race):
    ops, multiply, _ = race(deterministic=True)
    assert multiply() == 1 and set(ops.kernel_choices.values()) == {"slow"}


def test_a_choice_is_timed_once_for_each_card_and_again_if_its_file_is_damaged(
    race, tmp_path, monkeypatch
):
    def was_timed():
        ops, multiply, timed = race()
        multiply()
        assert set(ops.kernel_choices.values()) == {"fast"}
        return bool(timed)

    assert was_timed() and not was_timed()
    (file,) = tmp_path.glob("*/choices.json")
    for damage in "{", "[]", json.dumps(dict.fromkeys(tuner.ROW_LIMITS, "wrong")):
        file.write_text(damage)
        assert was_timed() and not was_timed()
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "another card")
    assert was_timed()


@pytest.mark.skipif(not GPU or triton.knobs.runtime.interpret, reason="needs a real GPU")
def test_real_timing_sees_a_slow_candidate(ops):
    weight = torch.randn(1024, 1024, dtype=ops.dtype, device=ops.device)
    cublas = matmuls.candidates(weight, 4, ops.dtype, 1, False)["cublas"]
    offered = {"thrice": lambda *args: [cublas(*args) for _ in range(3)].pop(), "once": cublas}
    assert trial.Trial(weight, None, weight, ops.dtype, 64, False).fastest({4: offered}) == {
        4: "once"
    }
