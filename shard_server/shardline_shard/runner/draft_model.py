"""Loads the model of --draft-model, if its token ids mean what the main model's do."""

import json
from dataclasses import replace
from pathlib import Path

from shardline_proto.checkpoint_files import is_present, why_unreadable
from shardline_shard.common.errors import LoadError
from shardline_shard.models.loaded import Model
from shardline_shard.models.loader import has_fp8_weights, open_checkpoint
from shardline_shard.ops import DEFAULT_SETTINGS
from shardline_shard.ops.interface import CudaSettings
from shardline_shard.runner.load import load
from shardline_shard.weights.gguf.files import read_metadata


def check_draft(draft: Path, model: Path) -> None:
    """Compares tokens, not files: a GGUF may draft for a folder, and either may be padded."""
    theirs, ours = _tokens(draft), _tokens(model)
    for id in sorted(theirs.keys() & ours.keys()):
        if theirs[id] != ours[id]:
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
) -> Model:
    """The draft model is never split. `quantize` applies only if its weights are floats, and
    --fp8-activations only if they are FP8."""
    try:
        checkpoint = open_checkpoint(path)[2]
        if quantize not in ("int4", "int8") or checkpoint.quantization:
            quantize = None
        if not has_fp8_weights(checkpoint):
            cuda_settings = replace(cuda_settings, fp8_activations=False)
        return load(
            path, dtype, quantize, kernels, threads=threads, device_index=device_index,
            cuda_settings=cuda_settings,
        )  # fmt: skip
    except LoadError as error:
        raise LoadError(f"--draft-model: {error}") from None


def _tokens(path: Path) -> dict[int, str]:
    if is_present(file := path / "tokenizer.json") and (reason := why_unreadable(file)):
        raise LoadError(reason)
    try:
        if path.is_file():
            return dict(enumerate(read_metadata(path).values["tokenizer.ggml.tokens"]))
        tokenizer = json.loads(file.read_bytes())
        vocab = tokenizer["model"]["vocab"]
        if isinstance(vocab, dict):
            tokens = {id: text for text, id in vocab.items()}
        else:  # a Unigram tokenizer lists (text, score) pairs
            tokens = {id: text for id, (text, _) in enumerate(vocab)}
        return tokens | {
            added["id"]: added["content"] for added in tokenizer.get("added_tokens", ())
        }
    except (LoadError, OSError, ValueError, LookupError, TypeError):
        raise LoadError(
            f"--draft-model needs the tokenizers of both models, and {path} has none that can be "
            "read; give a folder with a tokenizer.json, or a GGUF file"
        ) from None
