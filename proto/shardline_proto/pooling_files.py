"""Reads what a model is for, and how it pools, for the router and the shards.

The settings are in config.json and in sentence-transformers' files, of any version.
"""

import reprlib
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from shardline_proto.checkpoint_files import is_present
from shardline_proto.text_files import FileError, read_json, read_settings

TASKS = ("auto", "generate", "embed", "classify")  # the values of --task
ENCODER_TYPES = ("bert", "camembert", "mpnet", "roberta", "xlm-roberta")  # by `model_type`
# What a download needs beside a generating model's files.
FILE_PATTERNS = (
    "modules.json", "config_sentence_transformers.json", "sentence_*_config.json",
    "*_Pooling/config.json", "*_Dense/config.json", "*_Dense/model.safetensors",
)  # fmt: skip
# Each pooling mode, and its switch in older files. Those concatenate the modes in this order.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "camembert", "xlm-roberta")
]
_MAX_LABELS = 1 << 16
_NO_LIMIT = 1 << 24  # transformers writes 1e30 for a tokenizer that has no longest input


@dataclass(frozen=True)
class Pooling:
    """The shard applies `modes` and `dense`, and the router all the rest."""

    task: Literal["embed", "classify"]
    modes: tuple[str, ...]  # keys of _MODES, whose results are concatenated
    dense: tuple[str, ...] = ()  # the subfolders of the Dense modules that follow, in order
    normalize: bool = False
    dimensions: int | None = None  # vectors are cut to this many numbers, unless a call says
    include_prompt: bool = True  # if not, the pooling leaves the prompt's tokens out
    prompts: dict[str, str] = field(default_factory=dict)  # by name; each goes before a text
    default_prompt_name: str | None = None
    max_length: int | None = None  # in tokens; the model's own context may be shorter still
    lower_case: bool = False  # texts are put in lower case before they are tokenized
    labels: tuple[str, ...] = ()  # of a classifier
    activation: Literal["identity", "sigmoid"] = "identity"  # from a logit to a score


def read(model: Path, task: str = "auto") -> Pooling | None:
    """For a folder or a GGUF file, and one of TASKS. Gives None if the model is to generate.

    Raises `FileError` if the files are damaged, or do not fit the task.
    """
    config = _Settings(model / "config.json")
    classes = [str(name) for name in config.get("architectures", list, [])]
    has_head = any(name.endswith("ForSequenceClassification") for name in classes)
    kind = config.values.get("model_type")
    is_encoder = kind in ENCODER_TYPES
    if task == "generate" and is_encoder:
        raise FileError(f"{model} is a {kind} encoder, which cannot generate; leave --task out")
    if task == "generate":
        return None
    if task == "classify" and not has_head:
        raise FileError(
            f"--task classify needs a model whose `architectures` in {config.path} has one for "
            "sequence classification; leave the flag out"
        )
    modules = _modules(model / "modules.json")
    if has_head and task != "embed":
        pooling = _classifier(model, config, is_encoder)
    elif any(name == "Pooling" for name, _ in modules) or (modules and is_encoder and not has_head):
        pooling = _from_modules(model, modules)
    elif is_encoder or task == "embed":
        pooling = Pooling("embed", ("mean" if is_encoder else "lasttoken",), normalize=True)
    else:
        return None
    return _with_text_settings(model, pooling)


class _Settings:
    """A JSON object whose values are checked as they are read. A missing file has none."""

    def __init__(self, path: Path) -> None:
        self.path, self.values = path, read_settings(path)

    def get(self, key: str, kind: type[Any], default: object) -> Any:
        if (value := self.values.get(key)) is None:
            return default
        if type(value) is not kind or (kind is int and value < 1):
            raise self.error(key, "a positive integer" if kind is int else f"a {kind.__name__}")
        return value

    def error(self, key: str, expected: str) -> FileError:
        value = reprlib.repr(self.values.get(key))
        return FileError(f"{self.path}: `{key}` must be {expected}, not {value}")


