"""--cuda-graphs, --deterministic and --fp8-activations, and the kernels a replica agrees on."""

from types import SimpleNamespace

import pytest
import torch

from shardline_proto import shard_pb2 as pb
from shardline_shard import ops
from shardline_shard.common.errors import LoadError
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.ops.interface import CudaSettings
from shardline_shard.runner import device, self_check
from shardline_shard.runner.draft_model import load_draft
from shardline_shard.runner.load import load
from shardline_shard.serving.session import Session
from support import models, quantizers

DETERMINISTIC, FP8 = CudaSettings(deterministic=True), CudaSettings(fp8_activations=True)


@pytest.fixture(autouse=True)
def kernels_pass(monkeypatch):
    monkeypatch.setattr(self_check, "self_check", lambda *_, **__: None)


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return models.llama(tmp_path_factory.mktemp("floats"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8")
    original = models.llama(folder / "floats", num_hidden_layers=1)
    return quantizers.quantize("fp8", original, folder / "fp8")


def test_graphs_are_off_before_the_kernels_are_checked(floats, monkeypatch):
    seen, settings = [], CudaSettings(graphs=False)
    monkeypatch.setattr(
        self_check, "self_check", lambda model, **_: seen.append(set(model.decoder.ops.fallbacks))
    )
    load(floats, kernels="cuda", cuda_settings=settings)
    load_draft(floats, "auto", None, "cuda", 1, 0, settings)
    assert seen == [{"graphs"}] * 2


def test_only_the_settings_that_change_results_change_the_fingerprint(fp8):
    plain, no_graphs, *others = (
        load(fp8, kernels="cuda", cuda_settings=settings).fingerprint
        for settings in (CudaSettings(), CudaSettings(graphs=False), DETERMINISTIC, FP8)
    )
    assert plain == no_graphs and len({plain, *others}) == 3


@pytest.mark.parametrize(
    ("kernels", "settings", "message"),
    [
        ("reference", DETERMINISTIC, "--deterministic needs the cpu or cuda back end"),
        ("reference", FP8, "--fp8-activations needs the cuda back end, not reference"),
        ("cpu", FP8, "--fp8-activations needs the cuda back end, not cpu"),
        ("cuda", FP8, "--fp8-activations needs FP8 weights"),
    ],
)
def test_a_setting_that_cannot_hold_is_refused(floats, kernels, settings, message):
    with pytest.raises(LoadError, match=message):
        load(floats, kernels=kernels, cuda_settings=settings)


def test_fp8_activations_need_fp8_tensor_cores(monkeypatch):
    card = SimpleNamespace(name="NVIDIA A10", major=8, minor=6)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    with pytest.raises(LoadError, match=r"capability 8\.9, and the NVIDIA A10 has 8\.6"):
        ops.create("cuda", torch.device("cuda:0"), torch.float16, 1, FP8)


def test_a_draft_model_has_fp8_activations_only_with_fp8_weights(floats, fp8):
    drafts = [load_draft(folder, "auto", None, "cuda", 1, 0, FP8) for folder in (floats, fp8)]
    assert [draft.decoder.ops.settings.fp8_activations for draft in drafts] == [False, True]


def test_deterministic_allows_no_fallback_but_that_of_graphs(floats, monkeypatch):
    failing = {"graphs"}
    monkeypatch.setattr(
        self_check, "self_check", lambda model, **_: model.decoder.ops.fallbacks.update(failing)
    )
    assert load(floats, kernels="cuda", cuda_settings=DETERMINISTIC).deterministic
    failing.add("norm")
    with pytest.raises(LoadError, match=r"--deterministic cannot hold .* \(norm\)"):
        load(floats, kernels="cuda", cuda_settings=DETERMINISTIC)


def test_a_shard_runs_its_replicas_kernels_for_one_session_only(floats, monkeypatch):
    model, seen = load(floats, kernels="cuda"), []
    ours = model.decoder.ops
    ours.fallbacks, ours.kernel_choices = {"norm"}, {"both": "ours", "only ours": "ours"}

    def runner(*_):
        seen.append((set(ours.fallbacks), dict(ours.kernel_choices)))

    monkeypatch.setattr(device, "runner", runner)
    config = pb.Allocate(
        fallbacks=["norm", "sampling"], kernel_choices={"both": "rank 0", "only rank 0": "rank 0"}
    )
    session = Session(model, None, config, TensorParallelGroup(), iter(()))
    session.close()
    assert seen == [({"norm", "sampling"}, {"both": "rank 0", "only ours": "ours"})]
    assert (ours.fallbacks, set(ours.kernel_choices.values())) == ({"norm"}, {"ours"})
