"""Flags that several commands share."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
HEARTBEAT_TIMEOUT = 10.0
RECOVERY_TIMEOUT = 300.0
TERMINATION_TIMEOUT = 90.0
PORT, GRPC_PORT = 3000, 50051
CONCURRENT_REQUESTS = 128
CUDA_MEMORY_FRACTION = 0.95
SHARED_FOLDER = Path("/dev/shm")


class Dtypes(enum.StrEnum):
    auto = "auto"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"


class ReduceDtypes(enum.StrEnum):
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


class Quantizations(enum.StrEnum):
    int4 = "int4"
    int8 = "int8"
    gptq = "gptq"
    awq = "awq"
    fp8 = "fp8"
    compressed_tensors = "compressed-tensors"


class KvCacheDtypes(enum.StrEnum):
    auto = "auto"
    fp8_e4m3fn = "fp8_e4m3fn"
    fp8_e5m2 = "fp8_e5m2"
    int8 = "int8"
    int4 = "int4"


class BackEnds(enum.StrEnum):
    auto = "auto"
    reference = "reference"
    cpu = "cpu"
    cuda = "cuda"


def flag(panel: str, help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel=panel, case_sensitive=False, **more)


def _count(panel: str, help: str, **more: Any) -> Any:
    return flag(panel, help, min=1, max=2**31 - 1, metavar="N", **more)


def _seconds(help: str, least: float = 0) -> Any:
    return flag("Recovery", help, min=least, max=86400, metavar="SECONDS")


def _file(help: str) -> Any:
    return flag("Between router and shards", help, dir_okay=False)


ModelId = Annotated[
    str, flag("Model", "A Hub id, a folder, a GGUF file, or a GGUF on the Hub as REPO:QUANT.")
]
Revision = Annotated[str | None, flag("Model", "A branch, tag or commit on the Hub.")]
Dtype = Annotated[Dtypes, flag("Model", "The type of float weights; auto keeps the checkpoint's.")]
Quantize = Annotated[
    Quantizations | None,
    flag(
        "Model", "int4 or int8 quantizes a float model while loading. Quantized ones need no flag."
    ),
]
KvCacheDtype = Annotated[
    KvCacheDtypes, flag("Model", "A smaller type holds more tokens; auto is 16-bit.")
]
Kernels = Annotated[
    BackEnds, flag("Model", "cpu is C++, cuda is Triton, reference is plain torch.")
]
Threads = Annotated[
    int | None,
    flag("Model", "Per shard. Default: one per core of its share.", min=1, max=1024, metavar="N"),
]

LoraAdapters = Annotated[
    str | None,
    flag("Adapters", "LoRAs and X-LoRAs, as NAME=PATH or a Hub id, with commas between."),
]
ControlVectors = Annotated[str | None, flag("Adapters", "GGUF files, listed in the same way.")]
AdapterMemory = Annotated[
    float | None,
    flag(
        "Adapters",
        "Their room on each device; the rest are swapped in. Default: 1024, or enough for four.",
        min=0.01,
        max=60000,
        metavar="MIB",
    ),
]
AdminKeyFile = Annotated[
    Path | None,
    flag(
        "Adapters",
        "Its key turns on loading while serving. Default: $SHARDLINE_ADMIN_KEY.",
        dir_okay=False,
    ),
]
AdapterFolder = Annotated[
    Path | None,
    flag(
        "Adapters", "All that such loading may read, besides the Hub.", exists=True, file_okay=False
    ),
]

Hostname = Annotated[str, flag("Addresses", "Where to listen; 0.0.0.0 is every address.")]
Port = Annotated[
    int, flag("Addresses", "For HTTP; 0 picks a free one.", min=0, max=65535, metavar="PORT")
]
GrpcPort = Annotated[
    int, flag("Addresses", "For gRPC; 0 picks a free one.", min=0, max=65535, metavar="PORT")
]

MaxTotalTokens = Annotated[
    int | None,
    _count("Limits", "Prompt plus reply. Default: the model's context, if memory allows."),
]
MaxInputTokens = Annotated[int | None, _count("Limits", "Default: one less than the total.")]
MaxBatchPrefillTokens = Annotated[
    int | None,
    flag(
        "Limits",
        "Tokens computed in one step. Default: 256, or 4096 on a GPU.",
        min=1,
        max=65536,
        metavar="N",
    ),
]
MaxConcurrentRequests = Annotated[int, _count("Limits", "Running plus waiting; more are refused.")]
KvCacheTokens = Annotated[
    int | None,
    _count("Limits", "The KV cache of each replica. Default: fits the device."),
]

CudaMemoryFraction = Annotated[
    float,
    flag(
        "Limits",
        "How much of a GPU's memory may be in use, by anyone.",
        min=0.05,
        max=1,
        metavar="FRACTION",
    ),
]

NumShard = Annotated[
    int | None,
    flag(
        "Sharding",
        "Shards to split the model over. Default: the visible GPUs, or 1.",
        min=1,
        max=1024,
        metavar="N",
    ),
]
ShardWeights = Annotated[
    str | None, flag("Sharding", "Proportions for unequal devices, such as 3,1.")
]
ReduceDtype = Annotated[
    ReduceDtypes, flag("Sharding", "The type in which shards send the parts of a sum.")
]
ShmDir = Annotated[
    Path, flag("Sharding", "A tmpfs. Shards that see the same one sum through it, others by gloo.")
]

HeartbeatTimeout = Annotated[
    float, _seconds("A shard that is silent or stuck for this long is hung.", 0.1)
]
RecoveryTimeout = Annotated[float, _seconds("How long requests wait while no replica is ready.")]
TerminationTimeout = Annotated[float, _seconds("How long open requests may go on after SIGTERM.")]

SecretFile = Annotated[
    Path | None, _file("Holds the secret that TCP needs. Default: $SHARDLINE_SHARD_SECRET.")
]
TlsCert = Annotated[Path | None, _file("This side's certificate for mutual TLS, as PEM.")]
TlsKey = Annotated[Path | None, _file("Its private key.")]
TlsCa = Annotated[Path | None, _file("The authority that signed the other side's certificate.")]

ParentFd = Annotated[int | None, typer.Option(hidden=True)]
