"""Sets speculative decoding up for what a replica's shards support."""

from shardline_proto import shard_pb2 as pb
from shardline_proto.link import DRAFT_CACHE_TOKENS, MAX_DRAFT_SLOTS
from shardline_router.generation.generation import Generation
from shardline_router.scheduling.draft_slots import DraftSlots
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sizing import Limits
from shardline_router.scheduling.speculator import Speculator

_DEFAULT_DRAFT_TOKENS = 8


def speculator(scheduler: Scheduler, limits: Limits, rank_0: pb.ShardInfo) -> Speculator | None:
    max_draft_tokens, draft_slots = limits.max_draft_tokens, None
    # On `cpu`, speculation cannot change a reply, so nobody has to ask for it.
    if max_draft_tokens is None and (rank_0.draft_context or rank_0.kernels.startswith("cpu")):
        max_draft_tokens = _DEFAULT_DRAFT_TOKENS
    if length := min(rank_0.draft_context, limits.max_total_tokens):
        count = min(DRAFT_CACHE_TOKENS // length, MAX_DRAFT_SLOTS, limits.slots)
        draft_slots = DraftSlots(count, length)
    return Speculator(scheduler, max_draft_tokens, draft_slots) if max_draft_tokens else None


def may_draft(generation: Generation, rank_0: pb.ShardInfo) -> bool:
    """Grammar masks, X-LoRA's scalings and the CUDA sampler's token counts for penalties follow
    only confirmed tokens, so a request that needs any of them cannot draft."""
    request = generation.request
    has_penalty = (
        request.repetition_penalty != 1 or request.presence_penalty or request.frequency_penalty
    )
    needs_counts = has_penalty and rank_0.kernels.startswith("cuda")
    return not (generation.matcher or generation.adapter_set.xlora or needs_counts)
