"""Steps that compile every GPU kernel before the first request, and take the most memory."""

import torch
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.model.loaded import Model
from shardline_shard.parallel.group import Group
from shardline_shard.sampling import GREEDY


class Rehearsal(Group):
    """Stands in for the other shards: everything has its real shape, and nothing is sent."""

    def __init__(self, model: Model) -> None:
        self.rank, self.size = model.rank, len(model.proportions)

    def gather(self, x: Tensor, widths: list[int]) -> Tensor:
        return torch.nn.functional.pad(x, (0, sum(widths) - x.shape[1]))


def sizes(model: Model, seats: int, step_tokens: int, blocks: int = 1) -> pb.Allocate:
    """A seat that is given no blocks keeps all its tokens on one page."""
    spec = model.decoder.spec
    return pb.Allocate(
        blocks=blocks,
        seats=min(seats, step_tokens),
        max_sequence_tokens=spec.context_length,
        max_step_tokens=step_tokens,
        vocab_size=spec.vocab_size,
        max_top_logprobs=1,
    )


def steps(sizes: pb.Allocate) -> list[pb.Step]:
    """Between them, these take every path that depends on the size of a step."""
    seats, step_tokens, length = sizes.seats, sizes.max_step_tokens, sizes.max_sequence_tokens - 1
    found = []
    for tokens in sorted(
        {min(2**power, step_tokens) for power in range(step_tokens.bit_length() + 1)}
    ):
        # As few sequences as can be, and as many: tiles are then fewest, and most.
        for sequences in {
            min(seats, -(-tokens // length)),
            min(seats, max(1, tokens - 1)),
            min(seats, tokens),
        }:
            counts = [min(length, (tokens + seat) // sequences) for seat in range(sequences)]
            admissions = [
                pb.Admission(seat=seat, tokens=[0] * count, prompt_length=count, sampling=GREEDY)
                for seat, count in enumerate(counts)
            ]
            chunks = [n for seat, count in enumerate(counts) for n in (seat, 0, count, count)]
            found.append(pb.Step(admissions=admissions, chunks=chunks))
    return found
