"""Loads a model for serving: on `cuda`, its kernels are also checked on its own shapes."""

from pathlib import Path
from typing import Any

from shardline_proto.pooling_files import Pooling
from shardline_shard.common.errors import LoadError
from shardline_shard.models import loader
from shardline_shard.models.loaded import Model
from shardline_shard.models.pooling import loader as pooling_loader
from shardline_shard.models.pooling.loaded import PoolingModel, ops_of


def check_config(path: Path, task: str = "auto") -> None:
    """Raises every LoadError that a model of any task shows without its weights."""
    if pooling := pooling_loader.read_pooling(path, task):
        pooling_loader.check_config(path, pooling)
    else:
        loader.check_config(path)


def load(
    path: Path,
    dtype: str = "auto",
    quantize: str | None = None,
    kernels: str = "auto",
    **options: Any,
) -> Model:
    """Loads a model that generates. Takes the options of `loader.load`."""
    model = loader.load(path, dtype, quantize, kernels, **options)
    _check_kernels(model, strict=kernels == "cuda")
    return model


def load_pooling(path: Path, pooling: Pooling, **options: Any) -> PoolingModel:
    """Takes the options of `loader.load`."""
    model = pooling_loader.load(path, pooling, **options)
    _check_kernels(model, strict=options.get("kernels") == "cuda")
    return model


def _check_kernels(model: Model | PoolingModel, strict: bool) -> None:
    if not (ops := ops_of(model)).name.startswith("cuda"):
        return
    body = model.body if isinstance(model, PoolingModel) else model
    if isinstance(body, Model):
        from shardline_shard.runner.self_check import self_check  # imports Triton

        self_check(body, strict=strict)
    else:
        from shardline_shard.runner.pooling.self_check import check_encoder  # likewise

        check_encoder(body, strict=strict)
    # A step without graphs runs the same kernels.
    if model.deterministic and (failed := ops.fallbacks - {"graphs"}):
        raise LoadError(
            "--deterministic cannot hold with plain torch in place of the kernels that failed "
            f"their self-check ({', '.join(sorted(failed))}); leave the flag out"
        )
