"""From a model id to a folder."""

import json
from pathlib import Path

from shardline._errors import CommandError

_SETTINGS = [
    "config.json", "generation_config.json", "quantize_config.json", "quant_config.json",
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja", "chat_template.json", "model.safetensors.index.json",
]  # fmt: skip


def resolve(model_id: str, revision: str | None, weights: bool) -> Path:
    """Downloads only what is read: never code or pickles, and weights only if asked for."""
    local = Path(model_id).expanduser()
    if local.is_dir():
        return local.resolve()
    if local.exists():
        raise CommandError(
            f"--model-id {model_id} is a file; give the folder that holds config.json"
        )
    if model_id.startswith(("/", ".", "~")) or model_id.count("/") > 1:
        raise CommandError(f"--model-id {model_id}: there is no such folder")

    folder = _download(model_id, revision, _SETTINGS, quiet=True)
    if not weights:
        return folder
    for patterns in (_indexed(folder) or ["model.safetensors"], ["*.safetensors"]):
        cached = all((folder / name).is_file() for name in patterns)
        if cached or any(_download(model_id, folder.name, patterns).glob("*.safetensors")):
            return folder
    raise CommandError(
        f"{model_id} has no .safetensors weights, and pickled ones are never loaded as "
        "they can run "
        "code. If you trust them, convert them with transformers and serve the folder: "
        f"AutoModelForCausalLM.from_pretrained({model_id!r}).save_pretrained(FOLDER)"
    )


def _indexed(folder: Path) -> list[str]:
    try:
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        return sorted(
            {name for name in index["weight_map"].values() if name.endswith(".safetensors")}
        )
    except (OSError, ValueError, LookupError, AttributeError, TypeError):
        return []  # the shard says what is wrong with it


def _download(
    model_id: str, revision: str | None, patterns: list[str], quiet: bool = False
) -> Path:
    from huggingface_hub import errors, snapshot_download, utils

    (utils.disable_progress_bars if quiet else utils.enable_progress_bars)()
    try:
        return Path(
            snapshot_download(
                model_id, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
        )
    except errors.GatedRepoError:
        reason = "it is gated; accept its terms on the Hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r}; check --revision"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = (
            "it is neither a folder nor on the Hub; check the name, or set HF_TOKEN if "
            "it is private"
        )
    except Exception as error:  # the network library's own errors come through as well
        reason = f"it is not cached and could not be downloaded ({' '.join(str(error).split())})"
    raise CommandError(f"--model-id {model_id}: {reason}")
