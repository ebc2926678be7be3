"""The forward passes of an encoder and of a decoder, each recorded once over fixed buffers."""

import numpy as np
import torch
from torch import Tensor

from shardline_shard.common import machine
from shardline_shard.common.errors import LoadError
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loaded import Model
from shardline_shard.models.pooling.encoder import Encoder
from shardline_shard.ops.interface import BLOCK_SIZE, CONTINUE_STATE, NO_BLOCK, ZERO_STATE, Batch
from shardline_shard.runner.pooling.texts import MAX_TEXTS_PER_PASS, Ints, Texts


class EncoderPass:
    """With `finishes` unset it stops where `Encoder.begin` does."""

    def __init__(
        self, encoder: Encoder, group: TensorParallelGroup, max_rows: int, finishes: bool
    ) -> None:
        self._spec = encoder.spec
        self._inputs = np.zeros((3, max_rows), np.int32)  # tokens, positions and token types
        self._segments = np.zeros((max_rows, 2), np.int32)
        # A replay gives only one tensor. These last as long as that one does.
        results: list[Tensor] = []
        self._results = results

        def forward(tokens: Tensor, positions: Tensor, types: Tensor, segments: Tensor) -> Tensor:
            begun = encoder.begin(tokens, positions, types, segments, group)
            results[:] = [encoder.finish(*begun, group)] if finishes else begun
            return results[0]

        self._replay = encoder.ops.record(
            forward, *torch.from_numpy(self._inputs), torch.from_numpy(self._segments)
        )

    def run(self, texts: Texts) -> list[Tensor]:
        """Each result starts with a row for each token, and lasts until the next pass."""
        rows, inputs = len(texts.tokens), self._inputs
        inputs[0, :rows], inputs[1, :rows] = texts.tokens, self._positions(texts)
        if self._spec.token_types > 1:
            inputs[2, :rows] = texts.positions >= texts.by_row(texts.second_segments)
        self._segments[:rows, 0] = texts.by_row(texts.starts)
        self._segments[:rows, 1] = texts.by_row(texts.starts + texts.lengths)
        self._replay(rows)
        return self._results

    def _positions(self, texts: Texts) -> Ints:
        if (padding_id := self._spec.padding_id) is None:
            return texts.positions
        counted = texts.tokens != padding_id
        counts = counted.cumsum(dtype=np.int32)
        before_text = texts.by_row((counts - counted)[texts.starts])
        positions: Ints = (counts - before_text) * counted + padding_id
        return positions


class DecoderPass:
    """Its cache serves one pass, or the passes over one long text, and is then overwritten."""

    def __init__(
        self, model: Model, group: TensorParallelGroup, max_rows: int, max_length: int
    ) -> None:
        decoder, layout, ops = model.decoder, model.layout, model.decoder.ops
        self._max_rows, self._device = max_rows, ops.device
        # Each text of a pass rounds up to a block.
        blocks = -(-max_rows // BLOCK_SIZE) + min(max_rows, MAX_TEXTS_PER_PASS)
        blocks = max(blocks, longest := -(-max_length // BLOCK_SIZE))
        self._first_blocks = blocks * np.arange(len(layout.windows), dtype=np.int32)[:, None]
        _check_memory(ops.device, blocks * len(layout.windows) * layout.kv_block_bytes, max_length)
        caches = layout.allocate(ops, blocks * len(layout.windows), 1, max_length).by_layer
        shape = MAX_TEXTS_PER_PASS, len(layout.windows), longest
        self._block_tables = tables = torch.zeros(shape, dtype=torch.int32, device=ops.device)
        self._inputs = np.zeros((5, max_rows), np.int32)
        self._tile_tokens = _tile_tokens(model)
        tiles: list[Tensor] = []  # has the current pass's, on `cuda`
        self._tiles = tiles

        def forward(tokens: Tensor, positions: Tensor, slots: Tensor, *states: Tensor) -> Tensor:
            batch = Batch(positions, slots, tables, tiles[0] if tiles else None, None, *states)
            return decoder.hidden(tokens, batch, caches, group)

        self._replay = ops.record(forward, *torch.from_numpy(self._inputs))

    def run(self, texts: Texts) -> list[Tensor]:
        """Gives the hidden states, as EncoderPass does. A long text runs in chunks."""
        self._assign_blocks(texts)
        slots = texts.by_row(np.arange(len(texts.lengths), dtype=np.int32))
        state_in = np.where(texts.positions, CONTINUE_STATE, ZERO_STATE)
        inputs = np.stack([texts.tokens, texts.positions, slots, state_in, slots * 0 + NO_BLOCK])
        edges = np.arange(self._max_rows, len(slots), self._max_rows)
        if not len(edges):
            return [self._run_chunk(inputs)]
        inputs[3, edges] = inputs[4, edges - 1] = 0  # the block that carries a recurrent state over
        return [torch.cat([self._run_chunk(part).clone() for part in np.split(inputs, edges, 1)])]

    def _assign_blocks(self, texts: Texts) -> None:
        counts = -(-texts.lengths // BLOCK_SIZE)
        indices = np.minimum(np.arange(counts.max()), counts[:, None] - 1)
        blocks = (counts.cumsum() - counts)[:, None] + indices
        tables = torch.from_numpy((blocks[:, None] + self._first_blocks).astype(np.int32))
        self._block_tables[: len(counts), :, : blocks.shape[1]] = tables.to(self._device)

    def _run_chunk(self, inputs: Ints) -> Tensor:
        rows = inputs.shape[1]
        self._inputs[:, :rows] = inputs
        if self._tile_tokens:
            is_first = inputs[1] % self._tile_tokens == 0
            is_first[0] = True
            firsts = np.flatnonzero(is_first)
            tiles = np.column_stack([firsts, np.diff(firsts, append=rows)]).astype(np.int32)
            self._tiles[:] = [torch.from_numpy(tiles).to(self._device)]
        return self._replay(rows)


def _tile_tokens(model: Model) -> int:
    """The most rows in an entry of `Batch.tiles`, or 0 if the back end has no use for those."""
    if not model.decoder.ops.name.startswith("cuda"):
        return 0
    from shardline_shard.ops.cuda.kernels.attention import tile_tokens  # imports Triton

    return min(map(tile_tokens, model.layout.heads))


def _check_memory(device: torch.device, needed: int, max_length: int) -> None:
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else machine.free_memory()
    if needed > free:
        raise LoadError(
            f"a text of {max_length:,} tokens needs {needed / 1e6:,.0f} MB for its keys and "
            f"values, and {free / 1e6:,.0f} MB is free; lower --max-input-tokens"
        )