def _modules(path: Path) -> list[tuple[str, str]]:
    """The class and the subfolder of each module, but for those that act only in training."""
    entries = read_json(path) if is_present(path) else []
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("type", "path"))
        for entry in entries
    ):
        raise FileError(f"{path} must list modules, each with a `type` and a `path`")
    modules = []
    for entry in entries:
        name, folder = entry["type"], PurePosixPath(entry["path"])
        if folder.is_absolute() or ".." in folder.parts or "\0" in entry["path"]:
            raise FileError(f"{path}: {reprlib.repr(entry['path'])} is not in the model's folder")
        # The classes have moved between versions. Another package's class keeps its whole name.
        name = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
        if name != "Dropout":
            modules.append((name, entry["path"]))
    return modules


def _from_modules(model: Path, modules: list[tuple[str, str]]) -> Pooling:
    names = [name for name, _ in modules]
    dense, normalize = tuple(at for name, at in modules if name == "Dense"), "Normalize" in names
    if names != ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalize]:
        raise FileError(
            f"{model / 'modules.json'}: the modules {', '.join(names)[:200]} are not supported, "
            "only Transformer, Pooling, any Dense and an optional Normalize, in that order"
        )
    path = model / modules[1][1] / "config.json"
    if not is_present(path):
        raise FileError(f"{path} is missing, and says how the model pools; download it too")
    settings = _Settings(path)
    modes = settings.values.get("pooling_mode")
    if modes is None:
        modes = [mode for mode, key in _MODES.items() if settings.get(key, bool, False)] or "mean"
    modes = modes if isinstance(modes, list) else [modes]
    if not 0 < len(modes) <= len(_MODES) or not all(mode in tuple(_MODES) for mode in modes):
        raise settings.error("pooling_mode", f"some of {', '.join(_MODES)}")
    include_prompt = settings.get("include_prompt", bool, True)
    return Pooling("embed", tuple(modes), dense, normalize, include_prompt=include_prompt)


def _classifier(model: Path, config: _Settings, is_encoder: bool) -> Pooling:
    names = config.get("id2label", dict, {})
    count = len(names) or config.get("num_labels", int, 2)
    if count > _MAX_LABELS:
        raise config.error("id2label" if names else "num_labels", f"at most {_MAX_LABELS} labels")
    has_own_scores = count == 1 or config.values.get("problem_type") == "multi_label_classification"
    # sentence-transformers has kept this in three places, of which the newest counts.
    name = (
        _Settings(model / "config_sentence_transformers.json").get("activation_fn", str, None)
        or config.get("sentence_transformers", dict, {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function", str, None)
        or ("Sigmoid" if has_own_scores else "Identity")
    )
    if (activation := str(name).rpartition(".")[2]) not in ("Identity", "Sigmoid"):
        raise FileError(
            f"{model}: the score activation {reprlib.repr(name)} is not supported, only torch's "
            "Identity and Sigmoid"
        )
    return Pooling(
        "classify",
        ("cls" if is_encoder else "lasttoken",),
        labels=tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count)),
        activation="sigmoid" if activation == "Sigmoid" else "identity",
    )


def _with_text_settings(model: Path, pooling: Pooling) -> Pooling:
    settings = _Settings(model / "config_sentence_transformers.json")
    prompts = {name: text or "" for name, text in settings.get("prompts", dict, {}).items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise settings.error("prompts", "a text for each name")
    if (default := settings.get("default_prompt_name", str, None)) not in (None, *prompts):
        raise settings.error("default_prompt_name", "the name of one of `prompts`")
    name = next((n for n in _TRANSFORMER_FILES if is_present(model / n)), _TRANSFORMER_FILES[0])
    transformer = _Settings(model / name)
    # Newer versions save the limit with the tokenizer.
    limit = read_settings(model / "tokenizer_config.json").get("model_max_length")
    limit = int(limit) if isinstance(limit, int | float) and 1 <= limit < _NO_LIMIT else None
    return replace(
        pooling,
        dimensions=settings.get("truncate_dim", int, None),
        prompts=prompts,
        default_prompt_name=default,
        max_length=transformer.get("max_seq_length", int, limit),
        lower_case=transformer.get("do_lower_case", bool, False),
    )
