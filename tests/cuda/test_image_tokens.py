"""Image tokens on the `cuda` back end, against transformers."""

import pytest

from shardline_shard.runner import memory
from shardline_shard.runner.load import load
from support import vision
from support.image_steps import NO_IMAGE, Replica, Sequence

SHORT = [{"role": "user", "content": [vision.picture(16, 24), "a"]}]


@pytest.mark.full
@pytest.mark.parametrize("name", [*vision.FAMILIES, "gemma4_moe"])
def test_prefill_and_decode(tmp_path_factory, dtype, name):
    folder = vision.write(name, tmp_path_factory.mktemp(name))
    replica = Replica(load(folder, dtype, kernels="cuda"))
    for sequence in replica.generate(Sequence(folder, SHORT), Sequence(folder, NO_IMAGE), chunk=60):
        sequence.check(0.05)


@pytest.mark.parametrize("name", ["qwen3_vl", pytest.param("gemma3", marks=pytest.mark.full)])
def test_decoding_after_an_image_replays_graphs(simulated, tmp_path, name):
    small = {
        "text": {"num_hidden_layers": 1},
        "vision": {"depth": 1, "deepstack_visual_indexes": [0]},
    }
    folder = vision.write(name, tmp_path, **(small if name == "qwen3_vl" else {}))
    replica = Replica(
        load(folder, "float16"), slots=1, length=48, step_tokens=48 if name == "gemma3" else 32
    )
    (sequence,) = replica.generate(Sequence(folder, SHORT), count=1)
    simulated.counts.clear()
    replica.finish(sequence, count=3)
    assert simulated.counts == {"uploads": 2, "replays": 4, "launches": 4}  # as for text
    sequence.check(0.05)


def test_the_tower_has_run_before_the_first_request(simulated, tmp_path, monkeypatch):
    simulated.runs_kernels = False
    model, sizes = load(vision.write("qwen3_vl", tmp_path, text={"num_hidden_layers": 1})), []
    encode = type(model.tower).encode
    monkeypatch.setattr(type(model.tower), "encode", lambda *a: sizes.append(a[1]) or encode(*a))
    assert memory.measure_cache_bytes(model, 1, 16, 1, 0.9) > 0
    assert sizes
