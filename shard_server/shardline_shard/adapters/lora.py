"""A LoRA as PEFT saves it."""

import re
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from shardline_shard.adapters.base_model import BaseModel, ModuleDelta
from shardline_shard.common.errors import LoadError
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.safetensors import file_entries

_KEY = re.compile(
    r"(.*?)\.(lora_A|lora_B|lora_embedding_A|lora_embedding_B|lora_magnitude_vector)"
    r"(\.weight|\.bias)?"
)
_REFUSED = (
    "modules_to_save", "target_parameters", "layer_replication", "trainable_token_indices",
    "alora_invocation_tokens", "lora_bias", "use_qalora", "use_bdlora", "arrow_config",
    "kasa_config", "ensure_weight_tying",
)  # fmt: skip
# Values of `init_lora_weights`. The others, such as PiSSA, also change the base model's weights.
_SUPPORTED_INITS = (True, False, None, "gaussian", "eva", "orthogonal")
_ROWS_AT_ONCE = 4096


def open_safetensors(path: Path) -> TensorFiles:
    if not path.is_file():
        raise LoadError(
            f"{path} is missing; pickled weights are never loaded, so save as safetensors"
        )
    return TensorFiles(path, file_entries(path))


class Lora:
    def __init__(self, folder: Path, base: BaseModel) -> None:
        self._base, self._config = base, Config.read(folder / "adapter_config.json")
        config, vocab = self._config, base.spec.vocab
        config.require(peft_type="LORA", bias="none")
        for key in _REFUSED:
            if config.values.get(key):
                raise config.error(f"`{key}` is not supported")
        if (start := config.values.get("init_lora_weights")) not in _SUPPORTED_INITS:
            raise config.error(
                f"`init_lora_weights` {start!r} is not supported, as it changes the base; "
                "have PEFT save it as a plain LoRA"
            )
        self._files = open_safetensors(folder / "adapter_model.safetensors")
        self._keys: dict[str, dict[str, str]] = defaultdict(dict)  # by module, then by part
        for key in self._files.entries:
            # PEFT saves an X-LoRA's frozen base and its classifier with each expert.
            if "xlora_classifier" in key or (".lora_model." in key and not _KEY.fullmatch(key)):
                continue
            module, _, part = key.replace(".base_layer.", ".").rpartition(".")
            if (name := base.name_of(module)) in (vocab.embedding, vocab.head) and "_" not in part:
                self._check_base(key, min(base.modules[name]), part)
                continue
            match = _KEY.fullmatch(key)
            if not match or base.name_of(match[1]) not in base.modules:
                raise LoadError(
                    f"{self._files.path}: {key} is for no module of this {base.spec.architecture} "
                    "model that can be adapted (routed experts, their router and kv_b_proj cannot)"
                )
            if match[3] == ".bias":
                raise config.error("`lora_bias` is not supported")
            self._keys[match[1]][match[2].replace("embedding_", "")] = key
        if not self._keys:
            raise LoadError(f"{self._files.path} has no tensors")

    @property
    def modules(self) -> list[str]:
        return [self._base.name_of(module) for module in self._keys]

    def deltas(self) -> dict[int, ModuleDelta]:
        """By module number."""
        return {
            n: delta for module in self._keys for n, delta in self._module_deltas(module).items()
        }

    def _read(self, module: str, part: str, *shape: int) -> Tensor:
        tensor = self._files.read(self._keys[module].get(part, f"{module}.{part}"), shape).float()
        if not tensor.isfinite().all():
            raise LoadError(f"{self._files.path}: {module}.{part} is not finite")
        return tensor

    def _setting(self, key: str, patterns: str, module: str) -> float:
        """The config's `key`, unless its section `patterns` overrides that for this module."""
        overrides = self._config.section(patterns)
        name = re.sub(r"^base_model\.(lora_model\.)?model\.", "", module)
        try:
            found = next(
                (p for p in overrides.values if re.fullmatch(rf"(.*\.)?({p})", name)), None
            )
        except re.error as error:
            raise overrides.error(f"`{patterns}` has a bad pattern: {error}") from None
        return self._config.get(key, 8.0) if found is None else overrides.get(found, 0.0)

    def _module_deltas(self, module: str) -> dict[int, ModuleDelta]:
        base, config = self._base, self._config
        slices = base.modules[base.name_of(module)]
        (outputs, inputs), rank = (
            next(iter(slices.values())).shape,
            self._setting("r", "rank_pattern", module),
        )
        down = self._read(module, "lora_A", int(rank), inputs)
        up = self._read(module, "lora_B", outputs, int(rank))
        up = up * self._setting("lora_alpha", "alpha_pattern", module)
        up /= rank**0.5 if config.get("use_rslora", False) else rank
        dora = config.get("use_dora", False) or "lora_magnitude_vector" in self._keys[module]

        deltas = {}
        for number, weight_slice in slices.items():
            shard_up, gain, shift = up[weight_slice.rows], None, None
            if number == base.embedding_number:
                if dora:
                    raise config.error("`use_dora` on the embedding is not supported")
                shard_up = shard_up * base.spec.vocab.embedding_scale
            elif dora:
                # DoRA rescales each row of W + BA to a learned norm, which comes down to a gain.
                stored = base.targets.slices[number].rows
                pairs = zip(stored.split(_ROWS_AT_ONCE), shard_up.split(_ROWS_AT_ONCE), strict=True)
                norms = torch.cat([(base.rows(number, r) + b @ down).norm(dim=1) for r, b in pairs])
                ratio = (
                    self._read(module, "lora_magnitude_vector", outputs)[weight_slice.rows] / norms
                )
                shard_up, gain, shift = (
                    shard_up * ratio[:, None],
                    ratio - 1,
                    (1 - ratio) * base.bias(number),
                )
            deltas[number] = ModuleDelta(
                down[:, weight_slice.columns.start : weight_slice.columns.stop],
                shard_up,
                gain,
                shift,
            )
        return deltas

    def _check_base(self, key: str, number: int, part: str) -> None:
        """PEFT may also save the whole embedding or head. It must then equal the base model's."""
        if part != "weight":
            return
        spec = self._base.spec
        saved = self._files.read(key, (spec.vocab_size, spec.hidden_size))
        exact = not self._base.model.checkpoint.quantization
        for rows in torch.arange(spec.vocab_size).split(_ROWS_AT_ONCE):
            original = self._base.rows(number, rows)
            if (
                (saved[rows] - original).norm(dim=1)
                > (0.02 if exact else 0.4) * original.norm(dim=1) + 1e-6
            ).any():
                raise LoadError(
                    f"{self._files.path}: {key} differs from the base's, which is not supported"
                )
