"""How tensor parallelism divides a model among the shards of a replica."""

from dataclasses import dataclass
from itertools import accumulate, pairwise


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


def cut(total: int, proportions: tuple[float, ...]) -> list[range]:
    """Consecutive parts, none empty. Large ones end on the edges of quantization groups."""
    count, proportion_sum = len(proportions), sum(proportions)
    unit = next((u for u in (128, 64, 32, 16) if total >= 8 * u * count), 1)
    edges = [0]
    for parts_left, reached in zip(range(count - 1, 0, -1), accumulate(proportions), strict=False):
        ideal = round(total / unit * reached / proportion_sum)
        edges.append(min(max(ideal, edges[-1] + 1), total // unit - parts_left))
    return [range(*pair) for pair in pairwise([edge * unit for edge in edges] + [total])]
