"""What a replica's shards allow of speculation."""

from shardline_proto import shard_pb2 as pb
from shardline_proto.link import DRAFT_CACHE_TOKENS, MAX_DRAFT_SLOTS
from shardline_router.generation.generation import Generation
from shardline_router.scheduling.draft_slots import DraftSlots
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sizing import Limits
from shardline_router.scheduling.speculator import Speculator

_WITH_DRAFT_MODEL = 8  # unless --speculate says otherwise


def speculator(
    scheduler: Scheduler[Generation], limits: Limits, leader: pb.ShardInfo
) -> Speculator[Generation] | None:
    most, draft_slots = limits.speculate, None
    if length := min(leader.draft_context, limits.max_total_tokens):
        most = _WITH_DRAFT_MODEL if most is None else most
        draft_slots = DraftSlots[Generation](
            min(DRAFT_CACHE_TOKENS // length, MAX_DRAFT_SLOTS, limits.slots), length
        )
    return Speculator(scheduler, most, draft_slots) if most else None


def may_draft(generation: Generation, leader: pb.ShardInfo) -> bool:
    """A mask and an X-LoRA's scalings are for confirmed tokens only. So are the counts that the
    CUDA sampler keeps for penalties."""
    own = generation.request
    penalized = own.repetition_penalty != 1 or own.presence_penalty or own.frequency_penalty
    counted = penalized and leader.kernels.startswith("cuda")
    return not (generation.matcher or generation.adapter_set.gated or counted)
