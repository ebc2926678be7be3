"""What an adapter's reader needs to know of the model under it."""

import re
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_shard.models.loaded import Model
from shardline_shard.models.projections import WeightSlice
from shardline_shard.models.sites import Sites
from shardline_shard.weights.checkpoint import Slice


@dataclass(frozen=True)
class Change:
    """One module's, for this shard's part of it. ops/adapters.py has the formula."""

    down: Tensor | None = None  # [rank, inputs]
    up: Tensor | None = None  # [outputs, rank]
    gain: Tensor | None = None
    shift: Tensor | None = None
    each: int = 0


class Base:
    def __init__(self, model: Model) -> None:
        self.model, self.spec, self.sites = model, model.decoder.spec, model.decoder.sites
        # A name, and the modules that it holds. The adapter may use another layout than the base.
        self.modules: dict[str, dict[int, WeightSlice]] = defaultdict(dict)
        for names in (self.spec.names, *self.spec.other_names):
            for number, piece in enumerate(Sites(self.spec, names, model.share).pieces):
                if piece.module:
                    self.modules[piece.module].setdefault(number, piece)

    def name_of(self, module: str) -> str:
        """Without whatever PEFT and transformers put in front."""
        wrappers = ("base_model.", "lora_model.", "model.", *self.spec.names.prefixes)
        return re.sub(f"^({'|'.join(map(re.escape, wrappers))})+", "", module)

    def rows(self, number: int, rows: Tensor) -> Tensor:
        """Whole rows of a module's weight, as float32."""
        piece, checkpoint = self.sites.pieces[number], self.model.checkpoint
        module, shape = piece.module, piece.shape
        if number in (self.sites.embedding.first, self.sites.head.first):
            shape, names = (self.spec.vocab_size, self.spec.hidden_size), self.spec.names
            module = next(
                name for name in (module, names.embedding, names.head) if checkpoint.has(name)
            )
        span = range(int(rows.min()), int(rows.max()) + 1)
        weight = checkpoint.matrix(Slice(module, shape, span, range(shape[1]), piece.transposed))
        weight = weight[rows - span.start]
        return weight.float() if isinstance(weight, Tensor) else weight.dequantize()

    def bias(self, number: int) -> Tensor:
        """What this shard adds to a module's outputs."""
        piece, checkpoint = self.sites.pieces[number], self.model.checkpoint
        summed = len(piece.columns) < piece.shape[1]
        if not checkpoint.has(f"{piece.module}.bias") or (summed and self.model.rank):
            return torch.zeros(len(piece.rows))
        return checkpoint.floats(f"{piece.module}.bias", piece.shape[0])[piece.rows].float()
