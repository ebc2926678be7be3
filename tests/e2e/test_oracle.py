"""The accuracy checks themselves: they must fail on a wrong result."""

import pytest

from support import families, oracle

PROMPT, REPLY = list(range(2, 302)), [5] * 300


def result_with_errors(model, errors):
    """Returns the model's exact result, plus `errors`, which maps positions to logprob errors."""
    logprobs = oracle.logprobs(model, PROMPT + REPLY)
    for position, error in errors.items():
        logprobs[position] -= error
    return logprobs[: len(PROMPT) - 1], REPLY, logprobs[len(PROMPT) - 1 :]


@pytest.mark.parametrize("tolerance", [0.003, 0.01, 0.05])
@pytest.mark.parametrize("position", [100, 400], ids=["prefill", "decode"])
def test_one_wrong_token_fails_although_the_mean_passes(tiny, position, tolerance):
    model = oracle.cached(tiny)
    oracle.check(model, PROMPT, result_with_errors(model, {position: 4 * tolerance}), tolerance)
    with pytest.raises(AssertionError, match="a token's limit"):
        oracle.check(model, PROMPT, result_with_errors(model, {position: 0.8}), tolerance)


def test_one_wrong_token_fails_against_an_expected_json():
    case = {"prompt_ids": [], "prompt_logprobs": [-1] * 40, "greedy_ids": [], "greedy_margins": []}
    with pytest.raises(AssertionError, match="a token's limit"):
        oracle.check_cases([case], lambda *_: ([-1] * 39 + [-1.8], [], []), 0.05)


@pytest.mark.parametrize(
    ("error", "message"), [(0.06, "the mean's limit"), (float("nan"), "mean error nan")]
)
def test_an_error_in_every_token_fails(error, message):
    with pytest.raises(AssertionError, match=message):
        oracle.assert_close([error] * 10, [0] * 10, 0.05)


def test_an_moe_model_may_reroute_a_few_tokens_but_only_at_low_precision(tmp_path):
    model = families.write("mixtral", tmp_path)
    one, ten = (result_with_errors(model, dict.fromkeys(range(n), 0.8)) for n in (1, 10))
    oracle.check(model, PROMPT, one, 0.05)
    for result, tolerance in ((one, 0.01), (ten, 0.05)):
        with pytest.raises(AssertionError, match="a token's limit"):
            oracle.check(model, PROMPT, result, tolerance)
