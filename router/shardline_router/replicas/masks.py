"""A step's grammar masks, computed while the shard runs its forward pass."""

import asyncio
import time

from shardline_proto import shard_pb2 as pb
from shardline_router.errors import RequestError
from shardline_router.generation import Generation
from shardline_router.grammar.guide import THREAD, refusal
from shardline_router.limits import MASK_SECONDS_EARNED, MASK_SECONDS_SAVED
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
        return [_mask(chunk.sequence, chunk.end, vocab_size) for chunk in chunks]

    seats, masks = [], []
    results = await asyncio.get_running_loop().run_in_executor(THREAD, work)
    for chunk, result in zip(chunks, results, strict=True):
        if isinstance(result, RequestError):
            chunk.sequence.job.fail(result)
        else:
            seats.append(chunk.seat)
            masks.append(result)
    return pb.Masks(seats=seats, bits=b"".join(masks))


def _mask(own: Generation, position: int, vocab_size: int) -> bytes | RequestError:
    assert own.guide
    if own.job.mask_seconds < 0:
        return refusal(f"its masks take more than {1000 * MASK_SECONDS_EARNED:g} ms each")
    start = time.thread_time()
    mask = own.guide.mask(own.tokens, position, own.stop_ids, vocab_size)
    left = own.job.mask_seconds + MASK_SECONDS_EARNED - (time.thread_time() - start)
    own.job.mask_seconds = min(left, MASK_SECONDS_SAVED)
    return mask
