"""Compares embedding all-MiniLM-L6-v2 through HTTP with the other ways to run it on a CPU.

Usage: python benchmarks/embeddings.py [--llama-server PROGRAM --converter SCRIPT]

sentence-transformers and ONNX Runtime's int8 run in this process, on batches sorted by length. The
servers get the texts unsorted. Every contestant tokenizes in its timed part, has the same threads,
and runs with the best of its settings. ONNX Runtime takes part if it is installed.
"""

import argparse
import base64
import contextlib
import importlib.util
import json
import random
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

from serving import serving
from shardline import _hub
from shardline._bench import servers
from shardline._bench.turns import take_turns
from shardline_shard.common import machine

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_INT8 = "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"
MAX_TOKENS = 256
BATCH_SIZES = 1, 4, 8, 16, 32, 64
# llama-server's file type, slots, and tokens in a batch.
LLAMA_SETTINGS = [("q8_0", 2, 256), ("q8_0", 8, 512), ("q8_0", 32, 2048), ("f16", 8, 512)]
TEXTS_PER_REQUEST, CONNECTIONS = 32, 4
SETTLE_SECONDS = 0.5  # for the last contestant's threads to stop spinning

Embed = Callable[[list[str]], np.ndarray]


class Run(NamedTuple):
    texts_per_second: float
    vectors: np.ndarray


def mixed_texts(tokenizer: Tokenizer, count: int) -> list[str]:
    """From queries of a few words to whole passages. None is too long for the model."""
    rng, texts = random.Random(0), []
    words = [
        word for text in topics.values() for word in text.split() if any(map(str.isalpha, word))
    ]
    while len(texts) < count:
        start = rng.randrange(len(words) - MAX_TOKENS)
        text = " ".join(words[start : start + 2 + int(rng.lognormvariate(3.4, 0.9))])
        if len(tokenizer.encode(text)) < MAX_TOKENS:
            texts.append(text)
    return texts


def through_http(url: str, texts: list[str]) -> np.ndarray:
    def post(first: int) -> list[np.ndarray]:
        body = {"input": texts[first : first + TEXTS_PER_REQUEST], "encoding_format": "base64"}
        request = urllib.request.Request(
            f"{url}/v1/embeddings", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request) as reply:
            items = sorted(json.load(reply)["data"], key=lambda item: item["index"])
        return [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in items]

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return np.concatenate(list(pool.map(post, range(0, len(texts), TEXTS_PER_REQUEST))))


def onnx_runtime(tokenizer: Tokenizer, threads: int) -> dict[str, Embed]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(
        hf_hub_download(*ONNX_INT8), options, ["CPUExecutionProvider"]
    )

    def embed(batch_size: int, texts: list[str]) -> np.ndarray:
        ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort([len(text) for text in ids]), []
        for first in range(0, len(order), batch_size):
            batch = [ids[index] for index in order[first : first + batch_size]]
            padded = np.array([text + [0] * (len(batch[-1]) - len(text)) for text in batch])
            mask = (padded != 0).astype(np.int64)
            inputs = {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask}
            sums = mask[:, None].astype(np.float32) @ session.run(None, inputs)[0]
            vectors.append(sums[:, 0])
        return unit(np.concatenate(vectors)[order.argsort()])

    return {f"batches of {size}": partial(embed, size) for size in BATCH_SIZES}


def llama_server(
    stack: contextlib.ExitStack, program: Path, converter: Path, folder: Path, threads: int
) -> dict[str, Embed]:
    files, choices = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
    for kind, slots, tokens in LLAMA_SETTINGS:
        if not (file := files / f"{kind}.gguf").exists():
            convert = [sys.executable, converter, folder, "--outtype", kind, "--outfile", file]
            done = subprocess.run(convert, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{converter} failed:\n{done.stderr[-2000:]}")
        command = [
            program.absolute(), "-m", file, "--host", "127.0.0.1", "--embeddings", "-t", threads,
            "-tb", threads, "-np", slots, "-c", slots * MAX_TOKENS, "-b", tokens, "-ub", tokens,
        ]  # fmt: skip
        url = stack.enter_context(servers.running(list(map(str, command))))
        choices[f"{kind}, {slots} slots, batches of {tokens} tokens"] = partial(through_http, url)
    return choices


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def timed(embed: Embed, texts: list[str]) -> Run:
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    vectors = embed(texts)
    return Run(len(texts) / (time.perf_counter() - start), vectors)


def speed(run: Run) -> float:
    return run.texts_per_second


def fastest(name: str, choices: dict[str, Embed], texts: list[str]) -> Embed:
    """Also warms each choice up."""
    speeds = {}
    for setting, embed in choices.items():
        embed(texts[:TEXTS_PER_REQUEST])
        speeds[setting] = speed(timed(embed, texts))
        print(f"  trial of {name}, {setting}: {speeds[setting]:.0f} texts/s", flush=True)
    return choices[max(speeds, key=speeds.__getitem__)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--texts", type=int, default=512)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--threads", type=int, default=machine.host_partition(0, 1)[1])
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py")
    args = parser.parse_args()
    if bool(args.llama_server) != bool(args.converter):
        parser.error("--llama-server and --converter go together")

    folder = _hub.resolve(MODEL, None, weights=True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    texts = mixed_texts(tokenizer, args.texts)
    lengths = [len(encoding) for encoding in tokenizer.encode_batch(texts)]
    print(
        f"{len(texts)} texts of {min(lengths)} to {max(lengths)} tokens, "
        f"{np.mean(lengths):.0f} on average; {args.threads} threads"
    )
    torch.set_num_threads(args.threads)
    encode = SentenceTransformer(str(folder), device="cpu").encode

    with contextlib.ExitStack() as stack:
        settings: dict[str, dict[str, Embed]] = {}
        for name, quantize in ("Shardline", None), ("Shardline int8", "int8"):
            server = serving(model_id=MODEL, quantize=quantize, threads=args.threads)
            settings[name] = {"defaults": partial(through_http, stack.enter_context(server))}
        settings["sentence-transformers"] = {
            f"batches of {size}": partial(encode, batch_size=size) for size in BATCH_SIZES[1:]
        }
        if importlib.util.find_spec("onnxruntime"):
            settings["ONNX Runtime int8"] = onnx_runtime(tokenizer, args.threads)
        if args.llama_server:
            settings["llama-server"] = llama_server(
                stack, args.llama_server, args.converter, folder, args.threads
            )
        best = {name: fastest(name, choices, texts) for name, choices in settings.items()}
        results = take_turns(best, args.turns, lambda name, _: timed(best[name], texts))

    expected = unit(results.runs["sentence-transformers"][0].vectors.astype(np.float64))
    for name, runs in results.runs.items():
        cosines = (unit(runs[0].vectors.astype(np.float64)) * expected).sum(1)
        speeds = results.values(name, speed)
        print(
            f"{name}: {results.median(name, speed):.0f} texts/s ({min(speeds):.0f} to "
            f"{max(speeds):.0f}), cosine {cosines.mean():.6f}, at least {cosines.min():.6f}"
        )
    for name in list(best)[2:]:
        ours = "Shardline" if name == "sentence-transformers" else "Shardline int8"
        print(f"{ours} / {name}: {results.ratio(ours, name, speed):.2f}x")


if __name__ == "__main__":
    main()
