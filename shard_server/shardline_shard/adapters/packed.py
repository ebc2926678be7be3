"""An adapter, checked and laid out so that swapping it in is one copy."""

import mmap
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_proto import scratch
from shardline_shard.adapters.base_model import BaseModel, ModuleDelta
from shardline_shard.adapters.control import read_control_vector
from shardline_shard.adapters.lora import Lora
from shardline_shard.adapters.xlora import Classifier, read_xlora
from shardline_shard.common.errors import LoadError
from shardline_shard.ops.adapters import MAX_RANK, NO_CHANGE, PANEL, UNIT
from shardline_shard.weights.config import Config


@dataclass(frozen=True)
class PackedAdapter:
    kind: str
    values: Tensor
    table: Tensor  # int32 [modules, FIELDS], with offsets from the start of `values`
    num_values: int  # its size if it were not split, so at least len(values) on every shard
    classifier: Classifier | None  # only an X-LoRA has one


def read_adapter(folder: Path, base: BaseModel) -> PackedAdapter:
    vectors = [path for path in folder.iterdir() if path.suffix.lower() == ".gguf"]
    for name in ("xlora_config.json", "adapter_config.json"):
        if (folder / name).is_file():
            config = Config.read(folder / name)
            if name.startswith("xlora") or config.values.get("peft_type") == "XLORA":
                return pack("xlora", base, *read_xlora(folder, config, base))
            return pack("lora", base, Lora(folder, base).deltas())
    if len(vectors) != 1:
        raise LoadError(
            "it has no adapter_config.json or xlora_config.json, and is not one GGUF file"
        )
    return pack("control_vector", base, read_control_vector(vectors[0], base))


def pack(
    kind: str, base: BaseModel, deltas: dict[int, ModuleDelta], classifier: Classifier | None = None
) -> PackedAdapter:
    dtype, slices = base.model.decoder.ops.adapter_dtype, base.targets.slices
    table, size, num_values = [list(NO_CHANGE) for _ in slices], 0, 0
    # Mapped from a file, so that the system can page out the adapters that are not in use.
    with scratch.unnamed_file() as file:
        for number, delta in sorted(deltas.items()):
            rank = 0 if delta.down is None else len(delta.down) + -len(delta.down) % UNIT
            if rank > MAX_RANK:
                raise LoadError(
                    f"its rank on {slices[number].module} is past the limit, {MAX_RANK}"
                )
            outputs, inputs = slices[number].shape
            num_values += rank * inputs + (rank + 2) * (outputs + -outputs % PANEL)
            table[number][4:] = rank, delta.expert_rank
            for field, part in enumerate(kernel_layout(delta, rank)):
                if part is not None:
                    if not (stored := part.to(dtype)).isfinite().all():
                        raise LoadError(
                            f"its weights for {slices[number].module} do not fit {dtype}"
                        )
                    table[number][field], size = size // UNIT, size + part.numel()
                    file.write(stored.contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        values = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=dtype)
    return PackedAdapter(
        kind, values, torch.tensor(table, dtype=torch.int32), num_values, classifier
    )


def kernel_layout(delta: ModuleDelta, rank: int) -> list[Tensor | None]:
    """down, up, gain and shift, padded and ordered as ops/adapters.py describes."""
    down = up = None
    if delta.down is not None and delta.up is not None:
        # Scales the two to the same magnitude, so that neither underflows in 16 bits.
        balance = (delta.down.abs().max() / delta.up.abs().max()).sqrt().nan_to_num(1, 1)
        balance = balance.clamp(2**-8, 2**8)
        down = pad(delta.down / balance, (0, 0, 0, rank - len(delta.down)))
        up = pad(delta.up * balance, (0, rank - len(delta.down), 0, -len(delta.up) % PANEL))
        down, up = down.reshape(-1, UNIT, down.shape[1]).mT, up.reshape(-1, PANEL, rank).mT
    vectors = (delta.gain, delta.shift)
    return [down, up, *(None if x is None else pad(x, (0, -len(x) % PANEL)) for x in vectors)]
