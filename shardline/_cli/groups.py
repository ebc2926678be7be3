"""The flags that `serve` passes on, by who gets them."""

import enum
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from shardline._cli import flags
from shardline._cli.flags import count, flag, seconds, switch


class Dtypes(enum.StrEnum):
    auto = "auto"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"


class ReduceDtypes(enum.StrEnum):
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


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


class RopeScalings(enum.StrEnum):
    linear = "linear"
    dynamic = "dynamic"


class ToolFormats(enum.StrEnum):
    hermes = "hermes"
    llama3 = "llama3"
    mistral = "mistral"
    minimax_m2 = "minimax-m2"
    gpt_oss = "gpt-oss"


# fmt: off
@dataclass(frozen=True)
class Common:
    model_id: Annotated[str, flag(
        "Model", "A Hub id, a folder, a GGUF file, or a GGUF on the Hub as REPO:QUANT.",
    )] = flags.DEFAULT_MODEL
    revision: Annotated[str | None, flag("Model", "A branch, tag or commit on the Hub.")] = None
    max_batch_prefill_tokens: Annotated[int | None, flag(
        "Limits", "Tokens computed in one step, up to 65536. Default: 256, or 4096 on a GPU.",
        min=1, metavar="N", callback=lambda value: value and min(value, 65536),
    )] = None
    max_concurrent_requests: Annotated[int, count(
        "Limits", "Running plus waiting; more are refused.",
    )] = 128
    heartbeat_timeout: Annotated[float, seconds(
        "Recovery", "A shard that is silent or stuck for this long is hung.", 0.1,
    )] = 10.0
    json_output: Annotated[bool, switch("Observability", "--json-output", "Log in JSON.")] = False


@dataclass(frozen=True)
class ForShards:
    draft_model: Annotated[str | None, flag(
        "Model", "A smaller model with the same tokenizer, to guess tokens. Named as --model-id.",
    )] = None
    dtype: Annotated[Dtypes, flag(
        "Model", "The type of float weights; auto keeps the checkpoint's.",
    )] = Dtypes.auto
    kv_cache_dtype: Annotated[KvCacheDtypes, flag(
        "Model", "A smaller type holds more tokens; auto is 16-bit.",
    )] = KvCacheDtypes.auto
    kernels: Annotated[BackEnds, flag(
        "Model", "cpu is C++, cuda is Triton, reference is plain torch.",
    )] = BackEnds.auto
    threads: Annotated[int | None, count(
        "Model", "Per shard. Default: one per core of its share.", 1024,
    )] = None
    rope_scaling: Annotated[RopeScalings | None, flag(
        "Model", "Replaces the checkpoint's; dynamic is refused.",
    )] = None
    rope_factor: Annotated[float | None, flag(
        "Model", "Stretches the context by this, linearly.", min=1, max=1024, metavar="FACTOR",
    )] = None
    cuda_memory_fraction: Annotated[float, flag(
        "Limits", "How much of a GPU's memory may be in use, by anyone.",
        min=0.05, max=1, metavar="FRACTION",
    )] = 0.95
    cuda_graphs: Annotated[str | None, flag(
        "Model", "0 turns graphs off. Other sizes are ignored; the shard picks them.",
    )] = None
    num_shard: Annotated[int | None, count(
        "Sharding", "Shards to split the model over. Default of serve: the visible GPUs, or 1.",
        1024,
    )] = None
    shard_weights: Annotated[str | None, flag(
        "Sharding", "Proportions for unequal devices, such as 3,1.",
    )] = None
    shm_dir: Annotated[Path, flag(
        "Sharding", "A tmpfs. Shards that see the same one sum through it, others by gloo.",
    )] = Path("/dev/shm")


