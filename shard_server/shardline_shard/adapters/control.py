"""llama.cpp's control vectors: a direction that is added to the residual after some layers."""

import re
from pathlib import Path

from shardline_shard.adapters.base import Base, Change
from shardline_shard.common.errors import LoadError
from shardline_shard.weights.gguf.files import open_gguf


def read_control_vector(path: Path, base: Base) -> dict[int, Change]:
    metadata, files = open_gguf(path)
    if (kind := metadata.get("general.architecture", "")) != "controlvector":
        raise metadata.error(f"its architecture is {kind!r}; only a control vector may be GGUF")
    changes, layers = {}, base.sites.layers
    for name in files.entries:
        match = re.fullmatch(r"direction\.(\d{1,6})", name)
        if not match or not 1 <= int(match[1]) < len(layers):
            raise LoadError(
                f"{path}: {name} is not one of direction.1 to direction.{len(layers) - 1}"
            )
        direction = files.read(name, (base.spec.hidden_size,))
        changes[layers[int(match[1])].end.first] = Change(shift=direction.float())
    if not changes:
        raise LoadError(f"{path} has no directions")
    return changes
