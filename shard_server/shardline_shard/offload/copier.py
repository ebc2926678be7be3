"""Copies blocks between a runner's caches and the host tier's pages."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_shard.offload.host import Entry, HostTier
from shardline_shard.ops.transfer import upload


class Pool:
    """The device's pool of blocks, or of states. A block's bytes are its row of each tensor."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        # Every size is a multiple of four bytes, and a GPU moves words faster than bytes.
        self.tensors = [x.flatten(1).view(torch.int32) for x in tensors]
        self.widths = [x.shape[1] for x in self.tensors]
        self.block_bytes = 4 * sum(self.widths)
        # numpy indexes faster than torch, starts no threads, and copies without the GIL.
        self.arrays = [x.numpy().view(np.uint8) for x in self.tensors if x.device.type == "cpu"]


class Copy(NamedTuple):
    block: int
    entry: Entry


class Copier(Protocol):
    def download(self, pool: Pool, copies: Sequence[Copy]) -> None:
        """For the steps' thread. It reads after all earlier steps, and before any later one."""

    def after_downloads(self, then: Callable[[], None]) -> None:
        """Calls `then` once all earlier steps and downloads have ended. Calls keep their order."""

    def upload(self, pool: Pool, copies: Sequence[Copy]) -> None:
        """For any other thread, while steps run. It returns when the blocks are written."""


class CpuCopier:
    """A step has ended before the next command is read, so there is nothing to wait for."""

    def __init__(self, host: HostTier) -> None:
        self._host = host

    def download(self, pool: Pool, copies: Sequence[Copy]) -> None:
        for copy in copies:
            for in_cache, in_page in self._pieces(pool, copy):
                in_page[:] = in_cache

    def after_downloads(self, then: Callable[[], None]) -> None:
        then()

    def upload(self, pool: Pool, copies: Sequence[Copy]) -> None:
        for copy in copies:
            for in_cache, in_page in self._pieces(pool, copy):
                in_cache[:] = in_page

    def _pieces(
        self, pool: Pool, copy: Copy
    ) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.uint8]]]:
        """Pairs each stretch of a block in the cache with its place in the pages."""
        pages = iter(self._host.arrays(copy.entry, copy.entry.size))
        page = next(pages)
        for array in pool.arrays:
            row = array[copy.block]
            while len(row) > len(page):
                yield row[: len(page)], page
                row, page = row[len(page) :], next(pages)
            yield row, page[: len(row)]
            page = page[len(row) :]


class CudaCopier:
    """Gathers blocks into a buffer on the device, which a side stream then copies to the host.

    Only the gather is on the steps' stream. The caches keep their addresses, so CUDA graphs are
    not affected. Uploads go the other way, on a stream and through a buffer of their own.
    """

    def __init__(
        self, host: HostTier, device: torch.device, download_bytes: int, upload_bytes: int
    ) -> None:
        self._host, self._device = host, device
        self._download_stream, self._upload_stream = (torch.cuda.Stream(device) for _ in range(2))
        self._download_buffer, self._upload_buffer = (
            torch.empty(size, dtype=torch.uint8, device=device)
            for size in (download_bytes, upload_bytes)
        )
        self._unused = self._download_buffer  # what no download has used since the last wait
        self._uploading = threading.Lock()
        self._waiter = ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,))

    def download(self, pool: Pool, copies: Sequence[Copy]) -> None:
        steps, side = torch.cuda.current_stream(self._device), self._download_stream
        while copies:
            if len(self._unused) < pool.block_bytes:
                steps.wait_stream(side)
                self._unused = self._download_buffer
            count = len(self._unused) // pool.block_bytes
            batch, copies = copies[:count], copies[count:]
            size = len(batch) * pool.block_bytes
            buffer, self._unused = self._unused[:size], self._unused[size:]
            blocks = self._blocks(batch)
            for tensor, columns in zip(pool.tensors, _columns(pool, buffer), strict=True):
                columns.copy_(tensor.index_select(0, blocks))
            side.wait_stream(steps)
            with torch.cuda.stream(side):
                for on_device, page in self._by_page(buffer, batch):
                    page.copy_(on_device, non_blocking=True)

    def after_downloads(self, then: Callable[[], None]) -> None:
        self._download_stream.wait_stream(torch.cuda.current_stream(self._device))
        done = torch.cuda.Event(blocking=True)
        done.record(self._download_stream)

        def wait() -> None:
            done.synchronize()  # if this raises, so do the steps, and the process exits
            then()

        self._waiter.submit(wait)

    def upload(self, pool: Pool, copies: Sequence[Copy]) -> None:
        torch.cuda.set_device(self._device)
        with self._uploading, torch.cuda.stream(self._upload_stream):
            buffer = self._upload_buffer[: len(copies) * pool.block_bytes]
            for on_device, page in self._by_page(buffer, copies):
                on_device.copy_(page, non_blocking=True)
            blocks = self._blocks(copies)
            for tensor, columns in zip(pool.tensors, _columns(pool, buffer), strict=True):
                tensor.index_copy_(0, blocks, columns)
            done = torch.cuda.Event(blocking=True)
            done.record()
            done.synchronize()

    def _blocks(self, copies: Sequence[Copy]) -> Tensor:
        return upload(np.array([copy.block for copy in copies], np.int64), self._device)

    def _by_page(self, buffer: Tensor, copies: Sequence[Copy]) -> Iterator[tuple[Tensor, Tensor]]:
        pages = [page for copy in copies for page in self._host.tensors(copy.entry)]
        return zip(buffer.split([len(page) for page in pages]), pages, strict=True)


def _columns(pool: Pool, buffer: Tensor) -> Sequence[Tensor]:
    """Each of the pool's tensors has some columns of a buffer that has a row for each block."""
    return torch.split(buffer.view(torch.int32).view(-1, sum(pool.widths)), pool.widths, 1)
