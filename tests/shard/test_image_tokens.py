"""Image tokens in the decoder and the host's runner, against transformers."""

import functools
import math
import shutil

import pytest
from safetensors.torch import load_file, save_file

from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loader import load
from shardline_shard.runner import device, memory
from shardline_shard.runner.draft_model import load_draft
from support import adapters, oracle, vision
from support.direct import Direct
from support.image_steps import NO_IMAGE, ONE_IMAGE, TWO_IMAGES, Replica, Sequence

TOLERANCE = 0.001  # in float32
QUICK = [*vision.FAMILIES, "gemma4_moe"]  # only the latter Gemma 4 sees ahead


def marked(names, quick):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.full) for name in names]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda name: vision.write(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def models(folders):
    return functools.cache(lambda name: load(folders(name), "float32", kernels="cpu"))


@pytest.mark.parametrize("name", marked(vision.NAMES, QUICK))
def test_logprobs_agree_with_transformers_and_do_not_depend_on_the_batch(folders, models, name):
    chats = ONE_IMAGE, TWO_IMAGES, NO_IMAGE
    together = Replica(models(name)).generate(*(Sequence(folders(name), c) for c in chats), chunk=7)
    alone = Replica(models(name))
    for sequence in together:
        sequence.check(TOLERANCE)
        (scored,) = alone.generate(Sequence(folders(name), sequence.chat))
        assert scored.result == sequence.result
        (unscored,) = alone.generate(Sequence(folders(name), sequence.chat), scores=False)
        assert unscored.result[1:] == sequence.result[1:]


@pytest.mark.parametrize("name", marked(vision.NAMES, ["qwen3_vl"]))
@pytest.mark.parametrize(("kernels", "count"), [("cpu", 2), ("reference", 1)])
def test_two_shards_and_the_reference(folders, name, kernels, count):
    shards = [
        load(folders(name), "float32", kernels=kernels, rank=rank, proportions=(1,) * count)
        for rank in range(count)
    ]
    sequences = [Sequence(folders(name), chat) for chat in (ONE_IMAGE, TWO_IMAGES)]
    for sequence in Replica(*shards).generate(*sequences, chunk=50):
        sequence.check(TOLERANCE)


@pytest.mark.full
@pytest.mark.parametrize("name", vision.FAMILIES)
@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 0.02), ("int8", 0.1), ("int4", 0.6)])
def test_smaller_types(folders, name, quantize, tolerance):
    model = load(folders(name), "auto", quantize, "cpu")
    Replica(model).generate(Sequence(folders(name), TWO_IMAGES), count=12)[0].check(tolerance)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_a_prefix_hit_needs_no_encoding_and_keeps_the_shifted_positions(folders, models, name):
    replica, sequence = Replica(models(name)), Sequence(folders(name), TWO_IMAGES)
    (truth,) = replica.generate(Sequence(folders(name), TWO_IMAGES))
    first, second = sequence.spans
    replica.admit(sequence, 0)
    replica.step(sequence, chunk=second.start + 3)
    replica.admit(sequence, 1)  # inside the second tile
    replica.drop(first.tile)
    replica.finish(sequence, count=2)
    replica.admit(sequence, 2)  # inside the reply
    replica.drop(second.tile)
    replica.finish(sequence)
    assert sequence.result == truth.result


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_draft_tokens_follow_an_image(folders, models, name):
    replica = Replica(models(name))
    (truth,) = replica.generate(Sequence(folders(name), ONE_IMAGE))
    (sequence,) = replica.generate(Sequence(folders(name), ONE_IMAGE), count=1)
    replica.step(sequence, draft=truth.result[1][1:-1])
    assert sequence.result == truth.result


def with_adapter(model, adapter, sequence, **options):
    driver = Direct(model, 256, [adapter], **options)
    driver.config.image_cache_tokens = 256
    runner = device.runner(model, driver.config, TensorParallelGroup(), driver.store)

    def step(message):
        for new in message.new_sequences:
            new.tiles.extend(sequence.spans)
            message.new_tiles.extend(sequence.tiles.values())
        return runner.step(message)

    return driver.generate(step, sequence.prompt, 6, 256 if model.tower.sees_ahead else 20)


@pytest.mark.parametrize("name", marked(vision.FAMILIES, ["qwen3_vl", "gemma4"]))
def test_a_lora_applies_to_image_tokens_too(folders, models, name, tmp_path, monkeypatch):
    targets = r".*(language|text)_model.*(_proj|projection)"
    truth = adapters.lora(folders(name), tmp_path, target_modules=targets)
    monkeypatch.setattr(oracle, "cached", lambda _: truth)
    sequence = Sequence(folders(name), ONE_IMAGE)
    sequence.check(0.003, with_adapter(models(name), tmp_path, sequence))


def test_the_scaling_pass_of_an_xlora_sees_the_image(folders, models, tmp_path, monkeypatch):
    folder, targets = folders("idefics3"), [r".*text_model.*_proj"] * 2
    monkeypatch.setattr(type(oracle.cached(folder).config), "hidden_size", 96, raising=False)
    truth = adapters.xlora(folder, tmp_path / "x", targets)[1]
    monkeypatch.setattr(oracle, "cached", lambda _: truth)
    sequence = Sequence(folder, ONE_IMAGE)
    sequence.check(0.003, with_adapter(models("idefics3"), tmp_path / "x", sequence))


