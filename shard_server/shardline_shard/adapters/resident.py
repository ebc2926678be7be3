"""The adapters on the device, and which of them each seat uses. The router decides both."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.gating import Gating
from shardline_shard.adapters.prepared import Prepared
from shardline_shard.model.loaded import Model
from shardline_shard.ops.adapters import FIELDS, MOST_EXPERTS, TERMS, UNIT, Adapters
from shardline_shard.ops.transfer import upload


class Resident:
    def __init__(self, model: Model, sizes: pb.Allocate, store: Mapping[str, Prepared]) -> None:
        ops, modules, seats = model.decoder.ops, len(model.decoder.sites.pieces), sizes.seats + 1
        self._store, self._device = store, ops.device
        self._slots: dict[int, Prepared] = {}
        self._users: set[int] = set()  # seats

        def ints(*shape: int) -> Tensor:
            return torch.full(shape, -1, dtype=torch.int32, device=ops.device)

        pool = torch.empty(sizes.adapter_values, dtype=ops.adapter_dtype, device=ops.device)
        rows = max(sizes.max_step_tokens, 256)
        scalings = torch.empty(rows, modules, MOST_EXPERTS, device=ops.device)
        table, weights = ints(sizes.adapter_slots, modules, len(FIELDS)), ints(seats, TERMS).float()
        # For the real pass, and for X-LoRA's scaling pass.
        self.passes = [
            Adapters(pool, table, ints(seats, TERMS, 3), weights, scalings) for _ in "12"
        ]
        self.gating = Gating(ops, scalings)

    def any_in(self, seats: list[int]) -> bool:
        return not self._users.isdisjoint(seats)

    def apply(self, step: pb.Step) -> None:
        real, scaling = self.passes
        for placement in step.placements:
            self._slots[placement.slot] = adapter = self._store[placement.adapter]
            real.pool[placement.offset :][: len(adapter.values)].copy_(adapter.values)
            table = adapter.table.clone()
            table[:, :4] += (table[:, :4] >= 0) * (placement.offset // UNIT)
            real.table[placement.slot] = upload(table, self._device)
            self.gating.place(placement.slot, adapter.gate)
        for admission in step.admissions:
            seat, terms = admission.seat, admission.terms
            gated = next((term for term in terms if self._slots[term.slot].gate), None)
            self.gating.admit(admission, gated and gated.slot)
            if not terms and seat not in self._users:
                continue
            (self._users.add if terms else self._users.remove)(seat)
            # With scalings of 0, an X-LoRA changes nothing in its scaling pass.
            idle = gated and not self.gating.acts_in_scaling_pass(gated.slot)
            for own, skipped in ((real, None), (scaling, gated if idle else None)):
                rows = [
                    (-1 if t == skipped else t.slot, t.first_layer, t.last_layer) for t in terms
                ]
                own.terms[seat] = self._padded(rows, (-1, 0, 0), torch.int32)
            real.weights[seat] = self._padded([term.weight for term in terms], 0, torch.float32)

    def _padded(self, values: Sequence[object], fill: object, dtype: torch.dtype) -> Tensor:
        padded = torch.tensor([*values, *[fill] * (TERMS - len(values))], dtype=dtype)
        return upload(padded, self._device)
