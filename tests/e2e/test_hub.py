"""Models from a Hub on loopback: what is downloaded, what is refused first, and what is retried."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from huggingface_hub import HfApi, errors

from shardline_proto import hub_retries
from support import encoders, gguf_files, models, oracle, vocabularies
from support.hub import DROP, Hub
from support.server import Server, run

RESOLVE = """
import sys
from shardline._errors import CommandError
from shardline._hub import resolve
try:
    print(resolve(sys.argv[1], None, {options}))
except CommandError as error:
    print("refused:", error)
"""
TOOL_TEMPLATE = "{% for t in tools %}<use {{ t.function.name }}>{% endfor %}" + models.TEMPLATE


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "cache") as running:
        yield running


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def resolve(hub, model_id="a/b", options="weights=True", **env):
    """Runs in a separate process, as huggingface_hub reads its settings when it is imported."""
    command = [sys.executable, "-c", RESOLVE.format(options=options), model_id]
    return subprocess.check_output(command, env=os.environ | hub.env | env, text=True).strip()


def refusal(hub, model_id="a/b"):
    done = run(
        "serve", f"--model-id={model_id}", "--port=0", "--grpc-port=0", env=os.environ | hub.env
    )
    assert done.returncode == 1 and re.fullmatch(r"error: .*\n", done.stderr), done.stderr
    return done.stderr


def test_transient_failures_are_retried_and_the_template_for_tools_is_used(hub, folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(TOOL_TEMPLATE)
    wanted = hub.add(folder)
    hub.files |= {"pytorch_model.bin": b"", "modeling.py": b"", "onnx/config.json": b""}
    hub.failures = {"info": [(429, {"retry-after": 1})], "model.safetensors": [(503, {})]}
    chat = [{"role": "user", "content": "Hi"}]
    tools = [
        {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
    ]
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    with Server.serve("a/b", env=hub.env) as server:
        assert hub.downloaded == wanted
        assert "answered 429" in server.log and "answered 503" in server.log
        for given in (tools, None):
            body = {"messages": chat, "tools": given}
            truth = theirs.apply_chat_template(
                chat, given, add_generation_prompt=True, tokenize=False
            )
            assert server.http("/chat_tokenize", body)[1]["templated_text"] == truth
            assert ("<use weather>" in truth) == bool(given)


def test_only_the_files_that_an_embedding_model_needs_are_downloaded(hub, tmp_path):
    folder = encoders.embedder(tmp_path / "model")
    hub.files |= {"2_Dense/config.json": b"{}", "2_Dense/model.safetensors": b"weights"}
    hub.files["preprocessor_config.json"] = b'{"size": 1}'
    wanted = hub.add(folder) | hub.files.keys()
    hub.add(folder, under="onnx/")
    unused = ("vocab.txt", "2_Dense/pytorch_model.bin", "openvino/openvino_model.xml", "README.md")
    hub.files |= dict.fromkeys(unused, b"")
    resolve(hub, options="weights=False")
    assert hub.downloaded == {name for name in wanted if not name.endswith(".safetensors")}
    assert Path(resolve(hub), "1_Pooling/config.json").is_file() and hub.downloaded == wanted


@pytest.fixture
def waits(monkeypatch):
    found = []
    monkeypatch.setattr(hub_retries, "time", SimpleNamespace(sleep=found.append))
    return found


def listed(hub):
    return hub_retries.with_retries(lambda: HfApi(hub.url, token=False).model_info("a/b"), "a/b")


def test_retries_back_off_and_wait_as_long_as_the_hub_asks(hub, waits):
    limited = (429, {"ratelimit": '"api";r=0;t=90'})
    hub.failures["info"] = [DROP, (502, {}), (429, {"retry-after": 40}), limited, (500, {})]
    assert listed(hub).sha == hub.commit
    assert waits == pytest.approx([1, 2, 40, 90, 16], rel=0.25) and waits[2:4] == [40, 90]


@pytest.mark.parametrize(
    ("failure", "requests"),
    [((503, {}), 6), ((429, {"retry-after": 3600}), 1), ((404, {}), 1), ((401, {}), 1)],
)
def test_retries_are_bounded_and_only_for_transient_failures(hub, waits, failure, requests):
    hub.failures["info"] = [failure] * 10
    with pytest.raises(errors.HfHubHTTPError):
        listed(hub)
    assert len(hub.requests) == len(waits) + 1 == requests


def test_a_cached_model_starts_with_one_request_and_without_the_hub(hub, tiny):
    hub.add(tiny)
    hub.failures["tree"] = [(404, {})] * 10  # as on some mirrors
    path = resolve(hub)
    assert Path(path, "model.safetensors").read_bytes() == hub.files["model.safetensors"]
    hub.requests.clear()
    assert resolve(hub) == path and hub.requests == ["info"]
    hub.failures["info"] = [(503, {})] * 10
    assert resolve(hub) == resolve(hub, HF_HUB_OFFLINE="1") == path
    assert hub.requests == ["info"] * 2

    hub.failures.clear()
    hub.files["generation_config.json"] = b"{}"
    assert Path(resolve(hub, options="weights=False")).name == hub.commit != Path(path).name
    assert "not cached" in resolve(hub, HF_HUB_OFFLINE="1")


def test_a_cache_without_all_the_config_files_is_not_used(hub, tiny):
    hub.add(tiny)
    hub.failures["tokenizer_config.json"] = [(404, {})]
    assert resolve(hub, options="weights=False").startswith("refused")
    assert "not cached" in resolve(hub, options="weights=False", HF_HUB_OFFLINE="1")


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("vocab.json", "a/b has no tokenizer.json, and its vocab.json .*AutoTokenizer"),
        ("tokenizer.model", "a/b/tokenizer.model is damaged"),
    ],
)
def test_a_tokenizer_that_cannot_be_used_is_refused_before_the_weights(hub, folder, name, advice):
    (folder / "tokenizer.json").rename(folder / name)
    hub.add(folder)
    assert re.search(advice, refusal(hub))
    assert "model.safetensors" not in hub.requests


def test_only_the_tokenizer_that_is_read_is_downloaded(hub, folder):
    others = {"tekken.json", "tokenizer.model", "added_tokens.json", "tiktoken.model"}
    hub.add(folder)
    hub.files |= dict.fromkeys(others, b"{}")
    resolve(hub, options="weights=False")
    assert "tokenizer.json" in hub.downloaded and not hub.downloaded & others
    del hub.files["tokenizer.json"], hub.files["tekken.json"]
    vocabularies.sentencepiece_model(folder)
    hub.add(folder, "tokenizer.model")
    path = resolve(hub, options="weights=False")
    assert hub.downloaded & others == {"tokenizer.model", "added_tokens.json"}
    assert resolve(hub, options="weights=False", HF_HUB_OFFLINE="1") == path


def test_a_shard_needs_no_tokenizer(hub, folder):
    (folder / "tokenizer.json").unlink()
    hub.add(folder)
    assert Path(resolve(hub, options="True, tokenizer=False"), "model.safetensors").is_file()


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("generation_config.json", '{"eos_token_id": 1e30}', "`eos_token_id`"),
        ("hf_quant_config.json", '{"quantization": {"quant_algo": "MXFP8"}}', "ModelOpt's MXFP8"),
    ],
)
def test_settings_are_checked_before_the_weights(hub, tiny, name, text, named):
    hub.add(tiny)
    hub.files[name] = text.encode()
    assert f"a/b/{name}: {named}" in refusal(hub)
    assert "model.safetensors" not in hub.requests


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        (
            "config.json M.Q8_0.gguf M.Q4_K_M.gguf mmproj-F16.gguf",
            "a/b:Q4_K_M (it has Q4_K_M, Q8_0)",
        ),
        ("config.json pytorch_model.bin Q6_K/m-q6_k-00001-of-00002.gguf", "as in a/b:Q6_K\n"),
        ("config.json tokenizer.json pytorch_model.bin", "pickled"),
        ("params.json tekken.json consolidated.safetensors", "Mistral's"),
        ("adapter_config.json adapter_model.safetensors", "--lora-adapters"),
    ],
)
def test_the_advice_follows_from_the_list_of_files(hub, names, advice):
    hub.files = dict.fromkeys(names.split(), b"{}")
    assert advice in refusal(hub)
    assert hub.requests == ["info"]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"kind": "NVFP4"}, "is of type NVFP4"),
        pytest.param({"architecture": "granite"}, "architecture 'granite'", marks=pytest.mark.full),
        ({"pre": "unheard-of"}, "`tokenizer.ggml.pre` 'unheard-of'"),
    ],
)
def test_a_gguf_is_refused_by_its_header(hub, tiny, tmp_path, options, named):
    long_header = {"architecture": "llama", "keys": {"rope.scaling.finetuned": "a" * 1_500_000}}
    path = gguf_files.write(tiny, tmp_path / "a.gguf", **long_header | options)
    hub.files["m-Q4_0.gguf"] = path.read_bytes() + bytes(8 << 20)
    hub.ignores_ranges = "pre" in options
    assert re.search(f"a/b/m-Q4_0.gguf: .*{named}", refusal(hub, "a/b:Q4_0"))
    assert not hub.downloaded and hub.range_bytes["m-Q4_0.gguf"] <= 5 << 20


@pytest.mark.full
def test_a_later_part_of_a_gguf_is_checked_too(hub, tiny, tmp_path):
    for kind in ("Q8_0", "NVFP4"):
        (tmp_path / kind).mkdir()
        gguf_files.write(tiny, tmp_path / kind / "m-Q8_0.gguf", "llama", kind, split=12)
    hub.add(tmp_path / "Q8_0")
    (second,) = hub.add(tmp_path / "NVFP4", "*00002-of*")
    assert re.search(f"{second}: .* NVFP4", refusal(hub, "a/b:Q8_0"))
    del hub.files[second]
    assert f"but not {second}" in refusal(hub, "a/b:Q8_0")
    assert not hub.downloaded


def test_ggufs_of_one_name_in_two_folders_are_not_taken_for_one(hub, tiny, tmp_path):
    gguf_files.write(tiny, tmp_path / "m-Q8_0.gguf", "llama", "Q8_0")
    for under in ("base/", "chat/"):
        hub.add(tmp_path, "*.gguf", under)
    assert "any of base/m-Q8_0.gguf, chat/m-Q8_0.gguf;" in resolve(hub, "a/b:Q8_0")
    assert resolve(hub, "a/b:chat/m-Q8_0.gguf", "weights=False").endswith("/chat/m-Q8_0.gguf")
    assert hub.downloaded == {"chat/m-Q8_0.gguf"}


def test_a_gated_gguf_says_so(hub):
    hub.files["m-Q4_0.gguf"] = b""
    hub.failures["m-Q4_0.gguf"] = [(401, {"x-error-code": "GatedRepo"})]
    assert "it is gated" in refusal(hub, "a/b:Q4_0")


def test_only_one_form_of_a_whole_and_split_gguf_is_downloaded(hub, tiny, tmp_path):
    extra = {"rope_freqs.weight": torch.ones(16)}  # which the header's check cannot read
    for split in (0, 9):
        gguf_files.write(tiny, tmp_path / "m-Q8_0.gguf", "llama", "Q8_0", extra=extra, split=split)
    assert len(hub.add(tmp_path, "*.gguf")) == 4
    hub.files["config.json"] = b"{}"
    with Server.serve("a/b:Q8_0", env=hub.env) as server:
        prompt = list(range(2, 60))
        oracle.check(oracle.cached(tiny), prompt, oracle.through(server.client)(prompt, 5), 0.05)
    assert hub.downloaded == {"m-Q8_0.gguf"}
    assert Path(resolve(hub, "a/b:q8_0", HF_HUB_OFFLINE="1")).name == "m-Q8_0.gguf"


@pytest.mark.parametrize("stale_index", [False, pytest.param(True, marks=pytest.mark.full)])
def test_only_one_form_of_whole_and_split_safetensors_is_downloaded(
    hub, tiny, tmp_path, stale_index
):
    hub.add(models.llama(tmp_path / "split", max_shard_size="1MB"))
    parts = {name for name in hub.files if name.endswith(".safetensors")}
    hub.add(tiny)
    hub.files["consolidated.safetensors"] = b""
    if stale_index:
        del hub.files[max(parts)]
    resolve(hub)
    weights = {name for name in hub.downloaded if name.endswith(".safetensors")}
    assert len(parts) > 1 and weights == ({"model.safetensors"} if stale_index else parts)
