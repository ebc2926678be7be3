"""Prints the versions and the GPUs as JSON. It runs as a script, in the temporary environment."""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys

# Modules that come from the machine's own Python, unless `make gpu-wheels` was asked for them.
FROM_THE_MACHINE = (
    "aiohttp", "anyio", "click", "h11", "huggingface_hub", "hypothesis", "jinja2", "numpy", "peft",
    "prometheus_client", "psutil", "pytest", "pytest_timeout", "requests", "rich", "safetensors",
    "tokenizers", "torch", "transformers", "triton", "typer", "uvloop", "xdist",
)  # fmt: skip
FROM_THE_WHEELS = (
    "gguf", "grpc_health", "httptools", "llguidance", "opentelemetry", "uvicorn", "xxhash",
)  # fmt: skip


def first_line(*command: str) -> str:
    with contextlib.suppress(OSError, IndexError, subprocess.SubprocessError):
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
        return done.stdout.splitlines()[0]
    return "unknown"


def main() -> None:
    for modules, advice in (
        (FROM_THE_MACHINE, "name a Python that has them with PYTHON="),
        (FROM_THE_WHEELS, "run `make gpu-wheels` where there is a network, and copy wheels/ here"),
    ):
        if missing := [name for name in modules if not importlib.util.find_spec(name)]:
            sys.exit(f"error: this Python lacks {', '.join(missing)}; {advice}")
    torch = importlib.import_module("torch")
    if torch.cuda.is_available():
        cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
        free_bytes = torch.cuda.mem_get_info()[0]
    elif os.environ.get("TRITON_INTERPRET") == "1":
        cards, free_bytes = [], 0
    else:
        sys.exit(f"error: torch {torch.__version__} sees no GPU")

    version = importlib.metadata.version
    commit = first_line("git", "describe", "--always", "--dirty")
    gpus = [f"{c.name} (sm_{c.major}{c.minor}, {c.total_memory / 2**30:.0f} GiB)" for c in cards]
    facts = {
        "Shardline": f"{version('shardline')}, commit {commit}",
        "GPUs": ", ".join(gpus) or "none: Triton's interpreter",
        "driver": first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "system": f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores",
        "Python": platform.python_version(),
        "torch": f"{torch.__version__}, CUDA {torch.version.cuda}",
        **{name: version(name) for name in ("triton", "transformers", "grpcio")},
    }
    print(json.dumps({"facts": facts, "free_bytes": free_bytes}))


if __name__ == "__main__":
    main()
