"""What a replica's shards allow of speculation."""

from shardline_proto import shard_pb2 as pb
from shardline_proto.link import DRAFT_LANES, DRAFT_TOKENS
from shardline_router.generation import Generation
from shardline_router.scheduling.lanes import Lanes
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.speculator import Speculator
from shardline_router.sizing import Limits

_WITH_DRAFT_MODEL = 8  # unless --speculate says otherwise


def speculator(
    scheduler: Scheduler[Generation], limits: Limits, leader: pb.ShardInfo
) -> Speculator[Generation] | None:
    most, lanes = limits.speculate, None
    if length := min(leader.draft_context, limits.max_total_tokens):
        most = _WITH_DRAFT_MODEL if most is None else most
        lanes = Lanes[Generation](min(DRAFT_TOKENS // length, DRAFT_LANES, limits.seats), length)
    return Speculator(scheduler, most, lanes) if most else None


def may_draft(generation: Generation, leader: pb.ShardInfo) -> bool:
    """A mask and an X-LoRA's scalings are for confirmed tokens only. So are the counts that the
    CUDA sampler keeps for penalties."""
    own = generation.request
    penalized = own.repetition_penalty != 1 or own.presence_penalty or own.frequency_penalty
    counted = penalized and leader.kernels.startswith("cuda")
    return not (generation.guide or generation.mix.gated or counted)
