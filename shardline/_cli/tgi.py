"""Lets `serve` take the flags and environment of TGI's launcher."""

import ipaddress
import logging
import os
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Annotated

import typer

from shardline._cli.flags import Quantizations, count, flag
from shardline._cli.groups import RouterFlags, ShardFlags
from shardline._errors import CommandError

log = logging.getLogger(__name__)

_PANEL = "TGI's names for flags"
_Ignored = Annotated[str | None, typer.Option(hidden=True)]
# TGI's --quantize values that we lack, and the closest that we have.
_NEAREST = {
    "marlin": None,  # a kernel, not a format
    "eetq": Quantizations.int8,
    "bitsandbytes": Quantizations.int8,
    "bitsandbytes-nf4": Quantizations.int4,
    "bitsandbytes-fp4": Quantizations.int4,
}
_FROM_ENVIRONMENT = """
    model_id revision port num_shard sharded dtype kv_cache_dtype quantize max_total_tokens
    max_input_tokens max_input_length max_batch_prefill_tokens max_batch_total_tokens max_batch_size
    max_concurrent_requests max_client_batch_size max_best_of max_stop_sequences max_top_n_tokens
    cuda_memory_fraction cuda_graphs payload_limit graceful_termination_timeout cors_allow_origin
    api_key speculate rope_scaling rope_factor tokenizer_config_path huggingface_hub_cache
    otlp_endpoint otlp_service_name json_output trust_remote_code disable_grammar_support
    enable_prefill_logprobs lora_adapters
"""
VARIABLES = {name: [name.upper()] for name in _FROM_ENVIRONMENT.split()}


@dataclass(frozen=True)
class Aliases:
    """TGI's flags that set something which has another name here."""

    sharded: Annotated[
        str | None, flag(_PANEL, "false means --num-shard 1.", metavar="true|false")
    ] = None
    max_input_length: Annotated[int | None, count(_PANEL, "The same as --max-input-tokens.")] = None
    max_batch_total_tokens: Annotated[
        int | None, count(_PANEL, "The same as --kv-cache-tokens.")
    ] = None
    huggingface_hub_cache: Annotated[
        Path | None, flag(_PANEL, "The folder for downloaded models.")
    ] = None


@dataclass(frozen=True)
class Ignored:
    """TGI's flags that are accepted with a warning. None of them would change a reply."""

    validation_workers: _Ignored = None
    waiting_served_ratio: _Ignored = None
    max_waiting_tokens: _Ignored = None
    shard_uds_path: _Ignored = None
    master_addr: _Ignored = None
    master_port: _Ignored = None
    weights_cache_override: _Ignored = None
    usage_stats: _Ignored = None
    watermark_gamma: _Ignored = None
    watermark_delta: _Ignored = None
    prometheus_port: _Ignored = None
    ngrok_authtoken: _Ignored = None
    ngrok_edge: _Ignored = None
    ngrok: Annotated[bool, typer.Option("--ngrok", hidden=True)] = False
    disable_custom_kernels: Annotated[
        bool, typer.Option("--disable-custom-kernels", hidden=True)
    ] = False
    env: Annotated[bool, typer.Option("--env", "-e", hidden=True)] = False
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", hidden=True)] = False

    def warn(self) -> None:
        for field in fields(self):
            if asdict(self)[field.name] not in (None, False):
                why = ": no code from a checkpoint ever runs" * (field.name == "trust_remote_code")
                log.warning("--%s is ignored%s", field.name.replace("_", "-"), why)


def translate(
    aliases: Aliases, router: RouterFlags, shards: ShardFlags
) -> tuple[RouterFlags, ShardFlags]:
    """Applies TGI's aliases to our flags, and to the variables that huggingface_hub reads."""
    if aliases.huggingface_hub_cache:
        os.environ["HF_HUB_CACHE"] = str(aliases.huggingface_hub_cache)
    if token := os.environ.get("HF_API_TOKEN"):
        os.environ.setdefault("HF_TOKEN", token)
    sharded = aliases.sharded and aliases.sharded.lower()
    if sharded not in (None, "true", "false"):
        raise CommandError(f"--sharded must be true or false, not {aliases.sharded!r}")
    if sharded == "false" and (shards.num_shard or 1) > 1:
        raise CommandError(f"--sharded is false, but --num-shard is {shards.num_shard}")
    uncached = os.environ.get("PREFIX_CACHING", "").lower() in ("0", "false")
    return replace(
        router,
        hostname=_hostname(router.hostname),
        max_input_tokens=router.max_input_tokens or aliases.max_input_length,
        kv_cache_tokens=router.kv_cache_tokens or aliases.max_batch_total_tokens,
        no_prefix_caching=router.no_prefix_caching or uncached,
    ), replace(shards, num_shard=1 if sharded == "false" else shards.num_shard)


def quantization(name: str | None) -> Quantizations | None:
    name = name and name.lower()
    if name in _NEAREST:
        log.warning("--quantize %s runs as %s", name, _NEAREST[name] or "the checkpoint's format")
        return _NEAREST[name]
    try:
        return Quantizations(name) if name else None
    except ValueError:
        known = ", ".join(Quantizations)
        raise CommandError(f"--quantize {name} is not supported; choose from {known}") from None


def _hostname(given: str | None) -> str | None:
    """$HOSTNAME counts only if it is an IP address: containers and shells set it to a name."""
    try:
        return str(ipaddress.ip_address(given or os.environ.get("HOSTNAME", "")))
    except ValueError:
        return os.environ.get("SHARDLINE_FALLBACK_HOSTNAME") or given
