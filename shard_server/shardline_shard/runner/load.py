"""Loads a model for serving: on `cuda`, its kernels are also checked on its own shapes."""

from pathlib import Path
from typing import Any

from shardline_shard.common.errors import LoadError
from shardline_shard.models import loader
from shardline_shard.models.loaded import Model


def load(
    path: Path,
    dtype: str = "auto",
    quantize: str | None = None,
    kernels: str = "auto",
    **options: Any,
) -> Model:
    """Takes the options of `loader.load`."""
    model = loader.load(path, dtype, quantize, kernels, **options)
    if model.decoder.ops.name.startswith("cuda"):
        from shardline_shard.runner.self_check import self_check  # imports Triton

        self_check(model, strict=kernels == "cuda")
        # A step without graphs runs the same kernels.
        if model.deterministic and (failed := model.decoder.ops.fallbacks - {"graphs"}):
            raise LoadError(
                "--deterministic cannot hold with plain torch in place of the kernels that failed "
                f"their self-check ({', '.join(sorted(failed))}); leave the flag out"
            )
    return model