@dataclass(frozen=True)
class ForRouter:
    served_model_name: Annotated[str | None, flag(
        "Model", "What clients call the model. Default: --model-id.",
    )] = None
    tokenizer_config_path: Annotated[Path | None, flag(
        "Model", "Replaces the model's tokenizer_config.json, and so its chat template.",
        exists=True, dir_okay=False,
    )] = None
    tool_format: Annotated[ToolFormats | None, flag(
        "Model", "How it writes tool calls. Default: as its chat template does.",
    )] = None
    speculate: Annotated[int | None, count(
        "Model", "The most tokens to guess ahead in a step. Default: 0, or 8 with a draft model.",
        32, least=0,
    )] = None

    lora_adapters: Annotated[str | None, flag(
        "Adapters", "LoRAs and X-LoRAs, as NAME=PATH or a Hub id, with commas between.",
    )] = None
    control_vectors: Annotated[str | None, flag(
        "Adapters", "GGUF files, listed in the same way.",
    )] = None
    adapter_memory: Annotated[float | None, flag(
        "Adapters",
        "Their room on each device; the rest are swapped in. Default: 1024, or enough for four.",
        min=0.01, max=60000, metavar="MIB",
    )] = None
    admin_key_file: Annotated[Path | None, flag(
        "Adapters", "Its key turns on loading while serving. Default: $SHARDLINE_ADMIN_KEY.",
        dir_okay=False,
    )] = None
    adapter_folder: Annotated[Path | None, flag(
        "Adapters", "All that such loading may read, besides the Hub.",
        exists=True, file_okay=False,
    )] = None

    hostname: Annotated[str | None, flag(
        "Addresses", "Where to listen; 0.0.0.0 is every address. Default: 127.0.0.1.",
    )] = None
    port: Annotated[int, flag(
        "Addresses", "For HTTP; 0 picks a free one.", min=0, max=65535, metavar="PORT",
    )] = flags.PORT
    grpc_port: Annotated[int, flag(
        "Addresses", "For gRPC; 0 picks a free one.", min=0, max=65535, metavar="PORT",
    )] = flags.GRPC_PORT

    api_key: Annotated[str | None, flag(
        "Security", "Requires this bearer token. Default: $SHARDLINE_API_KEY.",
    )] = None
    tls_cert: Annotated[Path | None, flag(
        "Security", "A PEM certificate chain, for HTTP and gRPC.", dir_okay=False,
    )] = None
    tls_key: Annotated[Path | None, flag("Security", "Its private key.", dir_okay=False)] = None
    cors_allow_origin: Annotated[list[str] | None, flag(
        "Security", "An origin whose pages may call the API, or *. Repeatable. Default: none.",
    )] = None

    max_total_tokens: Annotated[int | None, count(
        "Limits", "Prompt plus reply. Default: the model's context, if memory allows.",
    )] = None
    max_input_tokens: Annotated[int | None, count(
        "Limits", "Default: one less than the total.",
    )] = None
    kv_cache_tokens: Annotated[int | None, count(
        "Limits", "The KV cache of each replica. Default: fits the device.",
    )] = None
    max_batch_size: Annotated[int | None, count(
        "Limits", "Requests that run at once in a replica. Default: as many as fit.",
    )] = None
    step_seconds: Annotated[float, seconds(
        "Limits", "While others stream, prompts are read in steps about this long; 0 is any.",
    )] = 0.25
    max_client_batch_size: Annotated[int | None, count(
        "Limits", "Prompts in one request. Default: --max-concurrent-requests.",
    )] = None
    max_best_of: Annotated[int | None, count(
        "Limits", "Default: --max-concurrent-requests; 2 on TGI's routes.",
    )] = None
    max_stop_sequences: Annotated[int | None, count(
        "Limits", "Default: 32; 4 on TGI's routes.", 1024, least=0,
    )] = None
    max_top_n_tokens: Annotated[int | None, count(
        "Limits", "Top logprobs. Default: 20; 5 on TGI's routes.", 256, least=0,
    )] = None
    payload_limit: Annotated[int, count("Limits", "Bytes in a request.")] = 4 << 20
    request_memory: Annotated[int | None, count(
        "Limits", "MiB of the router's memory for all open requests and replies. Default: 384.",
        least=16,
    )] = None
    max_connections: Annotated[int | None, count(
        "Limits", "On each port. Default: 1024, or twice --max-concurrent-requests.", least=16,
    )] = None
    idle_timeout: Annotated[float, seconds(
        "Limits", "How long a client may take to send a request, or to read on.", 1,
    )] = 75.0
    grammar_timeout: Annotated[float, seconds(
        "Limits", "How long a schema or grammar may take to compile.", 0.001,
    )] = 5.0
    disable_grammar_support: Annotated[bool, switch(
        "Limits", "--disable-grammar-support", "Refuse structured output and forced tool calls.",
    )] = False
    enable_prefill_logprobs: Annotated[bool, switch(
        "Limits", "--enable-prefill-logprobs", "Let TGI's decoder_input_details score prompts.",
    )] = False
    no_prefix_caching: Annotated[bool, switch(
        "Limits", "--no-prefix-caching", "Share no KV cache between calls.",
    )] = False

    otlp_endpoint: Annotated[str | None, flag(
        "Observability", "Where traces go: HOST:4317 for gRPC, or a URL that ends in /v1/traces.",
    )] = None
    otlp_service_name: Annotated[str, flag(
        "Observability", "The router's; shards add -shard.",
    )] = "shardline"

    reduce_dtype: Annotated[ReduceDtypes, flag(
        "Sharding", "The type in which shards send the parts of a sum.",
    )] = ReduceDtypes.float32
    recovery_timeout: Annotated[float, seconds(
        "Recovery", "How long requests wait while no replica is ready.",
    )] = 300.0
    graceful_termination_timeout: Annotated[float, seconds(
        "Recovery", "How long open requests may go on after SIGTERM.",
    )] = 90.0
# fmt: on


@dataclass(frozen=True)
class Link:
    """Not for `serve`, whose sockets are private."""

    shard_secret_file: flags.SecretFile = None
    shard_tls_cert: flags.TlsCert = None
    shard_tls_key: flags.TlsKey = None
    shard_tls_ca: flags.TlsCa = None
