"""Checks shards against the router and each other, and groups them into replicas."""

import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from shardline_proto import pooling_files
from shardline_proto import shard_pb2 as pb
from shardline_proto.link import PROTOCOL_VERSION
from shardline_router.core.errors import StartupError
from shardline_router.replicas.shard import Shard
from shardline_router.scheduling.sizing import LimitFlags, Limits
from shardline_router.text.files import as_startup_errors
from shardline_router.text.pooling import PoolingFormat
from shardline_router.text.tokenizer import Tokenizer


class ProblemKind(enum.Enum):
    """Why a shard is not part of a ready replica."""

    ABSENT = enum.auto()  # it does not answer
    INCOMPLETE = enum.auto()  # a rank of its replica is missing
    BUSY = enum.auto()  # it serves another router
    REFUSED = enum.auto()  # it does not match this router, or what this router has served so far
    CANNOT_JOIN = enum.auto()  # it does not match its peers, or they failed to start together

    @property
    def is_lasting(self) -> bool:
        """Whether it can persist while every shard runs. The others end when a shard appears."""
        return self in (ProblemKind.REFUSED, ProblemKind.CANNOT_JOIN)


@dataclass(frozen=True)
class Problem:
    kind: ProblemKind
    reason: str
    shards: Sequence[Shard] = ()


@dataclass(frozen=True)
class ModelInfo:
    """What is served. The first replica settles it, and all later ones must match."""

    info: pb.ShardInfo
    limits: Limits
    vocab_size: int  # counts the ids that both the tokenizer and the model have
    adapter_bytes: int
    pooling: PoolingFormat | None = None  # None if the model generates

    @classmethod
    def settle(
        cls, shards: list[Shard], flags: LimitFlags, tokenizer: Tokenizer, adapter_bytes: int
    ) -> "ModelInfo":
        info = shards[0].info
        if pooling := _pooling_format(info, tokenizer):
            limits = flags.limits_for_pooling(info, pooling.settings.max_length)
        else:
            limits = flags.limits_on([shard.info for shard in shards], adapter_bytes)
        for shard in shards:
            if reason := limits.misfit(shard.info, adapter_bytes):
                raise StartupError(f"shard {shard.address} is refused: {reason}")
        return cls(info, limits, min(info.vocab_size, tokenizer.vocab_size), adapter_bytes, pooling)

    def limits_on(self, shards: list[Shard]) -> Limits:
        """The limits of a replica of these shards, which may have less memory than the first."""
        return self.limits.within([shard.info for shard in shards], self.adapter_bytes)


@as_startup_errors()
def _pooling_format(info: pb.ShardInfo, tokenizer: Tokenizer) -> PoolingFormat | None:
    """The shards' --task decides what the model does, so the router needs no such flag."""
    settings = None
    if info.task != pb.GENERATE:
        settings = pooling_files.read(tokenizer.path, pb.Task.Name(info.task).lower())
    return PoolingFormat(tokenizer, settings) if settings else None


def sums_alike(rank_0: pb.ShardInfo, other_rank_0: pb.ShardInfo) -> bool:
    """Whether two replicas of one model round their sums in the same places."""
    return (rank_0.kernels, rank_0.proportions) == (other_rank_0.kernels, other_rank_0.proportions)


def refusal_reason(
    info: pb.ShardInfo, tokenizer: Tokenizer, model_info: ModelInfo | None
) -> str | None:
    """Why this shard cannot be used with any peers, or None if it can."""
    if info.protocol_version != PROTOCOL_VERSION:
        return (
            f"it speaks protocol version {info.protocol_version} and the router "
            f"{PROTOCOL_VERSION}; run the same release on both"
        )
    if info.tokenizer_digest not in ("", tokenizer.digest):
        return "its tokenizer is not the router's; give both the same --model-id and --revision"
    if model_info and info.task != model_info.info.task:
        return "it has another task than the first replica; give every shard the same --task"
    if model_info and info.fingerprint != model_info.info.fingerprint:
        return _different_weights("those being served")
    if (
        model_info
        and info.deterministic
        and not info.rank
        and not sums_alike(info, model_info.info)
    ):
        return (
            "it has other kernels or another split than the first replica, so its logits would "
            "differ in their last bits; make them alike, or leave out --deterministic"
        )
    return model_info.limits.misfit(info, model_info.adapter_bytes) if model_info else None


def assemble(shards: Iterable[Shard]) -> Iterator[list[Shard] | Problem]:
    """Yields each complete replica's shards in rank order, and a Problem for those left over."""
    candidates: defaultdict[tuple[object, ...], dict[int, list[Shard]]] = defaultdict(dict)
    # Sorted by host, so that where there is a choice, shards that share memory come together.
    # The instance id makes every router choose alike.
    for shard in sorted(shards, key=lambda shard: (shard.info.shared_memory, shard.info.instance)):
        info = shard.info
        candidates[info.replica, info.fingerprint, tuple(info.proportions), info.gpu].setdefault(
            info.rank, []
        ).append(shard)
    for key, ranks in candidates.items():
        first = next(iter(ranks.values()))[0]
        size = len(first.info.proportions)
        while all(ranks.get(rank) for rank in range(size)):
            yield [ranks[rank].pop(0) for rank in range(size)]
        if not any(ranks.values()):
            continue
        conflicting = [other for other in candidates if other != key and other[0] == key[0]]
        left_over = [shard for waiting in ranks.values() for shard in waiting]
        refused = f"shard {', '.join(str(shard.address) for shard in left_over)} is refused"
        if any(other[1] != key[1] for other in conflicting):
            reason = f"{refused}: {_different_weights('its peers')}"
            yield Problem(ProblemKind.CANNOT_JOIN, reason, left_over)
        elif conflicting:
            reason = f"{refused}: its peers have another split or kind of device"
            yield Problem(ProblemKind.CANNOT_JOIN, reason, left_over)
        else:
            missing = ", ".join(str(rank) for rank in range(size) if not ranks.get(rank))
            reason = f"replica {first.info.replica!r} waits for rank {missing}"
            yield Problem(ProblemKind.INCOMPLETE, reason, left_over)


def instances(shards: Iterable[Shard]) -> frozenset[str]:
    """Identifies a replica for as long as its processes live, whatever their addresses."""
    return frozenset(shard.info.instance for shard in shards)


def _different_weights(others: str) -> str:
    return (
        f"its weights differ from {others}; if the checkpoint has changed, put it back, or else "
        "give every shard the same --model-id, --revision, --dtype, --quantize, --kv-cache-dtype, "
        "--deterministic and --fp8-activations"
    )
