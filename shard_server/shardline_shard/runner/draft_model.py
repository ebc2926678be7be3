"""Loads the model of --draft-model, if its token ids mean what the main model's do."""

from dataclasses import replace
from pathlib import Path

from shardline_shard.common.errors import LoadError
from shardline_shard.models.loaded import Model
from shardline_shard.models.loader import open_checkpoint
from shardline_shard.models.loading import has_fp8_weights
from shardline_shard.ops import DEFAULT_SETTINGS
from shardline_shard.ops.interface import CudaSettings
from shardline_shard.runner.load import load
from shardline_shard.weights.cache import CacheSettings
from shardline_shard.weights.vocabulary import read_vocabulary


def check_draft(draft: Path, model: Path) -> None:
    """Compares tokens, not files: a GGUF may draft for a folder, and either may be padded."""
    theirs, ours = _tokens(draft), _tokens(model)
    for id in sorted(theirs.keys() & ours.keys()):
        # GGUF spells the ▁ of an added token as a space.
        if theirs[id].replace("▁", " ") != ours[id].replace("▁", " "):
            raise LoadError(
                f"--draft-model has another tokenizer than the model: its token {id} is "
                f"{theirs[id]!r}, not {ours[id]!r}; choose a smaller model of the same family"
            )


def load_draft(
    path: Path,
    dtype: str,
    quantize: str | None,
    kernels: str,
    threads: int,
    device_index: int,
    cuda_settings: CudaSettings = DEFAULT_SETTINGS,
    weight_cache: CacheSettings | None = None,
) -> Model:
    """The draft model is never split, and reads an image's placeholders as text. `quantize` applies
    only if its weights are floats, and --fp8-activations only if they are FP8."""
    try:
        checkpoint = open_checkpoint(path)[2]
        if quantize not in ("int4", "int8") or checkpoint.quantization:
            quantize = None
        if not has_fp8_weights(checkpoint):
            cuda_settings = replace(cuda_settings, fp8_activations=False)
        return load(
            path, dtype, quantize, kernels, threads=threads, device_index=device_index,
            cuda_settings=cuda_settings, weight_cache=weight_cache, text_only=True,
        )  # fmt: skip
    except LoadError as error:
        raise LoadError(f"--draft-model: {error}") from None


def _tokens(path: Path) -> dict[int, str]:
    try:
        return read_vocabulary(path)
    except LoadError as error:
        raise LoadError(
            f"--draft-model needs the tokenizers of both models, and {error}; "
            "give a folder with a tokenizer, or a GGUF file"
        ) from None
