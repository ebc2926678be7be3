"""The `cuda` back end behind a router, in Triton's interpreter."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import adapters, families, models, oracle, traffic
from support.server import Server, run
from support.shards import Shards

pytest.importorskip("triton")

FLAGS = "--kernels=cuda", "--dtype=float16"
ENV = {"TRITON_INTERPRET": "1"}
DEFAULT_RUN = ("gptq-4bit-g32-asym-actorder",)  # each checkpoint takes the interpreter a minute


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in DEFAULT_RUN else pytest.mark.full)
        for name in ["base", *models.QUANTIZED]
    ],
)
def test_reference_checkpoints(name, request):
    folder, cases = models.reference_checkpoint(name)
    count = len(cases[0]["greedy_ids"]) if request.config.getoption("--full") else 3
    cases = [
        case | {key: case[key][:count] for key in ("greedy_ids", "greedy_margins")}
        for case in cases
    ]
    with Server.serve(folder, *FLAGS, env=ENV) as server, ThreadPoolExecutor(len(cases)) as threads:
        info, generate = server.client.info(), oracle.through(server.client)
        assert (info.kernels, info.fallbacks) == ("cuda/interpreter", [])
        results = list(threads.map(lambda case: generate(case["prompt_ids"], count), cases))
    in_order = iter(results)
    oracle.check_cases(cases, lambda *_: next(in_order), 0.05)
    # expected.json lacks the logprobs of generated tokens, so the reference back end gives them.
    reference = Shards(folder, "reference")
    for case, (_, tokens, logprobs) in zip(cases, results, strict=True):
        scores = reference.generate(case["prompt_ids"] + tokens, 1)[0]
        oracle.assert_close(logprobs, scores[-len(tokens) :], 0.05)


def test_two_shards_under_mixed_traffic_and_preemption(tiny):
    requests = traffic.requests(4, (12, 16), max_tokens=6)
    # With a limit on a step's time, the prompts might take turns, and none be preempted.
    flags = "--num-shard=2", "--kv-cache-tokens=64", "--step-seconds=0"
    with Server.serve(tiny, *FLAGS, *flags, env=ENV) as server:
        streams = traffic.Streams(server.client, requests).finish()
        assert server.load.preemptions > 0
        guided = server.client.generate("a", constraint={"regex": "[<>]{2}"}, max_tokens=4)
        assert len(guided.text) == 2 and set(guided.text) <= set("<>")
    for request, stream in zip(requests, streams, strict=True):
        tokens = [token for _, token, _ in stream]
        expected = oracle.logprobs(oracle.cached(tiny), request["input"] + [t.id for t in tokens])
        oracle.assert_close([t.logprob for t in tokens], expected[-6:], 0.05)
        assert {len(token.top) for token in tokens} == {request["top_logprobs"]}


def test_speculation_accepts_and_rejects_draft_tokens_and_keeps_the_reply(tmp_path):
    model, prompt = models.llama(tmp_path / "model", num_hidden_layers=1), [5, 6, 7]
    greedy = list(prompt)
    for _ in range(9):
        greedy.append(int(oracle.cached(model)(torch.tensor([greedy])).logits[0, -1].argmax()))
    # The draft model is the same model, except that it cannot propose two tokens of the reply.
    draft, missed = shutil.copytree(model, tmp_path / "draft"), torch.tensor(greedy[-4:-2])
    families.rewrite(
        draft, lambda name, x: {name: x.index_fill(0, missed, 0) if "lm_head" in name else x}
    )

    # Small limits shorten the warm-up.
    flags = f"--draft-model={draft}", "--max-concurrent-requests=1", "--max-batch-prefill-tokens=4"
    with Server.serve(model, *FLAGS, *flags, env=ENV) as server:

        def generate(**options):
            _, tokens, logprobs = oracle.through(server.client, **options)(prompt, 9)
            metrics = server.metrics()
            counts = [metrics[f"shardline_{name}_tokens_total"] for name in ("drafted", "accepted")]
            return tokens, logprobs, *counts

        # On `cuda` any penalty turns speculation off. This one is too small to change a logit.
        plain_tokens, plain_logprobs, drafted, _ = generate(presence_penalty=1e-20)
        assert drafted == 0
        tokens, logprobs, drafted, accepted = generate()
    assert 0 < accepted < drafted
    assert tokens == plain_tokens == greedy[len(prompt) :]
    assert logprobs == pytest.approx(plain_logprobs, abs=0.02)


@pytest.mark.full
def test_a_lora_and_an_xlora_on_two_shards(tmp_path):
    base, prompt = models.llama(tmp_path / "base"), list(range(2, 11))
    oracles = {
        "a": adapters.lora(base, tmp_path / "a"),
        "x": adapters.xlora(base, tmp_path / "x", [["v_proj", "down_proj"], ["o_proj"]])[1],
    }
    listed = ",".join(f"{name}={tmp_path / name}" for name in oracles)
    with Server.serve(
        base, *FLAGS, "--num-shard=2", f"--lora-adapters={listed}", env=ENV
    ) as server:
        for name, expected in oracles.items():
            oracle.check(
                expected, prompt, oracle.through(server.client, model=name)(prompt, 3), 0.05
            )


def test_a_kernel_that_fails_on_one_shard_is_replaced_on_all_and_reported(tiny):
    env = ENV | {"FAULT_SAMPLING_KERNEL": "1"}
    with Server.serve(tiny, "--num-shard=2", env=env, faults=True) as server:
        assert server.client.info().fallbacks == ["sampling"]
        assert "WARNING SLOW: the CUDA back end's sampling failed" in server.log
        result = oracle.through(server.client)([5, 6, 7], 3)
    oracle.check(oracle.cached(tiny), [5, 6, 7], result, 0.05)


def test_without_a_gpu_it_is_refused(tiny, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    done = run("serve", f"--model-id={tiny}", "--port=0", "--grpc-port=0", *FLAGS)
    assert done.returncode == 1 and "error: --kernels cuda needs a GPU" in done.stderr
