"""Drives a shard's offload tiers, in the router's place."""

import hashlib
from unittest import mock

import torch

from shardline_proto import offload_pb2
from shardline_proto import shard_pb2 as pb
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.layers.cache_spec import AttentionCache
from shardline_shard.offload.tiers import OffloadSettings, Tiers
from shardline_shard.offload.transfers import Transfers
from shardline_shard.runner import device
from support.direct import Direct


def block_list(names, blocks=(), groups=None):
    """A name stands for a block's hash."""
    hashes = b"".join(hashlib.sha256(str(name).encode()).digest() for name in names)
    return offload_pb2.BlockList(groups=groups or [0] * len(names), hashes=hashes, blocks=blocks)


def new_tiers(model, path, host=0, folder=None, disk=10**9):
    """With buffers so small that one message needs several batches."""
    with mock.patch.multiple(
        "shardline_shard.offload.tiers",
        _MIN_STAGING_BYTES=1 << 20,
        _MAX_GATHER_BYTES=1 << 15,
        _BATCH_BYTES={"cpu": 1 << 16, "cuda": 1 << 16},
    ):
        return Tiers(OffloadSettings(host, folder, disk if folder else 0), model, path, 256)


class Driver:
    """One session's transfers. Without `caches`, it has 64 blocks and 8 states of random bytes."""

    def __init__(self, model, tiers, caches=None, **config):
        config = pb.Allocate(**{"max_sequence_tokens": 64} | config)
        if caches is None:
            caches = model.layout.allocate(model.decoder.ops, 64, 8, config.max_sequence_tokens)
            scramble(caches)
        self.tiers, self.caches, self._last_id = tiers, caches, 0
        self.transfers = Transfers(tiers, model, config, caches)

    def start_restore(self, names=(), blocks=(), groups=None, saves=None):
        self._last_id += 1
        restore = offload_pb2.Restore(id=self._last_id, blocks=block_list(names, blocks, groups))
        self.transfers.apply(offload_pb2.Transfers(saves=saves, restores=[restore]))
        return restore.id

    def wait(self, id):
        return list(self.transfers.await_restore(id).restored)

    def restore(self, names, blocks, groups=None):
        return self.wait(self.start_restore(names, blocks, groups))

    def save(self, names, blocks=None, groups=None):
        """Returns once they are in every tier. By default a name is its block's number too."""
        saves = block_list(names, names if blocks is None else blocks, groups)
        self.wait(self.start_restore(saves=saves))

    def find(self, names, groups=None):
        return list(self.transfers.find(block_list(names, groups=groups)).tiers)

    def kv(self, blocks):
        return contents(self.caches, blocks)


def _layer_tensors(caches):
    """Found through the layers, and not the way that offloading finds them."""
    attention = [x.kv for x in caches.by_layer if isinstance(x, AttentionCache)]
    kv = [x for cache in attention for x in (cache.data, cache.scales) if x is not None]
    return kv, [x for layer in caches.by_layer if isinstance(layer, list) for x in layer]


def contents(caches, blocks=(), states=()):
    """The bytes of each of those blocks, then of each of those states."""
    return [
        b"".join(x[block].cpu().flatten().view(torch.uint8).numpy().tobytes() for x in tensors)
        for tensors, numbers in zip(_layer_tensors(caches), (blocks, states), strict=True)
        for block in numbers
    ]


def scramble(caches):
    for tensors in _layer_tensors(caches):
        for x in tensors:
            noise = torch.randint(64, (*x.shape[:-1], x.shape[-1] * x.itemsize), dtype=torch.uint8)
            x.copy_(noise.view(x.dtype))  # with no exponent so large that it makes a NaN


def check_round_trip(model, path, **tiers):
    """Saves blocks of every group in one session, and restores them elsewhere in the next."""
    tiers = new_tiers(model, path, **tiers)
    first, second = Driver(model, tiers), Driver(model, tiers)
    kinds = [group.kind == pb.CacheGroup.RECURRENT for group in model.layout.groups()]
    kv = [group for group, is_state in enumerate(kinds) if not is_state] * 3
    states = [group for group, is_state in enumerate(kinds) if is_state] * 2
    # The same hash in each group, as the router has it.
    groups = kv + states
    names = [groups[:i].count(group) for i, group in enumerate(groups)]
    sources = range(len(kv)), range(len(states))
    targets = range(63, 63 - len(kv), -1), range(7, 7 - len(states), -1)
    others = range(64 - len(kv)), range(8 - len(states) if states else 0)

    saved, untouched = contents(first.caches, *sources), contents(second.caches, *others)
    assert contents(second.caches, *targets) != saved
    id = first.start_restore(saves=block_list(names, [*sources[0], *sources[1]], groups))
    scramble(first.caches)  # as the next step may
    first.wait(id)
    first.transfers.close()
    assert second.find(names, groups) == [1 if tiers.host_bytes else 2] * len(groups)
    assert second.restore(names, [*targets[0], *targets[1]], groups) == [1] * len(groups)
    assert contents(second.caches, *targets) == saved
    assert contents(second.caches, *others) == untouched


def check_generation(model, path, adapters=(), **tiers):
    """A reply is the same if its caches are lost after the prompt's first chunk, and restored."""
    direct, tiers = Direct(model, 48, adapters), new_tiers(model, path, **tiers)
    runner = device.runner(model, direct.config, TensorParallelGroup(), direct.store)
    driver, prompt = Driver(model, tiers, runner.caches), list(range(5, 45))
    blocks = [*range(direct.config.blocks), *range(direct.config.state_blocks)]
    groups = [0] * direct.config.blocks + [model.layout.state_group] * direct.config.state_blocks
    names = range(len(blocks))

    def generate(after_first_chunk):
        def run_step(step):
            wait = runner.submit(step)
            if step.new_sequences:
                after_first_chunk()
            return wait()

        return direct.generate(run_step, prompt, 2, chunk=32)

    def lose_and_restore():
        scramble(runner.caches)
        assert driver.restore(names, blocks, groups) == [1] * len(blocks)

    undisturbed = generate(lambda: driver.save(names, blocks, groups))
    assert generate(lambda: scramble(runner.caches)) != undisturbed
    assert generate(lose_and_restore) == undisturbed