def test_a_draft_model_has_no_tower(folders):
    assert load_draft(folders("qwen3_vl"), "auto", None, "cpu", 1, 0).tower is None


def test_the_cache_holds_just_its_tokens_and_reuses_dropped_rows(folders, models):
    folder, model = folders("qwen3_vl"), models("qwen3_vl")
    (truth,) = Replica(model).generate(Sequence(folder, TWO_IMAGES))
    first, second = truth.spans
    size = first.rows * first.columns + second.rows * second.columns
    replica, progress = Replica(model, image_cache_tokens=size), model.decoder.ops.progress
    replica.encode(Sequence(folder, ONE_IMAGE))
    replica.step()  # tiles, and no chunks
    assert model.decoder.ops.progress > progress
    replica.drop(second.tile)
    assert replica.generate(Sequence(folder, TWO_IMAGES))[0].result == truth.result

    with pytest.raises(ValueError, match="does not fit"):
        Replica(model, image_cache_tokens=size - 1).generate(Sequence(folder, TWO_IMAGES))
    replica.drop(first.tile)
    replica.admit(sequence := Sequence(folder, TWO_IMAGES), 0)
    with pytest.raises(ValueError, match="has 0 encoded tokens"):
        replica.step(sequence)


def test_a_chunk_may_not_end_inside_a_tile_whose_tokens_see_each_other(folders, models):
    replica, sequence = Replica(models("gemma3")), Sequence(folders("gemma3"), ONE_IMAGE)
    sequence.inside_tile = lambda _: False
    with pytest.raises(ValueError, match="ends inside tile"):
        replica.generate(sequence, chunk=sequence.spans[0].start + 1)


def test_an_overflow_in_the_tower_fails_only_the_sequences_with_that_tile(
    folders, models, monkeypatch
):
    folder, model = folders("qwen3_vl"), models("qwen3_vl")
    chats, encode = (TWO_IMAGES, ONE_IMAGE, NO_IMAGE), model.tower.encode
    truths = Replica(model).generate(*(Sequence(folder, chat) for chat in chats))

    def overflows_on_the_tall_one(tiles):
        encodings = encode(tiles)
        for tile, encoding in zip(tiles, encodings, strict=True):
            encoding[3, -1] += math.inf if tile.shape[0] > tile.shape[1] else 0
        return encodings

    monkeypatch.setattr(type(model.tower), "encode", staticmethod(overflows_on_the_tall_one))
    replica = Replica(model)
    failed, *others = replica.generate(*(Sequence(folder, chat) for chat in chats))
    assert set(failed.tokens) == {-1}
    assert [other.result for other in others] == [truth.result for truth in truths[1:]]
    # The text before the tile may be another request's prefix hit.
    before = failed.spans[0].start
    assert failed.logprobs[:before] == truths[0].logprobs[:before]
    replica.drop(*failed.tiles)
    replica.step(failed)
    assert failed.tokens[-1] == -1
    assert replica.generate(Sequence(folder, NO_IMAGE))[0].result == truths[2].result


@pytest.mark.parametrize("name", marked(vision.FAMILIES, ["idefics3"]))
def test_text_only_skips_the_tower_and_changes_no_bit_of_text(folders, models, name):
    model = load(folders(name), "float32", kernels="cpu", text_only=True)
    assert model.tower is None and model.fingerprint != models(name).fingerprint
    (truth,) = Replica(models(name)).generate(Sequence(folders(name), NO_IMAGE))
    driver = Direct(model)
    runner = device.runner(model, driver.config, TensorParallelGroup())
    assert driver.generate(runner.step, truth.prompt, 6) == truth.result


def test_the_towers_working_memory_is_not_offered_to_the_caches(folders, models, monkeypatch):
    monkeypatch.setattr(memory.machine, "free_memory", lambda: 1 << 34)
    both = load(folders("idefics3"), kernels="cpu", text_only=True), models("idefics3")
    without, with_tower = (memory.measure_cache_bytes(model, 1, 16, 1, 1) for model in both)
    assert without - with_tower == both[1].tower.working_bytes > 0


@pytest.mark.parametrize("size", [64, pytest.param(48, marks=pytest.mark.full)])
def test_qwen3_vl_experts_may_be_stored_either_way_round(tmp_path, size):
    """With 48, the matrix of gate and up is square."""
    (folder := tmp_path / "moe").mkdir()
    vision.write("qwen3_vl_moe", folder, text={"moe_intermediate_size": size})
    other = shutil.copytree(folder, tmp_path / "other")
    tensors = load_file(folder / "model.safetensors")
    turned = {k: x.mT.contiguous() for k, x in tensors.items() if ".experts." in k and x.ndim == 3}
    assert turned
    save_file(tensors | turned, other / "model.safetensors")
    results = [
        Replica(load(path, "float32", kernels="cpu"))
        .generate(Sequence(folder, ONE_IMAGE))[0]
        .result
        for path in (folder, other)
    ]
    assert results[0] == results[1]
