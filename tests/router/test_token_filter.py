"""The thinking budget, for marks that are spelled in several tokens."""

import pytest

from shardline_router.grammar.token_filter import ThinkingBudget, TokenFilter
from shardline_router.text.tokenizer import Tokenizer
from support import models

THINK = "<think>", "</think>"
CHANNELS = "[analysis]", "</s><s>[final]"  # as in gpt-oss, the closing goes on to the next header


@pytest.mark.parametrize(
    ("marks", "wanted", "written"),
    [
        (THINK, "<think>abcdefgh", "<think>abcd</think>efgh"),
        (THINK, "\n<think>abcdef", "\n<think>abcd</think>ef"),
        (THINK, "<think>ab</XY", "<think>ab</think>XY"),  # It had begun the mark itself.
        (THINK, "<think>abc€d", "<think>abc€</think>d"),
        (THINK, "See <think>abcdefgh", "See <think>abcdefgh"),
        (("◁think▷", "◁/think▷"), "◁think▷abcdef", "◁think▷abcd◁/think▷ef"),
        (CHANNELS, "[analysis]abcdef", "[analysis]abcd</s><s>[final]ef"),
        (CHANNELS, "[analysis]a</s><s>[call]abcdef", "[analysis]a</s><s>[call]abcdef"),
    ],
)
def test_what_a_model_may_write_with_a_budget_of_four(tmp_path, marks, wanted, written):
    models.sentencepiece_tokenizer(tmp_path, [])  # Each byte is a token.
    tokenizer = Tokenizer(tmp_path)
    filter = TokenFilter(None, ThinkingBudget.of(4, marks, False, tokenizer), tokenizer, 0)
    anything, tokens = (1 << tokenizer.vocab_size) - 1, []
    for id in tokenizer.encode(wanted, False)[1:]:  # The first is SentencePiece's space.
        while (mask := filter.narrow(anything, tokens, len(tokens), ())) != anything:
            tokens.append(mask.bit_length() - 1)
        tokens.append(id)
    assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == written
    assert filter.is_finished
