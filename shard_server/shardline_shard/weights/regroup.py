import torch
from torch import Tensor


def regroup(groups: Tensor, bits: int) -> tuple[int, Tensor, Tensor | None]:
    """Lays any assignment of inputs to groups out as equal runs, padded as little as can be.

    Gives the runs' size, each run's group, and the input at each place (-1 for padding), or None if
    inputs stay where they are.
    """
    counts = groups.bincount()
    largest = int(counts.max())

    def cost(size: int) -> float:
        # Blocks of 16 take more arithmetic than blocks of 32.
        runs = int((-(-counts // size)).sum())
        return runs * (size * bits / 8 + 3) * (1.2 if size % 32 else 1)

    size = min((largest + -largest % 32, largest + -largest % 16, 128, 64, 32, 16), key=cost)
    runs = -(-counts // size)
    order = groups.argsort(stable=True)
    padding_before = (runs * size - counts).cumsum(0) - (runs * size - counts)
    gather = torch.full((int(runs.sum()) * size,), -1, dtype=torch.int32)
    gather[torch.arange(len(groups)) + padding_before[groups[order]]] = order.int()
    in_place = torch.equal(gather, torch.arange(len(groups), dtype=torch.int32))
    return size, torch.repeat_interleave(runs), None if in_place else gather
