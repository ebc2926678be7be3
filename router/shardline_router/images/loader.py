"""Takes a call's images to tiles, on worker threads and within the call's memory allowance."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from shardline_router.core.errors import invalid
from shardline_router.core.request import Image
from shardline_router.core.tiles import Tile
from shardline_router.images import sources
from shardline_router.images.decoding import ImageFileReader
from shardline_router.images.layout import Layout
from shardline_router.images.options import ImageOptions
from shardline_router.images.processors import Processor
from shardline_router.runtime.budget import Allowance
from shardline_router.runtime.workers import BYTES_PER_UNIT, INLINE_COST

_RECENT_BYTES = 128 << 20  # A chat sends its images again with every turn.
_DECODING_AT_ONCE = 2  # The others wait without reserving the memory for it.
_PIXEL_BYTES_PER_UNIT = 512  # of the memory that decoding and resizing go through


class OpenImage(NamedTuple):
    """An image that is within the limits, but not decoded yet."""

    field: str
    file: ImageFileReader
    digest: bytes  # of the file
    layout: Layout


class ImageLoader:
    """Use it only from the event loop. Its methods raise `RequestError`."""

    def __init__(self, processor: Processor, options: ImageOptions) -> None:
        self.processor, self._options = processor, options
        self._fetch = None
        if options.allowed_domains:  # The HTTP client is slow to import, and most never need it.
            from shardline_router.images.fetching import fetch

            self._fetch = fetch
        self._decoding = asyncio.Semaphore(_DECODING_AT_ONCE)
        # By salt and file, with the size of their pixels. The next to evict is first.
        self._recent: OrderedDict[bytes, tuple[list[Tile], int]] = OrderedDict()
        self._recent_bytes = 0

    async def open(self, images: Sequence[Image], allowance: Allowance) -> list[OpenImage]:
        """Reads only the headers. Downloads run side by side, and the first failure ends all."""
        if len(images) > (limit := self._options.max_images):
            raise invalid(
                "messages",
                f"have {len(images)} images, but the limit (--max-images) is {limit}; send fewer",
            )
        tasks = [asyncio.create_task(self._open(image, allowance)) for image in images]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def tiles(self, image: OpenImage, cache_salt: str, allowance: Allowance) -> list[Tile]:
        """The call keeps paying for the tiles, which its sequences need if they lose their slot."""
        salt, layout = hashlib.sha256(cache_salt.encode()).digest(), image.layout
        key = salt + image.digest
        allowance.reserve(layout.tile_bytes)
        if key not in self._recent:
            async with self._decoding:
                if key not in self._recent:  # Another call may have decoded it meanwhile.
                    tiles = await self._decode(image, salt, allowance)
                    self._remember(key, tiles, layout.tile_bytes)
                    return tiles
        self._recent.move_to_end(key)
        return self._recent[key][0]

    async def _open(self, image: Image, allowance: Allowance) -> OpenImage:
        if not sources.is_inline(image):
            if not self._fetch:
                raise invalid(
                    image.field,
                    "is not a `data:` URL, and this server fetches none (--allowed-media-domains); "
                    + sources.SEND_INLINE,
                )
            data = await self._fetch(image, self._options.allowed_domains, allowance)
            image = image._replace(source=data)

        def work() -> OpenImage:
            data = sources.inline_bytes(image)
            file = ImageFileReader(data, image.field, self._options.max_pixels)
            layout = self.processor.layout(*file.size)
            return OpenImage(image.field, file, hashlib.sha256(data).digest(), layout)

        # The estimate for parsing the request already covers these copies of an inline image.
        return await allowance.run(INLINE_COST + 1 + len(image.source) // BYTES_PER_UNIT // 8, work)

    async def _decode(self, image: OpenImage, salt: bytes, allowance: Allowance) -> list[Tile]:
        file, layout = image.file, image.layout
        allowance.reserve(peak := file.decoding_bytes + layout.resizing_bytes(file.size))
        try:
            return await allowance.run(
                INLINE_COST + 1 + peak // _PIXEL_BYTES_PER_UNIT,
                lambda: layout.tiles(file.decode(), self.processor.resample, salt),
            )
        finally:
            allowance.release(peak)

    def _remember(self, key: bytes, tiles: list[Tile], size: int) -> None:
        if key not in self._recent:
            self._recent[key] = tiles, size
            self._recent_bytes += size
        while self._recent_bytes > _RECENT_BYTES:
            self._recent_bytes -= self._recent.popitem(last=False)[1][1]
