"""The Triton sampler against the `reference` back end."""

import numpy as np
import pytest
import torch

from shardline_proto import shard_pb2 as pb
from shardline_shard.ops.cuda.kernels import sample
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.runner.cuda_slots import DeviceSlots
from shardline_shard.runner.host_slots import HostSlots
from support import cases
from support.cases import FILTERS

REFERENCE = ReferenceOps()


def check_sampling(ops, logits, vocab, position=8, masks=None, **settings):
    """Checks that the kernel and the reference sample alike, and gives the tokens."""
    rows, width = logits.shape
    host, device = HostSlots(rows, 16, vocab), DeviceSlots(rows, 16, vocab, width, 0, ops.device)
    settings = {"temperature": 1, "top_p": 1, "typical_p": 1, "repetition_penalty": 1} | settings
    for slot in range(rows):
        sampling = pb.Sampling(seed=2**64 - 1 - slot * 2**40, top_logprobs=2, **settings)
        for table in (host, device):
            table.admit(
                pb.NewSequence(
                    slot=slot, tokens=[3, 4, 5, 7, 7, 7, 9, 3], prompt_length=3, sampling=sampling
                )
            )
    for table in (host, device):
        table.set_masks(masks or pb.Masks())
    slots = torch.arange(rows, dtype=torch.int32, device=ops.device)
    out, logits = slots.new_zeros(rows, 6), logits.to(ops.dtype)
    sample.sample(logits.to(ops.device), device.sampler, slots, slots * 0 + position - 1, out)
    expected = REFERENCE.sample(logits, host.sample_batch(list(range(rows)), [position] * rows))
    out, finite = out.cpu().numpy(), expected.tokens >= 0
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
def test_sampling(ops, settings):
    logits = torch.randn(6, 4500) * 3
    logits[:, [3, 4, 7, 9]] = 11
    check_sampling(ops, logits, 4490, **settings)


@pytest.mark.parametrize("settings", cases.TGI_SAMPLING, ids=str)
def test_masks_and_processed_logprobs(ops, settings):
    logits = torch.randn(4, 1001)
    logits[:, [3, 4, 7, 9]] = torch.tensor([4, 4.25, 4.5, 4.75])
    masks, allowed = cases.random_masks(4, 990)
    assert allowed[range(4), check_sampling(ops, logits, 990, masks=masks, **settings)].all()


def test_broken_logits_fail_their_own_row(ops):
    logits = torch.zeros(4, 50)
    logits[0, 7], logits[1, 49], logits[2] = torch.nan, torch.inf, -torch.inf
    assert check_sampling(ops, logits, 50, temperature=0) == [-1, -1, -1, 0]
