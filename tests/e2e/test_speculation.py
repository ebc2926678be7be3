"""Streams have the same bits with speculation as without."""

import pytest

from support import adapters, families, models, oracle, traffic
from support.server import Server, run
from support.speculation import SLOW_STEPS, SMALL, check, draft_counts, repetitive


def test_ngram_speculation_does_not_change_the_output(server, tiny):
    with Server.serve(tiny, "--speculate=6", *SMALL, **SLOW_STEPS) as speculating:
        truth = check(server, speculating, repetitive())
    assert [len(stream) for stream in truth[2:4]] == [24, 29]  # both stops were reached
    assert draft_counts(server) == [0, 0]


@pytest.mark.parametrize(("kernels", "drafts"), [("cpu", True), ("reference", False)])
def test_ngrams_are_the_default_only_where_they_cannot_change_a_reply(tiny, kernels, drafts):
    with Server.serve(tiny, f"--kernels={kernels}", **SLOW_STEPS) as server:
        server.client.generate([5, 6], max_tokens=60, temperature=0, logit_bias={70: 100})
        assert (draft_counts(server)[1] > 0) == drafts


def test_a_model_that_drafts_for_itself_has_every_draft_token_accepted(server, tiny):
    requests = traffic.requests(6, (20, 300), max_tokens=30)
    flags = f"--draft-model={tiny}", "--max-batch-prefill-tokens=64"
    with Server.serve(tiny, *flags, **SLOW_STEPS) as speculating:
        truth = traffic.Streams(server.client, requests).finish()
        assert traffic.one_by_one(speculating.client, requests) == truth
        assert traffic.Streams(speculating.client, requests).finish() == truth
        drafted, accepted = draft_counts(speculating)
    assert drafted == accepted > 10


@pytest.mark.full
@pytest.mark.parametrize("family", ["gemma2", "mistral"])
@pytest.mark.parametrize("draft", [False, True], ids=["n-grams", "draft model"])
def test_sliding_windows_on_two_shards(tmp_path, stack, family, draft):
    families.write(family, model := tmp_path / "model", final_logit_softcapping=None)
    families.write("gemma3", tmp_path / "draft", vocab_size=416)
    flag = f"--draft-model={tmp_path / 'draft'}" if draft else "--speculate=32"
    plain = stack.enter_context(Server.serve(model, "--num-shard=2", "--speculate=0"))
    with Server.serve(model, "--num-shard=2", flag, *SMALL, **SLOW_STEPS) as speculating:
        check(plain, speculating, repetitive())


@pytest.mark.full
def test_a_lora_drafts_and_an_xlora_does_not(tmp_path, stack):
    base = models.llama(tmp_path / "base")
    adapters.lora(base, tmp_path / "a")
    adapters.xlora(base, tmp_path / "x", [["v_proj", "down_proj"], ["o_proj"]])
    listed = f"--lora-adapters=a={tmp_path / 'a'},x={tmp_path / 'x'}"
    plain = stack.enter_context(Server.serve(base, listed, "--speculate=0"))
    with Server.serve(base, listed, "--speculate=4", **SLOW_STEPS) as speculating:
        for name in "xa":
            assert draft_counts(speculating) == [0, 0]
            requests = repetitive(model=name)
            truth = traffic.Streams(plain.client, requests).finish()
            assert traffic.one_by_one(speculating.client, requests) == truth
        assert draft_counts(speculating)[1] > 60
        requests += repetitive(model="x")
        truth = traffic.Streams(plain.client, requests).finish()
        assert traffic.Streams(speculating.client, requests).finish() == truth


@pytest.mark.full
def test_the_cuda_back_end_in_the_interpreter(tiny):
    pytest.importorskip("triton")
    flags = "--kernels=cuda", "--dtype=float16", f"--draft-model={tiny}"
    with Server.serve(tiny, *flags, env={"TRITON_INTERPRET": "1"}) as server:
        server.client.generate([5, 6, 7], max_tokens=8, ignore_eos=True, frequency_penalty=1)
        assert draft_counts(server) == [0, 0]
        result = oracle.through(server.client)([5, 6, 7], 16)
        assert draft_counts(server)[1] > 4
    oracle.check(oracle.cached(tiny), [5, 6, 7], result, 0.05)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--draft-model=/nowhere"], "--draft-model /nowhere: there is no such folder"),
        (["--draft-model=.", "--speculate=0"], "--draft-model does nothing with --speculate 0"),
    ],
)
def test_bad_flags_are_refused(tiny, flags, reason):
    done = run("serve", f"--model-id={tiny}", *flags)
    assert done.returncode == 1 and f"error: {reason}" in done.stderr
