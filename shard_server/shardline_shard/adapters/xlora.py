"""An X-LoRA as PEFT or mistral.rs lays it out: LoRA experts, and a classifier that mixes them."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_shard.adapters.base_model import BaseModel, ModuleDelta
from shardline_shard.adapters.lora import Lora, open_safetensors
from shardline_shard.common.errors import LoadError
from shardline_shard.ops.adapters import MAX_XLORA_EXPERTS
from shardline_shard.weights.config import Config


@dataclass(frozen=True)
class Classifier:
    """Turns a token's hidden state into scalings: for each module, a weight for each expert."""

    experts: list[str]
    modules: list[str]  # in the order of their scalings; empty if all modules share theirs
    scaling_index: Tensor  # int64: for each module number, its index in `modules`
    layers: list[tuple[Tensor, Tensor | None]]  # weights and biases
    relu: bool
    temperature: float | None  # of the softmax, if there is one
    top_k: int | None
    softmax_of_top: bool
    scaling_pass_value: float  # every scaling during the scaling pass

    def scalings(self, logits: Tensor) -> Tensor:
        """[rows, modules * experts] to [rows, modules, experts]"""
        x = logits.float().view(len(logits), -1, len(self.experts))
        return self.keep_top_k(
            x if self.temperature is None else (x / self.temperature).softmax(-1)
        )

    def keep_top_k(self, x: Tensor) -> Tensor:
        if self.top_k:
            x = x * torch.zeros_like(x).scatter_(-1, x.topk(self.top_k).indices, 1)
        if self.softmax_of_top:
            x = x.masked_fill(x == 0, -torch.inf).softmax(-1).nan_to_num(0)
        return x


def read_xlora(
    folder: Path, config: Config, base: BaseModel
) -> tuple[dict[int, ModuleDelta], Classifier]:
    peft = "peft_type" in config.values and not (folder / "xlora_classifier.safetensors").exists()
    ordering = None if peft else _ordering(folder)
    names = _expert_names(config, ordering)
    loras = [Lora(_expert_folder(folder, name, index), base) for index, name in enumerate(names)]
    targets = {module for lora in loras for module in lora.modules}
    if outside := targets & {base.spec.vocab.embedding, base.spec.vocab.head}:
        raise config.error(f"an X-LoRA on {min(outside)} is not supported")
    scaling_of = (
        _order_from_file(ordering, targets, base) if ordering else _order_of_creation(targets, base)
    )
    if not config.get("layerwise_scalings", False):
        scaling_of = dict.fromkeys(scaling_of, 0)
    num_scalings = max(scaling_of.values()) + 1
    scaling_index = torch.zeros(len(base.targets.slices), dtype=torch.int64)
    for module, index in scaling_of.items():
        scaling_index[list(base.modules[module])] = index

    softmax, top_k = config.get("enable_softmax", True), config.find(int, "top_k_lora")
    temperature = config.get("softmax_temperature", 1.0)
    if temperature <= 0 or not 1 <= (1 if top_k is None else top_k) <= len(names):
        raise config.error(
            f"`softmax_temperature` must be above 0, and `top_k_lora` from 1 to {len(names)}"
        )
    path = folder / ("adapter_model.safetensors" if peft else "xlora_classifier.safetensors")
    classifier = Classifier(
        experts=names,
        modules=sorted(scaling_of, key=scaling_of.__getitem__) if num_scalings > 1 else [],
        scaling_index=scaling_index,
        layers=_read_classifier_layers(path, base.spec.hidden_size, num_scalings * len(names)),
        relu=peft or config.get("enable_relu_and_dropout", False),
        temperature=temperature if softmax else None,
        top_k=top_k,
        softmax_of_top=config.get("enable_softmax_topk", False),
        scaling_pass_value=config.get("scaling_pass_value", 0.0),
    )
    experts = [lora.deltas() for lora in loras]
    if any(delta.gain is not None for expert in experts for delta in expert.values()):
        raise config.error("an X-LoRA's experts cannot have `use_dora`")
    weight = config.get("global_scaling_weight", 1.0)
    numbers = {number for expert in experts for number in expert}
    return {n: _concatenated([e.get(n) for e in experts], weight) for n in numbers}, classifier


