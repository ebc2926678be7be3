"""What `serve` makes of --config, and of the admin API's requests, short of starting anything."""

import codecs
import dataclasses
import importlib
import os
from pathlib import Path

import pytest
from typer.main import get_command

from shardline import _hub
from shardline._cli import app, groups, logs
from shardline._errors import CommandError
from shardline._launcher import sharing
from shardline_router.core.errors import RequestError
from shardline_router.core.loading import LoadRequest

COMMANDS = get_command(app).commands
RESOLVE = _hub.resolve
SERVE = importlib.import_module("shardline._cli.serve")


@pytest.fixture
def launch(monkeypatch, tmp_path):
    """Runs `serve --config conf/app.yaml` up to its launch."""
    launches = []
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(logs, "configure", lambda *_: None)
    monkeypatch.setattr(_hub, "resolve", lambda model, *_, **__: model)
    monkeypatch.setattr(SERVE, "supervise", launches.append)
    monkeypatch.chdir(tmp_path)
    Path("conf").mkdir()

    def run(text, *flags, command="serve"):
        Path("conf/app.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        words = ["--config", "conf/app.yaml", *flags]
        COMMANDS[command].invoke(COMMANDS[command].make_context(command, words))
        return launches.pop()

    return run


def flags_of(launch, index=0):
    model = launch.models[index]
    own = model.router_flags | model.shard_flags | {"replicas": model.replicas}
    return launch.router_flags | own


def assert_has(flags, **expected):
    assert {name: flags[name] for name in expected} == expected


VLLM = """\
# A file for vllm serve.
model: org/model
host: "0.0.0.0"
port: 8000
tensor_parallel_size: 2
max-model-len: 32K
max-num-seqs: 256
gpu-memory-utilization: 0.85
revision: 0123
served-model-name: [no]
enable-prefix-caching: false
enforce-eager: True
trust-remote-code: false
uvicorn-log-level: "info"
allowed-origins: ["https://a.example", "https://b.example"]
limit-mm-per-prompt: {image: 4, video: 0}
allowed-media-domains: [a.example, b.example]
speculative-config:
  method: ngram
  num_speculative_tokens: 3
lora-modules:
  - a=org/a
  - {name: b, path: org/b}
"""


@pytest.mark.parametrize(
    "data",
    [VLLM.encode(), codecs.BOM_UTF8 + VLLM.replace("\n", "\r\n").encode(), VLLM.encode("utf-16")],
    ids=["plain", "BOM and CRLF", "UTF-16"],
)
def test_a_vllm_config_file_works(launch, data):
    assert_has(
        flags_of(launch(data)),
        model_id="org/model", served_model_name="no", hostname="0.0.0.0", port=8000, num_shard=2,
        max_total_tokens=32768, max_concurrent_requests=512, cuda_memory_fraction=0.85,
        no_prefix_caching=True, cuda_graphs="0", speculate=3, lora_adapters="a=org/a,b=org/b",
        cors_allow_origin=["https://a.example", "https://b.example"], max_images=4,
        allowed_media_domains="a.example,b.example",
    )  # fmt: skip


def test_each_layer_wins_over_the_one_below(launch):
    os.environ |= {"MAX_BATCH_SIZE": "3", "SPECULATE": "1", "MODEL_ID": "x/y", "LORA_ADAPTERS": "x"}
    text = """
x-small: &small {quantize: int8, threads: 2}
speculate: 2
max_total_tokens: 100
deterministic: true
port: 1
models:
  - model: org/a
    <<: *small
    quantize: int4
    replicas: 2
  - name: b
    model: org/b
    speculate: 4
    max-total-tokens: null
    deterministic: off
  - org/c
"""
    result = launch(text, "--threads=7", "--port=2")
    assert [model.name for model in result.models] == ["org/a", "b", "org/c"]
    common = {"threads": 7, "port": 2, "max_batch_size": 3, "lora_adapters": None}
    assert_has(flags_of(result, 0), **common, quantize="int4", replicas=2, speculate=2)
    assert_has(flags_of(result, 1), **common, speculate=4, max_total_tokens=None, replicas=1)
    assert [model.shard_flags["deterministic"] for model in result.models] == [True, False, True]
    single = launch("model: org/a\ntp: 2\nmax-input-tokens: 5", "org/b", "--max-input-length=9")
    assert_has(flags_of(single), served_model_name="org/b", num_shard=2, max_input_tokens=9)


def test_relative_paths_start_at_the_file(launch, tmp_path):
    for name in ("conf/local", "conf/sql", "elsewhere"):
        Path(name).mkdir()
    Path("conf/chat.jinja").touch()
    text = """
model: local
chat-template: chat.jinja
lora-adapters: {sql: sql, hub: org/lora}
draft-model: elsewhere
weight-cache-dir: new
"""
    conf = tmp_path / "conf"
    assert_has(
        flags_of(launch(text)),
        model_id=str(conf / "local"), served_model_name="local", chat_template=conf / "chat.jinja",
        lora_adapters=f"sql={conf / 'sql'},hub=org/lora", draft_model="elsewhere",
        weight_cache_dir=conf / "new",
    )  # fmt: skip


LAUGHS = "x-0: &a0 [x, x]\n" + "".join(
    f"x-{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 12)
)
MERGES = "x-0: &a0 {}\n" + "".join(
    f"x-{i}: &a{i} {{<<: [{', '.join([f'*a{i - 1}'] * 9)}]}}\n" for i in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("port: 1\nmax-modle-len: 5", 2, "did you mean max-model-len?"),
        ("modles: []", 1, "did you mean models?"),
        ("models:\n  - model: a\n    replica: 2", 3, "did you mean replicas?"),
        ("models:\n  - model: a\n    models: [b]", 3, "no setting 'models'"),
        ("config: other.yaml", 1, "no setting 'config'"),
        ("\nport: high", 2, "valid integer"),
        ("models:\n  - model: a\n    dtype: float64", 3, "'bfloat16'"),
        ("max_model_len: 1.5K", 1, "max_model_len: give a number such as"),
        ("deterministic: maybe", 1, "give true or false"),
        ("port: [1, 2]", 1, "one value, not a list"),
        ("port: {a: 1}", 1, "one value"),
        ("api-key:", 1, "give a key"),
        ('name: "a\\0b"', 1, "printable"),
        ("chat-template: missing.jinja", 1, "does not exist"),
        ("\n\nshard-weights: [1, 0]", 3, "positive numbers"),
        ("models:\n  - a\n  - model: b\n    quantize: int3", 4, "choose from int4"),
        ("models:\n  - model: a\n    gpus: [9]", 3, "count of usable GPUs"),
        ("max_batch_size: 1\nport: 2\nmax-batch-size: 3", 3, "is on line 1 too"),
        ("tp: 2\nnum-shard: 4", 1, "app.yaml:2: num-shard disagree"),
        ("models:\n  - model: a\n    port: 1", 3, "whole server; move it out of `models`"),
        ("models:\n  - model: a\n    host: a", 3, "whole server"),
        ("model: a\nmodels: [b]", 1, "goes in each model's entry"),
        ("models:\n  - a\n  - name: b", 3, "needs `model`"),
        ("models:\n  - a\n  - {model: b, name: a}", 3, "app.yaml:2 is also named 'a'"),
        (f"models: {[f'm{i}' for i in range(65)]}", 1, "at most 64"),
        ("models: a", 1, "must list models"),
        ("- a", 1, "`key: value`"),
        ("models:\n\t- a", 2, "indent with spaces"),
        ("port: 1\n---\nport: 2", 2, "not valid YAML"),
        ("port: !!python/name:os.system ''", 1, "tags are not supported"),
        ("port: &a [*a]", 1, "contains itself"),
        (LAUGHS + "port: *a11", None, "over 50000 values"),
        (MERGES + "<<: *a11", None, "over 50000 values"),
        ("port: " + "[" * 1000, None, "nested too deeply"),
        ("#" * 300_000, None, "larger than 256 KiB"),
        (b"name: \xe9\n", None, "not text"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_mistake_is_named_with_its_line(launch, text, line, words):
    with pytest.raises(CommandError) as raised:
        launch(text)
    assert words in str(raised.value)
    assert line is None or str(raised.value).startswith(f"conf/app.yaml:{line}: ")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("models:\n  - a\n  - b", ":2: this entry needs `shards`"),
        ("max-model-len: 9\nenforce-eager: true", ":2: enforce-eager: that is for `shardline"),
        ("\nshards: [nowhere]", ":2: --shards"),
    ],
)
def test_a_routers_file_is_checked_too(launch, text, words):
    with pytest.raises(CommandError, match=words):
        launch(text, command="router")


def test_the_lists_of_flags_name_real_ones():
    flags = {option.opts[0] for name in ("serve", "router") for option in COMMANDS[name].params}
    assert flags >= groups.SERVER_WIDE | groups.PER_CHECKPOINT


@pytest.fixture
def load(launch, tmp_path):
    """Asks for a model as the admin API does. Returns its flags."""
    for name in ("allowed/good", "allowed/leaky", "private/model"):
        Path(name).mkdir(parents=True)
    Path("private/secret").touch()
    Path("allowed/link").symlink_to(tmp_path / "private/model")
    Path("allowed/leaky/chat_template.jinja").symlink_to(tmp_path / "private/secret")
    os.environ["SHARDLINE_ADMIN_KEY"] = "key"
    text = """
model-folder: ../allowed
threads: 3
models:
  - {name: chat, model: ../private/model, replicas: 2, tool-format: hermes}
"""
    started = launch(text)

    def run(**fields):
        model = started.load(LoadRequest(**{"name": "new"} | fields), None)
        return flags_of(dataclasses.replace(started, models=[model]))

    return run


def test_a_load_inherits_all_flags_but_those_of_another_checkpoint(load):
    added = load(source="good", flags={"max_model_len": "1K", "deterministic": "true"})
    assert_has(added, threads=3, replicas=1, max_total_tokens=1024, deterministic=True)
    assert Path(added["model_id"]).samefile("allowed/good")
    assert_has(load(name="chat", source="org/b"), model_id="org/b", replicas=2, tool_format=None)
    again = load(name="chat", flags={"replicas": 3})
    assert_has(again, replicas=3, tool_format="hermes", served_model_name="chat")
    assert Path(again["model_id"]).samefile("private/model")


def test_a_load_cannot_leave_the_model_folder_or_probe_outside_it(load, tmp_path, monkeypatch):
    monkeypatch.setattr(_hub, "resolve", RESOLVE)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    sources = ["../private/model", str(tmp_path / "private/model"), "private/model", "link"]
    sources += ["leaky", "../private/missing", "private/missing", "~", "~root", "a\0b", "a/" * 3000]
    reasons = set()
    for source in sources:
        for fields in ({"source": source}, {"source": "good", "flags": {"draft-model": source}}):
            with pytest.raises(RequestError) as raised:
                load(**fields)
            if source.isprintable():
                reasons.add(raised.value.reason)
    assert len(reasons) == 1


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"flags": {"chat-template": "private/secret"}}, "only be given at the start"),
        ({"flags": {"weight_cache_dir": "private"}}, "only be given at the start"),
        ({"flags": {"lora-modules": ["a=private/model"]}}, "load adapters once"),
        ({"flags": {"model": "private/model"}}, "field of the request"),
        ({"flags": {"download-dir": "private"}}, "whole server"),
        ({"flags": {"model-folder": "/"}}, "whole server"),
        ({"flags": {"allowed-media-domains": "a"}}, "whole server"),
        ({"flags": {"config": "private/secret"}}, "no setting"),
        ({"flags": {"replica": 2}}, "did you mean replicas"),
        ({"flags": {"replicas": 0}}, "are refused: replicas: "),
        ({"revision": "../../secret"}, "must be a branch"),
        ({"source": ""}, "no model has had the name"),
    ],
    ids=str,
)
def test_a_load_with_a_forbidden_or_wrong_flag_is_refused(load, fields, words):
    with pytest.raises(RequestError, match=words):
        load(**{"source": "good"} | fields)


