"""The two tables that all the sampler's kernels read: a slot's settings, and a row's statistics."""

import triton
import triton.language as tl

from shardline_shard.ops.cuda.sampler_state import WORD_OFFSETS

# Where each setting is in a slot's row of 32-bit words.
SEED, TEMPERATURE, TOP_P, MIN_P, TYPICAL_P, REPETITION, PRESENCE, FREQUENCY = (
    tl.constexpr(WORD_OFFSETS[name])
    for name in (
        "seed", "temperature", "top_p", "min_p", "typical_p",
        "repetition_penalty", "presence_penalty", "frequency_penalty",
    )
)  # fmt: skip
TOP_K, TOP_LOGPROBS, PROMPT_LENGTH, RELATIVE, PROCESSED, BIASED, BANNED_UNTIL = (
    tl.constexpr(WORD_OFFSETS[name])
    for name in (
        "top_k", "top_logprobs", "prompt_length", "relative_frequency", "processed_logprobs",
        "biased", "banned_until",
    )
)  # fmt: skip
WORDS = tl.constexpr(len(WORD_OFFSETS) + 1)  # the seed takes two

# A row's statistics are float32 [fields, COLUMNS], with a column for each chunk of the vocabulary.
# They pass from one launch to the next. Ids and counts are below 2**24, so they are exact.
(
    RAW_MAX, RAW_EXP_SUM,  # of the logits, for their log-sum-exp
    RAW_BEST, RAW_BEST_ID,  # the highest logit of an id that may be sampled
    BEST, BEST_ID, EXP_SUM, WORST,  # of the scores; the worst is the lowest finite one
    DRAWN,  # 1 if the token is drawn at random
    TOTAL, CERTAIN,  # the weight of all tokens, and of those that are kept without being listed
    LISTED,  # the number of candidates
    ROUNDS,  # the fields of sample_filters.py's rounds start here
) = (tl.constexpr(field) for field in range(13))  # fmt: skip


@triton.jit
def float_setting(settings: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(settings + FIELD).to(tl.float32, bitcast=True)


@triton.jit
def per_chunk(
    stats: tl.tensor, FIELD: tl.constexpr, padding: float, CHUNKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads a field of all the chunks. COLUMNS is CHUNKS rounded up to a power of two."""
    chunks = tl.arange(0, COLUMNS)
    return tl.load(stats + FIELD * COLUMNS + chunks, chunks < CHUNKS, padding)
