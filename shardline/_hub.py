"""Resolves a model id to a local folder or GGUF file, downloading it if necessary."""

import contextlib
import fnmatch
import json
import logging
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from shardline import _gguf_names
from shardline._errors import CommandError
from shardline_proto import checkpoint_files, gguf_header, hub_retries, pooling_files

if TYPE_CHECKING:
    from shardline._hub_repository import Repository

_INDEX = "model.safetensors.index.json"
_CONFIG_FILES = [
    "config.json", "generation_config.json", "quantize_config.json", "quant_config.json",
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja", "chat_template.json", _INDEX,
]  # fmt: skip
# A cache that lacks these still starts without the Hub, as earlier releases did not download them.
_OPTIONAL_CONFIG_FILES = [
    checkpoint_files.TOOL_TEMPLATE, "hf_quant_config.json", "preprocessor_config.json",
    "processor_config.json",
]  # fmt: skip
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")

log = logging.getLogger(__name__)


def resolve(
    model_id: str, revision: str | None, weights: bool, tokenizer: bool = True, task: str = "auto"
) -> Path:
    """Returns the model's folder or GGUF file, or raises CommandError.

    It never downloads code or pickles, and downloads weights only if `weights` is set. A model that
    is known not to work is refused before its weights are downloaded. `tokenizer` says whether the
    model must have one, and `task` is --task.
    """
    local = Path(model_id).expanduser()
    if checkpoint_files.is_present(local):
        try:
            return _local(model_id, local)
        except OSError as error:
            raise CommandError(f"--model-id {model_id}: {error.strerror}") from None
    repo, colon, wanted = model_id.partition(":")
    if repo.startswith(("/", ".", "~")) or repo.count("/") > 1:
        raise CommandError(f"--model-id {model_id}: there is no such folder or file")
    if colon and not re.fullmatch(r"[\w./-]+", wanted, re.ASCII):
        raise CommandError(f"--model-id {model_id}: after the colon goes a type, such as Q4_K_M")

    def fetch(repository: "Repository") -> Path:
        if wanted:
            return _fetch_gguf(repository, wanted, weights, tokenizer, task)
        return _fetch_folder(repository, weights, tokenizer, task)

    return _from_hub(repo, revision, fetch, [] if wanted else _CONFIG_FILES)


def resolve_draft(model_id: str | None) -> Path | None:
    try:
        return resolve(model_id, None, weights=True) if model_id else None
    except CommandError as error:
        reason = str(error).removeprefix("--model-id ")
        raise CommandError(f"--draft-model {reason}") from None


def _local(model_id: str, path: Path) -> Path:
    if not path.is_dir():
        if reason := checkpoint_files.why_unreadable(path):
            raise CommandError(f"--model-id {model_id}: {reason}")
        if not _is_gguf(path):
            raise CommandError(
                f"--model-id {model_id} is a file, and not a GGUF one; give a GGUF file, or the "
                "folder that holds config.json"
            )
        return path.absolute()  # keeps a symlink, as a split file's other parts are beside it
    names = {file.name for file in path.iterdir()}
    if "config.json" in names and checkpoint_files.loose_weight_files(names):
        return path.resolve()
    # Go by names first: unfinished downloads and importance matrices have GGUF's magic bytes too.
    ggufs = _gguf_names.in_listing(names) or _gguf_names.first_parts(
        name for name in names if gguf_header.is_gguf(path / name)
    )
    if not ggufs:
        return path.resolve()
    return path.absolute() / _only(model_id, _gguf_names.one_of_each(ggufs, names))


def _is_gguf(path: Path) -> bool:
    """The suffix is enough, so that the GGUF reader can say what is wrong with a damaged file."""
    return path.suffix.lower() == ".gguf" or gguf_header.is_gguf(path)


def _only(model_id: str, names: list[str]) -> str:
    if len(names) > 1:
        listed = ", ".join(names)
        raise CommandError(f"--model-id {model_id} could be any of {listed}; name one of them")
    return names[0]


def _from_hub(
    repo: str, revision: str | None, fetch: Callable[["Repository"], Path], config_files: list[str]
) -> Path:
    """If the Hub fails, this uses a complete copy in the cache, or retries if there is none."""
    from huggingface_hub import errors

    from shardline._hub_repository import Repository

    def attempt() -> Path:
        try:
            return fetch(Repository.from_hub(repo, revision))
        except (CommandError, errors.RevisionNotFoundError, errors.HFValidationError):
            raise
        except Exception as failure:  # the network library's own errors come through as well
            with contextlib.suppress(CommandError, errors.LocalEntryNotFoundError):
                path = fetch(Repository.from_cache(repo, revision, config_files))
                if not isinstance(failure, errors.OfflineModeIsEnabled):
                    log.warning("%s: %s; using the cache", repo, hub_retries.describe(failure))
                return path
            raise

    try:
        return hub_retries.with_retries(attempt, repo)
    except CommandError:
        raise
    except errors.GatedRepoError:
        reason = "it is gated; accept its terms on the Hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r}; check --revision"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = (
            "it is neither a folder nor on the Hub; check the name, or set HF_TOKEN if "
            "it is private"
        )
    except Exception as error:
        reason = f"it is not cached and could not be downloaded ({hub_retries.describe(error)})"
    raise CommandError(f"--model-id {repo}: {reason}")


