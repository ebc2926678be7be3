"""What the command line makes of a positional model and of vLLM's flags.

test_startup.py starts a real server with them.
"""

import importlib
import json
import os
import re
import shlex

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from shardline import _hub
from shardline._cli import app, logs, vllm
from shardline._errors import CommandError
from shardline_router.text.tools import FORMATS
from support.server import ROOT


@pytest.fixture
def serve(monkeypatch):
    """Runs `serve` up to its launch. Returns the flags of its router and shards, or its error."""
    launches = []
    monkeypatch.setattr(os, "environ", dict(os.environ, MODEL_ID="from/environment"))
    monkeypatch.setattr(logs, "configure", lambda *_: None)
    monkeypatch.setattr(_hub, "resolve", lambda model, *_, **__: model)
    module = importlib.import_module("shardline._cli.serve")
    monkeypatch.setattr(module, "supervise", launches.append)

    def run(line):
        result = CliRunner().invoke(app, ["serve", *shlex.split(line)])
        if isinstance(result.exception, CommandError):
            return str(result.exception)
        if result.exit_code:
            return " ".join(result.output.replace("│", "").split())
        launch = launches.pop()
        (model,) = launch.models
        flags = launch.router_flags | model.router_flags | model.shard_flags
        return flags | {"replicas": model.replicas}

    return run


NGRAM = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4})
DRAFT = json.dumps({"model": "a/small", "num_speculative_tokens": 5})


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {"model_id": "from/environment"}),
        ("a/b_c", {"model_id": "a/b_c", "served_model_name": "a/b_c"}),
        ("--api-key k --enforce-eager a/b", {"model_id": "a/b", "cuda_graphs": "0"}),
        ("--model a/b --served_model_name=-x_y", {"model_id": "a/b", "served_model_name": "-x_y"}),
        ("--port 1 --port 2 -- -odd", {"model_id": "-odd", "port": 2}),
        ("--host 0.0.0.0 -tp 2 -dp=3", {"hostname": "0.0.0.0", "num_shard": 2, "replicas": 3}),
        ("--tensor_parallel_size 2 --num-shard 2", {"num_shard": 2}),
        ("--max-model-len 32k", {"max_total_tokens": 32000}),
        ("--max-model-len 32K", {"max_total_tokens": 32768}),
        ("--max-model-len 32.3k", {"max_total_tokens": 32300}),
        ("--max-model-len 9 --max-model-len -1", {"max_total_tokens": None}),
        ("--max-num-batched-tokens 2K", {"max_batch_prefill_tokens": 2048}),
        ("--max-num-seqs 8", {"max_batch_size": 8, "max_concurrent_requests": 128}),
        ("--max-num-seqs 256 -dp 2", {"max_batch_size": 256, "max_concurrent_requests": 1024}),
        ("--max-num-seqs 256 --max-concurrent-requests 300", {"max_concurrent_requests": 300}),
        ("--max-batch-size 256", {"max_concurrent_requests": 128}),
        ("--gpu-memory-utilization 0.8", {"cuda_memory_fraction": 0.8}),
        ("--dtype half --kv-cache-dtype fp8", {"dtype": "float16", "kv_cache_dtype": "fp8_e4m3fn"}),
        ("--dtype BFloat16 -q awq_marlin", {"dtype": "bfloat16", "quantize": "awq"}),
        ("--quantization bitsandbytes", {"quantize": "int4"}),
        ("--quantize bitsandbytes", {"quantize": "int8"}),
        (
            """--lora-modules a=x '{"name": "b", "path": "y", "base_model_name": "m"}' --port 1""",
            {"lora_adapters": "a=x,b=y", "port": 1},
        ),
        ("--enable-prefix-caching", {"no_prefix_caching": False}),
        ("--no-enable-prefix-caching", {"no_prefix_caching": True}),
        ("--generation-config vllm", {"ignore_generation_config": True}),
        ("--generation-config auto", {"ignore_generation_config": False}),
        (f"--speculative-config '{NGRAM}'", {"speculate": 3, "draft_model": None}),
        (f"--speculative-config '{DRAFT}'", {"speculate": 5, "draft_model": "a/small"}),
        (
            """--allowed-origins '["a", "b"]' --cors-allow-origin c""",
            {"cors_allow_origin": ["a", "b", "c"]},
        ),
        ("--tool-format Hermes", {"tool_format": "hermes"}),
    ],
    ids=str,
)
def test_flags_keep_vllms_meaning(serve, line, expected):
    flags = serve(line)
    assert {name: flags[name] for name in expected} == expected


def test_paths_and_the_loopback_name(serve):
    os.environ["SHARDLINE_FALLBACK_HOSTNAME"] = "0.0.0.0"
    flags = serve("--ssl-certfile c --ssl-keyfile k --download-dir d --host localhost")
    assert (flags["tls_cert"].name, flags["tls_key"].name) == ("c", "k")
    assert (os.environ["HF_HUB_CACHE"], flags["hostname"]) == ("d", "127.0.0.1")


def test_a_flag_that_needs_nothing_gets_a_note(serve, caplog):
    line = "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 -pp 1"
    assert serve(f"{line} a/b") == serve("a/b")
    names = [word for word in line.split() if word.startswith("-")]
    assert [message.partition(" is ignored: ")[0] for message in caplog.messages] == names


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("a/b c/d", "one model, not both 'a/b' and 'c/d'"),
        ("a/b --model-id c/d", "the model argument and --model-id disagree"),
        ("-tp 2 --num-shard 4", "-tp and --num-shard disagree"),
        ("--enable-prefix-caching --no-prefix-caching", "disagree about --no-prefix-caching"),
        ("a/b --api-key secret secret2", "--api-key takes only one value"),
        ("--max-model-len 1.5K", "--max-model-len: give a number such as"),
        ("--max-model-len", "--max-model-len needs a value"),
        ("--enforce-eager=false", "takes no value"),
        ("-tp 0", "Invalid value for -tp"),
        ("-pp 2", "use --tensor-parallel-size"),
        ("--ssl-cert-reqs 2", "client certificates"),
        ("--hf-token=secret", "HF_TOKEN"),
        ("--generation-config ./folder", "auto or vllm"),
        ("--lora-modules a", "a name and a path"),
        ("--lora-modules '{'", "give JSON"),
        ("""--speculative-config '{"method": "eagle"}'""", "ngram or draft_model"),
        ("--max-modle-len 5", "Did you mean --max-model-len?"),
        ("a/b -ngl 99", "No such option: -ngl. For vLLM's and llama.cpp's flags"),
        ("--tool-format nothing", ", ".join(sorted(FORMATS))),
    ],
    ids=str,
)
def test_conflicts_and_what_cannot_be_honoured_are_errors(serve, line, words):
    error = serve(line)
    assert words in error and "secret" not in error


@pytest.mark.parametrize("command", ["router", "shard", "bench", "profile", "quantize"])
def test_other_commands_take_a_positional_model(command):
    required = ["--text=a", "--output=b"] * (command == "quantize")
    context = get_command(app).commands[command].make_context(command, ["a/b", *required])
    assert context.params["model_id"] == "a/b"


def test_the_help_has_only_our_names_and_the_page_has_all_of_vllms():
    shown = CliRunner().invoke(app, ["serve", "--help"]).output
    assert "serve [MODEL]" in shown and f"<{min(FORMATS)[:3]}" in shown
    assert "--gpu-memory" not in shown
    page = (ROOT / "docs/migrating.md").read_text()
    assert not vllm.FLAGS.keys() - set(re.findall(r"`(-[\w-]+)", page))
