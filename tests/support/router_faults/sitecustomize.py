"""On PYTHONPATH, gives the router bugs and delays that only certain requests run into."""

import sys
import time
from pathlib import Path

BREAKS_DETOKENIZER = 7  # a token id
BREAKS_PARSER = "~"  # in a reply's text
BREAKS_RENDERING = 9  # a token id, listed with logprobs
SLOWS_MASKS = 8  # among stop_token_ids
STALLS_TOKENIZER = "Wait for "  # at the start of a text, before the name of a file
PRIVATE_TEXT = "a private matter"  # an exception's message may quote a prompt

if "router" in sys.orig_argv:
    from shardline_router.generation.output_format import Splitter
    from shardline_router.grammar.matcher import GrammarMatcher
    from shardline_router.text.detokenizer import Detokenizer
    from shardline_router.text.tokenizer import Tokenizer

    def fail_on(owner, name, trigger):
        plain = getattr(owner, name)

        def faulty(self, first, *rest):
            if first == trigger:
                raise ArithmeticError(PRIVATE_TEXT)
            return plain(self, first, *rest)

        setattr(owner, name, faulty)

    fail_on(Detokenizer, "push", BREAKS_DETOKENIZER)
    fail_on(Splitter, "push", BREAKS_PARSER)
    fail_on(Tokenizer, "display", BREAKS_RENDERING)
    plain_mask = GrammarMatcher._mask

    def slow_mask(self, tokens, position, stop_ids, vocab_size):
        end = time.thread_time() + 0.1 * (SLOWS_MASKS in stop_ids and position % 8 == 0)
        while time.thread_time() < end:
            pass
        return plain_mask(self, tokens, position, stop_ids, vocab_size)

    GrammarMatcher._mask = slow_mask
    plain_encode = Tokenizer.encode

    def stalled_encode(self, text, *rest):
        while text.startswith(STALLS_TOKENIZER) and not Path(text.split()[2]).exists():
            time.sleep(0.05)
        return plain_encode(self, text, *rest)

    Tokenizer.encode = stalled_encode
