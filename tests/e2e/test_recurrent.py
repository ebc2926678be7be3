"""A model with recurrent layers (LFM2) through a real server: snapshots, drafts and recovery."""

import random

import pytest

from support import adapters, families, oracle, speculation, traffic
from support.server import Server, wait_for
from support.speculation import SLOW_STEPS, SMALL

PROMPT = random.Random(1).choices(range(2, 400), k=100)


@pytest.fixture(scope="module")
def lfm2(tmp_path_factory):
    families.write("lfm2", folder := tmp_path_factory.mktemp("lfm2"))
    return folder


@pytest.fixture(scope="module")
def plain(lfm2):
    """It computes every reply from the start, and never drafts."""
    with Server.serve(lfm2, "--num-shard=2", "--no-prefix-caching", "--speculate=0") as server:
        yield server


def reply(server, prompt, count=40, **options):
    return server.client.generate(prompt, max_tokens=count, seed=3, ignore_eos=True, **options)


def test_it_agrees_with_transformers(plain, lfm2):
    assert plain.client.info().architecture == "lfm2"
    oracle.check(oracle.cached(lfm2), PROMPT, oracle.through(plain.client)(PROMPT, 40), 0.01)


def test_prefix_hits_load_and_a_crash_change_no_bit(plain, lfm2):
    flags = "--num-shard=2", "--max-batch-prefill-tokens=40", "--kv-cache-tokens=512"
    with Server.serve(lfm2, *flags, "--max-total-tokens=256") as server:

        def check(prompt, cached_tokens):
            ours = reply(server, prompt)
            assert ours.tokens == reply(plain, prompt).tokens
            assert ours.usage.cached_tokens == cached_tokens
            return [token.id for token in ours.tokens]

        answer = check(PROMPT, 0)
        check(PROMPT, 96)
        check([*PROMPT, *answer, 5, 6, 7], 128)  # the next turn
        check([*PROMPT[:90], 5, 6, 7], 80)  # a template that rewrites the end of the prompt
        # The first request to leave the prompt this early finds no snapshot, and takes one.
        check([*PROMPT[:40], *[5] * 50], 0)
        check([*PROMPT[:40], *[6] * 50], 32)

        requests = traffic.requests(16, (40, 120))
        alone = traffic.one_by_one(plain.client, requests)
        assert traffic.Streams(server.client, requests).finish() == alone
        assert server.load.preemptions > 0

        streams = traffic.Streams(server.client, requests)
        wait_for(lambda: streams.tokens > 20)
        server.shards()[1].kill()
        assert streams.finish() == alone and server.load.recoveries == 1


@pytest.mark.parametrize("drafts", ["n-grams", pytest.param("draft model", marks=pytest.mark.full)])
def test_speculation_changes_no_bit(plain, lfm2, tmp_path, drafts):
    flag = "--speculate=6"
    if drafts == "draft model":
        families.write("lfm2", tmp_path, conv_L_cache=4)
        flag = f"--draft-model={tmp_path}"
    with Server.serve(lfm2, "--num-shard=2", flag, *SMALL, **SLOW_STEPS) as server:
        speculation.check(plain, server, speculation.repetitive())


def test_a_lora_and_an_xlora_have_states_of_their_own(lfm2, tmp_path):
    oracles = {
        "a": adapters.lora(lfm2, tmp_path / "a"),
        "x": adapters.xlora(lfm2, tmp_path / "x", [["in_proj", "w2"], ["out_proj"]])[1],
    }
    listed = ",".join(f"{name}={tmp_path / name}" for name in oracles)
    with Server.serve(lfm2, f"--lora-adapters={listed}", "--max-batch-prefill-tokens=40") as server:
        for name, expected in oracles.items():
            first, again = (reply(server, PROMPT, model=name) for _ in range(2))
            assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, 96)
            assert again.tokens == first.tokens
            result = oracle.through(server.client, model=name)(PROMPT, 10)
            oracle.check(expected, PROMPT, result, 0.01)


@pytest.mark.parametrize("kernels", ["reference", "cuda"])
@pytest.mark.quick(kernels=["reference"])
def test_the_other_back_ends(lfm2, kernels):
    """They do not promise the same bits, so every reply is compared with transformers."""
    flags = [f"--kernels={kernels}", "--speculate=2", "--kv-cache-tokens=48"]
    flags += "--max-total-tokens=48", "--max-concurrent-requests=2", "--max-batch-prefill-tokens=16"
    env = {"TRITON_INTERPRET": "1"}
    if kernels == "cuda":
        pytest.importorskip("triton")
    # The bias makes a reply repeat itself, so that n-grams draft it. Logprobs do not include it.
    settings = {"temperature": 0, "logit_bias": {70: 50}, "ignore_eos": True}
    prompts = [[*PROMPT[:16], *[70] * 4, 9, 70, 70], [*PROMPT[:16], *[70] * 3, 8, *[70] * 9]]

    def check(prompt, tokens):
        expected = oracle.logprobs(oracle.cached(lfm2), prompt + [token.id for token in tokens])
        ours = [token.logprob for token in tokens]
        assert ours == pytest.approx(expected[len(prompt) - 1 :], abs=0.03)

    with Server.serve(lfm2, *flags, env=env) as server:
        for prompt, cached_tokens in zip(prompts, (0, 16), strict=True):
            done = server.client.generate(prompt, max_tokens=8, **settings)
            assert done.usage.cached_tokens == cached_tokens
            check(prompt, done.tokens)
        assert speculation.draft_counts(server)[1] > 0

        # The two share one block, and need two more each, where the cache has three in all.
        requests = [{"input": prompt, "max_tokens": 12, **settings} for prompt in prompts]
        streams = traffic.Streams(server.client, requests)
        wait_for(lambda: server.load.preemptions or not streams.open)
        assert server.load.preemptions > 0
        for prompt, stream in zip(prompts, streams.finish(), strict=True):
            check(prompt, [token for _, token, _ in stream])

        stream = server.client.stream(prompts[0], max_tokens=12, **settings)
        tokens = [next(stream).token]
        server.shards()[0].kill()
        check(prompts[0], tokens + [message.token for message in stream])
