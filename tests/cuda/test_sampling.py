"""The Triton sampler against the `reference` back end."""

import numpy as np
import pytest
import torch

from shardline_proto import shard_pb2 as pb
from shardline_shard.ops.cuda.kernels import sample
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.runner import cuda_slots
from shardline_shard.runner.cuda_slots import DeviceSlots
from shardline_shard.runner.host_slots import HostSlots
from support import cases
from support.cases import FILTERS, LONG

REFERENCE = ReferenceOps()
DEFAULTS = {"temperature": 1, "top_p": 1, "typical_p": 1, "repetition_penalty": 1}
TOP = 3  # top logprobs
WIDTH, VOCAB = 8300, 8290  # three chunks, and a few ids that are never sampled
ROWS = 8 if torch.cuda.is_available() else 1  # the interpreter takes a second for each
GPU_ONLY = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def admitted(ops, width, vocab, all_settings, masks=None):
    """The host's and the device's tables, with a sequence for each of the settings."""
    rows = len(all_settings)
    tables = HostSlots(rows, 16, vocab), DeviceSlots(rows, 16, vocab, width, 0, ops.device)
    for table in tables:
        for slot, settings in enumerate(all_settings):
            seed = 2**64 - 1 - slot * 2**40
            sampling = pb.Sampling(seed=seed, top_logprobs=TOP, **DEFAULTS | settings)
            table.admit(
                pb.NewSequence(
                    slot=slot, tokens=[3, 4, 5, 7, 7, 7, 9, 3], prompt_length=3, sampling=sampling
                )
            )
        table.set_masks(masks or pb.Masks())
    return tables


def sampled(ops, logits, table, slots, position=8):
    slots = torch.tensor(list(slots), dtype=torch.int32, device=ops.device)
    out = slots.new_zeros(len(slots), 2 + 2 * TOP)
    sample.sample(logits.to(ops.device), table.sampler, slots, slots * 0 + position - 1, out)
    return out.cpu().numpy()


def check_sampling(ops, logits, vocab, position=8, masks=None, **settings):
    """Checks that the kernels and the reference sample alike, and gives the tokens."""
    rows, width = logits.shape
    host, device = admitted(ops, width, vocab, [settings] * rows, masks)
    out = sampled(ops, logits, device, range(rows), position)
    batch = host.sample_batch(list(range(rows)), [position] * rows)
    expected = REFERENCE.sample(logits.float(), batch)
    finite = expected.tokens >= 0
    assert out[:, 0].tolist() == expected.tokens.tolist()
    assert out[finite, 2::2].tolist() == expected.top_ids[finite].tolist()
    logprobs = np.column_stack([expected.logprobs, expected.top_logprobs])
    np.testing.assert_allclose(out.view(np.float32)[finite, 1::2], logprobs[finite], atol=1e-4)
    return expected.tokens.tolist()


