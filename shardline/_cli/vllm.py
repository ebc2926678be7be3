"""Translates the flags of `vllm serve` into ours. docs/migrating.md lists them for users."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, TypeAlias

# Our flags, by name. True turns a switch on, and None asks for a flag's default.
Settings: TypeAlias = Mapping[str, str | list[str] | bool | None]


@dataclass(frozen=True)
class Flag:
    """`translate` gets the flag's values. It returns the settings that they stand for, or the
    reason why they need none. It raises ValueError, with the fix, if they cannot be honoured."""

    translate: Callable[..., Settings | str]
    values: Literal["none", "one", "many"] = "one"


def _same(ours: str, convert: Callable[[str], str | None] = str) -> Flag:
    return Flag(lambda value: {ours: convert(value)})


def _renamed(ours: str, names: Mapping[str, str]) -> Flag:
    return _same(ours, lambda value: names.get(value.lower(), value))


def _switch(meaning: Settings | str) -> Flag:
    return Flag(lambda: meaning, "none")


def _ignored(reason: str) -> Flag:
    return Flag(lambda _: reason)


def _refused(fix: str, unless: tuple[str, ...] = ()) -> Flag:
    def translate(*values: str) -> str:
        if values and values[0] in unless:
            return "that is the default"
        raise ValueError(fix)

    return Flag(translate, "one" if unless else "none")


def _size(text: str) -> str:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if not (found := re.fullmatch(r"(\d{1,12})([KM]?)|(\d{1,12}(?:\.\d{1,6})?)([km])", text)):
        raise ValueError(f"give a number such as 4096, 32k (32,000) or 32K (32,768), not {text!r}")
    unit = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}[found[4] or found[2]]
    return str(int(Decimal(found[1] or found[3]) * unit))


def _context(text: str) -> str | None:
    return None if text.lower() in ("auto", "-1") else _size(text)


def _json(text: str, kind: type, example: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise ValueError(f"give JSON such as '{example}', not {text!r}")
    return value


def _quantization(name: str) -> Settings | str:
    if name in ("gguf", "modelopt", "modelopt_fp4", "mxfp4", "fbgemm_fp8", "moe_wna16"):
        return "the format is read from the checkpoint"
    # vLLM's bitsandbytes has 4 bits, where TGI's has 8. Marlin is a kernel, not a format.
    ours = "bitsandbytes-nf4" if name == "bitsandbytes" else name.removesuffix("_marlin")
    return {"--quantize": ours}


def _lora_modules(*modules: str) -> Settings:
    entries = []
    for module in modules:
        if module.lstrip().startswith("{"):
            fields = _json(module, dict, '{"name": "sql", "path": "./sql"}')
            module = f"{fields.get('name') or ''}={fields.get('path') or ''}"
        if not re.fullmatch(r"[^=,]+=[^,]+", module):
            raise ValueError(f"each needs a name and a path without commas, unlike {module!r}")
        entries.append(module)
    return {"--lora-adapters": ",".join(entries)}


def _generation_config(source: str) -> Settings:
    if source not in ("auto", "vllm"):
        raise ValueError("give auto or vllm; a generation_config.json must be the model's own")
    return {"--ignore-generation-config": source == "vllm" or None}


def _origins(text: str) -> Settings:
    return {"--cors-allow-origin": list(map(str, _json(text, list, '["https://example.com"]')))}


def _speculation(text: str) -> Settings:
    config = _json(text, dict, '{"method": "ngram", "num_speculative_tokens": 4}')
    method, model = config.pop("method", None), config.pop("model", None)
    if method not in (None, "ngram", "draft_model"):
        raise ValueError(f"the method must be ngram or draft_model, not {method!r}")
    tokens = config.pop("num_speculative_tokens", None)
    if unknown := config.keys() - {"prompt_lookup_min", "prompt_lookup_max"}:
        raise ValueError(f"{', '.join(sorted(unknown))} is not supported; leave it out")
    has_draft = model and "ngram" not in (method, model)
    if tokens is None or (method == "draft_model" and not has_draft):
        raise ValueError("it needs num_speculative_tokens, and a model unless the method is ngram")
    return {"--speculate": str(tokens), "--draft-model": str(model) if has_draft else None}


def _runner(name: str) -> Settings | str:
    if name not in ("auto", "generate", "pooling"):
        raise ValueError(f"give auto, generate or pooling, not {name!r}")
    if name == "generate":
        return {"--task": name}
    return "the model's files say what it is for; --task embed makes a text model pool"


def _image_limit(text: str) -> Settings | str:
    """Older releases of vLLM take image=4,video=0 in place of JSON."""
    if re.fullmatch(r"\w+=\d+(,\w+=\d+)*", text):
        limits = dict(entry.split("=") for entry in text.split(","))
    else:
        limits = _json(text, dict, '{"image": 4}')
    limit = limits.get("image")
    if (count := limit.get("count") if isinstance(limit, dict) else limit) is None:
        return "it has no limit on images, and no other media are supported"
    return {"--text-only": True} if str(count) == "0" else {"--max-images": str(count)}


_ALWAYS = "that is always on"
_AUTOMATIC = "the server chooses that itself"
_LOGS = "LOG_LEVEL sets what is logged"
_ADAPTERS = "--adapter-memory is the limit on adapters"

# Each key has all the names of one flag. A few, such as --dtype, are also our own.
_FLAGS = {
    "--host": _renamed("--hostname", {"localhost": "127.0.0.1"}),
    "--tensor-parallel-size -tp": _same("--num-shard"),
    "--data-parallel-size -dp": _same("--replicas"),
    "--max-model-len": _same("--max-total-tokens", _context),
    "--max-num-seqs": _same("--max-batch-size"),
    "--max-num-batched-tokens": _same("--max-batch-prefill-tokens", _size),
    "--max-logprobs": _same("--max-top-n-tokens"),
    "--gpu-memory-utilization": _same("--cuda-memory-fraction"),
    "--dtype": _renamed("--dtype", {"half": "float16", "float": "float32"}),
    "--kv-cache-dtype": _renamed(
        "--kv-cache-dtype",
        {"fp8": "fp8_e4m3fn", "fp8_e4m3": "fp8_e4m3fn", "float16": "auto", "bfloat16": "auto"},
    ),
    "--quantization -q": Flag(_quantization),
    "--lora-modules": Flag(_lora_modules, "many"),
    "--enable-prefix-caching": _switch({"--no-prefix-caching": None}),
    "--no-enable-prefix-caching": _switch({"--no-prefix-caching": True}),
    "--enforce-eager": _switch({"--cuda-graphs": "0"}),
    "--no-enforce-eager": _switch({"--cuda-graphs": None}),
    "--generation-config": Flag(_generation_config),
    "--speculative-config": Flag(_speculation),
    "--download-dir": _same("--huggingface-hub-cache"),
    "--ssl-certfile": _same("--tls-cert"),
    "--ssl-keyfile": _same("--tls-key"),
    "--allowed-origins": Flag(_origins),
    "--otlp-traces-endpoint": _same("--otlp-endpoint", lambda url: url.removeprefix("grpc://")),
    "--task": _renamed("--task", {"embedding": "embed", "score": "classify"}),
    "--convert": _renamed("--task", {"none": "auto"}),
    "--runner": Flag(_runner),
    "--language-model-only": _switch({"--text-only": True}),
    "--limit-mm-per-prompt": Flag(_image_limit),
    "--allowed-media-domains": Flag(
        lambda *hosts: {"--allowed-media-domains": ",".join(hosts)}, "many"
    ),
    # These need nothing here.
    "--tool-call-parser": _ignored("the format is learned from the chat template"),
    "--reasoning-parser": _ignored("reasoning is recognized from the chat template"),
    "--enable-auto-tool-choice --enable-lora --enable-chunked-prefill --async-scheduling "
    "--enable-prompt-tokens-details --enable-request-id-headers "
    "--enable-tokenizer-info-endpoint": _switch(_ALWAYS),
    "--no-trust-remote-code": _switch("no code from a checkpoint ever runs"),
    "--no-enable-chunked-prefill --no-async-scheduling --disable-custom-all-reduce "
    "--enable-expert-parallel -ep": _switch(_AUTOMATIC),
    "--block-size --distributed-executor-backend --attention-backend --compilation-config "
    "--guided-decoding-backend --chat-template-content-format --tokenizer-mode": _ignored(
        _AUTOMATIC
    ),
    "--max-loras --max-cpu-loras --max-lora-rank": _ignored(_ADAPTERS),
    "--disable-log-requests --enable-log-requests --no-enable-log-requests --disable-log-stats "
    "--disable-uvicorn-access-log": _switch(_LOGS),
    "--uvicorn-log-level --max-log-len": _ignored(_LOGS),
    "--swap-space": _ignored("a preempted request is recomputed"),
    "--scheduling-policy": _ignored("requests run by priority, and then oldest first"),
    "--seed": _ignored("a request that sets `seed` is reproducible"),
    "--ssl-ca-certs": _ignored("clients are not asked for certificates"),
    # Ignoring these would change replies, or weaken security.
    "--pipeline-parallel-size -pp": _refused("not supported; use --tensor-parallel-size", ("1",)),
    "--cpu-offload-gb": _refused("not supported; try --quantize int4", ("0",)),
    "--load-format": _refused("only safetensors and GGUF load", ("auto", "safetensors", "gguf")),
    "--ssl-cert-reqs": _refused("not supported; check client certificates in a proxy", ("0",)),
    "--ssl-ciphers --enable-ssl-refresh --root-path --uds --middleware": _refused(
        "not supported; do that in a proxy"
    ),
    "--tokenizer": _refused("not supported; put the tokenizer's files in the model's folder"),
    "--hf-overrides": _refused("not supported; edit config.json in a copy of the model's folder"),
    "--override-generation-config": _refused("not supported; set those fields in each request"),
    "--default-chat-template-kwargs": _refused("not supported; send chat_template_kwargs instead"),
    "--hf-token": _refused("set HF_TOKEN instead"),
}
FLAGS = {name: flag for names, flag in _FLAGS.items() for name in names.split()}
