"""How tensor parallelism divides a model among the shards of a replica."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from shardline_shard.common.errors import LoadError


@dataclass(frozen=True)
class Partition:
    """Says which part of any dimension one shard holds. By default, it holds all."""

    rank: int = 0
    proportions: tuple[float, ...] = (1,)  # one for each shard

    @property
    def num_shards(self) -> int:
        return len(self.proportions)

    def part_of(self, total: int) -> range:
        return cut(total, self.proportions)[self.rank]

    def heads_of(self, total: int, what: str) -> range:
        """For units that cannot be divided, of which every shard needs one."""
        if self.num_shards > total:
            raise LoadError(
                f"--num-shard is {self.num_shards}, but the model has only {total} {what} to share "
                f"out; use at most {total} shards, or more --replicas"
            )
        return self.part_of(total)


def scaled(heads: range, size: int) -> range:
    """The rows or columns of these heads."""
    return range(heads.start * size, heads.stop * size)


def cut(total: int, proportions: tuple[float, ...]) -> list[range]:
    """Consecutive parts, none empty. Large ones end on the edges of quantization groups."""
    count, proportion_sum = len(proportions), sum(proportions)
    unit = next((u for u in (128, 64, 32, 16) if total >= 8 * u * count), 1)
    edges = [0]
    for parts_left, reached in zip(range(count - 1, 0, -1), accumulate(proportions), strict=False):
        ideal = round(total / unit * reached / proportion_sum)
        edges.append(min(max(ideal, edges[-1] + 1), total // unit - parts_left))
    return [range(*pair) for pair in pairwise([edge * unit for edge in edges] + [total])]
