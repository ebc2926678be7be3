"""The CPU's sampler, against the reference back end and transformers."""

import numpy as np
import pytest
import torch
import transformers
from transformers import generation

from shardline_proto import shard_pb2 as pb
from shardline_shard.ops.cpu import CpuOps
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.runner.host_slots import HostSlots
from support.cases import FILTERS, TGI_SAMPLING, random_masks

PROMPT, REPLY = [3, 4, 5], [7, 7, 7, 9, 3]


def draw(ops, logits, vocab=None, position=8, masks=None, **settings):
    """Samples a token from each row of logits. Row i has seed i."""
    rows = len(logits)
    slots = HostSlots(rows, 16, vocab or logits.shape[1])
    settings = {"temperature": 1, "top_p": 1, "typical_p": 1, "repetition_penalty": 1} | settings
    for slot in range(rows):
        sampling = pb.Sampling(seed=slot, **settings)
        slots.admit(
            pb.NewSequence(slot=slot, tokens=PROMPT + REPLY, prompt_length=3, sampling=sampling)
        )
    slots.set_masks(masks or pb.Masks())
    return ops.sample(logits.contiguous(), slots.sample_batch(list(range(rows)), [position] * rows))


def transformers_distribution(logits, settings):
    steps = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": generation.TemperatureLogitsWarper,
        "top_k": generation.TopKLogitsWarper,
        "top_p": generation.TopPLogitsWarper,
        "min_p": generation.MinPLogitsWarper,
        "typical_p": generation.TypicalLogitsWarper,
    }
    for name, step in steps.items():
        if name in settings:
            logits = step(settings[name])(torch.tensor([PROMPT + REPLY]), logits.clone())
    return logits.softmax(-1)[0].numpy()


@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_draws_follow_the_distribution_of_transformers(cpu, settings):
    torch.manual_seed(1)
    logits = torch.randn(1, 43) * 1.5
    expected = transformers_distribution(logits, settings)
    counts = np.bincount(draw(cpu, logits.expand(6000, -1), **settings).tokens, minlength=43)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - 6000 * expected) <= 4.5 * np.sqrt(6000 * expected) + 1).all()


@pytest.mark.parametrize(
    "settings",
    [
        *FILTERS,
        {"temperature": 0},
        {"presence_penalty": 2, "frequency_penalty": -1.5, "logit_bias": {7: 3, 11: 6}},
        {"top_k": 10**6, "top_p": 1e-30},
    ],
    ids=str,
)
def test_same_tokens_and_logprobs_as_the_reference(cpu, settings):
    torch.manual_seed(0)
    logits = torch.randn(40, 3001) * 3
    ours, theirs = (
        draw(ops, logits, 2990, top_logprobs=4, **settings) for ops in (cpu, ReferenceOps())
    )
    assert ours.tokens.tolist() == theirs.tokens.tolist()
    assert ours.top_ids.tolist() == theirs.top_ids.tolist()
    np.testing.assert_allclose(ours.top_logprobs, theirs.top_logprobs, atol=1e-5)
    np.testing.assert_allclose(
        ours.logprobs, logits.log_softmax(-1)[range(40), ours.tokens], atol=1e-5
    )


@pytest.mark.parametrize("settings", [*FILTERS, *TGI_SAMPLING, {"temperature": 0}], ids=str)
def test_dividing_a_row_among_threads_changes_no_bit(cpu, settings):
    torch.manual_seed(0)
    logits = torch.randn(20, 9000) * 3
    logits[:, 1024:4096] = logits[1, 8000:] = -torch.inf  # whole chunks, as under a grammar
    together = draw(cpu, logits, 8990, **settings)
    divided = draw(CpuOps(16, cpu.name.removeprefix("cpu/")), logits[:2], 8990, **settings)
    assert (
        together.tokens.tolist() == draw(ReferenceOps(), logits, 8990, **settings).tokens.tolist()
    )
    assert divided.tokens.tolist() == together.tokens[:2].tolist()
    assert divided.logprobs.tolist() == together.logprobs[:2].tolist()


