"""Divides a GPU's memory among the shards that use it."""

import torch


def shards_on_gpu(local_rank: int, local_world_size: int) -> int:
    """How many of this host's shards take this one's GPU, if all see the same GPUs."""
    gpus = torch.cuda.device_count()
    return len(range(local_rank % gpus, local_world_size, gpus))


def cache_share(alone: int, shards: int, device: torch.device, memory_fraction: float) -> int:
    """Gives this shard's cache bytes, from what it would have if it were `alone` on its GPU.

    The others get equal parts of all the idle memory, and not just of the cache, because each
    needs its own activations, graphs and margins.
    """
    free, total = torch.cuda.mem_get_info(device)
    idle = max(0, int(free - (1 - memory_fraction) * total))
    return alone - idle * (shards - 1) // shards
