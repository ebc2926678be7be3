"""Builds the router's options from its flags."""

import contextlib
import dataclasses
import re
from urllib.parse import urlsplit

from shardline import _hub
from shardline._cli import logs, values
from shardline._cli.groups import CommonFlags, LinkFlags, RouterFlags
from shardline._errors import CommandError
from shardline_proto.link import Address
from shardline_router.adapters.registry import AdapterOptions
from shardline_router.api.options import ApiOptions
from shardline_router.core.limits import (
    TGI_CAPS,
    Caps,
    default_max_connections,
    default_request_memory,
)
from shardline_router.engine.engine import EngineOptions
from shardline_router.replicas.pool import PoolOptions
from shardline_router.scheduling.sizing import LimitFlags
from shardline_router.serving.server import RouterOptions
from shardline_router.telemetry.calls import TraceOptions


def router_options(
    common: CommonFlags, flags: RouterFlags, link: LinkFlags, shards: list[Address]
) -> RouterOptions:
    if bool(flags.tls_cert) != bool(flags.tls_key):
        raise CommandError("TLS needs both --tls-cert and --tls-key")
    given = {
        field.name: value
        for field in dataclasses.fields(Caps)
        if (value := getattr(flags, field.name)) is not None
    }
    caps, max_requests = Caps(**given), common.max_concurrent_requests
    request_memory = (flags.request_memory or 0) << 20
    pool = PoolOptions(
        shards=shards,
        credentials=values.credentials(link),
        limits=LimitFlags(
            flags.max_input_tokens,
            flags.max_total_tokens,
            common.max_batch_prefill_tokens,
            common.max_concurrent_requests,
            flags.kv_cache_tokens,
            flags.max_batch_size,
            flags.speculate,
            flags.step_seconds,
        ),
        reduce_dtype=flags.reduce_dtype.value,
        heartbeat_timeout=common.heartbeat_timeout,
        recovery_timeout=flags.recovery_timeout,
        adapters=AdapterOptions(
            values.adapters(flags.lora_adapters, flags.control_vectors),
            int(flags.adapter_memory * 2**20) if flags.adapter_memory else None,
            values.secret(flags.admin_key_file, "SHARDLINE_ADMIN_KEY"),
            flags.adapter_folder,
        ),
        max_top_logprobs=caps.max_top_n_tokens,
    )
    model = _hub.resolve(common.model_id, common.revision, weights=False)
    origins = (part.strip() for text in flags.cors_allow_origin or () for part in text.split(","))
    api = ApiOptions(
        hostname=flags.hostname or "127.0.0.1",
        port=flags.port,
        grpc_port=flags.grpc_port,
        key=values.api_key(flags.api_key),
        tls=(flags.tls_cert, flags.tls_key) if flags.tls_cert and flags.tls_key else None,
        cors_origins=[origin.rstrip("/").lower() for origin in origins if origin],
        max_request_bytes=flags.payload_limit,
        max_connections=flags.max_connections or default_max_connections(max_requests),
        idle_seconds=flags.idle_timeout,
        response_store_bytes=flags.response_store_mb << 20,
        tgi_caps=dataclasses.replace(TGI_CAPS, **given),
        prefill_logprobs=flags.enable_prefill_logprobs,
        model_sha=model.name if re.fullmatch("[0-9a-f]{40}", model.name) else None,
    )
    return RouterOptions(
        model_id=flags.served_model_name or common.model_id,
        model=model,
        tokenizer_settings=flags.tokenizer_config_path,
        chat_template=flags.chat_template,
        tool_format=flags.tool_format,
        graceful_termination_timeout=flags.graceful_termination_timeout,
        api=api,
        engine=EngineOptions(
            caps,
            not flags.no_prefix_caching,
            not flags.disable_grammar_support,
            flags.grammar_timeout,
            request_memory or default_request_memory(max_requests, flags.payload_limit),
            not flags.ignore_generation_config,
        ),
        pool=pool,
        traces=TraceOptions(_endpoint(flags.otlp_endpoint), flags.otlp_service_name),
        dropped_log_lines=logs.dropped_lines,
    )


def _endpoint(text: str | None) -> str | None:
    if not text:
        return None
    url = text if "://" in text else f"http://{text}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise CommandError(f"--otlp-endpoint must be HOST:PORT or an http(s) URL, not {text!r}")
