"""llama.cpp's control vectors: a direction that is added to the residual after some layers."""

import re
from pathlib import Path

from shardline_shard.adapters.base_model import BaseModel, ModuleDelta
from shardline_shard.common.errors import LoadError
from shardline_shard.weights.gguf.files import open_gguf


def read_control_vector(path: Path, base: BaseModel) -> dict[int, ModuleDelta]:
    metadata, files = open_gguf(path)
    if (kind := metadata.get("general.architecture", "")) != "controlvector":
        raise metadata.error(f"its architecture is {kind!r}; only a control vector may be GGUF")
    deltas, num_blocks = {}, len(base.spec.blocks)
    for name in files.entries:
        match = re.fullmatch(r"direction\.(\d{1,6})", name)
        if not match or not 1 <= int(match[1]) < num_blocks:
            raise LoadError(
                f"{path}: {name} is not one of direction.1 to direction.{num_blocks - 1}"
            )
        direction = files.read(name, (base.spec.hidden_size,))
        deltas[base.block_output_number(int(match[1]))] = ModuleDelta(shift=direction.float())
    if not deltas:
        raise LoadError(f"{path} has no directions")
    return deltas
