"""Drafts in the CPU runner."""

import random

import pytest
import torch

from shardline_proto import shard_pb2 as pb
from shardline_shard.common.errors import LoadError
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loader import load
from shardline_shard.ops.sampling import GREEDY
from shardline_shard.runner.device import create_drafter
from shardline_shard.runner.draft_model import check_draft, load_draft
from shardline_shard.runner.host import HostRunner
from support import families, gguf_files, models

POISON = 399


@pytest.mark.parametrize("kv", ["auto", "int8"])
def test_a_wrong_draft_token_that_is_not_finite_leaves_no_trace_once_its_chunk_is_run_again(
    tmp_path, monkeypatch, kv
):
    # The infinite weight stands for an activation that overflows, so it must get past the check.
    monkeypatch.setattr("shardline_shard.models.loading.scan", lambda *_: b"")

    def poisoned(name, tensor):
        if "embed_tokens" in name:
            tensor[POISON] = torch.inf
        return {name: tensor}

    families.rewrite(models.llama(tmp_path), poisoned)
    model = load(tmp_path, kernels="cpu", kv_cache_dtype=kv)
    config = pb.Allocate(
        blocks=1, slots=1, max_sequence_tokens=16, max_step_tokens=16, vocab_size=POISON
    )

    def decode(draft):
        runner = HostRunner(model, config, TensorParallelGroup())
        new_sequence = pb.NewSequence(tokens=[5, 6, 7], prompt_length=3, sampling=GREEDY)
        runner.step(pb.Step(new_sequences=[new_sequence], chunks=[0, 0, 3, 1]))
        if draft:
            step = pb.Step(chunks=[0, 3, 4, 4], drafts=[pb.Draft(start=4, tokens=draft)])
            assert runner.step(step).tokens[1:] == [-1] * 3
        results = [runner.step(pb.Step(chunks=[0, start, 1, 1])) for start in (3, 4)]
        return [(result.tokens[0], result.logprobs[0]) for result in results]

    assert decode([POISON] * 3) == decode([])


def test_a_recurrent_draft_model_goes_on_from_any_accepted_token(tmp_path):
    families.write("lfm2", tmp_path)
    model = load(tmp_path, kernels="cpu")
    config = pb.Allocate(draft_slots=2, draft_slot_tokens=512, max_step_tokens=512, vocab_size=400)
    drafter, rng, tokens, start = create_drafter(model, config), random.Random(0), [5, 6, 7], 0

    def draft(slot, start, count):
        item = pb.DraftInput(
            draft_slot=slot, start=start, tokens=tokens[start:], num_draft_tokens=count
        )
        if not start:
            item.new_sequence.CopyFrom(pb.NewSequence(prompt_length=3, sampling=GREEDY))
        return drafter.draft([item])

    for count in [1, 4, 32] * 4:
        drafted = draft(0, start, count)
        assert drafted == draft(1, 0, count)
        assert drafted == draft(0, len(tokens) - 1, count)  # as after a preemption
        accepted = rng.choice([0, count // 2, count])
        start = len(tokens) + min(accepted, count - 1)
        tokens += [*drafted[:accepted], rng.randrange(400)]


def test_a_quantized_gguf_may_draft_for_a_folder_that_is_quantized_at_loading(tiny, tmp_path):
    path = gguf_files.write(tiny, tmp_path / "draft.gguf", "llama", "Q8_0")
    check_draft(path, tiny)
    assert load_draft(path, "auto", "int4", "cpu", 1, 0).quantization != "int4"
    assert load_draft(tiny, "auto", "int4", "cpu", 1, 0).quantization == "int4"


def test_a_draft_model_needs_the_same_tokens(tiny, tmp_path):
    with pytest.raises(LoadError, match="--draft-model needs the tokenizers"):
        check_draft(tmp_path, tiny)
    models.byte_level_tokenizer(tmp_path)
    models.edit_json(tmp_path / "tokenizer.json")  # other bytes, the same tokens
    check_draft(tmp_path, tiny)
    models.sentencepiece_tokenizer(tmp_path, ["a"])
    with pytest.raises(LoadError, match="--draft-model has another tokenizer"):
        check_draft(tmp_path, tiny)
