"""What an adapter's reader needs to know about the base model, and what it produces."""

import re
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_shard.layers.projection import WeightSlice
from shardline_shard.models.loaded import Model
from shardline_shard.weights.checkpoint import Slice


@dataclass(frozen=True)
class ModuleDelta:
    """How an adapter changes this shard's part of one module. ops/adapters.py has the formula."""

    down: Tensor | None = None  # LoRA's A: [rank, inputs]
    up: Tensor | None = None  # LoRA's B: [outputs, rank]
    gain: Tensor | None = None
    shift: Tensor | None = None
    expert_rank: int = 0  # for an X-LoRA, how much of the rank each expert has


class BaseModel:
    """Modules go by their numbers in the model's LoraTargets."""

    def __init__(self, model: Model) -> None:
        self.model, self.spec, self.targets = model, model.decoder.spec, model.decoder.lora_targets
        self.embedding_number = self.targets[self.spec.vocab.embedding].first_module
        self.head_number = self.targets[self.spec.vocab.head].first_module
        # For each name that an adapter may use, the modules in it: a fused matrix has several.
        # The adapter may have been trained on another layout than the checkpoint's.
        self.modules: dict[str, dict[int, WeightSlice]] = defaultdict(dict)
        for layout in self.spec.layouts():
            for number, part in enumerate(layout.lora_targets(model.partition).slices):
                if part.columns:  # a block's output has no weight to adapt
                    self.modules[part.module].setdefault(number, part)

    def name_of(self, module: str) -> str:
        """Without the prefixes that PEFT and transformers add."""
        wrappers = ("base_model.", "lora_model.", "model.", *self.spec.prefixes)
        return re.sub(f"^({'|'.join(map(re.escape, wrappers))})+", "", module)

    def block_output_number(self, index: int) -> int:
        return self.targets[self.spec.scope(index, self.model.partition).prefix].first_module

    def rows(self, number: int, rows: Tensor) -> Tensor:
        """These rows of a module's weight, with every shard's columns, as float32."""
        part, checkpoint, vocab = (
            self.targets.slices[number],
            self.model.checkpoint,
            self.spec.vocab,
        )
        module, shape = part.module, part.shape
        if number in (self.embedding_number, self.head_number):
            shape = vocab.size, self.spec.hidden_size
            module = next(filter(checkpoint.has, (module, vocab.embedding, vocab.head)))
        span = range(int(rows.min()), int(rows.max()) + 1)
        weight = checkpoint.matrix(Slice(module, shape, span, range(shape[1]), part.transposed))
        weight = weight[rows - span.start]
        return weight.float() if isinstance(weight, Tensor) else weight.dequantize()

    def bias(self, number: int) -> Tensor:
        """The bias that this shard adds to a module's outputs."""
        part, checkpoint = self.targets.slices[number], self.model.checkpoint
        left_to_rank_0 = len(part.columns) < part.shape[1] and self.model.partition.rank > 0
        if left_to_rank_0 or not checkpoint.has(f"{part.module}.bias"):
            return torch.zeros(len(part.rows))
        return checkpoint.floats(f"{part.module}.bias", part.shape[0])[part.rows].float()