def _fetch_folder(repository: "Repository", weights: bool, tokenizer: bool, task: str) -> Path:
    _check_listing(repository, weights)
    tokenizer_files = _tokenizer_files(repository.names)
    config_files = repository.names & {*_CONFIG_FILES, *_OPTIONAL_CONFIG_FILES, *tokenizer_files}
    module_files = _module_files(repository.names)
    module_weights = {name for name in module_files if name.endswith(".safetensors")}
    folder = repository.download(config_files | (module_files - module_weights), quiet=True)
    files = [*_weight_files(repository, folder), *module_weights] if weights else []
    has_tokenizer = bool(tokenizer_files)
    if not repository.has_cached(files):
        _check(folder, repository.id, tokenizer and has_tokenizer, task)
    # After the check above, as adding a tokenizer would not help an unsupported model.
    if tokenizer and not has_tokenizer:
        raise CommandError(checkpoint_files.missing_tokenizer(repository.id, repository.names))
    return repository.download(files)


def _tokenizer_files(names: frozenset[str]) -> list[str]:
    """Many repositories have their tokenizer in several formats, of which only one is read."""
    first = [name for name in checkpoint_files.TOKENIZER_FILES if name in names][:1]
    return [*first, "added_tokens.json"] if first in (["tokenizer.model"], ["vocab.txt"]) else first


def _module_files(names: frozenset[str]) -> set[str]:
    """sentence-transformers' files, but not the copies beside an ONNX or OpenVINO export."""
    return {
        name
        for pattern in pooling_files.FILE_PATTERNS
        for name in fnmatch.filter(names, pattern)
        if name.count("/") == pattern.count("/")
    }


def _check_listing(repository: "Repository", weights: bool) -> None:
    repo, names = repository.id, repository.names
    has_weights = bool(checkpoint_files.loose_weight_files(names))
    if "config.json" in names and (has_weights or not (weights or repository.online)):
        return
    if _gguf_names.in_listing(names):
        raise CommandError(f"{repo} holds GGUF files; {_gguf_names.advice(repo, names)}")
    if "config.json" not in names:
        if "adapter_config.json" in names:
            advice = "it is an adapter, so serve its base model with --lora-adapters"
        elif "params.json" in names:
            advice = "Mistral's and Meta's own layouts are not supported, only transformers'"
        else:
            advice = "choose a repository in transformers' layout, or one of GGUF files"
        raise CommandError(f"{repo} has no config.json and no GGUF file; {advice}")
    if weights and any(name.endswith(_PICKLES) for name in names):
        raise CommandError(
            f"{repo} has no .safetensors weights, and pickled ones are never loaded as they can "
            "run code. If you trust them, convert them with transformers and serve the folder: "
            f"AutoModelForCausalLM.from_pretrained({repo!r}).save_pretrained(FOLDER)"
        )
    if weights:
        raise CommandError(f"{repo} has no .safetensors weights and no GGUF file")


def _weight_files(repository: "Repository", folder: Path) -> list[str]:
    """Returns the files to download: one set, if the weights are there both whole and split."""
    names, indexed = repository.names, _indexed(folder)
    whole = ["model.safetensors"] if "model.safetensors" in names else []
    missing = [name for name in indexed if name not in names]
    if whole and (missing or not indexed or repository.has_cached(whole)):
        return whole
    if missing:
        raise CommandError(f"{repository.id}: {_INDEX} lists {missing[0]}, which is not there")
    return indexed or checkpoint_files.loose_weight_files(names)


def _indexed(folder: Path) -> list[str]:
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        return sorted(
            {name for name in index["weight_map"].values() if name.endswith(".safetensors")}
        )
    except (OSError, ValueError, LookupError, AttributeError, TypeError, RecursionError):
        return []  # the shard says what is wrong with it


def _fetch_gguf(
    repository: "Repository", wanted: str, weights: bool, tokenizer: bool, task: str
) -> Path:
    repo, names = repository.id, repository.names
    if not (found := _gguf_names.matching(names, wanted)):
        others = _gguf_names.in_listing(names)
        advice = _gguf_names.advice(repo, names) if others else f"leave out :{wanted}"
        raise CommandError(f"{repo} has no GGUF file whose name ends in {wanted}; {advice}")
    cached = {name for name in names if repository.has_cached([name])}
    first = _only(f"{repo}:{wanted}", _gguf_names.one_of_each(found, cached, names))
    # The first part has the tokenizer.
    parts = checkpoint_files.gguf_parts(first) if weights else [first]
    if missing := [part for part in parts if part not in names]:
        raise CommandError(f"{repo} has {first}, but not {missing[0]}; choose another type")
    if not repository.has_cached(parts):
        with tempfile.TemporaryDirectory(prefix="gguf-headers-") as temporary:
            headers = [Path(temporary, PurePosixPath(part).name) for part in parts]
            try:
                for part, header in zip(parts, headers, strict=True):
                    header.write_bytes(repository.gguf_start(part))
            except gguf_header.GgufError as error:
                raise CommandError(str(error)) from None
            _check(headers[0], repo, tokenizer, task if weights else None)
    return repository.download(parts) / first


def _check(path: Path, repo: str, tokenizer: bool, task: str | None) -> None:
    """Raises the error that a router or shard would, given only config files or GGUF headers.

    Without a `task`, the model is not checked.
    """
    checks = ["tokenizer"] * tokenizer + ([task] if task else [])
    command = [sys.executable, "-P", "-m", "shardline._hub_check", str(path), *checks]
    if reason := subprocess.run(command, capture_output=True, text=True).stdout.strip():
        raise CommandError(reason.replace(str(path if path.is_dir() else path.parent), repo))
