import json
from typing import Annotated

from shardline._cli import flags
from shardline._cli.bench import WORKLOAD_NAMES, AsJson, Workloads
from shardline._cli.flags import flag
from shardline._cli.groups import KvCacheDtypes
from shardline._cli.interrupts import interruptible


def profile(
    model_id: Annotated[
        str, flag("Model", "A Hugging Face id, a folder or a GGUF file.")
    ] = flags.DEFAULT_MODEL,
    quantize: flags.Quantize = None,
    kv_cache_dtype: Annotated[
        KvCacheDtypes, flag("Model", "The KV cache's type.")
    ] = KvCacheDtypes.auto,
    threads: Annotated[
        int | None, flag("Model", "CPU threads. Default: all cores.", min=1, max=1024)
    ] = None,
    workloads: Workloads = WORKLOAD_NAMES,
    as_json: AsJson = False,
) -> None:
    """Time each operation of a CPU step, and compare it with this machine's peak rates."""
    from shardline import _hub
    from shardline._bench import report
    from shardline._bench.workloads import named

    chosen = named(workloads)
    path = _hub.resolve(model_id, None, weights=True)

    with interruptible():
        from shardline._bench.profile import run
        from shardline_shard.common import machine

        threads = threads or machine.host_partition(0, 1)[1]
        result = run(path, quantize, kv_cache_dtype, threads, chosen)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        report.print_profile(result)
