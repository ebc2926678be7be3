"""What a router prints once it is ready."""

import json
import shlex
from typing import Any

from shardline_proto import shard_pb2 as pb
from shardline_proto.link import Address
from shardline_router.engine.engine import Engine
from shardline_router.serving.server import Router


def banner(server: Router, has_key: bool) -> str:
    engines, listeners = list(server.models), server.listeners
    http, scheme = listeners.http, listeners.scheme
    local = Address("localhost", http.port) if http.host in ("0.0.0.0", "::") else http
    key = ' -H "authorization: Bearer $KEY"' * has_key
    examples: dict[str, str] = {}  # one for each route
    for engine in engines:
        route, body = _example(engine)
        named = {"model": engine.model_id} if len(engines) > 1 else {}
        data = shlex.quote(json.dumps(named | body))
        examples.setdefault(route, f"  curl {scheme}://{local}{route}{key} -d {data}")
    lines = [
        *map(_describe, engines),
        f"  HTTP  {scheme}://{http}, with a playground for browsers, and /docs",
        f"  gRPC  {listeners.grpc}",
        "Try:",
        *examples.values(),
    ]
    return "\n" + "\n".join(lines) + "\n"


def _describe(engine: Engine) -> str:
    if engine.pool.model_info is None:
        return f"Not serving {engine.model_id} yet: {engine.unready}"
    info, limits = engine.model_info.info, engine.model_info.limits
    devices = f"{len(info.proportions)} x {info.kernels}"
    if engine.task == pb.GENERATE:
        detail = (
            f"context {limits.max_total_tokens} tokens, KV cache {limits.kv_cache_tokens} tokens"
        )
        detail += ", takes images" * engine.takes_images
    else:
        verb = "embeds" if engine.task == pb.EMBED else "scores"
        detail = f"{verb} inputs of up to {limits.max_input_tokens} tokens"
    return f"Serving {engine.model_id}: {info.quantization or info.dtype} on {devices}\n  {detail}"


def _example(engine: Engine) -> tuple[str, dict[str, Any]]:
    if engine.task == pb.EMBED:
        return "/v1/embeddings", {"input": "Hello"}
    if engine.task == pb.CLASSIFY:
        return "/v1/rerank", {"query": "A fruit", "documents": ["Hammer", "Apple"]}
    if engine.tokenizer.template:
        messages = [{"role": "user", "content": "Hello"}]
        return "/v1/chat/completions", {"messages": messages, "max_tokens": 64}
    return "/v1/completions", {"prompt": "Hello", "max_tokens": 64}