@pytest.mark.parametrize(
    "settings",
    [
        *FILTERS,
        {"temperature": 0},
        {"presence_penalty": 2, "frequency_penalty": -0.5, "logit_bias": {11: 12}},
        {"stop_ids": [4, 7], "min_tokens": 6},
        {"top_k": 10**6, "top_p": 1e-30},
        {"position": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", [1, pytest.param(6, marks=LONG)])
def test_sampling(ops, settings, rows):
    logits = torch.randn(rows, 4500) * 3
    logits[:, [3, 4, 7, 9]] = 11
    check_sampling(ops, logits.to(ops.dtype), 4490, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.9},
        {"top_k": 300, "top_p": 0.8, "min_p": 0.3},
        *(
            pytest.param(settings, marks=LONG)
            for settings in [
                {},
                {"top_k": 5000},
                {"top_p": 0.99999},
                {"top_p": 0.9, "min_p": 0.05},
                {"top_p": 0.9, "typical_p": 0.4},
                {"min_p": 1},
                {"typical_p": 1e-30},
                {"temperature": 1e-30, "top_k": 7},
                {"temperature": 3, "top_p": 0.5, "logit_bias": {8200: -100}},
            ]
        ),
    ],
    ids=str,
)
def test_flat_logits_keep_the_same_tokens(ops, settings):
    """A processed logprob depends on the sum of the kept weights, so it shows a wrong cutoff."""
    check_sampling(ops, torch.randn(ROWS, WIDTH), VOCAB, processed_logprobs=True, **settings)


@pytest.mark.parametrize("settings", [{"top_k": 2}, pytest.param({"top_p": 0.1}, marks=LONG)])
def test_filters_keep_whole_chunks_of_ties(ops, settings):
    check_sampling(ops, torch.zeros(ROWS, 4500), 4490, processed_logprobs=True, **settings)


@pytest.mark.parametrize("processed", [False, True])
def test_a_top_k_of_one_is_greedy_even_among_ties(ops, processed):
    logits = torch.zeros(ROWS, 4500)
    logits[:, 4000:] = 1
    assert check_sampling(ops, logits, 4490, top_k=1, processed_logprobs=processed) == [4000] * ROWS


@pytest.mark.parametrize("settings", cases.TGI_SAMPLING, ids=str)
@pytest.mark.parametrize("width", [1001, pytest.param(WIDTH + 1, marks=LONG)])
def test_masks_and_processed_logprobs(ops, settings, width):
    logits, vocab = torch.randn(3, width), width - 11
    logits[:, [3, 4, 7, 9]] = torch.tensor([4, 4.25, 4.5, 4.75])
    masks, allowed = cases.random_masks(3, vocab)
    assert allowed[range(3), check_sampling(ops, logits, vocab, masks=masks, **settings)].all()


def test_chunks_with_nothing_to_sample(ops):
    """The first chunk is all -inf, the last is past the vocabulary, and top-k runs out."""
    logits = torch.full((ROWS, WIDTH), -torch.inf)
    logits[:, [5000, 6000]], logits[:, 8200] = torch.randn(ROWS, 2), 9
    assert set(check_sampling(ops, logits, 8000, top_k=5)) <= {5000, 6000}


@pytest.mark.parametrize(
    ("width", "settings"),
    [(50, {"temperature": 0}), pytest.param(4500, {"top_p": 0.5}, marks=LONG)],
)
def test_broken_logits_fail_their_own_row(ops, width, settings):
    logits = torch.zeros(4, width)
    logits[0, 7], logits[1, -1], logits[2], logits[3, 0] = torch.nan, torch.inf, -torch.inf, 20
    assert check_sampling(ops, logits, width, **settings) == [-1, -1, -1, 0]


def test_a_row_with_no_allowed_token_fails(ops):
    masks = pb.Masks(slots=[0], bits=bytes(8))
    assert check_sampling(ops, torch.zeros(1, 50), 50, masks=masks, top_p=0.5) == [-1]


@pytest.mark.parametrize(
    ("width", "all_settings"),
    [
        (4500, [{"temperature": 0}, {"top_p": 0.9}]),
        pytest.param(128256, FILTERS * 16, marks=GPU_ONLY),
    ],
    ids=["small", "large"],
)
def test_a_row_has_the_same_bits_in_any_batch(ops, width, all_settings):
    rows = len(all_settings)
    logits, (_, table) = torch.randn(rows, width), admitted(ops, width, width, all_settings)
    together = sampled(ops, logits, table, range(rows))
    for row in range(rows):
        assert sampled(ops, logits[[row]], table, [row])[0].tolist() == together[row].tolist()


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_p": 0.9}, {"top_k": 50}], ids=str)
@pytest.mark.parametrize("width", [pytest.param(n, marks=GPU_ONLY) for n in (50257, 262144)])
def test_a_real_vocabulary(ops, width, settings):
    check_sampling(ops, torch.randn(8, width) * 4, width, **settings)


def test_sequences_are_admitted_in_one_copy_over_stale_rows(ops, monkeypatch):
    def sequence(slot, tokens, **settings):
        sampling = pb.Sampling(**DEFAULTS | settings)
        return pb.NewSequence(slot=slot, tokens=tokens, prompt_length=2, sampling=sampling)

    table, uploads, upload = DeviceSlots(3, 4, 6, 6, 0, ops.device), [], cuda_slots.upload
    everything = {"logit_bias": {1: 9}, "min_tokens": 1, "stop_ids": [1], "presence_penalty": 1}
    table.admit(*(sequence(slot, [1, 1, 1], **everything) for slot in range(3)))
    monkeypatch.setattr(cuda_slots, "upload", lambda *args: uploads.append(1) or upload(*args))
    table.admit(
        sequence(2, [0, 4, 4, 5], logit_bias={5: -0.5, 0: 2}, frequency_penalty=1),
        sequence(0, [3, 2], min_tokens=3, stop_ids=[2, 4]),
    )
    assert len(uploads) == 1
    assert table.tokens[:3, :4].tolist() == [[3, 2, 1, 0], [1, 1, 1, 0], [0, 4, 4, 5]]
    assert table.bias[1:3].tolist() == [[0, 9, 0, 0, 0, 0], [2, 0, 0, 0, 0, -0.5]]
    assert table.banned[:2].tolist() == [[0, 0, 1, 0, 1, 0], [0, 1, 0, 0, 0, 0]]
    assert table.counts[1:3].tolist() == [[0, 3, 0, 0, 0, 0], [1, 0, 0, 0, 3, 2]]
    assert table.settings[:, -2:].tolist() == [[0, 5], [1, 3], [1, 0], [0, 0]]
    with pytest.raises(IndexError, match="outside the range"):
        table.admit(sequence(0, [0, 0], logit_bias={6: 1}))
