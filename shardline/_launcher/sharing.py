"""Divides memory among models, each of which sizes its KV cache from what it finds free."""

import contextlib
from collections.abc import Sequence

from shardline._launcher.shards import ModelLaunch


def start_order(models: Sequence[ModelLaunch]) -> list[int]:
    """The models' indices. Those without a cache come first, and then the largest weights, so that
    no cache takes the memory that weights need."""
    return sorted(range(len(models)), key=lambda i: (models[i].generates, -_bytes(models[i])))


def divisor_at_start(
    model: ModelLaunch, earlier: Sequence[ModelLaunch], later: Sequence[ModelLaunch], swaps: bool
) -> int:
    """`swaps` says whether the admin API may bring more models."""
    before, after = _rivals(model, earlier), _rivals(model, later)
    if not model.gpus:
        # A host's memory is taken only as a cache fills, so every model finds all of it free.
        return 1 + before + after
    # A GPU's is taken at once. One part stays spare: the other models' steps need memory too, and
    # so does the model that a swap loads.
    return 1 + after + bool(before or after or (swaps and (earlier or later)))


def divisor_while_serving(model: ModelLaunch, running: Sequence[ModelLaunch]) -> int:
    others = [other for other in running if other.name != model.name]
    return 2 if model.gpus else 1 + _rivals(model, others)


def _rivals(model: ModelLaunch, others: Sequence[ModelLaunch]) -> int:
    return sum(bool(o.generates and _devices(o) & _devices(model)) for o in others)


def _devices(model: ModelLaunch) -> set[int]:
    return set(model.gpus[: model.num_shard * model.replicas]) or {-1}


def _bytes(model: ModelLaunch) -> int:
    with contextlib.suppress(OSError):
        files = model.path.glob("*.safetensors") if model.path.is_dir() else [model.path]
        return sum(file.stat().st_size for file in files)
    return 0
