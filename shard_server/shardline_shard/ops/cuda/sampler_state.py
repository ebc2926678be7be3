"""What the CUDA sampler keeps on the device for each slot."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from shardline_shard.ops.sampling import SAMPLING

# The host sampler's settings, plus whether the slot has a logit bias, and the position at which its
# `min_tokens` is reached.
SETTINGS = np.dtype([*SAMPLING.descr, ("biased", np.int32), ("banned_until", np.int32)])
# Where each setting is in a slot's row of 32-bit words.
WORD_OFFSETS = {name: field[1] // 4 for name, field in (SETTINGS.fields or {}).items()}


@dataclass(frozen=True)
class SamplerState:
    """The runner fills a row of each tensor for each slot, and `sample.commit` adds new tokens."""

    vocab: int  # ids from here up are never sampled
    tokens: Tensor  # int32 [slots, max tokens]
    settings: Tensor  # int32 [slots, SETTINGS as words]
    bias: Tensor  # float32 [slots, logits]; read only if the slot is `biased`
    banned: Tensor  # int8 [slots, logits]: 1 for a stop id, banned before `banned_until`
    # int32 [slots, logits]. Bit 0 is set if the id is in the prompt. The higher bits count its uses
    # for the presence and frequency penalties.
    counts: Tensor
    forbidden: Tensor  # int32 [slots, words]: a bit for each id that a grammar rules out
