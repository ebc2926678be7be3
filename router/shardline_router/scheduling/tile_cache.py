"""Mirrors the encodings of image tiles that a replica's shards hold."""

from collections import OrderedDict
from collections.abc import Iterable

from shardline_router.core.tiles import Tile, TileSpan
from shardline_router.scheduling.step import ScheduledStep


class TileCache:
    """Evicts the least recently used. Its capacity is in tokens, and every tile must fit alone.

    Shards run steps in order, so an encoding has to stay only for the step that reads it. Nothing
    is held from one step to the next, which is why a full cache cannot block a sequence for good.
    """

    def __init__(self, capacity: int = 0) -> None:
        self.capacity, self.num_tokens = capacity, 0
        self._sizes: OrderedDict[int, int] = OrderedDict()  # by id, next to evict first

    def __contains__(self, tile: Tile) -> bool:
        return tile.id in self._sizes

    def first_misfit(
        self, spans: Iterable[TileSpan], step: ScheduledStep, max_new_tokens: float
    ) -> TileSpan | None:
        """The first of these that the step has no room for, or no time to encode."""
        read, num_new_tokens = dict(step.tile_sizes), step.num_new_tile_tokens
        for span in spans:
            if (tile := span.tile).id in read:
                continue
            read[tile.id] = tile.num_tokens
            if sum(read.values()) > self.capacity:
                return span
            if tile not in self:
                if num_new_tokens and num_new_tokens + tile.num_tokens > max_new_tokens:
                    return span
                num_new_tokens += tile.num_tokens
        return None

    def use(self, tiles: Iterable[Tile], step: ScheduledStep) -> None:
        """Provides these tiles for the step. They must have passed `first_misfit`."""
        missing = {}
        for tile in tiles:
            step.tile_sizes[tile.id] = tile.num_tokens
            if tile in self:
                self._sizes.move_to_end(tile.id)
            else:
                missing[tile.id] = tile
        for id, tile in missing.items():
            while self.num_tokens + tile.num_tokens > self.capacity:
                dropped, size = self._sizes.popitem(last=False)
                self.num_tokens -= size
                step.dropped_tiles.append(dropped)
            self._sizes[id] = tile.num_tokens
            self.num_tokens += tile.num_tokens
            step.new_tiles.append(tile)
