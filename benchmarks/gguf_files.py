"""Compares GGUF files of the default model with --quantize int4.

Usage: python benchmarks/gguf_files.py FILE...
"""

import contextlib
import sys
from pathlib import Path

from serving import race, serving
from shardline import _hub
from shardline._cli.flags import DEFAULT_MODEL


def main(*files: str) -> None:
    with contextlib.ExitStack() as stack:
        urls = {"int4": stack.enter_context(serving(quantize="int4"))}
        urls |= {Path(file).name: stack.enter_context(serving(model_id=file)) for file in files}
        for workload in ("single", "prefill"):
            race(workload, _hub.resolve(DEFAULT_MODEL, None, weights=False), urls)


if __name__ == "__main__":
    main(*sys.argv[1:])