@pytest.mark.parametrize(
    "settings",
    [{"top_p": 0.9}, {"top_p": 0.01}, {"min_p": 0.3}, {"top_p": 0.6, "min_p": 0.5}],
    ids=str,
)
@pytest.mark.parametrize("levels", [1, 5, None], ids=["all equal", "many ties", "no ties"])
def test_a_nucleus_of_thousands_of_tokens(cpu, settings, levels):
    torch.manual_seed(0)
    logits = torch.randint(levels, (30, 6001)) / 3 if levels else torch.randn(30, 6001) / 2
    ours, theirs = (draw(ops, logits, 5990, **settings) for ops in (cpu, ReferenceOps()))
    assert ours.tokens.tolist() == theirs.tokens.tolist()


@pytest.mark.parametrize("top_p", [0.5, 1])
def test_a_temperature_whose_inverse_overflows_is_greedy(cpu, top_p):
    logits = torch.randn(5, 3000)
    tokens = draw(cpu, logits, temperature=1e-42, top_p=top_p).tokens
    assert tokens.tolist() == logits.argmax(1).tolist()


@pytest.mark.parametrize("settings", TGI_SAMPLING, ids=str)
def test_masks_and_processed_logprobs(cpu, settings):
    torch.manual_seed(0)
    logits = torch.randn(12, 1001) * 3
    logits[:, PROMPT + REPLY] = 9
    masks, allowed = random_masks(12, 990)
    ours, theirs = (
        draw(ops, logits, 990, masks=masks, top_logprobs=2, **settings)
        for ops in (cpu, ReferenceOps())
    )
    assert ours.tokens.tolist() == theirs.tokens.tolist() and allowed[range(12), ours.tokens].all()
    np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-5)
    np.testing.assert_allclose(ours.top_logprobs, theirs.top_logprobs, atol=1e-5)


@pytest.fixture(params=["cpu", "reference"])
def ops(request, cpu):
    return cpu if request.param == "cpu" else ReferenceOps()


@pytest.mark.parametrize(
    ("settings", "winner"),
    [
        ({}, 4),
        ({"logit_bias": {4: -1}}, 7),
        # Token 4 is only in the prompt. The reply has 7 three times, and 9 once.
        ({"logit_bias": {4: -9}, "frequency_penalty": 0.2}, 9),
        ({"logit_bias": {4: -9}, "presence_penalty": 0.2}, 7),
        ({"logit_bias": {4: -9}, "presence_penalty": 0.6}, 12),
        ({"presence_penalty": 2, "frequency_penalty": 2}, 4),
        ({"repetition_penalty": 2}, 12),
        ({"stop_ids": [4], "min_tokens": 6}, 7),
        ({"stop_ids": [4], "min_tokens": 5}, 4),
    ],
)
def test_bias_and_penalties(ops, settings, winner):
    logits = torch.zeros(1, 20)
    logits[0, [4, 7, 9, 12]] = torch.tensor([5, 4.9, 4.7, 4.4])
    assert draw(ops, logits, temperature=0, **settings).tokens.tolist() == [winner]


def test_the_lowest_id_wins_a_tie(ops):
    samples = draw(ops, torch.zeros(1, 100), temperature=0, top_logprobs=3)
    assert (samples.tokens.tolist(), samples.top_ids.tolist()) == ([0], [[0, 1, 2]])


def test_a_top_k_of_one_is_greedy_even_among_ties(ops):
    logits = torch.zeros(8, 100)
    logits[:, 40:] = 1
    samples = draw(ops, logits, top_k=1, processed_logprobs=True)
    assert (samples.tokens.tolist(), samples.logprobs.tolist()) == ([40] * 8, [0] * 8)


def test_a_prompt_token_is_scored_not_chosen(ops):
    assert draw(ops, torch.randn(1, 20), position=2).tokens.tolist() == [PROMPT[2]]


def test_broken_logits_fail_only_their_row(ops):
    logits = torch.zeros(4, 50)
    logits[0, 7], logits[1, 49], logits[2] = torch.nan, torch.inf, -torch.inf
    assert (draw(ops, logits, top_logprobs=2).tokens == -1).tolist() == [True, True, True, False]
