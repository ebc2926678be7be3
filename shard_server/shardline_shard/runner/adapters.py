"""The adapters on the device, and which of them each slot uses. The router decides both."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.prepared import Prepared
from shardline_shard.models.loaded import Model
from shardline_shard.ops.adapters import (
    FIELDS,
    MAX_ADAPTERS_PER_SEQUENCE,
    MAX_XLORA_EXPERTS,
    UNIT,
    AdapterTables,
)
from shardline_shard.ops.transfer import upload
from shardline_shard.runner.xlora import Gating


class Resident:
    def __init__(self, model: Model, sizes: pb.Allocate, store: Mapping[str, Prepared]) -> None:
        ops, modules, slots = model.decoder.ops, len(model.decoder.sites.pieces), sizes.slots + 1
        self._store, self._device = store, ops.device
        self._loaded: dict[int, Prepared] = {}
        self._users: set[int] = set()  # slots

        def ints(*shape: int) -> Tensor:
            return torch.full(shape, -1, dtype=torch.int32, device=ops.device)

        pool = torch.empty(sizes.adapter_values, dtype=ops.adapter_dtype, device=ops.device)
        rows = max(sizes.max_step_tokens, 256)
        scalings = torch.empty(rows, modules, MAX_XLORA_EXPERTS, device=ops.device)
        table, weights = (
            ints(sizes.max_adapters, modules, len(FIELDS)),
            ints(slots, MAX_ADAPTERS_PER_SEQUENCE).float(),
        )
        # For the real pass, and for X-LoRA's scaling pass.
        self.passes = [
            AdapterTables(pool, table, ints(slots, MAX_ADAPTERS_PER_SEQUENCE, 3), weights, scalings)
            for _ in "12"
        ]
        self.gating = Gating(ops, scalings)

    def any_in(self, slots: list[int]) -> bool:
        return not self._users.isdisjoint(slots)

    def apply(self, step: pb.Step) -> None:
        real, scaling = self.passes
        for placement in step.placements:
            self._loaded[placement.adapter_index] = adapter = self._store[placement.adapter]
            real.pool[placement.offset :][: len(adapter.values)].copy_(adapter.values)
            table = adapter.table.clone()
            table[:, :4] += (table[:, :4] >= 0) * (placement.offset // UNIT)
            real.table[placement.adapter_index] = upload(table, self._device)
            self.gating.place(placement.adapter_index, adapter.gate)
        for new_sequence in step.new_sequences:
            slot, terms = new_sequence.slot, new_sequence.adapters
            gated = next((term for term in terms if self._loaded[term.adapter_index].gate), None)
            self.gating.admit(new_sequence, gated and gated.adapter_index)
            if not terms and slot not in self._users:
                continue
            (self._users.add if terms else self._users.remove)(slot)
            # With scalings of 0, an X-LoRA changes nothing in its scaling pass.
            idle = gated and not self.gating.acts_in_scaling_pass(gated.adapter_index)
            for own, skipped in ((real, None), (scaling, gated if idle else None)):
                rows = [
                    (-1 if t == skipped else t.adapter_index, t.first_layer, t.last_layer)
                    for t in terms
                ]
                own.terms[slot] = self._padded(rows, (-1, 0, 0), torch.int32)
            real.weights[slot] = self._padded([term.weight for term in terms], 0, torch.float32)

    def _padded(self, values: Sequence[object], fill: object, dtype: torch.dtype) -> Tensor:
        padded = torch.tensor(
            [*values, *[fill] * (MAX_ADAPTERS_PER_SEQUENCE - len(values))], dtype=dtype
        )
        return upload(padded, self._device)
