"""An adapter, checked and laid out so that swapping it in is one copy."""

import mmap
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_proto import scratch
from shardline_shard.adapters.base import Base, Change
from shardline_shard.adapters.control import read_control_vector
from shardline_shard.adapters.lora import Lora
from shardline_shard.adapters.xlora import Gate, read_xlora
from shardline_shard.common.errors import LoadError
from shardline_shard.ops.adapters import MAX_RANK, NO_CHANGE, PANEL, UNIT
from shardline_shard.weights.config import Config


@dataclass(frozen=True)
class Prepared:
    kind: str
    values: Tensor
    table: Tensor  # int32 [modules, FIELDS], with places counted from the start of `values`
    room: int  # values that it would take unsplit, which is no less than on any shard
    gate: Gate | None


def prepare(folder: Path, base: Base) -> Prepared:
    vectors = [path for path in folder.iterdir() if path.suffix.lower() == ".gguf"]
    for name in ("xlora_config.json", "adapter_config.json"):
        if (folder / name).is_file():
            config = Config.read(folder / name)
            if name.startswith("xlora") or config.values.get("peft_type") == "XLORA":
                return pack("xlora", base, *read_xlora(folder, config, base))
            return pack("lora", base, Lora(folder, base).changes())
    if len(vectors) != 1:
        raise LoadError(
            "it has no adapter_config.json or xlora_config.json, and is not one GGUF file"
        )
    return pack("control_vector", base, read_control_vector(vectors[0], base))


def pack(kind: str, base: Base, changes: dict[int, Change], gate: Gate | None = None) -> Prepared:
    dtype, pieces = base.model.decoder.ops.adapter_dtype, base.sites.pieces
    table, size, room = [list(NO_CHANGE) for _ in pieces], 0, 0
    # In a file, so that the system can drop the adapters that are not in use from memory.
    with scratch.unnamed_file() as file:
        for number, change in sorted(changes.items()):
            rank = 0 if change.down is None else len(change.down) + -len(change.down) % UNIT
            if rank > MAX_RANK:
                raise LoadError(
                    f"its rank on {pieces[number].module} is past the limit, {MAX_RANK}"
                )
            outputs, inputs = pieces[number].shape
            room += rank * inputs + (rank + 2) * (outputs + -outputs % PANEL)
            table[number][4:] = rank, change.each
            for field, part in enumerate(laid_out(change, rank)):
                if part is not None:
                    if not (stored := part.to(dtype)).isfinite().all():
                        raise LoadError(
                            f"its weights for {pieces[number].module} do not fit {dtype}"
                        )
                    table[number][field], size = size // UNIT, size + part.numel()
                    file.write(stored.contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        values = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=dtype)
    return Prepared(kind, values, torch.tensor(table, dtype=torch.int32), room, gate)


def laid_out(change: Change, rank: int) -> list[Tensor | None]:
    """In the order of the table's fields."""
    down = up = None
    if change.down is not None and change.up is not None:
        # Equally large, so that neither is lost in 16 bits.
        balance = (change.down.abs().max() / change.up.abs().max()).sqrt().nan_to_num(1, 1)
        balance = balance.clamp(2**-8, 2**8)
        down = pad(change.down / balance, (0, 0, 0, rank - len(change.down)))
        up = pad(change.up * balance, (0, rank - len(change.down), 0, -len(change.up) % PANEL))
        down, up = down.reshape(-1, UNIT, down.shape[1]).mT, up.reshape(-1, PANEL, rank).mT
    vectors = (change.gain, change.shift)
    return [down, up, *(None if x is None else pad(x, (0, -len(x) % PANEL)) for x in vectors)]
