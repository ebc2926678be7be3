"""Times the first token of a reply about a new image, against transformers in this process.

Usage: python benchmarks/images.py [--model ID] [--threads N] [--size WIDTH HEIGHT] [--quantize Q]

Each contestant starts from the same JPEG, so its time includes decoding and resizing. Shardline's
also includes HTTP. transformers runs in float32 and in bfloat16, and the faster one counts.
"""

import argparse
import base64
import io
import json
import os
import time
import urllib.request
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from serving import serving
from shardline import _hub
from shardline._bench.turns import take_turns

QUESTION = "Describe this image."
TOP = 5
DTYPES = {"transformers, float32": torch.float32, "transformers, bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class FirstToken:
    seconds: float
    prompt_tokens: int
    top_logprobs: list[float]


def photo(size: tuple[int, int], seed: int) -> bytes:
    """Smooth blotches with grain, which a JPEG compresses about as well as a photograph."""
    random = np.random.default_rng(seed)
    blotches = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8)).resize(size)
    grain = Image.fromarray(random.integers(0, 256, (size[1], size[0], 3), np.uint8))
    Image.blend(blotches, grain, 0.1).save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def ask_shardline(url: str, parts: list[str | bytes]) -> FirstToken:
    start, content = time.perf_counter(), []
    for part in parts:
        if isinstance(part, str):
            content.append({"type": "text", "text": part})
        else:
            inline = f"data:image/jpeg;base64,{base64.b64encode(part).decode()}"
            content.append({"type": "image_url", "image_url": {"url": inline}})
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions",
        json.dumps(body | {"logprobs": True, "top_logprobs": TOP}).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request) as response:
        reply = json.load(response)
    top = [
        entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    ]
    return FirstToken(time.perf_counter() - start, reply["usage"]["prompt_tokens"], top)


@torch.inference_mode()
def ask_transformers(model: Any, processor: Any, jpeg: bytes) -> FirstToken:
    start = time.perf_counter()
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    chat = [{"role": "user", "content": content}]
    inputs = processor(
        text=processor.apply_chat_template(chat, add_generation_prompt=True),
        images=[Image.open(io.BytesIO(jpeg))],
        add_special_tokens=False,
        return_tensors="pt",
    )
    logits = model(**inputs, logits_to_keep=1).logits[0, -1]
    top = logits.float().log_softmax(0).topk(TOP).values.tolist()
    return FirstToken(time.perf_counter() - start, inputs["input_ids"].shape[1], top)


def race(folder: Path, url: str, size: tuple[int, int], turns: int) -> None:
    processor = transformers.AutoProcessor.from_pretrained(folder)
    models = {
        name: transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
        for name, dtype in DTYPES.items()
    }
    photos = [photo(size, seed) for seed in range(turns + 1)]

    def run(name: str, turn: int) -> FirstToken:
        if name in models:
            return ask_transformers(models[name], processor, photos[turn])
        return ask_shardline(url, [photos[turn], QUESTION])

    contestants, seconds = ["Shardline", *models], attrgetter("seconds")
    for name in contestants:
        run(name, turns)  # to warm up, on a photo that no turn uses
    results = take_turns(contestants, turns, run)
    truth = results.runs["transformers, float32"]
    for name, runs in results.runs.items():
        error = max(
            np.abs(np.subtract(ours.top_logprobs, theirs.top_logprobs)).max()
            for ours, theirs in zip(runs, truth, strict=True)
        )
        print(
            f"{name}: {results.median(name, seconds):.2f} s for {runs[0].prompt_tokens} tokens; "
            f"its top {TOP} logprobs are within {error:.4f} of float32's"
        )
    best = min(models, key=lambda name: results.median(name, seconds))
    print(f"Shardline is {results.ratio(best, 'Shardline', seconds):.2f}x as fast as {best}")

    last = photos[turns - 1]
    again = ask_shardline(url, [last, "What colour is there most of?"])
    print(f"a second question about an image: {again.seconds:.3f} s")
    moved = ask_shardline(url, ["Look closely.", last, QUESTION])
    print(f"that image after other text, with no prefix hit: {moved.seconds:.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 768))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--quantize")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    transformers.logging.disable_progress_bar()
    folder = _hub.resolve(args.model, None, weights=True)
    flags = {"quantize": args.quantize} if args.quantize else {}
    with serving(model_id=folder, threads=args.threads, kernels="cpu", **flags) as url:
        race(folder, url, tuple(args.size), args.turns)


if __name__ == "__main__":
    main()
