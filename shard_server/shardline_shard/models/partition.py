"""Which part of a model one shard holds."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from shardline_shard.common.errors import LoadError
from shardline_shard.models.spec import Spec
from shardline_shard.ops.interface import Heads


@dataclass(frozen=True)
class Partition:
    rank: int
    heads: Heads
    queries: range  # outputs of the query projection
    keys: range  # and of the key and the value projections
    proportions: tuple[float, ...]
    vocab_parts: list[range]  # every shard's

    @classmethod
    def of(cls, spec: Spec, rank: int, proportions: tuple[float, ...]) -> "Partition":
        if len(proportions) > spec.heads:
            raise LoadError(
                f"--num-shard is {len(proportions)}, but the model has only {spec.heads} query "
                f"heads to share out; use at most {spec.heads} shards, or more --replicas"
            )
        query = cut(spec.heads, proportions)[rank]
        group, size = spec.heads // spec.kv_heads, spec.head_size
        # A KV head is held by every shard that has one of its query heads.
        kv = range(query.start // group, -(-query.stop // group))
        return cls(
            rank,
            Heads(len(query), len(kv), size, group, skipped=query.start % group),
            queries=range(query.start * size, query.stop * size),
            keys=range(kv.start * size, kv.stop * size),
            proportions=proportions,
            vocab_parts=cut(spec.vocab_size, proportions),
        )

    def part_of(self, width: int) -> range:
        """Of an MLP."""
        return cut(width, self.proportions)[self.rank]


def cut(total: int, proportions: tuple[float, ...]) -> list[range]:
    """Consecutive parts, none empty, cut on quantization groups' edges where that costs little."""
    count, whole = len(proportions), sum(proportions)
    unit = next((u for u in (128, 64, 32, 16) if total >= 8 * u * count), 1)
    edges = [0]
    for left, reached in zip(range(count - 1, 0, -1), accumulate(proportions), strict=False):
        ideal = round(total / unit * reached / whole)
        edges.append(min(max(ideal, edges[-1] + 1), total // unit - left))
    return [range(*pair) for pair in pairwise([edge * unit for edge in edges] + [total])]
