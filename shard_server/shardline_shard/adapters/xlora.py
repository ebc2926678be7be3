"""An X-LoRA as PEFT or mistral.rs lays it out: LoRA experts, and a classifier that mixes them."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_shard.adapters.base import Base, Change
from shardline_shard.adapters.lora import Lora, tensors_in
from shardline_shard.common.errors import LoadError
from shardline_shard.ops.adapters import MAX_XLORA_EXPERTS
from shardline_shard.weights.config import Config


@dataclass(frozen=True)
class Gate:
    """From the scaling pass's hidden states to each module's mix of experts."""

    experts: list[str]
    modules: list[str]  # one for each mix; none if all modules share one
    sources: Tensor  # int64 [module numbers]: which mix each takes
    layers: list[tuple[Tensor, Tensor | None]]  # weights and biases
    relu: bool
    temperature: float | None  # of the softmax, if there is one
    top_k: int | None
    softmax_of_top: bool
    pass_value: float

    def scalings(self, logits: Tensor) -> Tensor:
        """[rows, mixes * experts] to [rows, mixes, experts]"""
        x = logits.float().view(len(logits), -1, len(self.experts))
        return self.limited(x if self.temperature is None else (x / self.temperature).softmax(-1))

    def limited(self, x: Tensor) -> Tensor:
        if self.top_k:
            x = x * torch.zeros_like(x).scatter_(-1, x.topk(self.top_k).indices, 1)
        if self.softmax_of_top:
            x = x.masked_fill(x == 0, -torch.inf).softmax(-1).nan_to_num(0)
        return x


def read_xlora(folder: Path, config: Config, base: Base) -> tuple[dict[int, Change], Gate]:
    peft = "peft_type" in config.values and not (folder / "xlora_classifier.safetensors").exists()
    ordering = None if peft else _ordering(folder)
    names = _expert_names(config, ordering)
    loras = [Lora(_expert_folder(folder, name, index), base) for index, name in enumerate(names)]
    targets = {module for lora in loras for module in lora.modules}
    if outside := targets & {base.spec.names.embedding, base.spec.names.head}:
        raise config.error(f"an X-LoRA on {min(outside)} is not supported")
    mix_of = _ordered(ordering, targets, base) if ordering else _as_registered(targets, base)
    if not config.get("layerwise_scalings", False):
        mix_of = dict.fromkeys(mix_of, 0)
    mixes = max(mix_of.values()) + 1
    sources = torch.zeros(len(base.sites.pieces), dtype=torch.int64)
    for module, mix in mix_of.items():
        sources[list(base.modules[module])] = mix

    softmax, top_k = config.get("enable_softmax", True), config.find(int, "top_k_lora")
    temperature = config.get("softmax_temperature", 1.0)
    if temperature <= 0 or not 1 <= (1 if top_k is None else top_k) <= len(names):
        raise config.error(
            f"`softmax_temperature` must be above 0, and `top_k_lora` from 1 to {len(names)}"
        )
    path = folder / ("adapter_model.safetensors" if peft else "xlora_classifier.safetensors")
    gate = Gate(
        experts=names,
        modules=sorted(mix_of, key=mix_of.__getitem__) if mixes > 1 else [],
        sources=sources,
        layers=_classifier(path, base.spec.hidden_size, mixes * len(names)),
        relu=peft or config.get("enable_relu_and_dropout", False),
        temperature=temperature if softmax else None,
        top_k=top_k,
        softmax_of_top=config.get("enable_softmax_topk", False),
        pass_value=config.get("scaling_pass_value", 0.0),
    )
    experts = [lora.changes() for lora in loras]
    if any(change.gain is not None for expert in experts for change in expert.values()):
        raise config.error("an X-LoRA's experts cannot have `use_dora`")
    weight = config.get("global_scaling_weight", 1.0)
    numbers = {number for expert in experts for number in expert}
    return {n: _side_by_side([e.get(n) for e in experts], weight) for n in numbers}, gate


def _side_by_side(experts: list[Change | None], weight: float) -> Change:
    pairs = [(e.down, e.up) for e in experts if e and e.down is not None and e.up is not None]
    each, present = max(len(down) for down, _ in pairs), iter(pairs)
    downs, ups = [], []
    for expert in experts:
        down, up = next(present) if expert else (pairs[0][0][:0], pairs[0][1][:, :0])
        downs.append(pad(down, (0, 0, 0, each - len(down))))
        ups.append(pad(up, (0, each - len(down))))
    return Change(torch.cat(downs), torch.cat(ups, dim=1) * weight, each=each)


def _expert_names(config: Config, ordering: Config | None) -> list[str]:
    listed = config.values.get("adapters")
    names = [str(name) for name in listed] if isinstance(listed, list | dict) else []
    if ordering and (order := [str(name) for name in ordering.find(list, "order") or []]):
        if names and sorted(order) != sorted(names):
            raise ordering.error(f"`order` has {order}, but the config's `adapters` are {names}")
        names = order
    elif not ordering and all(name.isdigit() for name in names):
        names.sort(key=int)  # saving sorted them as text
    if not 1 <= len(names) <= MAX_XLORA_EXPERTS:
        raise config.error(f"`adapters` must name 1 to {MAX_XLORA_EXPERTS} experts")
    return names


def _expert_folder(folder: Path, name: str, index: int) -> Path:
    """Never the paths in the config, which are of the machine that trained it."""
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


def _ordered(ordering: Config, targets: set[str], base: Base) -> dict[str, int]:
    layers = ordering.section("layers")
    mix_of = {base.name_of(module): layers.get(module, -1) for module in layers.values}
    if strangers := mix_of.keys() - base.modules.keys():
        raise ordering.error(f"`layers` has {min(strangers)}, which this model does not")
    if missing := targets - mix_of.keys():
        raise ordering.error(f"`layers` lacks {min(missing)}, which an expert adapts")
    if sorted(mix_of.values()) != list(range(len(mix_of))):
        raise ordering.error(f"`layers` must number its modules 0 to {len(mix_of) - 1}, each once")
    return mix_of


def _as_registered(targets: set[str], base: Base) -> dict[str, int]:
    """In the order in which transformers creates the modules."""
    early = {sites.attention_out.first: sites.qkv.first - 0.5 for sites in base.sites.layers}

    def place(module: str) -> float:
        number = min(base.modules[module])
        return early.get(number, number) if base.spec.names.attention_out_first else number

    return {module: mix for mix, module in enumerate(sorted(targets, key=place))}


def _classifier(path: Path, inputs: int, outputs: int) -> list[tuple[Tensor, Tensor | None]]:
    files, places = tensors_in(path), {}
    for key in files.entries:
        if not (
            match := re.fullmatch(
                r"(.*(?:layers|inner)\.(\d{1,9})|(?:.*\.)?last)\.(weight|bias)", key
            )
        ):
            raise LoadError(f"{path}: {key} is not part of an X-LoRA classifier")
        places[match[1]] = int(match[2] or 10**9)
    if not places:
        raise LoadError(f"{path} has no classifier")
    layers = []
    for index, name in enumerate(sorted(places, key=places.__getitem__)):
        stored = files.entry(f"{name}.weight").shape
        width = outputs if index == len(places) - 1 or not stored else stored[0]
        weight = files.read(f"{name}.weight", (width, inputs)).float().clone()
        bias = (
            files.read(f"{name}.bias", (width,)).float().clone()
            if f"{name}.bias" in files
            else None
        )
        layers.append((weight, bias))
        inputs = width
    return layers
