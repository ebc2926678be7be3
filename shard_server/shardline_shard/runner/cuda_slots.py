"""The running sequences' state on the GPU, so that a step can start before the host has seen the
previous one's result."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.ops.cuda.sampler_state import SETTINGS, SamplerState
from shardline_shard.ops.interface import BLOCK_SIZE
from shardline_shard.ops.sampling import GREEDY, Ints, mask_words
from shardline_shard.ops.transfer import upload
from shardline_shard.runner.host_slots import settings_of


class _Row(NamedTuple):
    slot: int
    columns: NDArray[np.integer]
    values: Ints


class _Write(NamedTuple):
    """Zeroes the rows `cleared` of a table, and then puts `values` at flat indices."""

    table: Tensor
    places: NDArray[np.integer]
    values: Ints
    cleared: NDArray[np.int64] = np.zeros(0, np.int64)

    @classmethod
    def of_rows(cls, table: Tensor, rows: Sequence[_Row], clear: bool = False) -> "_Write":
        slots, columns, values = zip(*rows, strict=True)
        width, flat_columns = table.shape[1], np.concatenate(columns)
        # On the device, an index out of range would leave the GPU unusable.
        if flat_columns.min(initial=0) < 0 or flat_columns.max(initial=0) >= width:
            raise IndexError(f"a position or a token id is outside the range 0 to {width - 1}")
        starts = np.repeat(np.array(slots, np.int64) * width, [len(x) for x in columns])
        cleared = np.array(slots if clear else [], np.int64)
        return cls(table, starts + flat_columns, np.concatenate(values), cleared)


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
        self._write(
            [self._settings([pb.NewSequence(slot=count, prompt_length=2, sampling=GREEDY)])]
        )

    def admit(self, *sequences: pb.NewSequence) -> None:
        """Takes one copy from the host, for any number of sequences in different slots."""
        if not sequences:
            return
        tokens, bias, banned, counts = [], [], [], []
        for sequence in sequences:
            slot, sampling, ids = sequence.slot, sequence.sampling, _ints(sequence.tokens)
            self.top_logprobs[slot] = sampling.top_logprobs
            tokens.append(_Row(slot, np.arange(len(ids)), ids))
            # The sampler reads each of these only if its setting is on, so stale rows do no harm.
            if biases := sampling.logit_bias:
                bits = np.array([biases[id] for id in biases], np.float32).view(np.int32)
                bias.append(_Row(slot, _ints(list(biases)), bits))
            if sampling.min_tokens:
                stop_ids = _ints(sampling.stop_ids)
                banned.append(_Row(slot, stop_ids, np.ones_like(stop_ids)))
            if (
                sampling.repetition_penalty != 1
                or sampling.presence_penalty
                or sampling.frequency_penalty
            ):
                counts.append(_Row(slot, *_counts(sequence, ids)))
        writes = [self._settings(sequences), _Write.of_rows(self.tokens, tokens)]
        sparse = (self.bias.view(torch.int32), bias), (self.banned, banned), (self.counts, counts)
        writes += [_Write.of_rows(table, rows, clear=True) for table, rows in sparse if rows]
        self._write(writes)

    def set_drafts(self, drafts: Sequence[pb.Draft]) -> None:
        """`counts` is not updated, so the router drafts for no sequence that has penalties."""
        stride = self.tokens.shape[1]
        places = [d.slot * stride + d.start + i for d in drafts for i in range(len(d.tokens))]
        tokens = [token for draft in drafts for token in draft.tokens]
        self._write([_Write(self.tokens, np.array(places, np.int64), _ints(tokens))])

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
        *entries, blocks = _ints(block_updates).reshape(-1, 4).T
        places = np.ravel_multi_index(entries, self.block_tables.shape)
        self._write([_Write(self.block_tables, places, blocks)])

    def _settings(self, sequences: Sequence[pb.NewSequence]) -> _Write:
        rows = []
        for sequence in sequences:
            sampling = sequence.sampling
            until = sequence.prompt_length + sampling.min_tokens if sampling.min_tokens else 0
            rows.append((*settings_of(sequence), bool(sampling.logit_bias), until))
        slots, words = np.array([sequence.slot for sequence in sequences]), self.settings.shape[1]
        places = (slots[:, None] * words + np.arange(words)).ravel()
        return _Write(self.settings, places, np.array(rows, SETTINGS).view(np.int32))

    def _write(self, writes: Sequence[_Write]) -> None:
        """Uploads all the writes in one buffer: first the int64 indices, then the int32 values."""
        indices = [part for write in writes for part in (write.cleared, write.places)]
        parts = [np.concatenate(indices, dtype=np.int64).view(np.int32)]
        parts += [write.values for write in writes]
        buffer = upload(np.concatenate(parts), self._device)
        index_words, *all_values = buffer.split_with_sizes([len(part) for part in parts])
        on_device = index_words.view(torch.int64).split_with_sizes([len(x) for x in indices])
        for write, cleared, places, values in zip(
            writes, on_device[::2], on_device[1::2], all_values, strict=True
        ):
            if len(write.cleared):
                write.table.index_fill_(0, cleared, 0)
            write.table.view(-1).scatter_(0, places, values.to(write.table.dtype))


def _ints(values: Sequence[int]) -> Ints:
    return np.array(values, np.int32)


def _counts(sequence: pb.NewSequence, tokens: Ints) -> tuple[Ints, Ints]:
    """The ids that a sequence has, and their entries in SamplerState.counts."""
    ids, index = np.unique(tokens, return_inverse=True)
    first = 0 if sequence.sampling.relative_frequency else sequence.prompt_length
    counts = 2 * np.bincount(index[first:], minlength=len(ids))
    counts[index[: sequence.prompt_length]] |= 1
    return ids, counts.astype(np.int32)
