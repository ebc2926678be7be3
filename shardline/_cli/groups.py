"""The flags that `serve` passes on, grouped by the process that receives them."""

import enum
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from shardline._cli import flags
from shardline._cli.flags import count, flag, seconds, switch
from shardline_proto.link import MAX_DRAFT_TOKENS
from shardline_router.images.options import ImageOptions


class Dtypes(enum.StrEnum):
    auto = "auto"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"


class ReduceDtypes(enum.StrEnum):
    auto = "auto"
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


class Tasks(enum.StrEnum):
    auto = "auto"
    generate = "generate"
    embed = "embed"
    classify = "classify"


class RopeScalings(enum.StrEnum):
    linear = "linear"
    dynamic = "dynamic"


# fmt: off
@dataclass(frozen=True)
class CommonFlags:
    """For both the router and the shards."""

    model_id: Annotated[str, flag(
        "Model", "The same as MODEL: a Hub id, a folder, a GGUF file, or a GGUF on the Hub as "
        "REPO:QUANT.",
    )] = flags.DEFAULT_MODEL
    revision: Annotated[str | None, flag("Model", "A branch, tag or commit on the Hub.")] = None
    task: Annotated[Tasks, flag(
        "Model", "What the model is for; a reranker classifies. auto goes by its files.",
    )] = Tasks.auto
    text_only: Annotated[bool, switch(
        "Images", "--text-only", "Do not load the model's vision tower, and refuse images.",
    )] = False
    max_batch_prefill_tokens: Annotated[int | None, flag(
        "Limits", "Max tokens in one step, prefill and decode together; capped at 65536. "
        "Default: 256, or 4096 on a GPU.",
        min=1, metavar="N", callback=lambda value: value and min(value, 65536),
    )] = None
    max_concurrent_requests: Annotated[int, count(
        "Limits", "Max running plus waiting requests; more are refused.",
    )] = 128
    heartbeat_timeout: Annotated[float, seconds(
        "Recovery", "A shard that is silent or stuck for this long counts as hung.", 0.1,
    )] = 10.0
    json_output: Annotated[bool, switch("Observability", "--json-output", "Log in JSON.")] = False


@dataclass(frozen=True)
class ShardFlags:
    draft_model: Annotated[str | None, flag(
        "Model", "A smaller model with the same tokenizer, for speculative decoding. "
        "It takes the same forms as --model-id.",
    )] = None
    dtype: Annotated[Dtypes, flag(
        "Model", "The type of float weights; auto keeps the checkpoint's.",
    )] = Dtypes.auto
    kv_cache_dtype: Annotated[KvCacheDtypes, flag(
        "Model", "The KV cache's type; a smaller one holds more tokens. auto is 16-bit.",
    )] = KvCacheDtypes.auto
    kernels: Annotated[BackEnds, flag(
        "Model", "The back end: cpu is C++, cuda is Triton, and reference is plain torch.",
    )] = BackEnds.auto
    threads: Annotated[int | None, count(
        "Model", "Threads per shard. Default: one for each of the shard's cores.", 1024,
    )] = None
    weight_cache_dir: Annotated[Path | None, flag(
        "Model", "Where --quantize keeps its result for the next start. "
        "Default: shardline/weights in $XDG_CACHE_HOME or ~/.cache.",
        envvar="SHARDLINE_WEIGHT_CACHE_DIR",
    )] = None
    weight_cache_gb: Annotated[float, flag(
        "Model", "The limit on that folder's size; 0 turns it off.", min=0, max=1e6, metavar="GB",
    )] = 50
    kv_offload_gb: Annotated[float, flag(
        "KV offload", "Host memory on each shard for blocks that the KV cache evicts.",
        min=0, max=1e6, metavar="GB",
    )] = 0
    kv_offload_dir: Annotated[Path | None, flag(
        "KV offload", "A folder that keeps cached prefixes on disk, even through a restart.",
    )] = None
    kv_offload_dir_gb: Annotated[float, flag(
        "KV offload", "The limit on that folder's size.", min=0, max=1e6, metavar="GB",
    )] = 20
    rope_scaling: Annotated[RopeScalings | None, flag(
        "Model", "Replaces the checkpoint's RoPE scaling; dynamic is refused.",
    )] = None
    rope_factor: Annotated[float | None, flag(
        "Model", "Extends the context by this factor, with linear RoPE scaling.",
        min=1, max=1024, metavar="FACTOR",
    )] = None
    cuda_memory_fraction: Annotated[float, flag(
        "Limits", "Max fraction of a GPU's memory in use, counting other processes.",
        min=0.05, max=1, metavar="FRACTION",
    )] = 0.95
    cuda_graphs: Annotated[str | None, flag(
        "Model", "0 turns CUDA graphs off. Other values are ignored: the shard picks the sizes.",
    )] = None
    deterministic: Annotated[bool, switch(
        "Model", "--deterministic", "On a GPU, give a seeded reply the same bits under any load, "
        "at some cost in speed. The cpu back end always does.",
    )] = False
    fp8_activations: Annotated[bool, switch(
        "Model", "--fp8-activations", "Multiply FP8 weights on FP8 tensor cores, with activations "
        "rounded to FP8. Needs compute capability 8.9.",
    )] = False
    num_shard: Annotated[int | None, count(
        "Sharding", "The tensor-parallel size. Default for serve: the visible GPUs, or 1.",
        1024,
    )] = None
    shard_weights: Annotated[str | None, flag(
        "Sharding", "Each shard's proportion of the model, for unequal devices, such as 3,1.",
    )] = None
    shm_dir: Annotated[Path, flag(
        "Sharding", "A tmpfs for all-reduce in shared memory. Shards not sharing it use gloo.",
    )] = Path("/dev/shm")


