"""The running sequences' state on the GPU, so that a step can start before the host has seen the
previous one's result."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.ops.cuda.sampler_state import SETTINGS, SamplerState
from shardline_shard.ops.interface import BLOCK_SIZE
from shardline_shard.ops.sampling import mask_words
from shardline_shard.ops.transfer import staged, upload
from shardline_shard.runner.host_slots import settings_of


class DeviceSlots:
    """There is one more slot than asked for, `spare`, which the padding rows of a CUDA graph use.

    Its block tables point only to `spare_block`. SamplerState describes the tensors.
    """

    def __init__(
        self,
        count: int,
        max_tokens: int,
        vocab: int,
        num_logits: int,
        spare_block: int,
        device: torch.device,
        groups: int = 1,
    ) -> None:
        def table(columns: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(count + 1, columns, dtype=dtype, device=device)

        self.spare, self.vocab, self._device = count, vocab, device
        self.tokens = table(max_tokens + 1)
        blocks = -(-max_tokens // (4 * BLOCK_SIZE)) * 4  # each table starts aligned
        self.block_tables = table(groups * blocks).fill_(spare_block).view(-1, groups, blocks)
        self.settings = table(SETTINGS.itemsize // 4)
        self.bias, self.banned = table(num_logits, torch.float32), table(num_logits, torch.int8)
        self.counts = table(num_logits)
        self.forbidden = table(-(-vocab // 32))
        self.sampler = SamplerState(
            vocab, self.tokens, self.settings, self.bias, self.banned, self.counts, self.forbidden
        )
        self._masked = False
        self.top_logprobs = [0] * count
        idle = pb.Sampling(top_p=1, typical_p=1, repetition_penalty=1)
        self._write(
            self.settings, self.spare, _settings(pb.NewSequence(prompt_length=2, sampling=idle))
        )

    def admit(self, sequence: pb.NewSequence) -> None:
        slot, sampling = sequence.slot, sequence.sampling
        tokens, num_logits = np.array(sequence.tokens, np.int32), self.counts.shape[1]
        self.top_logprobs[slot] = sampling.top_logprobs
        self._write(self.tokens, slot, tokens)
        self._write(self.settings, slot, _settings(sequence))
        # The sampler reads each of these only if its setting is on, so stale rows do no harm.
        if sampling.logit_bias:
            bias = np.zeros(num_logits, np.float32)
            bias[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
            self._write(self.bias, slot, bias)
        if sampling.min_tokens:
            banned = np.zeros(num_logits, np.int8)
            banned[list(sampling.stop_ids)] = 1
            self._write(self.banned, slot, banned)
        if (
            sampling.repetition_penalty != 1
            or sampling.presence_penalty
            or sampling.frequency_penalty
        ):
            first = 0 if sampling.relative_frequency else sequence.prompt_length
            counts = 2 * np.bincount(tokens[first:], minlength=num_logits)
            counts[tokens[: sequence.prompt_length]] |= 1
            self._write(self.counts, slot, counts.astype(np.int32))

    def set_drafts(self, drafts: Sequence[pb.Draft]) -> None:
        """`counts` is not updated, so the router drafts for no sequence that has penalties."""
        stride = self.tokens.shape[1]
        places = [d.slot * stride + d.start + i for d in drafts for i in range(len(d.tokens))]
        tokens = np.array([token for draft in drafts for token in draft.tokens], np.int32)
        self.tokens.view(-1).scatter_(
            0, upload(np.array(places, np.int64), self._device), upload(tokens, self._device)
        )

    def set_masks(self, masks: pb.Masks) -> None:
        """Replaces the previous step's masks."""
        if self._masked:
            self.forbidden.zero_()
        self._masked = bool(masks.slots)
        if self._masked:
            slots = upload(np.array(masks.slots, np.int64), self._device)
            words = upload(~mask_words(masks, self.vocab), self._device)
            self.forbidden.index_copy_(0, slots, words)

    def set_blocks(self, block_updates: Sequence[int]) -> None:
        *entries, blocks = np.array(block_updates, np.int64).reshape(-1, 4).T
        places = upload(np.ravel_multi_index(entries, self.block_tables.shape), self._device)
        self.block_tables.view(-1).scatter_(
            0, places, upload(blocks.astype(np.int32), self._device)
        )

    def _write(self, table: Tensor, slot: int, values: NDArray[np.generic]) -> None:
        table[slot, : len(values)].copy_(staged(values, self._device), non_blocking=True)


def _settings(sequence: pb.NewSequence) -> NDArray[np.int32]:
    sampling = sequence.sampling
    until = sequence.prompt_length + sampling.min_tokens if sampling.min_tokens else 0
    row = (*settings_of(sequence), bool(sampling.logit_bias), until)
    return np.array([row], SETTINGS).view(np.int32)
