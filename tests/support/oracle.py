"""float32 transformers, as the truth."""

import functools

import numpy as np
import torch
import transformers


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).eval()


cached = functools.lru_cache(maxsize=1)(load)


def logprobs(model, ids):
    """Of each token from the second on."""
    ids = torch.tensor(ids)
    return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0].numpy()


def distance(ours, theirs):
    assert len(ours) == len(theirs) > 0
    return float(np.abs(np.subtract(ours, theirs)).mean())


def check(model, prompt, result, tolerance):
    """Both the prompt's scores and the decoded tokens' agree with the model's."""
    scores, tokens, token_logprobs = result
    truth = logprobs(model, prompt + tokens)
    prefill = distance(scores, truth[: len(prompt) - 1])
    decode = distance(token_logprobs, truth[len(prompt) - 1 :])
    print(f"distance: prefill {prefill:.5f}, decode {decode:.5f}")
    assert prefill < tolerance
    assert decode < tolerance


def check_cases(cases, generate, tolerance):
    """Against an expected.json. A greedy reply may part from it only at a near tie."""
    for case in cases:
        scores, tokens, _ = generate(case["prompt_ids"], len(case["greedy_ids"]))
        print(f"distance: {distance(scores, case['prompt_logprobs']):.5f}")
        assert distance(scores, case["prompt_logprobs"]) < tolerance
        if tolerance < 0.01:
            assert np.abs(np.subtract(scores, case["prompt_logprobs"])).max() < 0.05
        for ours, theirs, margin in zip(
            tokens, case["greedy_ids"], case["greedy_margins"], strict=True
        ):
            if ours != theirs:
                assert margin < 2 * tolerance
                break


def through(client, **options):
    """A `generate` for the checks above."""

    def generate(prompt, count):
        reply = client.generate(
            prompt,
            max_tokens=count,
            temperature=0,
            ignore_eos=True,
            prompt_logprobs=True,
            **options,
        )
        scores = [token.logprob for token in reply.prompt_tokens[1:]]
        return scores, [t.id for t in reply.tokens], [t.logprob for t in reply.tokens]

    return generate
