"""Applies adapters in plain torch. ops/adapters.py has the formula and the tables' layout."""

import torch
from torch import Tensor

from shardline_shard.ops.adapters import PANEL, UNIT, AdapterTables, LoraTarget


def apply_adapters(
    y: Tensor, x: Tensor | None, target: LoraTarget, slots: Tensor, adapters: AdapterTables
) -> None:
    def from_pool(offset: int, *shape: int) -> Tensor:
        return adapters.pool[offset * UNIT :][: torch.Size(shape).numel()].view(shape).float()

    def matrix_from_pool(offset: int, panels: int, height: int, panel_width: int) -> Tensor:
        return from_pool(offset, panels, height, panel_width).transpose(0, 1).flatten(1)

    for slot in slots.unique().tolist():
        rows, before = torch.where(slots == slot)[0], y[slots == slot].float()
        adapter_set = zip(
            adapters.slot_adapters[slot].tolist(), adapters.weights[slot].tolist(), strict=True
        )
        after = before.clone()
        for (adapter_index, first_layer, last_layer), weight in adapter_set:
            if adapter_index < 0 or not first_layer <= target.layer <= last_layer:
                continue
            slices = zip(target.edges, target.widths, strict=False)
            for module, (start, width) in enumerate(slices, target.first_module):
                entry = adapters.table[adapter_index, module]
                down, up, gain, shift, rank, expert_rank = entry.tolist()
                y_slice = after[:, start : start + width]
                if gain >= 0:
                    y_slice += weight * from_pool(gain, width) * before[:, start : start + width]
                if shift >= 0:
                    y_slice += weight * from_pool(shift, width)
                if not rank or x is None:
                    continue
                lora_a = matrix_from_pool(down, rank // UNIT, target.inputs, UNIT)
                lora_b = matrix_from_pool(up, -(-width // PANEL), rank, PANEL)
                if x.is_floating_point():
                    shrunk = x[rows].float() @ lora_a
                else:  # the embedding: x holds token ids, which may belong to another shard
                    ids = x[rows] - target.first_id
                    inside = ids.clamp(0, target.inputs - 1)
                    shrunk = lora_a[inside] * (inside == ids)[:, None]
                if expert_rank:  # an X-LoRA scales each expert for each row
                    scalings = adapters.scalings[rows, module].repeat_interleave(expert_rank, 1)
                    shrunk *= torch.nn.functional.pad(scalings, (0, rank - scalings.shape[1]))
                y_slice += weight * shrunk @ lora_b[:, :width]
        y[rows] = after.to(y.dtype)
