"""A step's grammar masks, computed while the shard runs its forward pass."""

import asyncio

from shardline_proto import shard_pb2 as pb
from shardline_router.errors import RequestError
from shardline_router.generation import Generation
from shardline_router.grammar.guide import THREAD
from shardline_router.scheduling.scheduler import Chunk, Plan


def guided(plan: Plan[Generation]) -> list[Chunk[Generation]]:
    """The chunks that sample under a grammar."""
    return [
        chunk
        for chunk in plan.chunks
        if chunk.sequence.guide and chunk.outputs and chunk.end >= chunk.sequence.prompt_length
    ]


async def compute(plan: Plan[Generation], vocab_size: int) -> pb.Masks:
    """All earlier steps must have been confirmed."""
    chunks = [chunk for chunk in guided(plan) if chunk.current]

    def work() -> list[bytes | RequestError]:
        return [
            own.guide.mask(own.tokens, chunk.end, own.stop_ids, vocab_size)
            for chunk in chunks
            if (own := chunk.sequence).guide
        ]

    seats, masks = [], []
    results = await asyncio.get_running_loop().run_in_executor(THREAD, work)
    for chunk, result in zip(chunks, results, strict=True):
        if isinstance(result, RequestError):
            chunk.sequence.job.fail(result)
        else:
            seats.append(chunk.seat)
            masks.append(result)
    return pb.Masks(seats=seats, bits=b"".join(masks))
