"""The running sequences' tokens, block tables and sampling settings, in the host's memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from shardline_proto import shard_pb2 as pb
from shardline_shard.ops.interface import BLOCK_SIZE
from shardline_shard.ops.sampling import SAMPLING, Ints, SampleBatch, mask_words
from shardline_shard.runner.rows import tuples


@dataclass(frozen=True)
class _Bias:
    always: dict[int, float]
    early: dict[int, float]  # the same, but it also bans the stop tokens
    early_until: int  # the position at which the reply has its min_tokens


class HostSlots:
    def __init__(self, count: int, max_tokens: int, vocab: int, groups: int = 1) -> None:
        self.tokens = np.zeros((count, max_tokens), np.int32)
        self._tables = np.zeros((count, groups, -(-max_tokens // BLOCK_SIZE)), np.int32)
        self.block_tables = torch.from_numpy(self._tables)
        self.settings = np.zeros(count, SAMPLING)
        self._vocab = vocab
        self._biases: dict[int, _Bias] = {}
        self._mask_of: dict[int, int] = {}
        self._masks = mask_words(pb.Masks(), vocab)

    def set_drafts(self, drafts: Sequence[pb.Draft]) -> None:
        for draft in drafts:
            self.tokens[draft.slot, draft.start : draft.start + len(draft.tokens)] = draft.tokens

    def set_blocks(self, block_updates: Sequence[int]) -> None:
        for slot, group, index, block in tuples(block_updates, 4):
            self._tables[slot, group, index] = block

    def set_masks(self, masks: pb.Masks) -> None:
        """Replaces the previous step's masks."""
        if masks.slots or self._mask_of:
            self._mask_of = {slot: index for index, slot in enumerate(masks.slots)}
            self._masks = mask_words(masks, self._vocab)

    def admit(self, *sequences: pb.NewSequence) -> None:
        for sequence in sequences:
            self._admit(sequence)

    def _admit(self, sequence: pb.NewSequence) -> None:
        slot, sampling = sequence.slot, sequence.sampling
        self.tokens[slot, : len(sequence.tokens)] = sequence.tokens
        self.settings[slot] = settings_of(sequence)
        self._biases.pop(slot, None)
        if sampling.logit_bias or sampling.min_tokens:
            always = dict(sampling.logit_bias)
            early = always | dict.fromkeys(sampling.stop_ids, -math.inf)
            self._biases[slot] = _Bias(always, early, sequence.prompt_length + sampling.min_tokens)

    def sample_batch(self, slots: list[int], positions: list[int]) -> SampleBatch:
        starts = [0]
        ids: list[int] = []
        values: list[float] = []
        for slot, position in zip(slots, positions, strict=True):
            if bias := self._biases.get(slot):
                active = bias.early if position < bias.early_until else bias.always
                ids += active.keys()
                values += active.values()
            starts.append(len(ids))
        return SampleBatch(
            _ints(slots),
            _ints(positions),
            self.settings,
            self.tokens,
            self._vocab,
            _ints(starts),
            _ints(ids),
            np.array(values, np.float32),
            _ints([self._mask_of.get(slot, -1) for slot in slots]),
            self._masks,
        )


def settings_of(sequence: pb.NewSequence) -> tuple[float, ...]:
    """The fields of SAMPLING, in order."""
    return tuple(
        getattr(sequence if name == "prompt_length" else sequence.sampling, name)
        for name in SAMPLING.names or ()
    )


def _ints(values: list[int]) -> Ints:
    return np.array(values, np.int32)
