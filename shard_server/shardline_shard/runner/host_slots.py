"""What the shard holds for each running sequence. The router can rebuild all of it."""

import math
from dataclasses import dataclass

import numpy as np

from shardline_proto import shard_pb2 as pb
from shardline_shard.ops.interface import BLOCK_SIZE
from shardline_shard.ops.sampling import SAMPLING, Ints, SampleBatch, mask_words


@dataclass(frozen=True)
class _Bias:
    always: dict[int, float]
    early: dict[int, float]  # also bans the stop tokens
    early_until: int


class HostSlots:
    def __init__(self, count: int, max_tokens: int, vocab: int, groups: int = 1) -> None:
        self.tokens = np.zeros((count, max_tokens), np.int32)
        # For the real pass, and for X-LoRA's scaling pass.
        self.block_tables = np.zeros((2, count, groups, -(-max_tokens // BLOCK_SIZE)), np.int32)
        self.settings = np.zeros(count, SAMPLING)
        self._vocab = vocab
        self._biases: dict[int, _Bias] = {}
        self.set_masks(pb.Masks())

    def set_masks(self, masks: pb.Masks) -> None:
        """In place of all the last ones."""
        self._mask_of = {slot: index for index, slot in enumerate(masks.slots)}
        self._masks = mask_words(masks, self._vocab)

    def admit(self, new_sequence: pb.NewSequence) -> None:
        slot, sampling = new_sequence.slot, new_sequence.sampling
        self.tokens[slot, : len(new_sequence.tokens)] = new_sequence.tokens
        self.settings[slot] = settings_of(new_sequence)
        self._biases.pop(slot, None)
        if sampling.logit_bias or sampling.min_tokens:
            always = dict(sampling.logit_bias)
            early = always | dict.fromkeys(sampling.stop_ids, -math.inf)
            self._biases[slot] = _Bias(
                always, early, new_sequence.prompt_length + sampling.min_tokens
            )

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


def settings_of(new_sequence: pb.NewSequence) -> tuple[float, ...]:
    """A row of SAMPLING."""
    return tuple(
        getattr(new_sequence if name == "prompt_length" else new_sequence.sampling, name)
        for name in SAMPLING.names or ()
    )


def _ints(values: list[int]) -> Ints:
    return np.array(values, np.int32)
