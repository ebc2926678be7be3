"""Carries out one session's part of offload.proto."""

import hashlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from shardline_proto import offload_pb2
from shardline_proto import shard_pb2 as pb
from shardline_shard.models.cache import Caches
from shardline_shard.models.loaded import Model
from shardline_shard.offload import identity
from shardline_shard.offload.copier import Copy, Pool
from shardline_shard.offload.host import Entry
from shardline_shard.offload.restore import Restore
from shardline_shard.offload.tiers import Tiers

_HASH_BYTES = 32
_NOWHERE, _HOST, _DISK = range(3)  # in FoundBlocks.tiers
_MAX_BATCH_BLOCKS = 64
_REMEMBERED_RESTORES = 1024  # an AwaitRestore may come long after its Restore has ended

log = logging.getLogger(__name__)


class _Block(NamedTuple):
    place: int  # in its BlockList
    key: bytes
    size: int
    is_state: bool
    on_device: int


class Transfers:
    """The steps' thread calls `apply` and `close`. Any thread may call the rest."""

    def __init__(self, tiers: Tiers, model: Model, config: pb.Allocate, caches: Caches) -> None:
        self._tiers, self._host, self._disk = tiers, tiers.host, tiers.disk
        self._identity = identity.of_session(tiers.identity, model, config, caches)
        self._groups = model.layout.groups()
        states = [layer for stack in caches.states for layer in stack]
        self._pools = {False: Pool(caches.kv_memory), True: Pool(states)}  # by `is_state`
        self._restores: dict[int, Restore] = {}
        self._is_aborted = False
        self._lock = threading.Lock()

    def find(self, request: offload_pb2.BlockList) -> offload_pb2.FoundBlocks:
        blocks, tiers = self._parse(request), self._tiers
        in_memory = _HOST if tiers.host_bytes else _DISK  # else it is only on its way to the disk
        found = bytearray(in_memory if block.key in self._host else _NOWHERE for block in blocks)
        if self._disk and (others := [block for block in blocks if not found[block.place]]):
            for block, is_on_disk in zip(others, self._disk.find(_sized(others)), strict=True):
                found[block.place] = _DISK if is_on_disk else _NOWHERE
        return offload_pb2.FoundBlocks(
            tiers=bytes(found),
            host_bytes_per_second=tiers.host_speed.bytes_per_second,
            disk_bytes_per_second=tiers.disk_speed.bytes_per_second,
        )

    def await_restore(self, id: int) -> offload_pb2.RestoreResult:
        return offload_pb2.RestoreResult(restored=self._restore(id).wait())

    def apply(self, message: offload_pb2.Transfers) -> None:
        for id in message.cancels:
            self._restore(id).end()
        saves = self._parse(message.saves)
        restores = [(self._restore(r.id), self._parse(r.blocks)) for r in message.restores]
        for restore, blocks in restores:
            restore.restored = bytearray(len(blocks))
        held, filling = self._download(saves)

        def when_downloaded() -> None:
            self._publish(saves, held, filling)
            for restore, blocks in restores:
                self._start(restore, blocks)

        self._tiers.copier.after_downloads(when_downloaded)

    def abort(self) -> None:
        """Ends every restore. It must come before the collectives are aborted: the steps that a GPU
        has queued then go on with wrong sums, and what they write must not be kept."""
        with self._lock:
            self._is_aborted, restores = True, list(self._restores.values())
        for restore in restores:
            restore.end()

    def close(self) -> None:
        """Lets go of the device's memory, even if a thread is still stuck on the disk."""
        self.abort()
        self._pools.clear()

    def _parse(self, blocks: offload_pb2.BlockList) -> list[_Block]:
        hashes, parsed = blocks.hashes, []
        if len(hashes) != _HASH_BYTES * len(blocks.groups):
            raise ValueError(f"a BlockList needs a hash of {_HASH_BYTES} bytes for each block")
        on_device = blocks.blocks or [-1] * len(blocks.groups)
        for index, (number, block) in enumerate(zip(blocks.groups, on_device, strict=True)):
            group = self._groups[number]
            its_hash = hashes[index * _HASH_BYTES : (index + 1) * _HASH_BYTES]
            key = hashlib.sha256(self._identity + number.to_bytes(4) + its_hash).digest()
            is_state = group.kind == pb.CacheGroup.RECURRENT
            parsed.append(_Block(index, key, group.block_bytes, is_state, block))
        return parsed

    def _restore(self, id: int) -> Restore:
        with self._lock:
            if id not in self._restores:
                if len(self._restores) >= 2 * _REMEMBERED_RESTORES:
                    for old in list(self._restores)[:_REMEMBERED_RESTORES]:
                        if self._restores[old].has_ended:
                            del self._restores[old]
                self._restores[id] = Restore()
                self._restores[id].has_ended = self._is_aborted
            return self._restores[id]

    def _download(self, saves: Sequence[_Block]) -> tuple[list[Entry], list[Entry]]:
        """Gives the entries that were in memory already, and those that are now being filled."""
        found = [self._host.hold(block.key, block.size) for block in saves]
        self._host.touch([entry.key for entry in _held(found)])  # or each eviction would pass them
        filling, copies = [], defaultdict(list)
        for block, entry in zip(saves, found, strict=True):
            is_wanted = self._tiers.host_bytes or (self._disk and self._disk.wants(block.key))
            if entry or not is_wanted:
                continue
            if not (entry := self._host.reserve(block.key, block.size)):
                break
            filling.append(entry)
            copies[block.is_state].append(Copy(block.on_device, entry))
        try:
            for is_state, its_copies in copies.items():
                self._tiers.copier.download(self._pools[is_state], its_copies)
        except Exception:  # the session ends, but the tiers go on
            self.abort()
            self._tiers.copier.after_downloads(partial(self._publish, [], _held(found), filling))
            raise
        return _held(found), filling

    def _publish(self, saves: Sequence[_Block], held: list[Entry], filled: list[Entry]) -> None:
        for entry in filled:
            if self._is_aborted:
                self._host.discard(entry)
            else:
                held.append(self._host.publish(entry))
        self._mark_used(saves, held)

    def _mark_used(self, blocks: Sequence[_Block], held: Sequence[Entry]) -> None:
        """Also writes them to the disk if it lacks them, and releases the entries."""
        self._host.touch([block.key for block in blocks])
        if self._disk and blocks:
            self._disk.save(_sized(blocks))
        self._host.release(held)

    def _start(self, restore: Restore, blocks: Sequence[_Block]) -> None:
        tiers, start = self._tiers, time.perf_counter()
        if not blocks and self._disk:
            self._disk.after_writes(restore.end)
            return
        # Held from now on, as the next message's saves might evict them.
        held = {b.place: entry for b in blocks if (entry := self._host.hold(b.key, b.size))}
        in_memory = [block for block in blocks if block.place in held]
        on_disk = [block for block in blocks if block.place not in held and self._disk]
        tasks = [
            tiers.host_readers.submit(self._upload, restore, [(b, held[b.place]) for b in batch])
            for batch in self._batches(in_memory)
        ] + [
            tiers.disk_readers.submit(self._read, restore, batch)
            for batch in self._batches(on_disk)
        ]

        def finish() -> None:
            size = sum(block.size for block in on_disk or blocks if restore.restored[block.place])
            speed = tiers.disk_speed if on_disk else tiers.host_speed
            speed.add(size, time.perf_counter() - start if size else 0)
            self._mark_used(blocks, list(held.values()))
            restore.end()

        _when_all_done(tasks, finish)

    def _batches(self, blocks: Sequence[_Block]) -> Iterator[Sequence[_Block]]:
        """Each is for one pool, and fits the buffers of a reader and of the copier."""
        for is_state in (False, True):
            if same := [block for block in blocks if block.is_state == is_state]:
                count = self._tiers.batch_bytes // self._host.bytes_for(same[0].size)
                count = min(count, _MAX_BATCH_BLOCKS)
                yield from (same[first : first + count] for first in range(0, len(same), count))

    def _read(self, restore: Restore, blocks: Sequence[_Block]) -> None:
        assert self._disk
        read = []
        try:
            for block in blocks:
                if restore.has_ended:
                    return
                if not (entry := self._host.reserve(block.key, block.size, for_read=True)):
                    continue
                if self._disk.read(entry):
                    read.append((block, self._host.publish(entry)))
                else:
                    self._host.discard(entry)
            self._upload(restore, read)
        finally:
            self._host.release(entry for _, entry in read)

    def _upload(self, restore: Restore, batch: Sequence[tuple[_Block, Entry]]) -> None:
        with restore.writing() as may_write:
            if may_write and batch:
                pool = self._pools[batch[0][0].is_state]
                self._tiers.copier.upload(pool, [Copy(b.on_device, entry) for b, entry in batch])
                for block, _ in batch:
                    restore.restored[block.place] = 1


def _sized(blocks: Sequence[_Block]) -> list[tuple[bytes, int]]:
    return [(block.key, block.size) for block in blocks]


def _held(found: Sequence[Entry | None]) -> list[Entry]:
    return [entry for entry in found if entry]


def _when_all_done(tasks: Sequence[Future[None]], then: Callable[[], None]) -> None:
    left = list(range(len(tasks)))

    def count(task: Future[None]) -> None:
        if error := task.exception():
            log.error("a restore failed, and its blocks are computed instead", exc_info=error)
        if left.pop() == 0:
            then()

    for task in tasks:
        task.add_done_callback(count)
    if not tasks:
        then()
