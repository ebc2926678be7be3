"""A fake shard's offload tiers, and the calls between them and a `Restorer`, in a random order."""

from collections import Counter

from shardline_proto import shard_pb2 as pb
from shardline_router.replicas import wire
from shardline_router.scheduling.restores import DISK, HOST, Restorer, Tiers
from support.fake_shard import BLOCK


def _entries(blocks):
    hashes = [blocks.hashes[at : at + 32] for at in range(0, len(blocks.hashes), 32)]
    return list(zip(zip(blocks.groups, hashes, strict=True), blocks.blocks, strict=True))


class FakeTiers:
    """Follows offload.proto. It holds `size` entries, and outlives sessions. `faults` is the share
    of saves that it drops, of entries that it damages, and of restores that take too long.

    A block is garbage from the start of its restore, and is written at some time before the
    answer. The fake shard notices if a step reads it too soon, or if it is written too late.
    """

    def __init__(self, groups, rng, size=1000, faults=0):
        self._rng, self._size, self.faults = rng, size, faults
        self._recurrent = [group.kind == pb.CacheGroup.RECURRENT for group in groups]
        self.stored, self.counts = {}, Counter()
        self._pixels = {}
        self.rates = {HOST: 1e9, DISK: 1e8}

    def open_session(self, shard, scheduler):
        self._shard, self.calls, self._transfers = shard, [], {}
        shard._pixels = self._pixels  # it checks even tiles that only an earlier session encoded
        tiers = Tiers(has_host=True, block_bytes=[1000] * len(self._recurrent))
        self._restorer = Restorer(scheduler, tiers, self._start)
        return self._restorer

    def _start(self, restore):
        self.calls.append(restore)
        self.counts["lookups"] += 1
        restore.cancel = lambda: self.calls.remove(restore)

    def _fails(self):
        return self._rng.random() < self.faults

    def save_cached(self):
        self._restorer.save_cached(self._rng.choice([3000, 10**9]), self._rng.random() < 0.2)

    def between_steps(self):
        self._restorer.look_ahead()
        if transfers := self._restorer.take_transfers():
            self.transfer(wire.encode_transfers(transfers))

    def transfer(self, transfers):
        for id in transfers.cancels:
            self.counts["cancelled"] += self._transfers.pop(id, None) is not None
        for key, block in reversed(_entries(transfers.saves)):
            content = self._read(key[0], block)
            assert self.stored.get(key, content) == content, "one hash stands for two contents"
            if not self._fails():
                self.stored[key] = self.stored.pop(key, content)
        for key in list(self.stored)[: -self._size]:
            del self.stored[key]
        for restore in transfers.restores:
            self._transfers[restore.id] = _entries(restore.blocks)
        for entries in self._transfers.values():
            for (group, _), block in entries:
                self._write(group, block, ["garbage"] * BLOCK)

    def answer(self):
        """Answers one of the calls that are open, if it can."""
        if not self.calls:
            return
        restore = self._rng.choice(self.calls)
        if not restore.filling:
            # A hash decides the tier, so that a prefix is in both.
            found = bytes((key in self.stored) * (HOST + key[1][0] % 2) for key in restore.wanted)
            if self._restorer.plan(restore, found, self.rates):
                return
        elif self._fails():
            self.counts["timed_out"] += 1
            self._restorer.finish(restore, None)
        elif restore.id in self._transfers:
            entries = self._transfers.pop(restore.id)
            self._restorer.finish(restore, bytes(self._restore(*entry) for entry in entries))
        else:
            return  # it has not been sent yet
        self.calls.remove(restore)

    def held(self):
        """The KV blocks and the states that restores hold."""
        restores = [*self._restorer._pending.values(), *self._restorer._ended.values()]
        held = [(key[0], block) for restore in restores for key, block in restore.held.items()]
        return [[b for g, b in held if self._recurrent[g] == kind] for kind in (False, True)]

    def _restore(self, key, block):
        if key in self.stored and self._fails():
            self.counts["damaged"] += 1
            del self.stored[key]
        if key in self.stored:
            self._write(key[0], block, self.stored[key])
            self.counts["restored_states" if self._recurrent[key[0]] else "restored_blocks"] += 1
        return key in self.stored

    def _read(self, group, block):
        if self._recurrent[group]:
            return [self._shard._states[block]]
        return [self._shard._kv[block, offset] for offset in range(BLOCK)]

    def _write(self, group, block, content):
        if self._recurrent[group]:
            self._shard._states[block] = content[0]
        else:
            self._shard._kv.update(((block, at), value) for at, value in enumerate(content))
