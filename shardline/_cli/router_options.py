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
from shardline_proto.text_files import FileError
from shardline_router.adapters.registry import AdapterOptions
from shardline_router.api.options import ApiOptions
from shardline_router.core.limits import (
    TGI_CAPS,
    Caps,
    default_max_connections,
    default_request_memory,
)
from shardline_router.engine.engine import EngineOptions
from shardline_router.engine.hosting import ModelOptions
from shardline_router.images.options import ImageOptions
from shardline_router.images.processors import takes_images
from shardline_router.replicas.pool import PoolOptions
from shardline_router.scheduling.sizing import LimitFlags
from shardline_router.serving.server import RouterOptions
from shardline_router.telemetry.calls import TraceOptions


def model_options(
    common: CommonFlags, flags: RouterFlags, link: LinkFlags, shards: list[Address]
) -> ModelOptions:
    """Downloads the model's tokenizer and config files, if it is on the Hub."""
    given = {
        field.name: value
        for field in dataclasses.fields(Caps)
        if (value := getattr(flags, field.name)) is not None
    }
    caps = Caps(**given)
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
            image_cache_mb=0 if common.text_only else flags.image_cache_mb,
            prefix_caching=not flags.no_prefix_caching,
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
    model = _hub.resolve(common.model_id, common.revision, weights=False, task=common.task.value)
    domains = (host.strip().lower() for host in (flags.allowed_media_domains or "").split(","))
    return ModelOptions(
        name=flags.served_model_name or common.model_id,
        path=model,
        task=common.task.value,
        tokenizer_settings=flags.tokenizer_config_path,
        chat_template=flags.chat_template,
        tool_format=flags.tool_format,
        engine=EngineOptions(
            caps,
            not flags.no_prefix_caching,
            not flags.disable_grammar_support,
            flags.grammar_timeout,
            not flags.ignore_generation_config,
            tgi_caps=dataclasses.replace(TGI_CAPS, **given),
            images=ImageOptions(
                tuple(filter(None, domains)),
                flags.max_images,
                flags.max_image_pixels,
                flags.max_image_tokens,
            ),
            model_sha=model.name if re.fullmatch("[0-9a-f]{40}", model.name) else None,
        ),
        pool=pool,
    )


def router_options(flags: RouterFlags, models: list[ModelOptions], is_list: bool) -> RouterOptions:
    """Reads only the flags that apply to the whole server."""
    if bool(flags.tls_cert) != bool(flags.tls_key):
        raise CommandError("TLS needs both --tls-cert and --tls-key")
    max_requests = [model.pool.limits.max_concurrent_requests for model in models]
    payload_limit = flags.payload_limit or (32 if any(map(_takes_images, models)) else 4) << 20
    request_memory = (flags.request_memory or 0) << 20
    origins = (part.strip() for text in flags.cors_allow_origin or () for part in text.split(","))
    api = ApiOptions(
        hostname=flags.hostname or "127.0.0.1",
        port=flags.port,
        grpc_port=flags.grpc_port,
        key=values.api_key(flags.api_key),
        keys_file=flags.api_keys_file,
        admin_key=values.secret(flags.admin_key_file, "SHARDLINE_ADMIN_KEY"),
        tls=(flags.tls_cert, flags.tls_key) if flags.tls_cert and flags.tls_key else None,
        cors_origins=[origin.rstrip("/").lower() for origin in origins if origin],
        max_request_bytes=payload_limit,
        max_connections=flags.max_connections or default_max_connections(sum(max_requests)),
        idle_seconds=flags.idle_timeout,
        response_store_bytes=flags.response_store_mb << 20,
        prefill_logprobs=flags.enable_prefill_logprobs,
    )
    return RouterOptions(
        models=models,
        is_list=is_list,
        graceful_termination_timeout=flags.graceful_termination_timeout,
        request_memory=request_memory or default_request_memory(max(max_requests), payload_limit),
        api=api,
        traces=TraceOptions(_endpoint(flags.otlp_endpoint), flags.otlp_service_name),
        dropped_log_lines=logs.dropped_lines,
    )


def _takes_images(model: ModelOptions) -> bool:
    with contextlib.suppress(FileError):  # The tokenizer reports it.
        return model.pool.limits.image_cache_mb != 0 and takes_images(model.path)
    return False


def _endpoint(text: str | None) -> str | None:
    if not text:
        return None
    url = text if "://" in text else f"http://{text}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise CommandError(f"--otlp-endpoint must be HOST:PORT or an http(s) URL, not {text!r}")