@dataclass(frozen=True)
class RouterFlags:
    served_model_name: Annotated[str | None, flag(
        "Model", "The model name that clients use. Default: --model-id.",
    )] = None
    tokenizer_config_path: Annotated[Path | None, flag(
        "Model", "Replaces the model's tokenizer_config.json, and so its chat template.",
        exists=True, dir_okay=False,
    )] = None
    chat_template: Annotated[Path | None, flag(
        "Model", "A Jinja file that replaces the model's chat template.",
        exists=True, dir_okay=False,
    )] = None
    ignore_generation_config: Annotated[bool, switch(
        "Model", "--ignore-generation-config",
        "On /v1, do not take unset sampling settings from the checkpoint.",
    )] = False
    tool_format: Annotated[str | None, flag(
        "Model", "The model's tool call format. Default: learned from its chat template.",
        callback=flags.check_tool_format,
    )] = None
    speculate: Annotated[int | None, count(
        "Model",
        "Max draft tokens per request and step. Default: 8 on a CPU or with a draft model, else 0.",
        MAX_DRAFT_TOKENS, minimum=0,
    )] = None

    lora_adapters: Annotated[str | None, flag(
        "Adapters", "A comma-separated list of LoRAs and X-LoRAs, each NAME=PATH or a Hub id.",
    )] = None
    control_vectors: Annotated[str | None, flag(
        "Adapters", "Control vectors in GGUF files, listed like --lora-adapters.",
    )] = None
    adapter_memory: Annotated[float | None, flag(
        "Adapters",
        "Memory for adapters on each device; those that do not fit are swapped in on demand. "
        "Default: 1024, or enough for four adapters.",
        min=0.01, max=60000, metavar="MIB",
    )] = None
    admin_key_file: Annotated[Path | None, flag(
        "Adapters", "A file with the admin key, which enables loading models and adapters while "
        "serving. Default: $SHARDLINE_ADMIN_KEY.",
        dir_okay=False,
    )] = None
    adapter_folder: Annotated[Path | None, flag(
        "Adapters", "The only local folder from which adapters may be loaded while serving.",
        exists=True, file_okay=False,
    )] = None

    model_folder: Annotated[Path | None, flag(
        "Several models", "The only local folder from which models may be loaded while serving.",
        exists=True, file_okay=False,
    )] = None

    allowed_media_domains: Annotated[str | None, flag(
        "Images", "A comma-separated list of the hosts that images may be fetched from; "
        "*.example.com allows the subdomains. Default: none, so images must come inline.",
    )] = None
    image_cache_mb: Annotated[int | None, count(
        "Images", "MiB on each shard for encoded images. Default: set by the model.", 1 << 20,
    )] = None
    max_images: Annotated[int, count(
        "Images", "Max images in a request, its history included.", 4096,
    )] = ImageOptions.max_images
    max_image_pixels: Annotated[int, count(
        "Images", "Max pixels in one image, before it is resized.",
    )] = ImageOptions.max_pixels
    max_image_tokens: Annotated[int | None, count(
        "Images", "Scale images down to about this many tokens each. "
        "Default: as the checkpoint says.",
    )] = None

    hostname: Annotated[str | None, flag(
        "Addresses", "Where to listen; 0.0.0.0 is every address. Default: 127.0.0.1.",
    )] = None
    port: Annotated[int, flag(
        "Addresses", "The HTTP port; 0 picks a free one.", min=0, max=65535, metavar="PORT",
    )] = flags.PORT
    grpc_port: Annotated[int, flag(
        "Addresses", "The gRPC port; 0 picks a free one.", min=0, max=65535, metavar="PORT",
    )] = flags.GRPC_PORT

    api_key: Annotated[str | None, flag(
        "Security", "Requires this bearer token. Default: $SHARDLINE_API_KEY.",
    )] = None
    api_keys_file: Annotated[Path | None, flag(
        "Security", "A YAML file of named keys, each with its own prefix cache and limits. "
        "It is read again when it changes.",
        dir_okay=False,
    )] = None
    tls_cert: Annotated[Path | None, flag(
        "Security", "A PEM certificate chain, for HTTP and gRPC.", dir_okay=False,
    )] = None
    tls_key: Annotated[Path | None, flag(
        "Security", "The private key of --tls-cert.", dir_okay=False,
    )] = None
    cors_allow_origin: Annotated[list[str] | None, flag(
        "Security", "An origin whose pages may call the API, or *. Repeatable. Default: none.",
    )] = None

    max_total_tokens: Annotated[int | None, count(
        "Limits", "Max prompt plus generated tokens in a request. "
        "Default: the model's context length, if memory allows.",
    )] = None
    max_input_tokens: Annotated[int | None, count(
        "Limits", "Max prompt tokens in a request. Default: --max-total-tokens minus 1.",
    )] = None
    kv_cache_tokens: Annotated[int | None, count(
        "Limits", "Each replica's KV cache size, in tokens. Default: set by the free memory.",
    )] = None
    max_batch_size: Annotated[int | None, count(
        "Limits", "Max requests that run at once in a replica. Default: as many as fit.",
    )] = None
    step_seconds: Annotated[float | None, seconds(
        "Limits", "The target duration of a step that mixes prefill with decode; prefill chunks "
        "shrink to meet it. 0 turns this off. Default: 0.05, or up to 0.25 on a slow device.",
    )] = None
    max_client_batch_size: Annotated[int | None, count(
        "Limits", "Max prompts in one request. Default: --max-concurrent-requests.",
    )] = None
    max_best_of: Annotated[int | None, count(
        "Limits", "Max best_of. Default: --max-concurrent-requests; 2 on TGI's routes.",
    )] = None
    max_stop_sequences: Annotated[int | None, count(
        "Limits", "Max stop strings in a request. Default: 32; 4 on TGI's routes.",
        1024, minimum=0,
    )] = None
    max_top_n_tokens: Annotated[int | None, count(
        "Limits", "Max top logprobs per token. Default: 20; 5 on TGI's routes.", 256, minimum=0,
    )] = None
    payload_limit: Annotated[int | None, count(
        "Limits", "Max bytes in a request. Default: 4 MiB, or 32 if a model takes images.",
    )] = None
    response_store_mb: Annotated[int, count(
        "Limits", "MiB for the responses that `previous_response_id` continues. 0 stores none.",
        minimum=0,
    )] = 128
    request_memory: Annotated[int | None, count(
        "Limits", "MiB of the router's memory for all open requests and replies. Default: 384.",
        minimum=16,
    )] = None
    max_connections: Annotated[int | None, count(
        "Limits", "Max connections per port. "
        "Default: 1024, or twice --max-concurrent-requests.",
        minimum=16,
    )] = None
    idle_timeout: Annotated[float, seconds(
        "Limits", "How long a client may take to send a request, or may pause reading a reply.", 1,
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
        "Limits", "--no-prefix-caching", "Do not share KV blocks between calls.",
    )] = False

    otlp_endpoint: Annotated[str | None, flag(
        "Observability", "Where traces go: HOST:4317 for gRPC, or a URL that ends in /v1/traces.",
    )] = None
    otlp_service_name: Annotated[str, flag(
        "Observability", "The router's service name in traces; shards append -shard.",
    )] = "shardline"

    reduce_dtype: Annotated[ReduceDtypes, flag(
        "Sharding", "The type in which shards send their tensors for an all-reduce. "
        "auto is the model's 16-bit type on the cuda back end, and float32 on the others.",
    )] = ReduceDtypes.auto
    recovery_timeout: Annotated[float, seconds(
        "Recovery", "How long requests wait while no replica is ready.",
    )] = 300.0
    graceful_termination_timeout: Annotated[float, seconds(
        "Recovery", "How long open requests may go on after SIGTERM.",
    )] = 90.0
