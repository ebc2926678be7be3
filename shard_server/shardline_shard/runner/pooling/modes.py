"""sentence-transformers' pooling modes, from the rows' hidden states to each text's vector."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from shardline_shard.runner.pooling.texts import Ints, Texts

SINGLE_ROW_MODES = ("cls", "lasttoken")


def picked_rows(texts: Texts, mode: str, padding_id: int | None = None) -> Ints:
    """For one of SINGLE_ROW_MODES. The last token is the last that is not `padding_id`."""
    if mode == "cls":
        return texts.starts + texts.skipped
    if padding_id is None:
        return texts.starts + texts.lengths - 1
    positions = np.where(texts.tokens == padding_id, 0, texts.positions)
    rows: Ints = texts.starts + np.maximum.reduceat(positions, texts.starts)
    return rows


def pool(hidden: Tensor, texts: Texts, mode: str, padding_id: int | None = None) -> Tensor:
    """float32 [texts, width]. A bag's rows are summed in order, on a GPU too, so a text's vector
    has the same bits whatever its neighbours are."""

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(hidden.device)

    if mode in SINGLE_ROW_MODES:
        return hidden.index_select(0, on_device(picked_rows(texts, mode, padding_id))).float()
    rows = np.flatnonzero(texts.positions >= texts.by_row(texts.skipped))
    counts = texts.lengths - texts.skipped
    offsets = counts.cumsum() - counts
    bags = on_device(rows), hidden.float(), on_device(offsets)
    if mode == "max":
        return embedding_bag(*bags, mode="max")
    if mode == "weightedmean":
        weights = texts.positions[rows] + 1.0
        weights /= np.add.reduceat(weights, offsets).repeat(counts)
    else:
        weights = 1 / (counts if mode == "mean" else np.sqrt(counts)).repeat(counts)
    weights_on_device = on_device(weights.astype(np.float32))
    return embedding_bag(*bags, mode="sum", per_sample_weights=weights_on_device)
