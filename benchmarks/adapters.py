"""What LoRAs and an X-LoRA cost, compared with the base model and with peft."""

import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers

from serving import race, serving
from shardline import _hub
from shardline._cli.flags import DEFAULT_MODEL

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def base(model_id: str) -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(
        model_id, dtype=torch.float32, use_cache=False
    )


def write_loras(model_id: str, folder: Path, count: int) -> dict[str, str]:
    """Writes random LoRAs of rank 16 on all projections. Returns their paths by name."""
    model = peft.get_peft_model(base(model_id), peft.LoraConfig(r=16, target_modules="all-linear"))
    for index in range(count):
        for name, tensor in model.named_parameters():
            if "lora_" in name:
                tensor.data.normal_(0, 0.01)
        model.save_pretrained(folder / str(index))
    return {str(index): str(folder / str(index)) for index in range(count)}


def loras(folder: Path) -> None:
    paths = write_loras(DEFAULT_MODEL, folder, 16)
    listed = ",".join(f"{name}={path}" for name, path in paths.items())
    with (
        serving(quantize="int4") as plain,
        serving(quantize="int4", lora_adapters=listed) as loaded,
    ):
        urls = {"base": plain, "16 loaded, unused": loaded, "16 in use": loaded}
        race("chat16", _hub.resolve(DEFAULT_MODEL, None, False), urls, {"16 in use": list(paths)})


def xlora(folder: Path) -> None:
    original = base(SMALL)
    config = peft.XLoraConfig(
        task_type="CAUSAL_LM",
        hidden_size=original.config.hidden_size,
        adapters=write_loras(SMALL, folder, 4),
        layerwise_scalings=True,
    )
    model = peft.get_peft_model(original, config).eval()
    model.save_pretrained(folder / "x")
    with serving(model_id=SMALL, lora_adapters=f"x={folder / 'x'}") as url:
        ours = race(
            "single",
            _hub.resolve(SMALL, None, False),
            {"base": url, "X-LoRA": url},
            {"X-LoRA": ["x"]},
        )
    start = time.perf_counter()
    model.generate(
        input_ids=torch.arange(100, 132)[None],
        min_new_tokens=128,
        max_new_tokens=128,
        use_cache=False,
    )
    theirs = 128 / (time.perf_counter() - start)
    print(f"peft: {theirs:.2f} tokens/s; ours is {ours['X-LoRA'] / theirs:.0f}x that")


if __name__ == "__main__":
    for part in (xlora, loras):
        with tempfile.TemporaryDirectory() as name, torch.no_grad():
            part(Path(name))