# fmt: on


@dataclass(frozen=True)
class LinkFlags:
    """Secures the link between router and shards. `serve` uses private sockets instead."""

    shard_secret_file: flags.SecretFile = None
    shard_tls_cert: flags.TlsCert = None
    shard_tls_key: flags.TlsKey = None
    shard_tls_ca: flags.TlsCa = None


@dataclass(frozen=True)
class RouterCommandFlags:
    """All that `router` is given."""

    common: CommonFlags
    router: RouterFlags
    link: LinkFlags
    shards: str | None
    num_shard: int
    parent_fd: int | None


def _names(text: str) -> frozenset[str]:
    return frozenset(f"--{name}" for name in text.split())


# These cannot differ between the models of one server.
SERVER_WIDE = _names("""
    hostname port grpc-port api-key admin-key-file tls-cert tls-key cors-allow-origin payload-limit
    request-memory response-store-mb max-connections idle-timeout enable-prefill-logprobs
    adapter-folder model-folder allowed-media-domains huggingface-hub-cache json-output
    otlp-endpoint otlp-service-name heartbeat-timeout graceful-termination-timeout
    api-keys-file shard-secret-file shard-tls-cert shard-tls-key shard-tls-ca
""")
# These describe one checkpoint, so one that the admin API loads does not inherit them.
PER_CHECKPOINT = _names("""
    model-id revision served-model-name task draft-model tokenizer-config-path chat-template
    tool-format lora-adapters control-vectors rope-scaling rope-factor shards
""")