def test_models_on_one_gpu_leave_room_for_each_other(launch, monkeypatch):
    monkeypatch.setattr(SERVE, "visible_gpus", lambda: 2)
    os.environ["CUDA_VISIBLE_DEVICES"] = "4,6"
    for name, size in (("small", 1), ("large", 9), ("apart", 5)):
        Path(name).mkdir()
        Path(name, "model.safetensors").write_bytes(bytes(size))
    text = """
models:
  - {model: small, gpus: 0}
  - {model: large, gpus: 0}
  - {model: apart, gpus: 1}
  - {model: org/encoder, task: embed}
"""
    models = launch(text).models
    assert [model.environment.get("CUDA_VISIBLE_DEVICES") for model in models] == [*"446", None]
    assert models[3].num_shard == 1
    order = [models[i] for i in sharing.start_order(models)]
    assert [model.name for model in order] == ["org/encoder", "large", "apart", "small"]
    divisors = [
        sharing.divisor_at_start(model, order[:i], order[i + 1 :], swaps=False)
        for i, model in enumerate(order)
    ]
    # A third of GPU 0 for one, half of the rest for the other, and a third stays spare.
    assert divisors[1:] == [3, 1, 2]
    assert sharing.divisor_at_start(models[0], [], [], swaps=True) == 1
