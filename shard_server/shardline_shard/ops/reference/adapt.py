import torch
from torch import Tensor

from shardline_shard.ops.adapters import PANEL, UNIT, AdapterTables, LoraTarget


def adapt(
    y: Tensor, x: Tensor | None, site: LoraTarget, slots: Tensor, adapters: AdapterTables
) -> None:
    def stored(place: int, *shape: int) -> Tensor:
        return adapters.pool[place * UNIT :][: torch.Size(shape).numel()].view(shape).float()

    for slot in slots.unique().tolist():
        rows, before = torch.where(slots == slot)[0], y[slots == slot].float()
        terms = zip(adapters.terms[slot].tolist(), adapters.weights[slot].tolist(), strict=True)
        after = before.clone()
        for (adapter_index, first, last), weight in terms:
            if adapter_index < 0 or not first <= site.layer <= last:
                continue
            for piece, (start, width) in enumerate(zip(site.edges, site.widths, strict=False)):
                down, up, gain, shift, rank, each = adapters.table[
                    adapter_index, site.first + piece
                ].tolist()
                own = after[:, start : start + width]
                if gain >= 0:
                    own += weight * stored(gain, width) * before[:, start : start + width]
                if shift >= 0:
                    own += weight * stored(shift, width)
                if not rank or x is None:
                    continue
                a = stored(down, rank // UNIT, site.inputs, UNIT).transpose(0, 1).flatten(1)
                b = stored(up, -(-width // PANEL), rank, PANEL).transpose(0, 1).flatten(1)
                if x.is_floating_point():
                    thin = x[rows].float() @ a
                else:
                    ids = x[rows] - site.first_id
                    inside = ids.clamp(0, site.inputs - 1)
                    thin = a[inside] * (inside == ids)[:, None]
                if each:
                    scalings = adapters.scalings[rows, site.first + piece].repeat_interleave(
                        each, 1
                    )
                    thin *= torch.nn.functional.pad(scalings, (0, rank - scalings.shape[1]))
                own += weight * thin @ b[:, :width]
        y[rows] = after.to(y.dtype)
