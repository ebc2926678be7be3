"""`shardline quantize` against `--quantize int4`, on held-out text.

python benchmarks/quantize.py FOLDER [MODEL [FLAG...]]

Writes the checkpoint to FOLDER, unless it is there. The flags go to the command.
"""

import dataclasses
import inspect
import ipaddress
import math
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

from shardline import _hub
from shardline._cli.flags import DEFAULT_MODEL
from shardline_router.text.tokenizer import Tokenizer
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loaded import Model
from shardline_shard.models.loader import load
from shardline_shard.ops.interface import BLOCK_SIZE, Batch

PASSAGES, LENGTH = 4, 512  # of each kind
_REFERENCE = "\n\n".join(topics[name] for name in ("assignment", "execmodel", "objects"))
HELD_OUT = {
    "reference": _REFERENCE,
    "licence": (Path(__file__).parents[1] / "LICENSE").read_text(),
    "code": inspect.getsource(ipaddress),
}


def calibration_text() -> str:
    """Python's language reference, whose topics overlap, less every held-out paragraph."""
    held = " ".join(_REFERENCE.split())
    paragraphs = dict.fromkeys(p for name in sorted(topics) for p in topics[name].split("\n\n"))
    return "\n\n".join(p for p in paragraphs if " ".join(p.split()) not in held)


def scorer(model: Model) -> Callable[[list[int]], Tensor]:
    """Gives the logprobs of the whole vocabulary after each token but the last."""
    decoder, blocks_per_table, groups = (
        model.decoder,
        LENGTH // BLOCK_SIZE,
        len(model.layout.windows),
    )
    cache = model.layout.allocate(decoder.ops, blocks_per_table * groups, 0, LENGTH).by_layer
    tables = torch.arange(blocks_per_table * groups, dtype=torch.int32).view(
        1, groups, blocks_per_table
    )
    inputs = torch.zeros(3, LENGTH, dtype=torch.int32)
    inputs[1] = torch.arange(LENGTH)

    def forward(tokens: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        batch, group = Batch(positions, slots, tables), TensorParallelGroup()
        return decoder.logits(decoder.hidden(tokens, batch, cache, group), batch, group)

    replay = decoder.ops.record(forward, *inputs)

    def score(passage: list[int]) -> Tensor:
        inputs[0] = torch.tensor(passage)
        return replay(LENGTH)[: LENGTH - 1, : decoder.spec.vocab_size].log_softmax(-1)

    return score


def with_tables(model: Model, other: Model) -> Model:
    tables = {"embedding": other.decoder.embedding, "head": other.decoder.head}
    return dataclasses.replace(model, decoder=dataclasses.replace(model.decoder, **tables))


def print_sizes(floats: Model, gptq: Model) -> None:
    entries, stored = floats.checkpoint.files.entries, gptq.checkpoint.files.entries
    modules = [name.removesuffix("qweight") for name in stored if name.endswith(".qweight")]
    weights = sum(math.prod(entries[f"{module}weight"].shape) for module in modules)
    parts = ("qweight", "qzeros", "scales", "g_idx")
    packed = sum(stored[module + part].size for module in modules for part in parts)
    rest = sum(math.prod(entry.shape) for entry in entries.values()) - weights
    total = sum(entry.size for entry in stored.values())
    print(f"matrices: GPTQ {8 * packed / weights:.3f} bits a weight, int4 4.500")
    print(
        f"MB: GPTQ as written {total / 1e6:.1f}, GPTQ with 8-bit tables "
        f"{(packed + rest * 8.375 / 8) / 1e6:.1f}, int4 {(weights * 4.5 + rest * 8.375) / 8e6:.1f}"
    )


def main(folder: str, model_id: str = DEFAULT_MODEL, *flags: str) -> dict[str, dict[str, float]]:
    if not Path(folder, "config.json").exists():
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as text:
            print(calibration_text(), file=text, flush=True)
            arguments = [
                f"--model-id={model_id}",
                f"--text={text.name}",
                f"--output={folder}",
                *flags,
            ]
            subprocess.run([sys.executable, "-m", "shardline", "quantize", *arguments], check=True)

    path = _hub.resolve(model_id, None, weights=True)
    floats = load(path, "float32", kernels="reference")
    int4, gptq = load(path, quantize="int4", kernels="cpu"), load(Path(folder), kernels="cpu")
    print_sizes(floats, gptq)
    models = {
        "int4": int4,
        "int4, float tables": with_tables(int4, gptq),
        "GPTQ": gptq,
        "GPTQ, 8-bit tables": load(Path(folder), quantize="int8", kernels="cpu"),
    }
    exact, scorers = scorer(floats), {name: scorer(model) for name, model in models.items()}
    results: dict[str, dict[str, float]] = {}
    for kind, held in HELD_OUT.items():
        ids = Tokenizer(path).encode(held, False)
        distances: dict[str, list[float]] = {name: [] for name in models}
        divergences: dict[str, list[float]] = {name: [] for name in models}
        for index in range(PASSAGES):
            passage = ids[index * (len(ids) // PASSAGES) :][:LENGTH]
            truth = exact(passage)
            for name, score in scorers.items():
                gap = truth - score(passage)
                distances[name].append(float(gap[range(LENGTH - 1), passage[1:]].abs().mean()))
                divergences[name].append(float((truth.exp() * gap).sum(1).mean()))
        results[kind] = {name: statistics.fmean(arguments) for name, arguments in distances.items()}
        for name, distance in results[kind].items():
            print(
                f"{kind:10}{name:20}distance {distance:.3f} "
                f"({distance / results[kind]['int4'] - 1:+.0%}), "
                f"KL {statistics.fmean(divergences[name]):.3f}",
                flush=True,
            )
    return results


if __name__ == "__main__":
    main(*sys.argv[1:])