def _concatenated(experts: list[ModuleDelta | None], weight: float) -> ModuleDelta:
    """Joins the experts along the rank, each padded to the largest."""
    pairs = [(e.down, e.up) for e in experts if e and e.down is not None and e.up is not None]
    expert_rank, present = max(len(down) for down, _ in pairs), iter(pairs)
    downs, ups = [], []
    for expert in experts:
        down, up = next(present) if expert else (pairs[0][0][:0], pairs[0][1][:, :0])
        downs.append(pad(down, (0, 0, 0, expert_rank - len(down))))
        ups.append(pad(up, (0, expert_rank - len(down))))
    return ModuleDelta(torch.cat(downs), torch.cat(ups, dim=1) * weight, expert_rank=expert_rank)


def _expert_names(config: Config, ordering: Config | None) -> list[str]:
    listed = config.values.get("adapters")
    names = [str(name) for name in listed] if isinstance(listed, list | dict) else []
    if ordering and (order := [str(name) for name in ordering.find(list, "order") or []]):
        if names and sorted(order) != sorted(names):
            raise ordering.error(f"`order` has {order}, but the config's `adapters` are {names}")
        names = order
    elif not ordering and all(name.isdigit() for name in names):
        names.sort(key=int)  # PEFT saves them in alphabetical order
    if not 1 <= len(names) <= MAX_XLORA_EXPERTS:
        raise config.error(f"`adapters` must name 1 to {MAX_XLORA_EXPERTS} experts")
    return names


def _expert_folder(folder: Path, name: str, index: int) -> Path:
    """Ignores the paths in the config, which belong to the machine that trained it."""
    inside = {path.name: path for path in folder.iterdir() if path.is_dir()}
    if not (found := inside.get(name) or inside.get(str(index))):
        raise LoadError(f"{folder} has no folder for the expert {name!r}")
    return found


def _ordering(folder: Path) -> Config:
    files = sorted(path for path in folder.iterdir() if path.suffix.lower() == ".json")
    found = [config for config in map(Config.read, files) if "layers" in config.values]
    if len(found) != 1:
        raise LoadError(f"{folder} must have one ordering file, a .json with `order` and `layers`")
    return found[0]


def _order_from_file(ordering: Config, targets: set[str], base: BaseModel) -> dict[str, int]:
    layers = ordering.section("layers")
    scaling_of = {base.name_of(module): layers.get(module, -1) for module in layers.values}
    if unknown := scaling_of.keys() - base.modules.keys():
        raise ordering.error(f"`layers` has {min(unknown)}, which this model does not")
    if missing := targets - scaling_of.keys():
        raise ordering.error(f"`layers` lacks {min(missing)}, which an expert adapts")
    if sorted(scaling_of.values()) != list(range(len(scaling_of))):
        raise ordering.error(
            f"`layers` must number its modules 0 to {len(scaling_of) - 1}, each once"
        )
    return scaling_of


def _order_of_creation(targets: set[str], base: BaseModel) -> dict[str, int]:
    """PEFT numbers the modules in the order in which transformers creates them, as we do."""
    ordered = sorted(targets, key=lambda module: min(base.modules[module]))
    return {module: index for index, module in enumerate(ordered)}


def _read_classifier_layers(
    path: Path, inputs: int, outputs: int
) -> list[tuple[Tensor, Tensor | None]]:
    files, layer_index = open_safetensors(path), {}
    for key in files.entries:
        if not (
            match := re.fullmatch(
                r"(.*(?:layers|inner)\.(\d{1,9})|(?:.*\.)?last)\.(weight|bias)", key
            )
        ):
            raise LoadError(f"{path}: {key} is not part of an X-LoRA classifier")
        layer_index[match[1]] = int(match[2] or 10**9)
    if not layer_index:
        raise LoadError(f"{path} has no classifier")
    layers = []
    for index, name in enumerate(sorted(layer_index, key=layer_index.__getitem__)):
        stored = files.entry(f"{name}.weight").shape
        width = outputs if index == len(layer_index) - 1 or not stored else stored[0]
        weight = files.read(f"{name}.weight", (width, inputs)).float().clone()
        bias = (
            files.read(f"{name}.bias", (width,)).float().clone()
            if f"{name}.bias" in files
            else None
        )
        layers.append((weight, bias))
        inputs = width
    return layers
