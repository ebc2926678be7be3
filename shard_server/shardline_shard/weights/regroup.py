"""Reorders a quantized weight's inputs so that kernels see contiguous groups of one size."""

import torch
from torch import Tensor


def regroup(groups: Tensor, bits: int, size: int = 0) -> tuple[int, Tensor, Tensor | None]:
    """Cuts every quantization group into runs of one size: `size`, or what wastes the least.

    `groups` has the group of each input. Act-order scatters a group's inputs, and tensor
    parallelism can cut a group short, so a group's last run may need padding.

    Gives the run size, each run's group, and the input in each packed column (-1 for padding). The
    last is None if the inputs are already in that order.
    """
    counts = groups.bincount()
    largest = int(counts.max())

    def cost(size: int) -> float:
        # Bytes for the codes, plus 3 for scale and zero point. A size that is not a multiple of 32
        # takes more arithmetic.
        runs = int((-(-counts // size)).sum())
        return runs * (size * bits / 8 + 3) * (1.2 if size % 32 else 1)

    sizes = largest + -largest % 32, largest + -largest % 16, 128, 64, 32, 16
    size = size or min(sizes, key=cost)
    runs = -(-counts // size)
    order = groups.argsort(stable=True)
    padding_before = (runs * size - counts).cumsum(0) - (runs * size - counts)
    gather = torch.full((int(runs.sum()) * size,), -1, dtype=torch.int32)
    gather[torch.arange(len(groups)) + padding_before[groups[order]]] = order.int()
    in_place = torch.equal(gather, torch.arange(len(groups), dtype=torch.int32))
    return size, torch.repeat_interleave(runs), None if in_place else gather
