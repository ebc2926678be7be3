"""Other projects' clients, unchanged. They install separately, as their pins conflict."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from support import models, oracle
from support.server import ROOT, Server

# Runs the guide's generator, with a first router that fails after three messages.
BREAKING_STREAM = """
async function* resumeStream(...args) {
  let count = 0;
  for await (const message of client.resumeStream(...args)) {
    if (count++ === 3) throw { code: grpc.status.UNAVAILABLE };
    yield message;
  }
}
(async () => {
  const request = { prompt: "a", seed: "18446744073709551611", maxTokens: 8, ignoreEos: true };
  for await (const message of resilientStream([{ resumeStream }, client], request, metadata)) {
    console.log(String(message.token.id));
  }
})().finally(() => client.close());
"""

TEXT_GENERATION = """
import json, sys, text_generation as t
client = t.Client(sys.argv[1], timeout=120)
whole, events = client.generate("the list"), list(client.generate_stream("the list"))
best = client.generate("a", do_sample=True, best_of=2, top_n_tokens=2)
chat = client.chat([t.types.Message(role="user", content="a")], max_tokens=3, seed=1)
try:
    client.generate("a", watermark=True)
except t.errors.ValidationError:
    print(json.dumps([
        whole.generated_text, events[-1].generated_text, whole.details.finish_reason.value,
        len(best.details.best_of_sequences), chat.usage["completion_tokens"],
    ]))
"""
REMOTE_TOKENIZER = """
import json, sys
from lm_eval.utils import RemoteTokenizer, check_remote_tokenizer_support
tokenizer = RemoteTokenizer(sys.argv[1])
ids = tokenizer.encode("é the list")
print(json.dumps([
    check_remote_tokenizer_support(sys.argv[1]), ids, tokenizer.decode(ids),
    tokenizer.bos_token_id, tokenizer.eos_token_id,
]))
"""


def test_text_generation(server, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", f"--target={tmp_path}"]
    subprocess.run([*pip, "text-generation==0.7.0"], check=True)
    said = subprocess.check_output(
        [sys.executable, "-c", TEXT_GENERATION, server.url], cwd=tmp_path
    )
    truth = server.client.generate("the list", max_tokens=20, temperature=0).text
    assert json.loads(said) == [truth, truth, "length", 1, 3]


@pytest.mark.full
def test_lm_evals_remote_tokenizer(server, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"]
    subprocess.run([*pip, f"--target={tmp_path}", "lm-eval==0.4.13"], check=True)
    said = subprocess.check_output(
        [sys.executable, "-c", REMOTE_TOKENIZER, f"{server.url}/v1/completions"], cwd=tmp_path
    )
    ids = [token.id for token in server.client.tokenize("é the list").tokens]
    assert json.loads(said) == [True, ids, "é the list", 0, 1]


def test_the_node_client_of_the_guide(server, tmp_path):
    if not shutil.which("npm"):
        pytest.skip("Node.js is not installed")
    guide = (ROOT / "docs/grpc-clients.md").read_text()
    client, resuming = re.findall(r"```js\n(.*?)```", guide, re.DOTALL)
    (tmp_path / "client.js").write_text(client)
    shutil.copy(ROOT / "proto/shardline_proto/generation.proto", tmp_path)
    subprocess.run(re.search(r"npm install .*", guide)[0].split(), cwd=tmp_path, check=True)
    said = subprocess.check_output(["node", "client.js", server.address], cwd=tmp_path)
    truth = server.client.generate(
        [{"role": "user", "content": "Hello"}], max_tokens=64, temperature=0
    )
    assert said.decode() == f"{truth.text}\n{truth.usage.completion_tokens} tokens\n"

    setup = client.partition("async function main")[0]
    (tmp_path / "resume.js").write_text(setup + resuming + BREAKING_STREAM)
    said = subprocess.check_output(["node", "resume.js", server.address], cwd=tmp_path)
    tokens = server.client.generate("a", seed=2**64 - 5, max_tokens=8, ignore_eos=True).tokens
    assert list(map(int, said.split())) == [token.id for token in tokens]


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    """The bin folder of a venv with the clients. $SHARDLINE_CLIENTS_VENV may name a ready one."""
    if not (venv := os.environ.get("SHARDLINE_CLIENTS_VENV")):
        subprocess.run(
            [sys.executable, "-m", "venv", venv := tmp_path_factory.mktemp("venv")], check=True
        )
        packages = ["torch==2.13.0", "transformers", "lm-eval[api]", "guidellm"]
        subprocess.run([f"{venv}/bin/pip", "install", *packages], check=True)
    return f"{venv}/bin"


@pytest.fixture(scope="module")
def smol():
    with Server.serve(models.SMOL_135M) as running:
        yield running


@pytest.mark.full
def test_lm_eval(tools, smol, tmp_path):
    facts = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}
    cities = list(facts.values())
    rows = [
        {"q": f"The capital of {land} is", "choices": cities, "a": i}
        for i, land in enumerate(facts)
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "capitals", "dataset_path": "json", "test_split": "test",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}},
        "output_type": "multiple_choice", "doc_to_text": "q", "doc_to_target": "a",
        "doc_to_choice": "choices", "metric_list": [{"metric": "acc"}],
    }  # fmt: skip
    (tmp_path / "capitals.yaml").write_text(json.dumps(task))
    model = f"model={smol.model},base_url={smol.url}/v1/completions"
    subprocess.run(
        [
            f"{tools}/lm_eval", "--model", "local-completions", "--model_args", model,
            "--batch_size", "8", "--include_path", tmp_path, "--tasks", "capitals",
            "--log_samples", "--output_path", tmp_path / "out",
        ],
        check=True,
    )  # fmt: skip
    (samples,) = tmp_path.glob("out/**/samples_*.jsonl")
    samples = list(map(json.loads, samples.read_text().splitlines()))
    assert [sample["acc"] for sample in samples] == [1] * 4
    ids = [token.id for token in smol.client.tokenize("The capital of France is Tokyo").tokens]
    truth = oracle.logprobs(oracle.cached(models.hub(smol.model)), ids)[-1]
    assert float(samples[0]["filtered_resps"][1][0]) == pytest.approx(float(truth), abs=0.02)


@pytest.mark.full
def test_guidellm(tools, smol, tmp_path):
    subprocess.run(
        [
            f"{tools}/guidellm", "run", "--disable-progress",
            "--backend", f"kind=openai_http,target={smol.url}",
            "--profile", "kind=concurrent,streams=4", "--constraint", "kind=max_requests,count=8",
            "--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=16",
            "--output", f"kind=json,path={tmp_path}/report.json",
        ],
        check=True,
        cwd=tmp_path,
    )  # fmt: skip
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    metrics = benchmark["metrics"]
    assert (metrics["request_totals"]["successful"], metrics["request_totals"]["errored"]) == (8, 0)
    assert metrics["output_token_count"]["successful"]["mean"] == 16
