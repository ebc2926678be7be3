"""Steps that compile every GPU kernel before the first request, and reach the peak of memory."""

import torch
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loaded import Model
from shardline_shard.ops.sampling import GREEDY


class DryRunGroup(TensorParallelGroup):
    """Stands in for the other shards: everything has its real shape, and nothing is sent."""

    def __init__(self, model: Model) -> None:
        self.rank, self.size = model.partition.rank, model.partition.num_shards

    def gather(self, x: Tensor, widths: list[int]) -> Tensor:
        return torch.nn.functional.pad(x, (0, sum(widths) - x.shape[1]))


def config(model: Model, slots: int, step_tokens: int, blocks: int = 1) -> pb.Allocate:
    """One block is enough: a slot that is given none writes all its tokens to the spare block."""
    spec = model.decoder.spec
    return pb.Allocate(
        blocks=blocks,
        slots=min(slots, step_tokens),
        max_sequence_tokens=spec.context_length,
        max_step_tokens=step_tokens,
        vocab_size=spec.vocab_size,
        max_top_logprobs=1,
        image_cache_tokens=1 if model.tower else 0,
    )


def steps(config: pb.Allocate) -> list[pb.Step]:
    """Between them, these use every kernel variant that a step's size can select."""
    slots, step_tokens, length = (
        config.slots,
        config.max_step_tokens,
        config.max_sequence_tokens - 1,
    )
    warm_up_steps = []
    for tokens in sorted(
        {min(2**power, step_tokens) for power in range(step_tokens.bit_length() + 1)}
    ):
        # The fewest sequences and the most, which give the fewest attention tiles and the most.
        for sequences in {
            min(slots, -(-tokens // length)),
            min(slots, max(1, tokens - 1)),
            min(slots, tokens),
        }:
            counts = [min(length, (tokens + slot) // sequences) for slot in range(sequences)]
            new_sequences = [
                pb.NewSequence(slot=slot, tokens=[0] * count, prompt_length=count, sampling=GREEDY)
                for slot, count in enumerate(counts)
            ]
            chunks = [n for slot, count in enumerate(counts) for n in (slot, 0, count, count)]
            warm_up_steps.append(pb.Step(new_sequences=new_sequences, chunks=chunks))
    return warm_up_steps
