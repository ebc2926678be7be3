"""Runs the draft model for speculative decoding. Rank 0 holds all of it, and shares its tokens."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from shardline_proto import shard_pb2 as pb
from shardline_proto.link import MAX_DRAFT_TOKENS
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loaded import Model
from shardline_shard.ops.interface import BLOCK_SIZE
from shardline_shard.runner.base import AwaitMasks, AwaitResult, ModelRunner, no_masks

# A recurrent draft model keeps this many of a slot's latest states, in a ring: the next DraftInput
# may start one token before the end of the last one, or anywhere in its draft.
STATES_PER_DRAFT_SLOT = MAX_DRAFT_TOKENS + 1


def draft_config(draft: Model, config: pb.Allocate) -> pb.Allocate:
    """For the draft model's runner, whose slots are the session's draft slots."""
    blocks_per_table = -(-config.draft_slot_tokens // BLOCK_SIZE)
    return pb.Allocate(
        blocks=config.draft_slots * len(draft.layout.windows) * blocks_per_table,
        state_blocks=config.draft_slots * STATES_PER_DRAFT_SLOT,
        slots=config.draft_slots,
        max_sequence_tokens=config.draft_slot_tokens,
        max_step_tokens=config.max_step_tokens,
        vocab_size=min(config.vocab_size, draft.decoder.spec.vocab_size),
    )


class Drafter:
    """Drives the draft model's runner. It needs no cache manager: each slot has fixed blocks."""

    def __init__(self, draft: Model, runner: ModelRunner[Any], config: pb.Allocate) -> None:
        self._runner, self._vocab_size = runner, config.vocab_size
        self._state_group = draft.layout.state_group
        entries = [
            (slot, group, index)
            for slot in range(config.slots)
            for group in range(len(draft.layout.windows))
            for index in range(-(-config.max_sequence_tokens // BLOCK_SIZE))
        ]
        runner.slots.set_blocks([n for block, entry in enumerate(entries) for n in (*entry, block)])

    def draft(self, inputs: Sequence[pb.DraftInput]) -> list[int]:
        """The draft tokens for each input, concatenated."""
        # The first step reads the inputs and samples a token for each; later ones add one more.
        steps = [pb.Step() for _ in range(max(1, *(item.num_draft_tokens for item in inputs)))]
        for item in inputs:
            slot, end = item.draft_slot, item.start + len(item.tokens)
            if item.HasField("new_sequence"):
                steps[0].new_sequences.append(self._new_sequence(item))
            tokens = [min(token, self._vocab_size - 1) for token in item.tokens]
            steps[0].drafts.add(slot=slot, start=item.start, tokens=tokens)
            self._add_chunk(steps[0], slot, item.start, end, min(item.num_draft_tokens, 1))
            for depth in range(1, item.num_draft_tokens):
                self._add_chunk(steps[depth], slot, end + depth - 1, end + depth, 1)
        results = [self._runner.submit(step) for step in steps]
        sampled = [iter(result().tokens) for result in results]
        return [
            max(0, next(sampled[depth]))
            for item in inputs
            for depth in range(item.num_draft_tokens)
        ]

    def _add_chunk(self, step: pb.Step, slot: int, start: int, end: int, num_outputs: int) -> None:
        def state_block(num_tokens: int) -> int:
            return slot * STATES_PER_DRAFT_SLOT + num_tokens % STATES_PER_DRAFT_SLOT

        step.chunks.extend((slot, start, end - start, num_outputs))
        if (group := self._state_group) is not None:
            if start:
                step.state_reads.extend((slot, group, state_block(start)))
            for num_tokens in range(max(start + 1, end - 1), end + 1):
                step.state_writes.extend((slot, group, num_tokens, state_block(num_tokens)))

    def _new_sequence(self, item: pb.DraftInput) -> pb.NewSequence:
        """With the request's own seed and settings, so that both models tend to sample alike."""
        sequence = pb.NewSequence(
            slot=item.draft_slot,
            tokens=[0],
            prompt_length=item.new_sequence.prompt_length,
            sampling=item.new_sequence.sampling,
        )
        sampling = sequence.sampling
        sampling.top_logprobs = 0
        # The two models may pad their vocabularies differently.
        sampling.stop_ids[:] = [id for id in sampling.stop_ids if id < self._vocab_size]
        for id in [id for id in sampling.logit_bias if id >= self._vocab_size]:
            del sampling.logit_bias[id]
        return sequence


class DraftingRunner:
    """Wraps the main model's runner, and first turns a step's DraftInputs into Drafts."""

    def __init__(
        self, runner: ModelRunner[Any], drafter: Drafter | None, group: TensorParallelGroup
    ) -> None:
        """Only rank 0 has a drafter."""
        self._runner, self._drafter, self._group = runner, drafter, group

    def submit(self, step: pb.Step, masks: AwaitMasks = no_masks) -> AwaitResult:
        if not (inputs := list(step.draft_inputs)):
            return self._runner.submit(step, masks)
        start = time.monotonic()
        shared = torch.zeros(sum(item.num_draft_tokens for item in inputs), dtype=torch.int32)
        if self._drafter:
            shared[:] = torch.tensor(self._drafter.draft(inputs))
        if len(shared):
            self._group.broadcast(shared)
        draft_tokens, seconds = shared.tolist(), time.monotonic() - start
        remaining = iter(draft_tokens)
        for item in inputs:
            if tokens := [next(remaining) for _ in range(item.num_draft_tokens)]:
                step.drafts.add(slot=item.slot, start=item.start + len(item.tokens), tokens=tokens)
        wait = self._runner.submit(step, masks)

        def with_drafts() -> pb.StepResult:
            result = wait()
            result.draft_tokens[:], result.draft_seconds = draft_tokens, seconds
            return result

        return with_drafts
