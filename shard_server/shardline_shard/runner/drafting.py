"""Lets a smaller model guess a step's drafts. Rank 0 runs all of it, and tells the others."""

import time
from collections.abc import Callable

import torch

from shardline_proto import shard_pb2 as pb
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loaded import Model
from shardline_shard.ops.interface import BLOCK_SIZE
from shardline_shard.ops.sampling import AwaitMasks, Runner


def draft_cache_config(draft: Model, sizes: pb.Allocate) -> pb.Allocate:
    """For the draft model's runner, whose slots are the lanes."""
    each = -(-sizes.draft_slot_tokens // BLOCK_SIZE) * len(draft.layout.windows)
    return pb.Allocate(
        blocks=sizes.draft_slots * each,
        slots=sizes.draft_slots,
        max_sequence_tokens=sizes.draft_slot_tokens,
        max_step_tokens=sizes.max_step_tokens,
        vocab_size=min(sizes.vocab_size, draft.decoder.spec.vocab_size),
    )


class Drafter:
    """Drives the draft model's runner, in which every lane has its own blocks for good."""

    def __init__(self, runner: Runner, sizes: pb.Allocate) -> None:
        self._runner, self._vocab = runner, sizes.vocab_size
        each = -(-sizes.max_sequence_tokens // BLOCK_SIZE)
        self._blocks = [n for block in range(sizes.blocks) for n in (*divmod(block, each), block)]

    def guess(self, draft_inputs: list[pb.DraftInput]) -> list[int]:
        """Each reading's guesses, end to end."""
        first = pb.Step(blocks=self._blocks)
        self._blocks = []
        for own in draft_inputs:
            if own.HasField("new_sequence"):
                first.new_sequences.append(self._admission(own))
            tokens = [min(token, self._vocab - 1) for token in own.tokens]
            first.drafts.add(slot=own.draft_slot, start=own.start, tokens=tokens)
            first.chunks.extend(
                (own.draft_slot, own.start, len(tokens), min(own.num_draft_tokens, 1))
            )
        results = [self._runner.submit(first)]
        for depth in range(1, max(own.num_draft_tokens for own in draft_inputs)):
            step = pb.Step()
            for own in draft_inputs:
                if depth < own.num_draft_tokens:
                    step.chunks.extend(
                        (own.draft_slot, own.start + len(own.tokens) + depth - 1, 1, 1)
                    )
            results.append(self._runner.submit(step))
        passes = [iter(result().tokens) for result in results]
        return [
            max(0, next(passes[depth]))
            for own in draft_inputs
            for depth in range(own.num_draft_tokens)
        ]

    def _admission(self, reading: pb.DraftInput) -> pb.NewSequence:
        """With the request's own seed and settings, so that both models tend to draw alike."""
        given = reading.new_sequence
        own = pb.NewSequence(
            slot=reading.draft_slot,
            tokens=[0],
            prompt_length=given.prompt_length,
            sampling=given.sampling,
        )
        sampling = own.sampling
        sampling.top_logprobs = 0
        # The two models may pad their vocabularies differently.
        sampling.stop_ids[:] = [id for id in sampling.stop_ids if id < self._vocab]
        for id in [id for id in sampling.logit_bias if id >= self._vocab]:
            del sampling.logit_bias[id]
        return own


class Drafting:
    """A runner whose steps may have readings."""

    def __init__(self, runner: Runner, drafter: Drafter | None, group: TensorParallelGroup) -> None:
        self._runner, self._drafter, self._group = runner, drafter, group

    def submit(self, step: pb.Step, masks: AwaitMasks = pb.Masks) -> Callable[[], pb.StepResult]:
        if not (draft_inputs := list(step.draft_inputs)):
            return self._runner.submit(step, masks)
        start = time.monotonic()
        shared = torch.zeros(sum(own.num_draft_tokens for own in draft_inputs), dtype=torch.int32)
        if self._drafter:
            shared[:] = torch.tensor(self._drafter.guess(draft_inputs))
        if len(shared):
            self._group.broadcast(shared)
        guesses, seconds = shared.tolist(), time.monotonic() - start
        rest = iter(guesses)
        for own in draft_inputs:
            if tokens := [next(rest) for _ in range(own.num_draft_tokens)]:
                step.drafts.add(slot=own.slot, start=own.start + len(own.tokens), tokens=tokens)
        wait = self._runner.submit(step, masks)

        def result() -> pb.StepResult:
            own = wait()
            own.draft_tokens[:], own.draft_seconds = guesses, seconds
            return own

        return result
