"""Adapters written by peft, with peft as their oracle."""

import json
import shutil
from types import SimpleNamespace

import gguf
import peft
import torch
from safetensors.torch import load_file, save_file

from support import gguf_files, oracle


def _randomized(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.named_parameters():
        if "magnitude" in name:
            tensor.data *= torch.rand(tensor.shape, generator=generator) + 0.5
        elif "lora_" in name.replace("xlora_", "").replace("lora_model", ""):
            tensor.data.normal_(0, 0.08, generator=generator)
    return model.eval()


def lora(base, folder, seed=0, **options):
    options = {"r": 8, "lora_alpha": 12, "target_modules": "all-linear"} | options
    model = _randomized(peft.get_peft_model(oracle.load(base), peft.LoraConfig(**options)), seed)
    model.save_pretrained(folder)
    return model


def xlora(base, folder, targets=("all-linear",) * 2, **options):
    paths = {str(i): str(folder.with_name(f"{folder.name}-{i}")) for i in range(len(targets))}
    for i, own in enumerate(targets):
        lora(base, paths[str(i)], i, r=4 + 3 * i, target_modules=own)
    model = oracle.load(base)
    model.config.use_cache = False
    settings = {
        "hidden_size": model.config.hidden_size,
        "layerwise_scalings": True,
        "xlora_size": 24,
    }
    config = peft.XLoraConfig(task_type="CAUSAL_LM", adapters=paths, **settings | options)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, config).eval()
    for tensor in model.base_model.internal_xlora_classifier.parameters():
        tensor.data.normal_(0, 0.2)
    model.save_pretrained(folder)
    return lambda ids: model(input_ids=ids), model


def as_mistralrs(folder, target, modules):
    """`modules` are PEFT's slots, in order; here they are numbered backwards."""
    config = json.loads((folder / "adapter_config.json").read_text())
    names = [f"expert_{name}" for name in config["adapters"]]
    for name in names:
        shutil.copytree(folder / name.removeprefix("expert_"), target / name)
    del config["peft_type"]
    config |= {"adapters": names[::-1], "enable_relu_and_dropout": True}
    (target / "xlora_config.json").write_text(json.dumps(config))
    layers = {module: len(modules) - 1 - slot for slot, module in enumerate(modules)}
    (target / "ordering.json").write_text(json.dumps({"order": names, "layers": layers}))
    tensors = {}
    for key, tensor in load_file(folder / "adapter_model.safetensors").items():
        *_, index, part = key.split(".")
        if len(tensor) == len(modules) * len(names):
            tensors[f"last.{part}"] = tensor.unflatten(0, (len(modules), -1)).flip(0).flatten(0, 1)
        else:
            tensors[f"inner.{index}.{part}"] = tensor
    save_file(tensors, target / "xlora_classifier.safetensors")
    return target


def frozen(model, position):
    """Non-granular X-LoRA, which peft lacks: later positions take this one's scalings."""
    classifier = model.base_model.internal_xlora_classifier

    def hold(_, __, scalings):
        return scalings[:, torch.arange(scalings.shape[1]).clamp(max=position)]

    def forward(ids):
        with classifier.register_forward_hook(hold):
            return model(input_ids=ids)

    return forward


def control_vector(path, directions):
    writer = gguf.GGUFWriter(path, "controlvector")
    for layer, direction in directions.items():
        writer.add_tensor(f"direction.{layer}", direction.numpy())
    return gguf_files.finish(writer)


def steered(model, layers, directions):
    """Adds each direction to what that layer gives."""

    def forward(ids):
        hooks = [
            layers[i].register_forward_hook(lambda _, __, x, d=d: x + d)
            for i, d in directions.items()
        ]
        logits = model(ids).logits
        for hook in hooks:
            hook.remove()
        return SimpleNamespace(logits=logits)

    return forward
