"""Quantizes one model to GPTQ. All that can be refused is, before the slow part begins."""

import math
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from shardline_shard.common import machine
from shardline_shard.common.errors import LoadError
from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.layers.latent_attention import LatentAttentionSpec
from shardline_shard.layers.partition import Partition
from shardline_shard.models.decoder import load_decoder
from shardline_shard.models.loader import open_checkpoint
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.quantizer import export
from shardline_shard.quantizer.calibration import Calibration
from shardline_shard.quantizer.solver import Grid
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.folder import quantized_format
from shardline_shard.weights.scan import scan
from shardline_shard.weights.types import QuantizedWeight


def check_float(folder: Path, files: TensorFiles | None = None) -> None:
    """Refuses a model that is already quantized. Without `files`, it checks only the configs."""
    config = Config.read(folder / "config.json")
    if stored := quantized_format(config, files or TensorFiles(folder, [])):
        raise LoadError(
            f"{folder} already holds {stored.name} weights; give the float model they came from"
        )


class Job:
    def __init__(self, source: Path, grid: Grid, device: torch.device) -> None:
        self._source, self._grid, self._device = source, grid, device
        self._config, self.spec, checkpoint = open_checkpoint(source)
        self._files, spec = checkpoint.files, self.spec
        check_float(source, self._files)
        load_decoder(spec, checkpoint, ReferenceOps(), torch.float32, Partition(), dry_run=True)
        checkpoint.check_all_read()
        scan(self._files, torch.get_num_threads())
        self._calibration = Calibration(spec, checkpoint, grid, device)
        self._modules = self._calibration.modules
        unit = 32 // math.gcd(grid.bits, 32)
        for module, part in self._modules.items():
            if part.expert:
                raise LoadError(
                    f"{source} keeps all of a layer's experts in one tensor, {module}, for which "
                    "GPTQ has no layout; serve it with --quantize int4 instead"
                )
            if any(width % unit for width in part.shape):
                raise LoadError(
                    f"{source}: {module} has shape {list(part.shape)}, but {grid.bits}-bit GPTQ "
                    f"packs multiples of {unit}; try other --bits, or serve it with --quantize int4"
                )
        weights = {f"{module}.weight" for module in self._modules}
        self._kept = [name for name in self._files.entries if name not in weights]
        # GPT-2's own file leaves out a prefix that loaders of GPTQ need.
        found = self._files.entry(first := min(weights)).key.removesuffix(first)
        self._bare, self._prefix = not found, found or spec.prefixes[-1]
        self.num_weights = sum(math.prod(part.shape) for part in self._modules.values())

    def run(
        self,
        passages: list[list[int]],
        target: Path,
        advance: Callable[[int], None] = lambda _: None,
        file_bytes: int = 10**9,
    ) -> None:
        """Passages are equally long. `advance` is called with each number of weights done."""
        tokens = torch.tensor(passages)
        if (highest := int(tokens.max())) >= self.spec.vocab_size:
            raise LoadError(
                f"{self._source}: the tokenizer gives id {highest}, but the model has only "
                f"{self.spec.vocab_size} tokens; restore its own tokenizer"
            )
        self._check_memory_and_disk(tokens.numel(), target)
        floats = dict.fromkeys(self._prefix + name for name in self._calibration.left_in_floats)
        export.write_settings(self._source, self._config, self._grid, target, floats)
        files = export.WeightFiles(target, file_bytes)

        def emit(module: str, weight: QuantizedWeight) -> None:
            for name, tensor in export.packed(weight, self._grid).items():
                files.add(f"{self._prefix}{module}.{name}", tensor)
            advance(weight.codes.numel())

        try:
            for name in self._kept:
                entry = self._files.entry(name)
                with safe_open(entry.file, "pt") as opened:
                    files.add(self._key(name), opened.get_tensor(entry.key))
            with torch.inference_mode():
                self._calibration.run(tokens, emit)
            self._files.check_unchanged()
            files.finish()
        except SafetensorError as error:
            raise OSError(str(error)) from None
        except torch.OutOfMemoryError:
            raise LoadError("the GPU ran out of memory; lower --tokens, or pass --cpu") from None

    def _key(self, name: str) -> str:
        """A float tensor's key in the new files."""
        if name.startswith(f"{self.spec.blocks_name}."):
            module, _, tensor = name.rpartition(".")
            # The GPTQ layout may have another name for the router of an MoE.
            if renamed := self._calibration.written_as.get(module):
                name = f"{renamed.name}.{tensor}" if renamed.parallel == "replicated" else name
            return self._prefix + name
        key, is_head = self._files.entry(name).key, name.startswith(f"{self.spec.vocab.head}.")
        return self._prefix + key if self._bare and not is_head else key

    def _check_memory_and_disk(self, tokens: int, target: Path) -> None:
        spec, shapes = self.spec, [part.shape for part in self._modules.values()]
        query_width = max(
            [layer.heads * layer.head_size for layer in spec.layers(AttentionSpec)]
            + [layer.heads * layer.latent_size for layer in spec.layers(LatentAttentionSpec)]
        )
        # Both models' activations, and the solver's copies of a matrix and of its Hessian.
        widest = max(2 * max(map(max, shapes)), 4 * query_width)
        solver = max(6 * inputs**2 + 12 * inputs * outputs for outputs, inputs in shapes)
        needed = 4 * (2 * tokens * (widest + 6 * spec.hidden_size) + solver)
        on_gpu = self._device.type == "cuda"
        free = torch.cuda.mem_get_info(self._device)[0] if on_gpu else machine.free_memory()
        if needed > free:
            raise LoadError(
                f"calibrating on {tokens:,} tokens needs about {needed / 1e6:,.0f} MB of memory "
                f"and {free / 1e6:,.0f} MB is free; lower --tokens{', or pass --cpu' * on_gpu}"
            )
        bits, size = self._grid.bits, self._grid.group_size
        needed = int(self.num_weights * (bits + max(0, (16 + bits) / size)) / 8)
        needed += sum(self._files.entry(name).size for name in self._kept)
        if needed > (free := shutil.disk_usage(target).free):
            raise LoadError(
                f"the checkpoint needs {needed / 1e6:,.0f} MB and the disk of --output has "
                f"{free / 1e6:,.0f} MB free; free some, or choose another"
            )
