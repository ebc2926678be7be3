"""The adapters on the device, and which of them each slot uses. The router decides both."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.packed import PackedAdapter
from shardline_shard.models.loaded import Model
from shardline_shard.ops.adapters import (
    FIELDS,
    MAX_ADAPTERS_PER_SEQUENCE,
    MAX_XLORA_EXPERTS,
    UNIT,
    AdapterTables,
)
from shardline_shard.ops.transfer import upload
from shardline_shard.runner.xlora import XLoraScalings

_NUM_OFFSETS = 4  # the first fields of a table's entry are offsets into the pool


class DeviceAdapters:
    """Fills in the tables that the kernels read, as each step's placements and sequences say."""

    def __init__(
        self, model: Model, config: pb.Allocate, store: Mapping[str, PackedAdapter]
    ) -> None:
        ops, modules = model.decoder.ops, len(model.decoder.lora_targets.slices)
        self._store, self._device = store, ops.device
        self._placed: dict[int, PackedAdapter] = {}  # by adapter index
        self._slots_with_adapters: set[int] = set()

        def empty_table(*shape: int) -> Tensor:
            return torch.full(shape, -1, dtype=torch.int32, device=ops.device)

        per_slot = config.slots + 1, MAX_ADAPTERS_PER_SEQUENCE  # with the slot of the padding rows
        rows = config.max_step_tokens  # padding rows have no adapter, and read no scalings
        self.for_main_pass = main = AdapterTables(
            torch.empty(config.adapter_values, dtype=ops.adapter_dtype, device=ops.device),
            empty_table(config.max_adapters, modules, len(FIELDS)),
            empty_table(*per_slot, 3),
            empty_table(*per_slot).float(),
            torch.empty(rows, modules, MAX_XLORA_EXPERTS, device=ops.device),
        )
        self.for_scaling_pass = replace(main, slot_adapters=empty_table(*per_slot, 3))
        self.xlora = XLoraScalings(ops, main.scalings)

    def used_by_any(self, slots: list[int]) -> bool:
        return not self._slots_with_adapters.isdisjoint(slots)

    def apply(self, step: pb.Step) -> None:
        for placement in step.placements:
            self._place(placement)
        for sequence in step.new_sequences:
            self._admit(sequence)

    def _place(self, placement: pb.AdapterPlacement) -> None:
        self._placed[placement.adapter_index] = adapter = self._store[placement.adapter]
        tables = self.for_main_pass
        tables.pool[placement.offset :][: len(adapter.values)].copy_(adapter.values)
        entries = adapter.table.clone()
        offsets = entries[:, :_NUM_OFFSETS]
        offsets += (offsets >= 0) * (placement.offset // UNIT)
        tables.table[placement.adapter_index] = upload(entries, self._device)
        self.xlora.place(placement.adapter_index, adapter.classifier)

    def _admit(self, sequence: pb.NewSequence) -> None:
        slot, uses = sequence.slot, sequence.adapters
        xlora = next((use for use in uses if self._placed[use.adapter_index].classifier), None)
        self.xlora.admit(sequence, xlora.adapter_index if xlora else None)
        if uses:
            self._slots_with_adapters.add(slot)
        elif slot in self._slots_with_adapters:
            self._slots_with_adapters.remove(slot)
        else:
            return
        # An X-LoRA whose scalings are 0 in the scaling pass can be left out of it.
        idle = xlora if xlora and not self.xlora.acts_in_scaling_pass(xlora.adapter_index) else None
        for tables, left_out in ((self.for_main_pass, None), (self.for_scaling_pass, idle)):
            entries = [
                (-1 if use == left_out else use.adapter_index, use.first_layer, use.last_layer)
                for use in uses
            ]
            tables.slot_adapters[slot] = self._padded(entries, (-1, 0, 0), torch.int32)
        weights = [use.weight for use in uses]
        self.for_main_pass.weights[slot] = self._padded(weights, 0, torch.float32)

    def _padded(self, values: Sequence[object], fill: object, dtype: torch.dtype) -> Tensor:
        padding = [fill] * (MAX_ADAPTERS_PER_SEQUENCE - len(values))
        return upload(torch.tensor([*values, *padding], dtype=dtype), self._device)
