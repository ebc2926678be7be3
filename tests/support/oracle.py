"""Compares our logprobs with those of transformers in float32, which count as the truth.

A `tolerance` limits the mean absolute error of the logprobs, in nats. Each single token's error is
limited to `WORST_TOKEN_FACTOR` times the tolerance, so that the mean cannot hide one wrong token.
"""

import functools
import math

import numpy as np
import torch
import transformers

# Rounding errors are roughly normal, so the largest of a thousand is about four times their mean.
# Twice that leaves a margin for heavier tails and for other instruction sets.
WORST_TOKEN_FACTOR = 8
# In an MoE model, low precision can break a near tie between two experts the other way, which
# changes that token's logprob by any amount. So at tolerances above this one, which are for
# quantized or 16-bit runs, a small fraction of an MoE model's tokens may exceed the limit.
_MAX_FULL_PRECISION_TOLERANCE = 0.01
MAX_REROUTED_FRACTION = 0.02


def auto_class(config):
    sees_images = hasattr(config, "vision_config")
    return getattr(transformers, f"AutoModelFor{'ImageTextToText' if sees_images else 'CausalLM'}")


def load(folder):
    return (
        auto_class(transformers.AutoConfig.from_pretrained(folder))
        .from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        .eval()
    )


cached = functools.lru_cache(maxsize=1)(load)


def logprobs(model, ids):
    """Returns the logprob of each token but the first."""
    ids = torch.tensor(ids)
    return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0].numpy()


def _errors(ours, theirs):
    assert len(ours) == len(theirs) > 0
    return np.abs(np.subtract(ours, theirs))


def distance(ours, theirs):
    """Returns the mean error, for ranking two results. To check one result, use `assert_close`."""
    return float(_errors(ours, theirs).mean())


def assert_close(ours, theirs, tolerance, max_outlier_fraction=0):
    """Checks the mean error of two lists of logprobs, and the error of each token."""
    errors, token_limit = _errors(ours, theirs), WORST_TOKEN_FACTOR * tolerance
    summary = f"mean error {errors.mean():.5f}, worst {errors.max():.5f} at {errors.argmax()}"
    print(summary)
    assert errors.mean() < tolerance, f"{summary}; the mean's limit is {tolerance:g}"
    max_outliers = math.ceil(max_outlier_fraction * len(errors))
    assert (errors >= token_limit).sum() <= max_outliers, (
        f"{summary}; a token's limit is {token_limit:g}"
    )


def _is_moe(model):
    config = model.config.get_text_config() if hasattr(model, "config") else None
    return any(getattr(config, key, 0) for key in ("num_experts_per_tok", "top_k_experts"))


def check(model, prompt, result, tolerance):
    """Checks the logprobs of the prompt and, separately, those of the generated tokens."""
    prompt_logprobs, tokens, token_logprobs = result
    truth = logprobs(model, prompt + tokens)
    may_reroute = _is_moe(model) and tolerance > _MAX_FULL_PRECISION_TOLERANCE
    outlier_fraction = MAX_REROUTED_FRACTION if may_reroute else 0
    assert_close(prompt_logprobs, truth[: len(prompt) - 1], tolerance, outlier_fraction)
    assert_close(token_logprobs, truth[len(prompt) - 1 :], tolerance, outlier_fraction)


def check_cases(cases, generate, tolerance):
    """Checks the cases of an expected.json. A greedy reply may diverge only at a near tie."""
    for case in cases:
        prompt_logprobs, tokens, _ = generate(case["prompt_ids"], len(case["greedy_ids"]))
        assert_close(prompt_logprobs, case["prompt_logprobs"], tolerance)
        for ours, theirs, margin in zip(
            tokens, case["greedy_ids"], case["greedy_margins"], strict=True
        ):
            if ours != theirs:
                assert margin < 2 * tolerance
                break


def through(client, **options):
    """Returns a `generate(prompt, count)` for the checks above, which calls a server.

    Its result is the prompt's logprobs, `count` greedy tokens, and their logprobs.
    """

    def generate(prompt, count):
        reply = client.generate(
            prompt,
            max_tokens=count,
            temperature=0,
            ignore_eos=True,
            prompt_logprobs=True,
            **options,
        )
        prompt_logprobs = [token.logprob for token in reply.prompt_tokens[1:]]
        return prompt_logprobs, [t.id for t in reply.tokens], [t.logprob for t in reply.tokens]

    return generate
