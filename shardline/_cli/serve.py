from typing import Annotated

from shardline import _hub
from shardline._cli import flags, values
from shardline._cli.flags import flag
from shardline._launcher.gpus import visible_gpus
from shardline._launcher.supervisor import Launch, supervise


def serve(
    model_id: flags.ModelId = flags.DEFAULT_MODEL,
    revision: flags.Revision = None,
    dtype: flags.Dtype = flags.Dtypes.auto,
    quantize: flags.Quantize = None,
    kv_cache_dtype: flags.KvCacheDtype = flags.KvCacheDtypes.auto,
    kernels: flags.Kernels = flags.BackEnds.auto,
    threads: flags.Threads = None,
    lora_adapters: flags.LoraAdapters = None,
    control_vectors: flags.ControlVectors = None,
    adapter_memory: flags.AdapterMemory = None,
    admin_key_file: flags.AdminKeyFile = None,
    adapter_folder: flags.AdapterFolder = None,
    hostname: flags.Hostname = "127.0.0.1",
    port: flags.Port = flags.PORT,
    grpc_port: flags.GrpcPort = flags.GRPC_PORT,
    max_total_tokens: flags.MaxTotalTokens = None,
    max_input_tokens: flags.MaxInputTokens = None,
    max_batch_prefill_tokens: flags.MaxBatchPrefillTokens = None,
    max_concurrent_requests: flags.MaxConcurrentRequests = flags.CONCURRENT_REQUESTS,
    kv_cache_tokens: flags.KvCacheTokens = None,
    cuda_memory_fraction: flags.CudaMemoryFraction = flags.CUDA_MEMORY_FRACTION,
    num_shard: flags.NumShard = None,
    shard_weights: flags.ShardWeights = None,
    reduce_dtype: flags.ReduceDtype = flags.ReduceDtypes.float32,
    shm_dir: flags.ShmDir = flags.SHARED_FOLDER,
    replicas: Annotated[
        int, flag("Sharding", "Copies of the model.", min=1, max=256, metavar="N")
    ] = 1,
    max_restarts: Annotated[
        int,
        flag("Recovery", "Of one shard, with no step finished between them.", min=0, metavar="N"),
    ] = 5,
    heartbeat_timeout: flags.HeartbeatTimeout = flags.HEARTBEAT_TIMEOUT,
    recovery_timeout: flags.RecoveryTimeout = flags.RECOVERY_TIMEOUT,
    graceful_termination_timeout: flags.TerminationTimeout = flags.TERMINATION_TIMEOUT,
) -> None:
    """Serve a model: start a router and its shards, and restart shards that fail."""
    if not (num_shard or shard_weights or kernels == flags.BackEnds.cpu):
        num_shard = max(1, visible_gpus() // replicas)
    count = len(values.proportions(num_shard, shard_weights))
    folder = _hub.resolve(model_id, revision, weights=True)
    both = {
        "model_id": folder,
        "heartbeat_timeout": heartbeat_timeout,
        "max_batch_prefill_tokens": max_batch_prefill_tokens,
        "max_concurrent_requests": max_concurrent_requests,
    }
    router = {
        "served_model_name": model_id,
        "lora_adapters": lora_adapters,
        "control_vectors": control_vectors,
        "adapter_memory": adapter_memory,
        "admin_key_file": admin_key_file,
        "adapter_folder": adapter_folder,
        "hostname": hostname,
        "port": port,
        "grpc_port": grpc_port,
        "max_total_tokens": max_total_tokens,
        "max_input_tokens": max_input_tokens,
        "kv_cache_tokens": kv_cache_tokens,
        "reduce_dtype": reduce_dtype,
        "recovery_timeout": recovery_timeout,
        "graceful_termination_timeout": graceful_termination_timeout,
    }
    shard = {
        "dtype": dtype,
        "quantize": quantize,
        "kv_cache_dtype": kv_cache_dtype,
        "kernels": kernels,
        "threads": threads,
        "cuda_memory_fraction": cuda_memory_fraction,
        "num_shard": count,
        "shard_weights": shard_weights,
        "shm_dir": shm_dir,
    }
    supervise(Launch(both | router, both | shard, count, replicas, max_restarts, heartbeat_timeout))
